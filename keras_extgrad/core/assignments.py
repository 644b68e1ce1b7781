"""What the forward pass of `gradients` would have changed. It waits for `apply_gradients`."""

from typing import NamedTuple

import keras
from keras import ops

from keras_extgrad import backend
from keras_extgrad.compat import keras as private
from keras_extgrad.core import dry_run
from keras_extgrad.values import state, tensors
from keras_extgrad.values.types import MaybeTensor, Tensor


class Assignment(NamedTuple):
    """It is made only if the variable is still as the pass found it, so once and never backwards.

    Attributes:
        variable: What is assigned.
        before: Its value ahead of the pass.
        after: Its new value.
        passes: How many passes `after` is the mean of.
    """

    variable: keras.Variable
    before: Tensor
    after: Tensor
    passes: Tensor

    @property
    def is_due(self) -> Tensor:
        return ops.all(ops.equal(self.before, _now(self.variable)))

    @property
    def value(self) -> Tensor:
        """What the variable is to hold from now on."""
        return ops.where(self.is_due, self.after, _now(self.variable))


# By the `id` of the variable.
Assignments = dict[int, Assignment]


def of(updates: state.Updates) -> Assignments:
    """Those of one pass that has just ended."""
    if any(private.stored_value(variable) is None for variable, _ in updates.values()):
        dry_run.initialize_variables()  # The global seed generator is made at its first use.
    one: MaybeTensor = tensors.scalar(1) if updates else None
    return {key: Assignment(v, ops.copy(_now(v)), new, one) for key, (v, new) in updates.items()}


def add(a: Assignments, b: Assignments) -> Assignments:
    """Those of a sum of `Gradients`. Statistics are averaged, and seeds move past both."""
    return a | b | {key: _mean(a[key], b[key]) for key in a.keys() & b.keys()}


def _mean(a: Assignment, b: Assignment) -> Assignment:
    first, second = (ops.where(one.is_due, one.passes, 0) for one in (a, b))
    if tensors.is_float(a.after):
        share = tensors.cast(ops.divide_no_nan(second, first + second), tensors.dtype_of(a.after))
        after = (start := a.value) + share * (b.value - start)
    else:
        after = ops.where(ops.greater(b.value, a.value), b.value, a.value)
    return Assignment(a.variable, ops.copy(_now(a.variable)), after, first + second)


def due(assignments: Assignments) -> state.Updates:
    return {key: (one.variable, one.value) for key, one in assignments.items()}


def _now(variable: keras.Variable) -> Tensor:
    return backend.values.hold(state.current(variable), copy=False)
