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


@pytest.mark.parametrize(("combines", "passes"), [(False, 1), (True, 3)])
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
