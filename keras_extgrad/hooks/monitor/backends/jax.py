"""Measures on JAX. Steps are kept on the host, since a compiled step cannot write elsewhere."""

from typing import Any

import jax
import numpy as np

from keras_extgrad import backend
from keras_extgrad.backend.jax.autodiff import sharded_over
from keras_extgrad.values.types import Tensor, Tensors

from . import base

_measure = jax.jit(base.measures_of, static_argnames="may_branch")


class _HostTable(base.StepTable):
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


class Measuring(base.Measuring):
    step_table = _HostTable

    def measure(self, values: Tensors) -> Tensor:
        # Inside `shard_map`, the two branches would have to vary over the same axes.
        rows = [
            _measure(x, may_branch=backend.values.is_on_host(x) and not sharded_over(x))
            for x in map(backend.values.entries, values)
        ]
        return jax.numpy.stack(rows)
