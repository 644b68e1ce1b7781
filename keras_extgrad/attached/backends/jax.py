"""Attached hooks on JAX, whose compiled steps take and return the values of all variables."""

from typing import Any

import jax
import keras
import numpy as np

from keras_extgrad.backend.jax.autodiff import sharded_over
from keras_extgrad.backend.jax.training import state_groups
from keras_extgrad.values import state
from keras_extgrad.values.types import Tensor

from . import base


class _HostSum(base.RunningSum):
    """Kept on the host, since a compiled function returns only what its author meant it to."""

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


class Attaching(base.Attaching):
    running_sum = _HostSum

    def join_instances(self, value: Tensor, *, rows: bool) -> Tensor:
        if not (axes := sharded_over(value)):
            return value
        return jax.lax.all_gather(value, axes, tiled=True) if rows else jax.lax.psum(value, axes)

    def carried(self, model: keras.Model, phase: str, arguments: tuple[Any, ...]) -> state.Values:
        groups = zip(state_groups(model, phase == "train"), arguments[0], strict=False)
        return [pair for group in groups for pair in zip(*group, strict=True)]
