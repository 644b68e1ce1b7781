"""What comes in from a user's code arrives whole, or is said not to."""

import warnings

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_extgrad as kx
from tests.oracles import after_steps, array, assert_close, mlp, normal, seeded
from tests.support import BACKEND

X, Y = normal(8, 3), normal(8, 2, seed=1)
EAGER = {"run_eagerly": True}


@pytest.fixture
def float64():
    keras.config.set_dtype_policy("float64")
    if BACKEND == "jax":
        import jax

        with jax.enable_x64():
            yield
    else:
        yield


class Product(keras.Layer):
    """Dense rounds to float32 on some backends."""

    def build(self, shape):
        self.kernel = self.add_weight((3, 2))

    def call(self, x):
        return x @ self.kernel.value


def test_float64_arrays_keep_their_precision_in_a_float64_model(float64):
    random = np.random.default_rng(0)
    x, gradient = random.normal(size=(8, 3)), random.normal(size=(8, 2))
    layer = Product()
    model = kx.ExtGradModel(keras.Sequential([layer]), hooks=kx.Scale(0.1))
    model.compile(keras.optimizers.SGD(1.0), run_eagerly=True)
    found = model.record(x).backward(gradient) / ops.convert_to_tensor(3)
    assert_close(found.weights, [0.1 * x.T @ gradient / 3], 1e-14)
    kernel = array(layer.kernel).copy()
    model.apply_gradients([x.T @ gradient])
    assert_close(layer.kernel, kernel - x.T @ gradient, 1e-14)
    of_input, of_kernel = kx.vjp(layer, x, weights=layer.weights).backward(gradient)
    assert_close([of_input, of_kernel], [gradient @ array(layer.kernel).T, x.T @ gradient], 1e-14)


class Penalty(kx.GradientHook):
    def on_activation(self, activation, ctx):
        self.add_loss(0.5 * ops.mean(activation**2))


class Penalized(keras.Layer):
    def call(self, x):
        self.add_loss(0.5 * ops.mean(x**2))
        return x


@pytest.mark.parametrize(
    ("at", "stages", "parts"), [("d1", 0, 1), ("d1", 2, 2), (None, 0, 1)], ids=str
)
def test_a_loss_that_a_hook_adds_counts(at, stages, parts):
    first, last = mlp(4, 2).layers
    stack = [first, last, Penalized()] if at is None else [first, Penalized(), last]
    stock = keras.Sequential([keras.Input((3,)), *stack])
    net = kx.partition(mlp(4, 2), stages, recompute=True) if stages else mlp(4, 2)
    ours = kx.ExtGradModel(net, hooks=Penalty(at=at), micro_batches=parts)
    results = [(after_steps(m, X, Y, 3), m.evaluate(X, Y, verbose=0)) for m in (ours, stock)]
    assert_close(*results)


def test_a_loss_that_a_hook_adds_too_late_is_refused():
    class Late(kx.GradientHook):
        def on_gradient(self, grad, ctx):
            self.add_loss(ops.sum(grad))

    with pytest.raises(ValueError, match=r"'late' calls `add_loss` outside `on_activation`"):
        after_steps(kx.ExtGradModel(mlp(2), hooks=Late(name="late")), X, Y, 1, **EAGER)


@pytest.mark.needs("graph")
def test_a_model_whose_only_variables_are_raw_gives_a_warning():
    import tensorflow as tf

    class Raw(kx.ExtGradModel):
        def __init__(self):
            super().__init__(hooks=kx.Supply())
            self.kernel = tf.Variable(tf.ones((3, 2)))

        def call(self, x):
            return x @ self.kernel

    with pytest.warns(UserWarning, match=r"not have any trainable weights.*`tf\.Variable`"):
        after_steps(Raw(), X, Y, 1, loss=None)


@pytest.mark.parametrize("loss", [None, "mse"])
def test_the_loss_that_a_custom_step_returns_reaches_history(loss):
    class Own(kx.ExtGradModel):
        def fit_step(self, x, y, sample_weight):
            self.apply_gradients(self.record(x, y).backward(y))
            return {"loss": ops.convert_to_tensor(7.0)}

    model = Own(mlp(2))
    model.compile("sgd", loss)
    assert model.fit(X, Y, batch_size=4, epochs=2, verbose=0).history["loss"] == [7, 7]


@pytest.mark.needs("train-step")
def test_so_does_that_of_a_train_step():
    class Own(kx.ExtGradModel):
        def train_step(self, data):
            self.apply_gradients(self.record(data[0]).backward(data[1]))
            return {"loss": ops.convert_to_tensor(7.0)}

    model = Own(mlp(2))
    model.compile("sgd", run_eagerly=True)
    assert model.fit(X, Y, verbose=0).history == {"loss": [7]}


def test_the_loss_that_a_custom_step_applied_is_a_mean_over_the_epoch():
    class Own(kx.ExtGradModel):
        def fit_step(self, x, y, sample_weight):
            self.apply_gradients(grads := self.gradients(x, y))
            return {"loss": grads.loss}

    def history(model):
        model.compile("sgd", "mse")
        return model.fit(X, Y, batch_size=4, shuffle=False, verbose=0).history

    assert_close(history(Own(mlp(2))), history(mlp(2)))


@pytest.mark.parametrize("scaled", [False, True])
def test_a_supply_below_the_top_trains_with_a_multi_optimizer(scaled):
    net = mlp(2, 2, 2, activation=None)
    upper = keras.optimizers.SGD(0.5)
    choice = keras.optimizers.OptimizerMap(keras.optimizers.SGD(0.1), {".*d3.*": upper})
    optimizer = keras.optimizers.MultiOptimizer(choice)
    optimizer = keras.optimizers.LossScaleOptimizer(optimizer, 4.0) if scaled else optimizer
    before, model = net.get_weights(), kx.ExtGradModel(net, hooks=kx.Supply(at="d1"))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Gradients do not exist")
        found = after_steps(model, X, Y, 1, loss=None, optimizer=optimizer)[1]
    assert_close(found, [before[0] - 0.1 * X.T @ Y, -0.1 * Y.sum(0), *before[2:]])


@pytest.mark.once
@pytest.mark.parametrize("taker", [kx.ExtGradModel, kx.Stage, lambda net: kx.partition(net, 2)])
def test_a_model_of_another_library_is_named_with_the_way_out(taker):
    import tensorflow as tf
    import torch

    legacy = type("Sequential", (tf.Module,), {"__module__": "tf_keras.src.engine.sequential"})
    for model, message in [
        (legacy(), r"Sequential is from `tf_keras`.*set_weights"),
        (tf.Module(), r"is a `tf\.Module`.*add_weight"),
        (torch.nn.Linear(1, 1), r"Linear is a `torch\.nn\.Module`.*TorchModule"),
    ]:
        with pytest.raises(TypeError, match=message):
            taker(model)


def test_a_layer_that_is_unfrozen_in_a_frozen_network_keeps_its_regularizer():
    def make():
        dense = layers.Dense(2, kernel_regularizer=keras.regularizers.L2(1.0))
        net = keras.Sequential([keras.Input((3,)), layers.Dense(3), dense])
        net.trainable, dense.trainable = False, True
        return net

    models = kx.ExtGradModel(seeded(make)), keras.Sequential([keras.Input((3,)), seeded(make)])
    assert_close(*(after_steps(model, X, Y, **EAGER) for model in models))
