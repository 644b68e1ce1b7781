"""The forward pass over any part of a batch, whose loss counts as it does in the whole batch."""

import dataclasses
import functools

from keras_extgrad import backend
from keras_extgrad.backend.interface import Pullback
from keras_extgrad.batch import analysis, gathered, losses, micro, reductions
from keras_extgrad.batch.leftovers import Leftovers
from keras_extgrad.batch.results import Results
from keras_extgrad.compat import keras as private
from keras_extgrad.core import forward as forwards
from keras_extgrad.core import loss
from keras_extgrad.core.forward import Around, Body, Forward, Recording
from keras_extgrad.core.loss import Divisors, Outcome
from keras_extgrad.core.objective import Objective
from keras_extgrad.core.plan import Plan
from keras_extgrad.protocol import gathering
from keras_extgrad.protocol.ledger import Ledger
from keras_extgrad.protocol.part import Part
from keras_extgrad.values import structure
from keras_extgrad.values.types import Nested, Tensor, Tensors


def run(plan: Plan, part: Part, *, around: Around | None = None) -> Recording:
    """Runs the model and its loss, with nothing kept for a backward pass or assigned."""
    part, body = _model_and_loss(plan, part, None)
    return forwards.run(Forward(plan, part, around=around), body)


def differentiate(
    plan: Plan, part: Part, divisors: Divisors | None = None, *, around: Around | None = None
) -> tuple[Pullback, Recording]:
    """`run`, ready for a backward pass. A micro-batch needs `divisors`."""
    inputs = structure.map_present(_unless_sparse, part.x) if plan.by_hand else None
    part, body = _model_and_loss(plan, part, divisors)
    return forwards.differentiate(Forward(plan, part, around=around), body, inputs)


def _unless_sparse(x: Tensor) -> Tensor | None:
    """Few of the operations on a sparse input have a derivative for it."""
    return None if backend.values.is_sparse(x) else x


def _model_and_loss(plan: Plan, part: Part, divisors: Divisors | None) -> tuple[Part, Body]:
    """The body of the pass, after what has to be found out ahead of it."""
    if not plan.whole_batch:
        part = dataclasses.replace(part, whole_batch=False)
    is_shared, checks, leftovers = part.whole_batch and not part.is_whole, Ledger(), None
    if is_shared and part.count == 1:
        found = analysis.ahead_of_step(plan, part)
        checks = reductions.check(plan, part, found)
        if adds_up(plan, part, found):
            divisors = losses.divisors(plan, part)
        else:
            leftovers = Leftovers(plan)

    def body(forward: Forward, inputs: Nested) -> tuple[Nested, Objective, Exception | None]:
        rows, output = loss.call_model(forward, inputs)
        if not is_shared:
            return output, *_own_loss(forward, rows, output, divisors)
        forward.ledger += checks
        results = Results(forward.plan, part, output)
        if leftovers is None:
            results.keep_sums_whole(part)
            return output, *_own_loss(forward, rows, output, divisors)
        flat = results.weighed(results.flatten(output), part)
        return output, *whole_loss(forward, rows, results, flat, leftovers)

    return part, body


def adds_up(plan: Plan, part: Part, found: reductions.Reductions | None) -> bool:
    """Whether the parts' own losses are known to add up to that of the whole batch."""
    has_labels = part.y is not None and private.compiled_loss(plan.model) is not None
    if not (has_labels or plan.hookset.has_own_loss or plan.loss is not None):
        return found is None or all(one.is_in_order for one in found.outputs)
    is_plain = found is not None and all(one.is_plain for one in found.outputs)
    return is_plain and losses.are_rowwise(plan) and micro.can_cut_labels(part)


def _own_loss(
    forward: Forward, part: Part, output: Nested, divisors: Divisors | None = None
) -> Outcome:
    compute = functools.partial(loss.compute, forward, part, divisors=divisors)
    with backend.replicas.as_one():
        return loss.checked(forward, part, output, compute)


def whole_loss(
    forward: Forward, part: Part, results: Results, flat: Tensors, leftovers: Leftovers
) -> Outcome:
    """The loss from the weighed results of this replica's rows, and those of the other replicas."""
    if part.replicas == 1:
        with leftovers.hidden():
            return _own_loss(forward, part, results.nest(flat))
    flat, whole = gathering.joined(flat, results.has_rows), gathered.whole_of(forward.plan, part)
    with backend.replicas.with_all_rows(), leftovers.hidden():
        compute = functools.partial(gathered.objective_of, forward, part, whole)
        return loss.checked(forward, part, results.nest(flat), compute)
