"""Micro-batches and accumulated batches give the step of the whole, or are refused."""

import keras
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from keras_extgrad import split
from keras_extgrad.split.client.client import Rows

from .clients import as_torch, bottom, client, dense, fit, train_unsplit, twin
from .halves import RATE, ask, assert_same, batch, connect, data, serve, together, top, weights

once = pytest.mark.once

X, Y = data(16, 6)
Y[:7] = -100  # All of the first micro-batch.
WEIGHTED = nn.CrossEntropyLoss(torch.arange(1.0, 11), label_smoothing=0.1)


@once
@pytest.mark.parametrize("has_labels", [False, True])
def test_class_weights_and_ignored_labels_give_the_whole_batchs_step(has_labels):
    with serve(module := top(), loss=WEIGHTED, labels=Y if has_labels else None) as server:
        model = client(split.Remote(server.address), micro_batches=3)
        history = fit(model, X, {"rows": np.arange(16)} if has_labels else Y, batch_size=16)
    expected = nn.Sequential(twin(*bottom().layers), top())
    assert history["loss"] == pytest.approx(train_unsplit(expected, X, Y, 16, WEIGHTED)[:1])
    assert_same(as_torch(*model.layers) + weights(module), weights(expected), 1e-6)


def test_a_loss_that_compares_rows_is_refused_before_either_half_changes():
    with serve(module := top(), loss=lambda output, _: output.var(0).sum()) as server:
        model = client(split.Remote(server.address), micro_batches=2)
        before = as_torch(*model.layers) + weights(module)
        with pytest.raises(split.SplitError, match=r"off by .*compares rows.*whole_batch=False"):
            fit(model, X, Y)
        assert_same(as_torch(*model.layers) + weights(module), before)
        assert (server.step, server.open_steps) == (0, 0)


def in_parts(server, x, extras, **fields):
    """Commits a batch in two uneven parts, and returns the gradient of `x`."""
    raw, answers = connect(server.address), []
    for rows in (slice(3), slice(3, None)):
        own = {name: array[rows] for name, array in extras.items()}
        answers.append(ask(raw, Rows([x[rows]], own, len(x[rows]) / len(x), fields=fields)))
    raw.commit(("a", 0), [answer.ticket for answer in answers], [1.0, 1.0])
    return np.concatenate([answer.tensors[0] for answer in answers])


def keras_identity():
    return keras.Sequential([keras.layers.Identity()])


def mse(reduction):
    return keras.losses.MeanSquaredError(reduction)


SEQUENCES = data(8, 6)[0].reshape(8, 3, 2)
MASKED = {"labels": 0 * SEQUENCES, "mask": np.arange(3) < 1 + np.arange(8)[:, None] // 3}
UNEVEN = {"labels": 0 * SEQUENCES, "sample_weight": np.arange(24, dtype="float32").reshape(8, 3)}


@once
@pytest.mark.parametrize(
    ("make_top", "loss", "extras"),
    [
        (nn.Identity, nn.MSELoss(), MASKED),
        (nn.Identity, lambda output, y: (output - y).square().sum(), {"labels": 0 * SEQUENCES}),
        (keras_identity, "mse", MASKED),
        (keras_identity, mse("mean_with_sample_weight"), UNEVEN),
        (keras_identity, lambda y, output: keras.ops.var(output), {"labels": 0 * SEQUENCES}),
    ],
)
def test_parts_that_do_not_add_up_pass_only_as_batches_of_their_own(make_top, loss, extras):
    with split.Server(make_top(), loss=loss) as server:
        with pytest.raises(split.SplitError, match="cannot make the whole batch's step"):
            in_parts(server, SEQUENCES, extras)
        assert server.step == 0
        gradient, raw = (
            in_parts(server, SEQUENCES, extras, whole_batch=False),
            connect(server.address),
        )
        alone = ask(raw, Rows([SEQUENCES[:3]], {k: v[:3] for k, v in extras.items()}), step=1)
        raw.close()
    assert_same([gradient[:3]], [alone.tensors[0] * 3 / 8], 1e-6)


@once
@pytest.mark.parametrize(
    ("make_top", "loss", "factor"),
    [(nn.Identity, nn.MSELoss(reduction="sum"), 2), (keras_identity, mse("sum"), 1)],
)
def test_a_summed_loss_takes_masked_parts(make_top, loss, factor):
    with split.Server(make_top(), loss=loss) as server:
        gradient = in_parts(server, SEQUENCES, MASKED)
    assert_same([gradient], [factor * SEQUENCES * MASKED["mask"][..., None]], 1e-6)


def one_weight():
    dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="ones")
    return keras.Sequential([keras.Input((1,)), dense])


def test_both_halves_step_once_for_two_accumulated_batches():
    module = nn.Linear(1, 1, bias=False)
    nn.init.ones_(module.weight)
    with serve(module, loss=nn.MSELoss()) as server:
        optimizer = keras.optimizers.SGD(0.1, gradient_accumulation_steps=2)
        model = client(split.Remote(server.address), net=one_weight(), optimizer=optimizer)
        fit(model, np.ones((3, 1), "float32"), np.zeros((3, 1), "float32"), batch_size=1)
    assert_same(model.wrapped.get_weights() + weights(module), [[[0.8]], [[0.8]]], 1e-6)


def accumulate(server, steps, name="a"):
    raw = connect(server.address)
    for step in steps:
        ticket = ask(raw, batch(step), step, name).ticket
        raw.commit((name, step), [ticket], [1.0], accumulation=(step % 3, 3))


@once
def test_what_each_client_has_accumulated_is_its_own_and_outlasts_a_restart(tmp_path):
    def adam(module):
        optimizer = torch.optim.Adam(module.parameters(), 0.01, eps=1e-3)
        return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    for steps in (range(4), range(4, 6)):
        optimizer, scheduler = adam(module := top())
        with serve(module, optimizer=optimizer, scheduler=scheduler, checkpoint_dir=tmp_path) as s:
            accumulate(s, [0], name=f"another from {steps[0]}")
            accumulate(s, steps)
    optimizer, scheduler = adam(expected := top())
    for step in range(6):
        x, y = map(torch.tensor, data(seed=step))
        (F.cross_entropy(expected(x), y) / 3).backward()
        if step % 3 == 2:
            optimizer.step(), scheduler.step(), optimizer.zero_grad()
    assert_same(weights(module), weights(expected), 1e-6)


@once
@pytest.mark.parametrize("own", [None, 3])
def test_a_keras_server_accumulates_once_whether_or_not_its_optimizer_does(own, tmp_path):
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    for steps in (range(2), range(2, 4)):
        upper = keras.Sequential([keras.Input((10,)), dense(10, 10, 4)])
        optimizer = keras.optimizers.SGD(RATE, gradient_accumulation_steps=own)
        with split.Server(upper, loss=loss, optimizer=optimizer, checkpoint_dir=tmp_path) as server:
            accumulate(server, steps)
    x, y = map(np.concatenate, zip(*(data(seed=step) for step in range(3)), strict=True))
    train_unsplit(expected := twin(dense(10, 10, 4)), x, y, batch_size=24)
    assert_same(as_torch(*upper.layers), weights(expected), 1e-6)


@once
def test_parties_that_accumulate_differently_are_refused():
    def step(party, count):
        raw = connect(server.address, party)
        ticket = ask(raw, rows).ticket
        raw.commit((party, 0), [ticket], [1.0], accumulation=(0, count))

    x, y = data(width=5)
    rows = Rows([x], {"labels": y, "rows": np.arange(8)})
    with serve(parties=["left", "right"]) as server:
        for error in together(lambda: step("left", 1), lambda: step("right", 2), catch=True):
            assert "same `gradient_accumulation_steps`" in str(error)
        assert server.step == 0
