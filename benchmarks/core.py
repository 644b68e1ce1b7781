"""What hooks cost in `fit`, and how fast `record`, `backward` and `apply_gradients` are."""

import dataclasses
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial

import keras
import psutil
import tensorflow as tf
import torch

import keras_extgrad as kx
from benchmarks import peaks
from benchmarks.harness import TIME_COLUMNS, compare, print_table, run, time_row
from benchmarks.models import CONVNET, LARGE, LOSS, SMALL, Workload

Row = tuple[str, ...]


def hooked(work: Workload, sites: tuple[str, ...] = ("d1", "d2", "d3")) -> kx.ExtGradModel:
    return kx.ExtGradModel(work.net(), hooks=[kx.Scale(0.5, at=site) for site in sites])


def repeat(step: Callable[..., object], batches: list) -> Callable[[], None]:
    def epoch() -> None:
        for batch in batches:
            step(*batch)

    return epoch


def two_tapes(work: Workload) -> Callable[..., None]:
    """The usual recipe for changing the gradient between two layers."""
    first, *rest = work.net().layers
    upper, optimizer = keras.Sequential(rest), keras.optimizers.Adam()

    def step(x: tf.Tensor, y: tf.Tensor) -> None:
        with tf.GradientTape() as lower_tape:
            cut = first(x)
        with tf.GradientTape() as upper_tape:
            upper_tape.watch(cut)
            loss = LOSS(y, upper(cut))
        at_cut, *above = upper_tape.gradient(loss, [cut, *upper.trainable_weights])
        below = lower_tape.gradient(cut, first.trainable_weights, 0.5 * at_cut)
        optimizer.apply(below + above, first.trainable_weights + upper.trainable_weights)

    return step


def torch_with_hook(work: Workload) -> Callable[..., None]:
    net = work.torch_net()
    lower, upper, optimizer = net[:2], net[2:], torch.optim.Adam(net.parameters())

    def step(x: torch.Tensor, y: torch.Tensor) -> None:
        optimizer.zero_grad()
        cut = lower(x)
        cut.register_hook(lambda grad: 0.5 * grad)
        torch.nn.functional.cross_entropy(upper(cut), y).backward()
        optimizer.step()

    return step


def three_calls(work: Workload) -> Callable[..., None]:
    model = kx.ExtGradModel(work.net())
    model.compile("adam")
    return lambda x, grad: model.apply_gradients(model.record(x).backward(grad, inputs=False))


def eager_tape(work: Workload) -> Callable[..., None]:
    net, optimizer = work.net(), keras.optimizers.Adam()

    def step(x: tf.Tensor, gradient: tf.Tensor) -> None:
        with tf.GradientTape() as tape:
            output = net(x)
        weights = net.trainable_weights
        optimizer.apply(tape.gradient(output, weights, output_gradients=gradient), weights)

    return step


def converted(work: Workload, convert: Callable, *, gradients: bool = False) -> list:
    """The batches as tensors, with an output gradient in place of the labels if asked."""
    return [(convert(x), convert(x[:, :10] / 1000 if gradients else y)) for x, y in work.batches()]


def speed() -> Iterator[Row]:
    for work in (SMALL, LARGE, CONVNET):
        found = compare(work.fitting(hooked(work)), work.fitting(work.net()))
        yield time_row(
            f"`fit`, three hooks, {work.name}", "stock `fit`", found, 1.03, steps=work.steps
        )

    # The recipe is slow, so it runs a sixteenth of the steps.
    recipe = repeat(two_tapes(SMALL), converted(SMALL, tf.constant)[: SMALL.steps // 16])
    found = compare(SMALL.fitting(hooked(SMALL, ("d1",))), recipe)
    found.theirs, found.ratio = found.theirs * 16, found.ratio / 16
    yield time_row("`fit`, one hook, small MLP", "two eager tapes", found, 0.1, steps=SMALL.steps)

    work = dataclasses.replace(SMALL, steps=768)
    ours = work.fitting(hooked(work, ("d1",)), steps_per_execution=32)
    found = compare(ours, repeat(torch_with_hook(work), converted(work, torch.tensor)))
    name = "the same, `steps_per_execution=32`"
    yield time_row(name, "PyTorch with `register_hook`", found, 0.7, steps=work.steps)

    batches = converted(SMALL, tf.constant, gradients=True)[:16]
    found = compare(repeat(three_calls(SMALL), batches), repeat(eager_tape(SMALL), batches))
    name = "`record`, `backward`, `apply_gradients`, small MLP"
    yield time_row(name, "an eager tape", found, 1 / 7, steps=len(batches))


def memory() -> Iterator[Row]:
    def training(work: Workload, make: Callable[[Workload], keras.Model]) -> tuple:
        (model := make(work)).compile("adam", LOSS)
        return model, work.batches()[:1] * peaks.STEPS

    for work in (SMALL, LARGE, CONVNET):
        ours, stock = partial(training, work, hooked), partial(training, work, Workload.net)
        yield peaks.row(f"`fit`, three hooks, {work.name}", ours, stock, 1.05)


def first_step_seconds(hooks: int) -> float:
    """With `hooks` hooks, each at a layer of its own, on the same network of 100 layers."""
    stack = [keras.layers.Activation("tanh", name=f"a{index}") for index in range(100)]
    net = keras.Sequential([keras.Input((8,)), keras.layers.Dense(10), *stack])
    start = time.perf_counter()
    model = kx.ExtGradModel(net, hooks=[kx.Scale(0.5, at=layer) for layer in stack[:hooks]])
    model.compile("sgd", "mse")
    model.train_on_batch(tf.ones((2, 8)), tf.ones((2, 10)))
    return time.perf_counter() - start


def growth() -> Iterator[Row]:
    rounds = [[first_step_seconds(hooks) for hooks in (1, 10, 100)] for _ in range(3)]
    times = " / ".join(f"{statistics.median(column):.2f}" for column in zip(*rounds, strict=True))
    yield "Seconds to the end of the first step, with 1 / 10 / 100 hooks", times

    model, [(x, gradient), *_] = hooked(SMALL), converted(SMALL, tf.constant, gradients=True)
    resident = []
    for index in range(11_001):
        recorded = model.record(x[: 1 + index % 32])
        if index % 2:
            recorded.backward(gradient[: 1 + index % 32])
        if index in (1000, 11_000):
            resident.append(psutil.Process().memory_info().rss / 2**20)
    what = "Growth in resident MiB over 10,000 `record` calls: 32 batch sizes, half abandoned"
    yield what, f"{resident[1] - resident[0]:.1f}"


def main() -> None:
    print_table(TIME_COLUMNS, speed())
    peaks.print_table(memory)
    print_table(("Growth", "Measured"), growth())


if __name__ == "__main__":
    run(main, memory)
