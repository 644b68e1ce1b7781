"""Runs attached hooks when an optimizer applies, and tells them its loss scale."""

import contextvars
import functools
import operator
import warnings
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from keras_extgrad import backend
from keras_extgrad.attached import bypass, steps, watches
from keras_extgrad.attached.accumulator import Accumulated, Accumulator
from keras_extgrad.attached.attachment import Attachment, all_live, among, live, on_change, removed
from keras_extgrad.attached.backends import framework
from keras_extgrad.batch import replicas
from keras_extgrad.compat import keras as private
from keras_extgrad.compat import patches
from keras_extgrad.core import logits, loss_scale, update
from keras_extgrad.core.pending import Pending
from keras_extgrad.core.placing import sees_gradients
from keras_extgrad.protocol import gathering
from keras_extgrad.protocol.hook import learned_by, overrides
from keras_extgrad.values import state, structure
from keras_extgrad.values.types import Tensor, Tensors

# True inside an `apply`. Optimizers and hooks call that of other optimizers, which runs no hooks.
_is_applying = contextvars.ContextVar("is_applying", default=False)

Optimize = Callable[[Tensors], None]
Afterwards = Callable[[Callable[[], None]], None]


def _is_watched() -> bool:
    # `torch.compile` has to break its graph at a context variable, so that comes last.
    return bool(live or bypass.bypassed_models or bypass.is_guarding()) and not _is_applying.get()


@patches.wrapper_for("apply")
def _applying(apply: Callable[..., None]) -> Callable[..., None]:
    def wrapper(optimizer: keras.Optimizer, grads: Any, trainable_variables: Any = None) -> Any:
        given = None if trainable_variables is None else list(trainable_variables)
        if watches.are_any():
            watches.note_update(optimizer, grads, given)
        if not _is_watched() or not len(grads):
            return apply(optimizer, grads, given)
        weights = private.optimized_variables(optimizer) if given is None else given
        return _apply(optimizer, list(grads), weights, lambda g: apply(optimizer, g, given))

    return update.if_listened_to(apply, wrapper)


@patches.wrapper_for("stateless_apply")
def _applying_stateless(apply: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(apply)
    def wrapper(
        optimizer: keras.Optimizer, optimizer_variables: Any, grads: Any, trainable_variables: Any
    ) -> Any:
        groups = private.optimized_variables(optimizer), optimizer.variables
        given = trainable_variables, optimizer_variables
        fits = list(map(len, groups)) == list(map(len, given)) and len(grads) == len(groups[0])
        watches.note_update(optimizer, grads)
        if not _is_watched() or not fits:
            return apply(optimizer, optimizer_variables, grads, trainable_variables)

        variables = [*groups[0], *groups[1]]

        def now() -> tuple[Tensors, ...]:
            return tuple(list(map(state.current, group)) for group in groups)

        def optimize(gradients: Tensors) -> None:
            weights, slots = now()
            new_weights, new_slots = apply(optimizer, slots, gradients, weights)
            for variable, value in zip(variables, [*new_weights, *new_slots], strict=True):
                variable.assign(value)

        values = [getattr(v, "value", v) for group in given for v in group]
        with state.Scope(zip(variables, values, strict=True)):
            _apply(optimizer, list(grads), groups[0], optimize)
            return now()

    return wrapper


@backend.compiler.opaque
def _apply(
    optimizer: Any,
    gradients: Tensors,
    weights: list[Any],
    optimize: Optimize,
    afterwards: Afterwards = operator.call,
) -> None:
    bypass.check(weights)
    if replicas.are_threads() and any(
        one.own_weights(weights) and _takes_part(one) for one in all_live()
    ):
        return _apply_once(optimizer, gradients, weights, optimize)
    for attachment in reversed(all_live()):
        own = attachment.own_weights(weights)
        if own and not attachment.is_in_own_update and _is_due(attachment, optimizer):
            optimize = functools.partial(
                _run_hooks, attachment, optimizer, weights, own, optimize, afterwards
            )
    _inside_apply(functools.partial(optimize, gradients))


def _apply_once(
    optimizer: keras.Optimizer, gradients: Tensors, weights: list[Any], optimize: Optimize
) -> None:
    """Hooks act on the whole batch's update. So the replicas sum first, and it runs once."""
    leaves, skeleton = structure.flatten(gradients)
    summed = structure.unflatten(skeleton, gathering.summed(leaves))

    def apply() -> None:
        with backend.training.updating(optimizer, weights), private.blind_to_replicas(optimizer):
            _apply(optimizer, summed, weights, optimize)

    replicas.once(apply)


def _inside_apply(function: Callable[[], None]) -> None:
    token = _is_applying.set(True)
    try:
        function()
    finally:
        _is_applying.reset(token)


def _acting(attachment: Attachment) -> list[Any]:
    """The hooks that have a part in an update."""
    methods = "on_weight_gradients", "confirm_update", "on_update"
    return [hook for hook in attachment.hooks if any(overrides(hook, m) for m in methods)]


def _takes_part(attachment: Attachment) -> bool:
    return bool(_acting(attachment)) or attachment.accumulator.has_faults


def _is_due(attachment: Attachment, optimizer: Any) -> bool:
    is_due = attachment.takes(optimizer)
    if not is_due and _acting(attachment) and "optimizer" not in attachment.hookset.warned:
        attachment.hookset.warned.add("optimizer")
        warnings.warn(
            f"Optimizer '{_name(optimizer)}' updates model '{attachment.model.name}', but "
            f"the hooks {[hook.name for hook in _acting(attachment)]} wait for "
            f"{list(map(_name, attachment.given))}. Add it to `optimizer=`.",
            stacklevel=2,
        )
    return is_due


def _name(optimizer: Any) -> str:
    return getattr(optimizer, "name", type(optimizer).__name__)


def _run_hooks(
    attachment: Attachment,
    optimizer: Any,
    weights: list[Any],
    own: dict[int, keras.Variable],
    optimize: Optimize,
    afterwards: Afterwards,
    gradients: Tensors,
) -> None:
    """Runs one attachment's hooks around `optimize`. `own` has its weights, by their places."""
    attachment.check_sites()
    _check_scale(attachment, optimizer)
    _check_learners(attachment, weights)
    accumulated, acting = take_accumulated(attachment), _acting(attachment)
    step = attachment.note_update(optimizer)
    if not acting and not accumulated.ledger.of("fault"):
        return optimize(gradients)
    attachment.build(acting)
    if not getattr(optimizer, "built", True):
        with backend.compiler.outside_trace(), private.isolated():
            optimizer.build(weights)

    def with_the_others(changed: Tensors, *_: Any) -> None:
        whole = dict(enumerate(gradients)) | dict(zip(own, changed, strict=True))
        with backend.training.updating(optimizer, list(own.values())):
            optimize(list(whole.values()))

    scale = loss_scale.of(optimizer)["loss_scale"]
    true = loss_scale.of_weights([gradients[i] for i in own], list(own.values()), scale)
    waiting = [h for h in acting if sees_gradients(h) and not overrides(h, "on_weight_gradients")]
    idle = {id(hook) for hook in waiting} - accumulated.reached
    plan = attachment.plan
    idle |= {id(part) for part in plan.participants if part not in acting}
    pending = Pending(true, (*own.values(),), rows=accumulated.rows, ledger=accumulated.ledger)
    at_this_step = functools.partial(private.swapped, plan.hookset, step=lambda: step)

    def later(function: Callable[[], None]) -> None:
        def run() -> None:
            with at_this_step():
                function()

        afterwards(run)

    with at_this_step():
        arguments = (
            plan,
            idle,
            optimizer,
            loss_scale.scales(optimizer),
            attachment.logs,
            with_the_others,
        )
        update.run(update.Update(*arguments, afterwards=later), pending, lambda: None)


def _check_scale(attachment: Attachment, optimizer: Any) -> None:
    accumulator = attachment.accumulator
    if accumulator.is_unscaled and not accumulator.is_scaled and loss_scale.scales(optimizer):
        raise ValueError(
            f"Optimizer '{optimizer.name}' scales the loss, but the hooks "
            f"{[hook.name for hook in attachment.hooks]} were not told. Scale it with "
            "`optimizer.scale_loss`, or pass the optimizer to `attach` as `optimizer=`."
        )


def _check_learners(attachment: Attachment, weights: list[Any]) -> None:
    """Raises if the model's only optimizer leaves out the weights that a hook has made."""
    for hook in attachment.hooks if len(attachment.optimizers()) < 2 else ():
        if (learned := learned_by(hook)) and not among(weights, learned):
            raise ValueError(
                f"Hook '{hook.name}' has weights of its own to train, which this step leaves out. "
                f"{steps.WAY_OUT} In a loop of your own, train `hook.trainable_weights` too. To "
                "keep them as they are, set `hook.trainable = False`."
            )


def take_accumulated(attachment: Attachment) -> Accumulated:
    """Takes what the hooks have accumulated for the update, and reports any lost part."""
    accumulated, is_lost = attachment.accumulator.take()
    if is_lost:
        message = (
            f"The hooks of model '{attachment.model.name}' ran in a compiled function, and the "
            "optimizer applies outside it, where what they accumulated or checked cannot follow. "
            "Take the gradient and apply it in one function."
        )
        if any(overrides(hook, "on_update") for hook in attachment.hooks):
            raise ValueError(message)
        warnings.warn(message, stacklevel=2)
    return accumulated


@patches.wrapper_for("scale_loss")
def _announcing(scale_loss: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Makes a backward pass that starts from a scaled loss tell the hooks its scale."""

    @functools.wraps(scale_loss)
    def wrapper(optimizer: keras.Optimizer, loss: Tensor) -> Tensor:
        scaled = scale_loss(optimizer, loss)
        accumulators = _accumulators(optimizer) if loss_scale.scales(optimizer) else []
        if not accumulators or private.symbolic():
            return scaled
        is_dynamic = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
        return _announce(
            accumulators, scaled, scale_loss(optimizer, ops.ones((), "float32")), is_dynamic
        )

    return wrapper


def _accumulators(optimizer: Any = None) -> list[Accumulator]:
    """The accumulators that a backward pass may reach, of the attachments for `optimizer`."""
    attachments = *all_live(), *(one for one in removed if one.accumulator.open_passes)
    return [one.accumulator for one in attachments if optimizer is None or one.takes(optimizer)]


def _announce(
    accumulators: list[Accumulator], loss: Tensor, scale: Tensor, is_dynamic: bool
) -> Tensor:
    def announce(saved: Tensors, gradients: Tensors) -> Tensors:
        for accumulator in accumulators:
            accumulator.scaling = {"loss_scale": saved[0], "skips_overflow": is_dynamic}
            accumulator.is_scaled = True
        return gradients

    if not backend.values.is_differentiable(loss):
        return loss
    return backend.autodiff.identity([loss], [], [scale], announce, lambda: None)[0]


class _Listener:
    """Follows the backend's own optimizers and loss scaling, while there is a hook to tell."""

    def step(
        self, optimizer: Any, gradients: Tensors, weights: Tensors, write: Optimize
    ) -> Callable[[], None]:
        waiting: list[Callable[[], None]] = []
        agreed: list[Tensors] = []
        watches.note_update(optimizer, gradients, weights)
        if _is_watched():
            _apply(optimizer, gradients, weights, agreed.append, waiting.append)
            write(agreed[0] if agreed else [None] * len(gradients))

        def finish() -> None:
            for function in waiting:
                _inside_apply(function)

        return finish

    def scaled(self, loss: Tensor, scale: Tensor) -> Tensor:
        return _announce(_accumulators(), loss, scale, True)

    def end_of_scaled_step(self) -> None:
        for accumulator in (
            accumulator for accumulator in _accumulators() if accumulator.is_scaled
        ):
            accumulator.take()  # No update has taken this, so an overflow has skipped the step.


def _listen_if_needed() -> None:
    is_needed = _accumulators() or bypass.guards or bypass.bypassed_models or watches.are_any()
    update.listeners[:] = [_Listener()] if is_needed else []
    framework.listen(update.listeners[0] if is_needed else None)


on_change.append(_listen_if_needed)


@patches.wrapper_for("loss")
def _noting_logits(call: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Gives a hook behind a softmax the gradient that it would get in an `ExtGradModel`."""

    @functools.wraps(call)
    def wrapper(loss: keras.Loss, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Tensor:
        if live:
            logits.note_loss(loss, y_pred)
        return call(loss, y_true, y_pred, sample_weight)

    return wrapper
