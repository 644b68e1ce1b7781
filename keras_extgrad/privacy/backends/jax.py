"""Noise from JAX's Threefry generator."""

import jax
import jax.extend.random
import numpy as np

from keras_extgrad.compat import flow_jax
from keras_extgrad.values.types import Native, Tensor, Tensors

from . import base


class Privacy(base.Privacy):
    reader = flow_jax.Reader

    def with_noise(
        self, values: Tensors, stddev: Native, key: np.ndarray, count: Tensor
    ) -> Tensors:
        # A key of JAX's has two words. The other two say where the generator's counter starts.
        halves = [jax.random.wrap_key_data(half, impl="threefry2x32") for half in np.split(key, 2)]
        words = [
            jax.random.key_data(jax.random.split(jax.random.fold_in(half, count), len(values)))
            for half in halves
        ]
        return [
            x + stddev.astype(x.dtype) * _normal(own, start, x)
            for x, own, start in zip(values, *words, strict=True)
        ]


def _normal(key: Tensor, start: Tensor, like: Native) -> Tensor:
    """Standard normal numbers in the shape and dtype of `like`, from two pairs of 32-bit words."""
    # The barrier and the scalar key are for speed: a key for each number takes five times as long.
    key, start = jax.lax.optimization_barrier((key, start))
    places = jax.lax.iota("uint32", like.size).reshape(like.shape)
    counter = jax.numpy.full_like(places, start[0]), start[1] + places
    first, second = jax.extend.random.threefry2x32_p.bind(key[0], key[1], *counter)
    # The middles of equal intervals, so that neither -1 nor 1 is among them.
    if like.dtype == "float64":
        uniform = (first.astype("float64") * 2**20 + (second >> 12) + 0.5) * 2.0**-51 - 1
    else:
        uniform = (((first ^ second) >> 9).astype("float32") + 0.5) * 2.0**-22 - 1
    return (2**0.5 * jax.lax.erf_inv(uniform)).astype(like.dtype)
