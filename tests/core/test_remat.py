"""Hooks inside `keras.remat` and `RematScope`."""

import keras
import pytest
import torch
from keras import layers, ops

import keras_extgrad as kx
from tests import native
from tests.fuzz.races import races
from tests.oracles import ScaleGradient, after_steps, assert_close, normal, seeded
from tests.support import BACKEND

X, Y = normal(8, 3), normal(8, 2, seed=1)


class Block(keras.Layer):
    def __init__(self, between=lambda x: x):
        super().__init__()
        self.first, self.last = layers.Dense(4, "tanh", name="inner"), layers.Dense(2)
        self.first.build((None, 3))
        self.last.build((None, 4))
        self.between, self.built = between, True

    def call(self, x):
        return self.last(self.between(self.first(x)))


class Wrapping(keras.Model):
    def __init__(self, wrap):
        super().__init__()
        self.block, self.wrap = Block(), wrap

    def call(self, x):
        return self.wrap(self.block)(x)


def scoped():
    with keras.RematScope("full"):
        return keras.Sequential([keras.Input((3,)), Block()])


class Double(kx.GradientHook):
    def on_activation(self, activation, ctx):
        ctx.log("calls", 1.0)
        return 2 * activation


@pytest.mark.parametrize("make", [lambda: Wrapping(keras.remat), scoped], ids=["remat", "scope"])
def test_hooks_act_on_activations_and_gradients_inside(mode, make):
    model = kx.ExtGradModel(seeded(make), hooks=[Double(at="inner"), kx.Scale(0.25, at="inner")])
    scale = ScaleGradient(0.25)
    twin = keras.Sequential([keras.Input((3,)), seeded(Block, lambda x: scale(2 * x))])
    assert_close(after_steps(model, X, Y, **mode)[1], after_steps(twin, X, Y)[1])


def test_a_gradient_inside_can_be_read():
    found = []
    for wrap in (keras.remat, lambda block: block):
        model = kx.ExtGradModel(seeded(Wrapping, wrap))
        found.append(model.gradients(X, Y, at="inner", loss="mse").at["inner"])
    assert_close(*found)


def own_checkpoint(block):
    if BACKEND == "torch":
        return lambda x: torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False)
    wrap = native.jax.checkpoint if BACKEND == "jax" else native.tf.recompute_grad
    return wrap(lambda x: block(x))


def test_inside_the_backends_own_recomputation_a_hook_is_refused_for_that_reason():
    model = kx.ExtGradModel(Wrapping(own_checkpoint), hooks=Double(at="inner"))
    with pytest.raises(ValueError, match=r"'inner'.*the backend recomputes.*kx.Stage"):
        model.gradients(X, loss=lambda y, output: ops.sum(output))


@pytest.mark.parametrize("way", ["parts", "record", "snapshot"])
def test_each_pass_through_remat_reads_its_own_weights(way):
    """JAX keeps the trace of a function that lives on, as this block does."""
    expected = after_steps(seeded(Wrapping, lambda block: block), X, Y)[1]
    model = kx.ExtGradModel(seeded(Wrapping, keras.remat), micro_batches=1 + (way == "parts"))
    after_steps(model, X, Y, 2 * (way == "parts"))
    for _ in range(2 * (way != "parts")):
        model.apply_gradients(model.record(X, Y, snapshot=way == "snapshot").backward())
    assert_close(model.get_weights(), expected)


@pytest.mark.needs("graph")
@pytest.mark.parametrize("parts", [1, 2])
def test_no_update_overtakes_a_recomputation_as_it_can_in_stock_fit(parts):
    def races_of(model):
        model.compile("sgd", "mse", jit_compile=False)
        return races(lambda: model.fit(X, Y, batch_size=5, verbose=0))

    assert races_of(Wrapping(keras.remat))
    assert not races_of(kx.ExtGradModel(Wrapping(keras.remat), micro_batches=parts))
