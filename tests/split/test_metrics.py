"""A server's metrics are those of all the batches of an epoch."""

import contextlib

import keras
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from keras_extgrad import split
from keras_extgrad.split.client.client import Rows
from tests.native import replicas

from .clients import client, fit
from .halves import ask, connect

once, needs_replicas = pytest.mark.once, pytest.mark.needs("parallel-split")

# Sorted by class, so that most batches have one class only.
Y = (np.arange(29) >= 24).astype("float32")[:, None]
P = (0.3 * Y + np.random.default_rng(0).uniform(0, 0.7, Y.shape)).astype("float32")
W = np.linspace(0.1, 2, len(Y), dtype="float32")


def identity():
    return keras.Sequential([keras.Input((1,)), keras.layers.Rescaling(1.0)])


def auc(rows=slice(None), weights=None):
    return pytest.approx(float(keras.metrics.AUC()(Y[rows], P[rows], weights)), rel=1e-6)


def serve(**options):
    metrics = {"metrics": {"auc": keras.metrics.AUC()}}
    return split.Server(nn.Identity(), loss=nn.BCELoss(), **{**metrics, **options})


class Batches(keras.callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.logs = []

    def on_train_batch_end(self, batch, logs=None):
        self.logs.append(logs["auc"])


@once
def test_a_keras_servers_metrics_are_those_of_stock_keras_in_every_batch():
    def metrics():
        plain = [keras.metrics.AUC(name="auc"), keras.metrics.TruePositives(name="hits")]
        return {"metrics": plain, "weighted_metrics": [keras.metrics.AUC(name="auc"), "accuracy"]}

    def run(model):
        options = {"sample_weight": W, "validation_data": (P[8:], Y[8:], W[8:]), "epochs": 2}
        history = fit(model, P, Y, callbacks=[batches := Batches()], **options)
        return {**history, "batches": batches.logs}

    stock = keras.Sequential([identity(), keras.layers.Dense(1, kernel_initializer="ones")])
    stock.compile(keras.optimizers.SGD(0.0), "mse", **metrics())
    with split.Server(identity(), loss="mse", **metrics()) as server:
        actual = run(client(split.Remote(server.address), net=identity()))
    expected = run(stock)
    assert len(expected) == 11
    for name, values in expected.items():
        assert actual[name] == pytest.approx(values, rel=1e-5), name


@pytest.mark.parametrize(
    "scope", [contextlib.nullcontext, pytest.param(replicas, marks=needs_replicas)]
)
def test_a_metric_covers_one_epoch_or_one_evaluation_and_all_replicas(scope):
    def mean(rows):
        return pytest.approx(np.average(P[rows, 0], weights=W[rows]))

    train, held_out = slice(16), slice(13, None)
    with serve(metrics=(), weighted_metrics={"p": lambda p, _: p}) as server, scope():
        model = client(split.Remote(server.address), net=identity())
        validation = P[held_out], Y[held_out], W[held_out]
        options = {"sample_weight": W[train], "validation_data": validation, "epochs": 2}
        history = fit(model, P[train], Y[train], **options)
        again = model.evaluate(P[train], Y[train], 8, 0, W[train], return_dict=True)
    assert history["p"] + [again["p"]] == [mean(train)] * 3
    assert history["val_p"] == [mean(held_out)] * 2


@needs_replicas
@pytest.mark.skipif(keras.backend.backend() != "jax", reason="Only JAX's devices would wait")
@pytest.mark.parametrize("is_keras", [False, True])
def test_a_distributed_client_refuses_a_distributed_server_of_its_own_process(is_keras):
    with replicas():
        server = split.Server(identity(), loss="mse", metrics=["acc"]) if is_keras else serve()
        model = client(split.Remote(server.start().address), net=identity())
    with server, pytest.raises(ValueError, match="outside the distribution"):
        fit(model, P[:8], Y[:8])


@once
def test_metrics_cover_micro_batches_pipelined_batches_and_steps_by_hand():
    options = {"batch_size": 4, "shuffle": False, "verbose": 0}
    with serve() as server:
        model = client(split.Remote(server.address), net=identity(), micro_batches=2)
        assert fit(model, P, Y)["auc"] == [auc()]
        model = client(split.Remote(server.address), net=identity())
        split.fit_pipelined(model, P[::-1], Y[::-1], callbacks=[batches := Batches()], **options)
        assert batches.logs == [auc(slice(max(25 - 4 * n, 0), None)) for n in range(8)]
        model.reset_metrics()
        model.gradients(P, 1 - Y)
        model.apply_gradients(model.gradients(P[:20], Y[:20]) + model.gradients(P[20:], Y[20:]))
        assert float(model.get_metrics_result()["auc"]) == auc()


@once
@pytest.mark.parametrize("is_durable", [True, False])
def test_metrics_outlast_a_restart_or_say_that_they_have_not(is_durable, tmp_path):
    def evaluate(rows):
        return raw.evaluate(Rows([P[rows]], {"labels": Y[rows]}), None, raw.tallies["evaluate"])

    with serve(checkpoint_dir=tmp_path) as server:
        raw, port = connect(server.address, retries=3), int(server.address.split(":")[1])
        raw.checkpoint()
        evaluate(slice(26))
    with serve(checkpoint_dir=tmp_path if is_durable else None, port=port):
        if is_durable:
            assert evaluate(slice(26, None)).metrics["auc"] == auc()
        else:
            with pytest.warns(UserWarning, match="metrics lack earlier batches"):
                assert np.isnan(evaluate(slice(26, None)).metrics["auc"])


def scores(top, loss, x, y, extras=(), **options):
    """The metrics of two uneven batches."""
    with split.Server(top, loss=loss, **(options or {"metrics": ["accuracy"]})) as server:
        raw, arrays = connect(server.address), {"labels": y, **dict(extras)}
        for rows in (slice(2), slice(2, None)):
            batch = Rows([x[rows].astype("float32")], {k: v[rows] for k, v in arrays.items()})
            answer = raw.evaluate(batch, None, raw.tallies["evaluate"])
    return answer.metrics


class Squash(nn.Module):
    def forward(self, x):
        return torch.sigmoid(x)


@once
def test_a_metric_with_several_values_is_refused_and_not_averaged():
    def precision(*thresholds):
        metrics = {"p": keras.metrics.Precision([*thresholds])}
        with serve(metrics=metrics) as server:
            return ask(connect(server.address), Rows([P], {"labels": Y})).metrics["p"]

    assert precision(0.4) == pytest.approx(Y[P > 0.4].mean())
    with pytest.raises(split.SplitError, match="gives 2 values"):
        precision(0.4, 0.6)


def by_hand(p, y):
    return -torch.where(y == 1, p[:, 0], 1 - p[:, 0]).clamp(min=1e-7).log()


def skipping(output, y):
    return F.binary_cross_entropy_with_logits(output[y >= 0, 0], y[y >= 0].float())


def ranking(output, y):
    return F.softplus(output - output.T)[y[:, None] < y].sum()


@once
@pytest.mark.parametrize(
    ("top", "loss", "labels"),
    [
        (Squash(), lambda p, y: F.binary_cross_entropy(p[:, 0], y.float()), [0, 1, 0, 1, 1]),
        (Squash(), by_hand, [0, 1, 0, 1, 1]),
        (Squash(), nn.MSELoss(), [0, 1, 0, 1, 1]),
        (nn.Sequential(nn.Sigmoid()), ranking, [0, 1, 0, 1, 1]),
        (nn.Identity(), lambda z, y: by_hand(z.sigmoid(), y), [0, 1, 0, 1, 1]),
        (nn.Identity(), nn.BCEWithLogitsLoss(pos_weight=torch.tensor(9.0)), [0, 1, 0, 1, 1]),
        (nn.Identity(), lambda z, y: F.relu(1 - z[:, 0] * y), [-1, 1, -1, 1, 1]),
        (nn.Tanh(), nn.MSELoss(), [-1, 1, -1, 1, 1]),
        (nn.Identity(), skipping, [0, -1, -100, 1, 1]),
    ],
)
def test_a_perfect_binary_model_has_an_accuracy_of_one(top, loss, labels):
    logits = np.array([[-0.2], [0.3], [-2], [0.1], [4]])
    assert scores(top, loss, logits, np.array(labels)) == {"accuracy": 1}


@once
def test_accuracy_is_refused_if_the_loss_does_not_tell_what_the_output_is():
    with (
        split.Server(nn.Identity(), loss=ranking, metrics=["accuracy"]) as server,
        pytest.raises(split.SplitError, match=r"probability or a logit.*as a function"),
    ):
        ask(connect(server.address), Rows([P], {"labels": Y[:, 0]}))


@once
@pytest.mark.parametrize(
    ("loss", "ignored", "axis"),
    [
        (nn.CrossEntropyLoss(), -100, 1),
        (nn.NLLLoss(ignore_index=0), 0, 1),
        (lambda z, y: F.cross_entropy(z, y, ignore_index=2), 2, 1),
        (lambda z, y: F.cross_entropy(z.transpose(1, 2), y), -100, 2),
    ],
)
def test_accuracy_is_that_of_the_labels_that_the_loss_counts(loss, ignored, axis):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(9, 3, 3)), rng.integers(3, size=(9, 3))
    y[1:5, 1:] = ignored
    right = (x.argmax(axis) == y)[y != ignored].mean()
    metrics = ["accuracy", keras.metrics.SparseTopKCategoricalAccuracy(3, name="top3")]
    found = scores(nn.Identity(), loss, x, y, metrics=metrics)
    assert found == pytest.approx({"accuracy": right, "top3": 1})


@once
def test_accuracy_scores_each_of_several_labels_of_a_row():
    y = np.array([[1, 1, 0], [0, 0, 0], [0, 1, 1], [1, 0, 1]])
    x = y - 0.5
    x[0, 0] = -1
    found = scores(nn.Identity(), nn.BCEWithLogitsLoss(), x, y)
    assert found == pytest.approx({"accuracy": 11 / 12})


@once
def test_only_weighted_metrics_take_the_sample_weights():
    def metrics():
        return {
            "accuracy": "accuracy",
            "gap": lambda p, y: (p - y).abs(),
            "auc": keras.metrics.AUC(),
        }

    options = {"metrics": metrics(), "weighted_metrics": metrics()}
    found = scores(nn.Identity(), nn.BCELoss(), P, Y, {"sample_weight": W}, **options)
    for name, values in [("accuracy", (P > 0.5) == Y), ("gap", np.abs(P - Y))]:
        expected = [values.mean(), np.average(values[:, 0], weights=W)]
        assert [found[name], found[f"weighted_{name}"]] == pytest.approx(expected)
    assert [found["auc"], found["weighted_auc"]] == [auc(), auc(weights=W)]
