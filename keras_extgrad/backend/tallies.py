"""What a step writes down outside the state of any model, and Python reads later."""

from typing import Any

import keras
import numpy as np
from keras import ops

from keras_extgrad.compat import keras as private
from keras_extgrad.values.types import Tensor


def _zeros(shape: tuple[int, ...], dtype: str) -> keras.Variable:
    return keras.Variable("zeros", shape, dtype, trainable=False, autocast=False)


class RunningSum:
    """A float32 sum."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._sum = _zeros(shape, "float32")

    def add(self, value: Tensor) -> None:
        with private.in_scope(None):
            self._sum.assign_add(value)

    def read(self) -> np.ndarray:
        return ops.convert_to_numpy(self._sum)

    def reset(self) -> None:
        self._sum.assign(ops.zeros(self._sum.shape, "float32"))


class StepTable:
    """Rows of float32 values, each marked with the step that wrote it."""

    def __init__(self, rows: int, columns: int) -> None:
        # A mark is the step plus one, so that zero is an empty row.
        self._marks, self._values = _zeros((rows,), "int"), _zeros((rows, columns), "float32")

    def put(self, row: Tensor, step: Tensor, values: Tensor) -> None:
        mark = ops.cast(step + 1, self._marks.dtype)
        for variable, value in ((self._marks, mark), (self._values, values)):
            self._set_row(private.stored_value(variable), row, value)

    def _set_row(self, variable: Any, row: Tensor, value: Tensor) -> None:
        """Writes in place to the backend's own variable."""
        raise NotImplementedError

    def read(self) -> tuple[np.ndarray, np.ndarray]:
        """The step of each row, which is -1 if it is empty, and the values."""
        return self._marks.numpy() - 1, self._values.numpy()

    def reset(self) -> None:
        self._marks.assign(ops.zeros(self._marks.shape, self._marks.dtype))
