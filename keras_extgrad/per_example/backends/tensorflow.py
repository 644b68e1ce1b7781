"""Runs the rows in a vectorised graph or a loop, and undoes writes to `tf.Variable`s."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from keras_extgrad import backend
from keras_extgrad.backend.tensorflow import graph
from keras_extgrad.compat import tensorflow as private_tf
from keras_extgrad.values.types import Tensor, Tensors

from . import base


class Rows(base.Rows):
    def map_rows(self, function: Callable[[Tensors, Tensor], Tensors], batch: Tensors) -> Tensors:
        if not backend.compiler.tracing():
            return super().map_rows(function, batch)
        # The loop has to be told its results, so the function is first traced into a spare graph.
        plain = backend.compiler.plain(lambda given: function(*given))
        row = [tf.TensorSpec(x.shape[1:], x.dtype) for x in batch], tf.TensorSpec((), tf.int32)
        traced = tf.function(plain).get_concrete_function(row)
        specs = list(map(tf.TensorSpec.from_tensor, traced.structured_outputs))
        indices = tf.range(tf.shape(batch[0])[0])
        if specs and _can_vectorize(traced.graph):
            # In a function of its own, a conversion that fails leaves no operation behind.
            mapped = backend.compiler.plain(
                lambda: tf.vectorized_map(traced, (batch, indices), warn=False)
            )
            with contextlib.suppress(Exception):
                return tf.function(mapped)()
        return tf.map_fn(plain, (batch, indices), fn_output_signature=specs) if specs else []

    def holds_state(self, value: Any) -> bool:
        # "StateVar" is the seed of a `tf.random.Generator`.
        return isinstance(value, tf.Variable) and not value.name.startswith("StateVar")

    @contextlib.contextmanager
    def restoring(self, model: keras.Model, held: list[tuple[str, Any]]) -> Iterator[list[str]]:
        # A graph tells what it may write to, whatever its data.
        traced, written = graph.current(), list[str]()
        values = [(name, v, tf.identity(v)) for name, v in held if self.holds_state(v)]
        start = 0 if traced is None else traced.num_operations()
        try:
            yield written
        finally:
            operations = [] if traced is None else traced.get_operations()[start:]
            writes = map(private_tf.written_resources, operations)
            handles = {id(_captured(handle)) for found in writes for handle in found}
            for name, variable, value in values:
                if traced is None:
                    is_written = variable.numpy().tobytes() != value.numpy().tobytes()
                else:
                    is_written = id(variable.handle) in handles
                if is_written:
                    written.append(name)
                    variable.assign(value)


def _captured(tensor: Tensor) -> Tensor:
    """What a placeholder of the present graph stands for, outside all graphs."""
    for traced in graph.enclosing():
        tensor = next((outer for outer, inner in traced.captures if inner is tensor), tensor)
    return tensor


def _can_vectorize(traced: tf.Graph) -> bool:
    """False for control flow and effects, whose vectorised form may fail only when it runs."""
    harmless = "ReadVariableOp", "ResourceGather", "VariableShape", "RandomUniform"
    return not any(
        op.type.endswith(("If", "While", "Case", "PartitionedCall"))
        or (op.op_def.is_stateful and op.type not in harmless)
        for op in traced.get_operations()
    )
