"""Under `DPSGD`, no example can change another's gradient or stay behind, whatever the code."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_extgrad as kx
from keras_extgrad.per_example import trial
from tests.oracles import array, assert_close, normal
from tests.per_example.models import ROWS, Case, norms_of, shaken, stack
from tests.per_example.test_factors import clipped_mean, step_of
from tests.support import BACKEND

on_torch = pytest.mark.skipif(BACKEND != "torch", reason="It is written in PyTorch.")


@pytest.fixture
def no_trial(monkeypatch):
    """No claim may rest on the trial, so these hold without it."""
    monkeypatch.setattr(trial, "run", lambda *_: None)


# One example's effect on the clipped sum


def present(x):
    return ops.cast(ops.any(x != 0, axis=-1, keepdims=True), "float32")


def with_capacity(x):
    """An expert that takes only the first three large rows."""
    wants = ops.cast(ops.max(ops.abs(x), axis=(1, 2), keepdims=True) > 1.5, "float32")
    return x * (1 + 9 * wants * ops.cast(ops.cumsum(wants, axis=0) <= 3, "float32"))


def in_fours(x):
    groups = ops.arange(ops.shape(x)[0]) // 4
    together = ops.cast(groups[:, None] == groups[None], "float32")
    return x - ops.einsum("ab,btc->atc", together, x) / 4


MIXING = [
    lambda x: x / ops.maximum(ops.max(ops.abs(x)), 1.0),
    lambda x: x / ops.maximum(ops.max(ops.sum(present(x), axis=1)), 1.0),
    with_capacity,
    in_fours,
]
STOCK = [
    lambda: layers.Dense(4, "tanh"),
    lambda: layers.Conv1D(3, 2, padding="same"),
    layers.LayerNormalization,
    layers.PReLU,
    lambda: layers.Dropout(0.3, seed=0),
]
LOSSES = [
    "mse",
    "hinge",
    lambda y, output: ops.mean((y - output) ** 2) / ops.maximum(ops.max(ops.abs(y)), 1.0),
]

# Where each model has to be compiled, there is time for only one.
QUICK = range(6 if BACKEND == "torch" else 1)


def random_model(random):
    def pick(choices, count=1):
        return [choices[index] for index in random.choice(len(choices), count, replace=False)]

    first, second = (layers.Lambda(f, lambda shape: shape) for f in pick(MIXING, 2))
    low, high = (make() for make in pick(STOCK, 2))
    case = stack((6, 3), first, low, second, high, rows=12)
    hook = kx.Lambda(lambda grad, ctx: grad / ops.maximum(ops.max(ops.abs(grad)), 1.0))
    model = kx.ExtGradModel(case.net, hooks=[kx.DPSGD(0.1, 0.0), *[hook] * random.integers(2)])
    model.compile("sgd", *pick(LOSSES))
    return model, case.x, (case.y > 0).astype("float32")


@pytest.mark.parametrize(
    "seed",
    [seed if seed in QUICK else pytest.param(seed, marks=pytest.mark.fuzz) for seed in range(24)],
)
def test_one_more_example_moves_the_clipped_sum_by_at_most_the_bound(seed, no_trial):
    model, x, y = random_model(random := np.random.default_rng(seed))
    x[:, 2:] = 0  # The others are short.

    def total(row, label, weight):
        """The first row is an example, or at weight 0 a filler."""
        data = np.concatenate([row[None], x[1:]]), np.concatenate([label[None], y[1:]])
        found = model.gradients(*data, np.float32([weight] + [1] * (len(x) - 1))).weights
        return np.concatenate([array(g).ravel() for g in found]) * len(x)

    without, moves = total(x[1], y[1], 0), []
    for size in (0, 1e-20, 1, 30, 1e4, 1e30, np.inf, np.nan):
        row = normal(6, 3, seed=seed) * np.float32(size)
        row[random.integers(1, 7) :] = 0
        label = np.float32(random.choice([-1, 1e3]) * np.ones(2))
        moves.append(np.linalg.norm(total(row, label, 1) - without))
        assert np.linalg.norm(total(row, label, 0) - without) < 1e-5
    assert 0.05 < np.max(moves) <= 0.1 * (1 + 1e-3)


@pytest.mark.parametrize("shape", [(), (1,)])
@pytest.mark.once
def test_labels_and_weights_with_few_axes_stay_with_their_row(shape):
    """Keras would broadcast four of either along an axis of length four, across the rows."""
    net = shaken(keras.Sequential([keras.Input((4, 4, 3)), layers.Dense(4)]))
    case = Case(net, normal(4, 4, 4, 3), normal(4, *shape, seed=1))
    expected = norms_of(case.one_by_one()) * np.arange(4)
    found = kx.ExtGradModel(net).gradient_norms(case.x, case.y, np.arange(4.0), loss="mse")
    assert_close(found, expected, 1e-4)


@pytest.mark.once
def test_a_stock_layer_that_blends_rows_at_random_is_refused():
    case = stack((2, 2, 3), layers.MixUp(name="odd"))
    with pytest.raises(ValueError, match="'odd' mixes the rows"):
        step_of(case, kx.DPSGD())


# Code of the user's


class Block(keras.Layer):
    def build(self, shape):
        self.inner, self.gain = layers.Dense(shape[-1], "tanh"), self.add_weight(shape[-1:], "ones")
        self.inner.build(shape)

    def call(self, x):
        return x / ops.maximum(ops.max(ops.abs(x)), 2.0) + self.gain * self.inner(x)


def test_the_layers_inside_keep_their_fast_terms(formed):
    case = stack((2, 16), Block())
    expected = norms_of(case.one_by_one())
    assert_close(kx.ExtGradModel(case.net).gradient_norms(*case.data, loss="mse"), expected, 1e-4)
    assert set(formed) == {(16,), (2,)}  # The gain and the biases, and no kernel.


@pytest.mark.once
def test_a_loss_function_may_return_one_number():
    def over_given_labels(y, output):
        given = ops.cast(y > 0.5, "float32")
        return ops.sum(given * (y - output) ** 2) / ops.maximum(ops.sum(given), 1)

    case = stack((3,))
    case.loss, case.weights = over_given_labels, np.linspace(0, 2, ROWS, dtype="float32")
    expected = clipped_mean(case.one_by_one(), 0.5)
    rows = zip(ops.convert_to_tensor(case.y), case.net(case.x), strict=True)
    loss = np.mean([array(case.loss(*row)) for row in rows] * case.weights)
    found, logs = step_of(case, kx.DPSGD(0.5, 0.0))
    assert_close((found, logs["loss"]), (expected, loss), 1e-4)


def test_a_branch_that_made_up_rows_never_take_gets_its_gradient():
    class Branching(keras.Layer):
        def build(self, shape):
            self.usual, self.rare = layers.Dense(3), layers.Dense(3)
            self.usual.build(shape), self.rare.build(shape)

        def call(self, x):
            return ops.cond(ops.min(x) < -5, lambda: self.rare(x), lambda: self.usual(x))

        def compute_output_shape(self, shape):
            return shape

    case = stack((3,), Branching())
    case.x[2, 0] = -6
    expected = [np.zeros((ROWS, *weight.shape)) for weight in case.net.trainable_weights]
    for row in range(ROWS):  # Each row in a stock model of only its own branch.
        branch = case.net.layers[0].rare if row == 2 else case.net.layers[0].usual
        twin = keras.Sequential([keras.Input((3,)), branch, case.net.layers[-1]])
        inputs = Case(twin, case.x[[row]], case.y[[row]])
        for place, [gradient] in zip(
            [0, 1, 4, 5] if row != 2 else [2, 3, 4, 5], inputs.one_by_one(), strict=True
        ):
            expected[place][row] = gradient
    assert_close(step_of(case, kx.DPSGD(0.5, 0.0))[0], clipped_mean(expected, 0.5), 1e-4)


def test_a_layer_on_the_host_gets_each_row_back_in_its_backward_pass():
    def make(layer):
        return stack((3,), layers.Dense(3), layer, rows=40)

    case = make(kx.HostLayer(lambda x: (np.sin(x), x), lambda x, grad: grad * np.cos(x)))
    twin = make(layers.Lambda(ops.sin)).net
    twin.set_weights(case.net.get_weights())
    expected = norms_of(Case(twin, case.x[::13], case.y[::13]).one_by_one())
    found = kx.ExtGradModel(case.net).gradient_norms(case.x, case.y, loss="mse")
    assert_close(array(found)[::13], expected, 1e-4)


@on_torch
def test_a_weight_that_no_row_has_reached_gets_noise_too():
    class Rarely(Block):
        def call(self, x):
            return self.inner(x) * self.gain if x.max() > 100 else x

    assert all(np.all(move != 0) for move in step_of(stack((3,), Rarely()), kx.DPSGD(seed=0))[0])


@on_torch
def test_a_wrapped_module_gets_its_gradient_and_a_slow_loop_a_warning():
    import torch

    case = stack((3,), layers.TorchModuleWrapper(torch.nn.Linear(3, 3)), rows=64)
    model = kx.ExtGradModel(case.net)
    with pytest.warns(UserWarning, match="once for each example.*PyTorch parameter"):
        found = model.gradient_norms(case.x, case.y, loss="mse")
    assert_close(found[:3], norms_of(Case(case.net, case.x[:3], case.y[:3]).one_by_one()), 1e-4)


def test_rows_draw_apart_and_anew_in_each_step_unless_their_seed_is_fixed():
    class Masked(keras.Layer):
        def build(self, shape):
            self.gain, self.dropout = self.add_weight((3, 64), "ones"), layers.Dropout(0.5, seed=1)

        def call(self, x, training=None):
            fixed = keras.random.uniform((64,), seed=1) if is_fixed else 1
            masks = fixed if is_fixed else self.dropout(ops.ones((64,)), training=training)
            return ops.sum(ops.matmul(x, self.gain) * masks, axis=1, keepdims=True)

    for is_fixed in (False, True):
        model = kx.ExtGradModel(
            keras.Sequential([keras.Input((3,)), Masked()]), hooks=kx.DPSGD(1e3, 0)
        )
        model.compile(keras.optimizers.SGD(3.0), lambda y, output: output)
        gains = [model.get_weights()[0]]
        for _ in range(2):  # Each row moves one row of the weight, by its mask.
            model.train_on_batch(np.eye(3), np.zeros(3))
            gains.append(model.get_weights()[0])
        masks = np.diff(gains, axis=0).reshape(6, 64)
        assert sum(np.allclose(a, b, 0, 1e-4) for a in masks for b in masks) == (
            36 if is_fixed else 6
        )


@pytest.mark.once
def test_metrics_and_each_output_s_loss_are_those_of_the_batch():
    class Counting(keras.Layer):
        def __init__(self):
            super().__init__()
            self.mean = keras.metrics.Mean(name="seen")

        def call(self, x):
            self.mean.update_state(x)
            return x

    inputs, x = keras.Input((3,)), normal(ROWS, 3)
    net = keras.Model(
        inputs,
        {n: layers.Dense(3, name=n)(Counting()(inputs) if n == "a" else inputs) for n in "ab"},
    )
    errors = {name: np.mean((array(output) - x) ** 2) for name, output in net(x).items()}
    net.reset_metrics()
    logs = step_of(Case(net, x, {"a": x, "b": x}, {"a": "mse", "b": "mse"}), kx.DPSGD(), 2)[1]
    found = [logs[key] for key in ("seen", "a_loss", "b_loss", "loss")]
    assert_close(
        np.array(found), np.array([x.mean(), *errors.values(), sum(errors.values())]), 1e-4
    )


# The regularisers under a loss of the user's


def regularised(factor):
    class Own(keras.Model):
        def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
            return ops.mean((y - y_pred) ** 2) + factor(y) * ops.sum(self.losses)

    inputs = keras.Input((3,))
    net = Own(inputs, layers.Dense(2, kernel_regularizer=keras.regularizers.L2(0.5))(inputs))
    return Case(net, normal(4, 3), normal(4, 2, seed=1), None)


def test_regularisers_count_by_the_factor_that_the_loss_gives_them():
    case = regularised(lambda y: 0.25)
    kernel = case.net.get_weights()[0]
    loss = np.mean((case.x @ kernel - case.y) ** 2) + 0.125 * np.sum(kernel**2)
    found, logs = step_of(case, kx.DPSGD(0.0, 0.0))
    assert_close((found[0], logs["loss"]), (0.25 * kernel, loss), 1e-4)


@pytest.mark.once
def test_a_factor_that_only_real_rows_change_is_refused(no_trial):
    case = regularised(lambda y: ops.maximum(ops.max(y), 1.0))
    case.y[1], before = 50, case.net.get_weights()
    with pytest.raises(ValueError, match="weighs the regularisers by the data"):
        step_of(case, kx.DPSGD(), run_eagerly=True)
    assert_close(case.net.get_weights(), before, 0)


# State


class Running(keras.Layer):
    mean = 0.0

    def call(self, x):
        self.mean = self.mean if x.is_meta else 0.9 * self.mean + 0.1 * x.mean()
        return x

    def compute_output_shape(self, shape):
        return shape


def in_an_attribute():
    return (layer := Running()), lambda: layer.mean


def in_a_list():
    bank = [0.0]

    def keep(x):
        bank[0] = bank[0] if x.is_meta else bank[0] + x.max()
        return x

    return layers.Lambda(keep, lambda shape: shape), lambda: bank[0]


def in_a_keras_variable_for_large_rows_only():
    class Alarm(keras.Layer):
        def build(self, shape):
            self.peak = self.add_weight((), "zeros", trainable=False)

        def call(self, x):
            if BACKEND == "jax":  # No assignment can leave a branch there.
                self.peak.assign(ops.where(ops.max(x) > 100, ops.max(x), self.peak.value))
            else:
                ops.cond(ops.max(x) > 100, lambda: (self.peak.assign(ops.max(x)), x)[1], lambda: x)
            return x

        def compute_output_shape(self, shape):
            return shape

    return (layer := Alarm()), lambda: layer.peak


def in_a_variable_of_tensorflow():
    import tensorflow as tf

    total = tf.Variable(0.0, trainable=False)
    keep = lambda x: (total.assign_add(tf.reduce_sum(x)), x)[1]  # noqa: E731
    return layers.Lambda(keep, lambda shape: shape), total.numpy


def in_a_wrapped_module():
    import torch

    norm = torch.nn.InstanceNorm1d(1, affine=True, track_running_stats=True)
    return layers.TorchModuleWrapper(norm), lambda: norm.running_mean


def in_a_tensor_of_pytorch():
    import torch

    total = torch.zeros(())
    keep = lambda x: x if x.is_meta else (total.data.add_(x.detach().sum()), x)[1]  # noqa: E731
    return layers.Lambda(keep, lambda shape: shape), lambda: total


@pytest.mark.parametrize(
    "place",
    [
        pytest.param(in_an_attribute, marks=on_torch),
        pytest.param(in_a_list, marks=on_torch),
        in_a_keras_variable_for_large_rows_only,
        pytest.param(in_a_variable_of_tensorflow, marks=pytest.mark.needs("tf-distribute")),
        pytest.param(in_a_wrapped_module, marks=on_torch),
        pytest.param(in_a_tensor_of_pytorch, marks=on_torch),
    ],
)
def test_state_that_keeps_the_data_is_refused_and_keeps_none(place, no_trial):
    layer, read = place()
    case = stack((1, 3), layer)
    case.x[1] += 1000
    model = kx.ExtGradModel(case.net, hooks=kx.DPSGD())
    model.compile("sgd", "mse")
    with pytest.raises(ValueError, match="the forward pass assigns"):
        model.train_on_batch(case.x, case.y)
    assert np.abs(array(read())).max() < 2


def test_an_attribute_may_hand_a_tensor_to_the_loss():
    class Own(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = layers.Dense(2)

        def call(self, x):
            self.hidden = self.dense(x)
            return ops.tanh(self.hidden)

        def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
            return ops.mean((y - y_pred) ** 2 + self.hidden**2)

    (net := Own())(x := normal(ROWS, 3))
    case = Case(net, x, normal(ROWS, 2, seed=1), None)
    expected = clipped_mean(case.one_by_one(), 0.5)
    assert_close(step_of(case, kx.DPSGD(0.5, 0.0))[0], expected, 1e-4)
