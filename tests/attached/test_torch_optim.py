"""Attached hooks under `torch.optim`, `GradScaler` and PyTorch's transformations."""

import keras
import numpy as np
import pytest
import torch
from keras import ops

import keras_extgrad as kx
from tests.attached.test_attach import X, Y
from tests.oracles import array, assert_close, mlp
from tests.support import BACKEND

pytestmark = pytest.mark.skipif(BACKEND != "torch", reason="It is about PyTorch's own tools.")


class Counting(kx.GradientHook):
    """Halves the weights' gradients, and notes the step and a weight at each update."""

    def __init__(self, weight):
        super().__init__()
        self.read, self.seen = lambda: array(weight).copy(), []

    def on_weight_gradients(self, grads, weights, ctx):
        return [grad / 2 for grad in grads]

    def on_update(self, totals, ctx):
        self.seen.append((int(ctx.step), self.read()))


def loss_of(net, x=X):
    return ops.mean(ops.square(net(x, training=True) - ops.convert_to_tensor(Y)))


def train(net, optimizer, steps=3, scaler=None, x=X):
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
    for _ in range(steps):
        optimizer.zero_grad()
        scaler.scale(loss_of(net, x)).backward()
        scaler.step(optimizer)
        scaler.update()
    return net.get_weights()


def sgd(net, rate=0.1, **options):
    return torch.optim.SGD(net.parameters(), rate, **options)


@pytest.mark.parametrize("is_named", [True, False], ids=["named", "beside a compiled one"])
def test_hooks_are_complete_under_torch_optim(is_named):
    net, twin = mlp(4, 2), mlp(4, 2)
    optimizer, hook = sgd(net), Counting(net.weights[0])
    if not is_named:
        net.compile("adam", "mse")
    with kx.attach(net, hook, optimizer=optimizer if is_named else None):
        assert_close(train(net, optimizer), train(twin, sgd(twin, 0.05)))
    assert [step for step, _ in hook.seen] == [0, 1, 2]
    assert_close(hook.seen[-1][1], net.weights[0], 0)


def test_the_step_count_goes_on_when_hooks_are_attached_again():
    optimizer = sgd(net := mlp(4, 2))
    hook = Counting(net.weights[0])
    for _ in range(3):
        with kx.attach(net, hook, optimizer=optimizer):
            train(net, optimizer, 1)
    assert [step for step, _ in hook.seen] == [0, 1, 2]


def test_they_run_on_the_gradients_that_a_closure_makes():
    net, twin = mlp(4, 2), mlp(4, 2)
    optimizer = sgd(net)
    with kx.attach(net, Counting(net.weights[0]), optimizer=optimizer):
        optimizer.step(lambda: loss_of(net).backward())
    assert_close(net.get_weights(), train(twin, sgd(twin, 0.05), 1))


def test_a_monitor_on_a_compiled_model_logs_and_stops_before_the_update():
    (net := mlp(4, 2)).compile("adam", "mse")
    with kx.attach(net, kx.Monitor(at="d2", stop_on_nonfinite=True)) as attached:
        norm = np.linalg.norm(2 * (array(net(X)) - Y) / Y.size)
        before = train(net, sgd(net), 1)
        assert attached.logs()["monitor/d2/norm"] == pytest.approx(norm, rel=1e-5)
        with pytest.raises(ValueError, match="d2"):
            train(net, sgd(net), 1, x=X * np.nan)
    assert_close(net.get_weights(), before, 0)


@pytest.mark.parametrize("fused", [False, True])
def test_hooks_see_no_scale_of_a_grad_scaler(fused):
    def run(scaler):
        optimizer = sgd(net := mlp(4, 2), fused=fused)
        hooks = [kx.Clip(norm=0.05, at="d1"), Counting(net.weights[0])]
        with kx.attach(net, hooks, optimizer=optimizer):
            return train(net, optimizer, scaler=scaler)

    stock = torch.amp.GradScaler.scale
    assert_close(run(torch.amp.GradScaler("cpu")), run(None))
    assert torch.amp.GradScaler.scale is stock


def test_an_overflow_behind_a_clip_skips_the_step():
    net, scaler = mlp(4, 2), torch.amp.GradScaler("cpu", init_scale=3e38)
    before = net.get_weights()
    with kx.attach(net, kx.Clip(value=0.1, at="d2")):
        assert_close(train(net, sgd(net), 1, scaler, X * np.nan), before, 0)
    assert scaler.get_scale() < 2e38


def test_a_misspelt_site_raises_before_the_first_update():
    class Net(keras.Model):
        def call(self, x):
            return self.body(x)

    (net := Net()).body = mlp(4, 2)
    before = net.get_weights()
    kx.attach(net, kx.Stop(at="d11"))
    with pytest.raises(ValueError, match="Did you mean"):
        train(net, sgd(net), 1)
    assert_close(net.get_weights(), before, 0)


def test_a_step_with_torch_optim_that_goes_past_the_hooks_raises_before_the_update():
    class Own(kx.ExtGradModel):
        def train_step(self, data):
            train(self, optimizer, 1)
            return {}

    model = Own(net := mlp(4, 2), hooks=kx.Stop(at="d1"))
    model.compile("sgd")
    optimizer, before = sgd(net), net.get_weights()
    with pytest.raises(ValueError, match="past its hooks"):
        model.fit(X, Y, verbose=0)
    assert_close(net.get_weights(), before, 0)


@pytest.mark.parametrize(
    "jacobian",
    [
        lambda f, x: torch.func.jacrev(f)(x),
        lambda f, x: torch.autograd.functional.jacobian(f, x, vectorize=True),
    ],
    ids=["jacrev", "vectorized"],
)
def test_a_monitor_is_at_home_in_a_jacobian(jacobian):
    net, x = mlp(4, 2), ops.convert_to_tensor(X)
    with kx.attach(net, [kx.Scale(0.25, at="d1"), kx.Monitor(at="d1")]) as attached:
        assert_close(jacobian(net, x), jacobian(mlp(4, 2), x) / 4)
    assert attached.logs()["monitor/d1/norm"] > 0


def test_hooks_act_in_each_pass_of_torchjd():
    from torchjd import autojac

    def jacobian(net):
        output = net(X, training=True)
        autojac.backward([output[:, 0].sum(), output[:, 1].sum()])
        return net.weights[0].value.jac

    net = mlp(4, 2)
    with kx.attach(net, [kx.Scale(0.25, at="d1"), kx.Monitor(at="d1")]) as attached:
        assert_close(jacobian(net), jacobian(mlp(4, 2)) / 4)
    assert attached.logs()["monitor/d1/norm"] > 0
