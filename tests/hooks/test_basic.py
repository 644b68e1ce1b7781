import collections

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_extgrad as kx
from tests.oracles import assert_close, mlp, normal, stock_gradients

X, Y = normal(8, 3), normal(8, 1, seed=1)


def two_layers():
    first, second = (
        layers.Dense(4, "relu", name="l1_dense"),
        layers.Dense(1, "relu", name="l2_dense"),
    )
    net = keras.Sequential([keras.Input((3,)), first, second])
    net.set_weights([normal(3, 4), np.ones(4), np.abs(normal(4, 1)), np.ones(1)])
    return net


@pytest.mark.parametrize(
    ("hook", "factor"),
    [
        (lambda: kx.Scale(0.1, at="l1_dense"), 0.1),
        (lambda: kx.Reverse(0.5, at="l1_dense"), -0.5),
        (lambda: kx.Stop(at="l1_dense"), 0),
        (lambda: kx.Lambda(lambda grad, ctx: grad / 10, at="l1_dense"), 0.1),
    ],
)
def test_the_hook_scales_the_layers_below_and_leaves_those_above(hook, factor):
    net = two_layers()
    plain = stock_gradients(net, X, Y)
    assert all(np.any(gradient != 0) for gradient in plain)
    found = stock_gradients(kx.ExtGradModel(net, hooks=hook()), X, Y)
    assert_close(found, [factor * plain[0], factor * plain[1], *plain[2:]], 1e-4)


def test_each_layer_runs_forward_and_backward_once_however_many_hooks_there_are():
    counts = collections.Counter()

    class Counted(keras.Layer):
        def call(self, x):
            @ops.custom_gradient
            def identity(x):
                def backward(*args, upstream=None):
                    counts[self.name, "backward"] += 1
                    return args[0] if upstream is None else upstream

                return x * 1, backward

            counts[self.name, "forward"] += 1
            return identity(x)

    stack = [layers.Dense(4, name="d1"), Counted(name="a"), layers.Dense(4), Counted(name="b")]
    net = keras.Sequential([keras.Input((3,)), *stack, layers.Dense(1)])
    model = kx.ExtGradModel(net, hooks=[kx.Scale(0.1, at=at) for at in ("d1", "a", "b", None)])
    model.compile("sgd", "mse", run_eagerly=True)
    model.train_on_batch(X, Y)
    counts.clear()
    model.train_on_batch(X, Y)
    assert counts == {(name, way): 1 for name in "ab" for way in ("forward", "backward")}


def test_hooks_at_one_site_run_in_list_order():
    hooks = [kx.Stop(), kx.Lambda(lambda grad, ctx: grad + 1), kx.Scale(3)]
    assert_close(
        stock_gradients(kx.ExtGradModel(mlp(1), hooks=hooks), X, Y)[1], np.full(1, 3.0 * len(X))
    )


def factors_seen(reverse, callback, mode):
    """The factor by which each of four steps multiplied a gradient of ones."""
    traces, seen = [], []

    def ones(activation, ctx):
        traces.append(None)
        return ops.ones_like(activation)

    def note(batch, logs):
        seen.append(-logs["seen/mean"] * (batch + 1) - sum(seen))
        callback(batch)

    spy = kx.Lambda(lambda grad, ctx: ctx.log("mean", grad), name="seen")
    model = kx.ExtGradModel(mlp(1), hooks=[kx.Supply(ones), reverse, spy])
    model.compile("sgd", **mode)

    class Note(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            note(batch, logs)
            traced.append(len(traces))

    traced = []
    model.fit(X, batch_size=2, callbacks=[Note()], verbose=0)
    return seen, traced


def test_a_factor_set_by_a_callback_acts_at_the_next_step_without_retracing(mode):
    reverse = kx.Reverse(1.0)
    seen, traced = factors_seen(reverse, lambda batch: setattr(reverse, "factor", batch + 2), mode)
    assert seen == pytest.approx([1, 2, 3, 4], rel=1e-5)
    assert reverse.factor == 5
    assert traced[-1] == traced[0] or mode.get("run_eagerly")


def test_a_factor_can_be_a_schedule_of_the_step_and_become_a_number():
    reverse = kx.Reverse(keras.optimizers.schedules.ExponentialDecay(8.0, 1, 0.5))
    seen, _ = factors_seen(reverse, lambda batch: batch == 2 and setattr(reverse, "factor", 7), {})
    assert seen == pytest.approx([8, 4, 2, 7], rel=1e-5)


@pytest.mark.parametrize("factor", ["0.5", float("nan"), None, [1, 2]])
def test_a_factor_that_is_no_number_is_refused(factor):
    with pytest.raises((TypeError, ValueError), match="`factor` of hook 'hook'"):
        kx.Scale(factor, name="hook")


@pytest.mark.parametrize("kind", [kx.Scale, kx.Noise, kx.CAGrad, kx.DPSGD])
def test_a_setting_that_is_needed_cannot_become_none(kind):
    hook = kind(0.5)
    [name] = {"factor", "stddev", "c", "clip_norm"} & set(hook.get_config())
    before = getattr(hook, name)
    with pytest.raises(TypeError, match=f"`{name}` of hook .* must be a number or a schedule"):
        setattr(hook, name, None)
    assert getattr(hook, name) == before
