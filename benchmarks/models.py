"""The networks that the benchmarks share, and the loops that time them."""

import dataclasses
import time
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import layers

from benchmarks.harness import Seconds

LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


class _Stopwatch(keras.callbacks.Callback):
    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if not batch:
            self.start = time.perf_counter()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.seconds = Seconds(time.perf_counter() - self.start)


def fit(model: keras.Model, *data: Any, **options: Any) -> Seconds:
    """Fits one epoch, and returns the time from its first step to its end.

    The whole call would not do: on TensorFlow it can idle for as long again before it returns.
    """
    model.fit(*data, shuffle=False, verbose=0, callbacks=[watch := _Stopwatch()], **options)
    return watch.seconds


@dataclasses.dataclass(frozen=True)
class Workload:
    """A classifier with layers `d1` to `d4`, which gives ten logits."""

    name: str
    width: int
    batch: int
    steps: int  # Enough for one timed call to last a few tenths of a second.
    convolutional: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return (28, 28, 1) if self.convolutional else (self.width,)

    def net(self) -> keras.Model:
        keras.utils.set_random_seed(0)
        if self.convolutional:
            body = [
                layers.Conv2D(self.width, 3, 2, activation="relu", name="d1"),
                layers.Conv2D(2 * self.width, 3, 2, activation="relu", name="d2"),
                layers.Flatten(),
                layers.Dense(64, "relu", name="d3"),
            ]
        else:
            body = [layers.Dense(self.width, "relu", name=f"d{index}") for index in (1, 2, 3)]
        return keras.Sequential([keras.Input(self.shape), *body, layers.Dense(10, name="d4")])

    def torch_net(self) -> Any:
        from torch import nn

        hidden = [m for _ in range(3) for m in (nn.Linear(self.width, self.width), nn.ReLU())]
        return nn.Sequential(*hidden, nn.Linear(self.width, 10))

    def data(self) -> tuple[np.ndarray, np.ndarray]:
        """`steps` batches."""
        random, rows = np.random.default_rng(0), self.steps * self.batch
        x = random.standard_normal((rows, *self.shape), dtype="float32")
        return x, random.integers(0, 10, rows)

    def batches(self) -> list[tuple[np.ndarray, np.ndarray]]:
        return list(zip(*(np.split(part, self.steps) for part in self.data()), strict=True))

    def fitting(self, model: keras.Model, **options: Any) -> Callable[[], object]:
        """Compiles `model` with Adam, and returns a call that fits it for `steps` steps."""
        model.compile("adam", LOSS, **options)
        x, y = self.data()
        return lambda: fit(model, x, y, batch_size=self.batch)


SMALL = Workload("small MLP", width=64, batch=32, steps=256)
LARGE = Workload("large MLP", width=512, batch=256, steps=24)
CONVNET = Workload("convnet", width=16, batch=64, steps=64, convolutional=True)
