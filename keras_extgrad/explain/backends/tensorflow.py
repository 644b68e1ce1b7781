"""Guides the derivative of the operations `Relu` and `Relu6`."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_extgrad.compat import patches
from keras_extgrad.values.types import Tensor

from . import base
from .base import Relus as Relus


@patches.wrapper_for("relu_derivative")
def _guided(derivative: Callable[..., Any]) -> Callable[..., Any]:
    def wrapper(op: Any, gradient: Tensor) -> Any:
        if (guide := base.guide.get()) is not None:
            gradient = guide.gradient(tf.convert_to_tensor(gradient))
        return derivative(op, gradient)

    return wrapper
