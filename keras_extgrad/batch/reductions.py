"""How the results of a part add up to those of the whole batch, and the check of that in a step.

The *results* of a forward pass are the tensors of its output, and then its `add_loss` values. One
that has rows is joined by rows. Any other is a sum over the rows or a mean, or else it compares
them, and then no part can tell it. For two pieces `a` and `b` of `m` and `n` rows:

    f(a and b) = f(a) + f(b)                    a sum
    f(a and b) = (m f(a) + n f(b)) / (m + n)    a mean

`analysis.py` finds out which it is.
"""

import dataclasses
from typing import Any

from keras import ops

from keras_extgrad import backend
from keras_extgrad.batch import pieces
from keras_extgrad.core import dry_run
from keras_extgrad.core.plan import Plan
from keras_extgrad.inside import recompute
from keras_extgrad.protocol.ledger import Ledger, Refusal
from keras_extgrad.protocol.part import Part
from keras_extgrad.values import structure, tensors
from keras_extgrad.values.types import Tensor

WAYS_OUT = (
    "Return the tensors that it needs as outputs, row by row, and compute it in the loss, which "
    "sees the whole batch. Or give the model `whole_batch=False` to compute it for each part alone."
)

# A difference below this is rounding, however small the values are.
FLOOR = 1e-6
# The most rows of each piece in the check of a step.
_SAMPLE = 8


@dataclasses.dataclass
class Reduction:
    """How one result adds up.

    Attributes:
        subject: Names it in an error.
        has_rows: Whether one of its axes grows with the rows.
        axis: That axis.
        blocks: How many times it goes through the rows, as when two views are concatenated.
        is_output: Whether it is one of the output's tensors.
        is_plain: Whether it has one row for each of the input's, and further axes.
        is_sum: Whether the parts' values count in full, and not by their shares of the rows.
        is_checked: Whether each step is to check all that.
        is_settled: False if no trial could tell, so that the check takes two whole parts.
    """

    subject: str
    has_rows: bool
    axis: int = 0
    blocks: int = 1
    is_output: bool = True
    is_plain: bool = False
    is_sum: bool = False
    is_checked: bool = False
    is_settled: bool = True

    @property
    def is_joined(self) -> bool:
        """Whether the parts' values stand beside each other as they are."""
        return self.has_rows and self.is_output

    @property
    def is_in_order(self) -> bool:
        """Whether the parts' values only have to be concatenated."""
        return self.has_rows and not self.axis and self.blocks == 1

    def by_rows(self, value: Tensor, xp: Any = ops) -> Tensor:
        """`value` with a first axis that goes through the rows once. `xp` may be NumPy."""
        value = xp.moveaxis(value, self.axis, 0) if self.axis else value
        return xp.stack(xp.split(value, self.blocks), axis=1) if self.blocks > 1 else value

    def as_given(self, value: Tensor) -> Tensor:
        """The reverse of `by_rows`."""
        if self.blocks > 1:
            value = ops.concatenate(ops.unstack(value, self.blocks, axis=1))
        return ops.moveaxis(value, 0, self.axis) if self.axis else value

    def gap(self, xp: Any, whole: Any, a: Any, b: Any, share: float | Tensor) -> tuple[Any, Any]:
        """How far `whole` is from what two pieces give, and a scale. `share` is that of `a`."""
        if self.is_joined:
            whole, a, b = (self.by_rows(value, xp) for value in (whole, a, b))
            a, b = xp.concatenate([a, b]), xp.zeros_like(whole)
        elif not self.is_sum:
            a, b = a * share, b * (1 - share)
        return xp.sum(xp.abs(whole - a - b)), xp.sum(xp.abs(whole) + xp.abs(a) + xp.abs(b))

    @property
    def refusal(self) -> Refusal:
        if self.is_joined:
            why = "has rows that are in no order which parts of the batch could be joined in."
        elif self.is_settled:
            why = (
                "is neither a sum nor a mean over the rows: it compares them, counts some of their "
                "positions, or adds a sum to a mean or a constant, which need an `add_loss` each."
            )
        else:
            why = (
                "is no mean over the rows, and made-up rows did not show whether it is a sum. Real "
                "ones can, with `run_eagerly=True`."
            )
        return Refusal(
            f"{self.subject} {why} No micro-batch or replica can give its part of it. {WAYS_OUT}"
        )


@dataclasses.dataclass
class Reductions:
    """Those of the tensors of a model's output, and of its `add_loss` values."""

    outputs: list[Reduction]
    added: list[Reduction]

    @property
    def all(self) -> list[Reduction]:
        return self.outputs + self.added

    @property
    def are_settled(self) -> bool:
        return all(one.is_settled for one in self.all)

    @property
    def has_means(self) -> bool:
        return not all(one.is_joined or one.is_sum for one in self.all)


def tolerance(plan: Plan) -> float:
    return max(recompute.rounding_of(plan.model), 1e-3)


def check(plan: Plan, part: Part, found: Reductions | None, count: int = 1) -> Ledger:
    """The faults of results that do not add up as `found` says, in a replica's `count` parts."""
    ledger, model = Ledger(), plan.model
    if found is not None and part.replicas > 1:
        _check_replicas(plan, part, found, ledger)
    if found is None or not any(one.is_checked for one in found.all):
        return ledger
    a, b = pieces.ends(part, count, _SAMPLE if found.are_settled else None)
    with dry_run.without_effect(model):
        results = [pieces.totals(plan, piece)[0] for piece in (pieces.together(a, b), a, b)]
    for one, *values in zip(found.all, *results, strict=False):
        if one.is_checked:
            gap, scale = one.gap(ops, values[0], values[1], values[2], 0.5)
            # A value that is not finite passes: the loss or the loss scale shows that.
            failed = gap > tolerance(plan) * scale + FLOOR
            ledger.add("fault", one.refusal, tensors.scalar(failed))
    return ledger


def _check_replicas(plan: Plan, part: Part, found: Reductions, ledger: Ledger) -> None:
    for hook in plan.hooks if not all(one.is_in_order for one in found.outputs) else ():
        if hook.supplies_gradient and hook.needs_whole_batch and not hook.at:
            raise ValueError(
                f"Hook '{hook.name}' needs the output of all replicas, but its first axis does not "
                "go through the rows once. Give its tensors one row for each of the input's."
            )
    inputs = [leaf for leaf in structure.flatten(part.x)[0] if len(leaf.shape)]
    if len(inputs) > 1 and found.has_means:
        rows = ops.stack([tensors.scalar(tensors.rows(leaf)) for leaf in inputs])
        shares = ops.divide_no_nan(rows, backend.replicas.all_sum([rows])[0])
        message = Refusal(
            f"Model '{plan.model.name}' adds a mean over rows, but the replicas have other shares "
            "of one input than of another, so it is not known how much each one counts. Give every "
            f"input a number of rows that {part.replicas} divides. Or: {WAYS_OUT}"
        )
        ledger.add("fault", message, tensors.scalar(ops.max(shares) - ops.min(shares) > 1e-6))
