"""A compiled call by hand gives what an eager one would, whatever Python state its code reads."""

import dataclasses
import functools
import itertools
import random
import sys
import time
import types

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_extgrad as kx
from keras_extgrad import backend
from keras_extgrad.model.traces import Traces
from keras_extgrad.per_example import trial
from keras_extgrad.watch.walk import snapshot
from tests.oracles import array, assert_close, normal

X, Y = normal(4, 3), normal(4, 3, seed=1)
WEIGHT = 1.0

compiling = pytest.mark.needs("xla")


def linear(loss="mse", *more, hooks=(), optimizer="sgd", **options):
    """A model whose kernel is the identity, so that its gradients have a closed form."""
    dense = layers.Dense(3, use_bias=False, kernel_initializer="identity", name="d", **options)
    model = kx.ExtGradModel(keras.Sequential([keras.Input((3,)), dense, *more]), hooks=hooks)
    model.compile(optimizer, loss)
    return model


def weighted(weight):
    return lambda y, output: weight() * ops.square(y - output)


def factor(model, gradients=None):
    """By how much the model's gradient exceeds that of the plain squared error."""
    found = array((gradients or model.gradients(X, Y)).weights[0])
    return pytest.approx(np.sum(found) / np.sum(2 * X.T @ (X - Y) / X.size), rel=1e-3)


def counting():
    """A hook, and a list that tells of each run of its Python whether that was a trace."""
    runs = []
    return kx.Lambda(lambda grad, ctx: runs.append(backend.compiler.tracing())), runs


# What is watched. Each case gives a function that reads a 1, and one that makes that a 3.


def in_a_dict():
    config = {"loss": [{"weight": 1.0}]}
    return lambda: config["loss"][0]["weight"], lambda: config["loss"][0].update(weight=3.0)


def in_a_cell():
    weight = 1.0

    def change():
        nonlocal weight
        weight = 3.0

    return lambda: weight, change


def helper():
    return sum(WEIGHT for _ in range(1))


def in_a_global_of_a_helper():
    globals()["WEIGHT"] = 1.0
    return lambda: helper(), lambda: globals().update(WEIGHT=3.0)


def in_an_array():
    mask = np.ones(3, "float32")
    return lambda: mask[0], lambda: mask.fill(3)


def in_a_partial():
    weights = [1.0]
    return functools.partial(lambda given: given[0], given=weights), lambda: weights.insert(0, 3.0)


def in_a_default():
    weights = [1.0]
    return lambda given=weights: given[0], lambda: weights.insert(0, 3.0)


def in_a_class():
    class Base:
        weight = 1.0

    class Config(Base):
        @property
        def scaled(self):
            return self.weight

    config = Config()
    return lambda: config.scaled, lambda: setattr(Base, "weight", 3.0)


def in_an_attribute_that_hides_that_of_the_class():
    config = type("Config", (), {"weight": 1.0})()
    return lambda: config.weight, lambda: setattr(config, "weight", 3.0)


def in_slots():
    config = dataclasses.make_dataclass("Config", ["weight"], slots=True)(1.0)
    return lambda: config.weight, lambda: setattr(config, "weight", 3.0)


def under_a_computed_name():
    config, name = types.SimpleNamespace(weight=1.0), "weight"
    return lambda: getattr(config, name), lambda: setattr(config, name, 3.0)


def in_a_module():
    module = types.ModuleType("settings")
    module.weight = 1.0
    return lambda: module.weight, lambda: setattr(module, "weight", 3.0)


def in_a_module_that_the_function_imports():
    def read():
        from tests.model.test_python_state import WEIGHT

        return WEIGHT

    return read, in_a_global_of_a_helper()[1]


def in_a_callback():
    callback = type("Annealing", (keras.callbacks.Callback,), {})()
    callback.beta = 1.0
    return lambda: callback.beta, lambda: setattr(callback, "beta", 3.0)


def in_a_private_list_of_a_layer():
    layer = type("Own", (keras.Layer,), {"call": lambda self: self._table[0]})()
    layer._table = [1.0]
    return layer.call, lambda: layer._table.insert(0, 3.0)


def behind_a_decorator():
    read, change = in_a_cell()
    return functools.lru_cache(maxsize=0)(read), change


WATCHED = [
    *(in_a_dict, in_a_cell, in_a_global_of_a_helper, in_an_array, in_a_partial, in_a_default),
    *(in_a_class, in_an_attribute_that_hides_that_of_the_class, in_slots, under_a_computed_name),
    *(in_a_module, in_a_module_that_the_function_imports, in_a_callback, behind_a_decorator),
    in_a_private_list_of_a_layer,
]


@compiling
@pytest.mark.parametrize("case", WATCHED)
def test_a_value_is_followed_and_the_call_stays_compiled(case):
    def scaled(x):
        runs.append(None)
        return x * read()

    (read, change), runs = case(), []
    call = functools.partial(Traces().call, [scaled], scaled, ops.ones(()))
    assert call() == 1
    change()
    assert call() == 3
    runs.clear()
    assert call() == 3
    assert not runs


@compiling
def test_every_call_by_hand_follows_a_change():
    read, change = in_a_dict()
    model = linear(weighted(read))

    def results():
        found = model.record(X, Y).backward(), model.record(X, Y, recompute=True).backward()
        rows = model.predict_gradients(X, Y, verbose=0).inputs
        return [*(array(g.weights[0]) for g in found), array(model.gradient_norms(X, Y)), rows]

    before = results()
    change()
    assert_close(results(), [3 * value for value in before], 1e-4)


@compiling
def test_a_regulariser_is_followed():
    model = linear(kernel_regularizer=(penalty := keras.regularizers.L2(0.5)))
    assert_close(model.gradients(X, X).weights[0], np.eye(3))
    penalty.l2 = 2.0
    assert_close(model.gradients(X, X).weights[0], 4 * np.eye(3))


@compiling
def test_an_update_follows_its_schedule_and_its_constraint():
    schedule = keras.optimizers.schedules.ExponentialDecay(1.0, 1, 1.0)
    constraint = keras.constraints.MaxNorm(100.0)
    model = linear(optimizer=keras.optimizers.SGD(schedule), kernel_constraint=constraint)
    for rate, limit, expected in [(1.0, 100.0, 2), (3.0, 100.0, 5), (3.0, 0.5, 0.5)]:
        schedule.initial_learning_rate, constraint.max_value = rate, limit
        model.apply_gradients([-np.eye(3)])
        assert_close(model.weights[0], expected * np.eye(3), 1e-4)


@compiling
def test_a_hook_that_runs_alone_follows_a_change():
    class Scaling(kx.StandaloneHook):
        def scaled(self, value, ctx):
            return value * read()

    (read, change), hook = in_a_dict(), Scaling()
    assert_close(hook.run_alone(hook.scaled, X, X)[0], X)
    change()
    assert_close(hook.run_alone(hook.scaled, X, X)[0], 3 * X)


@compiling
@pytest.mark.parametrize("where", ["layer", "graph", "target"])
def test_an_explanation_follows_a_mask_that_is_edited_in_place(where):
    mask, inputs = np.ones(3, "float32"), keras.Input((3,))
    outputs = {
        "layer": layers.Lambda(lambda x: x * mask)(inputs),
        "graph": ops.multiply(inputs, mask),
        "target": layers.Identity()(inputs),
    }
    model = keras.Model(inputs, outputs[where])
    masked = lambda output: ops.sum(output * mask, axis=1)  # noqa: E731
    target = masked if where == "target" else 0
    assert_close(kx.explain.saliency(model, X, target)[:, 0], np.ones(4))
    mask[0] = 5
    assert_close(kx.explain.saliency(model, X, target)[:, 0], np.full(4, 5))


@compiling
def test_a_new_number_for_a_setting_needs_no_new_trace():
    hook, runs = counting()
    model = linear(hooks=[hook, scale := kx.Scale(1.0)])
    assert factor(model) == 1
    scale.factor, traced = 3.0, len(runs)
    assert (factor(model), len(runs)) == (3, traced)


def test_a_recomputed_run_is_refused_after_a_change_in_a_dict():
    read, change = in_a_dict()
    run = linear(weighted(read)).record(X, Y, recompute=True)
    change()
    with pytest.raises(RuntimeError, match="`config` has changed since the run was recorded"):
        run.backward()


def test_the_rows_are_tried_again_only_after_a_change(monkeypatch):
    class Centring(keras.Layer):
        def call(self, x):
            return x - config["share"] * ops.mean(x, axis=0)

    config, trials, run = {"share": 0.0}, [], trial._Trial.run
    monkeypatch.setattr(trial._Trial, "run", lambda self: trials.append(0) or run(self))
    model = linear("mse", Centring(name="odd"), hooks=kx.DPSGD(1.0, 0.0))
    model.run_eagerly = True
    model.fit(X, Y, batch_size=2, epochs=2, verbose=0)
    assert len(trials) == 1
    config["share"] = 1.0
    with pytest.raises(ValueError, match="layer 'odd' mixes"):
        model.train_on_batch(X, Y)


# What cannot be watched

LARGE, GENERATOR, COUNT = np.ones(2**18), np.random.default_rng(0), itertools.count()


def imports_its_generator():
    import numpy

    return numpy.random.rand()


@pytest.mark.once
@pytest.mark.parametrize(
    "read",
    [
        *(lambda: LARGE[0], lambda: GENERATOR.normal(), lambda: next(COUNT), imports_its_generator),
        *(lambda: np.random.rand(), lambda: random.random(), lambda: time.time()),
        *(np.random.rand, random.random, time.perf_counter, lambda: globals()["WEIGHT"]),
    ],
)
def test_generators_clocks_and_large_arrays_cannot_be_watched(read):
    assert not snapshot([weighted(read)]).is_complete


def test_a_stock_model_can_be_watched():
    model = linear("mse", layers.Dropout(0.1), hooks=[kx.Monitor(), kx.Clip(1.0)])
    assert snapshot([model, *model.hooks, model.optimizer]).is_complete


@pytest.mark.once
def test_what_only_other_code_reads_is_no_obstacle():
    class Noisy(keras.Model):
        def build(self, shape):
            self.data, self.seeds = LARGE * np.random.rand(), keras.random.SeedGenerator(0)

        def call(self, x):
            print(file=sys.stderr)
            return x * np.pi + keras.random.normal((3,), seed=self.seeds)

        def loop(self):
            return self.data, time.time()

    (model := Noisy()).build((None, 3))
    assert snapshot([model]).is_complete


@compiling
@pytest.mark.parametrize("recompute", [False, True])
def test_code_that_reads_a_large_array_runs_eagerly(recompute):
    table = LARGE.astype("float32").repeat(2)
    model = linear(weighted(lambda: table[-1]))
    for table[-1] in (1, 3):
        assert factor(model) == table[-1]
        assert factor(model, model.record(X, Y, recompute=recompute).backward()) == table[-1]


@compiling
def test_each_call_draws_anew_from_the_global_generator():
    model = linear(weighted(lambda: np.random.uniform(1, 2)))
    model.gradients(X, Y)
    for seed in range(2):
        np.random.seed(seed)
        assert factor(model) == np.random.RandomState(seed).uniform(1, 2)


@compiling
@pytest.mark.parametrize("order", [1, -1])
def test_a_run_outlasts_a_change_in_whether_the_model_can_be_compiled(order):
    first, second = [[3.0], 3 * LARGE][::order]
    tables = [first]
    model = linear(hooks=kx.Lambda(lambda grad, ctx: grad * float(tables[0][0])))
    run, tables[0] = model.record(X, Y), second
    assert factor(model, run.backward()) == 3


# What changes all the time


@compiling
def test_a_value_that_changes_in_every_call_ends_the_tracing_until_it_rests():
    config, (hook, runs) = {}, counting()
    model = linear(weighted(lambda: config["weight"]), hooks=hook)
    for config["weight"] in range(1, 13):
        runs.clear()
        assert factor(model, model.record(X, Y).backward()) == config["weight"]
    assert runs == [False]
    for _ in range(40):
        runs.clear()
        assert factor(model) == 12
    assert not runs


@compiling
def test_what_the_code_only_writes_causes_no_new_trace():
    class Noting(keras.Layer):
        def call(self, x):
            nonlocal calls
            calls += 1
            counts["calls"] += 1
            last[self.name] = object()
            self.penalty = 0 * ops.sum(x)
            self.add_loss(self.penalty)
            return x

    calls, counts, last, (hook, runs) = 0, {"calls": 0}, {}, counting()
    model = linear("mse", Noting(), hooks=hook)
    for _ in range(2):
        runs.clear()
        for rows in (4, 2):
            model.apply_gradients(model.gradients(X[:rows], Y[:rows]))
    assert not runs


@compiling
def test_a_counter_that_the_code_reads_goes_on_counting():
    class WarmUp(kx.GradientHook):
        calls = 0

        def on_gradient(self, grad, ctx):
            self.calls += 1
            return grad * self.calls

    model = linear(hooks=(hook := WarmUp()))
    model.gradients(X, Y)
    hook.calls = 10
    assert [factor(model) for _ in range(3)] == [11, 12, 13]


@compiling
def test_an_array_that_the_code_has_set_itself_can_still_be_replaced():
    class Lazy(kx.GradientHook):
        scale = None

        def on_gradient(self, grad, ctx):
            if self.scale is None:
                self.scale = np.ones(3, "float32")
            return grad * self.scale

    model = linear(hooks=(hook := Lazy()))
    assert factor(model) == 1
    hook.scale = 3 * hook.scale
    assert factor(model) == 3
    hook.scale = None
    assert factor(model) == 1
