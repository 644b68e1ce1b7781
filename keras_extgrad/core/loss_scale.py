"""Takes the optimizer's loss scale out of a gradient for users, and puts it back."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from keras_extgrad import autodiff, backend
from keras_extgrad.values import tensors
from keras_extgrad.values.types import MaybeTensor, Tensor, Tensors


def scales(optimizer: keras.Optimizer | None) -> bool:
    is_dynamic = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
    return is_dynamic or getattr(optimizer, "loss_scale_factor", None) is not None


def of(optimizer: Any) -> dict[str, Any]:
    """What a `Phase` has to know of an optimizer, or of `None`, as of now."""
    return {
        "loss_scale": optimizer.scale_loss(ops.ones((), "float32")) if scales(optimizer) else None,
        "skips_overflow": isinstance(optimizer, keras.optimizers.LossScaleOptimizer),
    }


def _like(scale: Tensor, values: Tensor) -> Tensor:
    return backend.values.here(ops.cast(scale, values.dtype), values)


def of_weights(
    gradients: Tensors, weights: Sequence[keras.Variable], scale: Tensor | None
) -> Tensors:
    """`unscale` for each. What overwrites a weight is its next value, which no loss scale is in."""
    pairs = zip(gradients, weights, strict=True)
    return [unscale(g, None if weight.overwrite_with_gradient else scale) for g, weight in pairs]


def for_optimizer(
    gradients: Tensors, weights: Sequence[keras.Variable], scale: Tensor | None
) -> Tensors:
    """The reverse of `of_weights`."""
    pairs = zip(gradients, weights, strict=True)
    return [rescale(g, None if w.overwrite_with_gradient else scale, w) for g, w in pairs]


def unscale(gradient: Tensor | None, scale: Tensor | None) -> MaybeTensor:
    """A backend's gradient as users see it: at least float32, and free of the loss scale."""
    if gradient is None or (scale is None and tensors.dtype_of(gradient) in tensors.WIDE):
        return autodiff.ascent(gradient)

    def convert(values: Tensor) -> Tensor:
        values = tensors.widen(values)
        return values if scale is None else values / _like(scale, values)

    return backend.values.map_entries(convert, autodiff.ascent(gradient))


def rescale(gradient: Tensor | None, scale: Tensor | None, like: Tensor) -> MaybeTensor:
    """The reverse of `unscale`, for the gradient of `like`."""
    dtype = tensors.dtype_of(like)
    if gradient is None or (scale is None and tensors.dtype_of(gradient) == dtype):
        return autodiff.ascent(gradient)

    def convert(values: Tensor) -> Tensor:
        values = values if scale is None else values * _like(scale, values)
        return tensors.cast(values, dtype)

    return backend.values.map_entries(convert, autodiff.ascent(gradient))
