"""Tallies on the host, since a compiled function returns only what its author meant it to."""

from typing import Any

import jax
import numpy as np

from keras_extgrad.values.types import Tensor

from .. import tallies


class HostSum(tallies.RunningSum):
    def __init__(self, shape: tuple[int, ...]) -> None:
        self._total = np.zeros(shape)

    def add(self, value: Tensor) -> None:
        jax.debug.callback(self._take, jax.lax.stop_gradient(value))

    def _take(self, value: Any) -> None:
        self._total += np.asarray(value)

    def read(self) -> np.ndarray:
        jax.effects_barrier()
        return self._total

    def reset(self) -> None:
        self.read().fill(0)


class HostTable(tallies.StepTable):
    def __init__(self, rows: int, columns: int) -> None:
        self._steps, self._rows = np.full(rows, -1), np.zeros((rows, columns), "float32")

    def put(self, row: Tensor, step: Tensor, values: Tensor) -> None:
        jax.debug.callback(self._take, row, step, jax.lax.stop_gradient(values))

    def _take(self, row: Any, step: Any, values: Any) -> None:
        self._steps[int(row)], self._rows[int(row)] = int(step), np.asarray(values)

    def read(self) -> tuple[np.ndarray, np.ndarray]:
        jax.effects_barrier()
        return self._steps, self._rows

    def reset(self) -> None:
        self.read()[0].fill(-1)
