"""The steps of `fit` and `evaluate`, up to the update."""

import dataclasses
import functools

from keras import ops

from keras_extgrad import autodiff, backend
from keras_extgrad.batch import analysis, losses, micro, parts, reductions, two_passes
from keras_extgrad.compat import keras as private
from keras_extgrad.core import backward, forward
from keras_extgrad.core.pending import Pending, with_reported
from keras_extgrad.core.plan import Plan
from keras_extgrad.core.pull import Route
from keras_extgrad.core.recorder import Recorder
from keras_extgrad.protocol.part import Part
from keras_extgrad.values import state, structure, tensors
from keras_extgrad.values.types import Nested, Tensor, Tensors


def step(plan: Plan, part: Part, divisors: losses.Divisors | None = None) -> tuple[Pending, Nested]:
    """Both passes. Returns the step, in which the assignments wait too, and the model's output."""
    pullback, passed = forward.differentiate(Route(plan, training=True), part, divisors)
    pending = backward.run(pullback, passed).pending
    return dataclasses.replace(pending, updates=passed.updates), passed.output


def test_step(plan: Plan, part: Part) -> tuple[Pending, Nested]:
    """The forward pass of `evaluate`, which makes its assignments at once."""
    passed = forward.run(Route(plan, training=False, recording=False), part)
    state.commit(passed.updates)
    loss = with_reported(parts.values_of(part, passed.objective.total), passed.ledger)
    return Pending(None, loss=loss, rows=tensors.rows(part.x), ledger=passed.ledger), passed.output


def split_step(plan: Plan, whole: Part, count: int, *, masked: bool) -> tuple[Pending, Nested]:
    """`step` in `count` micro-batches. `masked` is whether the model's output has masks."""
    route = Route(plan, training=True)
    if not plan.network.whole_batch:
        return micro.summed(plan, whole, count, functools.partial(step, plan))
    found = analysis.ahead_of_step(route, whole, count)
    cuts = micro.Cuts(plan, whole, count, found)
    checks = reductions.check(route, whole, found, count) + cuts.check_inputs(route)
    if forward.adds_up(route, whole, found) and not two_passes.is_asked_for(plan, found):
        pending, output = _in_one_pass(plan, cuts, masked=masked)
    else:
        pending, output = two_passes.step(plan, cuts, found)
    ledger = parts.ledger_of(whole, checks) + pending.ledger
    return dataclasses.replace(pending, ledger=ledger), output


def _in_one_pass(plan: Plan, cuts: micro.Cuts, *, masked: bool) -> tuple[Pending, Nested]:
    whole, in_parts = cuts.whole, cuts.summed
    if not masked or private.compiled_loss(plan.model) is None:
        return in_parts(functools.partial(step, plan, divisors=losses.divisors(whole)))

    # Each part's loss is divided by what the masks leave of all parts, so those are found first.
    with backend.autodiff.random_state()():
        _, preview = in_parts(functools.partial(_preview, plan))
    divisors = losses.divisors(whole, lambda _: preview)
    pending, output = in_parts(functools.partial(step, plan, divisors=divisors))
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
    recorder = Recorder(Route(plan, training=True, recording=False), part)
    with backend.autodiff.scope() as scope, recorder.observing():
        output = autodiff.detach(plan.network.call(part.x, True))
    return Pending(None, updates=scope.updates), output


def _masks(output: Nested) -> Tensors:
    return structure.present(structure.map_present(private.get_mask, output))


def _count(mask: Tensor) -> Tensor:
    return ops.sum(ops.cast(mask, "int32"))
