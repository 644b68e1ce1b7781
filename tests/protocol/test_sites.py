import dataclasses
import functools
import threading

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_extgrad as kx
from tests.oracles import ScaleGradient, array, assert_close, mlp, normal, stock_gradients

X, Y = normal(4, 3), normal(4, 2, seed=1)


def gradients(net, hooks, x=X, y=Y, loss="mse", **options):
    model = kx.ExtGradModel(net, hooks=hooks)
    model.compile("sgd", loss, run_eagerly=True)
    return model.gradients(x, y, **options)


def tangle(mark):
    """Nested models, a shared layer, a skip connection, a tap, two inputs and two outputs.

    `mark(name, tensor)` is applied wherever the site `name` is.
    """
    keras.utils.set_random_seed(0)
    inner = keras.Input((3,))
    block = mark("backbone/block", layers.Dense(3, "tanh", name="block")(inner))
    backbone = keras.Model(inner, layers.Dense(3, name="last")(block), name="backbone")
    shared = layers.Dense(3, "tanh", name="shared")
    a, b = keras.Input((3,)), keras.Input((3,))
    left, right = mark("shared", shared(a)), mark("shared", shared(b))
    deep = mark("backbone", backbone(mark("input", left)))
    total = mark("sum", kx.tap(deep + left + right, "sum"))
    heads = layers.Dense(2, name="one")(total), layers.Dense(2, name="two")(right)
    return keras.Model([a, b], [mark("output", head) for head in heads])


@pytest.mark.parametrize(
    ("place", "at"),
    [
        ("backbone/block", lambda net: "backbone/block"),
        ("backbone/block", lambda net: "block"),
        ("backbone", lambda net: net.get_layer("backbone")),
        ("input", lambda net: kx.input_of("backbone")),
        ("shared", lambda net: ("shared",)),
        ("sum", lambda net: "sum"),
        ("output", lambda net: None),
    ],
)
def test_a_hook_acts_exactly_at_its_site(place, at):
    x, y = [X, X[::-1].copy()], [Y, -Y]
    oracle = tangle(lambda name, t: ScaleGradient(-3.0)(t) if name == place else t)
    net = tangle(lambda name, tensor: tensor)
    found = gradients(net, kx.Reverse(3.0, at=at(net)), x, y, ["mse", "mse"])
    by_path = {w.path: g for w, g in zip(net.trainable_weights, found.weights, strict=True)}
    expected = stock_gradients(oracle, x, y, ["mse", "mse"])
    assert_close([by_path[w.path] for w in oracle.trainable_weights], expected, 1e-4)


def test_sites_lists_paths_and_taps_in_the_order_of_the_calls():
    names = kx.ExtGradModel(tangle(lambda name, tensor: tensor)).sites()
    assert names[:4] == ["shared", "backbone/block", "backbone/last", "backbone"]
    assert sorted(names[4:]) == ["one", "sum", "two"]


def test_a_shared_layer_runs_its_hook_once_for_each_call():
    calls = []
    hook = kx.Lambda(lambda grad, ctx: calls.append((ctx.name, ctx.call_index)), at="shared")
    net = tangle(lambda name, tensor: tensor)
    found = gradients(net, hook, [X, X], [Y, Y], ["mse", "mse"], at="shared")
    assert sorted(calls) == [("shared", 0), ("shared", 1)]
    assert isinstance(found.at["shared"], tuple)
    assert len(found.at[net.get_layer("shared")]) == 2


class Tapped(kx.ExtGradModel):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.a, self.b = layers.Dense(3, name="a"), layers.Dense(3, name="b")
        self.head, self.unused = layers.Dense(2, name="head"), layers.Identity(name="unused")

    def call(self, x):
        return self.head(kx.tap(self.a(x) + self.b(x), "sum"))


def test_a_tap_in_a_subclass_is_a_site(mode):
    model = Tapped(hooks=kx.Stop(at="sum"))
    model.compile("sgd", "mse", **mode)
    model(X)
    before = model.get_weights()
    model.fit(X, Y, verbose=0)
    moved = [not np.array_equal(a, b) for a, b in zip(before, model.get_weights(), strict=True)]
    assert moved == [False] * 4 + [True] * 2
    assert model.sites() == ["a", "b", "sum", "head"]


def test_the_functional_form_leaves_the_class_as_it_is():
    bases = kx.ExtGradModel.__mro__
    x = keras.Input((3,))
    model = kx.ExtGradModel(x, layers.Dense(2, name="d")(x), hooks=[kx.Scale(2, at="d")])
    assert kx.ExtGradModel.__mro__ == bases
    assert (model.output_names, model.input_shape) == (["d"], (None, 3))
    assert model.get_layer("d") is model.layers[-1]


def test_a_gradient_has_the_structure_of_its_activation():
    class Several(keras.Layer):
        def call(self, x):
            return {"used": 2 * x, "unused": 3 * x, "index": ops.argmax(x, -1)}

    seen = {}
    x = keras.Input((3,))
    net = keras.Model(x, layers.Dense(2)(Several(name="several")(x)["used"]))
    found = gradients(net, kx.Lambda(lambda grad, ctx: seen.update(grad), at="several"))
    assert seen["index"] is None
    assert_close(seen["unused"], np.zeros((4, 3)))
    assert_close(2 * seen["used"], found.inputs)


def test_a_hook_runs_above_frozen_layers_and_below_a_stop(mode):
    class Norms(kx.GradientHook):
        def on_gradient(self, grad, ctx):
            ctx.log(ctx.name, ops.norm(grad))

    stack = [layers.Dense(3, name="cut_off"), layers.Lambda(ops.stop_gradient)]
    stack += [layers.Dense(3, name="frozen", trainable=False), layers.Dense(2)]
    net = keras.Sequential([keras.Input((3,)), *stack])
    model = kx.ExtGradModel(net, hooks=Norms(at=["cut_off", "frozen"], name="norm"))
    model.compile("sgd", "mse", **mode)
    expected = 2 * (array(net(X)) - Y) / Y.size @ net.layers[-1].get_weights()[0].T
    logs = model.train_on_batch(X, Y, return_dict=True)
    assert logs["norm/cut_off"] == 0
    assert logs["norm/frozen"] == pytest.approx(np.linalg.norm(expected), rel=1e-5)


def test_wrapping_changes_nothing_in_the_network_or_in_keras():
    net, call = mlp(4, 2), keras.Layer.__call__
    plain = stock_gradients(net, X, Y)
    stopped = kx.ExtGradModel(net, hooks=kx.Stop())
    stopped.compile("sgd", "mse")
    stopped.fit(X, Y, verbose=0)
    assert keras.Layer.__call__ is call
    assert_close(stock_gradients(net, X, Y), plain, 0)
    assert_close(gradients(net, ()).weights, plain, 1e-4)


def test_another_thread_sees_no_hook():
    outputs = []

    class Zero(kx.GradientHook):
        def on_activation(self, activation, ctx):
            thread = threading.Thread(target=lambda: outputs.append(net(X)))
            thread.start()
            thread.join()
            return 0 * activation

    net = mlp(4, 2)
    assert_close(kx.ExtGradModel(net, hooks=Zero(at="d1"))(X), np.zeros((4, 2)))
    assert_close(outputs[-1], net(X), 0)


def test_an_activity_penalty_bypasses_the_hook_of_its_own_layer():
    stack = [layers.Dense(3, name="d1", activity_regularizer=keras.regularizers.L2(0.5))]
    net = keras.Sequential([keras.Input((3,)), *stack, layers.Dense(2)])
    found = gradients(net, kx.Stop(at="d1"))
    assert_close(found.weights[0], X.T @ (X @ net.get_weights()[0]) / len(X))


def twins():
    halves = [keras.Sequential([layers.Dense(3, name="dense")], name=name) for name in "ab"]
    return keras.Sequential([keras.Input((3,)), *halves])


def integers():
    return keras.Sequential([keras.Input((3,), dtype="int32"), layers.Embedding(5, 2, name="e")])


@pytest.mark.parametrize(
    ("net", "at", "message"),
    [
        (lambda: mlp(4, 2), "dd1", r"'hook' is at 'dd1'.*Did you mean 'd1'"),
        (twins, "dense", r"'hook'.*ambiguous.*'a/dense', 'b/dense'"),
        (integers, kx.input_of("e"), r"'hook' is at 'input_of\(e\)'.*int32"),
        (lambda: mlp(4, 2), layers.Dense(1, name="stranger"), "'stranger'.*not part of"),
        (lambda: mlp(4, 2), ["d1", "d1"], "twice"),
    ],
)
def test_a_wrong_site_is_refused_at_construction(net, at, message):
    with pytest.raises(ValueError, match=message):
        kx.ExtGradModel(net(), hooks=kx.Stop(at=at, name="hook"))


def test_a_site_that_is_never_called_is_refused():
    model = Tapped(hooks=kx.Stop(at="unused", name="hook"))
    model.compile("sgd", "mse")
    with pytest.raises(ValueError, match=r"'hook' is at 'unused'.*never calls"):
        model.fit(X, Y, verbose=0)
    model.hooks = kx.Stop(at="sum")
    assert np.isfinite(model.train_on_batch(X, Y))


def test_hooks_that_are_refused_leave_the_old_ones_in_place():
    model = kx.ExtGradModel(mlp(4, 2), hooks=(kept := kx.Stop(at="d1"),))
    with pytest.raises(ValueError, match="no such layer"):
        model.hooks = [kx.Stop(at="nowhere")]
    with pytest.raises(TypeError, match="GradientHook"):
        model.hooks = [kx.Stop]
    assert model.hooks == (kept,)


def test_a_hooked_model_inside_another_is_refused():
    inner = kx.ExtGradModel(mlp(4, 2), hooks=kx.Stop(at="d1", name="hook"))
    with pytest.raises(ValueError, match=r"skip its hooks \['hook'\]"):
        gradients(keras.Sequential([keras.Input((3,)), inner]), ())


def test_training_a_hooked_model_outside_its_step_warns():
    model = kx.ExtGradModel(mlp(4, 2), hooks=kx.Stop(at="d1"))
    with pytest.warns(UserWarning, match="see no gradient"):
        model(X, training=True)


def test_a_site_whose_tensors_a_hook_could_not_reach_is_refused():
    @dataclasses.dataclass
    class Box:
        tensor: object

    class Boxing(kx.ExtGradModel):
        def call(self, x):
            return kx.tap(Box(self.wrapped(x)), "box").tensor

    model = Boxing(mlp(2), hooks=kx.Scale(0.5, at="box"))
    with pytest.raises(ValueError, match=r"'box', which carries a Box.*`tap`"):
        model.record(normal(2, 3))


@keras.saving.register_keras_serializable("tests")
class Ordered(kx.ExtGradModel):
    """Makes its two layers in either order, with or without names."""

    def __init__(self, body_first=True, named=True, **kwargs):
        super().__init__(**kwargs)
        for name in ("body", "head") if body_first else ("head", "body"):
            setattr(self, name, layers.Dense(2, name=name if named else None))

    def call(self, x):
        return self.head(self.body(x))


def assert_stops_at_body(model):
    model.compile("sgd", "mse", run_eagerly=True)
    gradients = model.gradients(X, Y).weights
    found = dict(zip(map(id, model.trainable_weights), gradients, strict=True))
    assert [array(found[id(part.kernel)]).any() for part in (model.body, model.head)] == [
        False,
        True,
    ]


def test_one_hook_in_two_models_is_saved_and_loaded_at_its_own_site_in_each(tmp_path):
    hook = kx.Stop(at="body")
    first, second = Ordered(hooks=hook), Ordered(False, hooks=hook)
    for model in (first, second):
        assert_stops_at_body(model)
    first.save(tmp_path / "first.keras")
    assert_stops_at_body(loaded := keras.saving.load_model(tmp_path / "first.keras"))
    assert_stops_at_body(Ordered(False, hooks=loaded.hooks))


def test_a_given_name_wins_over_a_stored_position_and_a_made_up_one_does_not():
    def stored(path):
        return kx.Stop(at={"path": path, "side": "output", "address": [1]})

    assert_stops_at_body(Ordered(hooks=stored("body")))
    model = Ordered(False, named=False)
    model.hooks = stored(model.head.name)
    assert_stops_at_body(model)


def test_other_code_may_wrap_the_call_of_layers_and_unwrap_it(monkeypatch):
    class Wrapping(keras.callbacks.Callback):
        def on_train_begin(self, logs=None):
            call = keras.Layer.__call__
            theirs = functools.wraps(call)(lambda *args, **kwargs: call(*args, **kwargs))
            monkeypatch.setattr(keras.Layer, "__call__", theirs)

    model = kx.ExtGradModel(mlp(4, 2), hooks=kx.Reverse(at="d1"))
    model.compile(keras.optimizers.SGD(0.0), "mse", run_eagerly=True)
    plain = stock_gradients(mlp(4, 2), X, Y)
    model.fit(X, Y, callbacks=[Wrapping()], verbose=0)
    assert_close(model.gradients(X, Y).weights[0], -plain[0], 1e-4)
    monkeypatch.undo()
    assert_close(model.gradients(X, Y).weights[0], -plain[0], 1e-4)

    monkeypatch.setattr(keras.Layer, "__call__", keras.Layer.__call__.__wrapped__)
    assert_close(model.gradients(X, Y).weights[0], -plain[0], 1e-4)
