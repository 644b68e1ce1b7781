"""Keeps a part without rows out of the sums.

Such a part still has to run the step, since the others wait for it, and every mean that it takes is
NaN.
"""

import dataclasses

import keras
from keras import ops

from keras_extgrad.core.pending import Pending
from keras_extgrad.protocol.ledger import Ledger, only_if
from keras_extgrad.protocol.part import Part
from keras_extgrad.values import state, tensors
from keras_extgrad.values.types import Same, Tensor


def pending_of(part: Part, pending: Pending) -> Pending:
    """`pending`, with nothing in it if `part` has no rows."""
    sums = {name: getattr(pending, name) for name in ("weights", "loss", "by_loss", "losses")}
    ledger = ledger_of(part, pending.ledger)
    return dataclasses.replace(pending, ledger=ledger, **values_of(part, sums))


def values_of(part: Part, value: Same) -> Same:
    """`value`, with zeros for its tensors if `part` has no rows."""
    return value if (has_rows := _has_rows(part)) is None else only_if(has_rows, "total", value)


def ledger_of(part: Part, ledger: Ledger) -> Ledger:
    """`ledger`, with nothing in its entries if `part` has no rows."""
    if (has_rows := _has_rows(part)) is None:
        return ledger
    return Ledger({key: only_if(has_rows, key[0], value) for key, value in ledger.entries.items()})


def updates_of(part: Part, updates: state.Updates) -> state.Updates:
    """`updates` less the NaNs that come of having no rows.

    The others stand: seeds move on, and synchronised statistics stay the same in all replicas.
    """
    if (has_rows := _has_rows(part)) is None:
        return updates

    def choose(variable: keras.Variable, value: Tensor) -> Tensor:
        if not tensors.is_float(value):
            return value
        sound = ops.logical_or(has_rows, ops.isfinite(value))
        return ops.where(sound, value, ops.cast(state.current(variable), value.dtype))

    return {key: (variable, choose(variable, value)) for key, (variable, value) in updates.items()}


def _has_rows(part: Part) -> Tensor | None:
    """A boolean tensor, or `None` where there are sure to be rows."""
    if not part.may_be_empty:
        return None
    rows = tensors.rows(part.x)
    return None if isinstance(rows, int) and rows > 0 else ops.greater(rows, 0)
