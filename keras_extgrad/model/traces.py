"""Keeps a compiled function only for as long as what it was traced from stays the same.

A trace freezes all that Python decided: which weights train, the loss and the optimizer, a
Dropout's rate, a weight in a dict. `fit` leaves it to `compile` to notice a change. No one asks for
`gradients` to be compiled, though, so it has to notice by itself, or else run uncompiled.
"""

from collections.abc import Callable
from typing import Any

import keras

from keras_extgrad import backend
from keras_extgrad.batch import replicas
from keras_extgrad.compat import keras as private
from keras_extgrad.values.types import Nested, Same
from keras_extgrad.watch.cache import CAPACITY, Cache, Entry

# About as many uncompiled calls as one trace costs.
_PATIENCE = 32


def runs_in_place(*models: keras.Model) -> bool:
    """Whether not to compile: in a caller's trace or step, or because the user asked for it."""
    compiler = backend.compiler
    if not compiler.compiles or any(model.run_eagerly for model in models):
        return True
    return compiler.tracing() or replicas.have_copies() or bool(private.stateless_scope())


class Traces(Cache):
    """The compiled functions of one model or hook.

    The first few states are compiled at once. A later one has to last for some calls first, so
    that a value which changes in every step does not cost a trace in every step.
    """

    def __init__(self) -> None:
        super().__init__()
        self._credit = CAPACITY
        # How often Python has run in a compiled function, which it does for each new shape too.
        self._tracings = 0
        self._version: int | None = None

    def follow(self, version: int) -> None:
        """Drops all traces unless they are of this version of the model's `HookSet`."""
        if version != self._version:
            self.clear()
            self._version, self._credit = version, CAPACITY

    def call(self, objects: list[Any], function: Callable[..., Same], *args: Nested) -> Same:
        """`function(*args)`, compiled for the present state of `objects` if that can be done."""
        entry = self.find(objects)
        return (self.compiled if self.compiles(entry) else self.eager)(entry, function, *args)

    def compiles(self, entry: Entry) -> bool:
        is_due = bool(entry.results) or self._credit > 0 or entry.uses > _PATIENCE
        return is_due and entry.snapshot.is_complete

    def eager(self, entry: Entry, function: Callable[..., Same], *args: Nested) -> Same:
        result = function(*args)
        if entry.snapshot.is_complete:
            self._settle(entry)
        return result

    def compiled(self, entry: Entry, function: Callable[..., Same], *args: Nested) -> Same:
        def traced(*args: Nested) -> Same:
            self._tracings += 1
            return function(*args)

        if function not in entry.results or not entry.snapshot.is_complete:
            self._credit -= not entry.results
            entry.results[function] = backend.compiler.compile(traced)
        tracings = self._tracings
        result = entry.results[function](*args)
        if self._tracings != tracings:
            self._settle(entry)
        return result

    def _settle(self, entry: Entry) -> None:
        """Takes in what the code has changed while it ran as Python."""
        now = self.learn(entry.snapshot)
        if now is entry.snapshot or self._agree(entry.snapshot, now):
            entry.snapshot = now
        else:  # It changes what it reads, which it would stop doing once it is compiled.
            entry.results, entry.uses, self._credit = {}, 0, 0
