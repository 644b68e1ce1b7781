"""The end of a step: the weight hooks, the optimizer, and the hooks' own updates."""

import contextlib
import dataclasses
import functools
import operator
import warnings
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from keras_extgrad import autodiff, backend
from keras_extgrad.batch import parts
from keras_extgrad.compat import keras as private
from keras_extgrad.core import assignments, loss_scale
from keras_extgrad.core.logs import SKIPPED, HookLogs, failure
from keras_extgrad.core.pending import Pending, scaled
from keras_extgrad.core.plan import Plan
from keras_extgrad.protocol import copies
from keras_extgrad.protocol.context import Phase, totals_of
from keras_extgrad.protocol.hook import Participant, is_read_only, lend, optimizers_of, overrides
from keras_extgrad.protocol.ledger import Ledger, NotFinite, Refusal
from keras_extgrad.protocol.part import Part
from keras_extgrad.values.types import Tensor, Tensors


def build_optimizer(model: keras.Model) -> None:
    if model.optimizer is not None and not model.optimizer.built:
        with backend.compiler.outside_trace(), private.isolated(), backend.replicas.scope_of(model):
            model.optimizer.build(model.trainable_variables)


@dataclasses.dataclass(frozen=True)
class Update:
    """What a step is applied to.

    Attributes:
        plan: The hooks.
        participants: Those of the plan that have a part in this step.
        optimizer: What tells the loss scale.
        log: Takes the "log" entries of a ledger, and whether an overflow has spoilt them.
        optimize: Takes gradients with the loss scale in them, their weights, and under a dynamic
            scale, whether they are finite.
        count: Counts an applied step.
        afterwards: Takes what has to follow the optimizer, for one that runs later than `optimize`.
    """

    plan: Plan
    participants: list[Participant]
    optimizer: keras.Optimizer
    log: Callable[[dict[Any, Any], Tensor], None]
    optimize: Callable[[Tensors, list[keras.Variable], Tensor], None]
    count: Callable[[], None] = lambda: None
    afterwards: Callable[[Callable[[], None]], None] = operator.call


def apply(plan: Plan, logs: HookLogs, pending: Pending) -> dict[str, Tensor]:
    """Applies one step. Returns its faults, for a caller that can raise where this cannot."""
    whole, logs.phase = parts.over_replicas(pending), "train"
    update = Update(
        plan,
        [part for part in plan.participants if id(part) not in pending.idle],
        plan.optimizer,
        logs.update_state,
        functools.partial(_optimize, plan, plan.supplied or pending.is_chosen),
        functools.partial(backend.training.count, plan.network.counter),
    )
    updates = pending.updates | assignments.due(pending.assignments)
    faults = backend.replicas.once(functools.partial(run, update, whole), updates)
    _track(plan, whole.loss, pending.rows)
    return faults


def report(plan: Plan, logs: HookLogs, pending: Pending) -> None:
    """Adds the loss and the hooks' logs of a step of `evaluate` to the model's metrics."""
    whole = parts.over_replicas(pending)
    _track(plan, whole.loss, pending.rows)
    if logged := whole.ledger.of("log"):
        backend.replicas.once(lambda _: logs.update_state(logged), {})


def _track(plan: Plan, loss: Tensor, rows: Any) -> None:
    if loss is not None:
        backend.training.add_to_mean(private.loss_tracker(plan.model), loss, rows)


def run(update: Update, pending: Pending, commit: Callable[[], None]) -> dict[str, Tensor]:
    """The step for the whole batch. `commit` makes the assignments of its forward pass."""
    plan, scaling, weights = update.plan, loss_scale.of(update.optimizer), list(pending.variables)
    strict = next((hook for hook in plan.hooks if hook.strict_examples), None)
    pending = pending if strict is None else _sealed(pending, strict)

    def new_phase() -> Phase:
        phase = Phase(Part(size=pending.rows), plan.network.step, **scaling)
        phase.losses, phase.totals = pending.losses, pending.ledger
        phase.edited = pending.is_edited or pending.from_outside
        phase.sealed_by = None if strict is None else strict.name
        return phase

    phase = new_phase()
    if pending.from_outside:
        phase.check_finite(pending.weights, "A gradient given to `apply_gradients`")
    elif phase.skips_overflow and (pending.by_loss or plan.weight_hooks):
        # A hook could hide an overflow, as clipping does.
        phase.check_finite(list(pending.by_loss.values()) or pending.weights, "")
    gradients = _through_weight_hooks(plan, phase, _combine_losses(plan, phase, pending), weights)
    ledger = pending.ledger + phase.ledger
    gradients, finite = _for_optimizer(phase, gradients, weights, ledger)

    phase = new_phase()
    phase.accumulation = _accumulation(update, gradients)
    agreed = confirm(update.participants, phase, ledger, finite)
    ledger += phase.ledger

    faults, spoilt = ledger.of("fault"), None if finite is None else ops.logical_not(finite)
    if faults or finite is not None:
        finite, agreed, *counts = backend.values.fetch([finite, agreed, *faults.values()])
        faults = dict(zip(faults, counts, strict=True))

    def change() -> None:
        commit()
        last = new_phase()
        last.accumulation = _accumulation(update, gradients)
        update.optimize(gradients, weights, finite)
        update.afterwards(lambda: _when(finite, lambda: _update_hooks(update, last, ledger)))

    if not faults:
        _when(agreed, change)
    elif backend.compiler.can_raise():
        with backend.compiler.asserting(faults, phase.step):
            _when(agreed, change)
    else:
        failed = ops.any(ops.stack(list(faults.values())) > 0)
        _when(ops.logical_not(failed), lambda: _when(agreed, change))
        if not all(isinstance(message, Refusal) for message in faults):
            ledger.add("log", (0, SKIPPED, True), (ops.cast(failed, "float32"), ops.ones(())))
        for message, fault in faults.items():
            count = ops.cast(fault > 0, "float32")
            ledger.add("log", (0, failure(message), False), (count, ops.ones(())))
        spoilt = failed if spoilt is None else ops.logical_or(spoilt, failed)
    update.log(ledger.of("log"), spoilt)
    return faults


def _sealed(pending: Pending, hook: Any) -> Pending:
    """The step without what would tell the update of single examples, past `hook`.

    That is the number of rows, and a gradient that is not finite, which would skip the step.
    """
    entries = pending.ledger.without("overflow").entries
    ledger = Ledger({key: v for key, v in entries.items() if not isinstance(key[1], NotFinite)})
    rows = pending.rows if hook.expected_batch_size is None else int(hook.expected_batch_size)
    return dataclasses.replace(pending, ledger=ledger, rows=rows)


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
    done = private.step_counter(counts[count]).value if is_called else update.plan.network.step()
    return ops.cast(done, "int32") % count, count


def _when(condition: Tensor, function: Callable[[], None]) -> None:
    """`None` is a condition that always holds."""
    function() if condition is None else backend.compiler.when(condition, function)


def _combine_losses(plan: Plan, phase: Phase, pending: Pending) -> Tensors:
    gradients, dense, earlier = pending.weights, backend.values.dense, pending.combined_by
    for hook in [hook for hook in plan.combiners if not hook.at and pending.by_loss]:
        ctx = phase.context(hook)
        by_loss = {
            name: [
                None if weight.overwrite_with_gradient else dense(gradient)
                for gradient, weight in zip(found, pending.variables, strict=True)
            ]
            for name, found in pending.by_loss.items()
        }
        rest = by_loss.pop(None)
        columns = zip(*by_loss.values(), strict=True)
        like = [next((g for g in column if g is not None), None) for column in columns]
        if (combined := copies.lend(hook.on_loss_gradients, by_loss, ctx)) is None:
            continue
        if earlier is not None:
            raise ValueError(
                f"Hook '{hook.name}' combines the losses, but '{earlier}' has combined them "
                "already, and they cannot be told apart again. Keep one of the two."
            )
        combined, earlier = ctx.conform(combined, like, "The list of weight gradients"), hook.name
        gradients = [
            whole if new is None else autodiff.add(new, other)
            for whole, new, other in zip(gradients, combined, rest, strict=True)
        ]
    return gradients


def _through_weight_hooks(
    plan: Plan, phase: Phase, gradients: Tensors, weights: list[keras.Variable]
) -> Tensors:
    gradients = list(gradients)
    for hook in plan.weight_hooks:
        own = plan.weights_seen_by(hook) if hook.at else set(map(id, weights))
        places = [
            index
            for index, (gradient, weight) in enumerate(zip(gradients, weights, strict=True))
            if gradient is not None and id(weight) in own and not weight.overwrite_with_gradient
        ]
        shown, ctx = [gradients[i] for i in places], phase.context(hook)
        if not is_read_only(hook.on_weight_gradients):
            shown = list(map(backend.values.dense, shown))
        result = lend(hook.on_weight_gradients, list(shown), [weights[i] for i in places], ctx)
        if result is not None:
            result = ctx.conform(result, shown, "The list of weight gradients")
            for index, before, after in zip(places, shown, result, strict=True):
                if after is not None and after is not before:
                    gradients[index] = after
    return gradients


def _for_optimizer(
    phase: Phase, gradients: Tensors, weights: list[keras.Variable], ledger: Ledger
) -> tuple[Tensors, Tensor]:
    """The gradients with the loss scale in them, and whether a dynamic scale will take them."""
    scale = phase.loss_scale
    gradients = [
        loss_scale.rescale(g, None if scale is None or w.overwrite_with_gradient else scale, w)
        for g, w in zip(gradients, weights, strict=True)
    ]
    if not phase.skips_overflow:
        return gradients, None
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
    participants: list[Participant], phase: Phase, ledger: Ledger, finite: Tensor
) -> Tensor:
    """Whether all participants agree to the step, or `None` if none of them may refuse."""
    asked = [part for part in participants if overrides(part, "confirm_update")]
    if not asked:
        return None
    sound = [ops.equal(fault, 0) for fault in ledger.of("fault").values()]
    ready = ops.all(ops.stack([*sound, ops.convert_to_tensor(True) if finite is None else finite]))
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
    plan: Plan, gaps: bool, gradients: Tensors, weights: list[keras.Variable], finite: Tensor
) -> None:
    """`gaps` is whether a weight without a gradient is no surprise."""
    optimizer = plan.model.optimizer
    if any(gradient is not None for gradient in gradients) or (weights and not gaps):
        training = backend.training
        with training.updating(optimizer, weights), training.knowing(optimizer, finite):
            jit = plan.network.jit_request is True and plan.model.jit_compile
            training.optimize(optimizer, gradients, weights, gaps=gaps, jit=jit)
    elif not any(overrides(part, "on_update") for part in plan.participants):
        warnings.warn(
            f"Model '{plan.model.name}' does not have any trainable weights that a gradient "
            "reaches, so nothing trains. Keras trains only what `add_weight` or `keras.Variable` "
            "makes, and no variable of the backend's own, such as a `tf.Variable`.",
            stacklevel=2,
        )


def _update_hooks(update: Update, phase: Phase, ledger: Ledger) -> None:
    for part in update.participants:
        if overrides(part, "on_update"):
            tell(part, ledger, phase)
    update.log(phase.ledger.of("log"), None)
    update.count()


def tell(participant: Participant, ledger: Ledger, phase: Phase) -> None:
    """Runs `on_update`."""
    with contextlib.ExitStack() as stack:
        for optimizer in optimizers_of(participant) if backend.compiler.tracing() else ():
            stack.enter_context(backend.training.updating(optimizer, []))
        participant.on_update(totals_of(participant, ledger), phase.context(participant))
