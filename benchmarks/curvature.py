"""`influence` against kronfluence on 4,000 MNIST digits, its memory, and the time of `hvp`."""

import functools
import itertools
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path

import keras
import numpy as np
from keras import layers
from scipy import stats

import keras_extgrad as kx
from benchmarks import harness, kronfluence_twins, models, peaks
from benchmarks.harness import TIME_COLUMNS, compare, time_row
from benchmarks.synthetic_accuracy import digits

BACKEND, BATCH, QUERIES, HALVES = keras.config.backend(), 250, 100, 40
Rows = Iterator[tuple[str, ...]]


def network(name: str) -> keras.Model:
    if name == "MLP":
        body = [keras.Input((784,)), layers.Dense(128, "relu"), layers.Dense(64, "relu")]
    else:
        convolutions = [layers.Conv2D(n, 3, 2, activation="relu") for n in (16, 32)]
        body = [keras.Input((28, 28, 1)), *convolutions, layers.Flatten()]
    net = keras.Sequential([*body, layers.Dense(10)])
    net.compile("adam", models.LOSS, steps_per_execution=16)
    return net


def trained(name: str) -> tuple[keras.Model, tuple, tuple]:
    keras.utils.set_random_seed(0)
    net = network(name)
    train, test = ((x.reshape(-1, *net.input_shape[1:]), y) for x, y in digits(validation=False))
    net.fit(*train, batch_size=125, epochs=20, verbose=0)
    return net, train, (test[0][:QUERIES], test[1][:QUERIES])


def kronfluence(net: keras.Model, train: tuple, queries: tuple) -> np.ndarray:
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        module = kronfluence_twins.module_of(net)
        return kronfluence_twins.scores(module, train, queries, Path(folder), BATCH)


def scores() -> Rows:
    for name in ("MLP", "convnet"):
        given = trained(name)
        ours = functools.partial(kx.influence, *given, batch_size=BATCH, verbose=0)
        found = compare(ours, functools.partial(kronfluence, *given), rounds=5)
        yield time_row(f"`influence`, {name}, {BACKEND}", "kronfluence", found, 0.5)


def hessian() -> Rows:
    work = models.LARGE
    model, (x, y) = kx.ExtGradModel(work.net()), next(iter(work.batches()))
    model.compile(loss=models.LOSS)
    vector = model.gradients(x, y).weights

    def repeated(call: object) -> object:
        return lambda: [keras.ops.convert_to_numpy(call()[-1]) for _ in range(10)]

    ours, theirs = lambda: kx.hvp(model, x, y, vector), lambda: model.gradients(x, y).weights
    found = compare(repeated(ours), repeated(theirs))
    yield time_row(f"`hvp`, large MLP, {BACKEND}", "`gradients`", found, 3, steps=10)


def memory() -> Rows:
    """The result is in NumPy's memory, so TensorFlow's count leaves it out."""
    net, train, queries = trained("MLP")
    more = tuple(np.concatenate([array] * 10) for array in train)
    calls = (
        functools.partial(kx.influence, net, data, queries, batch_size=BATCH, verbose=0)
        for data in (more, train)
    )
    found = compare(*calls, rounds=3, measure=peaks.tensorflow_peak)
    figures = found.ours / 2**20, found.theirs / 2**20, found.ratio, found.control
    yield "40,000 digits", *(f"{n:.2f}" for n in figures), harness.verdict(found.ratio, 1.1)


def retraining() -> Rows:
    """For each query, the rank correlation of its loss after training on a random half of the
    digits with what the scores of that half add up to (Park et al., arXiv 2303.14186)."""
    net, train, queries = trained("MLP")
    random, model = np.random.default_rng(0), network("MLP")
    halves = random.permuted(np.tile([False, True], (HALVES, len(train[0]) // 2)), axis=1)
    model.optimizer.build(model.trainable_variables)
    start, losses = [v.numpy() for v in model.optimizer.variables], []
    for half, _ in itertools.product(halves, range(2)):
        model.set_weights(network("MLP").get_weights())
        model.optimizer.set_weights(start)
        model.fit(train[0][half], train[1][half], batch_size=125, epochs=20, verbose=0)
        logits = model(queries[0])
        losses.append(keras.losses.sparse_categorical_crossentropy(queries[1], logits, True))
    mean_losses = np.mean(np.reshape(losses, (HALVES, 2, -1)), axis=1)

    def correlation(found: np.ndarray) -> float:
        pairs = zip(-found @ halves.T, mean_losses.T, strict=True)
        return statistics.mean(stats.spearmanr(*pair).statistic for pair in pairs)

    theirs = statistics.mean(correlation(kronfluence(net, train, queries)) for _ in range(3))
    yield "kronfluence, EK-FAC", f"{theirs:.3f}", ""
    for curvature in ("ekfac", "diagonal", None):
        options = {"curvature": curvature, "batch_size": BATCH, "verbose": 0}
        runs = (kx.influence(net, train, queries, seed=seed, **options) for seed in range(3))
        ours = statistics.mean(map(correlation, runs))
        verdict = harness.verdict(theirs - ours, 0.02 if curvature == "ekfac" else None)
        yield f"`curvature={curvature!r}`", f"{ours:.3f}", verdict


def main() -> None:
    rows = itertools.chain(*map(harness.on_backends, (scores, hessian)))
    harness.print_table(TIME_COLUMNS, rows)
    columns = "`influence` on", "Peak, MiB", "On 4,000, MiB", "Ratio", "Control", "Target"
    harness.print_table(columns, harness.rows_from(memory, **harness.COUNTING_MEMORY))
    columns = "Scores", "Rank correlation", "Target for the gap"
    harness.print_table(columns, harness.on_backends(retraining, ["jax"]))


if __name__ == "__main__":
    harness.run(main, scores, hessian, memory, retraining)
