"""Random models, hooks and ways to train, each against stock `fit` on a twin.

`make test-fuzz` runs the long form. `FUZZ_SEEDS=100:200` picks its seeds.
"""

import functools
import os
import warnings

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_extgrad as kx
from tests.fuzz.cases import Case
from tests.fuzz.races import races
from tests.oracles import array, assert_close, normal

QUICK = range(4)
LONG = range(*map(int, os.environ.get("FUZZ_SEEDS", "4:100").split(":")))
TOLERANCES = {"mixed_float16": 0.02, "mixed_bfloat16": 0.1}


class Batches(keras.utils.PyDataset):
    def __init__(self, batches):
        super().__init__()
        self.batches = batches

    def __len__(self):
        return len(self.batches)

    def __getitem__(self, index):
        return self.batches[index]


def epoch(model, case):
    return model.fit(Batches(case.batches()), shuffle=False, verbose=0).history["loss"][0]


def train(model, case, folder):
    """Two epochs. Returns the model, which may have been through a file, and the last loss."""
    is_ours = isinstance(model, kx.ExtGradModel)
    case.compile(model)
    if case.way in ("fit", "resume"):
        # In a loop over several steps, every node has a path to every other.
        if is_ours and case.mode == "graph" and case.steps_per_execution == 1:
            assert races(lambda: epoch(model, case)) == []
        else:
            epoch(model, case)
        if case.way == "resume" and is_ours:
            model.save(folder / "model.keras")
            model = keras.saving.load_model(folder / "model.keras")
        return model, epoch(model, case)
    for batch in case.batches() * 2:
        if is_ours and case.way != "batches":
            options = {"recompute": case.way == "recompute", "snapshot": case.way == "snapshot"}
            model.apply_gradients(model.record(*batch, **options).backward())
        else:
            model.train_on_batch(*batch)
    return model, 0.0


def flat(net):
    return np.concatenate([array(weight).astype("float64").ravel() for weight in net.weights])


@pytest.mark.parametrize(
    "seed",
    [*QUICK, *(pytest.param(seed, marks=pytest.mark.fuzz) for seed in LONG)],
)
def test_a_random_model_trains_as_its_stock_twin(seed, tmp_path):
    case = Case(seed)
    print(case)
    keras.config.set_dtype_policy(case.policy)
    stock = case.build(is_stock=True)[0]
    weights, start = stock.get_weights(), flat(stock)
    try:
        expected_loss = train(stock, case, tmp_path)[1]
    except Exception as error:
        if seed in QUICK:
            raise
        pytest.skip(f"Stock Keras fails: {' '.join(str(error).split())[:200]}")
    expected = flat(stock) - start
    if seed not in QUICK and not np.abs(expected).max() < 30:
        pytest.skip("Stock Keras diverges.")

    # A stage cannot see into a `tf.function`, nor tell a leaf that a layer makes from a weight.
    if any(kind in ("function", "native force") for kind, *_ in case.blocks):
        warnings.filterwarnings("ignore", ".*keeps its activations")
    net, hooks = case.build(is_stock=False)
    net.set_weights(weights)
    net = kx.partition(net, len(case.recompute), None, case.recompute) if case.recompute else net
    model, loss = train(kx.ExtGradModel(net, hooks=hooks, micro_batches=case.parts), case, tmp_path)
    tolerance = TOLERANCES.get(case.policy, 5e-4)
    error = np.linalg.norm(flat(model.wrapped) - start - expected)
    assert error <= tolerance * np.linalg.norm(expected)
    assert loss == pytest.approx(expected_loss, rel=tolerance, abs=1e-6)


def gathering(wrap):
    """A model in which only the backward pass of its first layer reads its last kernel's rows."""
    keras.utils.set_random_seed(0)
    first, last = layers.Dense(4, name="first"), layers.Dense(4)

    def gather(grad):
        return grad * ops.take(last.kernel, [0], axis=0)

    @ops.custom_gradient
    def by_hand(x):
        return x, lambda grad, variables=None: gather(grad)

    stack = [first, layers.Identity() if wrap else layers.Lambda(by_hand), last]
    net = keras.Sequential([keras.Input((3,)), *stack])
    return wrap(net, hooks=kx.Lambda(lambda grad, _: gather(grad), at="first")) if wrap else net


@pytest.mark.needs("graph")
@pytest.mark.parametrize(
    "around",
    [
        lambda sgd: sgd,
        lambda sgd: keras.optimizers.LossScaleOptimizer(sgd, 4.0),
        lambda sgd: keras.optimizers.MultiOptimizer(lambda _: sgd),
    ],
    ids=["plain", "scaled", "multi"],
)
def test_no_update_overtakes_a_hook_that_reads_a_later_layers_kernel(around):
    x, y, results = normal(8, 3), normal(8, 4, seed=1), []
    for eager in (True, False):
        model, sgd = gathering(kx.ExtGradModel), keras.optimizers.SGD(0.1)
        model.compile(around(sgd), "mse", run_eagerly=eager, jit_compile=False)
        step = functools.partial(model.train_on_batch, x, y)
        if eager:
            step()
        else:
            assert races(step) == []
        results.append([step() for _ in range(5)])
    assert_close(*results)


@pytest.mark.needs("graph")
def test_the_check_finds_that_race_in_stock_fit():
    model, x, y = gathering(None), normal(8, 3), normal(8, 4, seed=1)
    model.compile("sgd", "mse", jit_compile=False)
    assert any("Gather" in read for read, _ in races(lambda: model.train_on_batch(x, y)))
