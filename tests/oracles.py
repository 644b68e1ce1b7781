"""Models, data and reference results that share no code with the package."""

import keras
import numpy as np
from keras import layers, ops


def array(tensor):
    if type(tensor).__name__ == "IndexedSlices":
        dense = np.zeros(np.asarray(tensor.dense_shape), "float32")
        np.add.at(dense, np.asarray(tensor.indices), np.asarray(tensor.values))
        return dense
    return np.asarray(ops.convert_to_numpy(tensor))


def assert_close(actual, expected, tolerance=1e-5):
    """Compares nested tensors. A tolerance of zero asks for the same bits."""
    actual, expected = keras.tree.flatten(actual), keras.tree.flatten(expected)
    assert len(actual) == len(expected) > 0
    for a, b in zip(actual, expected, strict=True):
        assert (a is None) == (b is None)
        if a is not None:
            assert array(a).shape == array(b).shape
            np.testing.assert_allclose(
                array(a), array(b), rtol=tolerance, atol=tolerance / 10, equal_nan=False
            )


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


def mlp(*units, inputs=3, activation="tanh", seed=0):
    """Dense layers `d1`, `d2`, ...; the last is linear. One seed gives the same weights."""
    keras.utils.set_random_seed(seed)
    activations = [activation] * (len(units) - 1) + [None]
    stack = [
        layers.Dense(size, function, name=f"d{index + 1}")
        for index, (size, function) in enumerate(zip(units, activations, strict=True))
    ]
    return keras.Sequential([keras.Input((inputs,)), *stack], name="net")


def stock_gradients(net, x, y, loss="mse", sample_weight=None):
    """The weight gradients, read off one stock SGD step, after which the weights are put back."""
    before = net.get_weights()
    start = [array(weight).copy() for weight in net.trainable_weights]
    net.compile(keras.optimizers.SGD(1.0), loss)
    net.train_on_batch(x, y, sample_weight)
    found = [old - array(new) for old, new in zip(start, net.trainable_weights, strict=True)]
    net.set_weights(before)
    return found


def state_of(model):
    """Copies of the weights and of the optimizer's variables."""
    return [array(v).copy() for v in (*model.weights, *model.optimizer.variables)]


class ScaleGradient(keras.Layer):
    """Does what `Scale` does, in a stock model. A power of two as `factor` rounds nothing."""

    def __init__(self, factor, **kwargs):
        super().__init__(**kwargs)
        self.factor, self.supports_masking = factor, True

    def call(self, x):
        frozen = ops.stop_gradient(x)
        return frozen + self.factor * (x - frozen)


def after_steps(model, x, y, steps=2, loss="mse", optimizer=None, **mode):
    """The losses of some steps, and the weights after them."""
    model.compile(optimizer or keras.optimizers.SGD(0.1), loss, **mode)
    keras.utils.set_random_seed(1)
    return [model.train_on_batch(x, y) for _ in range(steps)], model.get_weights()


def seeded(make, *args):
    """`make(*args)`, with the same weights each time."""
    keras.utils.set_random_seed(0)
    return make(*args)
