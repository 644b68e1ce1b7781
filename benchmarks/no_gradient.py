"""The memory and time of decoupled stages, and what `BlackBox` reaches on a simulated arm."""

import statistics
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
from keras import layers, ops

import keras_extgrad as kx
from benchmarks import harness, models, peaks
from benchmarks.stages import batch, dense_layers, fitting

WIDTH, ROWS, JOINTS = 128, 8192, 4


def blocks(count: int) -> keras.Model:
    stack = dense_layers(8 * count, WIDTH)
    parts = [keras.Sequential(stack[8 * n : 8 * n + 8], name=f"block{n}") for n in range(count)]
    return keras.Sequential([keras.Input((WIDTH,)), *parts])


def synthetic(kind: type, count: int) -> keras.Model:
    linear = layers.Dense(WIDTH, kernel_initializer="zeros")
    hook = kx.SyntheticGradient(linear, at=[f"block{n}" for n in range(count - 1)])
    return kind(blocks(count), hooks=hook)


def decoupled() -> Iterator[tuple[str, ...]]:
    """The peaks count the step's own tensors, and not the weights."""
    x = batch(ROWS, WIDTH)
    stock, hooked = fitting(blocks(8), x), fitting(synthetic(kx.ExtGradModel, 8), x)
    ours, deep = (fitting(synthetic(kx.DecoupledModel, count), x) for count in (8, 32))
    cases = [
        ("`SyntheticGradient` in `fit`", hooked, "stock `fit`", stock, None, None),
        ("`DecoupledModel`", ours, "stock `fit`", stock, 0.25, None),
        ("`DecoupledModel`", ours, "the same hooks in `fit`", hooked, None, 1.1),
        ("`DecoupledModel`, 32 blocks", deep, "8 blocks", ours, 1.5, None),
    ]
    for name, step, against, other, of_memory, of_time in cases:
        peak = harness.compare(step, other, rounds=5, measure=peaks.tensorflow_peak)
        time = harness.compare(step, other, rounds=5 if of_time is None else 21)
        yield (
            *(name, against, f"{peak.ours / 2**20:.0f}", f"{peak.ratio:.2f}"),
            *(harness.verdict(peak.ratio, of_memory), f"{1000 * time.ours:.0f}"),
            *(f"{time.ratio:.2f}", f"{time.control:.2f}", harness.verdict(time.ratio, of_time)),
        )


def distance(goal: Any, angles: Any, xp: Any = ops) -> Any:
    """From the goal to the tip of a flat arm of length 1."""
    total = xp.cumsum(angles, axis=1)
    tip = xp.stack([xp.mean(xp.cos(total), axis=1), xp.mean(xp.sin(total), axis=1)], axis=1)
    return xp.sqrt(xp.sum((tip - goal) ** 2, axis=1))


def arm_loss(hooks: Callable[[], Any], seed: int) -> float:
    """The mean distance on new goals, after 600 steps of 64."""
    keras.utils.set_random_seed(seed)
    random = np.random.default_rng(seed)
    radius, turn = random.uniform((0.3, 0), (0.9, np.pi), (600 * 64 + 1000, 2)).T
    goals = np.stack([radius * np.cos(turn), radius * np.sin(turn)], 1).astype("float32")
    stack = [layers.Dense(64, "tanh"), layers.Dense(64, "tanh"), layers.Dense(JOINTS)]
    model = kx.ExtGradModel(keras.Sequential([keras.Input((2,)), *stack]), hooks=hooks())
    rate = keras.optimizers.schedules.CosineDecay(3e-3, 600)
    model.compile(keras.optimizers.Adam(rate), None if model.hooks else distance)
    models.fit(model, goals[1000:], goals[1000:], batch_size=64)
    return float(distance(goals[:1000], model.predict_on_batch(goals[:1000]), np).mean())


def arm() -> Iterator[tuple[str, ...]]:
    def box(samples: int | None) -> Callable[[], Any]:
        return lambda: kx.BlackBox(lambda out, ctx: distance(ctx.y, out, np), samples=samples)

    exact = [arm_loss(list, seed) for seed in range(3)]
    yield "Exact gradients", "", f"{statistics.mean(exact):.4f}", "1.00", ""
    for samples, calls, target in ((None, 2 * JOINTS + 1, None), (1, 2, 1.5)):
        found = statistics.mean(arm_loss(box(samples), seed) for seed in range(3))
        ratio = found / statistics.mean(exact)
        name = f"`BlackBox(samples={samples})`"
        yield name, str(calls), f"{found:.4f}", f"{ratio:.2f}", harness.verdict(ratio, target)


def main() -> None:
    memory, time = ("Peak, MiB", "Ratio", "Target"), ("Time, ms", "Ratio", "Control", "Target")
    rows = harness.rows_from(decoupled, **harness.COUNTING_MEMORY)
    harness.print_table(("Step", "Against", *memory, *time), rows)
    harness.print_table(("Gradient", "Calls in a step", "Test loss", "Ratio", "Target"), arm())


if __name__ == "__main__":
    harness.run(main, decoupled, arm)
