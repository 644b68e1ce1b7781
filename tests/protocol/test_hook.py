import runpy

import keras
import numpy as np
import pytest
import torch
from keras import layers, ops

import keras_extgrad as kx
from keras_extgrad import backend
from tests.oracles import array, assert_close, mlp, normal, state_of, stock_gradients

X, Y = normal(8, 3), normal(8, 2, seed=1)


def compiled(hooks, net=None, optimizer=None, loss="mse", **options):
    model = kx.ExtGradModel(net or mlp(4, 2), hooks=hooks)
    model.compile(optimizer or keras.optimizers.SGD(1.0), loss, **options)
    return model


@keras.saving.register_keras_serializable("tests")
class Totals(kx.GradientHook):
    """Sums the gradient's rows over the applied steps."""

    def build(self, shapes):
        [shape] = shapes.values()
        self.total = self.add_weight(shape=shape[1:], initializer="zeros")

    def on_gradient(self, grad, ctx):
        ctx.accumulate("sum", ops.sum(grad, axis=0))

    def on_update(self, totals, ctx):
        self.total.assign_add(totals["sum"])


def test_methods_run_in_the_order_of_a_step():
    events = []

    class Spy(kx.GradientHook):
        def build(self, shapes):
            events.append((self.name, shapes))

        def on_activation(self, activation, ctx):
            events.append((self.name, "activation", ctx.training))

        def on_gradient(self, grad, ctx):
            events.append((self.name, "gradient"))

        def on_weight_gradients(self, grads, weights, ctx):
            events.append((self.name, [weight.path for weight in weights]))

        def on_update(self, totals, ctx):
            events.append((self.name, "update", int(ctx.step)))

    model = compiled([Spy(at="d1", name="a"), Spy(at="d1", name="b")], run_eagerly=True)
    assert events == [("a", {"d1": (None, 4)}), ("b", {"d1": (None, 4)})]
    model.train_on_batch(X, Y)
    model.evaluate(X, Y, verbose=0)
    events.clear()
    model.train_on_batch(X, Y)
    paths = [weight.path for weight in model.get_layer("d1").weights]
    steps = [("activation", True), ("gradient",), (paths,), ("update", 1)]
    assert events == [(name, *step) for step in steps for name in "ab"]
    events.clear()
    model.evaluate(X, Y, verbose=0)
    model.predict(X, verbose=0)
    assert events == [("a", "activation", False), ("b", "activation", False)] * 2


def test_the_context_describes_the_call():
    seen = {}

    def note(grad, ctx):
        tensors = ("x", "y", "sample_weight", "activation", "output_gradient")
        names = (*tensors, "batch_size", "mask", "name")
        seen.update({name: getattr(ctx, name) for name in names})

    net, weights = mlp(4, 2), np.arange(8, dtype="float32")
    hidden, error = net.layers[0](X), (array(net(X)) - Y) * weights[:, None] / 8
    compiled(kx.Lambda(note, at="d1"), net, run_eagerly=True).train_on_batch(X, Y, weights)
    assert [seen.pop(name) for name in ("name", "batch_size", "mask")] == ["d1", 8, None]
    assert_close(list(seen.values()), [X, Y, weights, hidden, error])


def test_a_replaced_activation_is_used_everywhere_and_differentiated(mode):
    class Double(kx.GradientHook):
        def on_activation(self, activation, ctx):
            return 2 * activation

    net = mlp(4, 2)
    first, last = net.layers
    doubled = keras.Sequential([keras.Input((3,)), first, layers.Rescaling(2.0), last])
    model = compiled(Double(at="d1"), net, **mode)
    assert_close(model.predict(X, verbose=0), doubled(X))
    assert_close(model.evaluate(X, Y, verbose=0), np.mean((array(doubled(X)) - Y) ** 2))
    assert_close(model.gradients(X, Y).weights, stock_gradients(doubled, X, Y), 1e-4)


def test_padding_stays_masked_past_a_hook():
    class Masks(kx.GradientHook):
        def on_activation(self, activation, ctx):
            return activation * 1.0

        def on_gradient(self, grad, ctx):
            ctx.log("valid", ops.sum(ops.cast(ctx.mask, "float32")))
            ctx.log("at_padding", ops.sum(ops.abs(grad[:, 2:])))

    stack = [layers.Embedding(5, 3, mask_zero=True, name="e"), layers.LSTM(2)]
    net = keras.Sequential([keras.Input((None,), dtype="int32"), *stack])
    model = compiled(Masks(at="e", name="m"), net)
    padded, y = np.array([[1, 2, 0, 0], [3, 4, 0, 0]]), Y[:2]
    unpadded_loss = np.mean((array(net(padded[:, :2])) - y) ** 2)
    logs = model.train_on_batch(padded, y, return_dict=True)
    assert logs == pytest.approx({"loss": unpadded_loss, "m/valid": 4, "m/at_padding": 0})


def test_logs_are_means_over_the_epoch_and_gradients_stay_out_of_validation(mode):
    class Logger(kx.GradientHook):
        def on_activation(self, activation, ctx):
            ctx.log("x", ctx.x)

        def on_gradient(self, grad, ctx):
            ctx.log("step", ctx.step)

        def on_update(self, totals, ctx):
            ctx.log("one", 1)

    model = compiled(Logger(name="h"), optimizer="sgd", **mode)
    history = model.fit(X, Y, 4, epochs=2, validation_data=(X[:4], Y[:4]), verbose=0).history
    assert set(history) == {"loss", "val_loss", "h/x", "val_h/x", "h/step", "h/one"}
    assert (history["h/step"], history["h/one"]) == ([0.5, 2.5], [1, 1])
    assert_close([history["h/x"][1], history["val_h/x"][1]], [X.mean(), X[:4].mean()])


def test_state_is_a_weight_but_never_a_trainable_one(mode):
    net, hook = mlp(4, 2), Totals(at="d2")
    bias = net.get_weights()[3]
    model = compiled(hook, net, keras.optimizers.SGD(0.5), **mode)
    model.fit(X, Y, batch_size=4, verbose=0)
    assert_close(hook.total, 2 * (bias - net.get_weights()[3]))
    assert len(model.trainable_weights) == 4
    assert_close(model.get_weights()[4], hook.total, 0)


def test_a_hook_kept_as_an_attribute_leaks_no_weight():
    class Learning(kx.GradientHook):
        def build(self, shapes):
            self.layer = layers.Dense(1)
            self.layer.build((None, 2))

    model = kx.ExtGradModel(mlp(4, 2))
    model.mine = Learning()
    model.hooks = [model.mine]
    assert (len(model.trainable_weights), len(model.weights)) == (4, 6)


def test_weight_hooks_see_the_layers_in_at_or_all(mode):
    class Halve(kx.GradientHook):
        def on_weight_gradients(self, grads, weights, ctx):
            return [grad / 2 for grad in grads]

    net = mlp(4, 2)
    before, plain = net.get_weights(), stock_gradients(net, X, Y)
    compiled([Halve(at="d1"), Halve()], net, **mode).train_on_batch(X, Y)
    expected = [w - g / part for w, g, part in zip(before, plain, [4, 4, 2, 2], strict=True)]
    assert_close(net.get_weights(), expected, 1e-4)


def test_new_hooks_take_effect_at_the_next_fit():
    class Swap(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            self.model.hooks = []

    model = compiled(kx.Stop())
    before = model.get_weights()
    model.fit(X, Y, epochs=2, callbacks=[Swap()], verbose=0)
    assert_close(model.get_weights(), before, 0)
    model.train_on_batch(X, Y)
    assert model.hooks == ()
    assert not np.allclose(model.get_weights()[0], before[0])


@pytest.mark.parametrize(
    ("activation", "loss", "y"),
    [("softmax", "categorical_crossentropy", [[0, 1]]), ("sigmoid", "bce", [[0, 1]])],
)
@pytest.mark.parametrize("at", [None, "head"])
def test_hooks_behind_cross_entropy_see_the_logits(activation, loss, y, at):
    def net(size):
        head = layers.Dense(2, activation, name="head")
        model = keras.Sequential([keras.Input((1,)), head])
        head.set_weights([np.array([[size, -size]]), np.zeros(2)])
        return model

    x, y = np.ones((1, 1), "float32"), np.array(y, "float32")
    identity = kx.Lambda(lambda grad, ctx: ctx.log("size", ops.max(ops.abs(grad))), at=at, name="h")
    extreme, stock = net(60.0), net(60.0)
    stock.compile(keras.optimizers.SGD(1.0), loss)
    stock.train_on_batch(x, y)
    assert compiled(identity, extreme, loss=loss).train_on_batch(x, y)[1] <= 1
    assert_close(extreme.get_weights(), stock.get_weights(), 0)

    before = extreme.get_weights()
    compiled(kx.Stop(at=at), extreme, loss=loss).train_on_batch(x, y)
    assert_close(extreme.get_weights(), before, 0)

    mild = compiled((), net(1.0), loss=loss, run_eagerly=True)
    found = mild.gradients(x, y, at=at or "output")
    error = (array(found.output) - y) / (2 if loss == "bce" else 1)
    assert_close(found.at[at or "output"], error)


@pytest.mark.needs("graph")
@pytest.mark.parametrize("eager", [True, False])
def test_a_loss_function_that_reads_raw_logits_does_not_bypass_the_hook(eager):
    import tensorflow as tf

    net = keras.Sequential([mlp(4, 2), layers.Lambda(tf.nn.softmax)])
    y = np.eye(2, dtype="float32")[[0, 1] * 4]

    def loss(y, p):
        return keras.losses.categorical_crossentropy(y, p) + ops.sum(p * p, axis=-1)

    net(X)
    expected = [g / 4 for g in stock_gradients(net, X, y, loss)]
    model = compiled(kx.Scale(0.25), net, loss=loss, run_eagerly=eager)
    assert_close(model.gradients(X, y).weights, expected, 1e-4)


@pytest.mark.filterwarnings("ignore:.*received `from_logits=True`")
def test_class_indices_and_one_hot_labels_show_one_gradient_if_a_softmax_is_taken_for_logits():
    def at_output(kind, y):
        net = keras.Sequential([mlp(4, 2), layers.Softmax()])
        model = compiled((), net, loss=kind(from_logits=True), run_eagerly=True)
        return model.gradients(X, y, at="output").at["output"]

    y, losses = np.array([0, 1] * 4), keras.losses
    expected = at_output(losses.CategoricalCrossentropy, np.eye(2)[y])
    assert_close(at_output(losses.SparseCategoricalCrossentropy, y), expected)


def test_a_softmax_without_cross_entropy_shows_its_own_gradient():
    model = compiled((), keras.Sequential([mlp(4, 2), layers.Softmax()]), run_eagerly=True)
    found = model.gradients(X, Y, at="output")
    assert_close(found.at["output"], 2 * (array(found.output) - Y) / Y.size)


def test_mixed_precision_shows_float32_gradients_without_the_loss_scale(mode):
    def size(policy):
        def note(grad, ctx):
            assert keras.backend.standardize_dtype(grad.dtype) == "float32"
            ctx.log("norm", ops.norm(grad))

        keras.config.set_dtype_policy(policy)
        return compiled(kx.Lambda(note, at="d1"), **mode).train_on_batch(X, Y)[1]

    assert size("mixed_float16") == pytest.approx(size("float32"), rel=0.01)


def test_an_overflow_skips_the_step_and_on_update(mode):
    class Hide(kx.GradientHook):
        def on_weight_gradients(self, grads, weights, ctx):
            return [ops.nan_to_num(grad) for grad in grads]

    keras.config.set_dtype_policy("mixed_float16")
    hook, step = Totals(at="d1"), kx.Lambda(lambda grad, ctx: ctx.log("step", ctx.step))
    model = compiled([hook, step, Hide()], **mode)
    before = model.get_weights()
    model.train_on_batch(X, 1000 * Y)
    assert_close(model.get_weights(), before, 0)
    assert model.optimizer.dynamic_scale.numpy() == 2**14
    assert model.train_on_batch(X, Y)[1] == 0
    assert np.all(array(hook.total) != 0)
    assert model.train_on_batch(X, Y)[1] == 1


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda grad, ctx: grad[:1], r"\(1, 4\).*\(8, 4\)"),
        (lambda grad, ctx: 0.0, r"\(\).*\(8, 4\)"),
        (lambda grad, ctx: [grad, grad], r"a list of 2.*\(8, 4\)"),
    ],
)
def test_a_gradient_that_does_not_fit_is_refused(function, message):
    model = compiled(kx.Lambda(function, at="d1", name="hook"))
    before = model.get_weights()
    with pytest.raises(ValueError, match=rf"'hook' at 'd1'.*{message}"):
        model.train_on_batch(X, Y)
    assert_close(model.get_weights(), before, 0)


@pytest.mark.needs("graph")
@pytest.mark.parametrize("jit", [False, True])
def test_a_shape_that_only_the_running_graph_knows_is_checked_too(jit):
    hook = kx.Lambda(lambda grad, ctx: ops.mean(grad, 0, keepdims=True), at="d1", name="hook")
    model = compiled(hook, steps_per_execution=2, jit_compile=jit)
    model.optimizer.build(model.trainable_weights)
    before = state_of(model)
    with pytest.raises(Exception, match="shape" if jit else r"'hook' at 'd1'.*\[1 4\] \[5 4\]"):
        model.fit(X, Y, batch_size=5, verbose=0)
    assert_close(state_of(model), before, 0)


def test_an_exception_in_a_hook_reaches_the_user_and_the_model_trains_on(mode):
    class Fragile(kx.GradientHook):
        broken = True

        def on_gradient(self, grad, ctx):
            if self.broken:
                raise KeyError("my own words")

    net = keras.Sequential([mlp(4, 2), layers.BatchNormalization()])
    net(X)
    model, before = compiled(hook := Fragile(), net, **mode), net.get_weights()
    with pytest.raises(KeyError, match="my own words"):
        model.fit(X, Y, verbose=0)
    assert_close(model.get_weights(), before, 0)
    hook.broken = False
    model.fit(X, Y, verbose=0)
    assert not np.allclose(model.get_weights()[0], before[0])


def test_a_model_without_a_loss_or_a_source_is_refused():
    model = compiled(kx.Scale(2), loss=None)
    with pytest.raises(ValueError, match=r"no loss and no other source.*Supply"):
        model.fit(X, Y, verbose=0)


@pytest.mark.once
def test_an_unsupported_backend_is_refused(monkeypatch):
    monkeypatch.setattr(keras.config, "backend", lambda: "numpy")
    with pytest.raises(RuntimeError, match=r"the backend is 'numpy'\. Set KERAS_BACKEND"):
        runpy.run_path(backend.__file__)


def test_no_new_method_takes_a_name_that_keras_or_torch_uses():
    overridden = {"build", "call", "compile", "get_config", "from_config", "get_build_config"}
    overridden |= {"compute_output_shape", "compute_output_spec", "compute_mask", "summary"}
    overridden |= {"predict"}  # SyntheticGradient's predicts, as a model's does.
    for name in kx.__all__:
        cls = getattr(kx, name)
        if isinstance(cls, type) and issubclass(cls, keras.Layer):
            base = keras.Model if issubclass(cls, keras.Model) else keras.Layer
            new = {name for name in set(dir(cls)) - set(dir(base)) if name[0] != "_"}
            assert not (new - overridden) & {*dir(keras.Model), *dir(torch.nn.Module)}
            for method in set(dir(torch.nn.Module)) - overridden:
                if method[0] != "_":
                    assert getattr(cls, method, None) is getattr(base, method, None)
