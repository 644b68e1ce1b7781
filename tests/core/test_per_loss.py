"""One gradient for each output's loss: `per_loss=True` and `on_loss_gradients`."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_extgrad as kx
from tests.oracles import assert_close, mlp, normal

X = normal(6, 3)
LOSS_WEIGHTS = {"a": 1.0, "b": 3.0, "c": 0.5}
PENALTY = 0.01


def branched(*hooks, heads="ab", optimizer=None, micro_batches=1, **options):
    """A penalized trunk with one linear head for each letter, whose losses all conflict."""
    x = keras.Input((3,))
    trunk = layers.Dense(2, kernel_regularizer=keras.regularizers.L2(PENALTY), name="trunk")(x)
    outputs = {name: layers.Dense(1, use_bias=False, name=name)(trunk) for name in heads}
    model = kx.ExtGradModel(x, outputs, hooks=list(hooks), micro_batches=micro_batches)
    start = [normal(3, 2) / 10, np.zeros(2), [[1], [0.1]], [[-0.5], [0.4]], [[-0.6], [-1]]]
    model.set_weights([np.float32(value) for value in start[: 2 + len(heads)]])
    model.compile(
        optimizer or keras.optimizers.SGD(0.1),
        dict.fromkeys(heads, "mse"),
        loss_weights={name: LOSS_WEIGHTS[name] for name in heads},
        **options,
    )
    return model


def targets(heads="ab"):
    return {name: 1 + X[:, :1] + normal(6, 1, seed=ord(name)) / 10 for name in heads}


def by_hand(weights, heads="ab"):
    """For each loss: its value, and its gradients at the trunk's output and of its own head."""
    hidden, found = X @ weights[0] + weights[1], {}
    for name, head in zip(heads, weights[2:], strict=True):
        error = hidden @ head - targets(heads)[name]
        delta = LOSS_WEIGHTS[name] * 2 * error / len(X)
        found[name] = LOSS_WEIGHTS[name] * np.mean(error**2), delta @ head.T, hidden.T @ delta
    return found


def of_trunk(gradient):
    return [X.T @ gradient, gradient.sum(0)]


def sgd_step(weights, trunk, heads="ab"):
    own = [of_head for _, _, of_head in by_hand(weights, heads).values()]
    grads = [trunk[0] + 2 * PENALTY * weights[0], trunk[1], *own]
    return [weight - 0.1 * grad for weight, grad in zip(weights, grads, strict=True)]


def test_each_loss_has_its_own_gradients_with_its_weight_and_without_penalties(mode):
    model = branched(kx.Scale(2.0, at="b"), **mode)
    weights = model.get_weights()
    found = model.gradients(X, targets(), at="trunk", per_loss=True)
    assert list(found) == ["a", "b"]
    (loss_a, at_a, head_a), (loss_b, at_b, head_b) = by_hand(weights).values()
    assert_close([found["a"].loss, found["b"].loss], [loss_a, loss_b])
    assert_close(found["a"].weights, [*of_trunk(at_a), head_a, None])
    assert_close(found["b"].weights, [*of_trunk(2 * at_b), None, 2 * head_b])
    assert_close([found["a"].at["trunk"], found["a"].inputs], [at_a, at_a @ weights[0].T])
    assert_close(model.get_weights(), weights, 0)


class Difference(kx.GradientHook):
    def on_loss_gradients(self, grads, ctx):
        if self.at:
            return grads["a"] - 2 * grads["b"]
        shared = zip(grads["a"][:2], grads["b"][:2], strict=True)
        assert grads["a"][3] is None and grads["b"][2] is None
        return [*(a - 2 * b for a, b in shared), grads["a"][2], None]


@pytest.mark.parametrize("at", ["trunk", None])
def test_a_hook_combines_the_losses_and_the_penalties_still_count(at):
    model = branched(Difference(at=at), micro_batches=2)
    weights = model.get_weights()
    for _ in range(2):
        model.train_on_batch(X, targets())
        found = by_hand(weights)
        weights = sgd_step(weights, of_trunk(found["a"][1] - 2 * found["b"][1]))
    assert_close(model.get_weights(), weights)


class Sum(kx.GradientHook):
    def on_loss_gradients(self, grads, ctx):
        def add(*parts):
            return sum(part for part in parts if part is not None)

        return keras.tree.map_structure(add, *grads.values())


@pytest.mark.parametrize("at", ["trunk", None])
@pytest.mark.parametrize("factor", [1.0, 0.5])
def test_a_hook_that_sums_the_losses_trains_as_stock_keras_with_penalties_anywhere(at, factor):
    def trained(make, loss_weights, **options):
        keras.utils.set_random_seed(0)
        x = keras.Input((3,))
        trunk = layers.Dense(4, "tanh", kernel_regularizer="l2", name="trunk")(x)
        a = layers.Dense(3, "softmax", activity_regularizer=keras.regularizers.L2(0.5))(trunk)
        model = make(x, [a, layers.Dense(1, name="b")(trunk)], **options)
        model.compile("sgd", ["sparse_categorical_crossentropy", "mse"], loss_weights)
        model.train_on_batch(X, [np.arange(6) % 3, X[:, :1]])
        return model.get_weights()

    hooks = [Sum(at=at), *[kx.Scale(factor, at="b")] * (factor != 1)]
    assert_close(trained(kx.ExtGradModel, None, hooks=hooks), trained(keras.Model, [1, factor]))


@ops.custom_gradient
def pushed(x):
    """The identity, with a gradient of its own on top of the one that arrives."""
    return x, lambda *args, upstream=None: (args[0] if upstream is None else upstream) + 1


class Pushed(layers.Layer):
    def call(self, x):
        return pushed(x)


@pytest.mark.parametrize("at", ["trunk", None])
@pytest.mark.parametrize("kind", [lambda _: Pushed(), layers.Lambda, layers.Activation])
def test_a_derivative_that_adds_a_gradient_adds_it_once_for_all_losses(kind, at):
    def trained(make, **options):
        keras.utils.set_random_seed(0)
        x = keras.Input((3,))
        trunk = kind(lambda h: pushed(h))(layers.Dense(2, name="trunk")(x))
        model = make(x, {name: layers.Dense(1)(trunk) for name in "ab"}, **options)
        model.compile("sgd", dict.fromkeys("ab", "mse"))
        model.train_on_batch(X, targets())
        return model.get_weights()

    assert_close(trained(kx.ExtGradModel, hooks=Sum(at=at)), trained(keras.Model))


@pytest.mark.parametrize(("combines", "passes"), [(False, 1), (True, 4)])
def test_only_a_hook_that_combines_losses_costs_more_passes_and_they_accumulate_once(
    combines, passes
):
    calls, sums = [], []

    class Count(kx.GradientHook):
        def on_gradient(self, grad, ctx):
            calls.append(ctx.name)
            ctx.accumulate("calls", 1)

        def on_update(self, totals, ctx):
            sums.append(int(totals["calls"]))

    model = branched(Count(at="trunk"), *[Difference()] * combines, run_eagerly=True)
    model.apply_gradients(model.gradients(X, targets()))
    assert len(calls) == passes and sums == [1]


def test_per_loss_gradients_without_a_loss_get_a_clear_error():
    with pytest.raises(ValueError, match="needs `y` and a compiled loss"):
        kx.ExtGradModel(mlp(2)).gradients(X, per_loss=True)


def moved(model, labels):
    before = model.get_weights()
    model.train_on_batch(X, labels)
    return [old - new for old, new in zip(before, model.get_weights(), strict=True)]


def equal_tasks(hooks, count=3, kind=kx.ExtGradModel, middle=layers.Identity, **mode):
    """The step of the lowest layer, for equal tasks. Their mean is what one of them gives."""
    keras.utils.set_random_seed(0)
    x = keras.Input((3,))
    shared = layers.Dense(4, "tanh", name="shared")(middle()(layers.Dense(4, name="low")(x)))
    outputs = [layers.Dense(1, kernel_initializer="ones")(shared) for _ in range(count)]
    model = kind(x, outputs, hooks=hooks)
    model.compile(keras.optimizers.SGD(1.0), ["mse"] * count, **mode)
    return moved(model, [5 * X[:, :1]] * count)[:2]


OTHERS = {
    "clip": lambda: kx.Clip(norm=0.1, at="shared"),
    "noise": lambda: kx.Noise(1.0, seed=0, at="shared"),
    "add": lambda: kx.Supply(lambda h, ctx: h, at="shared", mode="add"),
    "replace": lambda: kx.Supply(lambda h, ctx: h, at="shared"),
    "normalise": lambda: kx.Lambda(lambda grad, ctx: grad / ops.norm(grad), at="shared"),
}


@pytest.mark.parametrize("at", [None, "low"])
@pytest.mark.parametrize("other", OTHERS)
def test_beside_another_hook_equal_tasks_give_the_step_of_one(other, at):
    found = equal_tasks([OTHERS[other](), kx.UPGrad(at=at)], run_eagerly=at is None)
    assert_close(found, equal_tasks([OTHERS[other]()], 1, run_eagerly=True), 1e-3)


def test_what_a_derivative_adds_is_added_once_to_the_combined_gradient(mode):
    found = equal_tasks([kx.UPGrad()], middle=Pushed, **mode)
    assert_close(found, equal_tasks([], 1, middle=Pushed, run_eagerly=True), 1e-3)


def test_direct_feedback_reaches_a_head_from_the_other_loss_too():
    def step(*hooks):
        keras.utils.set_random_seed(0)
        x = keras.Input((3,))
        trunk = layers.Dense(2)(x)
        outputs = [layers.Dense(1)(layers.Dense(2, name=name)(trunk)) for name in "ab"]
        model = kx.ExtGradModel(x, outputs, hooks=[kx.DirectFeedback(0, at=["a", "b"]), *hooks])
        model.compile("sgd", ["mse", "mse"], run_eagerly=True)
        return moved(model, [*targets().values()])

    assert_close(step(Sum()), step(), 1e-4)


@pytest.mark.parametrize("at", [None, "shared"])
def test_each_loss_has_the_factor_that_compute_loss_gives_it_and_other_terms_count_once(at):
    class Averaged(kx.ExtGradModel):
        def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
            own = ops.mean(keras.tree.flatten(y_pred)[0] ** 2)
            return super().compute_loss(x, y, y_pred, sample_weight, training) / 3 + own

    found = equal_tasks([kx.UPGrad(at=at)], kind=Averaged)
    assert_close(found, equal_tasks([], 1, Averaged, run_eagerly=True), 1e-3)


def siamese(*hooks, in_series=False, **mode):
    inputs, encoder = [keras.Input((1,)), keras.Input((1,))], unit("enc")
    codes = [encoder(encoder(x) if in_series else x) for x in inputs]
    model = kx.ExtGradModel(inputs, [unit(f"h{i}")(c) for i, c in enumerate(codes)], hooks=hooks)
    model.compile(keras.optimizers.SGD(0.1), ["mse", "mse"], **mode)
    model.train_on_batch([np.ones((1, 1))] * 2, [np.zeros((1, 1))] * 2)
    return encoder.kernel


def unit(name):
    return layers.Dense(1, use_bias=False, kernel_initializer="ones", name=name)


def test_the_calls_of_a_site_are_combined_as_one_vector(mode):
    # The losses' gradients are (2, 0) and (0, 2), whose shortest mixture is (1, 1).
    assert_close(siamese(kx.MGDA(at="enc"), **mode), np.array([[0.8]]), 1e-4)


@pytest.mark.parametrize(
    ("train", "message"),
    [
        (lambda: siamese(kx.MGDA(at="enc"), in_series=True), "by way of another call"),
        (lambda: equal_tasks([kx.UPGrad(at=["low", "shared"])]), "at another site"),
        (lambda: equal_tasks([kx.UPGrad(at="shared"), kx.MGDA()]), "has combined them already"),
        (lambda: equal_tasks([kx.UPGrad(), kx.MGDA()]), "has combined them already"),
    ],
)
def test_losses_that_are_combined_already_are_refused(train, message):
    with pytest.raises(ValueError, match=message):
        train()


def test_a_hook_may_read_the_losses_gradients_beside_one_that_combines_them():
    class Reading(kx.GradientHook):
        def on_loss_gradients(self, grads, ctx):
            return None

    found = equal_tasks([Reading(at="shared"), kx.UPGrad(at="low"), Reading()], run_eagerly=True)
    assert_close(found, equal_tasks([], 1, run_eagerly=True), 1e-3)


def assigned(grads):
    grads.weights[0] = 2 * grads.weights[0]
    return grads


@pytest.mark.parametrize(
    "edit", [assigned, lambda grads: grads.weights, lambda g: g.replace(weights=g.weights)]
)
def test_edited_gradients_are_refused_unless_the_step_is_paused(edit):
    model = branched(kx.UPGrad(), run_eagerly=True)
    weights = model.get_weights()
    with pytest.raises(ValueError, match=r"combine.*`kx.paused\(\)`"):
        model.apply_gradients(edit(model.gradients(X, targets())))
    assert_close(model.get_weights(), weights, 0)
    with kx.paused():
        model.apply_gradients(model.gradients(X, targets()).weights)
    total = sum(gradient for _, gradient, _ in by_hand(weights).values())
    assert_close(model.get_weights(), sgd_step(weights, of_trunk(total)))
