"""Which graph is being traced, and the errors that a running one reports."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from keras_extgrad.compat import tensorflow as private_tf
from keras_extgrad.values.types import Tensor

from .. import errors

_TAG = "keras_extgrad: "

# Where the message of a `check` is to have its one value, which would otherwise follow it.
SLOT = "<value>"

under_xla = private_tf.under_xla


def current() -> tf.Graph | None:
    return None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()


def enclosing() -> Iterator[Any]:
    """The graph that is being traced, and those that it is traced inside."""
    graph: Any = current()
    while graph is not None:
        yield graph
        outer = getattr(graph, "outer_graph", None)
        graph = outer if getattr(outer, "building_function", False) else None


def entering(graph: tf.Graph | None) -> contextlib.AbstractContextManager[Any]:
    """A context that adds operations to `graph`, which encloses the current one."""
    if current() is graph:
        return contextlib.nullcontext()
    return tf.init_scope() if graph is None else graph.as_default()


def in_function(outer: tf.Graph | None) -> bool:
    """Whether a `tf.function` that was called from `outer` is being traced."""
    graph: Any = current()
    while graph is not outer and getattr(graph, "is_control_flow_graph", False):
        graph = graph.outer_graph if graph.outer_graph.building_function else None
    return graph is not outer and graph is not None


@contextlib.contextmanager
def keeping_effects() -> Iterator[None]:
    """Makes sums and checks run in the backward graph of a `tf.function`, which prunes them."""
    graph: Any = current()
    before = graph.num_operations() if private_tf.is_backward_graph(graph) else None
    yield
    for op in () if before is None else graph.get_operations()[before:]:
        if op.type in ("Assert", "AssignVariableOp"):
            graph.control_outputs.append(op)


@contextlib.contextmanager
def keeping_order() -> Iterator[None]:
    """Keeps a weight from being updated before the backward pass has read it.

    A derivative such as that of `tf.recompute_grad` reads weights anew, and sends all its results
    through one IdentityN. The graph optimiser drops the edges from those readings to the updates,
    since the node implies them, and would then drop the node.
    """
    graph: Any = current()
    before = None if graph is None else graph.num_operations()
    yield
    for op in () if before is None else graph.get_operations()[before:]:
        if op.type == "IdentityN":
            private_tf.keep_in_graph(op)


def effects() -> list[tf.Operation]:
    """The operations so far that run for their effect. A graph orders them only by variable."""
    graph: Any = current()
    return list(filter(private_tf.has_effect, graph.get_operations()))


def check(condition: Tensor, message: str, *values: Tensor) -> tf.Operation:
    return tf.raw_ops.Assert(condition=condition, data=[_TAG + message, *values], summarize=16)


@contextlib.contextmanager
def as_raised() -> Iterator[None]:
    """Turns a graph's report of a failed check or host call back into the error that it was."""
    try:
        with errors.as_raised():
            yield
    except tf.errors.InvalidArgumentError as error:
        found = re.search(rf"assertion failed: \[{_TAG}(.*?)\]((?: \[[\d ]*\])*)\n", f"{error}\n")
        if found is None:
            raise
        message, values = re.sub(r"\\(['\"])", r"\1", found[1]), found[2]
        is_inside = SLOT in message
        message = message.replace(SLOT, values.strip(" []")) if is_inside else message + values
        raise ValueError(message) from None
