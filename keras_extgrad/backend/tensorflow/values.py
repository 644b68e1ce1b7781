"""Dense, ragged and sparse tensors, and gradients that list only some rows."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from keras_extgrad.values.types import Native, Tensor, Tensors

from .. import interface

_KINDS = (tf.Tensor, tf.Variable, tf.RaggedTensor, tf.SparseTensor)


def dense(gradient: Tensor) -> Tensor:
    return tf.convert_to_tensor(gradient) if isinstance(gradient, tf.IndexedSlices) else gradient


def read(value: Tensor) -> Tensor:
    # A variable copies its buffer before writing to it while a tensor still refers to it.
    return tf.convert_to_tensor(value) if isinstance(value, tf.Variable) else value


def is_differentiable(value: Any) -> bool:
    return isinstance(value, _KINDS) and (value.dtype.is_floating or value.dtype.is_complex)


class Values(interface.Values):
    def is_differentiable(self, value: Any) -> bool:
        return is_differentiable(value)

    def all_finite(self, gradients: Tensors) -> Tensor:
        values = [
            g.values if isinstance(g, tf.IndexedSlices) else self.entries(g) for g in gradients
        ]
        values = [tf.abs(value) if value.dtype.is_complex else value for value in values]
        finite = [tf.reduce_all(tf.math.is_finite(value)) for value in values]
        return finite[0] if len(finite) == 1 else tf.reduce_all(tf.cast(finite, tf.bool))

    def is_on_host(self, tensor: Tensor) -> bool:
        return all(device.device_type == "CPU" for device in tf.config.get_visible_devices())

    def is_sparse(self, tensor: Tensor) -> bool:
        return isinstance(tensor, tf.SparseTensor)

    def entries(self, tensor: Tensor) -> Tensor:
        if isinstance(tensor, tf.RaggedTensor):
            return tensor.flat_values
        return tensor.values if isinstance(tensor, tf.SparseTensor) else tensor

    def with_entries(self, like: Tensor, entries: Tensor) -> Tensor:
        if isinstance(like, tf.RaggedTensor):
            return like.with_flat_values(dense(entries))
        if not isinstance(like, tf.SparseTensor):
            return entries
        return _shaped(like.with_values(entries), like.shape)

    def map_entries(self, function: Callable[[Tensor], Tensor], gradient: Tensor) -> Tensor:
        if not isinstance(gradient, tf.IndexedSlices):
            return super().map_entries(function, gradient)
        return tf.IndexedSlices(function(gradient.values), gradient.indices, gradient.dense_shape)

    def from_dense(self, tensor: Tensor, spec: keras.KerasTensor) -> Tensor:
        if spec.sparse and not self.is_sparse(tensor):
            return tf.sparse.from_dense(tensor)
        if not spec.ragged:
            return tensor
        rank = spec.ragged_rank or max([1, *(i for i, n in enumerate(spec.shape) if n is None)])
        shape = tf.shape(tensor, spec.row_splits_dtype or "int64")
        ragged = tf.reshape(tensor, tf.concat([[-1], shape[rank + 1 :]], 0))
        ragged.set_shape([None, *spec.shape[rank + 1 :]])
        for axis in range(rank, 0, -1):
            lengths = tf.fill([tf.reduce_prod(shape[:axis])], shape[axis])
            ragged = tf.RaggedTensor.from_row_lengths(ragged, lengths, validate=False)
        return ragged

    def dense(self, gradient: Tensor) -> Tensor:
        return dense(gradient)

    def lists_rows(self, gradient: Tensor) -> bool:
        return isinstance(gradient, tf.IndexedSlices)

    def shaped_like(self, gradient: Native, weight: keras.Variable) -> Tensor:
        if isinstance(gradient, tf.IndexedSlices):
            gradient.values.set_shape([None, *weight.shape[1:]])
        elif gradient is not None:
            gradient.set_shape(weight.shape)
        return gradient

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        device = getattr(a, "device", None)
        with tf.device(device) if device and tf.is_tensor(a) else contextlib.nullcontext():
            if not (isinstance(a, tf.IndexedSlices) and isinstance(b, tf.IndexedSlices)):
                return dense(a) + dense(b)
            indices = tf.concat([a.indices, tf.cast(b.indices, a.indices.dtype)], 0)
            return tf.IndexedSlices(tf.concat([a.values, b.values], 0), indices, a.dense_shape)

    def take_rows(self, tensor: Tensor, start: Any, stop: Any) -> Tensor:
        if not isinstance(tensor, tf.SparseTensor):
            return tensor[start:stop]
        corner = tf.one_hot(0, tensor.shape.rank, dtype="int64") * tf.cast(start, "int64")
        count = stop - start
        size = tf.concat([[tf.cast(count, "int64")], tensor.dense_shape[1:]], 0)
        shape = [count if isinstance(count, int) else None, *tensor.shape[1:]]
        return _shaped(tf.sparse.slice(tensor, corner, size), shape)

    def join_rows(self, parts: Sequence[Tensor]) -> Tensor:
        first = parts[0]
        if isinstance(first, tf.SparseTensor):
            return tf.sparse.concat(0, list(parts), expand_nonconcat_dims=True)
        if not isinstance(first, tf.RaggedTensor) and None in tuple(first.shape)[1:]:
            # A part without rows has zeros for its other open dimensions too.
            rest = tf.shape(first)[1:]
            parts = [tf.reshape(p, tf.concat([tf.shape(p)[:1], rest], 0)) for p in parts]
        return tf.concat(parts, 0)

    def hold(self, value: Tensor, *, copy: bool) -> Tensor:
        return read(value)


def _shaped(tensor: tf.SparseTensor, shape: Any) -> tf.SparseTensor:
    if not tf.executing_eagerly():
        tensor.set_shape(shape)
    return tensor
