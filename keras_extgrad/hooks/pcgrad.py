"""Gradient surgery: keeps the losses of several outputs from working against each other."""

from typing import Any

import keras
from keras import ops

from keras_extgrad import backend
from keras_extgrad.hooks.seeds import checked_seed
from keras_extgrad.protocol.context import Context
from keras_extgrad.protocol.hook import GradientHook
from keras_extgrad.values import tensors


@keras.saving.register_keras_serializable("keras_extgrad")
class PCGrad(GradientHook):
    """Projects conflicts out of the losses' gradients, and sums them (Yu et al., 2020).

    Each loss's gradient meets the others in a random order, and wherever its inner product with
    one is negative, it loses its component along that one. The hook logs `conflicts`, the share
    of the pairs of losses that disagree. Each loss costs one more backward pass.

    Args:
        at: A site that the losses share. Left out, the hook works on the weights that two or
            more losses reach, as one vector, and the other weights keep their gradients.
        seed: Decides the order, which matters only with three or more losses.
        name: The hook's name.
    """

    def __init__(self, *, at: Any = None, seed: int = 0, name: str | None = None) -> None:
        super().__init__(at=at, name=name)
        self.seed = checked_seed(seed, self)

    def on_loss_gradients(self, grads: dict[str, Any], ctx: Context) -> Any:
        # One column for each tensor, with each loss's gradient of it or `None`.
        columns = list(zip(*map(keras.tree.flatten, grads.values()), strict=True))
        shared = [sum(part is not None for part in column) > 1 for column in columns]
        if not any(shared):
            raise ValueError(
                f"Hook '{self.name}' has nothing to do: the losses {list(grads)} share no "
                "trainable weight. Unfreeze the layers that they share, or remove the hook."
            )
        products = sum(_inner_products(c) for c, both in zip(columns, shared, strict=True) if both)
        count = len(grads)
        ctx.log("conflicts", ops.sum(ops.cast(products < 0, "float32")) / (count * (count - 1)))

        factors = ops.unstack(_factors(products, ctx.seeds(self.seed)))
        combined = [
            sum(ops.cast(f, g.dtype) * g for f, g in zip(factors, c, strict=True) if g is not None)
            if both
            else next((g for g in c if g is not None), None)
            for c, both in zip(columns, shared, strict=True)
        ]
        return keras.tree.pack_sequence_as(next(iter(grads.values())), combined)


def _inner_products(column: tuple[Any, ...]) -> Any:
    column = tuple(map(backend.values.entries, column))
    like = next(part for part in column if part is not None)
    rows = ops.stack([ops.ravel(ops.zeros_like(like) if g is None else g) for g in column])
    if tensors.is_complex(rows):
        rows = ops.concatenate([ops.real(rows), ops.imag(rows)], axis=1)
    return ops.matmul(rows, ops.transpose(rows))


def _factors(products: Any, seeds: keras.random.SeedGenerator) -> Any:
    """Each loss's factor in the sum of the projected gradients.

    A projected gradient is a mixture of the original ones, so their inner products are all that
    it takes to find it. Row `i` of `mixtures` is that of loss `i`.
    """
    count = products.shape[0]
    mixtures = identity = ops.eye(count, dtype=products.dtype)
    squares = ops.diagonal(products)
    # Each loss comes last in its own order, which leaves it out.
    orders = ops.argsort(keras.random.uniform((count, count), seed=seeds) + 2 * ops.eye(count))
    for others in ops.unstack(orders, axis=1)[:-1]:
        overlap = ops.sum(mixtures * ops.take(products, others, axis=0), axis=1)
        excess = ops.divide_no_nan(ops.minimum(overlap, 0), ops.take(squares, others))
        mixtures = mixtures - excess[:, None] * ops.take(identity, others, axis=0)
    return ops.sum(mixtures, axis=0)
