"""Runs a model without effect: on the specification of its inputs, or on real or made-up rows."""

import concurrent.futures
import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import keras
import numpy as np
from keras import ops

from keras_extgrad import backend
from keras_extgrad.compat import keras as private
from keras_extgrad.values import state, structure, tensors
from keras_extgrad.values.types import Nested, Tensor

# What an open dimension is tried as. Sizes that follow it differ between the two trials.
_TRIAL_SIZES = (32, 64)
OPEN_SIZE = _TRIAL_SIZES[0]

_Result = TypeVar("_Result")


@contextlib.contextmanager
def without_effect(model: keras.Model) -> Iterator[None]:
    """A context that takes back what no scope can hold back, such as the backend's random state.

    Assignments to Keras's variables wait in the scope of a forward pass, and are dropped with it.
    """
    with backend.autodiff.withholding(model), backend.autodiff.postponing(model):
        yield


def in_new_thread(function: Callable[[], _Result]) -> _Result:
    """`function()`, outside whatever trace, tape, scope or replica the caller is in."""
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def stand_ins(variables: list[keras.Variable], *, for_zeros: bool = False) -> state.Values:
    """Values for the variables that a `fit` on JAX has taken over, and maybe for those of zeros."""
    random = np.random.default_rng(0)

    def is_blank(variable: keras.Variable) -> bool:
        value = private.stored_value(variable)
        return value is None or (for_zeros and not ops.any(ops.not_equal(value, 0)))

    def value(variable: keras.Variable) -> Tensor:
        values = random.normal(0, 0.1, variable.shape) if variable.trainable else 1
        return tensors.cast(np.full(variable.shape, values), variable.dtype)

    return [(variable, value(variable)) for variable in variables if is_blank(variable)]


def output_spec(function: Callable[[Any], Nested], inputs: Nested, values: Nested = None) -> Any:
    """The specification of `function(x)`, for any `x` that fits `inputs`. No variable changes.

    The function is traced where it can be. One that needs sizes or values is run, on the
    `values` of a real batch if there are any.
    """
    outer = private.stateless_scope()
    specs, skeleton = structure.flatten(inputs)
    trials: list[tuple[list[keras.KerasTensor], structure.Skeleton]] = []

    def trial(*leaves: Tensor) -> list[Any]:
        scope = backend.autodiff.scope()
        scope.parent = outer
        with scope:
            x = structure.unflatten(skeleton, map(backend.values.from_dense, leaves, specs))
            results, nesting = structure.flatten(function(x))
        trials.append((list(map(tensors.spec_of, results)), nesting))
        return []

    with private.isolated(), backend.autodiff.random_state()():
        try:
            with keras.StatelessScope(initialize_variables=False), backend.compiler.rehearsing():
                _trace_or_run(trial, specs, structure.flatten(values)[0])
        finally:
            initialize_variables()
    nesting = trials[-1][1]
    columns = zip(*(found for found, same in trials if same == nesting), strict=True)
    return structure.unflatten(nesting, [_common(column) for column in columns])


def initialize_variables() -> None:
    """Gives the variables that were made in a stateless scope their values, outside any trace."""
    with backend.compiler.outside_trace(), private.isolated(), keras.StatelessScope():
        pass  # Leaving the outermost scope does it.


def _trace_or_run(
    trial: Callable[..., Any], specs: list[keras.KerasTensor], values: list[Tensor]
) -> None:
    with contextlib.suppress(Exception):
        private.compute_output_spec(trial, *specs)
        return
    is_real = values and not backend.compiler.tracing() and not tensors.is_symbolic(values)
    with backend.compiler.outside_trace(), private.SymbolicScope():
        if is_real and len(values) == len(specs):
            trial(*map(ops.convert_to_tensor, map(backend.autodiff.release, values)))
            return
        is_open = any(None in spec.shape for spec in specs)
        for size in _TRIAL_SIZES if is_open else _TRIAL_SIZES[:1]:
            # Ones, like Keras's own trials: a length or a count of zero would be no valid input.
            trial(*(_ones(spec, size) for spec in specs))


def _ones(spec: keras.KerasTensor, size: int) -> Tensor:
    shape = [n or (size if axis else size // 16) for axis, n in enumerate(spec.shape)]
    is_number = spec.dtype != "string"
    return ops.ones(shape, spec.dtype) if is_number else ops.zeros(shape, spec.dtype)


def _common(specs: tuple[keras.KerasTensor, ...]) -> keras.KerasTensor:
    sizes = zip(*(spec.shape for spec in specs), strict=False)
    return tensors.reshaped(specs[0], tuple(n[0] if len(set(n)) == 1 else None for n in sizes))
