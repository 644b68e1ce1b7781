"""Numeric settings of a hook that can change between steps without retracing."""

import math
import numbers
from typing import Any

import keras
from keras import ops

from keras_extgrad import backend, private


class Setting:
    """Declares an attribute of a hook that holds a number or a schedule of the step.

    The hook reads it with `self.value_of(name, ctx)`. Assigning a number takes effect at the
    next step. `None` means that the setting is not in use.

    Args:
        minimum: The lowest number allowed.
        maximum: The highest number allowed.
    """

    def __init__(self, *, minimum: float = -math.inf, maximum: float = math.inf) -> None:
        self.minimum, self.maximum = minimum, maximum

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, hook: Any, owner: type | None = None) -> Any:
        if hook is None:
            return self
        if self.name not in hook._settings.values:
            raise AttributeError(self.name)
        return hook._settings.values[self.name]

    def __set__(self, hook: Any, value: Any) -> None:
        if value is not None and not callable(value):
            value = self._number(hook, value)
        hook._settings.assign(self.name, value)

    def _number(self, hook: Any, value: Any) -> float:
        subject = f"`{self.name}` of hook '{hook.name}'"
        if not isinstance(value, numbers.Real) and getattr(value, "shape", None) != ():
            raise TypeError(f"{subject} must be a number or a schedule, but is {value!r}.")
        if not (math.isfinite(value) and self.minimum <= float(value) <= self.maximum):
            raise ValueError(
                f"{subject} must be a finite number from {self.minimum} to {self.maximum}, "
                f"but is {value}."
            )
        return float(value)


class Settings:
    """The values of one hook's settings, and the variables behind those that are numbers."""

    def __init__(self, models: Any) -> None:
        self.models = models
        self.values: dict[str, Any] = {}
        self.variables: dict[str, keras.Variable] = {}

    def assign(self, name: str, value: Any) -> None:
        for model in self.models:
            private.sync_state(model)
        is_number = isinstance(value, float)
        same_trace = is_number and isinstance(self.values.get(name), float)
        self.values[name] = value
        if name not in self.variables:
            with private.isolated():
                self.variables[name] = keras.Variable(
                    0.0, dtype=keras.config.floatx(), trainable=False, autocast=False, name=name
                )
        if is_number:
            self.variables[name].assign(value)
        if not same_trace:
            for model in self.models:
                model._retrace()

    def tensor(self, name: str, step: Any) -> Any:
        value = self.values[name]
        if callable(value):
            return ops.cast(ops.convert_to_tensor(value(step())), keras.config.floatx())
        return backend.hold(self.variables[name].value, copy=True)
