"""The server's PyTorch half, against the same maths written out in PyTorch."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from keras_extgrad import split
from keras_extgrad.split.client.client import Rows

from .halves import RATE, ask, assert_same, batch, connect, data, serve, top, train, weights

pytestmark = pytest.mark.once


def gradient_of(objective, x):
    x = torch.tensor(x, requires_grad=True)
    loss = objective(x)
    loss.backward()
    return loss.item(), x.grad.numpy()


def assert_answer(answer, objective, x):
    loss, gradient = gradient_of(objective, x)
    assert answer.loss == pytest.approx(loss, rel=1e-5)
    np.testing.assert_allclose(answer.tensors[0], gradient, atol=1e-6)


@pytest.mark.parametrize(
    "loss",
    [nn.CrossEntropyLoss(), F.cross_entropy, lambda o, y: F.cross_entropy(o, y, reduction="none")],
)
def test_sample_weights_scale_each_loss_and_not_the_divisor(loss):
    (x, y), w, module = data(), np.linspace(0, 3, 8, dtype="float32"), top()
    with serve(module, loss=loss) as server:
        answer = ask(connect(server.address), batch(sample_weight=w))
    y, w = torch.tensor(y), torch.tensor(w)
    assert_answer(answer, lambda x: (F.cross_entropy(module(x), y, reduction="none") * w).mean(), x)


def test_unit_sample_weights_change_nothing_for_a_loss_with_class_weights():
    loss = nn.CrossEntropyLoss(weight=torch.arange(1.0, 11), ignore_index=data()[1][0])
    with serve(loss=loss) as server:
        client = connect(server.address)
        plain, weighted = ask(client, batch()), ask(client, batch(sample_weight=np.ones(8)))
    assert_same(weighted.tensors, plain.tensors, atol=1e-7)


@pytest.mark.parametrize(
    "options", [{"ignore_index": 0}, {"weight": torch.arange(10.0), "label_smoothing": 0.1}]
)
def test_a_batch_in_which_no_label_counts_has_no_loss_and_no_gradient(options):
    with serve(loss=nn.CrossEntropyLoss(**options), metrics=["accuracy"]) as server:
        answer = ask(connect(server.address), batch(labels=np.zeros(8, "int64")))
    assert answer.loss == 0 and not answer.tensors[0].any()


def test_sample_weights_are_refused_by_a_loss_that_cannot_take_them():
    with (
        serve(loss=lambda output, y: F.cross_entropy(output, y)) as server,
        pytest.raises(split.SplitError, match="one for each example"),
    ):
        ask(connect(server.address), batch(sample_weight=np.ones(8)))


def test_a_column_of_outputs_is_not_broadcast_against_a_row_of_labels():
    (x, y), module = data(), nn.Linear(10, 1)
    with serve(module, loss=nn.MSELoss()) as server:
        answer = ask(connect(server.address), batch())
    assert_answer(answer, lambda x: ((module(x)[:, 0] - torch.tensor(y)) ** 2).mean(), x)


def test_a_mask_reaches_a_module_that_takes_one():
    class Pool(nn.Linear):
        def forward(self, x, mask):
            return super().forward((x * mask[..., None]).sum(1))

    x, y, module = data(8, 12)[0].reshape(8, 3, 4), data()[1], Pool(4, 10)
    mask = x[..., 0] > -0.5
    with serve(module) as server:
        answer = ask(connect(server.address), Rows([x], {"labels": y, "mask": mask}))
    assert_answer(
        answer, lambda x: F.cross_entropy(module(x, torch.tensor(mask)), torch.tensor(y)), x
    )


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_uneven_parts_of_a_batch_add_up_to_one_step(reduction):
    (x, y), module, whole = data(), top(), top()
    loss = nn.CrossEntropyLoss(reduction=reduction)
    with serve(module, loss=loss) as server:
        client = connect(server.address)
        parts = [slice(0, 3), slice(3, 8)]
        answers = [ask(client, Rows([x[p]], {"labels": y[p]}, len(y[p]) / 8)) for p in parts]
        client.commit(("a", 0), [answer.ticket for answer in answers], [1.0, 1.0])
    value, gradient = gradient_of(lambda x: loss(whole(x), torch.tensor(y)), x)
    torch.optim.SGD(whole.parameters(), RATE).step()
    assert (3 * answers[0].loss + 5 * answers[1].loss) / 8 == pytest.approx(value)
    assert_same([np.concatenate([answer.tensors[0] for answer in answers])], [gradient], 1e-6)
    assert_same(weights(module), weights(whole), atol=1e-6)


def test_batch_statistics_change_at_the_commit_and_not_before():
    module = top(10, nn.BatchNorm1d(10))
    local, before = copy.deepcopy(module), weights(module)
    with serve(module) as server:
        client = connect(server.address)
        ask(client, batch(5))
        client.evaluate(batch(6))
        assert_same(weights(module), before)
        train(client, [0])
    x, y = data()
    F.cross_entropy(local(torch.tensor(x)), torch.tensor(y)).backward()
    torch.optim.SGD(local.parameters(), RATE).step()
    assert_same(weights(module), weights(local), atol=1e-7)


def test_a_layer_that_was_put_in_eval_mode_stays_so():
    module = top(10, nn.BatchNorm1d(10).eval())
    with serve(module) as server:
        client = connect(server.address)
        client.evaluate(batch())
        train(client, [0])
    assert not module[0].running_mean.any()


def test_a_late_backward_pass_uses_the_weights_that_its_forward_pass_saw():
    (x, _), (above, _), module = data(), data(seed=1), top()
    _, expected = gradient_of(lambda x: (top()(x) * torch.tensor(above)).sum(), x)
    with serve(module) as server:
        client = connect(server.address)
        ticket = client.forward(("b", 0), Rows([x])).ticket
        train(connect(server.address), range(3))
        assert_same(client.backward(ticket, above).tensors, [expected], atol=1e-6)


def test_values_that_top_k_dropped_get_no_gradient():
    (x, y), module = data(), top()
    kept = torch.tensor(np.abs(x) >= np.sort(np.abs(x))[:, [-3]])
    with serve(module) as server:
        answer = ask(connect(server.address, encoding="topk:0.3"), batch())
    assert_answer(answer, lambda x: F.cross_entropy(module(x * kept), torch.tensor(y)), x)


def test_metrics_are_computed_on_the_batch():
    (x, _), module = data(), top()
    output = module(torch.tensor(x)).detach()
    y = output.argmax(1).numpy()
    y[:2] = (y[:2] + 1) % 10
    with serve(module, metrics={"accuracy": "accuracy", "peak": lambda o, y: o.max()}) as server:
        metrics = connect(server.address).evaluate(Rows([x], {"labels": y})).metrics
    assert metrics == {"accuracy": 0.75, "peak": pytest.approx(output.max().item())}


def test_a_server_without_an_optimizer_gives_gradients_and_stays_as_it_is():
    module = top()
    with serve(module, optimizer=None) as server:
        assert train(connect(server.address), range(2))[1].any()
    assert_same(weights(module), weights(top()))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimizer": "adam"}, r"torch\.optim\.Adam"),
        ({"optimizer": torch.optim.SGD(top().parameters(), 1)}, "not the server model's"),
        ({"loss": "mse"}, "CrossEntropyLoss"),
        ({"metrics": ["auc"]}, "'accuracy' or a function"),
        ({"top": len}, "torch.nn.Module or a keras.Model"),
        ({"parties": "ab"}, "two or more different names"),
        ({"defense": "marvell"}, "'max_norm' or None"),
        ({"loss": None, "labels": [1]}, "Pass `loss=` too"),
        ({"keep_checkpoints": 0}, "positive integer"),
    ],
)
def test_bad_arguments_are_refused_at_once(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        serve(**options)


def own_loss(output, labels):
    return F.cross_entropy(output, labels.long(), label_smoothing=0.1)


@pytest.mark.parametrize(
    ("loss", "last", "label", "message"),
    [
        (nn.BCELoss(), nn.Sigmoid(), np.full(10, -1.0), "labels range from -1 to -1"),
        (nn.BCELoss(), nn.Identity(), np.ones(10), "server's outputs range from"),
        (lambda p, y: F.binary_cross_entropy(p, y), nn.Sigmoid(), np.full(10, 2.0), "from 2 to 2"),
        (own_loss, nn.Identity(), 10, "has 10 classes"),
        (nn.MultiMarginLoss(), nn.Identity(), -1, "has 10 classes"),
        (lambda p, y: (p * F.one_hot(y, 10)).sum(1), nn.Identity(), 10, "has 10 classes"),
    ],
)
def test_values_that_a_kernel_would_assert_on_never_reach_it(loss, last, label, message):
    rows = batch(labels=np.array([label] * 8))
    with serve(nn.Sequential(top(), last), loss=loss) as server:
        for call in (ask, lambda client, rows: client.evaluate(rows)):
            with pytest.raises(split.SplitError, match=message) as refusal:
                call(connect(server.address), rows)
            assert refusal.value.code == "batch" and "RuntimeError" not in str(refusal.value)
