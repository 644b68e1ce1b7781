"""The speed and memory of `DPSGD`, against Opacus and stock `fit`."""

from collections.abc import Iterator
from functools import partial

import keras

import keras_extgrad as kx
from benchmarks import harness, peaks
from benchmarks.models import LOSS, fit
from benchmarks.opacus_twins import CONV, MLP, OWN_TRANSFORMER, TRANSFORMER, Twins, opacus_epoch

BACKEND = keras.config.backend()
Rows = Iterator[tuple[str, ...]]
TARGETS = {
    ("jax", MLP): 0.43,
    ("torch", MLP): 1.0,
    ("torch", CONV): 1.3,
    ("torch", TRANSFORMER): 1.3,
}
TARGETS |= {("jax", twins): 1.0 for twins in (CONV, TRANSFORMER, OWN_TRANSFORMER)}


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


def stock_layers() -> Rows:
    return speed_of(MLP, CONV, TRANSFORMER)


def own_layers() -> Rows:
    return speed_of(OWN_TRANSFORMER)


def speed() -> Rows:
    yield from stock_layers()
    yield from own_layers()


def speed_of(*cases: Twins) -> Rows:
    for twins in cases:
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
    def ours(batch: int) -> tuple:
        model, batches = private(MLP, batch)
        return model, [batches[0] for _ in range(peaks.STEPS)]

    def stock(batch: int) -> tuple:
        (net := MLP.keras()).compile("sgd", LOSS)
        return net, [tuple(part[:batch] for part in MLP.data(batch))] * peaks.STEPS

    for size in (256, 2560):
        yield peaks.row(
            f"large MLP, batch {size:,}", partial(ours, size), partial(stock, size), 1.5
        )


def main() -> None:
    harness.print_table(harness.TIME_COLUMNS, harness.on_backends(speed))
    peaks.print_table(memory)


if __name__ == "__main__":
    harness.run(main, speed, stock_layers, own_layers, memory)
