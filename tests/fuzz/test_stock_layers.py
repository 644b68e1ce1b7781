"""Every layer of `keras.layers` that takes floats, between two Dense layers, against stock `fit`.

The suite runs a sample, and `make test-fuzz` all of them.
"""

import inspect
import math
import random
import re

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_extgrad as kx
from tests.oracles import after_steps, assert_close, normal
from tests.support import supports

LEFT_OUT = {
    "takes integers, strings or boxes": (
        "CategoryEncoding Embedding HashedCrossing Hashing IntegerLookup MaxNumBoundingBoxes "
        "ReversibleEmbedding StringLookup TextVectorization"
    ),
    "computes nothing of its own": (
        "FlaxLayer InputLayer JaxLayer Layer TFSMLayer TorchModuleWrapper Wrapper"
    ),
}
NAMES = [
    name
    for name, kind in sorted(vars(layers).items())
    if inspect.isclass(kind) and issubclass(kind, keras.Layer) and name == kind.__name__
    if name not in " ".join(LEFT_OUT.values()).split()
]

# A value for each argument that has no default, or one that would not suit, by the argument's name.
ARGUMENTS = {
    **dict.fromkeys(["filters", "units", "key_dim", "head_dim", "num_query_heads", "n"], 2),
    **dict.fromkeys(["kernel_size", "pool_size", "output_size", "num_heads"], 2),
    **dict.fromkeys(["rate", "stddev", "factor", "height_factor", "width_factor", "scale"], 0.3),
    **dict.fromkeys(["height", "width"], 3),
    "activation": "tanh",
    "axes": -1,
    "dims": (2, 1),
    "function": ops.sin,
    "num_key_value_heads": 1,
    "target_shape": (-1,),
    "value_range": (0, 1),
}
SPECIAL = {
    "Bidirectional": lambda: layers.Bidirectional(layers.GRU(2)),
    "ContrastLimitedAdaptiveHistogramEqualization": lambda: (
        layers.ContrastLimitedAdaptiveHistogramEqualization(tile_grid_size=(2, 2))
    ),
    "Cropping2D": lambda: layers.Cropping2D(1),
    "Discretization": lambda: layers.Discretization([0.0], output_mode="one_hot", dtype="float32"),
    "EinsumDense": lambda: layers.EinsumDense("abc,cd->abd", (None, 2), bias_axes="d"),
    "GroupNormalization": lambda: layers.GroupNormalization(3),
    "MelSpectrogram": lambda: layers.MelSpectrogram(8, 4, num_mel_bins=2, power_to_db=False),
    "Normalization": lambda: layers.Normalization(mean=0.5, variance=2.0),
    "Pipeline": lambda: layers.Pipeline([layers.Rescaling(0.5), layers.Dense(2)]),
    "RandomPosterization": lambda: layers.RandomPosterization(4),
    "RNN": lambda: layers.RNN(layers.SimpleRNNCell(2)),
    "STFTSpectrogram": lambda: layers.STFTSpectrogram("real", 4, 2),
    "SpectralNormalization": lambda: layers.SpectralNormalization(layers.Dense(2)),
    "StackedRNNCells": lambda: layers.StackedRNNCells([layers.GRUCell(2), layers.LSTMCell(2)]),
    "TimeDistributed": lambda: layers.TimeDistributed(layers.Dense(2)),
}
TAKE_A_LIST = "Add|Average|Concatenate|Dot|Maximum|Minimum|Multiply|Subtract|(Additive)?Attention"
# Both are documented to give another result in micro-batches.
MIXES_ROWS = "BatchNormalization|CutMix|Equalization|MixUp|Mosaic"
IS_RANDOM = ".*Dropout.*|GaussianNoise|Random.*|RandAugment|AugMix|Solarization"


def make(name):
    kind = getattr(layers, name)
    if name in SPECIAL:
        layer = SPECIAL[name]()
    else:
        listed = inspect.signature(kind).parameters.values()
        needed = [p.name for p in listed if p.default is p.empty and p.kind != p.VAR_KEYWORD]
        needed += [p.name for p in listed if p.name == "value_range"]
        layer = kind(**{argument: ARGUMENTS[argument] for argument in needed})
    if name == "Normalization":  # It keeps tensors, which must not be those of a trace.
        layer.build((None, *shape_for(name)))
    return layers.RNN(layer) if "Cell" in name else layer


def shape_for(name):
    """The shape of one row."""
    if found := re.search(r"(\d)D", name):
        return (*[2] * name.startswith("ConvLSTM"), *[4] * int(found[1]), 3)
    if name in ("MelSpectrogram", "RepeatVector"):
        return (16,)
    return (4, 4, 3) if "image_preprocessing" in getattr(layers, name).__module__ else (4, 3)


class Between(keras.Model):
    def __init__(self, name, wrap=lambda layer: layer):
        keras.utils.set_random_seed(0)
        super().__init__()
        self.kind, self.shape = name, shape_for(name)
        self.first = layers.Dense(math.prod(self.shape), "sigmoid")
        self.middle, self.last = wrap(make(name)), layers.Dense(2)
        self(X, training=False)

    def call(self, x, training=None):
        hidden = self.first(x)
        x = ops.reshape(hidden, (-1, *self.shape))
        arguments = [x, 1 - x] if "Attention" in self.kind else [x]
        arguments = [[x, 1 - x]] if re.fullmatch(TAKE_A_LIST, self.kind) else arguments
        x = self.middle(*arguments, training=training)
        x = ops.reshape(x, (ops.shape(x)[0], -1))
        # Some layers change their size with the mode, and some pass no gradient down.
        summary = [x[:, :2], ops.mean(ops.sin(x), axis=1, keepdims=True), hidden[:, :2]]
        return self.last(ops.tanh(ops.concatenate(summary, axis=1)))


@pytest.mark.once
def test_every_layer_of_keras_is_covered_or_left_out_for_a_reason():
    """A layer that a new Keras adds is in `NAMES`, and fails here until it can be built."""
    assert len(NAMES) > 120
    for name in NAMES:
        assert isinstance(make(name), keras.Layer)


SAMPLE = random.Random(0).sample(NAMES, 4)
X, Y = normal(4, 3), normal(4, 2, seed=1)


@pytest.mark.parametrize(
    "name",
    [n if n in SAMPLE else pytest.param(n, marks=pytest.mark.fuzz) for n in NAMES],
)
def test_a_stock_layer_trains_as_in_stock_fit(name):
    if name == "SpectralNormalization" and not supports("stock-assignments"):
        pytest.skip("Stock Keras loses its assignment. See tests/core/test_unusual_layers.py.")
    try:
        expected = after_steps(Between(name), X, Y)
    except Exception as error:
        pytest.skip(f"Stock Keras fails: {' '.join(str(error).split())[:200]}")
    assert np.isfinite(expected[0]).all()

    net = Between(name)
    identity = kx.Lambda(lambda grad, ctx: keras.tree.map_structure(ops.copy, grad), at=net.middle)
    models = [
        kx.ExtGradModel(net, hooks=identity),
        kx.ExtGradModel(Between(name, lambda layer: kx.Stage(layer, recompute=True))),
    ]
    if not re.fullmatch(f"{MIXES_ROWS}|{IS_RANDOM}", name):
        models.append(kx.ExtGradModel(Between(name), micro_batches=2))
    for model in models:
        assert_close(after_steps(model, X, Y), expected, 1e-4)
