"""Models that have a `train_step` of their own, with the backend's autodiff in it."""

import contextlib
import os
import subprocess
import sys
import warnings

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_extgrad as kx
from tests import native
from tests.oracles import ScaleGradient, array, assert_close, mlp, normal, seeded, state_of
from tests.support import BACKEND

X = normal(8, 3)


def fit(model, **mode):
    model.compile(keras.optimizers.SGD(0.1), **mode)
    return model.fit(X, batch_size=4, epochs=2, shuffle=False, verbose=0).history


class Vae(native.OwnStep):
    """As the example of keras.io has it, with no `call`. The noise is fixed."""

    def __init__(self, mark=lambda tensor: tensor, **kwargs):
        super().__init__(**kwargs)
        x = keras.Input((3,))
        hidden = layers.Dense(4, "tanh", name="hidden")(x)
        z = mark(layers.Dense(2, name="z_mean")(hidden)), layers.Dense(2, name="z_log_var")(hidden)
        self.encoder = keras.Model(x, z, name="encoder")
        self.decoder = keras.Sequential(
            [keras.Input((2,)), layers.Dense(3, name="out")], name="decoder"
        )
        self.built = True

    def elbo(self, x):
        mean, log_var = self.encoder(x, training=True)
        z = kx.tap(mean + ops.exp(log_var / 2) * ops.array(normal(4, 2)), "z")
        divergence = ops.square(mean) + ops.exp(log_var) - log_var - 1
        return ops.mean(ops.square(self.decoder(z, training=True) - x)) + ops.mean(divergence) / 2

    def losses_of(self, x):
        yield lambda: self.elbo(x), self.trainable_weights, self.optimizer


def test_a_vae_takes_hooks_without_an_edit(mode):
    vae, twin = seeded(Vae), seeded(Vae, ScaleGradient(0.25))
    kx.attach(vae, [kx.Scale(0.25, at="z_mean"), monitor := kx.Monitor()])
    history = fit(vae, **mode)
    fit(twin, **mode)
    assert_close(vae.get_weights(), twin.get_weights())
    assert (
        len(history["monitor/encoder/z_mean/norm"]) == len(history["monitor/decoder/out/norm"]) == 2
    )
    assert monitor.history["norm"] == history["monitor/norm"]


class Wgan(native.OwnStep):
    def __init__(self, mark=lambda tensor: tensor, penalty_context=contextlib.nullcontext):
        super().__init__()
        stack = [keras.Input((2,)), layers.Dense(3, "tanh", name="made")]
        self.generator = keras.Sequential(stack, name="generator")
        self.features, self.score = layers.Dense(4, "tanh", name="features"), layers.Dense(1)
        self.features.build((None, 3))
        self.score.build((None, 4))
        mark(ops.ones(1))
        self.mark, self.penalty_context, self.built = mark, penalty_context, True
        self.optimizers = keras.optimizers.SGD(0.1), keras.optimizers.SGD(0.2)
        self.optimizers[0].build(self.features.weights + self.score.weights)
        self.optimizers[1].build(self.generator.weights)

    @property
    def non_trainable_variables(self):
        return [variable for optimizer in self.optimizers for variable in optimizer.variables]

    def critic(self, x):
        return self.score(self.mark(self.features(x)))

    def slope(self, x):
        """The critic's true gradient, by the backend's own means."""
        return native.slope(lambda x: self.score(self.features(x)), x)

    def losses_of(self, real):
        def of_critic():
            fake = self.generator(normal(4, 2))
            with self.penalty_context():
                slope = self.slope((real + fake) / 2)
            penalty = ops.mean(ops.square(ops.norm(slope, axis=1) - 1))
            return ops.mean(self.critic(fake) - self.critic(real)) + 10 * penalty

        yield of_critic, self.features.weights + self.score.weights, self.optimizers[0]
        of_generator = lambda: -ops.mean(self.critic(self.generator(normal(4, 2, seed=1))))  # noqa: E731
        yield of_generator, self.generator.weights, self.optimizers[1]


def test_a_wgan_gp_takes_hooks_with_its_penalty_paused(mode):
    gan = seeded(Wgan, lambda tensor: tensor, kx.paused)
    twin = seeded(Wgan, ScaleGradient(0.25))
    kx.attach(gan, [kx.Scale(0.25, at="features"), kx.Monitor()])
    history = fit(gan, **mode)
    fit(twin, **mode)
    assert_close(gan.get_weights(), twin.get_weights())
    assert {"monitor/features/norm", "monitor/generator/made/norm", "monitor/norm"} < set(history)


def test_unpaused_a_hook_acts_in_the_penaltys_own_backward_pass_too():
    gan = seeded(Wgan)
    true = gan.slope(ops.array(X))
    with kx.attach(gan, kx.Scale(0.25, at="features")):
        assert_close(gan.slope(ops.array(X)), true / 4)


def test_a_name_that_nothing_has_stops_the_first_step(mode):
    vae = Vae()
    before = vae.get_weights()
    kx.attach(vae, kx.Stop(at="z_men"))
    with pytest.raises(ValueError, match=r"Did you mean 'encoder/z_mean'"):
        fit(vae, **mode)
    assert_close(vae.get_weights(), before, 0)


def test_a_hook_at_an_output_that_a_step_never_makes_is_refused():
    vae = Vae()
    kx.attach(vae, kx.Stop(name="stop"))
    with pytest.raises(ValueError, match=r"'stop' is at 'output'.*itself is never called"):
        fit(vae)


class Taped(native.OwnStep, kx.ExtGradModel):
    """A subclass that has kept its tape."""

    def __init__(self, context, **kwargs):
        super().__init__(**kwargs)
        self.body, self.head, self.context = layers.Dense(4), layers.Dense(3), context

    def call(self, x):
        return self.head(self.body(x))

    def losses_of(self, x):
        def loss():
            with self.context(self):
                return ops.mean(ops.square(self(x, training=True) - x))

        yield loss, self.trainable_weights, self.optimizer


def test_a_tape_that_goes_past_the_hooks_raises_before_the_update(mode):
    model = Taped(lambda _: contextlib.nullcontext(), hooks=kx.Stop(at="body", name="stop"))
    model(X)
    model.compile("sgd", **mode)
    model.optimizer.build(model.trainable_weights)
    before = state_of(model)
    with pytest.raises(ValueError, match=r"past its hooks \['stop'\].*with kx.attach\(self\)"):
        model.fit(X, verbose=0)
    assert_close(state_of(model), before, 0)


@pytest.mark.parametrize(("context", "moves"), [(kx.attach, False), (lambda _: kx.paused(), True)])
def test_one_line_makes_that_tape_take_the_hooks_or_leave_them(mode, context, moves):
    model = Taped(context, hooks=[kx.Stop(at="body"), monitor := kx.Monitor()])
    model(X)
    before = [array(layer.kernel).copy() for layer in (model.body, model.head)]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*hook")
        history = fit(model, **mode)
    assert np.array_equal(before[0], array(model.body.kernel)) != moves
    assert not np.array_equal(before[1], array(model.head.kernel))
    if not moves:
        assert history["monitor/norm"] == monitor.history["norm"]
        assert history[f"monitor/{model.body.name}/norm"] == [0, 0]


def test_a_subclass_without_a_call_takes_its_own_hooks_the_same_way(mode):
    class Own(Vae, kx.ExtGradModel):
        context = staticmethod(kx.attach)

        def elbo(self, x):
            with self.context(self):
                return super().elbo(x)

    vae = seeded(lambda: Own(hooks=kx.Scale(0.25, at="z_mean")))
    twin = seeded(Vae, ScaleGradient(0.25))
    fit(vae, **mode)
    fit(twin, **mode)
    assert_close(vae.get_weights(), twin.get_weights())
    vae = Own(hooks=kx.Scale(0.25, at="z_mean"))
    vae.context = lambda _: contextlib.nullcontext()
    with pytest.raises(ValueError, match="past its hooks"):
        fit(vae, **mode)


class Mixed(Taped):
    def train_step(self, x):
        [(loss, weights, _)] = self.losses_of(x)
        self.apply_gradients(native.gradients(loss, weights))
        return {}


@pytest.mark.needs("train-step")
@pytest.mark.parametrize("hook", [kx.DPSGD, kx.PCGrad])
def test_apply_gradients_refuses_a_tape_that_left_out_the_clipping_or_the_combining(hook):
    with pytest.raises(ValueError, match=r"past its hooks|a list of your own"):
        fit(Mixed(lambda _: contextlib.nullcontext(), hooks=hook()))


@pytest.mark.needs("train-step")
@pytest.mark.parametrize("is_attached", [False, True])
def test_a_tapes_gradients_may_go_to_apply_gradients(mode, is_attached):
    context = kx.attach if is_attached else lambda _: contextlib.nullcontext()
    model = Mixed(context, hooks=[kx.Stop(at="body"), kx.Monitor(at="body")])
    if is_attached:
        assert fit(model, **mode)["monitor/body/norm"] == [0, 0]
    else:
        with pytest.raises(ValueError, match="past its hooks"):
            fit(model, **mode)


def test_the_warning_of_a_direct_call_points_to_attach():
    model = kx.ExtGradModel(mlp(4, 3), hooks=kx.Stop(at="d1"))
    with pytest.warns(UserWarning, match=r"kx.attach\(model\)"):
        model(X, training=True)


FIRST_STEP = """
import keras, numpy as np, pytest
import keras_extgrad as kx
import torch

net = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2, name="a")])
model, optimizer = kx.ExtGradModel(net, hooks=kx.Stop(at="a")), keras.optimizers.SGD(0.1)
apply, weights = optimizer.apply, model.trainable_weights
with pytest.raises(ValueError, match="went past its hooks"):
    apply(torch.autograd.grad(model(torch.ones(4, 3)).sum(), [w.value for w in weights]), weights)
assert not np.any(weights[1].numpy())
"""


@pytest.mark.skipif(BACKEND != "torch", reason="It is the same code, and starts fastest there.")
def test_the_first_step_of_a_process_that_goes_past_its_hooks_is_refused():
    environment = {**os.environ, "KERAS_TORCH_DEVICE": "cpu"}
    subprocess.run([sys.executable, "-c", FIRST_STEP], check=True, env=environment)
