"""A loop in a graph that carries some tensors, and joins the rows of others."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_extgrad.values.types import Tensor, Tensors

from . import graph


def fold(
    function: Callable[[Tensor, Tensors], tuple[Tensors, Tensors]],
    span: tuple[Any, Any],
    carried: Tensors,
    like: Tensors,
) -> tuple[Tensors, Tensors]:
    """See `Compiler.fold`. A gradient that lists only some rows is joined as two tensors."""
    (start, stop), carried = span, list(map(tf.convert_to_tensor, carried))
    # An array without entries cannot be joined, so outside XLA each starts with no rows.
    spare = 0 if graph.under_xla() else 1

    def array(first: Tensor) -> tf.TensorArray:
        found = tf.TensorArray(first.dtype, stop - start + spare, infer_shape=False)
        return found.write(0, first[:0]) if spare else found

    def body(
        index: Tensor, old: Tensors, arrays: list[tf.TensorArray]
    ) -> tuple[Tensor, Tensors, list[tf.TensorArray]]:
        new, rows = function(index, old)
        new = [tf.ensure_shape(value, x.shape) for value, x in zip(new, carried, strict=True)]
        pairs = zip(arrays, _dense_parts(rows), strict=True)
        return index + 1, new, [a.write(index - start + spare, value) for a, value in pairs]

    parts = _dense_parts(like)
    # The first turn would otherwise start while what it adds to is still being computed.
    with tf.control_dependencies([*carried, *parts]):
        first = tf.identity(tf.constant(start))
    _, carried, arrays = tf.while_loop(
        lambda index, *_: index < stop,
        body,
        (first, carried, list(map(array, parts))),
        parallel_iterations=1,
    )
    pairs = zip(arrays, parts, strict=True)
    joined = (tf.ensure_shape(a.concat(), [None, *part.shape[1:]]) for a, part in pairs)
    return carried, [
        tf.IndexedSlices(next(joined), next(joined), x.dense_shape)
        if isinstance(x, tf.IndexedSlices)
        else next(joined)
        for x in like
    ]


def _dense_parts(values: Tensors) -> Tensors:
    return [
        part
        for x in values
        for part in ([x.values, x.indices] if isinstance(x, tf.IndexedSlices) else [x])
    ]
