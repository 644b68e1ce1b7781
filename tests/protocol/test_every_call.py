"""Every call of a site goes through its hooks, and looking for the sites changes nothing."""

import keras
import numpy as np
import pytest
import torch
from keras import layers, ops

import keras_extgrad as kx
from tests import native
from tests.oracles import array, assert_close, mlp, normal, seeded, stock_gradients
from tests.support import BACKEND

X, Y = normal(8, 3), normal(8, 3, seed=1)
eager_code = pytest.mark.skipif(BACKEND == "jax", reason="JAX traces the step before it runs it.")
on_torch = pytest.mark.skipif(BACKEND != "torch", reason="It is about PyTorch's own state.")


class Net(keras.Model):
    """Runs `function(self, x)` with the layers `a`, `b` and `c`."""

    def __init__(self, function, loss=None):
        super().__init__()
        self.function, self.own_loss = function, loss
        self.a, self.b, self.c = (layers.Dense(3, "tanh", name=name) for name in "abc")
        for layer in self.layers:
            layer.build((None, 3))
        self.built = True

    def call(self, x):
        return self.function(self, x)


class WithLoss(Net):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        return super().compute_loss(x, y, y_pred, sample_weight, training) + self.own_loss(self, x)


def moved(net, hooks, *, attached=False, x=X, steps=1, **mode):
    """The names of the layers that training has changed."""
    before = {layer.name: layer.get_weights()[0] for layer in (net.a, net.b, net.c)}
    model = net if attached else kx.ExtGradModel(net, hooks=hooks)
    model.compile("sgd", "mse", **(mode or {"run_eagerly": True}))
    if attached:
        kx.attach(net, hooks)
    for _ in range(steps):
        model.train_on_batch(x, Y)
    return "".join(
        n for n, old in before.items() if (net.get_layer(n).get_weights()[0] != old).any()
    )


both_ways = pytest.mark.parametrize("attached", [False, True], ids=["own", "attached"])


@both_ways
def test_a_layer_that_is_also_in_time_distributed_is_hooked_in_both(attached):
    net = Net(lambda m, x: m.b(m.a(x) + m.each(ops.stack([x, x], 1))[:, 0]))
    net.each = layers.TimeDistributed(net.a)
    assert moved(net, kx.Stop(at=net.a), attached=attached, jit_compile=False) == "b"


@both_ways
def test_a_direct_call_of_call_is_hooked(attached):
    net = Net(lambda m, x: m.b(m.a.call(x)))
    assert moved(net, kx.Stop(at="a"), attached=attached) == "b"


@both_ways
def test_a_stored_call_is_refused(attached):
    net = Net(lambda m, x: m.b(m.stored(x) + m.a(x)))
    net.stored = net.a.call
    with pytest.raises(ValueError, match=r"`stored` of .* goes past the hook"):
        moved(net, kx.Stop(at="a"), attached=attached)


@pytest.mark.skipif(BACKEND != "tensorflow", reason="The others run the hook there.")
def test_a_site_in_a_vectorised_map_is_refused():
    net = Net(lambda m, x: m.b(ops.vectorized_map(lambda row: m.a(row[None])[0], x)))
    with pytest.raises(ValueError, match="vectorises"):
        moved(net, kx.Stop(at="a"))


def test_the_hook_at_the_output_acts_when_the_loss_calls_the_model_again():
    net = WithLoss(lambda m, x: m.b(m.a(x)), lambda m, x: ops.mean(m(2 * x) ** 2))
    model = kx.ExtGradModel(net, hooks=kx.Scale(0.5))
    model.compile("sgd", "mse")
    with kx.paused():
        plain = model.gradients(X, Y).weights[0]
    assert_close(model.gradients(X, Y).weights[0], plain / 2)


def test_a_hook_at_an_output_that_another_model_is_built_on_is_refused():
    base = mlp(4, 2)
    model = keras.Model(base.inputs[0], layers.Dense(3)(base.outputs[0]))
    model.compile("sgd", "mse")
    before = model.get_weights()
    kx.attach(base, kx.Stop(name="stop"))
    with pytest.raises(ValueError, match="'stop' is at 'output'"):
        model.train_on_batch(X, Y)
    assert_close(model.get_weights(), before, 0)


def test_a_hooked_model_inside_a_stock_one_is_refused_until_it_is_attached():
    inner = kx.ExtGradModel(mlp(4, 3), hooks=kx.Stop(at="d1", name="stop"))
    x = keras.Input((3,))
    (outer := keras.Model(x, inner(x, training=False))).compile("sgd", "mse")
    with pytest.raises(ValueError, match=r"past its hooks \['stop'\]"):
        outer.train_on_batch(X, Y)
    with kx.attach(inner):
        first, *_, last = stock_gradients(outer, X, Y)
    assert not array(first).any()
    assert array(last).any()


def test_so_is_one_that_only_the_loss_calls_and_the_advice_works():
    outer = WithLoss(lambda m, x: m.a(x), lambda m, x: ops.mean(m.inner(x)))
    outer.inner = kx.ExtGradModel(mlp(4, 3), hooks=kx.Stop(at="d1", name="stop"))
    outer.compile("sgd", "mse")
    before = outer.inner.get_weights()
    with pytest.raises(ValueError, match=r"past its hooks \['stop'\]"):
        outer.fit(X, Y, verbose=0)
    with kx.attach(outer.inner):
        outer.fit(X, Y, verbose=0)
    assert_close(outer.inner.get_weights()[0], before[0], 0)
    assert (outer.inner.get_weights()[2] != before[2]).any()


def test_a_gradient_that_went_past_the_hooks_may_be_read_but_not_applied():
    model = kx.ExtGradModel(mlp(4, 3), hooks=kx.Stop(at="d1", name="stop"))
    model.compile("sgd", "mse")
    weights, before = model.trainable_weights, model.get_weights()
    found = native.gradients(lambda: ops.sum(model(X)), weights)
    with pytest.raises(ValueError, match=r"past its hooks \['stop'\]"):
        keras.optimizers.SGD().apply(found, weights)
    assert_close(model.get_weights(), before, 0)
    assert array(native.gradients(lambda: ops.sum(model(X)), weights)[0]).any()
    model.fit(X, Y, verbose=0)
    assert_close(model.get_weights()[0], before[0], 0)


def test_a_frozen_hooked_model_may_be_the_base_of_a_stock_one():
    base, head = kx.ExtGradModel(mlp(4, 3), hooks=kx.Stop(at="d1")), layers.Dense(3)
    base.trainable = False
    (outer := keras.Sequential([keras.Input((3,)), base, head])).compile("sgd", "mse")
    before = head.get_weights()
    outer.fit(X, Y, verbose=0)
    assert (head.get_weights()[0] != before[0]).any()


@both_ways
def test_a_layer_and_a_tap_that_only_the_loss_calls_are_sites(attached):
    net = WithLoss(lambda m, x: m.a(x), lambda m, x: ops.mean(m.b(x) + kx.tap(m.c(x), "spot")))
    assert moved(net, [kx.Stop(at="b"), kx.Stop(at="spot")], attached=attached) == "a"


@eager_code
@both_ways
@pytest.mark.filterwarnings("ignore:.*so far")
def test_an_expert_that_only_some_batches_reach_is_a_site(attached):
    def routed(m, x):
        return m.a(x) + (m.b(x) + m.c(x) if float(ops.max(x)) > 100 else 0)

    net = Net(routed)
    model = net if attached else kx.ExtGradModel(net, hooks=kx.Stop(at="b"))
    model.compile("sgd", "mse", run_eagerly=True)
    if attached:
        kx.attach(net, kx.Stop(at="b"))
    before = net.get_weights()
    model.train_on_batch(X, Y)
    model.train_on_batch(np.vstack([X[:7], [[200, 0, 0]]]), Y)
    assert_close(net.b.get_weights(), before[2:4], 0)
    assert (net.c.get_weights()[0] != before[4]).any()


def dropping(m, x):
    for layer in (m.a, m.b, m.c):
        x = x + layer(x) if np.random.rand() < 0.5 else x
    return x + 0 * ops.sum(m.a.kernel)


@on_torch
@both_ways
def test_a_glob_holds_for_layers_that_are_dropped_at_random(attached):
    assert moved(Net(dropping), kx.Stop(at="[abc]*"), attached=attached, steps=8) == ""


@on_torch
def test_the_search_for_sites_takes_no_draws_from_numpy():
    def trained(hooks):
        net = seeded(Net, dropping)
        model = kx.ExtGradModel(net, hooks=hooks) if hooks else net
        model.compile("sgd", "mse")
        model.fit(X, Y, epochs=6, shuffle=False, verbose=0)
        return net.get_weights()

    assert_close(trained(kx.Scale(1.0, at="b")), trained(None))


@on_torch
@both_ways
def test_it_leaves_the_statistics_of_a_pytorch_norm_alone(attached):
    net, norm = Net(lambda m, x: m.b(m.norm(m.a(x)))), torch.nn.BatchNorm1d(3)
    net.norm = layers.TorchModuleWrapper(norm)
    moved(net, kx.Scale(1.0, at="a"), attached=attached)
    assert int(norm.num_batches_tracked) == 1


@eager_code
def test_a_model_that_needs_real_lengths_is_not_run_on_zeros():
    net = Net(lambda m, x: m.b(m.a(x[0])) * (1 / int(ops.min(x[1]))))
    assert moved(net, kx.Stop(at="a"), x=[X, np.full((8, 1), 2)]) == "b"


@on_torch
def test_a_monitor_reads_an_activation_that_is_then_changed_in_place():
    def residual(m, x):
        h = m.each(x)
        h += x
        return m.b(h)

    (net := Net(residual)).each = layers.Dense(3, name="each")
    model = kx.ExtGradModel(net, hooks=kx.Monitor(at="each", statistics=["activation_rms"]))
    model.compile("sgd", "mse")
    rms = np.sqrt(np.mean(array(net.each(X)) ** 2))
    logs = model.train_on_batch(X, Y, return_dict=True)
    assert logs["monitor/each/activation_rms"] == pytest.approx(rms, rel=1e-5)
