"""Shows an observer the activation at every site that a forward pass reaches.

Keras has no hook around a layer's call. So `Layer.__call__` is wrapped, once, when this module is
imported. The wrapper lets a call straight through unless its thread has an observer at work. It is
never taken away, because other code may have wrapped it in its turn.
"""

import abc
import contextlib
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
from keras_extgrad.values.types import Nested, Tensor


class Observer(abc.ABC):
    """Watches one forward pass of one model.

    Attributes:
        recording: Whether a backward pass may follow.
        saw_layers: Whether any layer's call has come through the wrapper.
    """

    recording = saw_layers = False

    def __init__(self, model: keras.Model) -> None:
        self.model = model
        self._symbolic, self._trace = private.symbolic(), backend.compiler.trace_identity()

    @abc.abstractmethod
    def wants(self, key: Key) -> bool: ...

    @abc.abstractmethod
    def visit(self, key: Key, activation: Nested) -> Nested:
        """Returns the activation that goes on."""

    @property
    def in_control_flow(self) -> bool:
        """Whether the present call is traced apart from the pass, as a loop's body is."""
        return backend.compiler.trace_identity() != self._trace

    @contextlib.contextmanager
    def observing(self) -> Iterator[None]:
        self._symbolic, self._trace = private.symbolic(), backend.compiler.trace_identity()
        outer, _thread.observer = _thread.observer, self
        try:
            yield
        finally:
            _thread.observer = outer


class _Thread(threading.local):
    observer: Observer | None = None


_thread = _Thread()


def current() -> Observer | None:
    """The observer at work, unless Keras has stepped aside to build a layer from shapes."""
    observer = _thread.observer
    return observer if observer is not None and observer._symbolic is private.symbolic() else None


def at_output(output: Nested) -> Nested:
    """Shows the observer the output of its model."""
    observer = current()
    assert observer is not None
    return observer.visit(MODEL_OUTPUT, output) if observer.wants(MODEL_OUTPUT) else output


def check_in_place(observer: Observer) -> None:
    """Raises if `observer` saw nothing of a pass, since someone has taken the wrapper away."""
    if not observer.saw_layers:
        keras.Layer.__call__ = _observed(keras.Layer.__call__)
        raise RuntimeError(
            f"The hooks of model '{observer.model.name}' did not run: other code has put back a "
            "`keras.Layer.__call__` from before keras_extgrad wrapped it. It is wrapped again now, "
            "so repeat the call. To avoid this, use keras_extgrad once before that code runs."
        )


def _observed(call: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(call)
    def wrapper(layer: keras.Layer, /, *args: Any, **kwargs: Any) -> Any:
        observer = current()
        if observer is None:
            return call(layer, *args, **kwargs)
        observer.saw_layers = True
        if observer.wants(key := ("input", id(layer))):
            if args:
                args = (_visit(observer, key, args[0]), *args[1:])
            elif (first := next(iter(inspect.signature(layer.call).parameters), None)) in kwargs:
                kwargs[first] = _visit(observer, key, kwargs[first])
        output = call(layer, *args, **kwargs)
        key = ("output", id(layer))
        return _visit(observer, key, output) if observer.wants(key) else output

    return wrapper


def _visit(observer: Observer, key: Key, activation: Nested) -> Nested:
    return activation if tensors.is_symbolic(activation) else observer.visit(key, activation)


def _noting_logits(activation: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Wraps softmax or sigmoid. Keras notes the logits of only some calls, and never the axis."""

    @functools.wraps(activation)
    def wrapper(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        output = activation(x, *args, **kwargs)
        if _thread.observer is not None:
            logits.note(output, x, lambda z: activation(z, *args, **kwargs))
        return output

    return wrapper


keras.Layer.__call__ = _observed(keras.Layer.__call__)
private.activations.softmax = _noting_logits(private.activations.softmax)
private.activations.sigmoid = _noting_logits(private.activations.sigmoid)
