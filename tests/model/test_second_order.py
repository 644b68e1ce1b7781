"""Derivatives of derivatives, against PyTorch in float64."""

import warnings

import keras
import numpy as np
import pytest
import torch
from keras import layers, ops

import keras_extgrad as kx
from tests import native
from tests.oracles import ScaleGradient, after_steps, assert_close, mlp, normal, stock_gradients
from tests.support import supports

X, Y = normal(6, 3), normal(6, 1, seed=1)
TX, TY = (torch.tensor(value, dtype=torch.float64) for value in (X, Y))


def in_torch(net):
    return [torch.tensor(w, dtype=torch.float64, requires_grad=True) for w in net.get_weights()]


def forward(weights, x):
    return (x @ weights[0] + weights[1]).tanh() @ weights[2] + weights[3]


def slope(value, x):
    return torch.autograd.grad(value.sum(), x, create_graph=True, materialize_grads=True)


def assert_gradients(found, loss, weights):
    expected = [g.detach().numpy() for g in slope(loss, weights)]
    found = [np.zeros(e.shape) if g is None else g for g, e in zip(found, expected, strict=True)]
    assert_close(found, expected, 2e-4)


def stepped(model, loss=None, **mode):
    """The weight gradients, read off one step of `fit`."""
    before = model.get_weights()
    after = after_steps(model, X, Y, 1, loss, keras.optimizers.SGD(1.0), **mode)[1]
    return [old - new for old, new in zip(before, after, strict=True)]


def by_vjp(layer, x):
    run = kx.vjp(layer, x)
    return run.backward(ops.ones_like(run.output))[0][0]


WAYS = {
    "kx.grad": lambda layer, x: kx.grad(layer)(x),
    "kx.vjp": by_vjp,
    "ops.jvp": lambda layer, x: ops.jvp(layer, (x,), (ops.ones_like(x),))[1],
    "own": native.slope,
    **({"ops.grad": lambda layer, x: ops.grad(layer)(x)} if supports("keras-grad") else {}),
}


class WithSlope(kx.ExtGradModel):
    def __init__(self, way, **kwargs):
        super().__init__(**kwargs)
        self.d, self.way = layers.Dense(1, use_bias=False, kernel_initializer="ones"), way
        self.d.build((None, 1))

    def call(self, x):
        return self.d(x) + self.way(self.d, x)


@pytest.mark.filterwarnings("ignore:.*also takes a derivative")
@pytest.mark.parametrize("way", WAYS)
def test_x_plus_its_derivative_trains_the_same_with_and_without_hooks(mode, way):
    for hooks in ([], [kx.Scale(1.0, at="d")], [kx.Monitor()]):
        model, one = WithSlope(WAYS[way], hooks=hooks), np.ones((1, 1), "float32")
        assert_close(after_steps(model, one, 0 * one, 1, **mode)[1], [0.2 * one])


@pytest.mark.parametrize("way", WAYS)
def test_a_hook_leaves_the_models_own_derivative_true_and_warns_once(mode, way):
    model, one = WithSlope(WAYS[way], hooks=kx.Stop(at="d")), np.ones((1, 1), "float32")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        losses, weights = after_steps(model, one, 0 * one, 2, **mode)
    # Only the derivative's share of the gradient, 2 * (2 * kernel), arrives.
    assert_close([losses, weights], [[4, 1.44], [0.36 * one]])
    assert sum("'d', and the model or its loss also takes" in str(w.message) for w in caught) == 1


@pytest.mark.parametrize("hooks", [list, lambda: [kx.Monitor()]], ids=["plain", "hooked"])
def test_a_physics_informed_network(mode, hooks):
    class Pinn(kx.ExtGradModel):
        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
            second = kx.grad(lambda x: kx.grad(self.wrapped)(x)[:, 0])(x)[:, :1]
            return ops.mean(ops.square(second + y_pred - y))

    net = mlp(4, 1)
    weights, x = in_torch(net), TX.clone().requires_grad_()
    u = forward(weights, x)
    second = slope(slope(u, x)[0][:, 0], x)[0][:, :1]
    assert_gradients(
        stepped(Pinn(net, hooks=hooks()), **mode), ((second + u - TY) ** 2).mean(), weights
    )


@pytest.mark.parametrize("way", ["kx.grad", "kx.vjp"])
def test_r1_in_a_loss_for_one_call(mode, way):
    class R1(kx.ExtGradModel):
        def fit_step(self, x, y, sample_weight):
            def loss(y, output):
                return ops.softplus(-output)[:, 0] + 5 * ops.sum(WAYS[way](self.wrapped, x) ** 2, 1)

            self.apply_gradients(grads := self.gradients(x, loss=loss))
            return {"loss": grads.loss}

    net = mlp(4, 1)
    weights, x = in_torch(net), TX.clone().requires_grad_()
    score = forward(weights, x)
    loss = torch.nn.functional.softplus(-score).mean() + 5 * (slope(score, x)[0] ** 2).sum(1).mean()
    assert_gradients(stepped(R1(net, hooks=kx.Monitor()), **mode), loss, weights)


def test_one_step_of_maml(mode):
    class Maml(kx.ExtGradModel):
        def fit_step(self, x, y, sample_weight):
            def after_adapting(*_):
                inner = self.gradients(x[:3], y[:3], create_graph=True).weights
                fast = [w - 0.5 * g for w, g in zip(self.trainable_weights, inner, strict=True)]
                return ops.square(self.wrapped.stateless_call(fast, [], x[3:])[0] - y[3:])

            self.apply_gradients(grads := self.gradients(x, loss=after_adapting))
            return {"loss": grads.loss}

    net = mlp(4, 1)
    weights = in_torch(net)
    inner = slope(((forward(weights, TX[:3]) - TY[:3]) ** 2).mean(), weights)
    fast = [w - 0.5 * g for w, g in zip(weights, inner, strict=True)]
    loss = ((forward(fast, TX[3:]) - TY[3:]) ** 2).mean()
    assert_gradients(stepped(Maml(net, hooks=kx.Monitor()), "mse", **mode), loss, weights)


@pytest.mark.parametrize("way", ["gradients", "record"])
def test_a_hessian_vector_product_under_the_backends_own_autodiff(mode, way):
    model = kx.ExtGradModel(mlp(4, 1), hooks=kx.Scale(1.0, at="d1"))
    model.compile("sgd", "mse")
    vector = [normal(*weight.shape, seed=2) for weight in model.trainable_weights]

    def product():
        if way == "record":
            found = model.record(X, Y).backward(create_graph=True)
        else:
            found = model.gradients(X, Y, create_graph=True)
        pairs = zip(found.weights, vector, strict=True)
        return found.loss + sum(ops.sum(ops.multiply(g, v)) for g, v in pairs)

    weights = in_torch(model)
    loss = ((forward(weights, TX) - TY) ** 2).mean()
    pairs = zip(slope(loss, weights), vector, strict=True)
    found = native.compiled(lambda: native.gradients(product, model.trainable_weights), **mode)()
    assert_gradients(found, loss + sum((g * torch.tensor(v)).sum() for g, v in pairs), weights)


@pytest.mark.parametrize("way", ["gradients", "record"])
def test_an_input_gradient_can_be_differentiated_for_what_made_the_input(way):
    model, scale = kx.ExtGradModel(mlp(4, 1)), keras.Variable(2.0)

    def penalty():
        x, options = ops.multiply(X, scale), {"loss": lambda y, output: ops.sum(output)}
        if way == "record":
            return ops.sum(model.record(x, **options).backward(create_graph=True).inputs ** 2)
        return ops.sum(model.gradients(x, create_graph=True, **options).inputs ** 2)

    factor = torch.tensor(2.0, dtype=torch.float64, requires_grad=True)
    x = TX * factor
    expected = (slope(forward(in_torch(model), x), x)[0] ** 2).sum()
    assert_gradients(native.gradients(penalty, [scale]), expected, [factor])


@pytest.mark.needs("plain-results")
def test_a_plain_result_raises_when_it_is_differentiated():
    model = kx.ExtGradModel(mlp(4, 1))
    model.compile("sgd", "mse")
    with pytest.raises(
        (ValueError, RuntimeError), match=r"create_graph=True|does not require grad"
    ):
        native.gradients(lambda: ops.sum(model.gradients(X, Y).inputs), model.trainable_weights)


def test_a_recomputed_run_has_no_graph_to_create():
    run = kx.ExtGradModel(mlp(4, 1)).record(X, Y, recompute=True, loss="mse")
    with pytest.raises(ValueError, match="recorded with `recompute`"):
        run.backward(create_graph=True)


def test_a_pgd_attack_under_paused_is_the_same_with_a_reversing_hook(mode):
    class Adversarial(kx.ExtGradModel):
        def fit_step(self, x, y, sample_weight):
            moved = x
            with kx.paused():
                for _ in range(2):
                    moved += 0.1 * ops.sign(self.gradients(moved, y, training=False).inputs)
            return super().fit_step(x + ops.clip(moved - x, -0.15, 0.15), y, sample_weight)

    plain = stepped(Adversarial(mlp(4, 1)), "mse", **mode)
    found = stepped(Adversarial(mlp(4, 1), hooks=kx.Reverse(at="d1")), "mse", **mode)
    assert_close(found, [-plain[0], -plain[1], *plain[2:]], 1e-4)


@pytest.mark.parametrize("recompute", [False, True])
def test_a_run_keeps_the_pause_that_it_was_recorded_in(recompute):
    model = kx.ExtGradModel(mlp(4, 1), hooks=kx.Reverse())
    model.compile("sgd", "mse")
    true, hooked = stock_gradients(mlp(4, 1), X, Y), model.record(X, Y, recompute=recompute)
    with kx.paused():
        paused = model.record(X, Y, recompute=recompute)
        assert_close(hooked.backward().weights, [-g for g in true], 1e-4)
        assert_close(model.gradients(X, Y).weights, true, 1e-4)
    assert_close(paused.backward().weights, true, 1e-4)
    assert_close(model.gradients(X, Y).weights, [-g for g in true], 1e-4)


def test_fit_follows_a_pause(mode):
    model = kx.ExtGradModel(mlp(4, 1), hooks=kx.Reverse())
    model.compile(keras.optimizers.SGD(0.01), "mse", **mode)
    losses = [model.train_on_batch(X, Y)]
    with kx.paused():
        losses.append(model.train_on_batch(X, Y))
    losses += [model.train_on_batch(X, Y) for _ in range(2)]
    assert list(np.sign(np.diff(losses))) == [1, -1, 1]


@pytest.mark.parametrize(
    "loss", ["mae", keras.losses.MeanAbsoluteError(), lambda y, output: ops.abs(y - output)[:, 0]]
)
@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_loss_for_one_call_is_as_if_it_were_compiled(loss, is_compiled):
    def make(*between):
        keras.utils.set_random_seed(0)
        first = layers.Dense(4, kernel_regularizer="l2", name="d1")
        return keras.Sequential([keras.Input((3,)), first, *between, layers.Dense(1)])

    model, weights = kx.ExtGradModel(make(), hooks=kx.Scale(0.5, at="d1")), np.arange(6.0)
    model.compile("sgd", "mse") if is_compiled else None
    expected = stock_gradients(make(ScaleGradient(0.5)), X, Y, "mae", weights)
    assert_close(model.gradients(X, Y, weights, loss=loss).weights, expected, 1e-4)
    assert_close(model.record(X, Y, weights, loss=loss).backward().weights, expected, 1e-4)


def test_a_loss_function_is_read_anew_in_each_call():
    model, factor = kx.ExtGradModel(mlp(4, 1)), [1.0]

    def loss(y, output):
        return factor[0] * ops.sum(output)

    first = model.gradients(X, loss=loss).inputs
    factor[0] = 2.0
    assert_close(model.gradients(X, loss=loss).inputs, 2 * first)
    with pytest.raises(TypeError, match="`loss` must be a function"):
        model.gradients(X, Y, loss=["mse"])
