"""A pass that is run again has to give what it gave the first time."""

import keras
import numpy as np
import pytest
import torch
from keras import layers, ops

import keras_extgrad as kx
from tests import native
from tests.oracles import array, assert_close, normal
from tests.support import BACKEND, supports

X = normal(8, 3)
on_torch = pytest.mark.skipif(BACKEND != "torch", reason="It is about PyTorch's own state.")


class Gain(layers.Dense):
    """Its output is normalised, which leaves its norm and its sums the same for any gain."""

    gain = 1.0

    def call(self, x):
        return ops.normalize(ops.tanh(self.gain * super().call(x)))


class Drawing(layers.Dense):
    def call(self, x):
        return ops.multiply(super().call(x), np.random.rand(3).astype("float32"))


class Twice(keras.Model):
    def __init__(self, block, recompute=True):
        super().__init__()
        self.block = kx.Stage(block, recompute=recompute)
        self(X)

    def call(self, x):
        for self.block.layer.gain in (1.0, 1.01):
            x = self.block(x)
        return x


@pytest.mark.parametrize("kind", [Gain, Drawing])
def test_a_stage_whose_repeat_differs_is_refused_before_any_update(kind, mode):
    model = kx.ExtGradModel(Twice(kind(3)))
    model.compile("sgd", "mse", **mode)
    before = model.get_weights()
    with pytest.raises(ValueError, match="another result when it was recomputed"):
        model.train_on_batch(X, X)
    assert_close(model.get_weights(), before, 0)


def test_it_is_refused_under_someone_elses_backward_pass():
    net = Twice(Gain(3))

    def gradients():
        return native.gradients(lambda: ops.sum(net(X, training=True)), net.weights)

    if BACKEND == "jax":  # Under a transformation, nothing can raise.
        assert np.isnan(array(native.compiled(gradients)()[0])).all()
    else:
        with pytest.raises(Exception, match="another result when it was recomputed"):
            (native.compiled(gradients) if supports("graph") else gradients)()


def test_a_run_whose_repeat_differs_is_refused():
    model = kx.ExtGradModel(keras.Sequential([keras.Input((3,)), Drawing(3)]))
    with pytest.raises(ValueError, match="another result when it was recomputed"):
        model.record(X, recompute=True).backward(X)


def test_each_example_s_gradient_follows_an_attribute_that_changes_between_calls():
    class Warming(keras.Model):
        def call(self, x):
            for block.gain in gains:
                x = self.block(x)
            return x

    net, block, gains = Warming(), Gain(3), [1.0, 1.0]
    net.block = block
    (model := kx.ExtGradModel(net)).compile("sgd", "mse")
    model.gradients(X, X, per_example=True)
    gains[0] = 2.0
    found = model.gradients(X, X, per_example=True).weights
    assert_close([gradient[0] for gradient in found], model.gradients(X[:1], X[:1]).weights, 1e-4)


@on_torch
def test_a_named_generator_is_refused():
    generator = torch.Generator()
    mask = layers.Lambda(
        lambda x: x * torch.rand(x.shape, generator=generator), lambda shape: shape
    )
    stage = kx.Stage(keras.Sequential([keras.Input((3,)), layers.Dense(3), mask]), recompute=True)
    with pytest.raises(ValueError, match="another result when it was recomputed"):
        stage(X, training=True).sum().backward()


@on_torch
def test_the_repeat_runs_under_the_autocast_of_the_first_pass():
    class Product(layers.Dense):
        def call(self, x):
            return torch.tanh(30 * torch.nn.functional.linear(x, self.kernel.value)).float()

    def gradient(layer):
        with torch.autocast("cpu", torch.bfloat16):
            loss = layer(X, training=True).sum()
        return torch.autograd.grad(loss, body.kernel.value)[0]

    (body := Product(3)).build(X.shape)
    assert_close(gradient(kx.Stage(body, recompute=True)), gradient(body), 0)


def test_an_attribute_that_only_the_derivative_reads_must_not_change():
    class Reversal(layers.Dense):
        def call(self, x):
            x = super().call(x)
            return ops.stop_gradient(x + self.gain * x) - self.gain * x

    model = kx.ExtGradModel(Twice(Reversal(3)))
    model.compile("sgd", "mse")
    with pytest.raises(ValueError, match="another result when it was recomputed"):
        model.gradients(X, X)
