"""Attached hooks under stock `fit` and under loops of a user's own."""

import contextlib
import gc
import warnings
import weakref

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_extgrad as kx
from tests import native
from tests.oracles import ScaleGradient, after_steps, array, assert_close, mlp, normal
from tests.support import supports

X, Y = normal(8, 3), normal(8, 2, seed=1)
stateless = pytest.mark.skipif(supports("attached-state"), reason="It is not refused here.")


def scaled_twin(factor=0.25):
    first, last = mlp(4, 2).layers
    return keras.Sequential([keras.Input((3,)), first, ScaleGradient(factor), last])


def mse(forward):
    return ops.mean(ops.square(ops.subtract(ops.cast(forward(X), "float32"), Y)))


def fit(model, epochs=2, **options):
    return model.fit(X, Y, batch_size=4, epochs=epochs, shuffle=False, verbose=0, **options).history


class Halve(kx.GradientHook):
    def on_weight_gradients(self, grads, weights, ctx):
        return [grad / 2 for grad in grads]


def hooks():
    clip = kx.Clip(norm=0.05, at="d1")
    return [
        kx.Scale(lambda step: 1 / ops.cast(step + 1, "float32")),
        clip,
        Halve(at="d2"),
        kx.Monitor(),
    ]


def test_stock_fit_equals_the_model_with_the_hook_as_a_layer(mode):
    net = mlp(4, 2)
    kx.attach(net, kx.Scale(0.25, at="d1"))
    assert_close(after_steps(net, X, Y, **mode), after_steps(scaled_twin(), X, Y, **mode))


@pytest.mark.parametrize("policy", ["float32", "mixed_float16"])
def test_stock_fit_equals_an_extgradmodel_in_weights_and_logs(mode, policy):
    keras.config.set_dtype_policy(policy)
    ours, net, attached = kx.ExtGradModel(mlp(4, 2), hooks=hooks()), mlp(4, 2), hooks()
    kx.attach(net, attached)
    found = []
    for model in (ours, net):
        model.compile(keras.optimizers.SGD(0.1), "mse", **mode)
        found.append(fit(model, validation_data=(X, Y)))
    assert found[0].keys() == found[1].keys()
    tolerance = 1e-5 if policy == "float32" else 5e-3
    assert_close([found[1], net.get_weights()], [found[0], ours.get_weights()], tolerance)
    assert attached[-1].history["d1/norm"] == found[1]["monitor/d1/norm"]


@pytest.mark.parametrize("policy", ["float32", "mixed_float16"])
def test_a_loop_of_ones_own_equals_an_extgradmodel(mode, policy):
    def optimizer():
        sgd = keras.optimizers.SGD(0.1)
        return sgd if policy == "float32" else keras.optimizers.LossScaleOptimizer(sgd, 256.0)

    keras.config.set_dtype_policy(policy)
    ours, net, given = kx.ExtGradModel(mlp(4, 2), hooks=hooks()[1:]), mlp(4, 2), optimizer()
    ours.compile(optimizer(), "mse")
    expected = ours.fit(np.tile(X, (2, 1)), np.tile(Y, (2, 1)), 8, shuffle=False, verbose=0).history
    with kx.attach(net, hooks()[1:], optimizer=given) as attached:
        native.loop(net, given, mse, **mode)
    tolerance = 1e-5 if policy == "float32" else 5e-3
    assert_close(net.get_weights(), ours.get_weights(), tolerance)
    del expected["loss"]
    assert_close(attached.logs(reset=True), {k: v for k, [v] in expected.items()}, tolerance)
    assert attached.logs() == {}


def test_without_an_optimizer_hooks_act_and_log_in_each_backward_pass(mode):
    net, twin = mlp(4, 2), scaled_twin()
    with kx.attach(net, [kx.Scale(0.25, at="d1"), kx.Monitor(at="d2")]) as attached:
        found = native.compiled(lambda: native.gradients(lambda: mse(net), net.weights), **mode)()
    assert_close(found, native.gradients(lambda: mse(twin), twin.weights))
    expected = np.linalg.norm(2 * (array(net(X)) - Y) / Y.size)
    assert attached.logs()["monitor/d2/norm"] == pytest.approx(expected, rel=1e-5)


def test_attaching_and_removing_take_effect_at_the_next_fit_and_leave_no_trace(mode):
    def moves():
        before = array(net.layers[0].kernel).copy()
        history = fit(net, 1)
        return not np.array_equal(before, array(net.layers[0].kernel)), len(history) > 1

    net = mlp(4, 2)
    net.compile("sgd", "mse", **mode)
    assert moves() == (True, False)
    attributes = [set(vars(layer)) for layer in (net, *net.layers, net.optimizer)]
    attached = kx.attach(net, [scale := kx.Scale(0.0, at="d1"), kx.Monitor()])
    assert moves() == (False, True)
    with kx.paused():
        assert moves()[0]
    assert moves() == (False, True)
    scale.factor = 1.0
    assert moves() == (True, True)
    scale.factor = 0.0
    attached.remove()
    assert moves() == (True, False)
    assert [set(vars(layer)) for layer in (net, *net.layers, net.optimizer)] == attributes


def test_hooks_on_a_part_of_a_model_act_in_the_fit_of_the_whole(mode):
    inner, head = mlp(4, 2), layers.Dense(2)
    outer = keras.Sequential([keras.Input((3,)), inner, head])
    outer.compile("sgd", "mse", **mode)
    fit(outer, 1)
    kx.attach(inner, [kx.Stop(), kx.Monitor()])
    before = outer.get_weights()
    history = fit(outer, 1)
    moved = [not np.array_equal(*pair) for pair in zip(before, outer.get_weights(), strict=True)]
    assert moved == [False] * 4 + [True] * 2
    assert history["monitor/norm"] == [0]


def test_attached_hooks_run_after_a_models_own_and_in_the_order_of_attaching():
    def noting(name):
        return kx.Lambda(lambda grad, ctx: order.append(name), at="d1")

    order, model = [], kx.ExtGradModel(mlp(4, 2), hooks=noting("own"))
    model.compile("sgd", "mse")
    model.gradients(X, Y)
    kx.attach(model.wrapped, [noting("a"), noting("b")])
    kx.attach(model, noting("c"))
    order.clear()
    model.gradients(X, Y)
    assert order == ["own", "a", "b", "c"]


def test_a_hook_attached_inside_an_extgradmodel_sees_no_loss_scale(mode):
    found = []
    for is_attached in (False, True):
        clip = kx.Clip(norm=0.05, at="d1")
        model = kx.ExtGradModel(mlp(4, 2), hooks=() if is_attached else clip)
        kx.attach(model.wrapped, clip if is_attached else [])
        optimizer = keras.optimizers.SGD(0.1, loss_scale_factor=64.0)
        found.append(after_steps(model, X, Y, optimizer=optimizer, **mode))
    assert_close(*found)


def test_a_hook_that_hides_an_overflow_does_not_hide_it_from_the_optimizer(mode):
    keras.config.set_dtype_policy("mixed_float16")
    net, optimizer = mlp(4, 2), keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(), 2.0**30)
    before = net.get_weights()
    kx.attach(net, kx.Clip(value=1e-9))
    assert_close(after_steps(net, X, Y, 1, optimizer=optimizer, **mode)[1], before, 0)
    assert array(optimizer.dynamic_scale) == 2.0**29


def test_behind_a_softmax_the_site_is_the_logits(mode):
    net = keras.Sequential([keras.Input((3,)), layers.Dense(2, "softmax", name="d")])
    labels = np.eye(2, dtype="float32")[np.arange(8) % 2]
    expected = np.linalg.norm((array(net(X)) - labels) / 8)
    kx.attach(net, kx.Monitor(at="d"))
    net.compile("sgd", "categorical_crossentropy", **mode)
    assert_close(net.fit(X, labels, verbose=0).history["monitor/d/norm"], [expected])


@pytest.mark.parametrize("at", ["d1", None, kx.input_of("d1")], ids=str)
def test_on_activation_changes_the_output_and_adds_a_loss(mode, at):
    class Shift(kx.GradientHook):
        def on_activation(self, activation, ctx):
            ctx.log("mean", activation)
            self.add_loss(ops.mean(ops.square(activation)))
            return activation + 1

    ours, net = kx.ExtGradModel(mlp(4, 2), hooks=Shift(at=at, name="s")), mlp(4, 2)
    kx.attach(net, Shift(at=at, name="s"))
    found = []
    for model in (ours, net):
        model.compile("sgd", "mse", **mode)
        found.append([fit(model, validation_data=(X, Y)), model.predict(X, verbose=0)])
    assert found[0][0].keys() == found[1][0].keys()
    assert_close(*found)


def test_paused_calls_and_true_derivatives_set_no_hook_off(mode):
    def loss(net, paused):
        with paused():
            hidden = net(X[:4])
        slope = kx.grad(net)(X) + kx.vjp(net, X).backward(np.ones((8, 2)))[0][0]
        return ops.sum(hidden) + ops.sum(ops.stop_gradient(slope)) * ops.sum(hidden)

    def gradients(net):
        return native.gradients(lambda: loss(net, kx.paused), net.weights)

    net, expected = mlp(4, 2), gradients(mlp(4, 2))
    with kx.attach(net, kx.Reverse(3.0, at="d1")):
        assert_close(native.compiled(lambda: gradients(net), **mode)(), expected)


@pytest.mark.parametrize("wrap", [lambda layer: kx.Stage(layer, recompute=True), keras.remat])
@pytest.mark.parametrize("is_paused", [False, True])
def test_hooks_act_once_inside_a_recomputed_part(mode, wrap, is_paused):
    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.body = mlp(4, 2)
            self.run = wrap(self.body)

        def call(self, x):
            with kx.paused() if is_paused else warnings.catch_warnings():
                return self.run(x)

    net = Net()
    kx.attach(net, kx.Scale(0.25, at="d1"))
    expected = after_steps(scaled_twin(1.0 if is_paused else 0.25), X, Y)
    assert_close(after_steps(net, X, Y, **mode), expected)


class Centre(kx.GradientHook):
    def build(self, shapes):
        [shape] = shapes.values()
        self.mean = self.add_weight(shape=shape[1:], initializer="zeros")

    def on_gradient(self, grad, ctx):
        ctx.accumulate("mean", ops.sum(grad, axis=0) / ctx.batch_size)
        return grad - self.mean

    def on_update(self, totals, ctx):
        self.mean.assign(totals["mean"] * ops.cast(ctx.step + 1, "float32"))


@pytest.mark.needs("attached-state")
def test_a_hook_with_state_updates_when_the_optimizer_applies(mode):
    ours, net = kx.ExtGradModel(mlp(4, 2), hooks=Centre(at="d1")), mlp(4, 2)
    kx.attach(net, hook := Centre(at="d1"))
    losses, weights = after_steps(net, X, Y, 3, **mode)
    assert_close([losses, [*weights, hook.mean]], after_steps(ours, X, Y, 3))


def test_noise_is_that_of_an_extgradmodel(mode):
    ours, net = kx.ExtGradModel(mlp(4, 2), hooks=kx.Noise(0.1, 0, at="d1")), mlp(4, 2)
    kx.attach(net, kx.Noise(0.1, 0, at="d1"))
    assert_close(after_steps(net, X, Y, **mode)[0], after_steps(ours, X, Y, **mode)[0])


def test_a_failed_check_leaves_the_weights_as_they_were(mode):
    net = mlp(4, 2)
    before = net.get_weights()
    kx.attach(net, kx.Supply(lambda a, ctx: a * np.nan, at="d1"))
    net.compile("sgd", "mse", **mode)
    if mode.get("jit_compile"):
        with pytest.warns(UserWarning, match="2 training steps were skipped"):
            assert fit(net, 1)["skipped_steps"] == [2]
    else:
        with pytest.raises(ValueError, match="not finite"):
            net.train_on_batch(X, Y)
    assert_close(net.get_weights(), before, 0)


@pytest.mark.parametrize(
    ("hook", "message"),
    [
        (kx.Supply, "needs the labels.*ExtGradModel"),
        (kx.PCGrad, "one gradient for each loss.*ExtGradModel"),
        (lambda: kx.Stop(at="dd1"), "Did you mean 'd1'"),
        pytest.param(lambda: Centre(at="d1"), "change its state.*ExtGradModel", marks=stateless),
    ],
)
def test_what_cannot_work_is_refused_by_attach(hook, message):
    net = mlp(4, 2)
    attributes = set(vars(net))
    with pytest.raises(ValueError, match=message):
        kx.attach(net, hook())
    assert set(vars(net)) == attributes


@pytest.mark.parametrize(
    ("hook", "message"),
    [
        (lambda: kx.Lambda(lambda grad, ctx: grad * ctx.y), r"read `ctx.y`.*ExtGradModel"),
        (lambda: kx.Noise(0.1), "no optimizer counts the steps"),
        (Halve, "has no optimizer"),
    ],
)
def test_what_a_hook_turns_out_to_lack_is_named(hook, message):
    net = mlp(4, 2)
    kx.attach(net, hook())
    with pytest.raises(ValueError, match=message):
        native.gradients(lambda: mse(lambda x: net(x, training=True)), net.weights)


def test_wrong_arguments_are_refused():
    net, hook = mlp(4, 2), kx.Stop()
    with pytest.raises(TypeError, match="takes a Keras model"):
        kx.attach(net.layers[0], hook)
    with pytest.raises(TypeError, match="got no hooks"):
        kx.attach(net)
    with pytest.raises(TypeError, match="must be a Keras optimizer"):
        kx.attach(net, hook, optimizer="sgd")
    with kx.attach(net, hook), pytest.raises(ValueError, match="would run twice"):
        kx.attach(net, hook)


@pytest.mark.skipif(supports("attached-step"), reason="It is not refused here.")
def test_a_schedule_in_a_function_that_would_freeze_its_step_is_refused():
    net, optimizer = mlp(4, 2), keras.optimizers.SGD()
    kx.attach(net, hooks()[0], optimizer=optimizer)
    with pytest.raises(ValueError, match=r"`ctx.step`.*keep the values"):
        native.loop(net, optimizer, mse, jit_compile=True)


@pytest.mark.needs("xla")
def test_totals_that_cannot_reach_the_optimizer_are_not_dropped_in_silence():
    net, optimizer = mlp(4, 2), keras.optimizers.SGD()
    kx.attach(net, kx.Monitor(), optimizer=optimizer)
    found = native.compiled(lambda: native.gradients(lambda: mse(net), net.weights))()
    with pytest.warns(UserWarning, match="apply it in one function"):
        optimizer.apply(found, net.weights)


@pytest.mark.needs("xla")
def test_a_monitor_reports_though_its_totals_cannot_reach_apply_gradients():
    model = kx.ExtGradModel(mlp(4, 2), hooks=kx.Monitor(at="d2"))
    model.compile("sgd", "mse")
    model.gradients(X, Y)
    attached, weights = kx.attach(model), model.trainable_weights
    norm = np.linalg.norm(2 * (array(model(X)) - Y) / Y.size)
    model.apply_gradients(native.compiled(lambda: native.gradients(lambda: mse(model), weights))())
    assert attached.logs()["monitor/d2/norm"] == pytest.approx(norm, rel=1e-4)


def test_another_optimizer_than_the_named_one_is_pointed_out():
    net = mlp(4, 2)
    kx.attach(net, Halve(), optimizer=keras.optimizers.Adam(name="named"))
    with pytest.warns(UserWarning, match=r"wait for \['named'\]"):
        native.loop(net, keras.optimizers.SGD(), mse, 1, run_eagerly=True)


@pytest.mark.needs("graph")
def test_a_compiled_model_under_an_eager_tape_has_its_hooks_and_logs():
    net, twin = mlp(4, 2), scaled_twin()
    with kx.attach(net, [kx.Scale(0.25, at="d1"), kx.Monitor(at="d2")]) as attached:
        forward = native.compiled(net)
        found = native.gradients(lambda: mse(forward), net.weights)
    assert_close(found, native.gradients(lambda: mse(twin), twin.weights))
    assert attached.logs()["monitor/d2/norm"] > 0


@pytest.mark.needs("tf-distribute")
def test_under_a_mirrored_strategy_a_hook_acts_or_is_refused():
    import tensorflow as tf

    def trained(scope, *hooks):
        with scope:
            kx.attach(net := mlp(4, 2), hooks)
            net.compile("sgd", "mse")
        net.fit(X, Y, batch_size=4, shuffle=False, verbose=0)
        return net.get_weights()

    def clip():
        return kx.Clip(norm=0.1, per_example=True, at="d1")

    devices = ["CPU:0", "CPU:1"]
    strategy = tf.distribute.MirroredStrategy(devices, tf.distribute.ReductionToOneDevice())
    assert_close(trained(strategy.scope(), clip()), trained(contextlib.nullcontext(), clip()))


@pytest.mark.needs("attached-state")
@pytest.mark.parametrize("kind", [kx.SyntheticGradient, kx.DirectFeedback])
def test_a_published_method_trains_attached_as_it_does_in_an_extgradmodel(kind):
    def trained(is_attached):
        net, hook = mlp(4, 2), kind(at="d1")
        model = net if is_attached and kx.attach(net, hook) else kx.ExtGradModel(net, hooks=hook)
        after_steps(model, X, Y, 4)
        return net.get_weights()

    assert_close(trained(True), trained(False), 1e-4)


@pytest.mark.needs("saved-model")
def test_a_model_with_attached_hooks_can_be_exported(tmp_path):
    import tensorflow as tf

    kx.attach(net := mlp(4, 2), [kx.Scale(0.5, at="d1"), kx.Monitor()])
    after_steps(net, X, Y)
    net.export(tmp_path / "served", verbose=False)
    loaded = tf.saved_model.load(tmp_path / "served")
    assert_close(loaded.serve(X).numpy(), net(X))


def test_attached_hooks_are_not_saved(tmp_path):
    net = mlp(4, 2)
    kx.attach(net, [kx.Stop(at="d1"), kx.Noise(0.1), kx.Monitor()])
    after_steps(net, X, Y)
    net.save(tmp_path / "net.keras")
    loaded, plain = keras.saving.load_model(tmp_path / "net.keras"), mlp(4, 2)
    plain.set_weights(net.get_weights())
    assert_close(after_steps(loaded, X, Y), after_steps(plain, X, Y), 0)


@pytest.mark.parametrize("is_removed", [False, True])
def test_a_model_with_attached_hooks_is_freed(is_removed):
    net = mlp(4, 2)
    attached = kx.attach(net, [kx.Scale(0.5, at="d1"), kx.Monitor()])
    after_steps(net, X, Y)
    attached.remove() if is_removed else None
    alive = weakref.ref(net)
    del net, attached
    after_steps(mlp(2), X, Y)  # Backends remember their last trace.
    gc.collect()
    assert alive() is None


def test_a_hook_adds_a_loss_to_a_functional_model():
    class Penalty(kx.GradientHook):
        def on_activation(self, activation, ctx):
            self.add_loss(ops.sum(activation))

    x, dense = keras.Input((1,)), layers.Dense(1, kernel_initializer="zeros")
    (net := keras.Model(x, dense(x))).compile(keras.optimizers.SGD(1.0), "mse")
    with kx.attach(net, Penalty(at=dense)):
        net.train_on_batch(np.ones((4, 1)), np.zeros((4, 1)))
    assert_close(dense.bias, np.array([-4]))
