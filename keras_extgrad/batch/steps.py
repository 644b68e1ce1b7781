"""The steps of `fit` and `evaluate` over micro-batches and replicas, up to the update."""

import dataclasses
import functools
from collections.abc import Callable

from keras import ops

from keras_extgrad import autodiff, backend
from keras_extgrad.batch import analysis, losses, micro, passes, reductions, replicas, two_passes
from keras_extgrad.compat import keras as private
from keras_extgrad.core import combining, dry_run, empty
from keras_extgrad.core.forward import Forward
from keras_extgrad.core.loss import Divisors
from keras_extgrad.core.pending import Pending, with_reported
from keras_extgrad.core.plan import Plan
from keras_extgrad.protocol.part import Part
from keras_extgrad.values import state, structure, tensors
from keras_extgrad.values.types import Nested, Tensor, Tensors


def _step(plan: Plan, part: Part, divisors: Divisors | None = None) -> tuple[Pending, Nested]:
    pullback, recording = passes.differentiate(plan, part, divisors)
    pending = combining.run(pullback, recording).pending
    return dataclasses.replace(pending, updates=recording.updates), recording.output


def test(plan: Plan, part: Part) -> tuple[Tensor | None, Nested]:
    """A step of `evaluate`, which makes its assignments at once. Gives the loss and the output."""
    recording = passes.run(plan, part)
    state.commit(recording.updates)
    loss = with_reported(empty.values_of(part, recording.objective.total), recording.ledger)
    rows = tensors.rows(part.x)
    replicas.report(plan, Pending(None, loss=loss, rows=rows, ledger=recording.ledger))
    return loss, recording.output


def train(
    plan: Plan, whole: Part, count: int, has_masks: Callable[[], bool]
) -> tuple[Pending, Nested]:
    """Both passes over a replica's rows, in `count` micro-batches. Gives the step and the output.

    `has_masks` tells whether that output has any.
    """
    if count == 1:
        return _step(plan, whole)
    masked = has_masks()
    if not plan.whole_batch:
        return micro.summed(plan, whole, count, functools.partial(_step, plan))
    found = analysis.ahead_of_step(plan, whole, count)
    cuts = micro.Cuts(plan, whole, count, found)
    checks = reductions.check(plan, whole, found, count) + cuts.check_inputs(plan)
    if passes.adds_up(plan, whole, found) and not two_passes.is_asked_for(plan, found):
        pending, output = _in_one_pass(plan, cuts, masked=masked)
    else:
        pending, output = two_passes.step(plan, cuts, found)
    ledger = empty.ledger_of(whole, checks) + pending.ledger
    return dataclasses.replace(pending, ledger=ledger), output


def _in_one_pass(plan: Plan, cuts: micro.Cuts, *, masked: bool) -> tuple[Pending, Nested]:
    whole, in_parts = cuts.whole, cuts.summed
    if not masked or private.compiled_loss(plan.model) is None:
        return in_parts(functools.partial(_step, plan, divisors=losses.divisors(plan, whole)))

    # Each part's loss is divided by what the masks leave of all parts, so those are found first.
    with dry_run.without_effect(plan.model):
        _, preview = in_parts(functools.partial(_preview, plan))
    divisors = losses.divisors(plan, whole, lambda _: preview)
    pending, output = in_parts(functools.partial(_step, plan, divisors=divisors))
    message = (
        f"The masks of model '{plan.model.name}' differ between two runs on the same rows, and "
        f"`micro_batches={cuts.count}` needs them ahead to weigh each part's loss. Draw what "
        "decides a mask from a `keras.random.SeedGenerator`, or leave out `micro_batches`."
    )
    if not backend.compiler.is_pure() or any(part.uses_host for part in plan.participants):
        for a, b in zip(_masks(preview), _masks(output), strict=True):
            pending.ledger.add("fault", message, ops.cast(_count(a) != _count(b), "float32"))
    return pending, output


def _preview(plan: Plan, part: Part) -> tuple[Pending, Nested]:
    """The output that a part is going to have. A compiler drops all of it but the masks."""
    with backend.autodiff.scope() as scope, Forward(plan.but(recording=False), part).observing():
        output = autodiff.detach(plan.hookset.call(part.x, True))
    return Pending(None, updates=scope.updates), output


def _masks(output: Nested) -> Tensors:
    return structure.present(structure.map_present(private.get_mask, output))


def _count(mask: Tensor) -> Tensor:
    return ops.sum(ops.cast(mask, "int32"))
