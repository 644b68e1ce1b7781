"""The end of a step: the weight hooks, the optimizer, and the hooks' own updates."""

import contextlib
import dataclasses
import functools
import operator
import warnings
from collections.abc import Callable, Collection
from typing import Any

import keras
from keras import ops

from keras_extgrad import backend
from keras_extgrad.compat import keras as private
from keras_extgrad.core import assignments, loss_scale, sealing, weight_hooks
from keras_extgrad.core.logs import SKIPPED, Logs, failure
from keras_extgrad.core.pending import Pending, scaled
from keras_extgrad.core.plan import Plan
from keras_extgrad.protocol import copies
from keras_extgrad.protocol.context import Phase, totals_of
from keras_extgrad.protocol.hook import Participant, optimizers_of, overrides
from keras_extgrad.protocol.ledger import Ledger, Refusal
from keras_extgrad.protocol.part import Part
from keras_extgrad.values import state, tensors
from keras_extgrad.values.types import Tensor, Tensors


@dataclasses.dataclass(frozen=True)
class Update:
    """What a step is applied to.

    Attributes:
        plan: The hooks.
        idle: The `id` of each participant that has no part in this step.
        optimizer: What tells the loss scale.
        scales_loss: Whether it has one.
        logs: Takes what the hooks log.
        optimize: Takes gradients with the loss scale in them, their weights, and under a dynamic
            scale, whether they are finite.
        counter: The number of applied steps, if this update is to count them.
        afterwards: Takes what has to follow the optimizer, for one that runs later than `optimize`.
    """

    plan: Plan
    idle: Collection[int]
    optimizer: keras.Optimizer
    scales_loss: bool
    logs: Logs
    optimize: Callable[[Tensors, list[keras.Variable], Tensor | None], None]
    counter: keras.Variable | None = None
    afterwards: Callable[[Callable[[], None]], None] = operator.call


# Not empty while someone has to see the updates of all optimizers, as attached hooks do.
listeners: list[Any] = []


def if_listened_to(apply: Callable[..., Any], shown: Callable[..., Any]) -> Callable[..., Any]:
    """Stands in for an optimizer's `apply`, and goes to `shown` only while there are `listeners`.

    It has to be in place before any come: `apply` is looked up before its arguments are computed.
    """

    @functools.wraps(apply)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return (shown if listeners else apply)(*args, **kwargs)

    return wrapper


def of_model(plan: Plan, pending: Pending) -> Update:
    """The update of an `ExtGradModel`, by its own optimizer."""
    model, logs = plan.hookset.model, plan.hookset.logs
    optimize = functools.partial(_optimize, model, plan, plan.supplied or pending.is_chosen)
    counter = model._step_counter
    logs.phase = "train"
    return Update(plan, pending.idle, model.optimizer, plan.scales_loss, logs, optimize, counter)


def apply(plan: Plan, pending: Pending) -> dict[str, Tensor]:
    """Applies one step. Returns its faults, for a caller that can raise where this cannot."""
    commit = functools.partial(state.commit, due(pending))
    faults = run(of_model(plan, pending), pending, commit)
    track(plan, pending.loss, pending.rows)
    return faults


def due(pending: Pending) -> state.Updates:
    """The assignments of the forward passes."""
    waiting = pending.assignments
    return pending.updates | assignments.due(waiting) if waiting else pending.updates


def track(plan: Plan, loss: Tensor | None, rows: Any) -> None:
    """Adds the loss of some rows to the model's metrics."""
    if loss is not None:
        private.loss_tracker(plan.hookset.model).update_state(loss, sample_weight=rows)


def run(update: Update, pending: Pending, commit: Callable[[], None]) -> dict[str, Tensor]:
    """The step for the whole batch. `commit` makes the assignments of its forward pass."""
    if (strict := update.plan.strict) is None:
        return _run(update, pending, commit)
    with sealing.without_metrics(update.plan):
        return _run(update, sealing.sealed(pending, strict), commit)


def _run(update: Update, pending: Pending, commit: Callable[[], None]) -> dict[str, Tensor]:
    plan, weights = update.plan, list(pending.variables)
    scaling = loss_scale.of(update.optimizer) if update.scales_loss else {}

    def new_phase(ledger: Ledger) -> Phase:
        phase = Phase(Part(size=pending.rows), plan.hookset.step, ledger=ledger, **scaling)
        phase.losses, phase.totals = pending.losses, pending.ledger
        phase.sealed_by = None if plan.strict is None else plan.strict.name
        return phase

    gradients, phase = pending.weights, new_phase(ledger := Ledger(dict(pending.ledger.entries)))
    if pending.from_outside:
        phase.check_finite(gradients, "A gradient given to `apply_gradients`")
    if plan.weight_hooks or pending.by_loss:
        gradients = weight_hooks.run(plan, phase, pending)
    if phase.loss_scale is not None or not tensors.are_float32([*gradients, *weights]):
        gradients = loss_scale.for_optimizer(gradients, weights, phase.loss_scale)
    gradients, finite = _judged(gradients, ledger) if phase.skips_overflow else (gradients, None)
    confirming, updating, agreed = plan.confirming, plan.updating, None
    if update.idle:
        confirming = [part for part in confirming if id(part) not in update.idle]
        updating = [part for part in updating if id(part) not in update.idle]
    if confirming:
        phase = new_phase(Ledger())
        phase.accumulation = _accumulation(update, gradients)
        agreed = confirm(confirming, phase, ledger, finite)
        ledger += phase.ledger
    faults = ledger.of("fault") if ledger.entries else {}
    is_void = None if finite is None else ops.logical_not(finite)
    if faults or finite is not None:
        finite, agreed, *counts = backend.values.fetch([finite, agreed, *faults.values()])
        faults = dict(zip(faults, counts, strict=True))

    def change() -> None:
        commit()
        last = new_phase(Ledger()) if updating else phase
        last.accumulation = _accumulation(update, gradients) if updating else None
        update.optimize(gradients, weights, finite)
        finish = functools.partial(_finish, update, updating, last, ledger)
        update.afterwards(functools.partial(_when, finite, finish))

    if not faults:
        _when(agreed, change)
    elif backend.compiler.can_raise():
        with backend.compiler.asserting(faults, phase.step, waits=True):
            _when(agreed, change)
    else:
        failed = ops.any(ops.stack(list(faults.values())) > 0)
        _when(ops.logical_not(failed), lambda: _when(agreed, change))
        _log_failures(ledger, faults, failed)
        is_void = failed if is_void is None else ops.logical_or(is_void, failed)
    if ledger.entries:
        update.logs.add(ledger.of("log"), is_void)
    return faults


def _log_failures(ledger: Ledger, faults: dict[str, Tensor], failed: Tensor) -> None:
    """Counts the faults of a step that cannot raise, so that they can be reported later."""
    if not all(isinstance(message, Refusal) for message in faults):
        ledger.add("log", (0, SKIPPED, True), (ops.cast(failed, "float32"), ops.ones(())))
    for message, fault in faults.items():
        count = ops.cast(fault > 0, "float32")
        ledger.add("log", (0, failure(message), False), (count, ops.ones(())))


def _accumulation(update: Update, gradients: Tensors) -> tuple[Tensor, int] | None:
    """What `ctx.accumulation` gives, if the optimizer accumulates. It has not applied yet."""
    workers = private.workers(update.optimizer)
    counts = {
        getattr(worker, "gradient_accumulation_steps", None) or 1: worker for worker in workers
    }
    if (count := max(counts)) == 1:
        return None
    # An optimizer that gets no gradient counts no batch.
    is_called = any(gradient is not None for gradient in gradients)
    done = private.step_counter(counts[count]).value if is_called else update.plan.hookset.step()
    return ops.cast(done, "int32") % count, count


def _when(condition: Tensor | None, function: Callable[[], None]) -> None:
    """`None` is a condition that always holds."""
    function() if condition is None else backend.compiler.when(condition, function)


def _judged(gradients: Tensors, ledger: Ledger) -> tuple[Tensors, Tensor]:
    """The gradients for an optimizer with a dynamic loss scale, and whether it will take them."""
    gradients = list(gradients)
    present = [index for index, gradient in enumerate(gradients) if gradient is not None]
    finite = backend.values.all_finite([gradients[index] for index in present])
    overflow = ledger.of("overflow").get(None)
    if overflow is not None:
        finite = ops.logical_and(finite, ops.equal(overflow, 0))
        # The optimizer lowers its scale only for an overflow that it can see.
        for index in present[-1:]:
            gradients[index] = scaled(gradients[index], ops.where(finite, 1.0, float("nan")))
    return gradients, finite


def confirm(
    participants: list[Participant], phase: Phase, ledger: Ledger, finite: Tensor | None
) -> Tensor | None:
    """Whether all participants agree to the step, or `None` if none of them may refuse."""
    asked = [part for part in participants if overrides(part, "confirm_update")]
    if not asked:
        return None
    sound = [ops.equal(fault, 0) for fault in ledger.of("fault").values()]
    ready = ops.convert_to_tensor(True) if finite is None else finite
    ready = ops.all(ops.stack([*sound, ready])) if sound else ready
    agreed = None
    for part in asked:
        totals = totals_of(part, ledger)
        totals = copies.own(totals) if overrides(part, "on_update") else totals
        answer = part.confirm_update(totals, ready, phase.context(part))
        if answer is not None:
            agreed = answer if agreed is None else ops.logical_and(agreed, answer)
            ready = ops.logical_and(ready, answer)
    if agreed is not None:
        phase.ledger.add("log", (0, SKIPPED, True), (1 - ops.cast(agreed, "float32"), ops.ones(())))
    return agreed


def _optimize(
    model: keras.Model,
    plan: Plan,
    gaps: bool,
    gradients: Tensors,
    weights: list[keras.Variable],
    finite: Tensor | None,
) -> None:
    """`gaps` is whether a weight without a gradient is no surprise."""
    if (weights and not gaps) or any(gradient is not None for gradient in gradients):
        jit = model._jit_request is True and model.jit_compile
        backend.training.apply(model.optimizer, gradients, weights, finite, gaps=gaps, jit=jit)
    elif not plan.updating:
        warnings.warn(
            f"Model '{model.name}' does not have any trainable weights that a gradient "
            "reaches, so nothing trains. Keras trains only what `add_weight` or `keras.Variable` "
            "makes, and no variable of the backend's own, such as a `tf.Variable`.",
            stacklevel=2,
        )


def _finish(update: Update, updating: list[Participant], phase: Phase, ledger: Ledger) -> None:
    for part in updating:
        tell(part, ledger, phase)
    if updating:
        update.logs.add(phase.ledger.of("log"))
    if update.counter is not None:
        backend.training.count(update.counter)


def tell(participant: Participant, ledger: Ledger, phase: Phase) -> None:
    """Runs `on_update`."""
    with contextlib.ExitStack() as stack:
        for optimizer in optimizers_of(participant) if backend.compiler.tracing() else ():
            stack.enter_context(backend.training.updating(optimizer, []))
        participant.on_update(totals_of(participant, ledger), phase.context(participant))
