"""Follows a backward pass and an update that are someone else's code."""

import contextlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

import keras
import numpy as np
from keras import ops

from keras_extgrad import backend
from keras_extgrad.compat import keras as private
from keras_extgrad.values import state
from keras_extgrad.values.types import Tensor, Tensors


class RunningSum:
    """A float32 sum, to which any code can add, whichever variables its caller carries."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        with backend.compiler.outside_trace(), private.isolated():
            self._sum = keras.Variable("zeros", shape, "float32", trainable=False, autocast=False)

    def add(self, value: Tensor) -> None:
        with private.in_scope(None):
            self._sum.assign_add(value)

    def read(self) -> np.ndarray:
        return ops.convert_to_numpy(self._sum)

    def reset(self) -> None:
        self._sum.assign(ops.zeros(self._sum.shape, "float32"))


class Listener(Protocol):
    """Follows the backend's own optimizers and loss scaling."""

    def step(
        self, optimizer: Any, gradients: Tensors, weights: Tensors, write: Callable[[Tensors], None]
    ) -> Callable[[], None]:
        """Runs ahead of a step, and may `write` other gradients. Returns what to run after it."""

    def scaled(self, loss: Tensor, scale: Tensor) -> Tensor:
        """Takes a scaled loss, and gives the one to go on with."""

    def end_of_scaled_step(self) -> None:
        """The step that goes with such a loss has been taken or skipped."""


class Attaching:
    running_sum = RunningSum

    def gather_from_loop(
        self, values: Tensors, joins: list[bool]
    ) -> list[Callable[[], Tensor]] | None:
        """Adds up values over the turns of a compiled loop, or where `joins` says so, their rows.

        Returns a function for each that takes what has come so far, or `None` if it cannot.
        """
        return None

    def join_instances(self, value: Tensor, *, rows: bool) -> Tensor:
        """The sum, or with `rows` all the rows, of what a transformation runs side by side."""
        return value

    def untransformed(self) -> AbstractContextManager[Any]:
        """A context for work that outlives a transformation, on what `join_instances` gave."""
        return contextlib.nullcontext()

    def carried(self, model: keras.Model, phase: str, arguments: tuple[Any, ...]) -> state.Values:
        """The values of variables among the arguments of a model's step of that phase."""
        return []

    def averages_gradients(self) -> bool:
        """Whether a stock step would average its gradients with those of other processes."""
        return False

    def is_own_optimizer(self, value: Any) -> bool:
        """Whether `value` is one of the backend's own optimizers, which a `Listener` follows."""
        return False

    def steps_taken(self, optimizer: Any) -> int:
        """The steps of such an optimizer, as far as it keeps count."""
        raise NotImplementedError

    def listen(self, listener: Listener | None) -> None:
        """Shows `listener` the steps of all such optimizers from now on. `None` ends that."""
