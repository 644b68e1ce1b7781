import keras
import numpy as np
import pytest
from keras import ops
from numpy.testing import assert_array_equal

import keras_extgrad as kx
from tests.oracles import assert_close

X = np.array([[-1.7, 0.0, 0.4, 3e7]], "float32")
GRAD = np.array([[1, 2, 3, 4]], "float32")


@keras.saving.register_keras_serializable("tests")
def halves(x):
    return ops.round(2 * x) / 2


def both_passes(layer):
    run = kx.ExtGradModel(keras.Sequential([keras.Input((4,)), layer])).record(X)
    return ops.convert_to_numpy(run.output), ops.convert_to_numpy(run.backward(GRAD).inputs)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        ("round", [-2, 0, 0, 3e7]),
        ("floor", [-2, 0, 0, 3e7]),
        ("sign", [-1, 1, 1, 1]),
        ("step", [0, 0, 1, 1]),
        ("one_hot", [0, 0, 0, 1]),
    ],
)
def test_the_output_is_exact_and_the_gradient_passes_unchanged(function, expected):
    output, gradient = both_passes(kx.StraightThrough(function))
    assert_array_equal(output, [expected])
    assert_array_equal(gradient, GRAD)


def test_a_loaded_layer_keeps_its_function_and_its_limit(tmp_path):
    model = keras.Sequential([keras.Input((4,)), kx.StraightThrough(halves, limit=1.0)])
    model.save(tmp_path / "model.keras")
    output, gradient = both_passes(keras.saving.load_model(tmp_path / "model.keras").layers[0])
    assert_array_equal(output, [[-1.5, 0, 0.5, 3e7]])
    assert_array_equal(gradient, [[0, 2, 3, 0]])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: kx.StraightThrough("ceiling"), "one of .*'round'"),
        (lambda: kx.StraightThrough(keras.layers.Dense(4)), "plain function"),
        (lambda: kx.StraightThrough(limit=0), "must be positive"),
        (lambda: kx.StraightThrough(ops.sum)(X), r"has shape \(\), but needs shape \(1, 4\)"),
    ],
)
def test_bad_arguments_get_a_clear_error(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@keras.saving.register_keras_serializable("tests")
def fast_sigmoid(x):
    return 1 / (1 + 5 * keras.ops.abs(x)) ** 2


def test_a_surrogate_is_the_slope_of_a_spike_and_is_saved():
    x = np.array([[-2.0, -0.2, 0.0, 0.4]], "float32")
    layer = kx.StraightThrough("step", surrogate=fast_sigmoid, limit=1)
    net = keras.Sequential([keras.Input((4,)), kx.StraightThrough.from_config(layer.get_config())])
    run = kx.ExtGradModel(net).record(x)
    assert_close(
        [run.output, run.backward(3 + 0 * x).inputs],
        [1.0 * (x > 0), np.array([[0, 0.75, 3, 1 / 3]])],
    )
