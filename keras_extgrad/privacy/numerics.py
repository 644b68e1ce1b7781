"""Runs the few numbers of a step's bookkeeping in NumPy, where the step is not compiled.

A call of `keras.ops` then costs far more than one of NumPy, and a small model would feel that.
"""

from typing import Any

import numpy as np
from keras import ops

from keras_extgrad import backend
from keras_extgrad.values import tensors
from keras_extgrad.values.types import Tensor


def of(*values: float | Tensor) -> tuple[Any, ...]:
    """`keras.ops` and the `values` in a trace, and otherwise `numpy` and their arrays."""
    if backend.compiler.tracing():
        return ops, *values
    return np, *map(tensors.to_numpy, values)


def count(xp: Any, flags: Tensor) -> Tensor:
    """How many `flags` are true, as a float32."""
    return xp.sum(xp.where(flags, np.float32(1), np.float32(0)))
