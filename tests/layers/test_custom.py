import dataclasses

import keras
import numpy as np
import pytest
from keras import layers, ops
from numpy.testing import assert_allclose, assert_array_equal

import keras_extgrad as kx
from keras_extgrad import autodiff

rng = np.random.default_rng(0)
X, Y = rng.standard_normal((8, 3), "float32"), rng.standard_normal((8, 2), "float32")


@keras.saving.register_keras_serializable("tests")
class Tanh(kx.CustomGradientLayer):
    """`Dense(3, "tanh")`, by hand."""

    def build(self, shape):
        self.w = self.add_weight((shape[-1], 3))
        self.b = self.add_weight((3,), "zeros", name="bias")

    def forward_pass(self, x):
        y = ops.tanh(x @ self.w + self.b)
        return y, (x, y)

    def backward_pass(self, saved, grad):
        x, y = saved
        dz = grad * (1 - y**2)
        return dz @ ops.transpose(self.w), {"w": ops.transpose(x) @ dz, "b": ops.sum(dz, axis=0)}


class Tan(kx.CustomGradientLayer):
    def build(self, shape):
        self.w = self.add_weight((3, 2), keras.initializers.Constant([[1, 2], [2, 3], [3, 4]]))
        self.b = self.add_weight((2,), keras.initializers.Constant([1, 2]))

    def forward_pass(self, x):
        z = x @ self.w + self.b
        return ops.tan(z), (x, z)

    def backward_pass(self, saved, grad):
        x, z = saved
        dz = grad / ops.cos(z) ** 2
        return dz @ ops.transpose(self.w), {"w": ops.transpose(x) @ dz, "b": ops.sum(dz, axis=0)}


TAN_X = np.array([[1, 2, 3], [1, 1, 1]], "float32")


def around(middle, calls=1):
    x = inputs = keras.Input((3,))
    x = layers.Dense(3)(x)
    for _ in range(calls):
        x = middle(x)
    return keras.Model(inputs, layers.Dense(2)(x))


def train(model, optimizer=None, y=Y, **options):
    model.compile(optimizer or keras.optimizers.SGD(0.1), "mse", **options)
    model.fit(X, y, batch_size=4, shuffle=False, verbose=0)


def assert_trains_alike(ours, stock, atol=1e-6, optimizer=lambda: None, **options):
    before = stock.get_weights()
    for weight, value in zip(ours.weights, before, strict=False):
        weight.assign(value)
    for model in (ours, stock):
        train(model, optimizer(), **options)
    assert not np.allclose(before[0], stock.get_weights()[0], atol=10 * atol)
    for found, expected in zip(ours.get_weights(), stock.get_weights(), strict=False):
        assert_allclose(found, expected, atol=atol)


def input_gradient(function, x):
    y, _, pullback = autodiff.vjp(lambda x: (function(x), None), ops.convert_to_tensor(x))
    return pullback(ops.ones_like(y))


def test_tan_layer_gives_the_known_loss_and_gradients():
    model = kx.ExtGradModel(keras.Sequential([keras.Input((3,)), Tan()]))
    model.compile(loss="mse")
    found = model.gradients(TAN_X, np.zeros((2, 2), "float32"))
    steep = -5.7679365e6
    expected = [
        (found.loss, 12763.819),
        (found.weights[0], [[0.025021553, steep], [-0.71657902, steep], [-1.4581797, steep]]),
        (found.weights[1], [0.025021553, steep]),
        (
            found.inputs,
            [[-0.73274821, -1.4699227, -2.2070971], [-1.1535872e7, -1.7303808e7, -2.3071744e7]],
        ),
    ]
    for value, reference in expected:
        assert_allclose(ops.convert_to_numpy(value), reference, rtol=1e-5)


def test_shared_layer_trains_as_dense_does_under_stock_fit(mode):
    assert_trains_alike(around(Tanh(), 2), around(layers.Dense(3, "tanh"), 2), **mode)


def test_the_hand_written_derivative_is_the_only_one():
    class Triple(kx.CustomGradientLayer):
        def forward_pass(self, x):
            return x**2, None

        def backward_pass(self, saved, grad):
            return 3 * grad

    assert_array_equal(ops.convert_to_numpy(input_gradient(Triple(), X)), np.full_like(X, 3))


@pytest.mark.parametrize("wrap", [lambda model: model, kx.ExtGradModel], ids=["stock", "wrapped"])
def test_mixed_precision_trains_as_dense_does(wrap):
    keras.config.set_dtype_policy("mixed_float16")
    assert_trains_alike(
        wrap(around(Tanh())),
        around(layers.Dense(3, "tanh")),
        atol=1e-3,
        optimizer=lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.1), 128.0),
    )


def test_a_frozen_layer_passes_gradients_and_keeps_its_weights():
    ours, stock = around(Tanh(trainable=False)), around(layers.Dense(3, "tanh", trainable=False))
    assert_trains_alike(ours, stock)


def test_hooks_on_both_sides_see_the_hand_written_gradient():
    def hooked(middle):
        hooks = [kx.Scale(0.5, at=middle), kx.Reverse(2.0, at=kx.input_of(middle))]
        return kx.ExtGradModel(around(middle), hooks=hooks)

    assert_trains_alike(hooked(Tanh()), hooked(layers.Dense(3, "tanh")))


def test_it_trains_inside_a_recomputed_stage():
    ours = kx.ExtGradModel(around(kx.Stage(Tanh(), recompute=True)))
    assert_trains_alike(ours, around(layers.Dense(3, "tanh")))


def test_it_trains_inside_a_recurrent_loop():
    def recurrent(inner):
        class Cell(keras.Layer):
            state_size = 3

            def __init__(self):
                super().__init__()
                self.inner = inner

            def build(self, shape):
                self.inner.build((None, 3))

            def call(self, x, states):
                h = self.inner(x + states[0])
                return h, [h]

        return around(keras.Sequential([layers.RepeatVector(2), layers.RNN(Cell())]))

    assert_trains_alike(recurrent(Tanh()), recurrent(layers.Dense(3, "tanh")))


def test_a_loaded_layer_goes_on_training(tmp_path):
    around(Tanh()).save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert_trains_alike(loaded, around(layers.Dense(3, "tanh")))


@pytest.mark.needs("saved-model")
def test_it_exports_to_a_saved_model(tmp_path):
    import tensorflow as tf

    model = around(Tanh())
    expected = model(X)
    model.export(tmp_path, verbose=False)
    exported = tf.saved_model.load(tmp_path)
    assert_allclose(exported.serve(X), expected, atol=1e-6)


@pytest.mark.needs("stale-runs")
def test_a_late_backward_pass_reads_the_weights_that_its_forward_pass_read():
    layer = Tanh()
    model = kx.ExtGradModel(around(layer))
    expected = model.record(X).backward(Y).inputs
    run = model.record(X)
    layer.w.assign(2 * layer.w)
    assert_allclose(run.backward(Y).inputs, expected, atol=1e-6)


@pytest.mark.needs("graph")
def test_a_graph_reads_each_weight_once_so_that_no_update_can_overtake_the_backward_pass():
    import tensorflow as tf

    layer = Tanh()
    layer(X)
    graph = tf.function(lambda x: input_gradient(layer, x)).get_concrete_function(X).graph
    assert [op.type for op in graph.get_operations()].count("ReadVariableOp") == 2


@dataclasses.dataclass
class Saved:
    a: object
    b: object
    power: int


class Several(kx.CustomGradientLayer):
    def build(self, a_shape, b_shape):
        self.gain = self.add_weight((b_shape[-1],))

    def forward_pass(self, a, b, power=1):
        outputs = {"product": self.gain * a * b**power, "sum": a + b, "top": ops.argmax(a, -1)}
        return outputs, Saved(a, b, power)

    def backward_pass(self, saved, grad):
        a, b, power, dp = saved.a, saved.b, saved.power, grad["product"]
        assert grad["top"] is None
        da = dp * self.gain * b**power + grad["sum"]
        db = dp * self.gain * a * power * b ** (power - 1) + grad["sum"]
        return (da, db), {"gain": ops.sum(dp * a * b**power, axis=0)}


class SeveralByAutodiff(keras.Layer):
    def build(self, a_shape, b_shape):
        self.gain = self.add_weight((b_shape[-1],))

    def call(self, a, b, power=1):
        return Several.forward_pass(self, a, b, power)[0]


def test_several_inputs_and_outputs_with_one_that_the_loss_ignores(mode):
    def model(layer):
        x = keras.Input((3,))
        outputs = layer(layers.Dense(2)(x), b=layers.Dense(2)(x), power=2)
        return keras.Model(x, outputs["product"])

    assert_trains_alike(model(Several()), model(SeveralByAutodiff()), atol=1e-5, **mode)


def test_forward_pass_gets_training_and_the_mask_and_may_keep_state():
    class Masked(kx.CustomGradientLayer):
        def build(self, shape):
            self.calls = self.add_weight((), "ones", trainable=False)

        def compute_mask(self, inputs, mask=None):
            return None

        def forward_pass(self, x, mask=None, training=False):
            keep = ops.cast(mask, "float32")[..., None]
            y = x * keep * self.calls
            if training:
                self.calls.assign_add(1)
            return y, keep

        def backward_pass(self, keep, grad):
            return grad * keep * self.calls

    def call(x):
        return layer(x, mask=ops.convert_to_tensor([[True, False]]), training=True)

    layer, x = Masked(), np.ones((1, 2, 1), "float32")
    found = [ops.convert_to_numpy(input_gradient(call, x)).ravel() for _ in range(2)]
    assert_array_equal(found, [[1, 0], [2, 0]])


def test_weights_of_a_sublayer_are_named_by_its_attribute():
    class Outer(kx.CustomGradientLayer):
        def __init__(self):
            super().__init__()
            self.dense = layers.Dense(2, use_bias=False)

        def forward_pass(self, x):
            return self.dense(x), x

        def backward_pass(self, x, grad):
            return grad @ ops.transpose(self.dense.kernel), {
                "dense/kernel": ops.transpose(x) @ grad
            }

    assert kx.gradcheck(Outer(), X)["dense/kernel"].status == "ok"


def test_forward_pass_may_loop_until_it_converges():
    class Root(kx.CustomGradientLayer):
        def forward_pass(self, x):
            [y] = ops.while_loop(
                lambda y: ops.max(ops.abs(y * y - x)) > 1e-5, lambda y: [(y + x / y) / 2], [x]
            )
            return y, y

        def backward_pass(self, y, grad):
            return grad / (2 * y)

    found = input_gradient(Root(), np.array([[4, 9]], "float32"))
    assert_allclose(ops.convert_to_numpy(found), [[1 / 4, 1 / 6]], rtol=1e-5)


def returning(change):
    class Spoilt(Tanh):
        def backward_pass(self, saved, grad):
            return change(*super().backward_pass(saved, grad))

    return Spoilt(name="spoilt")


def test_a_weight_may_go_by_the_name_that_it_was_made_with():
    assert kx.gradcheck(returning(lambda dx, d: (dx, {"w": d["w"], "bias": d["b"]})), X).ok


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda dx, d: (dx, {"w": d["w"]}),
            r"no gradient for the trainable weight 'b', of .*\(3,\)",
        ),
        (lambda dx, d: (dx, {**d, "c": d["b"]}), r"for 'c', .*\(3,\).*'w': \(3, 3\), 'b': \(3,\)"),
        (lambda dx, d: (dx, {**d, "w": d["b"]}), r"'w' that has shape \(3,\), .* shape \(3, 3\)"),
        (lambda dx, d: (dx[:1], d), r"input gradient that has shape \(1, 3\), .* shape \(4, 3\)"),
        (lambda dx, d: ((dx, dx), d), r"is a list of 2, but needs to be one tensor of shape"),
        (lambda dx, d: (dx, d["w"], d["b"]), r"a list of 3, but must return a pair.*\['w', 'b'\]"),
        (lambda dx, d: None, r"returned None, but must return a pair"),
    ],
    ids=["omitted", "unknown", "weight shape", "input shape", "count", "no dict", "no return"],
)
def test_a_backward_pass_that_does_not_fit_gets_a_clear_error(change, message):
    with pytest.raises(ValueError, match=f"layer 'spoilt'.*{message}"):
        input_gradient(returning(change), X[:4])


def test_a_wrong_batch_size_is_caught_where_the_trace_leaves_it_open():
    model = kx.ExtGradModel(around(returning(lambda dx, d: (dx[:1], d))))
    model.compile("sgd", "mse", steps_per_execution=2)
    before = model.get_weights()
    with pytest.raises(ValueError, match=r"layer 'spoilt'.*shape"):
        model.fit(X, Y, batch_size=5, verbose=0)
    for found, expected in zip(model.get_weights(), before, strict=True):
        assert_array_equal(found, expected)


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda self, x: x, "must return the pair"),
        (lambda self, x: (x, self.add_loss(ops.sum(x))), "adds a loss inside"),
    ],
)
def test_a_forward_pass_that_does_not_fit_gets_a_clear_error(forward, message):
    with pytest.raises(ValueError, match=message):
        type("Bad", (kx.CustomGradientLayer,), {"forward_pass": forward})()(X)


def test_a_call_that_would_bypass_the_backward_pass_is_refused():
    with pytest.raises(TypeError, match="Rename it `forward_pass`"):
        type("Bad", (kx.CustomGradientLayer,), {"call": lambda self, x: x})


def test_a_second_derivative_raises_instead_of_missing_terms():
    if keras.config.backend() == "torch":
        import torch

        def first(x):
            return torch.autograd.grad(layer(x).sum(), x, create_graph=True)[0]
    else:

        def first(x):
            return input_gradient(layer, x)

    layer = Tanh()
    layer(X)
    with pytest.raises(ValueError, match="second derivative"):
        input_gradient(first, X)


@pytest.mark.needs("graph")
def test_a_persistent_tape_around_a_graph_is_no_second_derivative():
    import tensorflow as tf

    layer = Tanh()
    expected = input_gradient(layer, X)
    assert_allclose(input_gradient(tf.function(lambda x: layer(x)), X), expected, atol=1e-6)
