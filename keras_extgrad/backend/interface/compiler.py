"""Compilation, and what has to work inside compiled code."""

import contextlib
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import keras
from keras import ops

from keras_extgrad.values.types import Same, Tensor, Tensors

from .. import errors

_Function = TypeVar("_Function", bound=Callable[..., Any])


class Compiler:
    """Compilation, and the control flow, checks and host calls that have to survive it."""

    # Whether `compile` does anything.
    compiles = False

    # Whether a trace takes a variable for a constant, unless a stateless scope gives its value.
    freezes_variables = False

    # Whether a recurrent layer calls its cell once ahead of its loop, to learn the shapes.
    tries_cells = True

    # Whether a step compiled with `jit_compile=True` can call back into Python.
    jit_calls_host = True

    # Whether `fold` beats a compiled call for each turn. XLA's convolutions on a CPU take twice as
    # long in a loop.
    loops_are_fast = False

    def compile(self, function: Callable[..., Same]) -> Callable[..., Same]:
        """Compiles a function of nested tensors, which may read and assign Keras variables.

        A pullback may be the first of its results, and be passed once or more as the first
        argument of another compiled function.
        """
        return function

    def opaque(self, function: _Function) -> _Function:
        """Hides `function` from a compiler that interprets its Python, and may get it wrong."""
        return function

    def plain(self, function: _Function) -> _Function:
        """Protects `function`, and what it calls, from having its source rewritten by a tracer."""
        return function

    def tracing(self) -> bool:
        """Whether operations are being recorded for later, instead of run."""
        return False

    def is_pure(self) -> bool:
        """Whether what is being traced depends on nothing but tensors, variables and host calls."""
        return False

    def trace_identity(self) -> Any:
        """A value that compares unequal inside and outside a place that no tensor can leave.

        Those are compiled functions and control flow, and some backends' derivatives.
        """
        return None

    # Gives the compiled functions and control flow that are being traced, the innermost first.
    graphs: Callable[[], list[Any]] = staticmethod(list)

    def traces_loops(self) -> bool:
        """Whether the body of a loop that starts now is traced once, instead of run each time."""
        return self.tracing()

    def set_version(self, version: Hashable) -> None:
        """Makes every compiled function keep a trace for each version. The first is `None`."""

    def in_variant(self, variant: Hashable) -> AbstractContextManager[Any]:
        """A context in which compiled functions have other traces of the present version."""
        return contextlib.nullcontext()

    def rehearsing(self) -> AbstractContextManager[Any]:
        """The context of a trace that is thrown away, and that no later one may reuse."""
        return contextlib.nullcontext()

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

    def or_zeros(self, condition: Tensor, function: Callable[[], Same]) -> Same:
        """The result of `function`, or zeros like it. Only shapes that a trace leaves open ask."""
        raise NotImplementedError

    def fold(
        self,
        function: Callable[[Tensor, Tensors], tuple[Tensors, Tensors]],
        span: tuple[Any, Any],
        carried: Tensors,
        like: Tensors,
    ) -> tuple[Tensors, Tensors]:
        """A loop over the indices in `span` whose body is traced once. It is not differentiated.

        `function(index, carried)` gives what is carried next, and tensors `like` these but for
        their rows. The result is what was carried last, and the rows of all turns.
        """
        raise NotImplementedError

    def can_fold(self, *, equal_rows: bool) -> bool:
        """Whether `fold` works here, if its turns give as many rows each, or if they need not."""
        return False

    def can_raise(self) -> bool:
        """Whether the code being run or traced can stop with an error."""
        return not self.tracing()

    def asserting(
        self,
        faults: dict[str, Tensor],
        step: Callable[[], Tensor] | None = None,
        *,
        waits: bool = False,
    ) -> AbstractContextManager[Any]:
        """Raises the message of the first fault that is not zero, ahead of all that it encloses.

        If `step` is given, the error ends with the number that it returns. With `waits`, a graph
        first completes the assignments and host calls so far, which an error would cancel.
        """
        for message, fault in faults.items():
            if fault:
                number = None if step is None else int(ops.add(step(), 0))  # It reads a variable.
                raise ValueError(message if number is None else errors.at_step(message, number))
        return contextlib.nullcontext()

    def match_shape(
        self, value: Tensor, like: Tensor, message: str
    ) -> tuple[Tensor, Tensor | None]:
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
