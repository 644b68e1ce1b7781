"""Scopes for a backend whose variables are objects that graphs and tapes know by identity."""

import contextlib
import contextvars
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from keras_extgrad.compat import keras as private
from keras_extgrad.compat import patches
from keras_extgrad.compat import tensorflow as private_tf
from keras_extgrad.values import state
from keras_extgrad.values.types import Tensor

from .. import interface
from . import graph


class ForwardScope(interface.ForwardScope):
    """Leaves the real variable to graphs that outlive the pass, or that a value cannot leave."""

    def __init__(self, values: Iterable[tuple[keras.Variable, Tensor]] = ()) -> None:
        patches.make("derivative")
        # A variable that stands for itself may still read otherwise in an enclosing scope.
        super().__init__(pair for pair in values if pair[1] is not private.stored_value(pair[0]))
        self._graph = graph.current()

    def get_current_value(self, variable: keras.Variable) -> Tensor:
        if not graph.in_function(self._graph):
            return super().get_current_value(variable)
        if id(variable) in self.updates:
            raise ValueError(
                f"Variable '{variable.path}' is read inside a `tf.function`, in a pass that has "
                "assigned it outside, and the function would see its old value. Pass the variable "
                "to the function as a tensor, or leave out `tf.function`."
            )
        return private.stored_value(variable)

    def add_update(self, update: tuple[keras.Variable, Tensor]) -> None:
        variable, value = update
        stored = private.stored_value(variable)
        if graph.current() is self._graph or stored is None:
            return super().add_update(update)
        if self.get_current_value(variable) is not stored and not private.symbolic():
            raise ValueError(
                f"Variable '{variable.path}' is assigned inside graph control flow, in a pass that "
                "also assigns it outside or recomputes it. Assign it outside the control flow, "
                "with `keras.ops.where` to choose the value."
            )
        _assigned_apart[id(variable)] = variable
        _note_before.get()(variable)
        stored.assign(value)


# The variables that a pass has assigned at once. A `tf.function` does so again without its Python.
_assigned_apart = weakref.WeakValueDictionary[int, keras.Variable]()

_note_before = contextvars.ContextVar[Callable[[keras.Variable], None]](
    "note_before", default=lambda variable: None
)


@contextlib.contextmanager
def postponing(model: keras.Model) -> Iterator[state.Updates]:
    """Puts back what a `ForwardScope` had to assign at once, inside `tf.cond` and its like."""
    outer, before, updates = graph.current(), state.Updates(), state.Updates()

    def note(variable: keras.Variable) -> None:
        if id(variable) not in before and not private.symbolic():
            with graph.entering(outer):  # The control flow is added to that graph after this.
                before[id(variable)] = variable, tf.identity(private.stored_value(variable))

    for variable in model.variables if _assigned_apart else ():
        if id(variable) in _assigned_apart:
            note(variable)
    token = _note_before.set(note)
    try:
        yield updates
    finally:
        _note_before.reset(token)
        for key, (variable, value) in before.items():
            updates[key] = variable, tf.identity(private.stored_value(variable))
            private.stored_value(variable).assign(value)


class Rewound(state.Rewound):
    """Gives the held value of a `direct` variable, but its gradient to the variable itself.

    `tf.custom_gradient` and `keras.remat` see the variables that a function reads from its closure,
    and would miss a tensor in the place of one.
    """

    def __init__(self, held: state.Values, direct: Sequence[keras.Variable]) -> None:
        patches.make("derivative")
        super().__init__(held)
        self.direct, self._graph = set(map(id, direct)), graph.current()

    def get_current_value(self, variable: keras.Variable) -> Tensor:
        value = super().get_current_value(variable)
        if id(variable) not in self.direct or id(variable) not in self.state_mapping:
            return value
        stored = private.stored_value(variable)
        with graph.entering(self._graph):
            private_tf.variable_accessed(stored)
            with private_tf.stop_recording():
                value = tf.identity(value)
            private_tf.record_operation("Rewound", [value], [stored.handle], lambda g: [g])
        return value


def source(variable: keras.Variable) -> Tensor:
    scope = private.stateless_scope()
    while isinstance(scope, state.Scope) and not scope.decides(variable):
        scope = scope.parent
    if isinstance(scope, Rewound) and id(variable) in scope.direct:
        return private.stored_value(variable)
    return state.current(variable)


@patches.wrapper_for("conv")
def _reading_first(conv: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Reads the kernel outside the `tf.function` in which Keras runs some convolutions.

    Those are the grouped ones, and on a CPU those with channels first.
    """

    @functools.wraps(conv)
    def wrapper(inputs: Tensor, kernel: Any, *args: Any, **kwargs: Any) -> Tensor:
        if isinstance(kernel, keras.Variable) and isinstance(
            private.stateless_scope(), state.Scope
        ):
            kernel = tf.convert_to_tensor(kernel)
        return conv(inputs, kernel, *args, **kwargs)

    return wrapper
