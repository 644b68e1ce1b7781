"""Runs the rows side by side with `jax.vmap`."""

from collections.abc import Callable

import jax

from keras_extgrad.values.types import Tensor, Tensors

from . import base


class Rows(base.Rows):
    vectorizes = True

    def map_rows(self, function: Callable[[Tensors, Tensor], Tensors], batch: Tensors) -> Tensors:
        return jax.vmap(function)(batch, jax.numpy.arange(len(batch[0]), dtype="int32"))
