"""How a drawn batch tells the step what it is, through the sample weights of its filling.

Keras hands a compiled step nothing but the batch, and one trace serves `fit` and `train_on_batch`.
So each batch carries a ticket: the weights of its last three rows are whole multiples of a unit too
small to count. The step reads them, and sets them to zero before any loss sees them.

    weights:  1  1  1  1  1  -0.0  -0.0  stamp  direct  size      as drawn
              1  1  1  1  1   0.0   0.0    0.0     0.0  -0.0      in the step

The -0.0 that is left is the mark. It goes wherever a step of the user's takes the weights, and so
shows which passes have used the batch.
"""

import functools
import operator
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from keras_extgrad.batch import replicas
from keras_extgrad.privacy import numerics
from keras_extgrad.protocol import gathering
from keras_extgrad.values import structure, tensors
from keras_extgrad.values.types import Nested, Tensor

ROWS = 3
_UNIT = -(2.0**-100)
# No number on a ticket is beyond this weight.
_LIMIT = _UNIT * 2**30


class Ticket(NamedTuple):
    """What a step has read from its batch, as tensors in a trace and otherwise in NumPy.

    Attributes:
        is_valid: Whether each replica has its own rows of a batch that the hook has drawn.
        is_direct: 1 if `fit` has drawn it, with no code of the user's in between, and else 0.
        size: The mean size of the batches that it is one of.
        filling: For each of this replica's rows, whether it only fills up a valid batch.
    """

    is_valid: Tensor
    is_direct: Tensor
    size: Tensor
    filling: Tensor

    @property
    def spare_rows(self) -> Tensor:
        """The number of those rows, as a float."""
        return numerics.count(*numerics.of(self.filling))


def stamp(run: int, rows: int | Tensor, replica: int | Tensor, count: int) -> Any:
    """An even number that ties some rows to a hook and to a replica. A float32 holds it exactly."""
    return 2 * (run % 2**22 + rows + 1021 * replica + 509 * count)


def write(weights: np.ndarray, filling: np.ndarray, *numbers: int) -> None:
    """Takes the weight from the rows that are `filling`, and gives the last ones the `numbers`."""
    weights[filling] = -0.0
    weights[-ROWS:].T[...] = np.array(numbers) * _UNIT


def read(sample_weight: Nested, run: int, *, needs_fixed: bool) -> tuple[Ticket | None, Nested]:
    """The ticket of a step's batch, and its weights without it.

    Args:
        sample_weight: This replica's weights. There is no ticket if they could not hold one.
        run: The number of the hook's account.
        needs_fixed: Whether the batch has to be of the one size that an odd stamp stands for.
    """
    leaves = structure.present(sample_weight)
    if not leaves or not all(tensors.is_float(w) and len(w.shape) for w in leaves):
        return None, sample_weight
    (replica, count), rows = replicas.place(), tensors.rows(leaves[0])
    xp, column = numerics.of(_column(leaves[0]))
    tail = xp.concatenate([xp.zeros((ROWS,), "float32"), column])[-ROWS:]
    numbers = xp.where(_is_filling(xp, tail), tail, 0) * (1 / _UNIT)
    due = stamp(run, rows, replica, count)
    _, due = numerics.of(due if isinstance(due, int) else ops.cast(due, "float32"))
    odd, is_direct, size = numbers[0] - due, numbers[1], numbers[2]
    is_valid = odd == 1 if needs_fixed else (odd == 0) | (odd == 1)
    if count > 1:
        own = xp.stack([xp.where(is_valid, size, 0), is_direct])[None]
        _, found = numerics.of(gathering.gathered(ops.convert_to_tensor(own, "float32")))
        is_valid, is_direct = is_valid & xp.all(found[:, 0] == size), xp.min(found[:, 1])
    ticket = Ticket(is_valid, is_direct, size, _is_filling(xp, column) & is_valid)
    return ticket, structure.map_present(_cleared, sample_weight)


def _column(weights: Tensor) -> Tensor:
    """The first weight of each row."""
    rank = len(weights.shape)
    return tensors.cast(
        weights[(slice(None), *[0] * (rank - 1))] if rank > 1 else weights, "float32"
    )


def _is_filling(xp: Any, weights: Tensor) -> Tensor:
    return xp.signbit(weights) & (weights >= _LIMIT)


def _cleared(weights: Tensor) -> Tensor:
    if tensors.dtype_of(weights) not in ("float32", "float64"):
        return weights  # A ticket has been rounded away.
    rows = tensors.rows(weights)
    xp, weights = numerics.of(weights)
    # Rounding up makes the mark. A compiler may give 0.0 for a constant -0.0, or for a product.
    # Joining slices would lose it too, where a sum over devices does that.
    is_last = xp.reshape(xp.arange(rows) == rows - 1, (-1, *[1] * (len(weights.shape) - 1)))
    cleared = xp.where(_is_filling(xp, weights), xp.where(is_last, xp.ceil(weights), 0), weights)
    return ops.convert_to_tensor(cleared, tensors.dtype_of(cleared))


def has_weight(sample_weight: Nested) -> Tensor:
    """For each row, whether any of its weights is not zero."""

    def of(weights: Tensor) -> Tensor:
        weights = weights if tensors.is_float(weights) else tensors.cast(weights, "float32")
        found, rank = (weights > 0) | (weights < _LIMIT), len(weights.shape)
        return ops.any(found, tuple(range(1, rank))) if rank > 1 else found

    return functools.reduce(operator.or_, map(of, structure.present(sample_weight)))


def marks(sample_weight: Nested) -> Tensor:
    """The number of rows that have the mark, as a float."""
    xp, column = numerics.of(_column(structure.present(sample_weight)[0]))
    return numerics.count(xp, xp.signbit(column) & (column == 0))
