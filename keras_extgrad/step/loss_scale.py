"""Takes the optimizer's loss scale out of a gradient for users, and puts it back."""

from typing import Any

import keras
from keras import ops

from keras_extgrad import backend
from keras_extgrad.protocol.context import Frame
from keras_extgrad.values import tensors


def note(frame: Frame, optimizer: Any) -> None:
    """Tells `frame` the scale that `optimizer` has now, or `None`."""
    frame.skips_overflow = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
    scales = frame.skips_overflow or getattr(optimizer, "loss_scale_factor", None) is not None
    frame.loss_scale = optimizer.scale_loss(ops.ones((), "float32")) if scales else None


def unscale(gradient: Any, scale: Any) -> Any:
    """A backend's gradient as users see it: at least float32, and free of the loss scale."""
    if gradient is None or (scale is None and tensors.dtype_of(gradient) in tensors.WIDE):
        return gradient

    def convert(values: Any) -> Any:
        values = tensors.widen(values)
        return values if scale is None else values / ops.cast(scale, values.dtype)

    return backend.map_values(convert, gradient)


def rescale(gradient: Any, scale: Any, like: Any) -> Any:
    """The reverse of `unscale`, for the gradient of `like`."""
    dtype = tensors.dtype_of(like)
    if gradient is None or (scale is None and tensors.dtype_of(gradient) == dtype):
        return gradient

    def convert(values: Any) -> Any:
        values = values if scale is None else values * ops.cast(scale, values.dtype)
        return tensors.cast(values, dtype)

    return backend.map_values(convert, gradient)
