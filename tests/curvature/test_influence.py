"""Against a loop over the examples and a dense Hessian in float64 PyTorch, and kronfluence."""

import keras
import numpy as np
import pytest
import torch
from keras import layers

import keras_extgrad as kx
from keras_extgrad.curvature import blocks
from tests.curvature import twins
from tests.curvature.twins import LABELS, flat
from tests.oracles import array, assert_close, mlp, normal

QUIET = {"batch_size": 4, "verbose": 0}


def assert_near(found, expected, tolerance=1e-4):
    assert found.shape == expected.shape
    assert np.abs(found - expected).max() <= tolerance * np.abs(expected).max()


@pytest.mark.parametrize("make", [twins.mlp, twins.convnet, twins.transformer, twins.lstm])
def test_products_the_diagonal_and_the_hessian(make):
    net, twin, x = twins.compiled(make)
    data, before = (x, LABELS), [array(v).copy() for v in net.variables]
    each = twins.gradients(net, twin, *data)
    queries = x[4:], LABELS[:4]
    expected = twins.gradients(net, twin, *queries) @ each.T
    assert_near(kx.influence(net, data, queries, curvature=None, **QUIET), expected)
    assert_near(flat(kx.fisher(net, data, empirical=True, **QUIET)), (each**2).mean(0))

    start, loss = twins.loss_of(net, twin)
    penalty = 0.5 * (make is twins.mlp)
    whole = lambda w: loss(w, *data) + penalty * w[:12].square().sum()  # noqa: E731
    vector = [normal(*w.shape, seed=9) for w in net.trainable_weights]
    expected = torch.autograd.functional.hessian(whole, start).numpy() @ flat(vector)
    assert_near(flat(kx.hvp(net, x, LABELS, vector)), expected)
    assert_close(net.variables, before, 0)


@pytest.mark.parametrize("largest", [2**20, 0], ids=["formed together", "in turn"])
def test_attention_and_tied_embeddings_in_an_eigenbasis(largest, monkeypatch):
    # Under heavy damping, any orthogonal basis gives the plain products.
    monkeypatch.setattr(blocks, "_LARGEST", largest)
    net, twin, x = twins.compiled(twins.transformer)
    data, options = (x, LABELS), {"empirical": True, **QUIET}
    each = twins.gradients(net, twin, *data)
    assert_near(kx.influence(net, data, data, damping=1e6, **options), each @ each.T / 1e6)
    expected = (each**2 / ((each**2).mean(0) + 0.01)).sum(1)
    assert_near(kx.influence(net, data, curvature="diagonal", damping=0.01, **options), expected)


@pytest.mark.once
@pytest.mark.parametrize("make", [twins.mlp, twins.convnet])
@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
def test_ekfac_scores_are_those_of_kronfluence(make, tmp_path):
    from benchmarks import kronfluence_twins

    net, _, x = twins.compiled(make)
    x, y = normal(40, *x.shape[1:]), np.arange(40) % 3
    queries = x[:8] + 1, y[:8]
    module = kronfluence_twins.module_of(net)
    expected = kronfluence_twins.scores(module, (x, y), queries, tmp_path, 8, empirical=True)
    assert_near(
        kx.influence(net, (x, y), queries, empirical=True, batch_size=8, verbose=0), expected, 1e-3
    )


@pytest.mark.parametrize(
    ("activation", "loss", "variance"),
    [
        ("softmax", "categorical_crossentropy", lambda p: p * (1 - p)),
        (None, twins.LOSS, lambda z: (p := array(keras.ops.softmax(z))) * (1 - p)),
        ("sigmoid", "binary_crossentropy", lambda p: p * (1 - p) / 9),
        ("softmax", keras.losses.CategoricalCrossentropy(False, 0.5), lambda p: p * (1 - p)),
        (None, "mse", lambda _: np.full(3, 2 / 3)),
    ],
)
def test_labels_are_drawn_from_the_model(activation, loss, variance):
    net = keras.Sequential([keras.Input((1,)), layers.Dense(3, activation)])
    net.set_weights([np.array([[1.0, 0, -1]]), np.zeros(3)])
    net.compile(loss=loss)
    [found] = kx.fisher(net, np.ones((8000, 1)), weights=net.weights[1], batch_size=8000, verbose=0)
    np.testing.assert_allclose(found, variance(array(net(np.ones((1, 1))))[0]), rtol=0.1)


def test_weights_are_picked_hooks_are_passed_over_and_a_loader_gives_the_same():
    x, y = normal(8, 3), normal(8, 2, seed=1)
    net, model = mlp(4, 2), kx.ExtGradModel(mlp(4, 2), hooks=kx.Stop(at="d1"))
    for one in (net, model):
        one.compile(loss="mse")
    every = kx.fisher(net, (x, y), seed=1, **QUIET)
    loader = torch.utils.data.DataLoader(list(zip(x.astype("float64"), y, strict=True)), 2)
    picked = [model.wrapped.weights[3], "*1"]
    assert_close(
        kx.fisher(model, loader, weights=picked, seed=1, verbose=0), [every[3], *every[:2]]
    )


def test_attached_hooks_lists_and_the_paths_of_weights_change_no_score():
    x, y, net = normal(8, 3), normal(8, 2, seed=1), mlp(4, 2)
    net.compile(loss="mse")
    options = {"empirical": True, "verbose": 0}
    expected = kx.influence(net, (x, y), weights=net.weights[::2], **options)
    with kx.attach(net, kx.Scale(0.1, at="d1")):
        found = kx.influence(net, (x.tolist(), y.tolist()), weights="kernel", **options)
    assert_near(found, expected)


def test_what_has_no_answer_is_refused():
    x, y, net = normal(8, 3), normal(8, 2), mlp(2)
    with pytest.raises(ValueError, match="Call `compile` before `influence`"):
        kx.influence(net, (x, y))
    net.compile(loss="mae")
    shuffled = torch.utils.data.DataLoader(list(zip(x, y, strict=True)), 4, shuffle=True)
    net.layers[0].bias.trainable = False
    for call, message in [
        (
            lambda: kx.fisher(net, (x, y), **QUIET),
            r"No labels .* the loss 'mae'.* `empirical=True`",
        ),
        (lambda: kx.influence(net, shuffled), "Turn off its shuffling"),
        (lambda: kx.influence(net, x, curvature=None), "needs its label"),
        (
            lambda: kx.influence(net, (x, y), weights=net.weights[1], curvature=None),
            "no trainable weight",
        ),
        (
            lambda: kx.hvp(net, x, y, [x]),
            r"`vector`\[0\] has shape \(8, 3\), but needs shape \(3, 2\)",
        ),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


class Factors(kx.GradientHook):
    """K-FAC's two factors, and the step that they give."""

    def on_gradient(self, grad, ctx):
        ctx.accumulate("a", keras.ops.transpose(ctx.inputs) @ ctx.inputs)
        ctx.accumulate("g", keras.ops.transpose(grad) @ grad)

    def on_weight_gradients(self, grads, weights, ctx):
        return [ctx.totals["a"] @ grads[0] @ ctx.totals["g"], grads[1]]


@pytest.mark.parametrize("is_attached", [False, True])
def test_a_hook_gets_a_layers_input_and_the_gradient_ahead_of_its_activation(is_attached):
    net, x, y = mlp(4, 3, 2), normal(8, 3), normal(8, 2, seed=1)
    w = [torch.tensor(value, requires_grad=True) for value in net.get_weights()]
    a = (torch.tensor(x) @ w[0] + w[1]).tanh()
    z = a @ w[2] + w[3]
    loss = (z.tanh() @ w[4] + w[5] - torch.tensor(y)).square().mean()
    [g] = torch.autograd.grad(loss, z)
    expected = (w[2] - (a.T @ a) @ (a.T @ g) @ (g.T @ g)).detach().numpy()

    hook = Factors(at=kx.preactivation_of("d2"))
    model = net if is_attached else kx.ExtGradModel(net, hooks=hook, micro_batches=2)
    model.compile(keras.optimizers.SGD(1.0), "mse")
    if is_attached:
        kx.attach(net, hook)
    model.train_on_batch(x, y)
    assert_close(net.weights[2], expected, 1e-4)
    with pytest.raises(ValueError, match="`preactivation_of` takes a dense or convolutional"):
        kx.ExtGradModel(
            keras.Sequential([net, layers.ReLU(name="r")]),
            hooks=kx.Stop(at=kx.preactivation_of("r")),
        ).gradients(x, y, loss="mse")
