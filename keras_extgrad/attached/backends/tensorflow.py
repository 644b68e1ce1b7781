"""Attached hooks on TensorFlow, where only a variable carries a value out of a compiled loop."""

from collections.abc import Callable

import tensorflow as tf

from keras_extgrad import backend
from keras_extgrad.backend.tensorflow import graph
from keras_extgrad.values.types import Tensor, Tensors

from . import base


class Attaching(base.Attaching):
    def gather_from_loop(
        self, values: Tensors, joins: list[bool]
    ) -> list[Callable[[], Tensor]] | None:
        shapes = [
            [0, *x.shape[1:]] if rows else [*x.shape] for x, rows in zip(values, joins, strict=True)
        ]
        is_in_loop = getattr(graph.current(), "is_control_flow_graph", False)
        if not is_in_loop or graph.under_xla() or any(None in shape for shape in shapes):
            return None
        return list(map(self._gathering, values, joins, shapes))

    def _gathering(self, value: Tensor, rows: bool, shape: list[int]) -> Callable[[], Tensor]:
        with backend.compiler.outside_trace():
            empty, declared = tf.zeros(shape, value.dtype), [None, *shape[1:]] if rows else shape
            store = tf.Variable(empty, trainable=False, shape=declared)
        store.assign(tf.concat([store, value], 0) if rows else store + value)

        def take() -> Tensor:
            found = tf.identity(store)
            store.assign(empty)
            return found

        return take
