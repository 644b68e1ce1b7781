"""Compilation with `jax.jit`."""

import functools
import itertools
import weakref
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.extend
import keras
from jax.experimental import io_callback

from keras_extgrad.compat import jax as private_jax
from keras_extgrad.values import state, structure
from keras_extgrad.values.types import Nested, Same, Tensor, Tensors

from .. import errors, interface
from .autodiff import Pullback, explaining_leaks, tracing

# JAX keeps a function's trace, with the weights that it read from its closure, as long as the
# function lives. In this context it keeps them apart.
_rehearsal, _rehearsals = jax.make_user_context(), itertools.count()
_version, _variant = jax.make_user_context(), jax.make_user_context()


def variables_used(function: Callable[..., Any], *args: Any) -> list[keras.Variable]:
    """Traces `function` without running it, which also makes the variables that it builds."""

    def rehearse(*args: Any) -> None:
        function(*args)

    with state.Tracking() as scope, explaining_leaks(), _rehearsal(next(_rehearsals)):
        jax.eval_shape(rehearse, *args)
    return list(scope.used.values())


# All of a nested value but its arrays: the structure of its pullback, if any, and of the rest.
# Unlike a pytree's, this keeps masks, the order of dicts, and Python objects.
_Layout = tuple[Any, structure.Skeleton]


def _pack(value: Nested) -> tuple[tuple[Tensors, Tensors], _Layout]:
    has_pullback = isinstance(value, tuple) and value and isinstance(value[0], Pullback)
    residuals, pullback = jax.tree.flatten(value[0]) if has_pullback else ([], None)
    leaves, skeleton = structure.flatten(value[1:] if has_pullback else value)
    return (residuals, leaves), (pullback, skeleton)


def _unpack(arrays: tuple[Tensors, Tensors], layout: _Layout) -> Any:
    value = structure.unflatten(layout[1], arrays[1])
    return value if layout[0] is None else (layout[0].unflatten(arrays[0]), *value)


class Compiler(interface.Compiler):
    compiles = freezes_variables = True
    tries_cells = False

    def compile(self, function: Callable[..., Same]) -> Callable[..., Same]:
        # JAX gets only a number for each layout. Its caches would keep one's objects alive.
        numbers: dict[Hashable, int] = {}
        inputs: list[tuple[_Layout, list[keras.Variable]]] = []
        outputs: list[tuple[_Layout, _Layout]] = []
        waits: dict[int, bool] = {}

        @functools.partial(jax.jit, static_argnums=0)
        def pure(number: int, values: Tensors, arrays: Any) -> dict[int, Any]:
            layout, variables = inputs[number]
            with state.Scope(zip(variables, values, strict=True)) as scope:
                result = _pack(function(*_unpack(arrays, layout)))
            updates = _pack(scope.updates)
            outputs.append((result[1], updates[1]))
            return {len(outputs) - 1: (result[0], updates[0])}

        def compiled(*args: Any) -> Same:
            arrays, layout = _pack(args)
            key = layout, structure.signature(arrays[1])
            if key not in numbers:
                used = variables_used(lambda arrays: function(*_unpack(arrays, layout)), arrays)
                numbers[key] = len(inputs)
                inputs.append((layout, used))
            number = numbers[key]
            with errors.as_raised(), explaining_leaks():
                values = [state.current(variable) for variable in inputs[number][1]]
                if number not in waits:
                    waits[number] = bool(pure.trace(number, values, arrays).jaxpr.effects)
                results = pure(number, values, arrays)
                # An error in a host call shows only when the results are waited for.
                results = jax.block_until_ready(results) if waits[number] else results
            [(number, found)] = results.items()
            result, updates = map(_unpack, found, outputs[number])
            state.commit(updates)
            return result

        return compiled

    def tracing(self) -> bool:
        return tracing()

    def is_pure(self) -> bool:
        return tracing()

    def trace_identity(self) -> Any:
        return jax.extend.core.get_opaque_trace_state()

    def graphs(self) -> list[Any]:
        found, trace = [], jax.extend.core.find_top_trace(())
        while trace is not None:
            if private_jax.is_compiling(trace):
                found.append(weakref.ref(trace))
            trace = getattr(trace, "parent_trace", None)
        return found

    def traces_loops(self) -> bool:
        return not jax.config.jax_disable_jit

    def set_version(self, version: Hashable) -> None:
        _version.set_global(version)

    def in_variant(self, variant: Hashable) -> AbstractContextManager[Any]:
        return _variant(variant)

    def rehearsing(self) -> AbstractContextManager[Any]:
        return _rehearsal(next(_rehearsals))

    def outside_trace(self) -> AbstractContextManager[Any]:
        return jax.ensure_compile_time_eval()

    def after(self, values: Tensors, earlier: Tensors) -> Tensors:
        return jax.lax.optimization_barrier((values, earlier))[0]

    def when(self, condition: Tensor, function: Callable[[], None]) -> None:
        if not tracing():
            return super().when(condition, function)
        scope = state.Scope()

        def branch() -> Tensors:
            with scope:
                function()
            return [value for _, value in scope.updates.values()]

        traced = jax.extend.core.jaxpr_as_fun(jax.make_jaxpr(branch)())
        variables = [variable for variable, _ in scope.updates.values()]
        values = jax.lax.cond(condition, traced, lambda: [state.current(v) for v in variables])
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value)

    def fold(
        self,
        function: Callable[[Tensor, Tensors], tuple[Tensors, Tensors]],
        span: tuple[Any, Any],
        carried: Tensors,
        like: Tensors,
    ) -> tuple[Tensors, Tensors]:
        indices = jax.numpy.arange(*span, dtype="int32")
        carried, stacks = jax.lax.scan(lambda old, index: function(index, old), carried, indices)
        return carried, [
            stack.reshape(len(stack) * stack.shape[1], *stack.shape[2:]) for stack in stacks
        ]

    def can_fold(self, *, equal_rows: bool) -> bool:
        return equal_rows and bool(self.graphs())

    def host_call(
        self,
        function: Callable[[Tensors], Tensors],
        arguments: Tensors,
        specs: list[keras.KerasTensor],
    ) -> Tensors:
        arguments = jax.lax.stop_gradient(arguments)
        if not tracing():
            return super().host_call(function, arguments, specs)
        shapes = [jax.ShapeDtypeStruct(spec.shape, spec.dtype) for spec in specs]
        return io_callback(errors.remembering(function), shapes, arguments)
