"""Compilation with `jax.jit`."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.extend
import keras
from jax.experimental import io_callback

from keras_extgrad.values import state, structure
from keras_extgrad.values.types import Nested, Tensor, Tensors

from .. import errors, interface
from .autodiff import Pullback, explaining_leaks, tracing


def variables_used(function: Callable[..., Any], *args: Any) -> list[keras.Variable]:
    """Traces `function` without running it, which also makes the variables that it builds."""

    def rehearse(*args: Any) -> None:
        function(*args)

    with state.Tracking() as scope, explaining_leaks():
        jax.eval_shape(rehearse, *args)
    return list(scope.used.values())


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["pullback", "leaves"], meta_fields=["skeleton"]
)
@dataclasses.dataclass
class _Packed:
    """A nested value as a pytree that keeps masks, the order of dicts, and Python objects."""

    pullback: Pullback | None
    leaves: Tensors
    skeleton: structure.Skeleton

    @classmethod
    def of(cls, value: Nested) -> "_Packed":
        if isinstance(value, tuple) and value and isinstance(value[0], Pullback):
            return cls(value[0], *structure.flatten(value[1:]))
        return cls(None, *structure.flatten(value))

    def open(self) -> Nested:
        value = structure.unflatten(self.skeleton, self.leaves)
        return value if self.pullback is None else (self.pullback, *value)


class Compiler(interface.Compiler):
    compiles = True

    def compile(self, function: Callable[..., Nested]) -> Callable[..., Nested]:
        variables: dict[Hashable, list[keras.Variable]] = {}

        @functools.partial(jax.jit, static_argnums=0)
        def pure(key: Hashable, values: Tensors, arguments: _Packed) -> tuple[_Packed, _Packed]:
            with state.Scope(zip(variables[key], values, strict=True)) as scope:
                result = function(*arguments.open())
            return _Packed.of(result), _Packed.of(scope.updates)

        def compiled(*args: Any) -> Nested:
            arguments = _Packed.of(args)
            mailbox = arguments.pullback and arguments.pullback.mailbox
            key = (arguments.skeleton, structure.signature(arguments.leaves), mailbox)
            if key not in variables:
                variables[key] = variables_used(lambda packed: function(*packed.open()), arguments)
            with errors.as_raised(), explaining_leaks():
                values = [state.current(variable) for variable in variables[key]]
                result, updates = jax.block_until_ready(pure(key, values, arguments))
            state.commit(updates.open())
            return result.open()

        return compiled

    def tracing(self) -> bool:
        return tracing()

    def trace_identity(self) -> Any:
        return jax.extend.core.get_opaque_trace_state()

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
