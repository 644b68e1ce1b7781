"""Splits a batch over replicas and micro-batches, and sums what its parts give."""

import dataclasses
import functools
import re
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from keras_extgrad import autodiff, backend, private
from keras_extgrad.protocol.context import Part
from keras_extgrad.protocol.ledger import Ledger
from keras_extgrad.step import objective
from keras_extgrad.step.pending import Pending, is_overwritten
from keras_extgrad.values import state, structure, tensors
from keras_extgrad.values.types import Nested, Tensor, Tensors

# Replicas


def of_batch(x: Nested, y: Nested, sample_weight: Nested) -> Part:
    """This replica's rows, and their place in the whole batch."""
    part = alone(x, y, sample_weight)
    if part.replicas == 1:
        return part
    rows = ops.cast(tensors.rows(x), "float32")
    return dataclasses.replace(part, size=backend.replicas.all_sum([rows])[0], rows=rows)


def alone(x: Nested, y: Nested = None, sample_weight: Nested = None) -> Part:
    """This replica's rows as a batch of their own, for a call in which replicas need not meet."""
    replicas = backend.replicas
    place = {"replica": replicas.index(), "replicas": (count := replicas.count())}
    divisor = 1 if replicas.are_apart else count
    return Part(x, y, sample_weight, tensors.batch_size(x), divisor=divisor, **place)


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


def divisors(whole: Part, output: Callable[[Nested], Nested] | None = None) -> objective.Divisors:
    """Measures, once for all parts, what each output's loss is divided by in the whole batch.

    Args:
        whole: This replica's rows.
        output: Gives the shapes and masks of the output for those rows, from that of a part.
    """
    found: list[Tensors] = []

    def in_whole(measure: objective.Measure, of_part: Nested) -> Tensors:
        if not found:
            own = measure(whole, output(of_part) if output else of_part)
            found.append(backend.replicas.all_sum(own))
        return found[0]

    return in_whole


# A replica may get no rows in an epoch's last batch. It still has to run the step, since the
# others wait for it, and every mean that it takes is NaN. The next three keep that out of the sums.


def values_of(part: Part, value: Nested) -> Nested:
    """`value`, with zeros for its tensors if `part` has no rows."""
    if (has_rows := _has_rows(part)) is None:
        return value

    def zero(tensor: Tensor) -> Tensor:
        return ops.where(has_rows, tensor, ops.zeros((), tensors.dtype_of(tensor)))

    return structure.map_tensors(lambda leaf: backend.values.map_entries(zero, leaf), value)


def ledger_of(part: Part, ledger: Ledger) -> Ledger:
    """`ledger`, with nothing in its entries if `part` has no rows."""
    if (has_rows := _has_rows(part)) is None:
        return ledger

    def drop(rows: Tensor) -> Tensor:
        return rows[: ops.where(has_rows, ops.shape(rows)[0], 0)]

    return Ledger(
        {
            key: structure.map_tensors(drop, value) if key[0] == "list" else values_of(part, value)
            for key, value in ledger.entries.items()
        }
    )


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


# Micro-batches


def over_micro_batches(
    compute: Callable[[Part], tuple[Pending, Nested]],
    whole: Part,
    count: int,
    layers: list[keras.Layer],
    *,
    overlap: bool,
) -> tuple[Pending, Nested]:
    """Sums the steps that `compute` gives for `count` parts of `whole`, and joins the outputs.

    Args:
        compute: Gives the step of one part, and the model's output.
        whole: This replica's rows.
        count: The number of parts.
        layers: The model's layers.
        overlap: Whether the parts may run side by side, as they can on several devices.
    """
    rows = tensors.rows(whole.x)
    is_known = isinstance(rows, int)
    total, output = compute(_cut(whole, rows, count, 0))
    outputs = [output]
    for index in range(1, min(count, rows) if is_known else count):
        batch, carried = whole, _carried(total.updates, layers)
        if not overlap:
            # Nothing else would stop a compiler from running the parts side by side in memory.
            batch, carried = autodiff.after(
                (whole, carried), (total.by_loss or total.weights, total.loss)
            )
        part = _cut(batch, rows, count, index)
        with state.Scope(carried):
            if is_known:
                pending, output = compute(part)
            else:
                pending, output = _unless_empty(compute, part, total.updates)
        total += pending
        outputs.append(output)
    return total, structure.map_tensors(_join, *outputs)


def _carried(updates: state.Updates, layers: list[keras.Layer]) -> state.Values:
    """The assignments that the next part starts from: seeds, moving means and their like.

    A layer that rewrites one of its weights, as `SpectralNormalization` does, is to do so once for
    a batch. So each part finds that layer's weights as the first part did.
    """
    rewritten = {
        id(variable)
        for layer in layers
        if any(id(w) in updates for w in private.own_parameters(layer))
        for variable in private.own_variables(layer)
    }
    return [update for key, update in updates.items() if key not in rewritten]


def _cut(whole: Part, rows: Any, count: int, index: int) -> Part:
    # The first `rows % count` parts have one row more, so only the last ones can be empty.
    minimum: Any = min if isinstance(rows, int) else ops.minimum
    start, stop = (i * (rows // count) + minimum(i, rows % count) for i in (index, index + 1))
    leaves, skeleton = structure.flatten((whole.x, whole.y, whole.sample_weight))
    for leaf in leaves:
        if len(leaf.shape) and isinstance(rows, int) and leaf.shape[0] not in (None, rows):
            raise ValueError(
                f"`micro_batches` splits every input and label along its first axis, but these "
                f"have {rows} and {leaf.shape[0]} rows. Give all the same number."
            )
    take = functools.partial(backend.values.take_rows, start=start, stop=stop)
    x, y, weights = structure.unflatten(skeleton, [take(v) if len(v.shape) else v for v in leaves])
    return dataclasses.replace(
        whole, x=x, y=y, sample_weight=weights, rows=stop - start, index=index, all_y=whole.y
    )


def _unless_empty(
    compute: Callable[[Part], tuple[Pending, Nested]], part: Part, earlier: state.Updates
) -> tuple[Pending, Nested]:
    """`compute(part)`, for a part of which the trace does not know whether it has any rows."""

    def with_shapes() -> tuple[Pending, Nested]:
        # The zeros that stand in for a dense gradient need a shape, which a trace may have lost.
        pending, output = compute(part)
        for gradients in (pending.weights or [], *pending.by_loss.values()):
            gradients[:] = map(backend.values.shaped_like, gradients, pending.variables)
        return pending, output

    has_rows = part.rows > 0
    pending, output = backend.compiler.or_zeros(has_rows, with_shapes)
    updates = {}
    for key, (variable, value) in pending.updates.items():
        before = earlier[key][1] if key in earlier else state.current(variable)
        updates[key] = variable, ops.where(has_rows, value, before)
    return dataclasses.replace(pending, updates=updates), output


def _join(*parts: Tensor) -> Tensor:
    return backend.values.join_rows(parts) if len(parts[0].shape) else parts[0]
