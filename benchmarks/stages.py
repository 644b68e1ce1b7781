"""Memory and time of stages, recomputation and micro-batches, on TensorFlow's CPU devices."""

import itertools
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

import keras_extgrad as kx
from benchmarks import harness, models
from benchmarks.harness import seconds
from benchmarks.peaks import tensorflow_peak

DEPTH, WIDTH, ROWS, PARTS = 64, 128, 16_384, 8
MEMORY_COLUMNS = ("Step", "Against", "Peak, MB", "Ratio", "Target", "Time, ms", "Ratio", "Target")


def dense_layers(depth: int, width: int) -> list[keras.Layer]:
    keras.utils.set_random_seed(0)
    return [layers.Dense(width, "relu", kernel_initializer="he_normal") for _ in range(depth)]


def dense_net(depth: int = DEPTH, width: int = WIDTH) -> keras.Model:
    return keras.Sequential([keras.Input((width,)), *dense_layers(depth, width)])


def batch(rows: int = ROWS, width: int = WIDTH) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((rows, width), dtype="float32")


def fitting(
    model: keras.Model, x: np.ndarray, steps: int = 1, loss: Any = "mse"
) -> Callable[[], object]:
    model.compile(keras.optimizers.SGD(1e-4), loss, jit_compile=False)
    data = tf.data.Dataset.from_tensors((x, x)).repeat(steps)
    return lambda: models.fit(model, data)


class Rematerialized(keras.Layer):
    def __init__(self, block: list[keras.Layer]) -> None:
        super().__init__()
        self.block = keras.Sequential([keras.Input((WIDTH,)), *block])

    def call(self, x: Any) -> Any:
        return keras.remat(self.block)(x)


def rematerialized() -> keras.Model:
    stack, size = dense_layers(DEPTH, WIDTH), DEPTH // PARTS
    blocks = [Rematerialized(stack[start : start + size]) for start in range(0, DEPTH, size)]
    return keras.Sequential([keras.Input((WIDTH,)), *blocks])


def torch_steps() -> dict[str, Callable[[], object]]:
    import torch
    from torch.utils.checkpoint import checkpoint_sequential

    pairs = [(torch.nn.Linear(WIDTH, WIDTH), torch.nn.ReLU()) for _ in range(DEPTH)]
    for linear, _ in pairs:
        torch.nn.init.kaiming_normal_(linear.weight)
    net, x = torch.nn.Sequential(*itertools.chain(*pairs)), torch.from_numpy(batch())
    optimizer = torch.optim.SGD(net.parameters(), 1e-4)

    def step(forward: Callable[[], Any]) -> None:
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(forward(), x).backward()
        optimizer.step()

    return {
        "plain PyTorch": lambda: step(lambda: net(x)),
        "`torch.utils.checkpoint`, 8 segments": lambda: step(
            lambda: checkpoint_sequential(net, PARTS, x, use_reentrant=False)
        ),
    }


def torch_peak(step: Callable[[], object]) -> int:
    from torch import profiler

    with profiler.profile(activities=[profiler.ProfilerActivity.CPU], profile_memory=True) as trace:
        step()
    events = [e for e in trace.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events))


def against_the_first(
    steps: dict[str, Callable[[], object]],
    peak: Callable[[Any], int],
    targets: dict[str, tuple[float, float | None]],
    rounds: int,
) -> Iterator[tuple[str, ...]]:
    """A step takes seconds here, so all contenders share a few interleaved rounds."""
    for step in steps.values():
        step()
    peaks = {name: statistics.median(map(peak, [step] * 5)) for name, step in steps.items()}
    rounds = min(rounds, harness.MOST_ROUNDS)
    times = [{name: seconds(step) for name, step in steps.items()} for _ in range(rounds)]
    first = next(iter(steps))
    for name in steps:
        memory = peaks[name] / peaks[first]
        slower = statistics.median(found[name] / found[first] for found in times)
        of_memory, of_time = targets.get(name, (None, None))
        milliseconds = 1000 * statistics.median(found[name] for found in times)
        yield (
            *(name, first, f"{peaks[name] / 1e6:.0f}"),
            *(f"{memory:.3f}", harness.verdict(memory, of_memory)),
            *(f"{milliseconds:.0f}", f"{slower:.2f}", harness.verdict(slower, of_time)),
        )


def grad_cache(*, recompute: bool) -> Callable[[], object]:
    model, chunks = kx.ExtGradModel(dense_net(16)), np.split(batch(), PARTS)

    def step() -> object:
        runs = [model.record(chunk, recompute=recompute) for chunk in chunks]
        return sum(run.backward(run.output) for run in runs)

    return step


def memory_rows() -> Iterator[tuple[str, ...]]:
    x = batch()
    recomputed, split = "8 recomputed stages", "8 micro-batches"
    steps = {
        "stock `fit`": (stock := fitting(dense_net(), x)),
        "stock `fit` again (control)": stock,
        recomputed: fitting(kx.ExtGradModel(kx.partition(dense_net(), PARTS, recompute=True)), x),
        split: fitting(kx.ExtGradModel(dense_net(), micro_batches=PARTS), x),
        "`keras.remat`, 8 blocks": fitting(rematerialized(), x),
    }
    targets = {recomputed: (0.3, 1.35), split: (0.25, None)}
    yield from against_the_first(steps, tensorflow_peak, targets, rounds=9)
    yield from against_the_first(torch_steps(), torch_peak, {}, rounds=5)
    runs = {
        "8 open runs, 16 layers": grad_cache(recompute=False),
        "8 open recomputed runs (GradCache)": grad_cache(recompute=True),
    }
    yield from against_the_first(runs, tensorflow_peak, {}, rounds=9)


def info_nce(_: Any, output: Any) -> Any:
    """The first half of the rows are one view of each example, and the second half the other."""
    a, b = ops.split(ops.normalize(output), 2)
    return ops.logsumexp(10 * a @ ops.transpose(b), axis=1) - 10 * ops.sum(a * b, axis=1)


def contrastive_rows() -> Iterator[tuple[str, ...]]:
    x, split = batch(4096, 256), "InfoNCE, 8 micro-batches"
    model = kx.ExtGradModel(dense_net(32, 256), micro_batches=PARTS)
    steps = {
        "InfoNCE, stock `fit`": (stock := fitting(dense_net(32, 256), x, loss=info_nce)),
        "InfoNCE, stock `fit` again (control)": stock,
        split: fitting(model, x, loss=info_nce),
    }
    yield from against_the_first(steps, tensorflow_peak, {split: (0.45, 1.4)}, rounds=21)


def first_step_rows() -> Iterator[tuple[str, ...]]:
    x = batch(256, 32)

    def first_step(parts: int, loss: Any) -> harness.Seconds:
        model = kx.ExtGradModel(dense_net(8, 32), micro_batches=parts)
        model.compile("sgd", loss)
        return harness.Seconds(seconds(lambda: models.fit(model, x, x, batch_size=len(x))))

    for name, loss in {"mse": "mse", "InfoNCE": info_nce}.items():
        found = harness.compare(*(partial(first_step, n, loss) for n in (64, 4)), rounds=6)
        ours = f"the first step of 64 micro-batches, 8 layers, {name}, {keras.config.backend()}"
        yield harness.time_row(ours, "that of 4", found, 3)


def overhead_row() -> tuple[str, ...]:
    work = models.LARGE
    staged = kx.partition(work.net(), at=4, devices=["CPU:0", "CPU:1"] * 2)
    found = harness.compare(work.fitting(kx.ExtGradModel(staged)), work.fitting(work.net()))
    ours = "4 stages on 2 devices, large MLP"
    return harness.time_row(ours, "stock `fit`", found, 1.05, steps=work.steps)


def tracing_row() -> tuple[str, ...]:
    def tracing(depth: int) -> Callable[[], object]:
        staged = kx.partition(dense_net(depth, 4), at=depth // 2, recompute=True)
        model, x = kx.ExtGradModel(staged), batch(2, 4)
        model.compile("sgd", "mse")
        model.optimizer.build(model.trainable_variables)
        return lambda: tf.function(model.train_step).get_concrete_function((x, x))

    found = harness.compare(tracing(80), tracing(8), rounds=6)
    return harness.time_row("tracing 40 recomputed stages", "tracing 4", found, 10)


def overlap_rows() -> Iterator[tuple[str, ...]]:
    tf.config.threading.set_intra_op_parallelism_threads(1)  # Only a new process can.

    def contender(parts: int) -> Callable[[], object]:
        staged = kx.partition(dense_net(8, 512), at=2, devices=["CPU:0", "CPU:1"])
        return fitting(kx.ExtGradModel(staged, micro_batches=parts), batch(1024, 512), steps=4)

    found = harness.compare(contender(PARTS), contender(1))
    ours = "2 stages on 2 devices, 8 micro-batches, one thread for each op"
    yield harness.time_row(ours, "no micro-batches", found, 1 / 1.15, steps=4)


def embedding_row() -> tuple[str, ...]:
    steps, random = 16, np.random.default_rng(0)
    x = random.integers(0, 10**6, (64 * steps - 1, 16)).astype("int32")  # The last batch is short.
    y = random.normal(size=(len(x), 1)).astype("float32")

    def contender(wrap: Callable[[keras.Model], keras.Model]) -> Callable[[], object]:
        stack = [layers.Embedding(10**6, 16), layers.GlobalAveragePooling1D(), layers.Dense(1)]
        model = wrap(keras.Sequential([keras.Input((16,), dtype="int32"), *stack]))
        model.compile("sgd", "mse")
        return lambda: models.fit(model, x, y, batch_size=64)

    ours = contender(lambda net: kx.ExtGradModel(net, micro_batches=4))
    found = harness.compare(ours, contender(lambda net: net))
    name = "4 micro-batches, an Embedding of a million rows, SGD"
    return harness.time_row(name, "stock `fit`", found, 2, steps=steps)


def time_rows() -> Iterator[tuple[str, ...]]:
    yield overhead_row()
    yield from harness.rows_from(overlap_rows)
    yield tracing_row()
    yield embedding_row()
    yield from harness.on_backends(first_step_rows, ["tensorflow", "jax"])


def main() -> None:
    rows = (
        harness.rows_from(p, **harness.COUNTING_MEMORY) for p in (memory_rows, contrastive_rows)
    )
    harness.print_table(MEMORY_COLUMNS, itertools.chain(*rows))
    harness.print_table(harness.TIME_COLUMNS, time_rows())


if __name__ == "__main__":
    [cpu] = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    harness.run(main, memory_rows, contrastive_rows, overlap_rows, first_step_rows)
