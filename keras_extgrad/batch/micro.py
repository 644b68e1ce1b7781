"""Cuts a replica's rows into micro-batches, runs them one after another, and adds them up.

A compiled step traces the first part, which shows what there is to add up, and then one loop for
each run of equal parts. Where something could not leave a loop, every part is traced.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_extgrad import autodiff, backend
from keras_extgrad.batch import analysis, pieces, reductions
from keras_extgrad.compat import keras as private
from keras_extgrad.core import interception
from keras_extgrad.core.pending import Pending
from keras_extgrad.core.plan import Plan
from keras_extgrad.inside import segments
from keras_extgrad.protocol.ledger import Ledger, Refusal
from keras_extgrad.protocol.part import Part
from keras_extgrad.values import state, structure, tensors
from keras_extgrad.values.types import Nested, Tensor, Tensors


class Yield(NamedTuple):
    """What one part gives, or several.

    Attributes:
        pending: Its step.
        rows: Nested tensors that are joined along their first axis.
        sums: Tensors that are added up.
    """

    pending: Pending
    rows: Nested = None
    sums: Tensors | None = None


# Takes a part, and the `sums` of those before it.
Compute = Callable[[Part, Tensors | None], Yield]


def summed(
    plan: Plan,
    whole: Part,
    count: int,
    compute: Callable[[Part], tuple[Pending, Nested]],
    *,
    may_loop: bool = True,
) -> tuple[Pending, Nested]:
    """`Cuts.summed`, for parts that are batches of their own."""
    if count == 1:
        return compute(whole)
    if not can_cut_labels(whole):
        raise ValueError(
            f"`micro_batches` cuts the labels as it cuts the inputs, but the labels are "
            f"{tensors.describe(whole.y)} for the inputs {tensors.describe(whole.x)}. Give them, "
            "and their weights, one row for each row of an input."
        )
    checks = (cuts := Cuts(plan, whole, count)).check_inputs(plan)
    pending, output = cuts.summed(compute, may_loop=may_loop)
    return dataclasses.replace(pending, ledger=checks + pending.ledger), output


def can_cut_labels(part: Part) -> bool:
    """False if a label or a weight is known to have other rows than every input."""
    rows = {tuple(leaf.shape)[:1] for leaf in structure.flatten(part.x)[0]} | {(None,), ()}
    labels = structure.flatten((part.y, part.sample_weight))[0]
    return all(tuple(leaf.shape)[:1] in rows for leaf in labels)


class Cuts:
    """Every tensor is cut by its own rows, and its first parts have a row more than the last.

    Args:
        plan: The model and its hooks.
        whole: This replica's rows.
        count: The number of parts that was asked for. There may be fewer.
        found: How the model's results add up, if that is known.
    """

    def __init__(
        self, plan: Plan, whole: Part, count: int, found: reductions.Reductions | None = None
    ) -> None:
        for layer in plan.layers if whole.replicas > 1 else ():
            if getattr(layer, "synchronized", False) and layer.trainable:
                raise ValueError(
                    f"Layer '{layer.name}' has `synchronized=True`, but with "
                    f"`micro_batches={count}` the replicas need not run as many micro-batches "
                    "each. Leave out one of the two."
                )
        self.plan, self.whole, self.count = plan, whole, count
        leaves = structure.flatten((whole.x, whole.y, whole.sample_weight))[0]
        self._rows = [tensors.rows(leaf) if len(leaf.shape) else None for leaf in leaves]
        self._inputs = [
            n for n in self._rows[: len(structure.flatten(whole.x)[0])] if n is not None
        ]
        self._is_known = all(isinstance(n, int | None) for n in self._rows)
        self._may_be_empty = False
        self._parts = self._number_of_parts(found)
        self._tables = _tables(plan)

    def _number_of_parts(self, found: reductions.Reductions | None) -> Any:
        xp: Any = np if self._is_known else ops
        if len(self._inputs) == 1:
            return _number(xp.clip(self._inputs[0], 1, self.count))
        rows = xp.stack(self._inputs)
        counts = xp.arange(1, self.count + 1, dtype="int32")
        fits = counts <= xp.maximum(xp.min(rows), 1)
        if found is None or found.has_means:
            # A mean over the rows of any one input has to get the same share.
            divides = xp.all(rows[:, None] % counts == 0, axis=0)
            fits &= divides | (xp.min(rows) == xp.max(rows))
        elif self._is_known and min(rows) > 1 and not (found.added or _has_state(self.plan)):
            # Nothing takes a mean over a part, so a small input can run out before the others. One
            # of a single row may be broadcast.
            fits, self._may_be_empty = counts <= max(rows), min(rows) < min(self.count, max(rows))
        return _number(xp.max(xp.where(fits, counts, 1)))

    def check_inputs(self, plan: Plan) -> Ledger:
        """The fault of inputs whose rows differ in number, if the model relates them."""
        ledger, first = Ledger(), self._inputs[0]
        if len(self._inputs) == 1 or (self._is_known and len(set(self._inputs)) == 1):
            return ledger
        if analysis.mixes_inputs(plan, self.whole):
            counts = f"{self._inputs} rows" if self._is_known else "different numbers of rows"
            message = Refusal(
                f"The inputs of model '{self.plan.model.name}' have {counts}, and `micro_batches` "
                "cuts each along its first axis. But a row of the output seems to depend on other "
                "rows, as on a table that all share. Keep such a table in a layer, or leave out "
                "`micro_batches`."
            )
            differ = [ops.not_equal(first, other) for other in self._inputs[1:]]
            ledger.add("fault", message, tensors.scalar(ops.any(ops.stack(differ))))
        return ledger

    def summed(
        self, compute: Callable[[Part], tuple[Pending, Nested]], *, may_loop: bool = True
    ) -> tuple[Pending, Nested]:
        """The sum of the steps that `compute` gives for the parts, and their outputs, joined."""
        pending, output, _ = self.over(lambda part, _: Yield(*compute(part)), may_loop=may_loop)
        return pending, output

    def over(self, compute: Compute, *, after: Nested = None, may_loop: bool = True) -> Yield:
        """What all parts give together.

        Args:
            compute: Runs one part.
            after: Tensors that have to be ready before the first part starts.
            may_loop: False if `compute` keeps a tensor by another way than its result.
        """

        def with_tables(part: Part, sums: Tensors | None) -> Yield:
            with backend.autodiff.rewound(self._tables, [table for table, _ in self._tables]):
                return compute(part, sums)

        whole = autodiff.after(self.whole, after) if structure.flatten(after)[0] else self.whole
        total, rows = _apart(with_tables(self._cut(whole, 0), None))
        pieces = [rows]
        loops = may_loop and self._can_loop(rows)
        for start, stop in self._runs() if loops else self._singles():
            if loops and not (isinstance(stop, int) and stop - start == 1):
                total, rows = self._in_loop(with_tables, total, pieces[0], (start, stop))
            else:
                total, rows = self._next(with_tables, total, pieces[-1], start)
            pieces.append(rows)
        return _together(total, structure.map_tensors(_join, *pieces))

    # Cutting

    def _size(self, rows: Any, index: Any) -> Any:
        is_larger = index < rows % self._parts
        extra = int(is_larger) if isinstance(is_larger, bool) else ops.cast(is_larger, "int32")
        return rows // self._parts + extra

    def _cut(self, whole: Part, index: Any, like: Any = None) -> Part:
        """The part at `index`. In a loop, `like` may name one that has the same sizes."""
        like, parts = index if like is None else like, self._parts
        is_known = self._is_known and isinstance(index, int)

        def take(leaf: Tensor, rows: Any) -> Tensor:
            if rows is None:
                return leaf
            start = index * (rows // parts) + (min if is_known else ops.minimum)(
                index, rows % parts
            )
            return take_rows(leaf, start, self._size(rows, like))

        leaves, skeleton = structure.flatten((whole.x, whole.y, whole.sample_weight))
        x, y, weights = structure.unflatten(skeleton, map(take, leaves, self._rows))
        first = self._inputs[0]
        rows = first / parts if self._may_be_empty else self._size(first, like)
        all_y = whole.y if whole.replicas == 1 else None
        place = {"rows": rows, "index": index, "count": self.count, "all_y": all_y}
        return dataclasses.replace(self.whole, x=x, y=y, sample_weight=weights, **place)

    def _singles(self) -> list[tuple[int, int]]:
        return [(i, i + 1) for i in range(1, self._parts if self._is_known else self.count)]

    def _runs(self) -> list[tuple[int, Any]]:
        """The spans of the parts after the first in which all have the same sizes, if known."""
        if not self._is_known:
            return [(1, self._parts)]
        ends = {n % self._parts for n in self._rows if n is not None} - {0} | {1, self._parts}
        return list(itertools.pairwise(sorted(ends)))

    # Running

    def _can_loop(self, rows: Any) -> bool:
        plan, (output, _, _) = self.plan, rows
        leaves = structure.flatten((self.whole, output))[0]
        return (
            backend.compiler.can_fold(equal_rows=self._is_known)
            and self.whole.replicas == 1  # They cannot meet in a loop.
            and not self._overlaps
            and not any(part.uses_host for part in plan.participants)
            and not any(map(interception.subscribers_of, (plan.model, *plan.layers)))
            and all(backend.values.entries(leaf) is leaf for leaf in leaves)
            and all(len(leaf.shape) for leaf in structure.flatten(output)[0])
        )

    @property
    def _overlaps(self) -> bool:
        """Whether the parts may run side by side, as they can on several devices."""
        return len(segments.devices(self.plan.layers)) > 1

    def _next(
        self, compute: Compute, total: Yield, last: Nested, index: int
    ) -> tuple[Yield, Nested]:
        whole, carried = self.whole, _carried(total.pending.updates, self.plan.layers)
        if not self._overlaps:
            # Nothing else would stop a compiler from running the parts side by side in memory.
            earlier = total.pending.by_loss or total.pending.weights, total.pending.loss, last
            whole, carried = autodiff.after((whole, carried), earlier)
        run = functools.partial(compute, self._cut(whole, index), total.sums)
        with state.Scope(carried):
            own = run() if self._is_known else _only_if(index < self._parts, run, total.pending)
        own, rows = _apart(own)
        return _sum(total, own), rows

    def _in_loop(
        self, compute: Compute, total: Yield, first: Nested, span: tuple[int, Any]
    ) -> tuple[Yield, Nested]:
        total = total._replace(sums=total.sums and list(map(ops.convert_to_tensor, total.sums)))
        (carried, skeleton), (like, nesting) = structure.flatten(total), structure.flatten(first)

        def turn(index: Tensor, carried: Tensors) -> tuple[Tensors, Tensors]:
            so_far = structure.unflatten(skeleton, carried)
            part = self._cut(self.whole, index, span[0] if self._is_known else None)
            with state.Scope(_carried(so_far.pending.updates, self.plan.layers)):
                own, rows = _apart(compute(part, so_far.sums))
            return structure.flatten(_sum(so_far, own))[0], structure.flatten(rows)[0]

        carried, joined = backend.compiler.fold(turn, span, carried, like)
        return structure.unflatten(skeleton, carried), structure.unflatten(nesting, joined)


def take_rows(tensor: Tensor, start: Any, size: Any) -> Tensor:
    """`size` rows from `start`. If the size is a number, a trace goes on knowing it."""
    if (
        isinstance(start, int)
        or not isinstance(size, int)
        or backend.values.entries(tensor) is not tensor
    ):
        return backend.values.take_rows(tensor, start, start + size)
    rest = [-1 if n is None else n for n in tensor.shape[1:]]
    corner = ops.stack([start, *[ops.zeros_like(start)] * len(rest)])
    return ops.slice(tensor, corner, [size, *rest])


def _number(value: Any) -> Any:
    return value if ops.is_tensor(value) else int(value)


def _has_state(plan: Plan) -> bool:
    floats = (weight for weight in plan.model.weights if "float" in weight.dtype)
    return bool(plan.hooks) or not all(weight.trainable for weight in floats)


def _tables(plan: Plan) -> state.Values:
    """Reads each embedding once for all parts. A graph copies a whole table at each reading."""
    layers = [layer for layer in plan.layers if isinstance(layer, keras.layers.Embedding)]
    tables = [table for layer in layers for table in layer.trainable_weights]
    direct = filter(backend.autodiff.is_direct, tables if backend.compiler.tracing() else ())
    return [(table, backend.values.hold(state.current(table), copy=False)) for table in direct]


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


def _only_if(has_rows: Tensor, run: Callable[[], Yield], earlier: Pending) -> Yield:
    """`run()`, for a part of which the trace does not know whether it has any rows."""

    def with_shapes() -> Yield:
        # The zeros that stand in for a dense gradient need a shape, which a trace may have lost.
        pending = (found := run()).pending
        for gradients in (pending.weights or [], *pending.by_loss.values()):
            gradients[:] = map(backend.values.shaped_like, gradients, pending.variables)
        return found

    found, updates = backend.compiler.or_zeros(has_rows, with_shapes), {}
    for key, (variable, value) in found.pending.updates.items():
        before = earlier.updates[key][1] if key in earlier.updates else state.current(variable)
        updates[key] = variable, ops.where(has_rows, value, before)
    return found._replace(pending=dataclasses.replace(found.pending, updates=updates))


# Adding up


def _apart(found: Yield) -> tuple[Yield, Nested]:
    """What keeps its shape as parts are added, and what grows with their rows."""
    pending, is_listed = found.pending, backend.values.lists_rows
    gradients = pending.weights, pending.by_loss
    listed = structure.map_tensors(lambda g: g if is_listed(g) else None, gradients)
    weights, by_loss = structure.map_tensors(lambda g: None if is_listed(g) else g, gradients)
    fixed = {"weights": weights, "by_loss": by_loss, "ledger": pending.ledger.without("list")}
    grows = found.rows, pending.ledger.of("list"), listed
    return Yield(dataclasses.replace(pending, **fixed), None, found.sums), grows


def _together(total: Yield, grown: Any) -> Yield:
    """The reverse of `_apart`."""
    rows, collected, (weights, by_loss) = grown
    ledger = Ledger({("list", key): value for key, value in collected.items()})
    listed = Pending(weights, ledger=ledger, by_loss=by_loss, idle=total.pending.idle)
    return Yield(total.pending + listed, rows, total.sums)


def _sum(a: Yield, b: Yield) -> Yield:
    sums = a.sums and [u + v for u, v in zip(a.sums, b.sums or (), strict=True)]
    return Yield(a.pending + b.pending, None, sums)


def _join(*parts: Tensor) -> Tensor:
    if backend.values.lists_rows(parts[0]):
        return functools.reduce(backend.values.add, parts)
    return pieces.joined(*parts)
