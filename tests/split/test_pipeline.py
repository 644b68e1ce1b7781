import copy

import keras
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import keras_extgrad as kx
from keras_extgrad import split
from keras_extgrad.split import wire

from .clients import as_torch, bottom, client, fit, twin
from .halves import RATE, assert_same, data, serve, top, weights
from .proxy import MessageProxy

X, Y = data(52, 6)


def pipelined(model, depth, **options):
    options = {"batch_size": 8, "shuffle": False, "verbose": 0, **options}
    return split.fit_pipelined(model, X, Y, depth=depth, **options).history


def delayed_sgd(net, depth):
    """One epoch, in which step t uses the gradient at the weights of `depth - 1` steps before."""
    versions = []
    for x, y in zip(torch.tensor(X).split(8), torch.tensor(Y).split(8), strict=True):
        versions.append(copy.deepcopy(net))
        old = versions[max(len(versions) - depth, 0)]
        gradients = torch.autograd.grad(F.cross_entropy(old(x), y), list(old.parameters()))
        for parameter, gradient in zip(net.parameters(), gradients, strict=True):
            parameter.data -= RATE * gradient


def test_it_is_sgd_with_delayed_gradients_and_keeps_several_batches_in_flight():
    ops = []

    def note(direction, data):
        ops.append(wire.unpack(data, 2**20).header.get("op"))

    with serve(module := top()) as server, MessageProxy(server.address, note) as proxy:
        pipelined(model := client(split.Remote(proxy.address)), 3, epochs=2)
        assert (server.step, server.open_steps) == (14, 0)
    assert ops[: ops.index("commit")].count("step") == 3
    expected = nn.Sequential(twin(*bottom().layers), top())
    delayed_sgd(expected, 3)
    delayed_sgd(expected, 3)
    assert_same(as_torch(*model.layers) + weights(module), weights(expected), 1e-5)


def test_depth_one_is_fit_also_with_dropout_and_statistics():
    def run(train):
        extra = keras.layers.Dropout(0.5, seed=1), keras.layers.BatchNormalization()
        net = keras.Sequential([keras.Input((6,)), bottom(), *extra])
        with serve(module := top(), metrics=["accuracy"]) as server:
            model = client(split.Remote(server.address), net=net)
            history = train(model, validation_data=(X, Y), sample_weight=Y / 5)
        return history, net.get_weights() + weights(module)

    history, actual = run(lambda model, **options: pipelined(model, 1, **options))
    expected_history, expected = run(lambda model, **options: fit(model, X, Y, **options))
    assert_same(actual, expected, 1e-5)
    assert history.keys() == expected_history.keys()
    for key in ("loss", "accuracy", "val_loss", "val_accuracy"):
        assert history[key] == pytest.approx(expected_history[key], rel=1e-5)


def test_what_it_cannot_do_is_refused():
    with serve(limits=split.Limits(open_steps=4)) as server:
        with pytest.raises(ValueError, match=r"open_steps \(4\), got 5"):
            pipelined(client(split.Remote(server.address)), 5)
        with pytest.raises(ValueError, match="micro_batches"):
            pipelined(client(split.Remote(server.address), micro_batches=2), 2)
        with pytest.raises(ValueError, match="one `Remote`"):
            pipelined(client(), 2)


def test_the_callbacks_of_a_layer_run_as_in_fit():
    epochs = []

    class Listening(kx.HostLayer):
        def callbacks(self):
            return [keras.callbacks.LambdaCallback(on_epoch_end=lambda n, _: epochs.append(n))]

    net = keras.Sequential([bottom(), Listening(lambda x: (x, None), lambda _, grad: grad)])
    with serve() as server:
        pipelined(client(split.Remote(server.address), net=net), 2, epochs=2)
    assert epochs == [0, 1]
