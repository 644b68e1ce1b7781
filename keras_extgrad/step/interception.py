"""Shows an observer the activation at every site that a forward pass reaches.

Keras has no hook around a layer's call. So while an observer is at work, and only then,
`Layer.__call__` is wrapped. The wrapper serves the observer's own thread and lets every other
thread through, and no layer object is changed.
"""

import contextlib
import contextvars
import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any

import keras

from keras_extgrad import backend, private
from keras_extgrad.protocol.sites import MODEL_OUTPUT, Key
from keras_extgrad.step import logits
from keras_extgrad.values import tensors


class Observer:
    """Watches the forward pass of one model."""

    recording = False

    def __init__(self, model: keras.Model) -> None:
        self.model = model
        self._symbolic = self._trace = None

    def wants(self, key: Key) -> bool:
        raise NotImplementedError

    def visit(self, key: Key, activation: Any) -> Any:
        """Returns the activation that goes on."""
        raise NotImplementedError

    @property
    def in_control_flow(self) -> bool:
        """Whether the present call is traced apart from the pass, as a loop's body is."""
        return backend.trace_identity() != self._trace

    @contextlib.contextmanager
    def observing(self, *, layers: bool = True) -> Iterator[None]:
        before = self._symbolic, self._trace
        self._symbolic, self._trace = private.symbolic(), backend.trace_identity()
        token = _observer.set(self)
        try:
            with wrapped_keras() if layers else contextlib.nullcontext():
                yield
        finally:
            _observer.reset(token)
            self._symbolic, self._trace = before


_observer: contextvars.ContextVar[Observer | None] = contextvars.ContextVar("kx", default=None)


def current() -> Observer | None:
    """The observer at work, unless Keras has stepped aside to build a layer from shapes."""
    observer = _observer.get()
    return observer if observer is not None and observer._symbolic is private.symbolic() else None


def _observed(call: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(call)
    def wrapper(layer: keras.Layer, /, *args: Any, **kwargs: Any) -> Any:
        observer = current()
        if observer is None:
            return call(layer, *args, **kwargs)
        if observer.wants(key := ("input", id(layer))):
            if args:
                args = (visit(observer, key, args[0]), *args[1:])
            elif (first := next(iter(inspect.signature(layer.call).parameters), None)) in kwargs:
                kwargs[first] = visit(observer, key, kwargs[first])
        output = call(layer, *args, **kwargs)
        key = ("output", id(layer))
        return visit(observer, key, output) if observer.wants(key) else output

    return wrapper


def visit(observer: Observer, key: Key, activation: Any) -> Any:
    return activation if tensors.is_symbolic(activation) else observer.visit(key, activation)


def at_output(output: Any) -> Any:
    """Shows the observer the output of its model."""
    observer = current()
    assert observer is not None
    return observer.visit(MODEL_OUTPUT, output) if observer.wants(MODEL_OUTPUT) else output


_WRAPPERS = (
    (keras.Layer, "__call__", _observed),
    (private.activations, "softmax", logits.noting),
    (private.activations, "sigmoid", logits.noting),
)
_lock = threading.Lock()
_users = 0


@contextlib.contextmanager
def wrapped_keras() -> Iterator[None]:
    """Keeps the wrappers in place. The last thread to leave takes them away."""
    global _users
    with _lock:
        if _users == 0:
            for owner, name, wrap in _WRAPPERS:
                setattr(owner, name, wrap(getattr(owner, name)))
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if _users == 0:
                for owner, name, _ in _WRAPPERS:
                    setattr(owner, name, getattr(owner, name).__wrapped__)
