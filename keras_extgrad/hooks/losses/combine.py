"""The base of the methods that need only the inner products of the losses' gradients."""

from typing import Any

import keras
from keras import ops

from keras_extgrad import backend
from keras_extgrad.protocol.context import Context
from keras_extgrad.protocol.hook import GradientHook
from keras_extgrad.values import tensors
from keras_extgrad.values.types import MaybeTensor, Nested, Tensor


class CombineLosses(GradientHook):
    """Replaces the sum of the losses' gradients by a weighted sum. A subclass defines `factors`.

    ```python
    class UnitLength(kx.CombineLosses):
        def factors(self, gramian, ctx):
            return keras.ops.rsqrt(keras.ops.diagonal(gramian) + 1e-12)
    ```

    The hook logs `conflicts`, the share of the pairs of losses whose gradients have a negative
    inner product. Each loss costs one more backward pass.

    Args:
        at: A site that the losses share. Left out, the hook works on the weights that two or more
            losses reach, as one vector.
        name: The hook's name.

    Attributes:
        weighs_heads: Whether a weight that only one loss reaches gets that loss's factor too.
        needs_whole_batch: Whether `factors` needs the whole batch's `gramian`. If not, it gets that
            of one micro-batch or replica at a site, and `conflicts` is not logged.
    """

    weighs_heads = False
    needs_whole_batch = True

    def factors(self, gramian: Tensor, ctx: Context) -> Tensor:
        """A vector with each loss's factor.

        Args:
            gramian: The inner product of each loss's gradient with each other's. The losses are in
                the order of `ctx.losses`.
            ctx: The site and the step.
        """
        raise NotImplementedError(f"{type(self).__name__} must define `factors(gramian, ctx)`.")

    def on_loss_gradients(self, grads: dict[str, Nested], ctx: Context) -> Nested:
        # One column for each tensor, with each loss's gradient of it or `None`.
        columns = list(zip(*map(keras.tree.flatten, grads.values()), strict=True))
        shared = [sum(part is not None for part in column) > 1 for column in columns]
        if not any(shared):
            raise ValueError(
                f"Hook '{self.name}' has nothing to do: the losses {list(grads)} share no "
                "trainable weight. Unfreeze the layers that they share, or remove the hook."
            )
        gramian: Any = sum(_gramian(c) for c, both in zip(columns, shared, strict=True) if both)
        if self.needs_whole_batch:
            gramian, ctx = ops.sum(ctx.gather(gramian[None]), axis=0), ctx.whole
            log_conflicts(gramian, ctx)
        found, like = self.factors(gramian, ctx), gramian[0]
        factors = ops.unstack(ctx.conform(found, like, "The vector of factors", optional=False))

        def combined(column: tuple[Tensor | None, ...], is_shared: bool) -> MaybeTensor:
            present = [(f, g) for f, g in zip(factors, column, strict=True) if g is not None]
            if present and (is_shared or self.weighs_heads):
                return sum(ops.cast(factor, g.dtype) * g for factor, g in present)
            return present[0][1] if present else None

        like = next(iter(grads.values()))
        return keras.tree.pack_sequence_as(like, list(map(combined, columns, shared)))


def log_conflicts(gramian: Tensor, ctx: Context) -> None:
    count = gramian.shape[0]
    ctx.log("conflicts", ops.sum(ops.cast(gramian < 0, "float32")) / (count * (count - 1)))


def _gramian(column: tuple[Any, ...]) -> Tensor:
    column = tuple(map(backend.values.entries, column))
    like = next(part for part in column if part is not None)
    rows = ops.stack([ops.ravel(ops.zeros_like(like) if g is None else g) for g in column])
    if tensors.is_complex(rows):
        rows = ops.concatenate([ops.real(rows), ops.imag(rows)], axis=1)
    return ops.matmul(rows, ops.transpose(rows))
