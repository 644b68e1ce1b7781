"""Both passes of a step, with a gradient for each example on the way to that of the batch."""

import dataclasses
from collections.abc import Callable
from typing import Any

from keras import ops

from keras_extgrad import autodiff, backend, private
from keras_extgrad.per_example import capture, trial
from keras_extgrad.per_example.terms import Explicit, Factors, Sum
from keras_extgrad.protocol.context import Part, Phase
from keras_extgrad.protocol.hook import lend
from keras_extgrad.step import backward, forward, parts
from keras_extgrad.step.pending import Pending
from keras_extgrad.step.plan import Plan, Watched
from keras_extgrad.values import state, tensors
from keras_extgrad.values.types import Nested, Tensor, Tensors

# Keeps the seeds of a batch's rows apart from one another, and from those of later steps.
_SEED_STRIDE = 1_000_003


class Examples:
    """Runs both passes through the hooks, and holds what the examples' gradients are made of.

    Args:
        plan: The model and its hooks. It has to have been surveyed.
        part: The rows.
        training: The mode of the layers.
        by_hand: Whether a user has asked for the result, and not a step of `fit`.
        loss: What takes the place of the model's loss, if anything.
        watched: The sites whose gradients that user asks for.

    Attributes:
        passed: The forward pass.
        result: That of the backward pass, without weight gradients.
    """

    def __init__(
        self,
        plan: Plan,
        part: Part,
        *,
        training: bool = True,
        by_hand: bool = False,
        loss: Any = None,
        watched: Watched | None = None,
    ) -> None:
        self._options = {"training": training, "by_hand": by_hand, "loss": loss}
        self._plan, self._part = plan, part
        self._layout = trial.layout_for(plan, part, **self._options)
        route = capture.Capture(plan, self._layout.units, watched=watched, **self._options)
        pullback, self.passed = forward.differentiate(route, part)
        self.result = backward.run(pullback, self.passed, weights=False)
        if self._layout.units is not None:
            self._sums = route.sums(self.passed.weights)
            self.result.pending.ledger.entries.update(parts.ledger_of(part, route.checks).entries)
        else:
            found = capture.map_rows(self._of_row, (part.x, part.y, part.sample_weight))
            self._sums = [None if each is None else Sum([Explicit(each)]) for each in found]

    def _of_row(self, row: Nested, index: Tensor) -> Tensors:
        whole, offset = self._part, (index + 1) * _SEED_STRIDE
        part = dataclasses.replace(
            whole, x=row[0], y=row[1], sample_weight=row[2], rows=1, replica=whole.replica + offset
        )
        seeds = [v for v, _ in self.passed.updates.values() if private.is_seed_state(v)]
        shift = ops.stack([offset, ops.zeros_like(offset)])
        with state.Scope((v, state.current(v) + ops.cast(shift, v.dtype)) for v in seeds):
            route = capture.OwnLosses(self._plan, **self._options)
            pullback, passed = forward.differentiate(route, part)
            found = backward.run(pullback, passed, inputs=False).pending.weights
        found = list(map(capture.dense_like, found, passed.weights))
        return [
            g if g is None else g * tensors.cast(whole.size, tensors.dtype_of(g)) for g in found
        ]

    def each(self) -> backward.Result:
        """The result with each example's gradient of each weight."""
        return self._with(self._map(Sum.each), self.result.pending)

    def norms(self) -> Tensor:
        squares = [
            backend.values.here(found) for found in self._map(Sum.squares) if found is not None
        ]
        return ops.sqrt(sum(squares[1:], squares[0]) if squares else ops.zeros((self._rows,)))

    def combined(self) -> backward.Result:
        """The result with the mean of the gradients, each times what the hooks make of its norm."""
        part, plan, norms = self._part, self._plan, self.norms()
        phase = Phase(part, plan.network.step, training=self._options["training"])
        phase.hooks, phase.statistics = plan.hooks, self._layout.statistics
        phase.by_hand, phase.losses = self._options["by_hand"], self.passed.objective.terms
        # Asking costs nothing where the values are at hand, and saves masking every tensor.
        can_ask = not backend.compiler.tracing() and backend.values.is_on_host(norms)
        are_finite, factors = can_ask and bool(ops.all(ops.isfinite(norms))), ops.ones_like(norms)
        for hook in plan.example_hooks:
            ctx = phase.context(hook)
            if (own := lend(hook.on_example_norms, norms, ctx)) is not None:
                own = ctx.conform(own, norms, "The vector of factors")
                factors = ops.where(ops.logical_or(factors == 0, own == 0), 0, factors * own)
                norms = ops.where(own == 0, 0, norms * ops.abs(own))
        factors = ops.divide_no_nan(factors, tensors.cast(part.size, tensors.dtype_of(factors)))
        weighing = Factors(factors, are_finite=are_finite)
        weights = parts.values_of(part, self._map(lambda found: found.total(weighing)))
        ledger = self.result.pending.ledger + parts.ledger_of(part, phase.ledger)
        result = self._with(weights, dataclasses.replace(self.result.pending, ledger=ledger))
        return dataclasses.replace(result, pending=result.pending + self._weight_penalties())

    @property
    def _rows(self) -> Any:
        return tensors.rows(self._part.x)

    def _map(self, function: Callable[[Sum], Tensor]) -> Tensors:
        return [None if found is None else function(found) for found in self._sums]

    def _with(self, gradients: Tensors, pending: Pending) -> backward.Result:
        pairs = zip(gradients, self.passed.weights, strict=True)
        weights = [backend.values.here(g, private.stored_value(w)) for g, w in pairs]
        return dataclasses.replace(
            self.result, pending=dataclasses.replace(pending, weights=weights)
        )

    def _weight_penalties(self) -> Pending:
        """The regularisers belong to no example. The first part of a batch brings them in."""
        weights, idle = self.passed.weights, self._plan.idle
        penalised = [w for w in weights if w.regularizer is not None and self._part.is_first]
        if not penalised:
            return Pending(None, idle=idle)
        if (factor := self._layout.regularized) is None:
            raise ValueError(
                f"The `compute_loss` of model '{self._plan.model.name}' weighs the regularisers by "
                "the data, so they cannot be kept apart from the examples. Use a fixed weight."
            )

        def penalty(values: Tensors) -> tuple[Tensor, Nested]:
            pairs = zip(penalised, values, strict=True)
            total = sum(backend.values.scalar(ops.sum(w.regularizer(v))) for w, v in pairs)
            return factor * total * ops.cast(ops.equal(self._part.replica, 0), "float32"), ()

        total, _, pullback = autodiff.vjp(penalty, list(map(backend.autodiff.source, penalised)))
        found = dict(zip(map(id, penalised), pullback(ops.ones_like(total)), strict=True))
        gradients = [capture.dense_like(found.get(id(weight)), weight) for weight in weights]
        loss = self.result.pending.loss
        total = total if loss is None else ops.cast(total, loss.dtype)
        return Pending(gradients, weights, loss=total, idle=idle)


def step(plan: Plan, part: Part) -> tuple[Pending, Nested]:
    """`train.step` for a plan with hooks that see the examples' norms."""
    for hook in plan.example_hooks:
        if hook.expected_batch_size is not None:
            size = int(hook.expected_batch_size)
            part = dataclasses.replace(part, size=size, rows=tensors.rows(part.x))
    examples = Examples(plan, part)
    pending = dataclasses.replace(examples.combined().pending, updates=examples.passed.updates)
    return pending, examples.passed.output
