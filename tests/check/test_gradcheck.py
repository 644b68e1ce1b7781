import keras
import numpy as np
import pytest
from keras import layers, ops
from numpy.testing import assert_allclose, assert_array_equal

import keras_extgrad as kx
from tests.check import cases
from tests.layers.test_custom import TAN_X, Tan

X = np.random.default_rng(0).standard_normal((4, 6), "float32")


@pytest.mark.once
@pytest.mark.parametrize("name", cases.STOCK)
def test_a_stock_layer_passes_in_float32(name):
    layer, args = cases.stock(name)
    report = kx.gradcheck(layer, *args)
    report.assert_ok()
    assert len(report.findings) >= max(1, len(layer.trainable_weights))


@pytest.mark.parametrize("name", cases.HARD)
def test_right_code_passes_at_awkward_values(name):
    layer, args = cases.HARD[name]()
    kx.gradcheck(layer, *args).assert_ok()


@pytest.mark.once
@pytest.mark.parametrize("mistake", cases.MISTAKES)
def test_a_planted_mistake_is_caught_and_nothing_else_is_blamed(mistake):
    layer, args = cases.planted(mistake)
    report = kx.gradcheck(layer, *args)
    assert (report.wrong, report.inconclusive) == (cases.MISTAKES[mistake][2], [])
    assert SLIPS.get(mistake, "") in report[report.wrong[0]].note


SLIPS = {
    "5% too large": "1.05 times the true gradient",
    "flipped sign": "the sign is flipped",
    "factor of two": "2 times the true gradient",
    "mean for a sum": "a mean over 5 entries where a sum belongs",
    "mean over everything": "a mean over 25 entries where a sum belongs",
    "transposed gradient": "transposed",
    "zero gradient": "the gradient is zero",
    "not a number": "not finite",
}


def test_the_layer_that_the_mistakes_are_planted_in_passes():
    layer, args = cases.planted(None)
    assert kx.gradcheck(layer, *args).ok


def test_tan_passes_next_to_its_pole_and_fails_with_the_cosine_of_its_output():
    class WrongTan(Tan):
        def backward_pass(self, saved, grad):
            return super().backward_pass((saved[0], ops.tan(saved[1])), grad)

    report = kx.gradcheck(Tan(), TAN_X)
    assert [(finding.status, finding.note) for finding in report.findings] == [("ok", "")] * 3
    assert kx.gradcheck(WrongTan(), TAN_X).wrong == ["input", "w", "b"]


def test_the_report_gives_the_worst_entry_with_both_values():
    layer, [x] = cases.planted("flipped sign in one entry")
    report = kx.gradcheck(layer, x)
    worst = report["w"].worst
    w, b, gain = layer.get_weights()
    row, column = worst.output_index
    slope = gain * x[row, 1] / np.cosh(x @ w + b)[row, 3] ** 2
    assert (worst.index, column) == ((1, 3), 3)
    assert_allclose([worst.claimed, worst.measured], [-slope, slope], rtol=1e-2)

    line = f"d output[{row}, 3] / d w[1, 3] is {worst.claimed:.4g} by the backward pass"
    assert not report
    assert "1 wrong, 3 ok" in str(report)
    assert line in str(report)
    assert line in report._repr_html_()
    with pytest.raises(AssertionError, match="by finite differences"):
        report.assert_ok()
    with pytest.raises(KeyError, match="'input', 'w', 'b', 'gain'"):
        report["kernel"]


def test_a_model_is_left_as_it_was():
    stack = [layers.Dense(5), layers.BatchNormalization(), layers.Dropout(0.3), layers.Dense(2)]
    model = keras.Sequential([keras.Input((6,)), *stack])
    before = [variable.numpy() for variable in model.variables]
    report = kx.gradcheck(model, X)
    report.assert_ok()
    assert "zero" in report[f"{stack[0].name}/bias"].note  # The normalisation cancels it.
    for variable, value in zip(model.variables, before, strict=True):
        assert_array_equal(variable.numpy(), value)


def test_a_function_is_checked_for_nested_inputs_and_given_weights():
    dense = layers.Dense(2, name="head")
    dense.build(X.shape)

    def loss(batch, labels):
        logits = dense(batch["a"] * ops.stop_gradient(batch["<b>"]))
        return keras.losses.sparse_categorical_crossentropy(labels, logits, from_logits=True)

    batch = {"a": X.astype("float64"), "<b>": X.tolist()}
    report = kx.gradcheck(loss, batch, np.array([0, 1, 1, 0]), weights=dense.weights)
    assert {finding.name: finding.status for finding in report.findings} == {
        "input[0]['a']": "ok",
        "input[0]['<b>']": "wrong",
        "head/kernel": "ok",
        "head/bias": "ok",
    }
    assert "&lt;b&gt;" in report._repr_html_()


def test_a_hooked_model_is_checked_without_its_gradient_hooks():
    net = keras.Sequential([keras.Input((6,)), layers.Dense(2, name="d")])
    with pytest.warns(UserWarning, match="see no gradient"):
        assert kx.gradcheck(kx.ExtGradModel(net, hooks=[kx.Reverse(1.0, at="d")]), X).ok


@pytest.mark.parametrize(
    ("function", "note"),
    [
        (lambda x: ops.log(x), "not finite at these values"),
        (lambda x: x + np.float32(np.random.rand()), "two calls gave different outputs"),
        (lambda x: ops.sin(x * 1e-3) + 1e7, "lost in the rounding"),
    ],
)
def test_it_says_when_it_cannot_tell(function, note):
    report = kx.gradcheck(function, X, run_eagerly=True)
    assert (report.ok, report.wrong, report.inconclusive) == (False, [], ["input"])
    assert note in report["input"].note


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_half_precision_raises_no_false_alarm_and_still_shows_a_gross_mistake(policy):
    keras.config.set_dtype_policy(policy)
    assert not kx.gradcheck(layers.Dense(5, "tanh"), X).wrong
    layer, args = cases.planted("flipped sign")
    assert kx.gradcheck(layer, *args).wrong == ["b"]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: kx.gradcheck(layers.Dense, X), TypeError, "layer instance"),
        (lambda: kx.gradcheck(ops.sin, X, rtol=0), ValueError, "between 0 and 1"),
        (lambda: kx.gradcheck(ops.sin, X, weights=[X]), TypeError, "Keras variables"),
        (lambda: kx.gradcheck(ops.sin, [1, 2]), ValueError, "no floating-point input"),
        (lambda: kx.gradcheck(ops.argmax, X), ValueError, "no floating-point output"),
    ],
)
def test_bad_arguments_get_a_clear_error(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.needs("graph")
@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize(("factor", "wrong"), [(1, []), (-100, ["gain"])])
def test_a_tf_variable_in_a_closure_is_found_and_checked(factor, wrong, named):
    import tensorflow as tf

    gain = tf.Variable([0.5, 2.0, 1.0], name="gain")

    @tf.custom_gradient
    def scale(x):
        def backward(grad, variables=None):
            return grad * gain, [factor * tf.reduce_sum(grad * x, 0)]

        return x * gain, backward

    report = kx.gradcheck(scale, np.ones((2, 3)), weights=[gain] if named else None)
    assert (report.wrong, len(report.findings)) == (wrong, 2)
    assert gain.numpy().tolist() == [0.5, 2.0, 1.0]


@pytest.mark.needs("torch-export")
@pytest.mark.parametrize("named", [False, True])
def test_a_torch_parameter_in_a_closure_is_found_and_checked(named):
    import torch

    gain = torch.nn.Parameter(torch.ones(3))

    def scale(x):
        return x * (gain.detach() + 3 * (gain - gain.detach()))

    assert kx.gradcheck(scale, np.ones((2, 3)), weights=[gain] if named else None).wrong == [
        "parameter"
    ]


def test_a_keras_variable_in_a_closure_is_found_unless_it_is_frozen():
    gain, frozen = keras.Variable([0.5, 2.0], name="gain"), keras.Variable([1.0, 1.0])
    frozen.trainable = False
    report = kx.gradcheck(lambda x: x * frozen * keras.ops.stop_gradient(gain), np.ones((2, 2)))
    assert (report.wrong, len(report.findings)) == (["gain"], 2)


def test_a_complex_output_is_checked_and_a_complex_input_is_not_passed():
    def slipping(x):
        parts = [x, keras.ops.stop_gradient(x)]
        return x, keras.ops.view_as_complex(keras.ops.stack(parts, axis=-1))

    x = np.arange(1.0, 5.0).reshape(2, 2)
    assert kx.gradcheck(slipping, x).wrong == ["input"]
    z = keras.ops.convert_to_tensor(x.astype("complex64"))
    assert kx.gradcheck(lambda x, z: x * keras.ops.real(z), x, z).inconclusive == ["input[1]"]
