"""Gradient surgery: keeps the losses of several outputs from working against each other."""

from typing import Any

import keras
from keras import ops

from keras_extgrad.hooks.losses.combine import CombineLosses
from keras_extgrad.hooks.seeds import checked_seed
from keras_extgrad.protocol.context import Context
from keras_extgrad.values.types import Tensor


@keras.saving.register_keras_serializable("keras_extgrad")
class PCGrad(CombineLosses):
    """Projects conflicts out of the losses' gradients, and sums them (Yu et al., 2020).

    Each loss's gradient meets the others in a random order, and wherever its inner product with
    one is negative, it loses its component along that one.

    Args:
        at: As for `CombineLosses`.
        seed: Decides the order, which matters only with three or more losses.
        name: The hook's name.
    """

    def __init__(self, *, at: Any = None, seed: int = 0, name: str | None = None) -> None:
        super().__init__(at=at, name=name)
        self.seed = checked_seed(seed, self)

    def factors(self, gramian: Tensor, ctx: Context) -> Tensor:
        # A projected gradient is a mixture of the original ones. Row `i` is that of loss `i`.
        count, squares = gramian.shape[0], ops.diagonal(gramian)
        mixtures = identity = ops.eye(count, dtype=gramian.dtype)
        # Each loss comes last in its own order, which leaves it out.
        draws = keras.random.uniform((count, count), seed=ctx.seeds(self.seed))
        for others in ops.unstack(ops.argsort(draws + 2 * ops.eye(count)), axis=1)[:-1]:
            overlap = ops.sum(mixtures * ops.take(gramian, others, axis=0), axis=1)
            excess = ops.divide_no_nan(ops.minimum(overlap, 0), ops.take(squares, others))
            mixtures = mixtures - excess[:, None] * ops.take(identity, others, axis=0)
        return ops.sum(mixtures, axis=0)
