"""What is listed as keeping rows apart does so, also beside a row of extreme values."""

import re

import keras
import numpy as np
import pytest
from keras import layers, ops

from keras_extgrad.batch import losses as step_losses
from keras_extgrad.per_example import rowwise
from tests.fuzz import test_stock_layers as stock
from tests.oracles import array, assert_close, normal

pytestmark = pytest.mark.once

# As many rows as the other axes are long, so that a wrong broadcast raises no error.
ROWS = 4


def is_known(inputs, outputs, training=True):
    return rowwise.is_known_graph(keras.Model(inputs, outputs), training)


def assert_apart(function, x, name, factors=(1e6, np.nan)):
    def others(first):
        keras.utils.set_random_seed(0)
        with keras.StatelessScope():
            return array(function(np.concatenate([first, x[1:]])))[1:]

    usual = others(x[:1])
    for factor in factors if x.dtype.kind == "f" else [0]:
        np.testing.assert_allclose(others(x[:1] * factor), usual, 1e-5, 1e-6, err_msg=name)


def test_every_stock_layer_that_is_trusted_keeps_rows_apart():
    trusted = set()
    tables = {"Embedding", "ReversibleEmbedding"}
    for name in [*stock.NAMES, *tables]:
        shape, dtype = ((4,), "int32") if name in tables else (stock.shape_for(name), "float32")
        layer = getattr(layers, name)(9, 2, mask_zero=True) if name in tables else stock.make(name)
        if type(layer).__name__ not in rowwise._LAYERS:  # Not all of these can be in a graph.
            assert not rowwise._is_known_layer(layer, len(shape) + 1, False), name
            continue
        x = keras.Input(shape, dtype=dtype)
        arguments = [x, 1 - x] if "Attention" in name else [x]
        net = keras.Model(
            x, layer(*[[x, 1 - x]] if re.fullmatch(stock.TAKE_A_LIST, name) else arguments)
        )
        modes = [mode for mode in (True, False) if rowwise.is_known_graph(net, mode)]
        if modes:
            trusted.add(type(getattr(layer, "cell", layer) if "Cell" in name else layer).__name__)
            values = (3 * np.abs(normal(ROWS, *shape))).clip(0, 8).astype(dtype)
            assert_apart(lambda x, net=net, mode=modes[0]: net(x, training=mode), values, name)
        assert (modes == [False]) == (name == "BatchNormalization")
    # An older Keras lacks some, and the cell of a `ConvLSTM` is not public.
    listed = {name for name in rowwise._LAYERS if hasattr(layers, name)}
    assert trusted == listed and not listed & {kind.__name__ for kind in rowwise.MIXERS}


def test_every_operation_that_is_trusted_keeps_rows_apart():
    def call(name, x):
        function = getattr(ops, re.sub("(?<=.)([A-Z])", r"_\1", name).lower())
        if name in rowwise._ALONG_AXES:
            given = {"Concatenate": [x, x], "Stack": [x, x], "Squeeze": x[:, :1]}.get(name, x)
            return function(given, axis=1)
        special = {"Cast": (x, "float16"), "Clip": (x, 0, 1), "Where": (x > 1, x, 2 * x)}
        if name.startswith("Logical"):
            return function(*[x > 1, x < 2][: 1 if name == "LogicalNot" else 2])
        is_binary = re.fullmatch(
            "Add|.*Divide|.*Equal|Greater|Less|M..imum|Multiply|Power|Subtract", name
        )
        return function(*special.get(name, (x, 2 * x) if is_binary else (x,)))

    cases = {n: lambda x, n=n: call(n, x) for n in rowwise._ELEMENTWISE | rowwise._ALONG_AXES}
    cases["GetItem"] = lambda x: x[:, 1:, None, 0]
    cases["Reshape"] = lambda x: ops.reshape(x, (-1, 2, 8))
    cases["Transpose"] = lambda x: ops.transpose(x, (0, 2, 1))
    for name, function in cases.items():
        x = keras.Input((4, 4))
        assert is_known(x, function(x)), name
        assert_apart(keras.Model(x, function(x)), np.abs(normal(ROWS, 4, 4)), name)


@pytest.mark.parametrize("name", step_losses._NAMES)
def test_every_loss_that_is_trusted_keeps_rows_apart(name):
    loss, output = getattr(keras.losses, name)(reduction="none"), ops.softmax(normal(ROWS, 4))
    y = np.arange(ROWS, dtype="int32") if "Sparse" in name else np.eye(ROWS, dtype="float32")
    assert_apart(lambda y: loss(y, output), y, name, (0, 0.5))
    assert_apart(lambda output: loss(y, output), array(output), name, (0, 1e-9))


def test_a_hinge_loss_is_not_trusted_since_one_label_recodes_the_others():
    losses = [
        array(keras.losses.hinge([[first], [0.0]], [[1.0], [1.0]]))[1] for first in (1.0, -1.0)
    ]
    assert_close(np.array(losses), np.array([2.0, 1.0]))
    assert not any(map(step_losses.is_rowwise, ("hinge", "squared_hinge")))


@pytest.mark.parametrize(
    "build",
    [
        lambda x: x / ops.max(x),
        lambda x: ops.sum(x, axis=-3, keepdims=True) + x,
        lambda x: ops.expand_dims(x, 0),
        lambda x: ops.reshape(x, (-1, 4)),
        lambda x: ops.transpose(x),
        lambda x: x[1:, :],
        lambda x: x * np.ones((4, 4, 4)),
        lambda x: ops.cumsum(x, axis=0),
        lambda x: layers.Resizing(2, 2)(x),
        lambda x: layers.Attention()([x[:, 0], x[:, 0]]),
        lambda x: layers.MultiHeadAttention(1, 2)(x, x, attention_mask=x[:, 0] > 0),
        lambda x: layers.Softmax()(layers.Masking()(x)),
        lambda x: layers.Dense(4, ops.flip)(x),
    ],
)
def test_stock_parts_that_can_reach_other_rows_are_not_trusted(build):
    x = keras.Input((4, 4))
    assert not is_known(x, build(x))
