"""Runs a function on the specification of its inputs, without changing anything."""

import contextlib
from collections.abc import Callable
from typing import Any

import keras

from keras_extgrad import backend
from keras_extgrad.compat import keras as private
from keras_extgrad.values import structure, tensors
from keras_extgrad.values.types import Nested, Tensor

# What an open dimension is tried as. Sizes that follow it differ between the two trials.
_TRIAL_SIZES = (32, 64)


def output_spec(
    function: Callable[[Nested], Nested], inputs: Nested, values: Nested = None
) -> Nested:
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
            trial(*map(keras.ops.convert_to_tensor, map(backend.autodiff.release, values)))
            return
        is_open = any(None in spec.shape for spec in specs)
        for size in _TRIAL_SIZES if is_open else _TRIAL_SIZES[:1]:
            # Ones, like Keras's own trials: a length or a count of zero would be no valid input.
            trial(*(_ones(spec, size) for spec in specs))


def _ones(spec: keras.KerasTensor, size: int) -> Tensor:
    shape = [n or (size if axis else size // 16) for axis, n in enumerate(spec.shape)]
    is_number = spec.dtype != "string"
    return keras.ops.ones(shape, spec.dtype) if is_number else keras.ops.zeros(shape, spec.dtype)


def _common(specs: tuple[keras.KerasTensor, ...]) -> keras.KerasTensor:
    sizes = zip(*(spec.shape for spec in specs), strict=False)
    return tensors.reshaped(specs[0], tuple(n[0] if len(set(n)) == 1 else None for n in sizes))
