"""A batch's loss as the mean of one loss for each row.

That is the loss which the row would have in a batch of its own. Under `as_parts` it is the row's
part in the loss that Keras gives the whole batch, times the batch size. The two differ where Keras
sums over the rows, or divides by a count that is not the same in each, as that of a mask is not.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
from keras import ops

from keras_extgrad.compat import keras as private
from keras_extgrad.values import structure, tensors
from keras_extgrad.values.types import MaybeTensor, Nested, Tensor

SUMS = (None, "none", "sum")

# The losses of Keras whose labels have fewer axes than the output.
_OF_CLASSES = "sparse_categorical_crossentropy", "circle", "ctc"

# Takes what a loss divides by for the rows at hand, and gives that for the whole batch.
Divisor = Callable[[Tensor], Tensor]

_whole = contextvars.ContextVar[tuple[Any, Divisor] | None]("whole_batch", default=None)


@contextlib.contextmanager
def as_parts(size: Any, divisor: Divisor) -> Iterator[None]:
    """A context in which each row's loss is its part in that of a batch of `size` rows."""
    token = _whole.set((size, divisor))
    try:
        yield
    finally:
        _whole.reset(token)


def of_rows(loss: Any) -> Callable[..., Tensor]:
    """Turns `loss` into the mean of the rows' losses."""

    def mean(y: Nested, output: Nested, sample_weight: Tensor | None) -> Tensor:
        rows, function = tensors.rows(output), getattr(loss, "fn", loss)
        if private.is_stock(function) and getattr(function, "__name__", "") not in _OF_CLASSES:
            y = _with_axes_of(y, output)
        if type(loss).__call__ is keras.Loss.__call__:
            values, mask = unreduced(loss, y, output)
            return _mean(values, mask, sample_weight, loss.reduction, rows, loss.dtype)
        with private.swapped(loss, reduction="none"):
            weighted = loss(y, output, sample_weight)
        return _mean(weighted, mask_of(weighted, output), None, loss.reduction, rows, loss.dtype)

    return mean if isinstance(loss, keras.Loss) else loss


def reduced(values: Tensor, output: Nested, sample_weight: Any, dtype: str, by_row: bool) -> Tensor:
    """The mean of a function's values, with weights and a mask as Keras takes a loss function's."""
    if not ops.is_tensor(values):
        raise TypeError(
            f"`loss` must return a tensor computed from the output, but returned {values!r}. "
            "Write it in `keras.ops`."
        )
    mask = mask_of(values, output)
    if by_row:
        return _mean(values, mask, sample_weight, "mean", tensors.rows(output), dtype)
    return private.reduce_loss(values, sample_weight, mask, dtype=dtype)


def mask_of(values: Tensor, output: Nested) -> Tensor | None:
    mask = private.get_mask(output) if structure.is_tensor(output) else None
    return mask if mask is not None and len(values.shape) >= len(mask.shape) else None


def unreduced(loss: keras.Loss, y: Nested, output: Nested) -> tuple[Tensor, Tensor | None]:
    """The values that `loss` reduces, and their mask or `None`."""
    convert = functools.partial(ops.convert_to_tensor, dtype=loss.dtype)
    values = loss.call(*keras.tree.map_structure(convert, (y, output)))
    masks = [mask for mask in map(private.get_mask, (output, values)) if mask is not None]
    return values, ops.logical_and(masks[0], masks[-1]) if masks else None


def _mean(
    values: Any,
    mask: Tensor | None,
    sample_weight: Tensor | None,
    reduction: Any,
    rows: Any,
    dtype: str,
) -> Tensor:
    whole, is_alone = _whole.get(), isinstance(rows, int) and rows == 1
    given = values, mask, sample_weight
    values, mask, weights = (v if v is None else tensors.cast(v, dtype) for v in given)
    if not len(values.shape) and reduction not in SUMS:
        mask = None  # The function has taken its own mean, over whatever it counts.
    times = functools.partial(_times, is_alone=is_alone)
    weights = times(mask, weights)
    weighted, rows = times(values, weights), tensors.cast(rows, dtype)
    if not len(weighted.shape):
        return weighted
    size = None if whole is None else tensors.cast(whole[0], dtype)
    if reduction in SUMS:
        return ops.sum(weighted) / rows * (1 if size is None else size)
    if reduction == "mean_with_sample_weight":
        # One weight for a row of many positions counts at each of them.
        is_spread = weights is not None and len(weights.shape) == 1 < len(weighted.shape)
        counted = times(ops.ones_like(weighted), weights) if is_spread else weights
    else:
        counted = None if mask is None else times(ops.ones_like(weighted), mask)
    if counted is None:
        return ops.mean(weighted)
    if whole is not None:
        divisor = tensors.cast(whole[1](ops.stop_gradient(ops.sum(counted))), dtype)
        return ops.divide_no_nan(ops.sum(weighted), divisor) * (size / rows)
    sums = ops.sum if is_alone else _row_sums
    return ops.mean(ops.divide_no_nan(sums(weighted), sums(counted)))


def _times(a: Tensor | None, b: Tensor | None, *, is_alone: bool) -> MaybeTensor:
    """The product, row by row. `None` is 1."""
    if a is None or b is None:
        return b if a is None else a
    a, b = sorted((a, b), key=lambda tensor: len(tensor.shape))
    if len(a.shape) + 1 == len(b.shape) > 1 and b.shape[-1] == 1:
        return a * ops.squeeze(b, -1)
    return a * b if is_alone or not len(a.shape) else _with_rank(a, len(b.shape)) * b


def _with_axes_of(y: Nested, output: Nested) -> Nested:
    """Labels that broadcast against each row of `output` as they would in a batch of one."""
    if not (structure.is_tensor(y) and structure.is_tensor(output)):
        return y
    rank, extra = len(output.shape), len(y.shape) - len(output.shape)
    if extra == 0 or (abs(extra) == 1 and (y if extra > 0 else output).shape[-1] == 1):
        return y  # Keras drops that last axis.
    if extra > 0:
        raise ValueError(
            f"The labels have shape {tuple(y.shape)} and the output {tuple(output.shape)}, so the "
            "loss would compare each label with other rows. Give the labels the output's shape."
        )
    return _with_rank(y, rank)


def _with_rank(tensor: Tensor, rank: int) -> Tensor:
    """Inserts axes behind the first. Broadcasting would put them ahead of it, and so mix rows."""
    for _ in range(rank - len(tensor.shape)):
        tensor = ops.expand_dims(tensor, 1)
    return tensor


def _row_sums(values: Tensor) -> Tensor:
    return ops.sum(values, tuple(range(1, len(values.shape)))) if len(values.shape) > 1 else values
