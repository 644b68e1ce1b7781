"""Euclidean norms of gradients that may have exploded or vanished."""

import functools
from typing import Any

from keras import ops

from keras_extgrad.hooks import entries


def norm(tensors: list[Any], *, per_row: bool = False) -> Any:
    """The norm of all `tensors` together, or of each row of them.

    Squares leave float32 at 1e19 and at 1e-19, so the values are divided by the largest first.
    """
    tensors = list(map(entries.by_row if per_row else entries.magnitudes, tensors))
    rows = [ops.reshape(t, (ops.shape(t)[0], -1) if per_row else (-1,)) for t in tensors]
    peak = functools.reduce(ops.maximum, map(_peak, rows))
    unit = ops.where(ops.logical_and(peak > 0, ops.isfinite(peak)), peak, ops.ones_like(peak))
    squares = (ops.sum(ops.square(row / ops.expand_dims(unit, -1)), axis=-1) for row in rows)
    return unit * ops.sqrt(functools.reduce(ops.add, squares))


def _peak(rows: Any) -> Any:
    # On PyTorch, Keras makes `initial` on the CPU, whatever the device.
    return ops.max(ops.abs(rows), axis=-1, initial=None if rows.shape[-1] else 0)
