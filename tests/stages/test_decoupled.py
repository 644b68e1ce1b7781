"""A `DecoupledModel` takes the steps of an `ExtGradModel` with the same hooks, stage by stage."""

import keras
import pytest
from keras import layers

import keras_extgrad as kx
from tests.hooks.training import FIT, assert_resumes, mirrored
from tests.oracles import assert_close, mlp, normal, seeded, state_of

X, Y, WEIGHTS = normal(8, 3), normal(8, 2, seed=1), 1 + normal(8, seed=2) ** 2
TOKENS = (abs(X) * 3).astype("int32") % 4


def towers():
    """Two towers, with a mask, a shared layer, penalties, statistics, dropout and a tap."""
    x, ids = keras.Input((3,)), keras.Input((3,), dtype="int32")
    shared = layers.Dense(4, "tanh", kernel_regularizer="l2", activity_regularizer="l2")
    a = layers.Dense(4, name="a")(layers.Dropout(0.3, seed=1)(layers.Dense(4)(x)))
    words = layers.Embedding(4, 4, mask_zero=True, name="words")(ids)
    b = kx.tap(layers.BatchNormalization()(shared(a)), "b")
    pooled = layers.GlobalAveragePooling1D()(words)
    return keras.Model([x, ids], layers.Dense(2)(layers.concatenate([shared(b), pooled, x])))


def synthetic(*sites):
    return kx.SyntheticGradient(layers.Dense(4), keras.optimizers.SGD(0.01), at=sites, name="dni")


def mixed():
    around = [kx.Scale(factor, at=["a", "b"], name=f"scale{factor}") for factor in (2, 3)]
    return [around[0], synthetic("b", "a"), around[1], kx.LocalLoss("words", name="local")]


def trained(kind, net, hooks, x, is_mirrored=False):
    with mirrored(is_mirrored):
        model = kind(seeded(net), hooks=hooks())
        model.compile(keras.optimizers.SGD(0.01, momentum=0.5), "mse", metrics=["mae"])
    logs = model.fit(x, Y, sample_weight=WEIGHTS, batch_size=4, epochs=2, **FIT).history
    return state_of(model), logs


def assert_as_coupled(*args, tolerance=1e-4):
    found, expected = (trained(kind, *args) for kind in (kx.DecoupledModel, kx.ExtGradModel))
    assert found[1].keys() == expected[1].keys()
    assert_close(found, expected, tolerance)


def test_a_functional_network_with_hooks_on_both_sides_of_its_cuts():
    assert_as_coupled(towers, mixed, [X, TOKENS])


@pytest.mark.needs("local-replicas")
def test_over_replicas():
    assert_as_coupled(
        lambda: mlp(4, 4, 2), lambda: [synthetic("d1"), kx.LocalLoss("d2", name="local")], X, True
    )


def test_in_mixed_precision_and_with_a_monitor():
    def hooks():
        return [synthetic("d1"), kx.LocalLoss("d2", name="local"), kx.Monitor(every=1, name="m")]

    keras.config.set_dtype_policy("mixed_float16")
    assert_as_coupled(lambda: mlp(4, 4, 2), hooks, X, tolerance=2e-2)


def test_it_resumes(tmp_path):
    model = kx.DecoupledModel(mlp(4, 2), hooks=kx.SyntheticGradient(at="d1"))
    model.compile("adam", "mse")
    assert_resumes(model, [(X, Y)] * 4, tmp_path)
    assert type(keras.saving.load_model(tmp_path / "model.keras")) is kx.DecoupledModel


class Order(kx.GradientHook):
    events = ()

    def on_activation(self, activation, ctx):
        Order.events += (f"{ctx.name} up",)

    def on_gradient(self, grad, ctx):
        Order.events += (f"{ctx.name} down",)


def test_a_stage_ends_before_the_next_starts():
    model = kx.DecoupledModel(mlp(4, 4, 4, 2), hooks=[kx.LocalLoss("d2"), Order(at=["d1", "d3"])])
    model.compile("sgd", "mse")
    model.train_on_batch(X, Y)
    assert Order.events[-4:] == ("d1 up", "d1 down", "d3 up", "d3 down")


def residual():
    x = keras.Input((3,))
    first = layers.Dense(4, name="first")(x)
    return keras.Model(x, layers.Dense(2)(first + layers.Dense(4, name="d1")(first)))


@pytest.mark.parametrize(
    ("net", "hooks", "message"),
    [
        (None, lambda: kx.SyntheticGradient(mix=0.5, at="d1", name="h"), "'h' has a `mix` above 0"),
        (
            None,
            lambda: [synthetic("d2"), kx.DirectFeedback(at="d1", name="h")],
            "'h' failed.*Decoupled",
        ),
        (None, lambda: [synthetic("d2"), kx.PCGrad(name="h")], "'h' needs one backward pass"),
        (None, lambda: kx.Scale(0.5, at="d1", name="h"), r"None of the hooks \['h'\]"),
        (
            None,
            lambda: kx.LocalLoss(kx.input_of("d2"), name="h"),
            "'h' is at .* only after a layer",
        ),
        (residual, lambda: synthetic("d1"), "'first' goes past the cut at 'd1'"),
    ],
)
def test_what_needs_the_gradient_from_above_is_refused_by_name(net, hooks, message):
    model = kx.DecoupledModel(net() if net else mlp(4, 4, 2), hooks=hooks())
    model.compile("sgd", "mse")
    with pytest.raises(ValueError, match=message):
        model.train_on_batch(X, Y)


def test_a_mix_that_is_raised_later_stops_the_step():
    model = kx.DecoupledModel(mlp(4, 2), hooks=(hook := synthetic("d1")))
    model.compile("sgd", "mse")
    model.train_on_batch(X, Y)
    hook.mix, before = 0.5, state_of(model)
    with pytest.raises(ValueError, match="has a `mix` above 0"):
        model.train_on_batch(X, Y)
    assert_close(state_of(model), before, 0)
