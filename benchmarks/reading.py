"""What `Monitor` costs, and integrated gradients against Captum."""

import itertools
import sys
import time
from collections.abc import Callable, Iterator

import keras
import numpy as np
import torch
from captum import attr
from keras import layers
from torch import nn

import keras_extgrad as kx
from benchmarks.harness import (
    TIME_COLUMNS,
    Seconds,
    compare,
    on_backends,
    print_table,
    run,
    time_row,
)
from benchmarks.models import LARGE, LOSS, SMALL, fit

BACKEND = keras.config.backend()
Rows = Iterator[tuple[str, ...]]


def monitored(net: keras.Model) -> keras.Model:
    return kx.ExtGradModel(net, hooks=kx.Monitor())


def first_step(depth: int, wrap: Callable[[keras.Model], keras.Model]) -> Seconds:
    keras.backend.clear_session()
    stack = [layers.Dense(16, "tanh") for _ in range(depth)]
    net, x = keras.Sequential([keras.Input((16,)), *stack]), np.ones((32, 16), "float32")
    start, model = time.perf_counter(), wrap(net)
    model.compile("sgd", "mse")  # Tracing Adam would take most of the time, on both sides.
    model.train_on_batch(x, x)
    return Seconds(time.perf_counter() - start)


def first_steps() -> Rows:
    sys.setrecursionlimit(10_000)  # Keras recurses once for each layer of a functional model.
    for depth, rounds in ((100, 5), (1000, 1)):
        found = compare(
            lambda depth=depth: first_step(depth, monitored),
            lambda depth=depth: first_step(depth, lambda net: net),
            rounds=rounds,
        )
        yield time_row(f"`Monitor` on {depth:,} layers, to the first step's end", "stock", found, 3)


def embedding() -> Rows:
    def fitting(wrap: Callable[[keras.Model], keras.Model], optimizer: str) -> Callable[[], object]:
        stack = [layers.Embedding(10**6, 32), layers.GlobalAveragePooling1D(), layers.Dense(10)]
        model = wrap(keras.Sequential([keras.Input((20,), dtype="int32"), *stack]))
        model.compile(optimizer, LOSS)
        x = np.random.default_rng(0).integers(0, 10**6, (steps * 256, 20))
        return lambda: fit(model, x, x[:, 0] % 10, batch_size=256)

    for optimizer, steps in (("adam", 2), ("sgd", 4)):
        found = compare(
            fitting(monitored, optimizer), fitting(lambda net: net, optimizer), rounds=9
        )
        name = f"`Monitor`, an Embedding of 1M rows, `{optimizer}`"
        yield time_row(name, "stock `fit`", found, 1.5, steps=steps)


def monitor() -> Rows:
    targets = {"torch": (1.7, 1.2), "tensorflow": (None, 1.15)}.get(BACKEND, (None, None))
    for work, target in zip((SMALL, LARGE), targets, strict=True):
        found = compare(work.fitting(monitored(work.net())), work.fitting(work.net()))
        name = f"`Monitor`, {work.name}, {BACKEND}"
        yield time_row(name, "stock `fit`", found, target, steps=work.steps)


def integrated_gradients() -> Rows:
    """Three convolutions of stride 2 on 32 images of 64 by 64, with the same weights for both."""
    widths, modules = (3, 16, 32, 64), list[nn.Module]()
    body = [layers.Conv2D(width, 3, 2, activation="relu") for width in widths[1:]]
    head = [layers.GlobalAveragePooling2D(), layers.Dense(10, "softmax")]
    net = keras.Sequential([keras.Input((64, 64, 3)), *body, *head])
    for before, after in itertools.pairwise(widths):
        modules += [nn.Conv2d(before, after, 3, 2), nn.ReLU()]
    twin = nn.Sequential(*modules, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)).eval()
    for parameter, value in zip(twin.parameters(), net.get_weights(), strict=True):
        value = value.transpose(3, 2, 0, 1) if value.ndim == 4 else value.T
        parameter.data = torch.tensor(value).contiguous()
    x = np.random.default_rng(0).random((32, 64, 64, 3), "float32")
    images = torch.tensor(x).permute(0, 3, 1, 2).contiguous()

    def ours() -> np.ndarray:
        return kx.explain.integrated_gradients(net, x, 3, steps=50)

    for batch, target in ((None, 0.8), (32, 1.0)):

        def theirs(batch: int | None = batch) -> torch.Tensor:
            return attr.IntegratedGradients(twin).attribute(
                images, None, 3, None, 50, internal_batch_size=batch
            )

        expected = theirs().permute(0, 2, 3, 1).numpy()
        assert np.abs(ours() - expected).max() < 0.01 * np.abs(expected).max()
        against = "Captum" + (f", `internal_batch_size={batch}`" if batch else "")
        found = compare(ours, theirs, rounds=9)
        yield time_row(
            f"Integrated gradients, {BACKEND}",
            against,
            found,
            target if BACKEND == "tensorflow" else None,
        )


def main() -> None:
    parts = [on_backends(part, ["tensorflow"]) for part in (first_steps, embedding)]
    parts += [on_backends(part) for part in (monitor, integrated_gradients)]
    print_table(TIME_COLUMNS, itertools.chain(*parts))


if __name__ == "__main__":
    run(main, first_steps, embedding, monitor, integrated_gradients)
