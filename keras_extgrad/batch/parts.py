"""Splits a batch over replicas, and sums what they give."""

import dataclasses
import re
from typing import Any

import keras
from keras import ops

from keras_extgrad import backend
from keras_extgrad.core.pending import Pending, is_overwritten
from keras_extgrad.protocol.ledger import Ledger, only_if
from keras_extgrad.protocol.part import Part
from keras_extgrad.values import state, structure, tensors
from keras_extgrad.values.types import Nested, Tensor


def of_batch(x: Nested, y: Nested, sample_weight: Nested) -> Part:
    """This replica's rows, and their place in the whole batch."""
    part = alone(x, y, sample_weight)
    if part.replicas == 1:
        return part
    rows = ops.cast(tensors.rows(x), "float32")
    return dataclasses.replace(part, size=backend.replicas.all_sum([rows])[0], rows=rows)


def alone(x: Nested, y: Nested = None, sample_weight: Nested = None) -> Part:
    """This replica's rows as a batch of their own, for a call in which replicas need not meet."""
    replica, count = backend.replicas.index(), backend.replicas.count()
    return Part(x, y, sample_weight, tensors.batch_size(x), replica=replica, replicas=count)


def over_replicas(pending: Pending) -> Pending:
    """The sum of all replicas' steps, less their own assignments."""
    if backend.replicas.count() == 1:
        return pending
    summed = pending.weights, pending.loss, pending.rows, pending.by_loss, pending.losses
    backend.replicas.check_alike(_layout(pending))
    leaves, skeleton = structure.flatten(summed)
    leaves = backend.replicas.all_sum(leaves)
    weights, loss, rows, by_loss, losses = structure.unflatten(skeleton, leaves)
    for index, value in enumerate(pending.weights or ()):
        if value is not None and is_overwritten(pending.variables, index):
            weights[index] = ops.max(backend.replicas.all_gather(value[None]), axis=0)
    ledger = ledger_over_replicas(pending.ledger)
    sums = {"weights": weights, "loss": loss, "rows": rows, "by_loss": by_loss, "losses": losses}
    return dataclasses.replace(pending, ledger=ledger, updates={}, **sums)


def _layout(pending: Pending) -> dict[str, Any]:
    """What has to be the same in all replicas. Each process has other `id`s for the same hooks."""

    def label(key: Any) -> Any:
        # The numbers in automatic names depend on what else a process has made.
        return re.sub(r"_\d+", "", str(key[1] if isinstance(key, tuple) else key))

    return {
        "no gradient for the weights": [
            i for i, g in enumerate(pending.weights or ()) if g is None
        ],
        "entries": [(kind, label(key)) for kind, key in pending.ledger.entries],
        "tensors in those": len(structure.flatten(pending.ledger)[0]),
        "assigned variables": [tuple(v.shape) for v, _ in pending.updates.values()],
    }


def ledger_over_replicas(ledger: Ledger) -> Ledger:
    if backend.replicas.count() == 1:
        return ledger
    leaves, skeleton = structure.flatten(ledger.without("list"))
    result = structure.unflatten(skeleton, backend.replicas.all_sum(leaves))
    for key, value in ledger.of("list").items():
        result.add("list", key, structure.map_present(backend.replicas.all_gather, value))
    return result


# A replica may get no rows in an epoch's last batch. It still has to run the step, since the
# others wait for it, and every mean that it takes is NaN. The next three keep that out of the sums.


def values_of(part: Part, value: Nested) -> Nested:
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


def _has_rows(part: Part) -> Tensor:
    """A boolean tensor, or `None` where there are sure to be rows."""
    if part.replicas == 1:
        return None
    rows = tensors.rows(part.x)
    return None if isinstance(rows, int) and rows > 0 else ops.greater(rows, 0)
