"""Both passes for some rows, which end in the terms of each example's gradient.

There are two ways, and neither rests on a guess about the model:

1. `together`: one pass for all rows, if `rowwise` knows all the code and every weight has a rule.
2. `one_by_one`: one pass for each row, in which no other row is there to be mixed with.
"""

import contextlib
import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import keras
from keras import ops

from keras_extgrad import backend
from keras_extgrad.batch import passes
from keras_extgrad.compat import keras as private
from keras_extgrad.core import backward, empty
from keras_extgrad.core.forward import Forward
from keras_extgrad.core.pending import Pending
from keras_extgrad.core.plan import Plan
from keras_extgrad.per_example import apart, capture, memory
from keras_extgrad.per_example.terms import Explicit, Sum, Term
from keras_extgrad.protocol.part import Part
from keras_extgrad.values import state, structure, tensors
from keras_extgrad.values.types import Nested, Tensor, Tensors


@dataclasses.dataclass(frozen=True)
class Group:
    """Some rows, with the terms of each trainable weight, or `None` if no gradient reaches it."""

    rows: Any
    sums: Sequence[Sum | None]


@dataclasses.dataclass(frozen=True)
class Examples:
    """What the two passes give.

    Attributes:
        groups: The rows, in their order.
        result: That of the backward pass, without weight gradients.
        output: The model's.
        updates: The assignments that are still to be made.
        statistics: The names of the state in which the forward pass may keep something of the rows.
        losses: Each row's part in the loss of `result`, if the rows ran alone and there is a loss.
        factors: For each row, what its loss multiplies each regulariser by, if that was asked for.
        counted: What each row has added to the metrics of layers, if the rows ran alone.
    """

    groups: list[Group]
    result: backward.Result
    output: Nested
    updates: state.Updates
    statistics: list[str]
    losses: Tensor | None = None
    factors: Tensor | None = None
    counted: state.Updates = dataclasses.field(default_factory=dict)


def together(plan: Plan, part: Part, *, with_terms: bool = True) -> Examples:
    captured = capture.Capture()
    around = captured.around if with_terms else None
    pullback, recording = passes.differentiate(capture.of_rows(plan), part, around=around)
    result = backward.run(pullback, recording, weights=False)
    found = capture.terms_of(captured.calls)
    group = Group(tensors.rows(part.x), [_sum(found[id(weight)]) for weight in recording.weights])
    statistics = memory.statistics(plan, recording.updates)
    return Examples([group], result, recording.output, recording.updates, statistics)


@dataclasses.dataclass(frozen=True)
class Row:
    """What the passes over one row give. The weight gradients of `result` lack those of `calls`."""

    result: backward.Result
    output: Nested
    updates: state.Updates
    calls: list[capture.Call]
    factors: Tensor | None


def of_row(plan: Plan, row: Part, *, with_regularizers: bool) -> Row:
    """`with_regularizers` is whether to show `compute_loss` the weights' regularisers."""
    plan = plan.but(by_row=True, regularized=with_regularizers)

    def run(with_rules: bool) -> tuple[Forward, Row]:
        captured = capture.RowCapture(plan, with_rules=with_rules)
        pullback, recording = passes.differentiate(plan, row, around=captured.around)
        result = backward.run(pullback, recording, at_gate=captured.at_gate)
        rest = list(map(capture.dense_like, result.pending.weights, recording.weights))
        pending = dataclasses.replace(result.pending, weights=rest)
        if captured.factors is not None:  # The loss goes on without them, as it would have without.
            penalties = ops.stack(list(map(ops.sum, private.weight_penalties(plan.model))))
            added = ops.sum(captured.factors * tensors.scalar(penalties)) * row.share()
            pending = dataclasses.replace(
                pending, loss=pending.loss - ops.cast(added, pending.loss.dtype)
            )
        result = dataclasses.replace(result, pending=pending)
        found = Row(result, recording.output, recording.updates, captured.calls, captured.factors)
        return recording.forward, structure.map_tensors(backend.autodiff.detach, found)

    # A derivative that the model takes itself needs the weights that a rule makes constants of.
    with contextlib.suppress(Exception):
        forward, found = run(with_rules=True)
        if None not in forward.differentiated:
            return found
    return run(with_rules=False)[1]


def one_by_one(plan: Plan, part: Part, rows: apart.Rows, run: Callable[[Part], Row]) -> Examples:
    """Puts together what `run` gives for each row. It leaves out the assignments of statistics."""
    weights = tuple(plan.model.trainable_weights)
    counts, found = zip(*rows.map(run), strict=True)
    groups = [_group(*pair, weights, part) for pair in zip(counts, found, strict=True)]
    pending = functools.reduce(operator.add, (_pending(row.result.pending) for row in found))
    _check_none_trains_itself(plan, pending)
    loss, losses = empty.values_of(part, (pending.loss, pending.losses))
    ledger, count = empty.ledger_of(part, pending.ledger), tensors.scalar(sum(counts))
    pending = dataclasses.replace(pending, loss=loss, losses=losses, ledger=ledger, rows=count)
    shown = [
        (row.result.inputs, row.result.at, row.result.activations, row.output) for row in found
    ]
    inputs, at, activations, output = apart.joined(shown)
    statistics = [path for row in found for path in memory.statistics(plan, row.updates)]

    def of_all(stacks: Tensors) -> Tensor | None:
        given = structure.present(stacks)
        return ops.concatenate(given) if given else None

    return Examples(
        groups,
        backward.Result(pending, inputs, at, activations),
        output,
        empty.updates_of(part, _updates(plan, found)) | rows.seeds(),
        list(dict.fromkeys(statistics + rows.kept)),
        of_all([row.result.pending.loss for row in found]),
        of_all([row.factors for row in found]),
        _counted(plan, counts, found),
    )


def without(found: Examples, part: Part, is_left_out: Tensor) -> Examples:
    """Takes some of the rows that ran alone out of the loss and out of the layers' metrics."""

    def of_those(stack: Tensor) -> Tensor:
        chosen = ops.reshape(is_left_out, (-1, *[1] * (len(stack.shape) - 1)))
        return empty.values_of(part, ops.sum(ops.where(chosen, stack, ops.zeros_like(stack)), 0))

    pending, updates = found.result.pending, dict(found.updates)
    if found.losses is not None:
        pending = dataclasses.replace(pending, loss=pending.loss - of_those(found.losses))
    for key, (variable, stack) in found.counted.items():
        updates[key] = variable, updates[key][1] - ops.cast(of_those(stack), variable.dtype)
    result = dataclasses.replace(found.result, pending=pending)
    return dataclasses.replace(found, result=result, updates=updates)


def with_every_weight(found: Examples) -> Examples:
    """Gives zeros for a weight that no row has reached, since a missing gradient would tell so."""
    first, *others = found.groups
    pairs = zip(first.sums, found.result.pending.variables, strict=True)
    sums = [own or Sum([Explicit(ops.zeros((first.rows, *w.shape), w.dtype))]) for own, w in pairs]
    return dataclasses.replace(found, groups=[Group(first.rows, sums), *others])


def _group(rows: Any, found: Row, weights: tuple[keras.Variable, ...], part: Part) -> Group:
    terms: dict[int, list[Term]] = {id(weight): [] for weight in weights}
    for call in found.calls:
        # Whatever the first axis of a call was, all of it belongs to the one row.
        count = ops.shape(call.gradient)[1]
        for key, own in capture.terms_of([structure.map_tensors(apart.merged, call)]).items():
            terms.get(key, []).extend(term.grouped(rows, count) for term in own)
    for weight, rest in zip(weights, found.result.pending.weights, strict=True):
        if rest is not None:
            terms[id(weight)].append(
                Explicit(rest * tensors.cast(part.size, tensors.dtype_of(rest)))
            )
    return Group(rows, list(map(_sum, terms.values())))


def _sum(terms: list[Term]) -> Sum | None:
    return Sum(terms) if terms else None


def _pending(stacked: Pending) -> Pending:
    loss, losses = apart.summed((stacked.loss, stacked.losses))
    ledger = apart.ledger_of(stacked.ledger)
    return Pending(None, stacked.variables, loss, ledger=ledger, idle=stacked.idle, losses=losses)


def _updates(plan: Plan, found: tuple[Row, ...]) -> state.Updates:
    """Metrics add up over the rows, as over replicas. Other harmless values are alike in all."""
    metrics, alike = set(map(id, plan.model.metrics_variables)), memory.of_weights_alone(plan)
    updates = state.Updates()
    for key, (variable, stack) in (item for row in found for item in row.updates.items()):
        if key in metrics:
            before = updates[key][1] if key in updates else state.current(variable)
            updates[key] = variable, before + ops.cast(ops.sum(stack, 0), variable.dtype)
        elif key in alike:
            updates[key] = variable, stack[0]
    return updates


def _counted(plan: Plan, counts: tuple[Any, ...], found: tuple[Row, ...]) -> state.Updates:
    of_losses = {id(v) for mean in private.output_losses(plan.model) for v in mean.variables}

    def stack(variable: keras.Variable, rows: Any, row: Row) -> Tensor:
        own = row.updates.get(id(variable))
        return ops.zeros((rows, *variable.shape), variable.dtype) if own is None else own[1]

    return {
        id(v): (v, ops.concatenate([stack(v, *pair) for pair in zip(counts, found, strict=True)]))
        for v in plan.model.metrics_variables
        if id(v) not in of_losses and any(id(v) in row.updates for row in found)
    }


def _check_none_trains_itself(plan: Plan, pending: Pending) -> None:
    owners = {key[0] for key in pending.ledger.of("total") | pending.ledger.of("list")}
    for layer in (layer for layer in plan.layers if id(layer) in owners):
        raise ValueError(
            f"Layer '{layer.name}' trains itself from the whole batch's gradient, which no "
            "example's gradient would count. Freeze it, or write it in Keras."
        )
