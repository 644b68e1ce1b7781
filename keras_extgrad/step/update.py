"""The end of a step: the weight hooks, the optimizer, and the hooks' own updates."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from keras_extgrad import backend, private
from keras_extgrad.protocol import copies
from keras_extgrad.protocol.context import Batch, Context, Frame
from keras_extgrad.protocol.hook import overrides
from keras_extgrad.protocol.ledger import Ledger
from keras_extgrad.step import loss_scale
from keras_extgrad.step.gradients import Pending, add
from keras_extgrad.step.logs import SKIPPED
from keras_extgrad.step.plan import Plan
from keras_extgrad.values import structure


def build_optimizer(model: Any) -> None:
    if model.optimizer is not None and not model.optimizer.built:
        with backend.outside_trace(), private.isolated(), model._state_scope():
            model.optimizer.build(model.trainable_variables)


def apply(
    plan: Plan, gradients: list[Any], weights: list[keras.Variable], loss: Any, pending: Pending
) -> dict[str, Any]:
    """Applies one step. Returns its faults, for a caller that can raise where this cannot."""
    whole = pending
    if backend.replicas() > 1:
        leaves, skeleton = structure.flatten((gradients, loss, pending.rows, pending.by_loss))
        gradients, loss, size, by_loss = structure.unflatten(skeleton, backend.all_sum(leaves))
        whole = Pending(pending.ledger.across_replicas(), size, {}, by_loss, pending.from_outside)
    step = functools.partial(_apply, plan, gradients, weights, whole)
    faults = backend.once(step, pending.updates)
    _track(plan, loss, pending.rows)
    return faults


def _apply(
    plan: Plan,
    gradients: list[Any],
    weights: list[keras.Variable],
    pending: Pending,
    commit: Callable[[], None],
) -> dict[str, Any]:
    """The step for the whole batch. `commit` makes the assignments of its forward pass."""
    model = plan.model
    earlier, by_loss = pending.ledger, pending.by_loss
    frame = Frame(Batch(size=pending.rows), plan.step, training=True, recording=True)
    loss_scale.note(frame, model.optimizer)

    if pending.from_outside:
        frame.check_finite(gradients, "A gradient given to `apply_gradients`")
    elif frame.skips_overflow and (by_loss or plan.having("on_weight_gradients")):
        frame.check_finite(gradients, "")  # A hook could hide an overflow, as clipping does.
    gradients = _combine_losses(plan, frame, gradients, by_loss)
    gradients = _through_weight_hooks(plan, frame, gradients, weights)
    ledger = earlier + frame.ledger
    gradients, finite = _for_optimizer(frame, gradients, weights, ledger)
    agreed = _confirm(plan, frame, ledger, finite)
    ledger += frame.ledger

    def step() -> None:
        change() if agreed is None else backend.when(agreed, change)

    def change() -> None:
        commit()
        if any(gradient is not None for gradient in gradients) or (weights and not plan.supplied):
            with backend.updating_in_place(model.optimizer, weights):
                backend.optimize(model.optimizer, gradients, weights, gaps=plan.supplied)
        elif not plan.supplied and not plan.participants:
            warnings.warn("The model does not have any trainable weights.", stacklevel=2)
        if finite is None:
            _update_hooks(plan, frame, ledger)
        else:
            backend.when(finite, lambda: _update_hooks(plan, frame, ledger))

    faults, spoilt = ledger.of("fault"), None if finite is None else ops.logical_not(finite)
    if not faults:
        step()
    elif backend.can_raise():
        with backend.asserting(faults):
            step()
    else:
        failed = ops.any(ops.stack(list(faults.values())) > 0)
        backend.when(ops.logical_not(failed), step)
        ledger.add("log", (0, SKIPPED, True), (ops.cast(failed, "float32"), ops.ones(())))
        spoilt = failed if spoilt is None else ops.logical_or(spoilt, failed)
    plan.logs.phase = "train"
    plan.logs.update_state(ledger.of("log"), spoilt)
    return faults


def report(plan: Plan, loss: Any, rows: Any, ledger: Ledger) -> None:
    """Adds this replica's part of the loss and of the hooks' logs to the model's metrics."""
    _track(plan, None if loss is None else backend.all_sum([loss])[0], rows)
    if logged := ledger.across_replicas().of("log"):
        backend.once(lambda _: plan.logs.update_state(logged), {})


def _track(plan: Plan, loss: Any, rows: Any) -> None:
    if loss is not None:
        backend.add_to_mean(private.loss_tracker(plan.model), loss, rows)


def _combine_losses(
    plan: Plan, frame: Frame, gradients: list[Any], by_loss: dict[str, list[Any]]
) -> list[Any]:
    for hook in plan.having("on_loss_gradients") if by_loss else ():
        if hook.at:
            continue
        ctx = Context(hook, frame)
        parts = {name: list(map(backend.dense, part)) for name, part in by_loss.items()}
        combined = copies.lend(hook.on_loss_gradients, {k: list(v) for k, v in parts.items()}, ctx)
        if combined is not None:
            totals = [_sum(column) for column in zip(*parts.values(), strict=True)]
            combined = ctx.conform(combined, totals, "The list of weight gradients")
            gradients = [
                whole if new is None else new + (backend.dense(whole) - total)
                for whole, total, new in zip(gradients, totals, combined, strict=True)
            ]
    return gradients


def _sum(gradients: tuple[Any, ...]) -> Any:
    return add(gradients[0], _sum(gradients[1:])) if gradients else None


def _through_weight_hooks(
    plan: Plan, frame: Frame, gradients: list[Any], weights: list[keras.Variable]
) -> list[Any]:
    gradients = list(gradients)
    for hook in plan.having("on_weight_gradients"):
        places = [index for index, gradient in enumerate(gradients) if gradient is not None]
        if hook.at:
            own = {id(w) for layer in plan.layers_of[id(hook)] for w in layer.trainable_weights}
            places = [index for index in places if id(weights[index]) in own]
        shown = [backend.dense(gradients[index]) for index in places]
        ctx = Context(hook, frame)
        result = copies.lend(
            hook.on_weight_gradients, list(shown), [weights[i] for i in places], ctx
        )
        if result is not None:
            result = ctx.conform(result, shown, "The list of weight gradients")
            for index, before, after in zip(places, shown, result, strict=True):
                if after is not None and after is not before:
                    gradients[index] = after
    return gradients


def _for_optimizer(
    frame: Frame, gradients: list[Any], weights: list[keras.Variable], ledger: Ledger
) -> tuple[list[Any], Any]:
    """The gradients with the loss scale in them, and whether a dynamic scale will take them."""
    pairs = zip(gradients, weights, strict=True)
    gradients = [loss_scale.rescale(g, frame.loss_scale, w) for g, w in pairs]
    if not frame.skips_overflow:
        return gradients, None
    present = [index for index, gradient in enumerate(gradients) if gradient is not None]
    finite = backend.all_finite([gradients[index] for index in present])
    overflow = ledger.of("overflow").get(None)
    if overflow is not None:
        finite = ops.logical_and(finite, ops.equal(overflow, 0))
        # The optimizer lowers its scale only for an overflow that it can see.
        poison = ops.where(finite, 1.0, float("nan"))
        for index in present[-1:]:
            gradients[index] = loss_scale.rescale(gradients[index], poison, weights[index])
    return gradients, finite


def _confirm(plan: Plan, frame: Frame, ledger: Ledger, finite: Any) -> Any:
    """Whether all participants agree to the step, or `None` if none of them may refuse."""
    frame.ledger, agreed = Ledger(), None
    asked = [part for part in plan.participants if overrides(part, "confirm_update")]
    if not asked:
        return None
    sound = [ops.equal(fault, 0) for fault in ledger.of("fault").values()]
    ready = ops.all(ops.stack([*sound, ops.convert_to_tensor(True) if finite is None else finite]))
    for part in asked:
        answer = part.confirm_update(_totals(part, ledger), ready, Context(part, frame))
        if answer is not None:
            agreed = answer if agreed is None else ops.logical_and(agreed, answer)
            ready = ops.logical_and(ready, answer)
    if agreed is not None:
        frame.ledger.add("log", (0, SKIPPED, True), (1 - ops.cast(agreed, "float32"), ops.ones(())))
    return agreed


def _totals(participant: Any, ledger: Ledger) -> dict[str, Any]:
    gathered = {**ledger.of("total"), **ledger.of("list")}
    return copies.own({key: v for (owner, key), v in gathered.items() if owner == id(participant)})


def _update_hooks(plan: Plan, frame: Frame, ledger: Ledger) -> None:
    frame.ledger = Ledger()
    for participant in plan.participants:
        if overrides(participant, "on_update"):
            participant.on_update(_totals(participant, ledger), Context(participant, frame))
    plan.logs.phase = "train"
    plan.logs.update_state(frame.ledger.of("log"))
    backend.count(plan.step)
