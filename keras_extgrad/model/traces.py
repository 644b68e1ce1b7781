"""Keeps a compiled function only for as long as what it was traced from stays the same.

A trace freezes all that Python decided: which weights train, the loss and the optimizer, and
attributes such as a Dropout's rate. `fit` leaves it to `compile` to notice a change. No one asks
for `gradients` to be compiled, though, so it has to notice by itself.
"""

import collections
import contextlib
import functools
import numbers
import operator
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import numpy as np

from keras_extgrad import backend, private
from keras_extgrad.values import structure
from keras_extgrad.values.types import Nested

# Enough for a loop that freezes one network and then the other.
_CAPACITY = 8

_PLAIN = (numbers.Number, str, np.generic)
_SETTINGS = (
    *(
        types.FunctionType,
        types.MethodType,
        functools.partial,
        keras.Variable,
        keras.Layer,
        keras.Loss,
    ),
    *(keras.Regularizer, keras.constraints.Constraint, keras.DTypePolicy, keras.Optimizer),
    keras.optimizers.schedules.LearningRateSchedule,
)

# Each object by its `id`, with those of its attributes that a trace may have frozen.
Snapshot = dict[int, tuple[Any, dict[str, Any]]]


def runs_in_place(*models: keras.Model) -> bool:
    """Whether not to compile: in a caller's trace or step, or because the user asked for it."""
    compiler = backend.compiler
    if not compiler.compiles or any(model.run_eagerly for model in models):
        return True
    return compiler.tracing() or backend.replicas.distributed() or bool(private.stateless_scope())


class Traces:
    """The compiled functions of one model or hook. Keras neither tracks nor saves them."""

    def __init__(self) -> None:
        self._known: collections.deque[tuple[Snapshot, dict[Any, Callable[..., Nested]]]]
        self._known = collections.deque(maxlen=_CAPACITY)
        self._volatile: set[tuple[int, str]] = set()

    def clear(self) -> None:
        self._known.clear()

    def call(self, objects: list[Any], function: Callable[..., Nested], *args: Nested) -> Nested:
        """`function(*args)`, compiled for the present attributes of `objects`."""
        now = snapshot(objects)
        functions = next((found for then, found in self._known if not self.change(then, now)), None)
        if functions is None:
            self._known.appendleft((now, functions := {}))
        if function in functions:
            return functions[function](*args)
        functions[function] = backend.compiler.compile(function)
        with self.running(objects):
            return functions[function](*args)

    @contextlib.contextmanager
    def running(self, objects: list[Any]) -> Iterator[None]:
        """Learns which attributes the code inside changes itself, as a counter of calls does."""
        before = snapshot(objects)
        yield
        self._volatile.update((id(o), name) for o, name in _changes(before, snapshot(objects)))

    def change(self, then: Snapshot, now: Snapshot) -> str | None:
        """Names something that differs between two snapshots, if anything does."""
        if then.keys() != now.keys():
            return "the set of layers, weights, hooks and losses"
        for owner, name in _changes(then, now):
            if (id(owner), name) not in self._volatile:
                return f"`{name.lstrip('_')}` of '{getattr(owner, 'name', owner)}'"
        return None


def snapshot(objects: Iterable[Any]) -> Snapshot:
    return {id(owner): (owner, _settings(owner)) for owner in objects if owner is not None}


def _settings(owner: Any) -> dict[str, Any]:
    return {
        name: value
        for name, value in vars(owner).items()
        if (_is_setting.get(type(value)) or _classify(value)) > 0
        and name not in private.BOOKKEEPING
    }


_is_setting: dict[type, int] = {}


def _classify(value: Any) -> int:
    counts = isinstance(value, (*_PLAIN, *_SETTINGS)) or structure.is_tensor(value)
    return _is_setting.setdefault(type(value), 1 if counts else -1)


def _changes(then: Snapshot, now: Snapshot) -> Iterator[tuple[Any, str]]:
    for key, (owner, old) in then.items():
        new = now[key][1]
        if len(old) == len(new) and all(map(operator.is_, old.values(), new.values())):
            continue
        for name in sorted(old.keys() | new.keys()):
            a, b = old.get(name), new.get(name)
            if a is not b and not (isinstance(a, _PLAIN) and type(a) is type(b) and a == b):
                yield owner, name
