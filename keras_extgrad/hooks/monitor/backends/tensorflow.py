"""Measures on TensorFlow, where a gradient may list only some rows."""

import functools
from collections.abc import Callable

import tensorflow as tf

from keras_extgrad import backend
from keras_extgrad.compat import tensorflow as private_tf
from keras_extgrad.values.types import Tensor, Tensors

from . import base


@functools.cache
def _measuring(dtype: tf.DType, may_branch: bool) -> Callable[[Tensor], Tensor]:
    """One function for all tensors: a copy for each would take long to trace and to optimise."""
    return tf.function(
        lambda flat: base.measures_of(flat, may_branch=may_branch),
        [tf.TensorSpec([None], dtype)],
        autograph=False,
        experimental_attributes=dict(private_tf.NOT_INLINED),
    )


class _StepTable(base.StepTable):
    def _set_row(self, variable: tf.Variable, row: Tensor, value: Tensor) -> None:
        variable.scatter_update(tf.IndexedSlices(value[None], row[None]))


class Measuring(base.Measuring):
    step_table = _StepTable

    def measure(self, values: Tensors) -> Tensor:
        return tf.stack([self._measure(value) for value in values])

    def _measure(self, value: Tensor) -> Tensor:
        if isinstance(value, tf.IndexedSlices):
            rows, places = tf.unique(value.indices)
            row = self._measure(tf.math.unsorted_segment_sum(value.values, places, tf.size(rows)))
            unlisted = tf.reduce_prod(tf.cast(value.dense_shape, tf.float32)) - row[3]
            return row + unlisted * tf.constant([0.0, 1.0, 0.0, 1.0])
        flat = tf.stop_gradient(tf.reshape(backend.values.entries(value), [-1]))
        return _measuring(flat.dtype, backend.values.is_on_host(flat))(flat)
