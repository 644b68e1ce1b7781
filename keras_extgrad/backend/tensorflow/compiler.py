"""Control flow, checks and host calls that work eagerly, in a graph and under XLA."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import keras
import numpy as np
import tensorflow as tf

from keras_extgrad.compat import tensorflow as private_tf
from keras_extgrad.values import structure
from keras_extgrad.values.types import Native, Same, Tensor, Tensors

from .. import errors, interface
from . import folding, graph, replicas, two_graphs, versions

_Function = TypeVar("_Function", bound=Callable[..., Any])


class Compiler(interface.Compiler):
    compiles = True
    loops_are_fast = True
    jit_calls_host = False

    def compile(self, function: Callable[..., Same]) -> Callable[..., Same]:
        return two_graphs.compile(function)

    def plain(self, function: _Function) -> _Function:
        return tf.autograph.experimental.do_not_convert(function)

    def tracing(self) -> bool:
        return not tf.executing_eagerly()

    def trace_identity(self) -> Any:
        return graph.current()

    def graphs(self) -> list[Any]:
        return list(map(weakref.ref, graph.enclosing()))

    def set_version(self, version: Hashable) -> None:
        versions.set_version(version)

    def in_variant(self, variant: Hashable) -> AbstractContextManager[Any]:
        return versions.in_variant(variant)

    def this_trace(self) -> Callable[[], AbstractContextManager[Any]]:
        return functools.partial(graph.entering, graph.current())

    @contextlib.contextmanager
    def outside_trace(self) -> Iterator[None]:
        # A `tf.function` that has seen a variable being made would trace itself a second time.
        def unseen(create: Callable[..., Any], **options: Any) -> Any:
            return create(**{**options, "experimental_enable_variable_lifting": False})

        with tf.init_scope(), tf.variable_creator_scope(unseen):
            yield

    def can_raise(self) -> bool:
        return not graph.under_xla()

    def after(self, values: Tensors, earlier: Tensors) -> Tensors:
        if not self.tracing():
            return values
        flat = tf.nest.flatten(values, expand_composites=True)
        if graph.under_xla():
            # XLA ignores control dependencies. The barrier of 2.18 takes no varying number of rows.
            earlier = [
                tf.reduce_sum(e.values) if isinstance(e, tf.IndexedSlices) else e for e in earlier
            ]
            earlier = tf.nest.flatten(earlier, expand_composites=True)
            flat = private_tf.optimization_barrier([*flat, *earlier])[: len(flat)]
        else:
            with tf.control_dependencies(tf.nest.flatten(earlier, expand_composites=True)):
                flat = [tf.identity(value) for value in flat]
        return tf.nest.pack_sequence_as(values, flat, expand_composites=True)

    def when(self, condition: Tensor, function: Callable[[], None]) -> None:
        if not self.tracing():
            return super().when(condition, function)
        tf.cond(condition, function, lambda: None)

    def or_zeros(self, condition: Tensor, function: Callable[[], Same]) -> Same:
        traced: list[Any] = []

        # tf.cond traces its first branch first.
        def compute() -> Tensors:
            traced[:] = structure.flatten(function())
            return tf.nest.flatten(traced[0], expand_composites=True)

        def zeros() -> Tensors:
            return [part for leaf in traced[0] for part in _zeros_like(leaf)]

        flat = tf.nest.flatten(tf.cond(condition, compute, zeros))
        leaves = tf.nest.pack_sequence_as(traced[0], flat, expand_composites=True)
        return structure.unflatten(traced[1], leaves)

    def fold(
        self,
        function: Callable[[Tensor, Tensors], tuple[Tensors, Tensors]],
        span: tuple[Any, Any],
        carried: Tensors,
        like: Tensors,
    ) -> tuple[Tensors, Tensors]:
        return folding.fold(self.plain(function), span, carried, like)

    def can_fold(self, *, equal_rows: bool) -> bool:
        return self.tracing() and (equal_rows or not graph.under_xla())

    def asserting(
        self,
        faults: dict[str, Tensor],
        step: Callable[[], Tensor] | None = None,
        *,
        waits: bool = False,
    ) -> AbstractContextManager[Any]:
        if not self.tracing():
            return super().asserting(faults, step)
        earlier: list[tf.Operation] = graph.effects() if waits and faults else []
        values = [] if step is None else [tf.convert_to_tensor(step())]
        for message, fault in faults.items():
            message = message if step is None else errors.at_step(message, graph.SLOT)
            with tf.control_dependencies(earlier):
                earlier = [graph.check(tf.equal(fault, 0), message, *values)]
        return tf.control_dependencies(earlier)

    def match_shape(
        self, value: Tensor, like: Tensor, message: str
    ) -> tuple[Tensor, Tensor | None]:
        if _has_shape_of(value, like):
            return value, None
        shape, expected = tf.shape(value), tf.shape(like)
        if graph.under_xla():
            # XLA knows both shapes when it compiles, and refuses to subtract unequal ones.
            return tf.raw_ops.AddN(inputs=[value, tf.zeros(expected, value.dtype)]), None
        equal = tf.reduce_all(tf.equal(shape, expected))
        check = graph.check(equal, f"{message} The two shapes:", shape, expected)
        with tf.control_dependencies([check]):
            return tf.ensure_shape(value, like.shape), tf.identity(0.0)

    def host_call(
        self,
        function: Callable[[Tensors], Tensors],
        arguments: Tensors,
        specs: list[keras.KerasTensor],
    ) -> Tensors:
        if replicas.count() > 1:
            function = functools.partial(_unless_idle, function, specs)
        if not self.tracing():
            return super().host_call(function, arguments, specs)
        remembering = errors.remembering(function)
        results = tf.numpy_function(
            lambda *arrays: remembering(list(arrays)),
            [tf.stop_gradient(argument) for argument in arguments],
            [tf.as_dtype(spec.dtype) for spec in specs],
        )
        for result, spec in zip(results if specs else [], specs, strict=True):
            result.set_shape(spec.shape)
        return results if specs else []


def _unless_idle(
    function: Callable[[Tensors], Tensors], specs: list[keras.KerasTensor], arrays: Tensors
) -> Tensors:
    if not arrays or np.shape(arrays[0])[:1] != (0,):
        return function(arrays)
    return [np.zeros([n or 0 for n in s.shape], tf.as_dtype(s.dtype).as_numpy_dtype) for s in specs]


def _zeros_like(value: Tensor) -> Tensors:
    """Zeros for the components of `value`, of which they read nothing. An open axis is empty."""
    parts = tf.nest.flatten(value, expand_composites=True)
    shapes = [[size or 0 for size in part.shape] for part in parts]
    if isinstance(value, tf.RaggedTensor):
        shapes[1:] = [[size or 1] for [size] in shapes[1:]]  # Even no rows have one row split.
    return [tf.zeros(shape, part.dtype) for shape, part in zip(shapes, parts, strict=True)]


def _has_shape_of(value: Native, like: Tensor) -> bool:
    """Whether that is plain without running anything, as it is for `like` times a number."""
    if value.shape.is_fully_defined() and like.shape.is_fully_defined():
        return True
    while value is not like:
        if value.op.type not in ("AddV2", "Cast", "Identity", "Mul", "Neg", "RealDiv", "ZerosLike"):
            return False
        operands = [operand for operand in value.op.inputs if operand.shape.rank != 0]
        if len(operands) != 1:
            return False
        [value] = operands
    return True
