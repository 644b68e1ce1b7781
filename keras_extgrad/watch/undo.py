"""Takes back what a trial run has done to the Python state of a model."""

import contextlib
import numbers
import pickle
import random
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from keras_extgrad import backend
from keras_extgrad.compat import keras as private
from keras_extgrad.watch import kinds
from keras_extgrad.watch.walk import snapshot

# Gives a generator's state, and sets it.
_Access = tuple[Callable[[], Any], Callable[[Any], Any]]


@contextlib.contextmanager
def undoing(root: keras.Layer) -> Iterator[list[str]]:
    """A context at whose end generators, counters and PyTorch's buffers are as they were.

    The list then has a word for each change by which the next run may take another course.
    """
    layers = [root, *private.sublayers(root, recursive=True)]
    found = [_access(value) for value in snapshot(layers).opaque]
    accesses: list[_Access] = [(np.random.get_state, np.random.set_state), *filter(None, found)]
    accesses.append((random.getstate, random.setstate))
    states, weights = [get() for get, _ in accesses], len(root.weights)
    own = [layer for layer in layers if layer.built and not kinds.is_stock_class(type(layer))]
    counters = [(layer, name, value) for layer in own for name, value in _numbers(layer)]
    changes: list[str] = []
    try:
        with backend.autodiff.withholding(root):
            yield changes
    finally:
        # What building has drawn or set has to stand. Initializers draw from Python's generator.
        has_built = len(root.weights) > weights
        for (get, put), state in zip(accesses, states, strict=True):
            if pickle.dumps(get()) != pickle.dumps(state):
                changes += [] if has_built and get is random.getstate else ["random"]
                if not has_built:
                    put(state)
        for layer, name, value in () if has_built else counters:
            if vars(layer).get(name) is not value:
                changes.append(name)
                vars(layer)[name] = value


def _numbers(layer: keras.Layer) -> list[tuple[str, Any]]:
    items = vars(layer).items()
    return [
        (name, value)
        for name, value in items
        if isinstance(value, numbers.Number) and name not in private.BOOKKEEPING
    ]


def _access(value: Any) -> _Access | None:
    """That of a random generator of NumPy, Python or PyTorch."""
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        return lambda: bits.state, lambda state: setattr(bits, "state", state)
    for get, put in (("get_state", "set_state"), ("getstate", "setstate")):
        if (
            hasattr(value, get)
            and hasattr(value, put)
            and not isinstance(value, random.SystemRandom)
        ):
            return getattr(value, get), getattr(value, put)
    return None
