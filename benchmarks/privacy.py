"""The speed and memory of `DPSGD`, against Opacus and stock `fit`."""

import statistics
from collections.abc import Iterator

import keras

import keras_extgrad as kx
from benchmarks import harness
from benchmarks.models import LOSS, fit
from benchmarks.opacus_twins import CONV, MLP, TRANSFORMER, Twins, opacus_epoch

BACKEND = keras.config.backend()
Rows = Iterator[tuple[str, ...]]
TARGETS = {("jax", MLP): 0.75, ("torch", MLP): 1.0, ("jax", CONV): 1.0, ("jax", TRANSFORMER): 1.0}


def private(twins: Twins, batch: int) -> tuple[keras.Model, keras.utils.PyDataset]:
    dp = kx.DPSGD(1.0, 1.0, accountant="rdp")
    dp.callbacks = list  # An epoch here is a few steps, and Opacus is not asked for epsilon either.
    model = kx.ExtGradModel(twins.keras(), hooks=dp)
    model.compile("sgd", LOSS)
    return model, dp.batches(*twins.data(batch), batch_size=batch)


def faster_opacus(twins: Twins) -> tuple[str, harness.Contender]:
    def speed(mode: str) -> float:
        short = opacus_epoch(
            twins.torch(), [part[: 2 * twins.batch] for part in data], twins.batch, mode, 1.0
        )
        return min(harness.seconds(short) for _ in range(3))

    data = twins.data()
    mode = min(("ghost", "hooks"), key=speed)
    return mode, opacus_epoch(twins.torch(), data, twins.batch, mode, 1.0)


def speed() -> Rows:
    for twins in (MLP, CONV, TRANSFORMER):
        (model, batches), (mode, theirs) = private(twins, twins.batch), faster_opacus(twins)
        for _ in range(32 // twins.steps):  # Until the usual sizes have been traced.
            fit(model, batches)
        found = harness.compare(lambda m=model, b=batches: fit(m, b), theirs, rounds=9)
        names, target = (
            (f"{twins.name}, {BACKEND}", f"Opacus, `{mode}`"),
            TARGETS.get((BACKEND, twins)),
        )
        yield harness.time_row(*names, found, target, steps=twins.steps)


def memory() -> Rows:
    import tensorflow as tf

    def peak(model: keras.Model, batches: list[tuple[object, ...]]) -> float:
        """The median of the steps' peaks, with the model's own memory."""
        model.train_on_batch(*batches[0])
        own, peaks = sum(v.numpy().nbytes for v in model.variables), []
        for batch in batches:
            tf.config.experimental.reset_memory_stats("CPU:0")
            before = tf.config.experimental.get_memory_info("CPU:0")["current"]
            model.train_on_batch(*batch)
            peaks.append(tf.config.experimental.get_memory_info("CPU:0")["peak"] - before + own)
        return statistics.median(peaks)

    def stock(batch: int) -> float:
        (net := MLP.keras()).compile("sgd", LOSS)
        return peak(net, [tuple(part[:batch] for part in MLP.data(batch))] * 9)

    for batch in (256, 2560):
        model, batches = private(MLP, batch)
        ours, theirs, again = (
            peak(model, [batches[0] for _ in range(9)]),
            stock(batch),
            stock(batch),
        )
        figures = (
            f"{n:.2f}" for n in (ours / 2**20, theirs / 2**20, ours / theirs, again / theirs)
        )
        yield f"large MLP, batch {batch:,}", *figures, harness.verdict(ours / theirs, 1.5)


def main() -> None:
    harness.print_table(harness.TIME_COLUMNS, harness.on_backends(speed))
    options = {"KERAS_BACKEND": "tensorflow", **harness.COUNTING_MEMORY}
    columns = "Peak memory", "Ours, MiB", "Stock, MiB", "Ratio", "Control", "Target"
    harness.print_table(columns, harness.rows_from(memory, **options))


if __name__ == "__main__":
    harness.run(main, speed, memory)
