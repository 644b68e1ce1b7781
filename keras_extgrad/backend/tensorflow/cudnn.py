"""Lets several backward passes go through one call of a cuDNN LSTM or GRU.

The backward kernel writes to the *reserve space* that the forward kernel has left, so a second
pass would be wrong (https://github.com/tensorflow/tensorflow/issues/26331). Each gets a copy.
"""

import contextlib
import contextvars
import types
from collections.abc import Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import ops

from keras_extgrad.values.types import Tensor

_KERNEL, _RESERVE = "CudnnRNNV3", 3

_keeps = contextvars.ContextVar("keeps", default=False)
_entry = ops.gradient_registry._registry[_KERNEL]
_stock = _entry["type"]


@contextlib.contextmanager
def keeping_reserve(keeps: bool) -> Iterator[None]:
    """With `keeps`, a context whose backward passes leave the reserve space as it is."""
    token = _keeps.set(keeps or _keeps.get())
    try:
        yield
    finally:
        _keeps.reset(token)


def _derivative(op: Any, *gradients: Tensor) -> Any:
    if _keeps.get():
        outputs = list(op.outputs)
        outputs[_RESERVE] = tf.raw_ops.DeepCopy(x=outputs[_RESERVE])
        op = types.SimpleNamespace(inputs=op.inputs, outputs=outputs, get_attr=op.get_attr)
    return _stock(op, *gradients)


_entry["type"] = _derivative
