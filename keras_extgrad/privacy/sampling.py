"""Batches in which each example takes part by its own coin toss (Poisson sampling)."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_extgrad.values import structure, tensors
from keras_extgrad.values.types import Nested, Tensor

# Every batch can be dealt out evenly to 2, 4 or 8 devices.
_MULTIPLE = 8


def steps_in_epoch(examples: int, batch_size: int) -> int:
    return round(examples / batch_size)


class PoissonBatches(keras.utils.PyDataset):
    """Draws a new batch whenever one is asked for, whatever its index.

    A batch is filled up to one of a few sizes with random examples of sample weight 0, so that a
    compiled step is traced two or three times and is never empty. The last of those has the weight
    -0.0, which counts as 0 everywhere, and by which a step can tell where its batch came from.

    Args:
        data: The inputs, labels and sample weights.
        batch_size: The mean number of examples that are drawn.
        random: Gives the generator for one batch.
    """

    def __init__(
        self, data: tuple[Any, Any, Any], batch_size: int, random: Callable[[], np.random.Generator]
    ) -> None:
        super().__init__()
        x, y, weights = map(_arrays, data)
        sizes = {leaf.shape[:1] for leaf in structure.present((x, y, weights))}
        if len(sizes) != 1 or sizes == {()}:
            raise ValueError(
                "`batches` takes arrays with one row for each example, but got first axes of "
                f"{sorted(sizes)}. Pass arrays of one length, not a dataset or a loader."
            )
        [(self.examples,)] = sizes
        if batch_size > self.examples:
            raise ValueError(
                f"`batch_size` is {batch_size}, but there are only {self.examples} examples. Use "
                "at most that many."
            )
        weights = np.ones(self.examples) if weights is None else weights
        # Adding zero turns any -0.0 of the user's into 0.0.
        self._data = x, y, structure.map_present(lambda w: w.astype("float32") + 0, weights)
        self._batch_size, self._random = batch_size, random

    def __len__(self) -> int:
        return steps_in_epoch(self.examples, self._batch_size)

    def __getitem__(self, index: int) -> Nested:
        if not -len(self) <= index < len(self):
            raise IndexError(f"An epoch has {len(self)} batches, so there is no batch {index}.")
        random, rate = self._random(), self._batch_size / self.examples
        drawn = random.choice(self.examples, random.binomial(self.examples, rate), replace=False)
        spare = random.integers(self.examples, size=self._room_for(len(drawn)) - len(drawn))
        rows = np.concatenate([drawn, spare])
        x, y, weights = structure.map_present(lambda array: array[rows], self._data)
        for array in structure.present(weights):
            array[len(drawn) :], array[-1] = 0.0, -0.0
        return x, () if y is None else y, weights  # TensorFlow's datasets cannot carry `None`.

    def _room_for(self, count: int) -> int:
        """More than `count`, and 1, 3, 5, ... standard deviations above the mean."""
        deviation = math.sqrt(self._batch_size * (1 - self._batch_size / self.examples))
        size, stride = _rounded_up(self._batch_size + deviation), _rounded_up(2 * deviation)
        return size + stride * max(0, (count - size) // stride + 1)


def _rounded_up(size: float) -> int:
    return _MULTIPLE * (int(size) // _MULTIPLE + 1)


def _arrays(value: Any) -> Nested:
    if isinstance(value, Mapping):
        return {key: _arrays(item) for key, item in value.items()}
    if isinstance(value, list | tuple) and not tensors.is_nested_scalars(value):
        return tuple(map(_arrays, value))
    return None if value is None else tensors.to_numpy(value)


# What a step can read from its sample weights


def has_weight(sample_weight: Nested) -> Tensor:
    """For each row, whether any of its weights is not zero."""
    rows = [
        ops.any(w != 0, tuple(range(1, len(w.shape)))) for w in structure.present(sample_weight)
    ]
    return ops.any(ops.stack(rows), axis=0)


def marks(sample_weight: Nested) -> Tensor:
    """The number of rows that are marked as the last of a drawn batch."""
    weights = structure.present(sample_weight)[0]
    weights = ops.cast(weights[(slice(None), *[0] * (len(weights.shape) - 1))], "float32")
    return ops.sum(ops.cast(ops.logical_and(weights == 0, ops.signbit(weights)), "int32"))
