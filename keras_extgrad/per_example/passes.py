"""Both passes of a step, with a gradient for each example on the way to that of the batch."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any

from keras import ops

from keras_extgrad import autodiff, backend
from keras_extgrad.batch import micro
from keras_extgrad.compat import keras as private
from keras_extgrad.core import backward, empty, sealing
from keras_extgrad.core.pending import Pending
from keras_extgrad.core.plan import Plan
from keras_extgrad.per_example import apart, capture, examples, rowwise, shares, trial
from keras_extgrad.per_example.examples import Examples, Group
from keras_extgrad.per_example.shares import Shares
from keras_extgrad.per_example.terms import Factors
from keras_extgrad.protocol.context import Phase
from keras_extgrad.protocol.hook import lend
from keras_extgrad.protocol.ledger import Refusal
from keras_extgrad.protocol.part import Part
from keras_extgrad.values import structure, tensors
from keras_extgrad.values.types import MaybeTensor, Nested, Tensor, Tensors
from keras_extgrad.watch.cache import Cache
from keras_extgrad.watch.walk import parts_of

_STATES = "_extgrad_example_states"


class Passes:
    """Runs both passes over a batch or its parts, in the way that the model's code allows.

    Args:
        plan: The model and its hooks. It has to have been surveyed.
        whole: The rows of this replica.
    """

    def __init__(self, plan: Plan, whole: Part) -> None:
        self._plan, self._whole = plan, whole
        trial.check_suits(plan, whole)
        self._is_known = rowwise.is_known(plan)
        self._is_strict = any(hook.strict_examples for hook in plan.example_hooks)
        # A row that is left out has to be taken out of the logged penalty, which needs its own.
        has_penalty = self._is_strict and any(layer.activity_regularizer for layer in plan.layers)
        self.is_together = self._is_known and capture.suits_rules(plan) and not has_penalty
        if self.is_together:
            return
        self._states = vars(plan.model).setdefault(_STATES, Cache())
        self._roots = [*parts_of(plan), *filter(callable, [plan.loss])]
        entry = self._states.find(self._roots)
        leaves, skeleton = structure.flatten((whole.x, whole.y, whole.sample_weight))
        data = skeleton, *((len(leaf.shape), leaf.dtype) for leaf in leaves)
        key = plan.but(watched={}), data
        if not self._is_known and key not in entry.results:
            trial.run(plan, whole, entry.snapshot)
            entry.results[key] = True
            self._states.learn(entry.snapshot)

    def groups(self) -> tuple[backward.Result, list[Group]]:
        """The terms of the gradient of each example's own loss."""
        found = self._together(self._whole) if self.is_together else self._apart(self._whole)[0]
        return found.result, found.groups

    def each(self) -> Examples:
        """The result with those gradients."""
        found = self._as_batch(self._whole, None)
        weights = found.result.pending.variables

        def of_rows(group: Group, index: int) -> Tensor:
            own, weight = group.sums[index], weights[index]
            return (
                ops.zeros((group.rows, *weight.shape), weight.dtype) if own is None else own.each()
            )

        gradients = [
            _joined([of_rows(group, index) for group in found.groups])
            if any(group.sums[index] for group in found.groups)
            else None
            for index in range(len(weights))
        ]
        return _with_weights(found, gradients, found.result.pending)

    def weighed(self, count: int = 1, *, masked: bool = True) -> Callable[[Part], Examples]:
        """A function that gives, for each of `count` parts, the result as the hooks weigh it.

        `masked` is whether the model's output may have masks.
        """
        plan, whole = self._plan, self._whole
        if self._is_strict:
            return self._strictly
        are_even = not masked and whole.sample_weight is None
        if self._is_known and (are_even or (self.is_together and count == 1 and whole.is_whole)):
            return functools.partial(self._by_shares, Shares(whole.size))
        with self._learning():
            found = shares.measure(plan, whole, count)
        return functools.partial(self._by_shares, found)

    # The two rules for an example's loss

    def _strictly(self, part: Part) -> Examples:
        """From each example's own loss. Code that is not known never sees two rows."""
        if self.is_together:
            with sealing.without_metrics(self._plan, but=private.output_losses(self._plan.model)):
                found = self._keeping_nothing(self._together(part))
                return self._combined(part, found, _first(part))
        found, rows = self._apart(part, with_regularizers=self._weighs_regularizers)
        found = self._keeping_nothing(found)
        factors = self._fixed_factors(found, rows) if self._weighs_regularizers else 1.0
        if rows.are_in_turn:
            found = examples.with_every_weight(found)
        with sealing.without_metrics(self._plan):
            return self._combined(part, found, factors * _first(part) if part.is_first else None)

    def _keeping_nothing(self, found: Examples) -> Examples:
        strict = next(hook for hook in self._plan.example_hooks if hook.strict_examples)
        for name in found.statistics:
            raise ValueError(
                f"Hook '{strict.name}' has `strict_examples`, so the data may reach the model only "
                f"through the weighed gradients. But the forward pass assigns '{name}', which "
                "could keep a statistic of them. Freeze that layer, or use one without state."
            )
        return found

    def _by_shares(self, divided: Shares, part: Part) -> Examples:
        """From each example's part in the batch's loss."""
        found = self._as_batch(part, divided)
        if not self._weighs_regularizers:
            return self._combined(part, found, _first(part))
        if found.factors is None:
            return self._combined(part, found, None)
        factors = ops.divide_no_nan(ops.sum(found.factors, 0), tensors.scalar(part.size))
        return self._combined(part, found, factors)

    # The passes

    def _together(self, part: Part) -> Examples:
        return examples.together(self._plan, part)

    def _apart(
        self, part: Part, divided: Shares | None = None, *, with_regularizers: bool = False
    ) -> tuple[Examples, apart.Rows]:
        plan = self._plan

        def of_row(row: Part) -> examples.Row:
            with _applied(divided):
                return examples.of_row(plan, row, with_regularizers=with_regularizers)

        rows = apart.Rows(plan, part, self._states.find(self._roots))
        with self._learning():
            return examples.one_by_one(plan, part, rows, of_row), rows

    def _as_batch(self, part: Part, divided: Shares | None) -> Examples:
        """The examples' terms, with all else as a pass over the whole part gives it."""
        if self.is_together:
            with _applied(divided):
                return self._together(part)
        with_regularizers = divided is not None and self._weighs_regularizers
        alone, rows = self._apart(part, divided, with_regularizers=with_regularizers)
        with self._learning(), _applied(divided):
            whole = examples.together(self._plan, part, with_terms=False)
        ledger = whole.result.pending.ledger
        if divided is not None and not self._is_known:
            rows = apart.Rows(self._plan, part, self._states.find(self._roots))
            with self._learning():
                fault = shares.check(self._plan, part, divided, whole, alone, rows)
            ledger.entries.update(empty.ledger_of(part, fault).entries)
        statistics = list(dict.fromkeys(whole.statistics + alone.statistics))
        return dataclasses.replace(
            whole, groups=alone.groups, statistics=statistics, factors=alone.factors
        )

    def _learning(self) -> contextlib.AbstractContextManager[None]:
        """What the model's own code changes in this context calls for no new trial."""
        return contextlib.nullcontext() if self.is_together else self._states.running(self._roots)

    # The batch's gradient

    def _combined(self, part: Part, found: Examples, regularized: float | MaybeTensor) -> Examples:
        """The mean of the gradients times what the hooks make of their norms, and regularisers.

        `regularized` is the factor of those, or `None` for none.
        """
        plan, norms, pending = self._plan, norms_of(found.groups), found.result.pending
        phase = Phase(part, plan.hookset.step, training=plan.training)
        phase.losses = pending.losses
        # Asking costs nothing where the values are at hand, and saves masking every tensor.
        can_ask = not backend.compiler.tracing() and backend.values.is_on_host(norms)
        are_finite, factors = can_ask and bool(ops.all(ops.isfinite(norms))), ops.ones_like(norms)
        for hook in plan.example_hooks:
            ctx = phase.context(hook)
            if (own := lend(hook.on_example_norms, norms, ctx)) is not None:
                own = ctx.conform(own, norms, "The vector of factors")
                factors = ops.where(ops.logical_or(factors == 0, own == 0), 0, factors * own)
                norms = ops.where(own == 0, 0, norms * ops.abs(own))
        if self._is_strict and not self.is_together and part.sample_weight is not None:
            found = examples.without(found, part, (factors == 0) & _is_weightless(part))
            pending = found.result.pending
        factors = ops.divide_no_nan(factors, tensors.cast(part.size, tensors.dtype_of(factors)))
        totals: Tensors = [None] * len(pending.variables)
        for index, group in enumerate(found.groups):
            own = factors if len(found.groups) == 1 else factors[index : index + 1]
            weighing = Factors(own, are_finite=are_finite)
            weighed: Iterable[Any] = (s and s.total(weighing) for s in group.sums)
            totals = list(map(autodiff.add, totals, weighed))
        ledger = pending.ledger + empty.ledger_of(part, phase.ledger)
        pending = dataclasses.replace(pending, ledger=ledger)
        found = _with_weights(found, empty.values_of(part, totals), pending)
        pending = found.result.pending + self._weight_penalties(pending, regularized)
        return dataclasses.replace(found, result=dataclasses.replace(found.result, pending=pending))

    @functools.cached_property
    def _penalised(self) -> list[Any]:
        return [w for w in self._plan.model.trainable_weights if w.regularizer is not None]

    @property
    def _weighs_regularizers(self) -> bool:
        """Whether a `compute_loss` of the user's decides how much they count."""
        has_own_loss = self._plan.hookset.has_own_loss and self._plan.loss is None
        return has_own_loss and bool(self._penalised)

    def _fixed_factors(self, found: Examples, rows: apart.Rows) -> Tensor:
        """The regularisers' factors, from a made-up row, since no example may decide them.

        The real rows have to agree with it, or the step gets a fault.
        """
        of_row = functools.partial(
            examples.of_row, self._plan.but(watched={}), with_regularizers=True
        )
        fixed = rows.on_made_up_row(lambda row: of_row(row).factors)
        fixed = ops.zeros(len(self._penalised)) if fixed is None else fixed
        gaps = ops.abs((0 if found.factors is None else found.factors) - fixed)
        differs = ops.any(gaps > 1e-4 * ops.abs(fixed))
        message = Refusal(
            f"The `compute_loss` of model '{self._plan.model.name}' weighs the regularisers by "
            "the data, so they cannot be kept apart from the examples. Use a fixed weight."
        )
        differs = ops.logical_or(differs, ops.logical_not(ops.all(ops.isfinite(fixed))))
        found.result.pending.ledger.add("fault", message, ops.cast(differs, "float32"))
        return fixed

    def _weight_penalties(self, pending: Pending, factors: float | Tensor) -> Pending:
        """The regularisers times `factors`, a number or one for each. They belong to no example."""
        weights, penalised, idle = pending.variables, self._penalised, self._plan.idle
        if factors is None or not penalised:
            return Pending(None, idle=idle)

        def penalty(values: Tensors) -> tuple[Tensor, Nested]:
            pairs = zip(penalised, values, strict=True)
            each = ops.stack([tensors.scalar(ops.sum(w.regularizer(v))) for w, v in pairs])
            return ops.sum(factors * each), ()

        total, _, pullback = autodiff.vjp(penalty, list(map(backend.autodiff.source, penalised)))
        found = dict(zip(map(id, penalised), pullback(ops.ones_like(total)), strict=True))
        gradients = [capture.dense_like(found.get(id(weight)), weight) for weight in weights]
        total = total if pending.loss is None else ops.cast(total, pending.loss.dtype)
        return Pending(gradients, weights, loss=total, idle=idle)


def step(
    plan: Plan, whole: Part, count: int, has_masks: Callable[[], bool]
) -> tuple[Pending, Nested]:
    """A step in `count` micro-batches, for a plan with hooks that see the examples' norms."""
    for hook in plan.example_hooks:
        if hook.expected_batch_size is not None:
            size = int(hook.expected_batch_size)
            whole = dataclasses.replace(whole, size=size, rows=tensors.rows(whole.x))
    masked, passes = has_masks(), Passes(plan, whole)
    weighed = passes.weighed(count, masked=masked)

    def of_part(part: Part) -> tuple[Pending, Nested]:
        found = weighed(part)
        return dataclasses.replace(found.result.pending, updates=found.updates), found.output

    return micro.summed(plan, whole, count, of_part, may_loop=passes.is_together)


def _applied(divided: Shares | None) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext() if divided is None else divided.applied()


def _first(part: Part) -> float | MaybeTensor:
    """1 for the first part of a batch, which brings in the regularisers, and else 0 or `None`."""
    if not part.is_first or isinstance(part.replica, int):
        return float(part.replica == 0) if part.is_first else None
    return ops.cast(ops.equal(part.replica, 0), "float32")


def _is_weightless(part: Part) -> Tensor:
    """For each row, whether none of its sample weights is above zero."""
    flags = [tensors.cast(w, "float32") > 0 for w in structure.present(part.sample_weight)]
    rows = [ops.any(f, tuple(range(1, len(f.shape)))) if len(f.shape) > 1 else f for f in flags]
    return ops.logical_not(functools.reduce(ops.logical_or, rows))


def norms_of(groups: list[Group]) -> Tensor:
    def of_group(group: Group) -> Tensor:
        squares = [backend.values.here(found.squares()) for found in group.sums if found]
        return ops.sqrt(sum(squares[1:], squares[0]) if squares else ops.zeros((group.rows,)))

    return _joined(list(map(of_group, groups)))


def _joined(groups: Tensors) -> Tensor:
    return groups[0] if len(groups) == 1 else ops.concatenate(groups)


def _with_weights(found: Examples, gradients: Tensors, pending: Pending) -> Examples:
    pairs = zip(gradients, pending.variables, strict=True)
    weights = [backend.values.here(g, private.stored_value(w)) for g, w in pairs]
    result = dataclasses.replace(
        found.result, pending=dataclasses.replace(pending, weights=weights)
    )
    return dataclasses.replace(found, result=result)
