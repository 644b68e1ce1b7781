"""The rows of the table in tests/backends.py that no other test depends on, on both their sides."""

import contextlib
import re
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_extgrad as kx
from tests import backends, native
from tests.core.test_remat import Block, Wrapping, own_checkpoint
from tests.oracles import ScaleGradient, after_steps, array, assert_close, mlp, normal, seeded
from tests.support import supports

X, Y = normal(4, 3), normal(4, 2, seed=1)


def refused_without(feature, message):
    if supports(feature):
        return contextlib.nullcontext()
    return pytest.raises(ValueError, match=message)


@pytest.mark.once
def test_each_row_of_the_table_is_read_by_a_test():
    code = "".join(path.read_text() for path in Path(__file__).parents[1].rglob("test_*.py"))
    read = re.findall(r'(?:needs|supports|refused_without)\("([\w-]+)"', code)
    assert set(read) == set(backends.FEATURES)


@pytest.mark.needs("xla")
def test_a_host_function_under_xla():
    halve = kx.Lambda(lambda grad, ctx: np.asarray(grad) / 2, host=True, name="numpy")
    with refused_without("xla-host", r"'numpy'.*jit_compile=True"):
        _, found = after_steps(kx.ExtGradModel(mlp(2), hooks=halve), X, Y, jit_compile=True)
        assert_close(found, after_steps(mlp(2), X, Y, optimizer=keras.optimizers.SGD(0.05))[1])


def test_a_call_by_hand_runs_its_python_again_unless_it_is_compiled():
    calls = []
    model = kx.ExtGradModel(mlp(2), hooks=kx.Lambda(lambda grad, ctx: calls.append(1)))
    model.compile("sgd", "mse")
    model.gradients(X, Y)
    calls.clear()
    model.gradients(X, Y)
    assert len(calls) == (0 if supports("compiled-calls") else 1)


def test_a_file_and_the_random_state_of_a_dropout_without_a_seed(tmp_path):
    model = kx.ExtGradModel(keras.Sequential([keras.Input((64,)), layers.Dropout(0.5)]))
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    first, second = (array(each(np.ones((1, 64)), training=True)) for each in (model, loaded))
    assert np.array_equal(first, second) == supports("saved-randomness")


def test_a_gradient_through_a_statistic_that_was_just_assigned_is_that_of_stock_keras():
    class Remembering(keras.Layer):
        def build(self, shape):
            self.kernel = self.add_weight(shape=(), initializer="ones")
            self.last = self.add_weight(shape=(), initializer="zeros", trainable=False)

        def call(self, x):
            self.last.assign(2 * self.kernel)
            return x * (self.kernel + self.last)

    # The loss is 3², and the output's derivative is 3 with the statistic, or 1 without it.
    gradient = 6 * (3 if supports("assigned-statistics") else 1)
    for wrap in (kx.ExtGradModel, lambda net: net):
        model = wrap(keras.Sequential([keras.Input((1,)), Remembering()]))
        kernel, _ = after_steps(model, np.ones((1, 1)), np.zeros((1, 1)), steps=1)[1]
        assert_close(kernel, 1 - 0.1 * gradient)


class Loop(keras.Layer):
    def __init__(self, after=lambda x: x):
        super().__init__()
        self.body, self.after = layers.Activation("tanh", name="body"), after

    def call(self, x):
        return ops.scan(lambda x, _: (self.after(self.body(x)), x), x, length=2)[0]


def test_a_hook_inside_a_loop():
    def net(*after):
        return keras.Sequential([keras.Input((3,)), layers.Dense(2), Loop(*after)])

    with refused_without("loop-sites", r"'body'.*control flow"):
        model = kx.ExtGradModel(seeded(net), hooks=kx.Scale(0.5, at="body"))
    if supports("loop-sites"):
        assert_close(after_steps(model, X, Y), after_steps(seeded(net, ScaleGradient(0.5)), X, Y))


def test_a_gradient_hook_inside_the_backends_own_checkpointing():
    model = kx.ExtGradModel(seeded(Wrapping, own_checkpoint), hooks=kx.Scale(0.5, at="inner"))
    with refused_without("checkpoint-sites", r"'inner'.*the backend recomputes"):
        found = after_steps(model, X, Y)
        twin = keras.Sequential([keras.Input((3,)), seeded(Block, ScaleGradient(0.5))])
        assert_close(found, after_steps(twin, X, Y))


def test_the_time_step_at_a_cell_in_an_eager_step():
    net, seen = keras.Sequential([keras.Input((3, 1)), layers.SimpleRNN(2)]), []
    hook = kx.Lambda(lambda grad, ctx: seen.append(ctx.call_index), at=layers.SimpleRNNCell)
    after_steps(kx.ExtGradModel(net, hooks=hook), X[..., None], Y, steps=1, run_eagerly=True)
    plain = [index for index in seen if isinstance(index, int)]
    assert seen and plain == ([2, 1, 0] if supports("eager-cells") else [])


def test_a_stage_with_a_device():
    with refused_without("stage-devices", "cannot have a device"):
        staged = kx.partition(mlp(4, 2), 2, devices=["CPU:0", "CPU:0"])
        assert_close(after_steps(kx.ExtGradModel(staged), X, Y), after_steps(mlp(4, 2), X, Y))


@pytest.mark.needs("local-replicas")
def test_the_rows_that_a_hook_sees_among_two_replicas():
    hook = kx.Lambda(lambda grad, ctx: ctx.log("rows", ops.shape(grad)[0]), name="seen")
    with native.replicas():
        model = kx.ExtGradModel(mlp(2), hooks=hook)
        model.compile("sgd", "mse")
        rows = model.fit(X, Y, verbose=0).history["seen/rows"]
    assert rows == [4 if supports("global-batch") else 2]
