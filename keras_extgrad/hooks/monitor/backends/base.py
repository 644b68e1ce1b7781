"""Measures tensors, and keeps the values of single steps."""

from typing import Any

import keras
import numpy as np
from keras import ops

from keras_extgrad import backend
from keras_extgrad.compat import keras as private
from keras_extgrad.values import tensors
from keras_extgrad.values.types import Tensor, Tensors

# A sum of squares in this range proves that every value is finite, and has lost none that counts.
SQUARES = 1e-24, 1e36

# float32 holds every whole number up to this one.
_BASE = 2**24


def measures_of(tensor: Tensor, *, may_branch: bool) -> Tensor:
    """The norm of a dense tensor, and how many zeros, non-finite values and values it has.

    Args:
        tensor: Real or complex.
        may_branch: Whether a conditional is cheap. On a device, the host would wait for it.
    """
    flat = ops.reshape(ops.stop_gradient(tensor), (-1,))
    flat = ops.abs(flat) if tensors.is_complex(flat) else tensors.widen(flat)
    size = ops.cast(ops.size(flat), "float32")

    def count(flags: Tensor) -> Tensor:
        return ops.sum(ops.cast(flags, "float32"))

    def carefully() -> Tensors:
        # Squares leave float32 at 1e19 and at 1e-19, so the values are divided by the largest.
        peak = ops.max(ops.abs(flat), initial=None if flat.shape[0] else 0)
        unit = ops.where(ops.logical_and(peak > 0, ops.isfinite(peak)), peak, ops.ones_like(peak))
        norm = ops.cast(unit * ops.sqrt(ops.sum(ops.square(flat / unit))), "float32")
        return [norm, count(ops.equal(flat, 0)), count(ops.logical_not(ops.isfinite(flat)))]

    if not may_branch:
        return ops.stack([*carefully(), size])
    square = ops.cast(ops.sum(ops.square(flat)), "float32")

    def quickly() -> Tensors:
        # Without a compiler to fuse them, a comparison and a cast cost more than this division.
        nonzero = count(ops.divide_no_nan(flat, flat))
        return [ops.sqrt(square), ops.relu(size - nonzero), ops.zeros((), "float32")]

    is_ordinary = ops.logical_and(square > SQUARES[0], square < SQUARES[1])
    return ops.stack([*ops.cond(is_ordinary, quickly, carefully), size])


class StepTable:
    """Rows of float32 values, each marked with the step that wrote it.

    It is no part of a model's state, so any code can write to it, whichever variables its caller
    carries.
    """

    def __init__(self, rows: int, columns: int) -> None:
        # A row starts with its mark: the step plus one, as two digits, or zero if it is empty. In a
        # variable of its own, a mark could be written by a step that fails before it has values.
        with backend.compiler.outside_trace(), private.isolated():
            self._rows = keras.Variable(
                "zeros", (rows, 2 + columns), "float32", trainable=False, autocast=False
            )

    def put(self, row: Tensor, step: Tensor, values: Tensor) -> None:
        mark = ops.cast(ops.stack([(step + 1) // _BASE, (step + 1) % _BASE]), "float32")
        self._set_row(private.stored_value(self._rows), row, ops.concatenate([mark, values]))

    def _set_row(self, variable: Any, row: Tensor, value: Tensor) -> None:
        """Writes in place to the backend's own variable."""
        raise NotImplementedError

    def read(self) -> tuple[np.ndarray, np.ndarray]:
        """The step of each row, which is -1 if it is empty, and the values."""
        rows = self._rows.numpy()
        return rows[:, :2].astype("int64") @ (_BASE, 1) - 1, rows[:, 2:]

    def reset(self) -> None:
        self._rows.assign(ops.zeros(self._rows.shape, "float32"))


class Measuring:
    step_table: type[StepTable]

    def measure(self, values: Tensors) -> Tensor:
        """A float32 row for each tensor: its norm, and how many zeros, non-finite and all values.

        A gradient that lists only some rows counts with all of them.
        """
        raise NotImplementedError

    def join(self, blocks: Tensors) -> Tensor:
        """The rows of several results of `measure`."""
        return ops.concatenate(blocks)

    def statistics(self, rows: Tensor) -> Tensor:
        """One vector with each row's norm, share of zeros and number of non-finite values."""
        norm, zeros, nonfinite, size = ops.unstack(rows, axis=1)
        columns = [ops.abs(norm), ops.divide_no_nan(zeros, size), nonfinite]
        return ops.reshape(ops.stack(columns, axis=1), (-1,))
