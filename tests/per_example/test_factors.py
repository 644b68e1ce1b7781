"""`on_example_norms` in `fit`, against stock Keras on batches of one."""

import contextlib
import dataclasses

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_extgrad as kx
from tests.native import replicas
from tests.oracles import array, assert_close, normal, seeded
from tests.per_example import models
from tests.per_example.models import norms_of, stack


class Bounded(kx.GradientHook):
    strict_examples = True

    def __init__(self, bound=0.5, **kwargs):
        super().__init__(**kwargs)
        self.bound = bound

    def on_example_norms(self, norms, ctx):
        ctx.log("norm", norms)
        return ops.minimum(1.0, self.bound / norms)


class Ones(kx.GradientHook):
    def on_example_norms(self, norms, ctx):
        return ops.ones_like(norms)


def clipped_mean(gradients, bound):
    factors = bound / np.maximum(norms_of(gradients), bound)
    return [np.tensordot(factors, g, 1) / len(g) for g in gradients]


def step_of(case, hooks, micro_batches=1, optimizer=None, **mode):
    """What one step of SGD at a rate of 1 takes off the weights, and its logs."""
    model = kx.ExtGradModel(case.net, hooks=hooks, micro_batches=micro_batches)
    model.compile(optimizer or keras.optimizers.SGD(1.0), case.loss, **mode)
    before = [array(weight).copy() for weight in model.trainable_weights]
    logs = model.train_on_batch(*case.data, return_dict=True)
    return [
        old - array(new) for old, new in zip(before, model.trainable_weights, strict=True)
    ], logs


REPLICAS = pytest.param("replicas", marks=pytest.mark.needs("local-replicas"))


def test_a_step_applies_the_mean_of_the_weighted_gradients(mode):
    each = (case := models.mlp()).one_by_one()
    found, logs = step_of(case, Bounded(name="b"), **mode)
    assert_close(found, clipped_mean(each, 0.5), 1e-4)
    assert_close(logs["b/norm"], norms_of(each).mean(), 1e-4)


@pytest.mark.parametrize(
    ("name", "parts"),
    [("transformer", 1), ("convnet", 2), ("lstm", 2), ("custom", 2)],
)
def test_it_does_for_other_models_and_in_micro_batches(name, parts):
    each = (case := getattr(models, name)()).one_by_one()
    assert_close(step_of(case, Bounded(), parts)[0], clipped_mean(each, 0.5), 2e-4)


@pytest.mark.parametrize("spread", ["micro-batches", REPLICAS])
def test_regularisers_are_added_once_after_the_clipping(spread):
    def make(regularizer):
        return stack((3,), layers.Dense(4, "tanh", kernel_regularizer=regularizer), rows=6)

    plain = seeded(make, None)
    kernel, expected = array(plain.net.weights[0]), clipped_mean(plain.one_by_one(), 0.5)
    expected[0] += 0.2 * kernel
    loss = plain.net.evaluate(plain.x, plain.y, verbose=0) + 0.1 * np.sum(kernel**2)
    with replicas() if spread == "replicas" else contextlib.nullcontext():
        case = seeded(make, keras.regularizers.L2(0.1))
        found, logs = step_of(case, Bounded(), 4 if spread == "micro-batches" else 1)
    assert_close((found, logs["loss"]), (expected, loss), 1e-4)


def sentences(reduction, own=False):
    """Of unequal length, with a second output that has no mask and a loss that sums."""
    words = keras.Input((4,), dtype="int32")
    hidden = layers.Embedding(40, 3, mask_zero=True)(words)
    pooled = layers.GlobalAveragePooling1D()(hidden)
    outputs = [layers.Dense(2)(hidden), (models.Gate() if own else layers.Dense(3))(pooled)]
    y, weights = [normal(5, 4, 2), normal(5, 3)], [normal(5, 4) ** 2, normal(5) ** 2]
    losses = [keras.losses.MeanSquaredError(reduction), keras.losses.Huber(1.0, "sum")]
    return models.Case(keras.Model(words, outputs), models.tokens(), y, losses, weights)


def stock_step(case):
    before = case.net.get_weights()
    case.net.compile(keras.optimizers.SGD(1.0), case.loss)
    loss = case.net.train_on_batch(*case.data, return_dict=True)["loss"]
    return [old - new for old, new in zip(before, case.net.get_weights(), strict=True)], loss


@pytest.mark.parametrize(
    ("reduction", "parts", "own"),
    [
        ("mean", 1, False),
        pytest.param("mean_with_sample_weight", 2, False, marks=pytest.mark.once),
        ("mean", 1, True),
    ],
)
def test_factors_of_one_give_the_step_of_stock_fit(reduction, parts, own):
    found, logs = step_of(seeded(sentences, reduction, own), Ones(), parts)
    assert_close((found, logs["loss"]), stock_step(seeded(sentences, reduction, own)), 1e-4)


@pytest.mark.needs("local-replicas")
def test_they_do_over_replicas():
    def make():
        case = sentences("mean")
        x, y, weights = keras.tree.map_structure(lambda rows: rows[:4], case.data)
        return dataclasses.replace(case, x=x, y=y, weights=weights)

    expected = stock_step(seeded(make))[0]
    with replicas():
        assert_close(step_of(seeded(make), Ones())[0], expected, 1e-4)


@pytest.mark.parametrize("rate", [0, pytest.param(0.5, marks=pytest.mark.once)])
def test_rows_that_mix_only_in_the_real_batch_are_refused(rate):
    squash = layers.Lambda(lambda x: x / ops.maximum(ops.max(ops.abs(x)), 5.0))
    case = stack((3,), squash, layers.Dropout(rate))
    case.x[0], before = 100, case.net.get_weights()
    model = kx.ExtGradModel(case.net, hooks=Ones(name="ones"))
    model.compile("sgd", "mse")
    with pytest.raises(ValueError, match="hook 'ones' cannot weigh them"):
        model.fit(case.x, case.y, verbose=0)
    assert_close(case.net.get_weights(), before, 0)


@pytest.mark.once
def test_a_loss_that_is_random_in_every_mode_is_not_taken_for_mixing():
    class Sampling(keras.Layer):
        def __init__(self):
            super().__init__()
            self.seeds = keras.random.SeedGenerator(0)

        def call(self, x):
            return x + keras.random.normal(ops.shape(x), seed=self.seeds)

    assert np.all(step_of(stack((3,), Sampling()), Ones())[0][0] != 0)


def test_an_eager_fit_weighs_its_examples():
    each = (case := stack((3,))).one_by_one()
    model, before = kx.ExtGradModel(case.net, hooks=Bounded()), case.net.get_weights()
    model.compile(keras.optimizers.SGD(1.0), "mse", run_eagerly=True)
    model.fit(case.x, case.y, verbose=0)
    found = [old - new for old, new in zip(before, case.net.get_weights(), strict=True)]
    assert_close(found, clipped_mean(each, 0.5), 1e-4)


@pytest.mark.needs("local-replicas")
@pytest.mark.parametrize("rows", [4, pytest.param(1, marks=pytest.mark.needs("tf-distribute"))])
def test_the_general_path_works_in_replicas_also_in_one_without_rows(rows):
    def make():
        case = seeded(models.custom)
        return dataclasses.replace(case, x=case.x[:rows], y=case.y[:rows])

    expected = clipped_mean(make().one_by_one(), 0.5)
    with replicas():
        assert_close(step_of(make(), Bounded())[0], expected, 3e-4)


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision_gives_the_step_of_float32(policy):
    def make():
        return stack((4, 3), layers.Dense(4, "tanh"), layers.LayerNormalization())

    expected = clipped_mean(seeded(make).one_by_one(), 0.5)
    keras.config.set_dtype_policy(policy)
    for found, due in zip(step_of(seeded(make), Bounded())[0], expected, strict=True):
        assert np.linalg.norm(found - due) < 0.05 * np.linalg.norm(due)


def test_factors_multiply_and_gradients_by_hand_have_them():
    class Half(kx.GradientHook):
        def on_example_norms(self, norms, ctx):
            return ops.ones_like(norms) / 2

    each = (case := stack((3,))).one_by_one()
    model = kx.ExtGradModel(case.net, hooks=[Half(), Bounded()])
    expected = clipped_mean([g / 2 for g in each], 0.5)
    assert_close(model.gradients(case.x, case.y, loss="mse").weights, expected, 1e-4)
    with kx.paused():
        found = model.gradients(case.x, case.y, loss="mse").weights
    assert_close(found, [g.mean(0) for g in each], 1e-4)


def test_what_cannot_run_the_method_refuses_the_hook():
    case = stack((3,))
    with pytest.raises(ValueError, match="each example's gradient"):
        kx.attach(case.net, Bounded())
    with pytest.raises(ValueError, match="`record` cannot"):
        kx.ExtGradModel(case.net, hooks=Bounded()).record(case.x)


def test_factors_of_a_wrong_shape_are_refused():
    wrong = type("Wrong", (kx.GradientHook,), {"on_example_norms": lambda _, n, c: n[:, None]})
    model = kx.ExtGradModel(stack((3,)).net, hooks=wrong())
    with pytest.raises(ValueError, match="vector of factors"):
        model.gradients(normal(4, 3), normal(4, 2), loss="mse")


def test_each_micro_batch_draws_its_own_random_factors():
    class Random(kx.GradientHook):
        def on_example_norms(self, norms, ctx):
            return keras.random.uniform(ops.shape(norms), seed=ctx.seeds(0))

    net = keras.Sequential([layers.Dense(1, use_bias=False, kernel_initializer="zeros")])
    model = kx.ExtGradModel(net, hooks=Random(), micro_batches=2)
    model.compile(keras.optimizers.SGD(1.0), "mse")
    model.train_on_batch(np.eye(4), np.ones(4))  # Each row moves one weight, by half its factor.
    assert len(np.unique(net.get_weights()[0])) == 4
