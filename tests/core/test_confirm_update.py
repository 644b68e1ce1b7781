"""The parts of the hook protocol for a step that someone else takes too."""

import keras
import numpy as np
import pytest
from keras import ops

import keras_extgrad as kx
from keras_extgrad import host
from tests import native
from tests.oracles import array

X, Y = np.ones((4, 2), "float32"), np.zeros((4, 1), "float32")


def compiled(hook, optimizer="sgd", **options):
    layers = [keras.layers.Dense(3, name="first"), keras.layers.Dense(1, name="last")]
    model = kx.ExtGradModel(keras.Sequential([keras.Input((2,)), *layers]), hooks=[hook])
    model.compile(optimizer, "mse", **options)
    return model


class Asks(kx.GradientHook):
    uses_host = True

    def __init__(self, decide, **kwargs):
        super().__init__(**kwargs)
        self.decide = decide

    def on_activation(self, activation, ctx):
        ctx.log("bare", 2.0, prefix=False)

    def confirm_update(self, totals, ready, ctx):
        return host.call(self.decide, [ready], keras.KerasTensor((), "bool"))


def test_a_refused_step_changes_nothing_and_is_counted():
    model = compiled(Asks(lambda ready: False))
    before = model.get_weights()
    logs = model.fit(X, Y, batch_size=2, verbose=0).history
    assert (logs["skipped_steps"], logs["bare"]) == ([2], [2])
    np.testing.assert_equal(model.get_weights(), before)


def test_an_overflow_is_announced():
    heard = []
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD())
    model = compiled(Asks(lambda ready: heard.append(bool(ready)) or True), optimizer)
    model.train_on_batch(X, Y)
    model.train_on_batch(X * np.inf, Y)
    assert heard == [True, False]


class CountsSlowly(kx.GradientHook):
    """Fails a check while the loop that leads to its count is running, and can be cancelled."""

    def __init__(self):
        super().__init__(at="first")
        self.count = self.add_weight((), "zeros")

    def on_gradient(self, grad, ctx):
        ctx.accumulate("size", ops.norm(grad))

    def confirm_update(self, totals, ready, ctx):
        ctx.check(totals["size"] < 0, "It always fails.")
        one = ops.sign(totals["size"] + 1)
        self.count.assign_add(ops.fori_loop(0, 20_000, lambda _, value: value * one, one))


@pytest.mark.needs("graph")
def test_a_failed_check_waits_for_what_was_assigned_before_it():
    model = compiled(hook := CountsSlowly(), jit_compile=False)
    before = model.wrapped.get_weights()
    for _ in range(3):
        with pytest.raises(ValueError, match="It always fails"):
            model.train_on_batch(X, Y)
    assert array(hook.count) == 3
    np.testing.assert_equal(model.wrapped.get_weights(), before)


@pytest.mark.needs("graph")
def test_a_failed_check_waits_under_attached_hooks_without_an_optimizer_too():
    import tensorflow as tf

    net = keras.Sequential([keras.Input((2,)), keras.layers.Dense(3, name="first")])
    step = native.compiled(lambda x: native.gradients(lambda: ops.sum(net(x)), net.weights))
    with kx.attach(net, hook := CountsSlowly()):
        for _ in range(3):
            with pytest.raises(tf.errors.InvalidArgumentError, match="It always fails"):
                step(X)
    assert array(hook.count) == 3


@pytest.mark.parametrize(("at", "expected"), [("first", set()), ("last", {"last"})])
def test_a_hook_knows_whether_its_site_is_the_output(at, expected):
    assert compiled(Asks(bool, at=at)).hooks[0].spec.output_sites == expected


def test_a_snapshot_gives_the_gradient_from_before_an_update():
    model = compiled(kx.Scale(1.0))
    run, expected = model.record(X, Y, snapshot=True), model.gradients(X, Y)
    model.apply_gradients(expected)
    for got, want in zip(run.backward().weights, expected.weights, strict=True):
        np.testing.assert_allclose(*map(keras.ops.convert_to_numpy, (got, want)), atol=1e-6)
