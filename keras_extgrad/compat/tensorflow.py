"""Every private TensorFlow name that the package relies on, and its conventions for names.

`tests/compat/test_tensorflow.py` uses each on the installed TensorFlow.
"""

import contextlib
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import AbstractContextManager
from types import CodeType
from typing import Any

import tensorflow as tf
from tensorflow.compiler.tf2xla.ops import gen_xla_ops
from tensorflow.python.eager import context, record, tape
from tensorflow.python.eager.polymorphic_function import function_context
from tensorflow.python.framework import (
    auto_control_deps,
    auto_control_deps_utils,
    op_callbacks,
    ops,
)

from keras_extgrad.compat import code
from keras_extgrad.compat.keras import swapped

# Whether any tape is recording, and whether one is watching any of a list of tensors.
any_tape_records: Callable[[], bool] = record.could_possibly_record
any_tape_watches: Callable[[list[Any]], bool] = record.should_record_backprop
# Takes a name, outputs, inputs and a derivative, and puts them on the tapes as one operation.
record_operation = record.record_operation
stop_recording = record.stop_recording
# Tells the tapes that a variable has been read, and a context that lists such variables.
variable_accessed = tape.variable_accessed
VariableWatcher = record.VariableWatcher

optimization_barrier = gen_xla_ops.xla_optimization_barrier

# The `experimental_attributes` of a `tf.function` that its callers are to share, and not copy.
NOT_INLINED = {"_noinline": True}

# The code that is running while `tf.custom_gradient` or `tf.vectorized_map` calls its function.
replacers: frozenset[CodeType] = code.inside(tf.custom_gradient) | code.of(tf.vectorized_map)


def under_xla() -> bool:
    """Whether XLA will compile the graph that is being traced."""
    return not tf.executing_eagerly() and tf.__internal__.get_enclosing_xla_context() is not None


def is_backward_graph(graph: tf.Graph | None) -> bool:
    """Whether TensorFlow is tracing `graph` as the derivative of a `tf.function`."""
    return getattr(graph, "name", "").startswith("__backward")


@contextlib.contextmanager
def late_loop_derivatives() -> Iterator[None]:
    """A context in which a loop's derivative is traced when it is asked for, and to first order.

    Under a persistent tape, TensorFlow traces those of all orders in the forward pass, unless the
    graph's name says that it is doing so already.
    """
    graph = tf.compat.v1.get_default_graph()
    name, graph.name = graph.name, f"{graph.name}_cflow_gradient_wrapper"
    try:
        yield
    finally:
        graph.name = name


def keep_in_graph(operation: tf.Operation) -> None:
    """Forbids the graph optimiser to remove `operation`."""
    operation._set_attr("_grappler_do_not_remove", tf.compat.v1.AttrValue(b=True))


def has_effect(operation: tf.Operation) -> bool:
    """Whether a `tf.function` runs `operation` even if nothing uses its results."""
    is_read = operation.type in auto_control_deps_utils.RESOURCE_READ_OPS
    return auto_control_deps.op_is_stateful(operation) and not is_read


def written_resources(operation: tf.Operation) -> Iterable[tf.Tensor]:
    """The handles of the variables that `operation` may write to."""
    return auto_control_deps_utils.get_read_write_resource_inputs(operation)[1]


@contextlib.contextmanager
def reporting_operations(report: Callable[[str, Any, Any], None]) -> Iterator[None]:
    """A context that gives `report` the kind, the inputs and the outputs of each operation.

    The kind of a call of a `tf.function` is the function's name.
    """

    def callback(kind: Any, inputs: Any, _: Any, outputs: Any, *rest: Any, **named: Any) -> None:
        report(tf.compat.as_str(kind), inputs, outputs)

    op_callbacks.add_op_callback(callback)
    try:
        yield
    finally:
        op_callbacks.remove_op_callback(callback)


def function_nodes(name: str) -> Iterable[Any]:
    """The `NodeDef`s of the traced function `name`, or none if there is no such function."""
    known = context.context()
    return known.get_function_def(name).node_def if name and known.has_function(name) else ()


def call_with_captures(concrete: Any, arguments: list[Any], captures: list[Any]) -> Any:
    """Calls a concrete function with `captures` in the place of its `captured_inputs`."""
    return concrete._call_flat(arguments, captures)


def spec_in_replica(spec: Any) -> Any:
    """What one replica gets of an element of a dataset, which may be a distributed one."""
    return spec._value_specs[0] if hasattr(spec, "_value_specs") else spec


class _SingleReplica:
    """The `extended` of a strategy whose `num_replicas_in_sync` is 1."""

    _num_replicas_in_sync = 1

    def __init__(self, extended: Any) -> None:
        self.real = extended

    def __getattr__(self, name: str) -> Any:
        return getattr(self.real, name)


def counting_one_replica(strategy: tf.distribute.Strategy) -> AbstractContextManager[None]:
    """A context in which `strategy` says that it has one replica, and works as before."""
    return swapped(strategy, _extended=_SingleReplica(strategy.extended))


def counts_one_replica(strategy: tf.distribute.Strategy) -> bool:
    """Whether `strategy` is in the context of `counting_one_replica`."""
    return isinstance(strategy.extended, _SingleReplica)


def without_merge_calls(strategy: tf.distribute.Strategy) -> AbstractContextManager[None]:
    """Tells optimizers, as it does under XLA, that they need not leave a replica to update."""
    return swapped(strategy.extended, _use_merge_call=lambda: False)


def derivative_place(kind: str) -> tuple[dict[str, Any], str]:
    """Where TensorFlow keeps the derivative of a kind of operation."""
    return ops.gradient_registry._registry[kind], "type"


def trace_context_place() -> tuple[Any, str]:
    """Where the function is that gives all that a trace depends on, besides its arguments."""
    return function_context, "make_function_context"


def extended_trace_context(found: Any, extra: Hashable) -> Any:
    """A result of that function, with `extra` as one more thing that the trace depends on."""
    return found._replace(context=(found.context, extra))
