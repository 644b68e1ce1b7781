"""Numeric settings of a hook that can change between steps without retracing."""

import math
import numbers
import weakref
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from keras_extgrad import backend, versions
from keras_extgrad.compat import keras as private


class Setting:
    """Declares an attribute of a hook that holds a number or a schedule of the step.

    The hook reads it with `self.value_of(name, ctx)`. Assigning a number takes effect at the
    next step. `None` means that the setting is not in use.

    Args:
        minimum: The lowest number allowed.
        maximum: The highest number allowed.
    """

    _is_needed = False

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
        if not callable(value) and (value is not None or self._is_needed):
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


class NeededSetting(Setting):
    """One that cannot be `None`."""

    _is_needed = True


class Settings:
    """The values of one hook's settings, and the variables behind those that are numbers.

    Attributes:
        models: The models that have the hook.
        attached: The models whose compiled steps have it attached.
        attachments: The attachments that have it.
        steppers: The models with a step of their own that have it, or hold a model that has.
        version: How often a setting has changed in a way that a trace cannot follow.
        terms: Each number in Keras's float, and the two terms that this lacks of its float64 value.
        checks_passes: Whether the hook has called `ctx.check` at a site.
    """

    def __init__(self) -> None:
        self.checks_passes = False
        self.models: weakref.WeakSet[keras.Model] = weakref.WeakSet()
        self.attached: weakref.WeakSet[keras.Model] = weakref.WeakSet()
        self.attachments = weakref.WeakSet[Any]()
        self.steppers = weakref.WeakSet[keras.Model]()
        self.version = 0
        self.values: dict[str, Any] = {}
        self.terms: dict[str, tuple[keras.Variable, keras.Variable]] = {}

    @property
    def variables(self) -> list[keras.Variable]:
        return [variable for pair in self.terms.values() for variable in pair]

    def assign(self, name: str, value: Any) -> None:
        for model in (*self.models, *self.attached):
            private.sync_state(model)
        is_number = isinstance(value, float)
        same_trace = is_number and isinstance(self.values.get(name), float)
        self.values[name] = value
        if name not in self.terms:
            self.terms[name] = _variable(name, ()), _variable(f"{name}_rest", (2,))
        if is_number:
            first, *rest = _terms(value, self.terms[name][0].dtype)
            for variable, part in zip(self.terms[name], (first, np.stack(rest)), strict=True):
                variable.assign(part)
        if not same_trace:
            self.version += 1
            for model in self.models:
                private.retrace(model)
        if not same_trace or backend.compiler.freezes_variables:
            for owner in (*self.models, *self.attachments):
                versions.renew(owner)
            for model in list(self.attached):
                private.retrace(model)


def _variable(name: str, shape: tuple[int, ...]) -> keras.Variable:
    options = {"dtype": keras.config.floatx(), "trainable": False, "autocast": False}
    with private.isolated():
        return keras.Variable("zeros", shape, name=name, **options)


def _terms(value: float, dtype: str) -> Iterator[np.ndarray]:
    """Three numbers of `dtype` whose sum is `value`."""
    for _ in range(3):
        yield (term := np.asarray(value, dtype))
        value = value - float(term) if np.isfinite(term) else 0.0
