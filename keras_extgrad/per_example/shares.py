"""Divides a batch's loss among its rows, so that their gradients add up to that of stock `fit`."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import Any

from keras import ops

from keras_extgrad import backend
from keras_extgrad.batch import micro, passes
from keras_extgrad.compat import keras as private
from keras_extgrad.core import dry_run, row_losses
from keras_extgrad.core.forward import Recording
from keras_extgrad.core.pending import Pending
from keras_extgrad.core.plan import Plan
from keras_extgrad.per_example import apart, capture, memory
from keras_extgrad.per_example.examples import Examples
from keras_extgrad.protocol import gathering
from keras_extgrad.protocol.ledger import Ledger, Refusal
from keras_extgrad.protocol.part import Part
from keras_extgrad.values import structure
from keras_extgrad.values.types import Nested, Tensor, Tensors


@dataclasses.dataclass(frozen=True)
class Shares:
    """What the rows have to know of their batch.

    Attributes:
        size: Its number of rows.
        divisors: In the order of the calls, what the losses divide by that count a mask or weights.
            It is `None` if all such counts are those of the rows at hand.
    """

    size: Any
    divisors: Tensors | None = None

    def applied(self) -> contextlib.AbstractContextManager[None]:
        """The context of one forward pass."""
        coming = iter(self.divisors or ())
        return row_losses.as_parts(self.size, lambda own: next(coming, own))


def measure(plan: Plan, whole: Part, count: int) -> Shares:
    """From a forward pass in `count` micro-batches, of which a compiler keeps only the masks."""

    def of_part(part: Part) -> tuple[Pending, Nested]:
        found, places = dict[str, Tensor](), itertools.count()
        with row_losses.as_parts(part.size, lambda own: found.setdefault(str(next(places)), own)):
            passed = _forward(plan, part)
        return Pending(None, updates=passed.updates, losses=found), None

    with _without_effect(plan):
        pending, _ = micro.summed(plan, whole, count, of_part, may_loop=False)
    found = list((pending.losses or {}).values())
    return Shares(whole.size, gathering.summed(found) if found else [])


def check(
    plan: Plan,
    part: Part,
    shares: Shares,
    whole: Examples,
    alone: Examples,
    rows: apart.Rows,
) -> Ledger:
    """A fault unless the losses that the rows had `alone` add up to that of the `whole` part.

    Dropout would keep them from doing so, so a model that has seeds is compared in inference
    mode. One whose loss is random there too cannot be checked.
    """
    ledger, total, losses = Ledger(), whole.result.pending.loss, alone.losses
    is_random = plan.training and bool(private.seed_states(plan.model))
    plan = plan.but(training=False) if is_random else plan

    def run(given: Part) -> tuple[Tensor | None, Nested]:
        with shares.applied():
            passed = _forward(plan, given)
        return passed.objective.total, passed.output

    if is_random and total is not None:
        with _without_effect(plan):
            total = run(part)[0]
            groups = [] if total is None else rows.map(lambda row: run(row)[0])
        losses = ops.concatenate([values for _, values in groups]) if groups else None
    if total is None or losses is None:
        return ledger
    is_half = any("float16" in layer.compute_dtype for layer in plan.layers)
    allowed = (5e-2 if is_half else 3e-3) * ops.sum(ops.abs(losses)) + 1e-6
    differs = ops.abs(ops.sum(losses) - total) > allowed
    if backend.compiler.tracing() or differs:
        with _without_effect(plan):
            first = structure.flatten(run(part))[0]
            with apart.Reseeded([], 1):
                again = run(dataclasses.replace(part, replica=gathering.draw_number(part, 1)))
        same = map(ops.all, map(ops.equal, first, structure.flatten(again)[0]))
        differs = functools.reduce(ops.logical_and, same, differs)
    message = Refusal(
        f"The loss of model '{plan.model.name}' is not the sum of parts that its rows have alone, "
        f"so hook '{plan.example_hooks[0].name}' cannot weigh them. A layer or the loss mixes the "
        "rows, or a loss or a penalty is not a mean over them. Let a loss function return one "
        "value for each row, and give `add_loss` a mean. Or set `strict_examples = True` in the "
        "hook, to train on each example's own loss."
    )
    ledger.add("fault", message, ops.cast(differs, "float32"))
    return ledger


def _forward(plan: Plan, part: Part) -> Recording:
    with backend.autodiff.unrecorded():
        return passes.run(capture.of_rows(plan).but(watched={}), part)


@contextlib.contextmanager
def _without_effect(plan: Plan) -> Iterator[None]:
    with dry_run.without_effect(plan.model), memory.attributes(plan):
        yield
