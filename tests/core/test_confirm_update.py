"""The parts of the hook protocol for a step that someone else takes too."""

import keras
import numpy as np
import pytest

import keras_extgrad as kx
from keras_extgrad import host

X, Y = np.ones((4, 2), "float32"), np.zeros((4, 1), "float32")


def compiled(hook, optimizer="sgd"):
    layers = [keras.layers.Dense(3, name="first"), keras.layers.Dense(1, name="last")]
    model = kx.ExtGradModel(keras.Sequential([keras.Input((2,)), *layers]), hooks=[hook])
    model.compile(optimizer, "mse")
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


@pytest.mark.parametrize(("at", "expected"), [("first", set()), ("last", {"last"})])
def test_a_hook_knows_whether_its_site_is_the_output(at, expected):
    assert compiled(Asks(bool, at=at)).hooks[0].spec.output_sites == expected


def test_a_snapshot_gives_the_gradient_from_before_an_update():
    model = compiled(kx.Scale(1.0))
    run, expected = model.record(X, Y, snapshot=True), model.gradients(X, Y)
    model.apply_gradients(expected)
    for got, want in zip(run.backward().weights, expected.weights, strict=True):
        np.testing.assert_allclose(*map(keras.ops.convert_to_numpy, (got, want)), atol=1e-6)
