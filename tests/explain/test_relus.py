"""Guided backprop through each way to write a ReLU, against its closed form."""

import importlib

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_extgrad as kx
from tests.oracles import assert_close, mlp, normal
from tests.support import BACKEND

X = 3 * normal(6, 3)
NATIVE = importlib.import_module("torch.nn.functional" if BACKEND == "torch" else BACKEND)
NATIVE = getattr(NATIVE, "nn", NATIVE)


def compiled(function):
    module = importlib.import_module(BACKEND)
    return (module.jit if BACKEND == "jax" else module.function)(function)


def in_place(x):
    (x := x.clone()).relu_()
    return x


# Each with the interval in which its slope is 1.
FORMS = [
    (keras.activations.relu, 0, np.inf),
    (ops.relu, 0, np.inf),
    (ops.relu6, 0, 6),
    (layers.Lambda(lambda x: ops.relu(x)), 0, np.inf),
    (layers.ReLU(max_value=2, threshold=0.5), 0.5, 2),
    (layers.Activation(NATIVE.relu), 0, np.inf),
    (layers.Lambda(NATIVE.relu6), 0, 6),
    (layers.Lambda(in_place if BACKEND == "torch" else compiled(NATIVE.relu)), 0, np.inf),
    (kx.Stage(layers.Lambda(lambda x: NATIVE.relu(x)), recompute=True), 0, np.inf),
]


def side_by_side(functions):
    """One network, so that it is traced once: each function has an input of its own."""
    inputs, dense = [keras.Input((3,)) for _ in functions], layers.Dense(1, use_bias=False)
    net = keras.Model(
        inputs, dense(ops.concatenate([f(x) for f, x in zip(functions, inputs, strict=True)], 1))
    )
    dense.set_weights([np.tile([[1.0], [-2.0], [3.0]], (len(functions), 1))])
    return net


def test_every_form_is_guided_and_only_in_that_call():
    net, x = side_by_side([form for form, *_ in FORMS]), [X] * len(FORMS)
    slopes = [(low < X) & (high > X) for _, low, high in FORMS]
    for _ in range(2):
        assert_close(kx.explain.saliency(net, x), [slope * [1, -2, 3] for slope in slopes])
        assert_close(kx.explain.guided_backprop(net, x), [slope * [1, 0, 3] for slope in slopes])


def test_what_is_only_made_of_a_relu_is_not_guided():
    forms = [ops.relu, ops.hard_sigmoid, ops.hard_silu, layers.ReLU(2, negative_slope=0.1)]
    net, x = side_by_side(forms), [X] * len(forms)
    assert_close(kx.explain.guided_backprop(net, x)[1:], kx.explain.saliency(net, x)[1:])


def test_a_relu_in_a_recurrent_cell_is_guided():
    net = keras.Sequential([keras.Input((2, 3)), layers.SimpleRNN(4, "relu"), layers.Dense(1)])
    (kernel, recurrent, _, head, _), x = net.get_weights(), normal(6, 2, 3)
    first = np.maximum(x[:, 0] @ kernel, 0)
    late = np.maximum(head.T, 0) * (x[:, 1] @ kernel + first @ recurrent > 0)
    early = np.maximum(late @ recurrent.T, 0) * (first > 0)
    assert_close(kx.explain.guided_backprop(net, x), np.stack([early, late], 1) @ kernel.T)


def test_a_model_without_a_relu_is_refused():
    with pytest.raises(ValueError, match="finds no ReLU in model 'net'"):
        kx.explain.guided_backprop(mlp(4, 2), X)
