"""Counts the steps of attached hooks, whichever optimizers take them."""

import functools
from typing import Any

import keras
from keras import ops

from keras_extgrad import backend
from keras_extgrad.attached import steps
from keras_extgrad.batch import replicas
from keras_extgrad.compat import keras as private
from keras_extgrad.values.types import Tensor


class Clock:
    """The largest count among the known Keras optimizers, plus the steps of all others.

    Attributes:
        is_read: Whether a hook has asked for the step.
    """

    def __init__(self) -> None:
        self.is_read, self._round = False, set[int]()
        with backend.compiler.outside_trace(), private.isolated(), backend.devices.for_seeds():
            self._others = keras.Variable("zeros", (), "int", trainable=False, name="extgrad_step")

    def start_at(self, count: int) -> None:
        with private.in_scope(None):
            self._others.assign(count)

    def read(self, optimizers: list[Any]) -> Tensor:
        self.is_read = True
        first = next(iter(_counters(optimizers)), self._others)
        with steps.reading(first, "`ctx.step`, as schedules and noise do"):
            return self.now(optimizers)

    def now(self, optimizers: list[Any]) -> Tensor:
        others = ops.convert_to_tensor(private.stored_value(self._others))
        counts = [counter.value for counter in _counters(optimizers)]
        return (
            functools.reduce(ops.maximum, counts) + ops.cast(others, counts[0].dtype)
            if counts
            else others
        )

    def tick(self, optimizer: Any) -> None:
        """Counts a step of another optimizer. Those that take turns, as in a GAN, count once."""
        if replicas.are_threads() or replicas.are_processes() or not can_count():
            if self.is_read:
                raise ValueError(
                    f"An attached hook reads `ctx.step`, but the steps of optimizer "
                    f"'{optimizer.name}' cannot be counted here. Pass it as `optimizer=`."
                )
            return
        if not self._round or id(optimizer) in self._round:
            self._round.clear()
            with private.in_scope(None):
                self._others.assign_add(1)
        self._round.add(id(optimizer))


def can_count() -> bool:
    """Whether a counter can be assigned here, which it cannot in a function that JAX traces."""
    return not (backend.compiler.freezes_variables and backend.compiler.tracing())


def _counters(optimizers: list[Any]) -> list[keras.Variable]:
    return [private.step_counter(one) for one in optimizers if isinstance(one, keras.Optimizer)]
