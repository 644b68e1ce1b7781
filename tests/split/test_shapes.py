"""The three shapes, with the server in another process, against the unsplit PyTorch network."""

import keras
import numpy as np
import pytest
import torch
from torch import nn

from keras_extgrad import split
from keras_extgrad.split.server import checkpoints

from .clients import Subclassed, as_torch, bottom, client, dense, fit, train_unsplit, twin
from .halves import RATE, assert_same, data, server_process, together, top, weights

X, Y = data(160, 6)  # 20 steps.


def served_weights(folder):
    """What the server wrote at the end of the client's epoch."""
    newest = checkpoints.newest_first(folder)[0]
    assert checkpoints.read_progress(newest)["step"] == 20
    return list(checkpoints.read_state(newest)["model"].values())


@pytest.mark.parametrize(
    ("name", "first"),
    [("plain", []), pytest.param("in_place", [nn.ReLU()], marks=pytest.mark.once)],
)
def test_both_halves_equal_the_unsplit_network(elsewhere, name, first):
    address, folder = elsewhere[name]
    model = Subclassed(hooks=[split.Remote(address)])
    model.compile(keras.optimizers.SGD(RATE))
    net = nn.Sequential(twin(model.hidden, model.cut), top(10, *first))
    history = fit(model, X, Y)
    loss, accuracy = train_unsplit(net, X, Y)
    assert_same(as_torch(model.hidden, model.cut) + served_weights(folder), weights(net), 1e-5)
    assert history["loss"] + history["accuracy"] == pytest.approx([loss, accuracy], abs=1e-5)


def test_the_u_shape_equals_the_unsplit_network(elsewhere):
    address, folder = elsewhere["middle"]
    lower, head = bottom().layers, dense(10, 10, 3)
    layers = [keras.Input((6,)), *lower, split.RemoteLayer(address, output_shape=(10,)), head]
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model = client(net=keras.Sequential(layers), loss=loss)
    net = nn.Sequential(twin(*lower), top(), twin(head))
    history = fit(model, X, Y)
    assert history["loss"] == pytest.approx(train_unsplit(net, X, Y)[:1], abs=1e-5)
    assert_same(as_torch(*lower) + served_weights(folder) + as_torch(head), weights(net), 1e-5)
    assert_same([model.predict(X, verbose=0)], [net(torch.tensor(X)).detach()], 1e-5)


def test_the_vertical_shape_equals_the_unsplit_network(elsewhere):
    class Joined(nn.Sequential):
        def forward(self, x):
            return self[2](torch.cat([self[0](x[:, :2]), self[1](x[:, 2:])], 1))

    (address, folder), rows = elsewhere["vertical"], np.arange(len(X))
    left = client(split.Remote(address, party="left"), net=bottom(2, 3))
    right = client(split.Remote(address, party="right"), net=bottom(4, 7))
    net = Joined(twin(*left.layers), twin(*right.layers), top())
    histories = together(
        lambda: fit(left, X[:, :2], {"rows": rows}),
        lambda: fit(right, X[:, 2:], {"rows": rows, "labels": Y}),
    )
    loss, _ = train_unsplit(net, X, Y)
    assert [history["loss"][0] for history in histories] == pytest.approx([loss] * 2, abs=1e-5)
    assert_same(as_torch(*left.layers, *right.layers) + served_weights(folder), weights(net), 1e-5)


@pytest.mark.long
def test_the_examples_learn_real_digits_with_adam(tmp_path):
    from examples import split_client

    command = ["examples/split_server.py", "--port", 0]
    with server_process(command, tmp_path / "log") as (_, address):
        assert split_client.main(["--address", address, "--epochs", "8"]) > 0.9
