"""A client with `Remote` feels like local Keras."""

import collections
import zipfile

import grpc
import keras
import numpy as np
import pytest
import torch
from keras import layers
from torch import nn
from torch.nn import functional as F

import keras_extgrad as kx
from keras_extgrad import split

from .clients import as_torch, bottom, client, dense, fit, train_unsplit, twin
from .halves import RATE, assert_same, data, serve, top, weights

X, Y = data(29, 6)  # The last batch is short.


@pytest.fixture
def module():
    return top()


@pytest.fixture
def server(module):
    with serve(module, metrics=["accuracy"]) as server:
        yield server


def unsplit():
    return nn.Sequential(twin(*bottom().layers), top())


def both(model, module):
    return as_torch(*model.layers) + weights(module)


def test_evaluate_and_predict_use_the_server_in_inference_mode_and_change_nothing():
    module = top(10, nn.Dropout(), nn.BatchNorm1d(10))
    with serve(module, metrics=["accuracy"]) as server:
        model = client(split.Remote(server.address))
        history = fit(model, X, Y, validation_data=(X, Y))
        before = both(model, module)
        scores, predictions = model.evaluate(X, Y, verbose=0), model.predict(X, verbose=0)
        assert server.step == 4
    assert_same(both(model, module), before)
    expected = module.eval()(twin(*model.layers)(torch.tensor(X))).detach()
    assert_same([predictions], [expected], 1e-5)
    right = (expected.argmax(1).numpy() == Y).mean()
    assert scores == pytest.approx([F.cross_entropy(expected, torch.tensor(Y)).item(), right])
    assert history["val_loss"] + history["val_accuracy"] == pytest.approx(scores)


def test_the_progress_bar_shows_the_servers_figures_and_the_traffic(server, capsys):
    model = client(split.Remote(server.address))
    model.fit(X, Y, batch_size=29)
    shown = capsys.readouterr().out
    for name in ("accuracy", "loss", "remote/bytes_sent", "remote/bytes_received"):
        assert f"- {name}:" in shown


def test_weights_penalties_other_hooks_and_micro_batches_work_together(server, module):
    w = np.linspace(0, 2, len(X), dtype="float32")
    net = bottom(kernel_regularizer=keras.regularizers.L2(0.05))
    model = client(split.Remote(server.address), kx.Scale(0.5), net=net, micro_batches=3)
    history = fit(model, X, Y, sample_weight=w)

    (lower, upper), parts = (expected := unsplit()), iter(torch.tensor(w).split(8))
    lower.register_forward_hook(lambda _, __, cut: cut / 2 + cut.detach() / 2)

    def loss(output, labels):
        losses = F.cross_entropy(output, labels, reduction="none") * next(parts)
        return losses.mean() + 0.05 * lower[0].weight.square().sum()

    assert history["loss"] == pytest.approx(train_unsplit(expected, X, Y, loss=loss)[:1], rel=1e-5)
    assert_same(both(model, module), weights(lower) + weights(upper), 1e-5)
    assert (server.step, server.open_steps) == (4, 0)


def test_masked_positions_count_for_nothing():
    tokens, labels = np.array([[3, 1, 0], [2, 0, 0]]), np.array([[1, 2, 9], [4, 9, 9]])
    module, embedding = top(), layers.Embedding(4, 10, mask_zero=True)

    def loss(output, labels):
        return F.cross_entropy(output.transpose(1, 2), labels, reduction="none")

    with serve(module, loss=loss) as server:
        net = keras.Sequential([keras.Input((None,), dtype="int32"), embedding])
        model = client(split.Remote(server.address), net=net)
        table = torch.tensor(embedding.get_weights()[0])
        expected = nn.Sequential(nn.Embedding.from_pretrained(table, freeze=False), top())
        fit(model, tokens, labels)
        assert model.predict(np.ones((2, 5), "int32"), verbose=0).shape == (2, 5, 10)
    train_unsplit(expected, tokens[tokens > 0], labels[tokens > 0])
    assert_same(embedding.get_weights() + weights(module), weights(expected), 1e-6)


def test_a_frozen_client_trains_the_server(server, module):
    net, expected = bottom(), unsplit()
    net.trainable = False
    expected[0].requires_grad_(False)
    fit(model := client(split.Remote(server.address), net=net), X, Y)
    train_unsplit(expected, X, Y)
    assert_same(both(model, module), weights(expected), 1e-5)


def test_a_local_head_adds_its_gradient_to_the_servers(server, module):
    lower, head = bottom().layers, dense(10, 10, 3)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    net = keras.Sequential([keras.Input((6,)), *lower, head])
    model = client(split.Remote(server.address, at="cut"), net=net, loss=loss)

    class Forked(nn.Sequential):
        def forward(self, x):
            return torch.stack([self[1](cut := self[0](x)), self[2](cut)], 2)

    expected, y = Forked(twin(*lower), twin(head), top()), np.stack([Y, Y], 1)
    history = fit(model, X, Y)
    mean, _ = train_unsplit(expected, X, y, loss=lambda o, y: 2 * F.cross_entropy(o, y))
    assert_same(both(model, module), weights(expected), 1e-5)
    assert history["loss"] == pytest.approx([mean], rel=1e-5)
    assert "remote/accuracy" in history
    local = expected(torch.tensor(X))[..., 0].detach()
    assert_same([model.predict(X, verbose=0)], [local], 1e-5)


def test_an_overflow_skips_the_step_on_both_sides(server, module):
    keras.config.set_dtype_policy("mixed_float16")
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(RATE), 2.0**40)
    model = client(split.Remote(server.address), optimizer=optimizer, micro_batches=2)
    before = both(model, module)
    model.train_on_batch(X, Y)  # In the backward pass.
    optimizer.dynamic_scale.assign(256)
    model.train_on_batch(X * 1e5, Y)  # In the forward pass.
    assert (server.step, server.open_steps, optimizer.dynamic_scale.numpy()) == (0, 0, 128)
    assert_same(both(model, module), before)

    model.train_on_batch(X, Y)
    train_unsplit(expected := unsplit(), X, Y, batch_size=len(X))
    assert_same(both(model, module), weights(expected), 2e-4)


def test_gradients_train_no_server_until_they_are_applied_and_then_once(server, module):
    model = client(split.Remote(server.address))
    before = both(model, module)
    halves = model.gradients(X[:8], Y[:8]), model.gradients(X[8:16], Y[8:16])
    assert_same(both(model, module), before)

    mean = (halves[0] + halves[1]) / 2
    with pytest.raises(ValueError, match="only the client would train"):
        model.apply_gradients(mean.weights)
    model.apply_gradients(mean)
    with pytest.raises(split.SplitError, match="applied already"):
        model.apply_gradients(mean)
    train_unsplit(expected := unsplit(), X[:16], Y[:16], batch_size=16)
    assert_same(both(model, module), weights(expected), 1e-6)


def test_a_refusal_reaches_the_user_and_changes_neither_half(server, module):
    model = client(split.Remote(server.address))
    before = both(model, module)
    broken = np.where(np.arange(6), X, np.inf)
    for x, y, message in [(X, Y + 10, "10 classes"), (broken, Y, "NaN or infinity in the act")]:
        with pytest.raises(split.SplitError, match=message):
            fit(model, x, y)
        assert_same(both(model, module), before)
    fit(model, X, Y)
    assert server.step == 4


def test_a_compiled_metric_that_would_score_the_cut_is_refused(server):
    model = client(split.Remote(server.address))
    model.compile("sgd", metrics=["accuracy"])
    with pytest.raises(ValueError, match=r"Give them to `split\.Server`"):
        fit(model, X, Y)


@pytest.mark.once
def test_class_weight_says_why_it_cannot_see_the_labels():
    rows = {"rows": np.arange(len(X))}
    for options, y, message in [
        ({"labels": Y}, rows, "labels of 'remote' live on the server.*server's loss"),
        ({}, {**rows, "labels": Y}, r"is a dict with the keys \['rows', 'labels'\].*sample_weight"),
    ]:
        with serve(**options) as server:
            model = client(split.Remote(server.address))
            for call in (model.fit, model.train_on_batch):
                with pytest.raises(ValueError, match=message):
                    call(X, y, class_weight={0: 2.0})


def test_int8_cuts_the_logged_traffic_both_ways_and_barely_moves_the_step():
    x, y = data(256, 6)
    runs = []
    for encoding in (None, "int8"):
        with serve(top(256)) as server:
            model = client(split.Remote(server.address, encoding=encoding), net=bottom(6, 256))
            runs.append((model.train_on_batch(x, y, return_dict=True), as_torch(*model.layers)))
    (plain, expected), (small, actual) = runs
    assert plain["remote/bytes_sent"] > 256 * 256 * 4
    for key in ("remote/bytes_sent", "remote/bytes_received"):
        assert plain[key] / small[key] > 3.75  # With the labels and headers.
    assert_same(actual, expected, 5e-4)


def test_a_saved_model_has_no_token_loads_offline_and_resumes(module, tmp_path, monkeypatch):
    path = tmp_path / "client.keras"
    with serve(module, token="open-sesame") as server:
        model = client(split.Remote(server.address, token="open-sesame", insecure=True))
        fit(model, X[:16], Y[:16])
        model.save(path)
        with zipfile.ZipFile(path) as archive:
            content = b"".join(map(archive.read, archive.namelist()))
        assert server.address.encode() in content
        assert b"sesame" not in content
        assert b"insecure" not in content

        with monkeypatch.context() as patch:
            patch.delattr(grpc, "insecure_channel")
            loaded = keras.saving.load_model(path)
        loaded.hooks[0].connect(server.address, token="open-sesame")
        fit(loaded, X[16:], Y[16:])
    train_unsplit(expected := unsplit(), X, Y)
    assert_same(both(loaded, module), weights(expected), 1e-5)


def test_no_config_can_send_data_off_this_machine_unprotected(monkeypatch):
    monkeypatch.delattr(grpc, "insecure_channel")
    with pytest.raises(ValueError, match="needs TLS and a token"):
        split.Remote("server.invalid:1")
    config = split.Remote("server.invalid:1", insecure=True).get_config()
    loaded = split.Remote.from_config({**config, "insecure": True})
    assert loaded.address == "server.invalid:1"
    with pytest.raises(ValueError, match=r"needs TLS and a token.*call `connect`"):
        loaded.resume()


def test_export_says_how_to_get_the_local_part(server, tmp_path):
    with pytest.raises(ValueError, match=r"'remote' runs Python code.*model\.wrapped"):
        client(split.Remote(server.address)).export(tmp_path / "exported")


def test_an_ordered_dict_at_the_cut_arrives_in_one_order_in_training_and_after():
    class Fork(keras.Model):
        def call(self, x):
            return collections.OrderedDict(b=2 * x, a=3 * x)

    class Top(nn.Linear):
        def forward(self, first, second):
            seen.append(float(first[0, 0].detach()))
            return super().forward(first + second)

    seen, x, module = [], np.ones((4, 1), "float32"), Top(1, 2)
    optimizer = torch.optim.SGD(module.parameters(), lr=0.1)
    with split.Server(module, loss=nn.MSELoss(), optimizer=optimizer) as server:
        model = client(split.Remote(server.address), net=Fork())
        model.gradients(x, np.ones((4, 2), "float32"))
        model.evaluate(x, np.ones((4, 2), "float32"), verbose=0)
    assert seen == [3, 3]
