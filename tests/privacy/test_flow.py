"""No code of the user's gets between the drawn batch and the clipping and leaves an `epsilon`."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_extgrad as kx
from tests.native import replicas
from tests.oracles import mlp
from tests.privacy.test_account import assert_unknown
from tests.privacy.test_dpsgd import X, Y, private, spent, uncompiled
from tests.support import BACKEND

on_torch = pytest.mark.skipif(BACKEND != "torch", reason="Only PyTorch has such tensors.")
on_graphs = pytest.mark.skipif(BACKEND == "torch", reason="PyTorch traces no graph.")


def centred(x):
    return x - ops.mean(x, axis=0)


# Before the step


class Centring(keras.utils.PyDataset):
    def __init__(self, batches):
        super().__init__()
        self.batches = batches

    def __len__(self):
        return len(self.batches)

    def __getitem__(self, index):
        x, y, weights = self.batches[index]
        return x - x.mean(0), y, weights


def wrapped(model, data):
    model.fit(Centring(data), verbose=0)


def in_a_generator(model, data):
    model.fit((batch for batch in [data[0]]), shuffle=False, verbose=0)


def in_a_callback(model, data):
    extra = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: model.train_on_batch(*data[0]))
    model.fit(data, callbacks=[extra], verbose=0)


@pytest.mark.parametrize(
    "train",
    [wrapped, *(pytest.param(f, marks=uncompiled) for f in (in_a_generator, in_a_callback))],
)
def test_only_the_batches_that_fit_draws_itself_have_an_epsilon(train):
    model, dp = private()
    data = dp.batches(X, Y, batch_size=40)
    model.fit(data, verbose=0)
    assert dp.epsilon() == spent((1, 1.1, 1))
    train(model, data)
    assert_unknown(dp, "that very object")


@uncompiled
def test_class_weights_have_to_go_to_the_batches():
    model, dp = private()
    with pytest.raises(ValueError, match="Give `batches` each example's class weight"):
        model.fit(dp.batches(X, Y, batch_size=40), class_weight={0: 1.0}, verbose=0)


class OwnTrainStep(kx.ExtGradModel):
    def train_step(self, data):
        return super().train_step((centred(data[0]), *data[1:]))


class OwnUpdate(kx.ExtGradModel):
    def apply_gradients(self, grads):
        super().apply_gradients(grads * grads.loss)


class Centres(kx.GradientHook):
    def around_step(self, model, step, *, is_own):
        return lambda x, *rest: step(centred(x), *rest)


def with_an_assigned_step(net, hooks):
    model = kx.ExtGradModel(net, hooks=hooks)
    model.fit_step = lambda x, *rest: kx.ExtGradModel.fit_step(model, centred(x), *rest)
    return model


@uncompiled
@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (OwnTrainStep, "`train_step` of its own.*Override `fit_step`"),
        (OwnUpdate, "its own `apply_gradients`"),
        (with_an_assigned_step, "assigned as its `fit_step`"),
        (lambda net, hooks: kx.ExtGradModel(net, hooks=[hooks, Centres()]), "has `around_step`"),
    ],
)
def test_code_that_gets_the_batch_unseen_trains_without_an_epsilon(make, reason, tmp_path):
    model = make(mlp(2), hooks=(dp := kx.DPSGD(name="dp")))
    model.compile("sgd", "mse")
    assert "dp/epsilon" not in model.fit(dp.batches(X, Y, batch_size=40), verbose=0).history
    assert model.optimizer.iterations.numpy() == 1
    model.save_weights(tmp_path / "m.weights.h5")
    fresh, loaded = private()
    fresh.load_weights(tmp_path / "m.weights.h5")
    assert_unknown(dp, reason), assert_unknown(loaded, reason)


# In a step of the user's own


class Own(kx.ExtGradModel):
    def __init__(self, body, net=None, **options):
        super().__init__()
        self.critic, _ = private(net=net or mlp(1), **options)
        self.generator, self.body = kx.ExtGradModel(mlp(3, seed=1)), body
        self.generator.compile("sgd")
        self.generator.optimizer.build(self.generator.trainable_variables)
        self.seeds, self.mean = keras.random.SeedGenerator(0), keras.metrics.Mean(name="mean")
        self.state = self.add_weight((), "ones", trainable=False, name="state")

    def fit_step(self, real, y, sample_weight):
        return self.body(self, real, sample_weight) or {}

    def noise(self, like):
        return keras.random.normal(ops.shape(like), seed=self.seeds)

    def of(self, x, sample_weight=None, **options):
        return self.critic.gradients(x, ops.ones_like(x[:, :1]), sample_weight, **options)

    def update(self, x, weights):
        self.critic.apply_gradients(self.of(x, weights))


def trained(body, x=X, net=None, **options):
    model = Own(body, net)
    model.compile(**options)
    [dp] = model.critic.hooks
    return dp, model.fit(dp.batches(x, batch_size=20), verbose=0).history


def gan(self, real, weights):
    run = self.generator.record(self.noise(real))
    grads = self.of(real / 255, weights)
    grads += self.critic.gradients(run.output, ops.zeros_like(real[:, :1]))
    self.critic.apply_gradients(0.5 * grads)
    slope = self.of(run.output, weights=False).inputs
    self.generator.apply_gradients(run.backward(slope))
    self.mean.update_state(self.critic(real)[:, 0], weights)
    return {"loss": grads.loss, "mean": self.mean.result(), "most": ops.max(real)}


def joined(self, real, weights):
    real = ops.reshape(ops.transpose(ops.reshape(real, (-1, 3, 1)), (0, 2, 1)), (-1, 3))
    real = (real - ops.mean(real, axis=1, keepdims=True)) * 2 + self.noise(real)
    real = ops.concatenate([ops.clip(real[:, 1:], -1, 1), ops.tanh(real[..., 0])[:, None]], axis=1)
    fake = self.generator(keras.random.normal((5, 3), seed=self.seeds))
    self.update(ops.concatenate([fake, real]), ops.concatenate([ops.ones(5), weights * 2]))


def in_pieces(self, real, weights):
    first, second, third = ops.split(ops.nan_to_num(real), 3, axis=1)
    first = ops.broadcast_to(ops.stack([first, second], axis=1)[:, 0], ops.shape(real))
    self.update(first + second + ops.split(third * real, [1], axis=1)[0], weights / 100)


def by_the_stock_step(self, real, weights):
    return self.critic.fit_step(ops.relu(real), ops.sum(real, -1, keepdims=True), weights)


@pytest.mark.parametrize("body", [gan, joined, in_pieces, by_the_stock_step])
def test_a_step_that_keeps_the_rows_apart_has_its_epsilon(body):
    dp, history = trained(body)
    assert dp.epsilon() == history["dp/epsilon"][0] == spent((0.5, 1.1, 2))


@pytest.mark.needs("local-replicas")
def test_the_batch_is_followed_on_each_replica():
    with replicas():
        assert trained(gan)[0].epsilon() == spent((0.5, 1.1, 2))
        assert_unknown(trained(to_a_variable)[0], "state")


def centring(self, real, weights):
    self.update(centred(real), weights)


def centring_for_the_stock_step(self, real, weights):
    self.critic.fit_step(centred(real), real[:, :1], weights)


def reversing(self, real, weights):
    self.update(real[::-1], weights)


def sorting(self, real, weights):
    self.update(ops.take(real, ops.argsort(real[:, 0]), axis=0), weights)


def reshaping_across_rows(self, real, weights):
    self.update(ops.transpose(ops.reshape(real, (3, -1))), weights)


def broadcasting_across_rows(self, real, weights):
    self.update(real * ops.sum(real[:, :1] - real[:, 0], 1, keepdims=True), weights)


def weighing_the_filling(self, real, weights):
    self.update(real, ops.where(ops.equal(real[:, 0], 0), weights, 1))


def joining_in_two_orders(self, real, weights):
    self.update(ops.concatenate([real, ops.ones((5, 3))]), ops.concatenate([ops.ones(5), weights]))


def scaling_by_the_data(self, real, weights):
    self.critic.apply_gradients(self.of(real, weights) * ops.max(real))


def scaling_by_the_norm(self, real, weights):
    grads = self.of(real, weights)
    self.critic.apply_gradients(grads / ops.sum(grads.weights[0] ** 2))


def scaling_by_a_metric(self, real, weights):
    self.critic.apply_gradients(self.of(real, weights) * self.mean.result())


def interpolating(self, real, weights):
    between = (real + self.generator(self.noise(real))) / 2
    self.critic.apply_gradients(self.of(real, weights) + self.of(between))


def in_a_closure(self, real, weights):
    loss = lambda y, output: (output - ops.max(real)) ** 2  # noqa: E731
    self.critic.apply_gradients(self.of(real, weights, loss=loss))


def by_a_metric_in_the_loss(self, real, weights):
    self.mean.update_state(real[:, 0], weights)
    loss = lambda y, output: (output - self.mean.result()) ** 2  # noqa: E731
    self.critic.apply_gradients(self.of(real, weights) + self.of(self.noise(real), loss=loss))


def splitting_the_rows(self, real, weights):
    self.update(ops.concatenate(ops.split(real, 2)[::-1]), weights)


def stacking_the_rows(self, real, weights):
    self.update(real + ops.sum(ops.stack([real, real]), axis=1)[0], weights)


def dividing_by_the_weights(self, real, weights):
    self.update(real, 1 / weights)


def to_the_generator(self, real, weights):
    self.generator.apply_gradients(self.generator.gradients(self.noise(real), real, loss="mse"))


def to_a_variable(self, real, weights):
    grads = self.of(real, weights)
    self.critic.apply_gradients(grads)
    self.state.assign(grads.loss)


def leaking(part):
    def body(self, real, weights):
        self.state.assign(ops.sum(part(self.of(real, weights))))

    return body


def to_the_learning_rate(self, real, weights):
    self.generator.optimizer.learning_rate = ops.max(real)


def in_a_branch(self, real, weights):
    self.state.assign(ops.cond(ops.max(real) > 1, lambda: ops.ones(()), lambda: ops.zeros(())))


def in_a_loop(self, real, weights):
    self.state.assign(ops.scan(lambda total, row: (total + row[0],) * 2, ops.zeros(()), real)[0])


def on_the_host(self, real, weights):
    if BACKEND == "torch":
        real.numpy()
    elif BACKEND == "jax":
        import jax

        jax.debug.callback(np.sum, real)
    else:
        import tensorflow as tf

        tf.function(lambda x: tf.numpy_function(np.sum, [x], "float32"), autograph=False)(real)


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (centring, "trains on .* on the batch"),
        (centring_for_the_stock_step, "trains on .* on the batch"),
        (reversing, "trains on .* on the batch"),
        (sorting, "trains on .* on the batch"),
        (reshaping_across_rows, "trains on .* on the batch"),
        (broadcasting_across_rows, "trains on .* on the batch"),
        (weighing_the_filling, "without its `sample_weight`"),
        (joining_in_two_orders, "in another order"),
        (scaling_by_the_data, "trains on .* on the batch"),
        (scaling_by_the_norm, "the batch's gradients and another value"),
        (scaling_by_a_metric, "comes from a metric"),
        (interpolating, "without its `sample_weight`"),
        (in_a_closure, "a loss, layer or hook that reads"),
        (by_a_metric_in_the_loss, "a loss, layer or hook that reads"),
        (splitting_the_rows, "trains on .* on the batch"),
        (stacking_the_rows, "trains on .* on the batch"),
        (dividing_by_the_weights, "without its `sample_weight`"),
        (to_the_generator, "gives '.*kernel'|to Python"),
        (to_a_variable, "gives '.*state' a value that comes from the loss"),
        (leaking(lambda grads: grads.output), "gives '.*state'"),
        (leaking(lambda grads: grads.inputs), "gives '.*state'"),
        (leaking(lambda grads: grads.weights[0]), "gives '.*state'"),
        (to_the_learning_rate, "gives a variable"),
        (in_a_branch, "gives '.*state'|to Python"),
        (in_a_loop, "gives '.*state'"),
        (on_the_host, "to Python"),
    ],
)
def test_a_step_that_lets_the_batch_go_elsewhere_has_no_epsilon(body, reason):
    if BACKEND == "torch" and body is reversing:
        body = lambda self, real, weights: self.update(real.flip(0), weights)  # noqa: E731
    dp, history = trained(body)
    assert_unknown(dp, f"(?:{reason})")
    assert "dp/epsilon" not in history


def in_place(self, real, weights):
    real /= 255
    self.update(real.clamp_(-1, 1), weights)


def through_a_view(self, real, weights):
    real[:, 0] -= real[:, 0].mean()
    self.update(real, weights)


def into_a_free_tensor(self, real, weights):
    fake = self.noise(real)
    fake[:1].copy_(real[:1])
    self.critic.apply_gradients(self.of(real, weights) + self.of(fake))


def to_the_next_step(self, real, weights):
    earlier, self.kept = getattr(self, "kept", real), real
    self.update(earlier, weights)


def by_a_number(self, real, weights):
    grads = self.of(real, weights)
    self.critic.apply_gradients(grads * float(grads.loss < 1))


def by_a_size(self, real, weights):
    self.critic.apply_gradients(self.of(real, weights) / len(real[weights > 0]))


def by_a_list(self, real, weights):
    import torch

    self.critic.apply_gradients(self.of(real, weights) * torch.tensor([real.max()])[0])


def by_its_data(self, real, weights):
    self.state.value.data = real.max()


def by_its_optimizer(self, real, weights):
    import torch

    (self.generator(self.noise(real)) * real).sum().backward()
    torch.optim.SGD(self.generator.parameters(), 0.1).step()


@on_torch
def test_a_row_wise_change_in_place_keeps_the_epsilon():
    assert trained(in_place)[0].epsilon() == spent((0.5, 1.1, 2))


@on_torch
@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (through_a_view, "changed in place"),
        (into_a_free_tensor, "changed in place"),
        (to_the_next_step, "an earlier step"),
        (by_a_number, "to Python"),
        (by_a_size, "to Python, by `index`"),
        (by_a_list, "to Python, by `tensor`"),
        (by_its_data, "gives '.*state'"),
        (by_its_optimizer, "gives '.*kernel'"),
    ],
)
def test_views_attributes_and_numbers_of_pytorch_are_followed(body, reason):
    assert_unknown(trained(body)[0], reason)


@uncompiled
def test_a_step_that_leaks_and_then_raises_has_no_epsilon():
    def body(self, real, weights):
        to_a_variable(self, real, weights)
        raise KeyboardInterrupt

    (model := Own(body)).compile()
    [dp] = model.critic.hooks
    with pytest.raises(KeyboardInterrupt):
        model.fit(dp.batches(X, batch_size=20), verbose=0)
    assert_unknown(dp, "state")


@on_graphs
def test_a_step_that_is_not_traced_has_no_epsilon():
    assert_unknown(trained(lambda *_: None, run_eagerly=True)[0], "Leave out `run_eagerly`")


@on_graphs
def test_gradients_in_a_branch_have_no_epsilon():
    def body(self, real, weights):
        loss = ops.cond(self.state > 0, lambda: self.of(real, weights).loss, lambda: ops.ones(()))
        return {"loss": loss}

    assert_unknown(trained(body)[0], "inside a compiled function")


def test_a_step_on_other_data_spoils_nothing_until_it_gets_the_batches():
    (model := Own(lambda self, real, weights: self.state.assign(real[0, 0]) is None)).compile()
    [dp] = model.critic.hooks
    data = dp.batches(X, batch_size=40)
    x, _, weights = data[0]
    model.fit(x, x, sample_weight=np.ones_like(weights), batch_size=len(x), verbose=0)
    assert dp.epsilon() == 0
    model.fit(dp.batches(X, X, batch_size=40), verbose=0)
    assert_unknown(dp, "state")


def test_each_of_two_private_models_can_be_trained_in_turn():
    def body(self, real, weights):
        getattr(self, self.pupil).fit_step(real, real[:, :1], weights)

    (model := Own(body)).compile()
    model.other, other = private(net=mlp(1))
    [dp] = model.critic.hooks
    for model.pupil, hook in (("other", other), ("critic", dp)):
        model.fit(hook.batches(X, batch_size=40), verbose=0)
    assert dp.epsilon() == other.epsilon() == spent((1, 1.1, 1))


class ByHand(kx.ExtGradModel):
    def fit_step(self, x, y, sample_weight):
        grads = self.gradients(x, y, sample_weight)
        self.apply_gradients(grads)
        return {"own": grads.loss, **self.compute_metrics(x, y, grads.output, sample_weight)}


class Passing(kx.ExtGradModel):
    def fit_step(self, x, y, sample_weight):
        logs = super().fit_step(x, y, sample_weight)
        return {"own": logs["loss"], **logs}


@pytest.mark.parametrize("kind", [ByHand, pytest.param(Passing, marks=uncompiled)])
def test_the_filling_dilutes_no_loss_in_a_step_of_ones_own(kind):
    x = keras.Input((3,))
    net = keras.Model(x, [layers.Dense(1, kernel_regularizer="l2", name=n)(x) for n in "ab"])
    data = X[:6], (Y[:6, :1], Y[:6, 1:])
    net.compile(loss=["mse", "mae"])
    expected = net.evaluate(*data, return_dict=True, verbose=0)
    model = kind(net, hooks=(dp := kx.DPSGD(accountant="rdp")))
    model.compile(keras.optimizers.SGD(0.0), ["mse", "mae"])
    history = model.fit(dp.batches(*data, batch_size=6), verbose=0).history
    assert {key: history[key][0] for key in expected} == pytest.approx(expected, 1e-5)
    assert history["own"][0] == pytest.approx(expected["loss"], 1e-5)


@uncompiled
def test_the_metrics_of_a_private_model_inside_count_no_filling():
    model = Own(lambda self, x, weights: self.critic.fit_step(x, ops.ones_like(x[:, :1]), weights))
    model.critic.compile("sgd", "mse", metrics=[keras.metrics.TruePositives(0.0, "hits")])
    model.critic.wrapped.set_weights([np.zeros((3, 1)), np.ones(1) / 2])
    model.compile()
    data = model.critic.hooks[0].batches(X[:6], batch_size=6)
    assert model.fit(data, verbose=0).history["hits"] == [6]


class Listed(Own):
    @property
    def metrics(self):
        return [self.mean]


@uncompiled
def test_a_metric_that_the_model_does_not_list_holds_data_too():
    def body(self, real, weights):
        self.update(real, weights)
        self.state.assign(self.critic.metrics[0].result())

    (model := Listed(body)).compile()
    model.fit(model.critic.hooks[0].batches(X, batch_size=40), verbose=0)
    assert_unknown(model.critic.hooks[0], "comes from a metric")


class Subtracting(kx.ExtGradModel):
    def fit_step(self, x, y, sample_weight):
        return super().fit_step({"a": x["a"] - x["b"], "b": x["b"]}, y, sample_weight)


def test_metrics_count_the_examples_wherever_they_lie_among_the_filling():
    class Rows(keras.metrics.Sum):
        def update_state(self, y, output, sample_weight=None):
            super().update_state(y)

    inputs, dp = {key: keras.Input((3,), name=key) for key in "ab"}, kx.DPSGD(accountant="rdp")
    net = keras.Model(inputs, layers.Dense(1)(inputs["a"] + inputs["b"]))
    model = Subtracting(net, hooks=dp, micro_batches=2)
    model.compile("sgd", "mse", metrics=[Rows(name="total")])
    x, y = {"a": X[:6], "b": X[6:12]}, 2.0 ** np.arange(6)[:, None]
    assert model.fit(dp.batches(x, y, batch_size=6), verbose=0).history["total"] == [63]
    assert dp.epsilon() == spent((1, 1.1, 1))


@uncompiled
def test_each_row_of_a_step_of_ones_own_is_as_likely_to_hold_an_example():
    """Otherwise one more example would move another, to a row that is treated differently."""
    (model := Own(None)).compile()
    [dp] = model.critic.hooks
    data = dp.batches(X, batch_size=10).for_fit(dp, model)
    shares = np.mean([data[0][2] > 0 for _ in range(1000)], axis=0)[:-3]
    assert np.abs(shares - 10 / len(shares)).max() < 0.08


class Scaling(kx.GradientHook):
    factors = ()

    def on_weight_gradients(self, grads, weights, ctx):
        return [grad * self.factors[0] for grad in grads]


@uncompiled
@pytest.mark.parametrize("part", [lambda grads: grads.loss, lambda grads: grads.weights[1]])
def test_a_hook_that_is_handed_a_part_of_the_gradients_leaves_no_epsilon(part):
    def body(self, real, weights):
        grads = self.of(real, weights)
        self.critic.hooks[1].factors = (part(grads),)
        self.critic.apply_gradients(grads)

    (model := Own(body)).critic.hooks += (Scaling(),)
    model.compile()
    model.fit(model.critic.hooks[0].batches(X, batch_size=40), verbose=0)
    assert_unknown(model.critic.hooks[0], "through an attribute")
