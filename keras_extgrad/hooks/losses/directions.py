"""Three ways to choose one direction that suits all losses."""

from typing import Any

import keras
from keras import ops

from keras_extgrad.hooks.losses import solvers
from keras_extgrad.hooks.losses.combine import CombineLosses
from keras_extgrad.protocol.context import Context
from keras_extgrad.protocol.settings import NeededSetting
from keras_extgrad.values.tensors import dtype_of
from keras_extgrad.values.types import Tensor


@keras.saving.register_keras_serializable("keras_extgrad")
class UPGrad(CombineLosses):
    """Projects each gradient to where it raises no loss, and averages (Quinton and Rey, 2024).

    As in TorchJD, 1e-4 of the Gramian's trace is added to its diagonal. So a loss whose gradient is
    less than about a hundredth of the others' is only partly protected.

    Args:
        at: As for `CombineLosses`.
        name: The hook's name.
    """

    def factors(self, gramian: Tensor, ctx: Context) -> Tensor:
        identity = ops.eye(gramian.shape[0], dtype=gramian.dtype)
        gramian = solvers.normalized(gramian) + 1e-4 * identity
        # Row `i` is how much of each gradient the projection adds to that of loss `i`.
        return ops.mean(identity + solvers.nonnegative(gramian[None], gramian), axis=0)


@keras.saving.register_keras_serializable("keras_extgrad")
class MGDA(CombineLosses):
    """Takes the shortest convex mixture of the losses' gradients (Sener and Koltun, 2018).

    That favours the loss with the smallest gradient, and is zero once any loss's is.

    Args:
        at: As for `CombineLosses`.
        name: The hook's name.
    """

    def factors(self, gramian: Tensor, ctx: Context) -> Tensor:
        return solvers.shortest_mixture(solvers.normalized(gramian)[None])[0]


@keras.saving.register_keras_serializable("keras_extgrad")
class CAGrad(CombineLosses):
    """Near the mean gradient, takes the direction best for the worst loss (Liu et al., 2021).

    Args:
        c: How far from the mean it may go, as a share of the mean's norm: a number or a schedule.
        at: As for `CombineLosses`.
        name: The hook's name.
    """

    c = NeededSetting(minimum=0)

    def __init__(self, c: Any = 0.5, *, at: Any = None, name: str | None = None) -> None:
        super().__init__(at=at, name=name)
        self.c = c

    def factors(self, gramian: Tensor, ctx: Context) -> Tensor:
        # The result is `mean + mixture / t`, where `mixture + t * mean` is as short as any convex
        # mixture can make it. The step `mixture / t` shrinks as `t` grows, so a search finds the
        # `t` at which it is as long as allowed.
        gramian, dtype = solvers.normalized(gramian), dtype_of(gramian)
        with_mean, square = ops.mean(gramian, axis=0), ops.relu(ops.mean(gramian))
        radius = self.value_of("c", ctx, dtype=dtype) * ops.sqrt(square)
        lengths = ops.sqrt(ops.maximum(ops.diagonal(gramian), 1e-12))
        bounds = ops.stack([1e-3 * ops.min(lengths), ops.max(lengths)]) / ops.maximum(radius, 1e-6)
        (low, high), grid = ops.unstack(ops.log(bounds)), ops.arange(1, 65, dtype=dtype) / 64
        for _ in range(3):
            t = ops.exp(low + (high - low) * grid)[:, None, None]
            shifted = gramian + t * (with_mean + with_mean[:, None]) + t**2 * square
            mixtures = solvers.shortest_mixture(shifted)
            squares = ops.sum(ops.matmul(mixtures, gramian) * mixtures, axis=1)
            steps = ops.sqrt(ops.relu(squares)) / t[:, 0, 0]
            best = ops.sum(ops.cast(steps[:-1] > radius, "int32"))
            width = (high - low) / 64
            low, high = (low + width * ops.cast(best + end, dtype) for end in (0, 1))
        step = ops.take(mixtures, best, axis=0) / ops.take(t[:, 0, 0], best)
        return 1 / gramian.shape[0] + ops.where(radius > 0, step, 0)
