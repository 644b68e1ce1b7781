"""Keras flattens a dict by its sorted keys, and an `OrderedDict` in its own order."""

from collections import OrderedDict

import keras
import numpy as np
import pytest
import torch
from keras import layers

import keras_extgrad as kx
from tests.oracles import assert_close, normal

X, G = normal(4, 3), normal(4, 3, seed=1)


def fork(x):
    return OrderedDict(b=2 * x, a=3 * x)


def join(pair):
    return pair["a"] + 10 * pair["b"]


def back_through_fork(_, grad):
    return 3 * grad["a"] + 2 * grad["b"]


def back_through_join(_, grad):
    return OrderedDict(b=10 * grad, a=grad)


def custom(function, backward):
    class Custom(kx.CustomGradientLayer):
        def forward_pass(self, x):
            return function(x), ()

        def backward_pass(self, saved, grad):
            return backward(saved, grad)

    return Custom()


def module(function):
    class Module(torch.nn.Module):
        def forward(self, x=None, **pair):
            return function(pair or x)

    return kx.TorchModule(Module())


class Plain(layers.Layer):
    def __init__(self, function, **kwargs):
        super().__init__(**kwargs)
        self.function = function

    def call(self, x):
        return self.function(x)


PAIRS = {
    "custom": lambda: (custom(fork, back_through_fork), custom(join, back_through_join)),
    "host": lambda: (
        kx.HostLayer(
            lambda x: (fork(x), None), back_through_fork, output_shape={"a": (3,), "b": (3,)}
        ),
        kx.HostLayer(lambda x: (join(x), None), back_through_join, output_shape=(3,)),
    ),
    "module": lambda: (module(fork), module(join)),
    "stage": lambda: [kx.Stage(Plain(function), recompute=True) for function in (fork, join)],
}


class Chain(keras.Model):
    def __init__(self, first, second):
        super().__init__()
        self.first, self.second = first, second

    def call(self, x):
        pair = self.first(x)
        return self.second(OrderedDict(b=pair["b"], a=pair["a"]))


@pytest.mark.parametrize("kind", PAIRS)
def test_each_entry_keeps_its_gradient_through_a_layer(kind):
    run = kx.ExtGradModel(Chain(*PAIRS[kind]())).record(X)
    assert_close([run.output, run.backward(G).inputs], [23 * X, 23 * G])


@pytest.mark.parametrize(
    ("hook", "factor"),
    [
        (lambda at: kx.Scale(0.5, at=at), 11.5),
        (lambda at: kx.Clip(norm=1e6, at=at), 23),
        (lambda at: kx.Noise(0.0, at=at), 23),
        (lambda at: kx.SyntheticGradient(mix=1.0, at=at), 23),
        (lambda at: kx.Lambda(lambda g, _: OrderedDict(b=g["b"], a=0 * g["a"]), at=at), 20),
        (
            lambda at: kx.Lambda(
                lambda g, _: OrderedDict(b=g["b"], a=0 * g["a"]), at=at, host=True
            ),
            20,
        ),
        (lambda at: kx.Supply(lambda *_: OrderedDict(b=G, a=0 * G), at=at), 2),
        (lambda at: kx.Supply(lambda *_: {"b": G, "a": 0 * G}, at=at, host=True), 2),
    ],
)
def test_each_entry_keeps_its_gradient_through_a_hook(hook, factor):
    model = kx.ExtGradModel(Chain(Plain(fork, name="fork"), Plain(join)), hooks=hook(at="fork"))
    assert_close(model.record(X).backward(G).inputs, factor * G)


@pytest.mark.parametrize("kind", [dict, OrderedDict])
def test_each_input_and_output_of_a_model_keeps_its_gradient(kind):
    class Swap(keras.Model):
        def call(self, pair):
            return OrderedDict(b=2 * pair["b"], a=3 * pair["a"])

    model = kx.ExtGradModel(Swap())
    found = model.record(kind(b=X, a=-X)).backward(kind(b=G, a=np.ones_like(G))).inputs
    assert_close([found["a"], found["b"]], [3 * np.ones_like(G), 2 * G])
