"""The mean of the losses that the rows of a batch would have in batches of their own."""

import functools
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from keras_extgrad import private
from keras_extgrad.values import structure
from keras_extgrad.values.types import Nested, Tensor

SUMS = (None, "none", "sum")


def of_rows(loss: Any) -> Callable[..., Tensor]:
    """Turns `loss` into the mean of what it would give for each row in a batch of its own."""

    def mean(y: Nested, output: Nested, sample_weight: Tensor) -> Tensor:
        with private.swapped(loss, reduction="none"):
            weighted = loss(y, output, sample_weight)
        if not len(weighted.shape):
            return weighted
        if loss.reduction in SUMS:
            return ops.mean(_row_sums(weighted))
        values, mask = unreduced(loss, y, output)
        if loss.reduction != "mean_with_sample_weight" or (mask is None and sample_weight is None):
            return _mean_of_rows(weighted, _counted(values, None, mask))
        like = ops.cast(sample_weight if mask is None else mask, weighted.dtype)
        return _mean_of_rows(weighted, _counted(like, sample_weight, mask))

    return mean if isinstance(loss, keras.Loss) else loss


def reduced(
    values: Tensor, output: Nested, sample_weight: Tensor, dtype: str, by_row: bool
) -> Tensor:
    """The mean of a function's values, with weights and a mask as Keras takes a loss function's."""
    if not ops.is_tensor(values):
        raise TypeError(
            f"`loss` must return a tensor computed from the output, but returned {values!r}. "
            "Write it in `keras.ops`."
        )
    mask = mask_of(values, output)
    if not by_row:
        return private.reduce_loss(values, sample_weight, mask, dtype=dtype)
    weighted = private.reduce_loss(values, sample_weight, mask, "none", dtype)
    if mask is None:
        return ops.mean(weighted)
    return _mean_of_rows(weighted, _counted(values, None, mask))


def mask_of(values: Tensor, output: Nested) -> Tensor:
    mask = private.get_mask(output) if structure.is_tensor(output) else None
    return mask if mask is not None and len(values.shape) >= len(mask.shape) else None


def unreduced(loss: keras.Loss, y: Nested, output: Nested) -> tuple[Tensor, Tensor]:
    """The values that `loss` reduces, and their mask or `None`."""
    convert = functools.partial(ops.convert_to_tensor, dtype=loss.dtype)
    values = loss.call(*keras.tree.map_structure(convert, (y, output)))
    masks = [mask for mask in map(private.get_mask, (output, values)) if mask is not None]
    return values, ops.logical_and(masks[0], masks[-1]) if masks else None


def _counted(values: Tensor, sample_weight: Tensor, mask: Tensor) -> Tensor:
    """How much each of `values` adds to the divisor of their mean."""
    return private.reduce_loss(ops.ones_like(values), sample_weight, mask, "none")


def _mean_of_rows(weighted: Tensor, counted: Tensor) -> Tensor:
    divisors = ops.cast(_row_sums(counted), weighted.dtype)
    return ops.mean(ops.divide_no_nan(_row_sums(weighted), divisors))


def _row_sums(values: Tensor) -> Tensor:
    return ops.sum(ops.reshape(values, (ops.shape(values)[0], -1)), axis=1)
