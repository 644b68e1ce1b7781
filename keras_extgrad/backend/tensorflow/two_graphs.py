"""Compiles functions to graphs, also a forward and a backward pass as two separate ones.

`tf.function` under an eager tape would do the latter too, but lets nothing but gradients out of
the backward pass. Here the backward graph is traced inside the forward graph, so the tensors
that it captures are the ones that the forward graph has to return.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

import tensorflow as tf

from keras_extgrad.compat import tensorflow as private_tf
from keras_extgrad.values import structure
from keras_extgrad.values.types import Native, Tensors

from .autodiff import Pullback
from .graph import as_raised


@dataclasses.dataclass(eq=False)
class _Trace:
    """A function traced for one signature."""

    specs: list[tf.TypeSpec]
    concrete: Any = None
    skeleton: structure.Skeleton = ()
    is_placed: bool = False
    pullback: Pullback | None = None
    residuals: dict[Hashable, int] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass
class _Suspended:
    """A pullback between its two graphs."""

    trace: _Trace
    residuals: Tensors


def compile(function: Callable[..., Any]) -> Callable[..., Any]:
    latest: dict[Hashable, _Trace] = {}
    exact: dict[Hashable, _Trace] = {}

    def find(kind: Any, leaves: Tensors, skeleton: Any, forward: _Trace | None) -> _Trace:
        """Leaves open each dimension that has been seen to vary, which bounds retracing."""
        specs = [tf.type_spec_from_value(leaf) for leaf in leaves]
        kind = (kind, tuple((type(leaf), leaf.dtype, leaf.shape.rank) for leaf in leaves))
        if kind in latest:
            pairs = zip(latest[kind].specs, specs, strict=True)
            specs = [old.most_specific_common_supertype([new]) for old, new in pairs]
        if kind not in latest or specs != latest[kind].specs:
            latest[kind] = _trace(function, skeleton, specs, forward)
        return latest[kind]

    def compiled(*args: Any) -> Any:
        suspended = args[0] if args and isinstance(args[0], _Suspended) else None
        forward = suspended.trace if suspended else None
        leaves, skeleton = structure.flatten(args[1:] if suspended else args)
        leaves = [leaf if tf.is_tensor(leaf) else tf.convert_to_tensor(leaf) for leaf in leaves]
        key = (skeleton, forward, structure.signature(leaves))
        trace = exact.get(key)
        with private_tf.stop_recording() if trace else contextlib.nullcontext():
            trace = exact[key] = trace or find((skeleton, forward), leaves, skeleton, forward)
            results, residuals = _run(trace, leaves, suspended)
            results = list(map(_where_it_is, results)) if trace.is_placed else results
        result = structure.unflatten(trace.skeleton, results)
        return result if trace.pullback is None else (_Suspended(trace, residuals), *result)

    return compiled


def _trace(
    function: Callable[..., Any], skeleton: Any, specs: list[tf.TypeSpec], forward: _Trace | None
) -> _Trace:
    trace = _Trace(specs)

    def flat(*leaves: Any) -> tuple[Tensors, Tensors]:
        args = structure.unflatten(skeleton, leaves)
        result = function(forward.pullback, *args) if forward else function(*args)
        residuals: list[Native] = []
        if isinstance(result, tuple) and result and isinstance(result[0], Pullback):
            trace.pullback, result = result[0], result[1:]
            residuals = _residuals(trace.pullback)
            trace.residuals = {tensor.ref(): index for index, tensor in enumerate(residuals)}
        results, trace.skeleton = structure.flatten(result)
        # TensorFlow now adds an identity for each result, which would be on the default device.
        placing.enter_context(tf.compat.v1.get_default_graph().device(_beside_input))
        return results, residuals

    placing = contextlib.ExitStack()
    with forward.concrete.graph.as_default() if forward else contextlib.nullcontext():
        trace.concrete = tf.function(flat, autograph=False).get_concrete_function(*specs)
    trace.is_placed = any(output.device for output in trace.concrete.graph.outputs)
    return trace


def _beside_input(operation: tf.Operation) -> str:
    return operation.inputs[0].device if operation.type == "Identity" else operation.device


def _where_it_is(result: Any) -> Any:
    """The `device` of a function's result is that of the call, wherever its memory is."""
    if not isinstance(result, tf.Tensor) or result.device == result.backing_device:
        return result
    with tf.device(result.backing_device):
        return tf.identity(result)


def _residuals(pullback: Pullback) -> Tensors:
    """The tensors of the present graph that some backward pass may need."""
    rehearsal = tf.function(pullback.rehearse, autograph=False).get_concrete_function()
    found = [tensor for tensor in rehearsal.captured_inputs if tf.is_symbolic_tensor(tensor)]
    # A pass that reaches only some outputs of an operation makes zeros like the others.
    for operation in tf.compat.v1.get_default_graph().get_operations():
        if len(operation.outputs) > 1:
            found += [t for t in operation.outputs if not t.shape.is_fully_defined()]
    return list({tensor.ref(): tensor for tensor in found}.values())


def _run(trace: _Trace, leaves: Tensors, suspended: _Suspended | None) -> tuple[Tensors, Tensors]:
    captured = trace.concrete.captured_inputs
    if suspended:
        places = suspended.trace.residuals
        captured = [
            suspended.residuals[places[tensor.ref()]] if tf.is_symbolic_tensor(tensor) else tensor
            for tensor in captured
        ]
    arguments = tf.nest.flatten(leaves, expand_composites=True)
    with as_raised():
        return private_tf.call_with_captures(trace.concrete, arguments, captured)
