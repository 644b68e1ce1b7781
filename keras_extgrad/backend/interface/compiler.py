"""Compilation, and the control flow, checks and host calls that have to survive it."""

import contextlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import keras

from keras_extgrad.values.types import Nested, Tensor, Tensors

_Function = TypeVar("_Function", bound=Callable[..., Any])


class Compiler:
    # Whether `compile` does anything.
    compiles = False

    # Whether a step compiled with `jit_compile=True` can call back into Python.
    jit_calls_host = True

    def compile(self, function: Callable[..., Nested]) -> Callable[..., Nested]:
        """Compiles a function of nested tensors, which may read and assign Keras variables.

        A pullback may be the first of its results, and be passed once or more as the first
        argument of another compiled function.
        """
        return function

    def plain(self, function: _Function) -> _Function:
        """Protects `function`, and what it calls, from having its source rewritten by a tracer."""
        return function

    def tracing(self) -> bool:
        """Whether operations are being recorded for later, instead of run."""
        return False

    def trace_identity(self) -> Any:
        """A value that compares unequal inside compiled control flow and outside it."""
        return None

    def this_trace(self) -> Callable[[], AbstractContextManager[Any]]:
        """Makes contexts that lead back from compiled control flow to the code running now."""
        return contextlib.nullcontext

    def outside_trace(self) -> AbstractContextManager[Any]:
        """A context in which variables can be made while a step is being traced."""
        return contextlib.nullcontext()

    def after(self, values: Tensors, earlier: Tensors) -> Tensors:
        """Returns `values` such that nothing is computed from them before `earlier` is ready."""
        return values

    def when(self, condition: Tensor, function: Callable[[], None]) -> None:
        """Runs `function`, with its assignments and host calls, only if `condition` holds."""
        if condition:
            function()

    def or_zeros(self, condition: Tensor, function: Callable[[], Nested]) -> Nested:
        """The result of `function`, or zeros like it. Only shapes that a trace leaves open ask."""
        raise NotImplementedError

    def can_raise(self) -> bool:
        """Whether the code being run or traced can stop with an error."""
        return not self.tracing()

    def asserting(self, faults: dict[str, Tensor]) -> AbstractContextManager[Any]:
        """Raises the message of the first fault that is not zero, ahead of all that it encloses."""
        for message, fault in faults.items():
            if fault:
                raise ValueError(message)
        return contextlib.nullcontext()

    def match_shape(self, value: Tensor, like: Tensor, message: str) -> tuple[Tensor, Tensor]:
        """Checks the sizes that a trace leaves open. Returns `value`, and a fault or `None`."""
        return value, None

    def host_call(
        self,
        function: Callable[[Tensors], Tensors],
        arguments: Tensors,
        specs: list[keras.KerasTensor],
    ) -> Tensors:
        """Calls `function` on NumPy arrays each time that the surrounding code runs.

        A replica that has no rows gets zeros instead.
        """
        results = function([keras.ops.convert_to_numpy(argument) for argument in arguments])
        pairs = zip(results, specs, strict=True)
        return [keras.ops.convert_to_tensor(result, spec.dtype) for result, spec in pairs]
