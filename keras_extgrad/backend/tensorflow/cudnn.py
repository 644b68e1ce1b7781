"""Lets several backward passes go through one call of a cuDNN LSTM or GRU.

The backward kernel writes to the *reserve space* that the forward kernel has left, so a second
pass would be wrong (https://github.com/tensorflow/tensorflow/issues/26331). Each gets a copy.
"""

import contextlib
import contextvars
import types
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from keras_extgrad.compat import patches
from keras_extgrad.values.types import Tensor

# The place of the reserve space among the outputs of the forward kernel.
_RESERVE = 3

_keeps = contextvars.ContextVar("keeps", default=False)


@contextlib.contextmanager
def keeping_reserve(keeps: bool) -> Iterator[None]:
    """With `keeps`, a context whose backward passes leave the reserve space as it is."""
    token = _keeps.set(keeps or _keeps.get())
    try:
        yield
    finally:
        _keeps.reset(token)


@patches.wrapper_for("cudnn_derivative")
def _with_copied_reserve(derivative: Callable[..., Any]) -> Callable[..., Any]:
    def wrapper(op: Any, *gradients: Tensor) -> Any:
        if _keeps.get():
            outputs = list(op.outputs)
            outputs[_RESERVE] = tf.raw_ops.DeepCopy(x=outputs[_RESERVE])
            op = types.SimpleNamespace(inputs=op.inputs, outputs=outputs, get_attr=op.get_attr)
        return derivative(op, *gradients)

    return wrapper
