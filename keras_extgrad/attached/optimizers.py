"""Runs attached hooks when a Keras optimizer applies, and tells them its loss scale."""

import contextvars
import functools
import warnings
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from keras_extgrad import backend, private
from keras_extgrad.attached import bypass, steps
from keras_extgrad.attached.attachment import Attachment, all_live, among, live
from keras_extgrad.attached.passes import Left
from keras_extgrad.protocol.hook import learned_by, overrides
from keras_extgrad.step import logits, loss_scale, update
from keras_extgrad.step.pending import Pending
from keras_extgrad.step.plan import sees_gradients
from keras_extgrad.values import state
from keras_extgrad.values.types import Tensor, Tensors

# One optimizer's `apply` calls that of others, and so do hooks.
_is_applying = contextvars.ContextVar("is_applying", default=False)

Optimize = Callable[[Tensors], None]


def _is_watched() -> bool:
    # `torch.compile` has to break its graph at a context variable, so that comes last.
    return (bool(live) or bypass.is_guarding()) and not _is_applying.get()


def _applying(apply: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(apply)
    def wrapper(optimizer: keras.Optimizer, grads: Any, trainable_variables: Any = None) -> Any:
        if not _is_watched() or not len(grads):
            return apply(optimizer, grads, trainable_variables)
        given = None if trainable_variables is None else list(trainable_variables)
        weights = private.optimized_variables(optimizer) if given is None else given
        return _apply(optimizer, list(grads), weights, lambda g: apply(optimizer, g, given))

    return wrapper


def _applying_stateless(apply: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(apply)
    def wrapper(
        optimizer: keras.Optimizer, optimizer_variables: Any, grads: Any, trainable_variables: Any
    ) -> Any:
        groups = private.optimized_variables(optimizer), optimizer.variables
        given = trainable_variables, optimizer_variables
        fits = list(map(len, groups)) == list(map(len, given)) and len(grads) == len(groups[0])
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
    optimizer: keras.Optimizer, gradients: Tensors, weights: list[Any], optimize: Optimize
) -> None:
    bypass.check(weights)
    for attachment in reversed(all_live()):
        own = attachment.own_weights(weights)
        if own and not attachment.is_resting and _is_due(attachment, optimizer):
            optimize = functools.partial(_through, attachment, optimizer, weights, own, optimize)
    token = _is_applying.set(True)
    try:
        optimize(gradients)
    finally:
        _is_applying.reset(token)


def _acting(attachment: Attachment) -> list[Any]:
    """The hooks that have a part in an update."""
    methods = "on_weight_gradients", "confirm_update", "on_update"
    return [hook for hook in attachment.hooks if any(overrides(hook, m) for m in methods)]


def _is_due(attachment: Attachment, optimizer: keras.Optimizer) -> bool:
    is_due = attachment.takes(optimizer)
    if not is_due and _acting(attachment) and "optimizer" not in attachment.network.warned:
        attachment.network.warned.add("optimizer")
        warnings.warn(
            f"Optimizer '{optimizer.name}' updates model '{attachment.model.name}', but the hooks "
            f"{[hook.name for hook in _acting(attachment)]} wait for "
            f"{[known.name for known in attachment.optimizers()]}. Pass it to `attach` as "
            "`optimizer=`.",
            stacklevel=2,
        )
    return is_due


def _through(
    attachment: Attachment,
    optimizer: keras.Optimizer,
    weights: list[Any],
    own: dict[int, keras.Variable],
    optimize: Optimize,
    gradients: Tensors,
) -> None:
    """Runs one attachment's hooks around `optimize`. `own` has its weights, by their places."""
    attachment.check_sites(calls=True)
    _check_learners(attachment, weights)
    left, acting = left_for(attachment), _acting(attachment)
    if not acting and not left.ledger.of("fault"):
        return optimize(gradients)
    if backend.replicas.count() > 1:
        raise ValueError(
            f"Hook '{acting[0].name}' acts on the whole batch's update, which an attached hook "
            f"cannot do over replicas. {steps.WAY_OUT}"
        )
    attachment.build(acting)
    if not optimizer.built:
        with backend.compiler.outside_trace(), private.isolated():
            optimizer.build(weights)

    def with_the_others(changed: Tensors, *_: Any) -> None:
        whole = dict(enumerate(gradients)) | dict(zip(own, changed, strict=True))
        with backend.training.updating(optimizer, list(own.values())):
            optimize(list(whole.values()))

    scale = loss_scale.of(optimizer)["loss_scale"]
    true = loss_scale.of_weights([gradients[i] for i in own], list(own.values()), scale)
    waiting = [h for h in acting if sees_gradients(h) and not overrides(h, "on_weight_gradients")]
    idle = {id(hook) for hook in waiting} - left.reached
    plan, hooks = attachment.plan, [hook for hook in acting if id(hook) not in idle]
    counters = map(private.step_counter, [optimizer, *attachment.optimizers()])
    latest = functools.reduce(ops.maximum, [counter.value for counter in counters])
    step = backend.values.hold(latest, copy=True)
    pending = Pending(true, (*own.values(),), rows=left.rows, ledger=left.ledger)
    with private.swapped(plan.network, step=lambda: step):
        target = update.Update(plan, hooks, optimizer, attachment.logs.add, with_the_others)
        update.run(target, pending, lambda: None)


def _check_learners(attachment: Attachment, weights: list[Any]) -> None:
    """Raises if the model's only optimizer leaves out the weights that a hook has made."""
    for hook in attachment.hooks if len(attachment.optimizers()) < 2 else ():
        if (learned := learned_by(hook)) and not among(weights, learned):
            raise ValueError(
                f"Hook '{hook.name}' has weights of its own to train, which this step leaves out. "
                f"{steps.WAY_OUT} In a loop of your own, train `hook.trainable_weights` too. To "
                "keep them as they are, set `hook.trainable = False`."
            )


def left_for(attachment: Attachment) -> Left:
    """Takes what the hooks have left for the next update."""
    left, is_lost = attachment.inbox.take()
    if is_lost:
        message = (
            f"The hooks of model '{attachment.model.name}' ran in a compiled function, and the "
            "optimizer applies outside it, where what they accumulated or checked cannot follow. "
            "Take the gradient and apply it in one function."
        )
        if any(overrides(hook, "on_update") for hook in attachment.hooks):
            raise ValueError(message)
        warnings.warn(message, stacklevel=2)
    return left


def _announcing(scale_loss: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Makes a backward pass that starts from a scaled loss tell the hooks its scale."""

    @functools.wraps(scale_loss)
    def wrapper(optimizer: keras.Optimizer, loss: Tensor) -> Tensor:
        scaled = scale_loss(optimizer, loss)
        scales = bool(live) and loss_scale.scales(optimizer)
        inboxes = [one.inbox for one in all_live() if one.takes(optimizer)] if scales else []
        if not inboxes or private.symbolic() or not backend.values.is_differentiable(scaled):
            return scaled
        is_dynamic = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
        scale = [scale_loss(optimizer, ops.ones((), "float32"))]

        def announce(scale: Tensors, gradients: Tensors) -> Tensors:
            for inbox in inboxes:
                inbox.scaling = {"loss_scale": scale[0], "skips_overflow": is_dynamic}
            return gradients

        return backend.autodiff.identity([scaled], [], scale, announce, lambda: None)[0]

    return wrapper


def _noting_logits(call: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Gives a hook behind a softmax the gradient that it would get in an `ExtGradModel`."""

    @functools.wraps(call)
    def wrapper(loss: keras.Loss, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Tensor:
        if live:
            logits.note_loss(loss, y_pred)
        return call(loss, y_true, y_pred, sample_weight)

    return wrapper


for _kind in (
    keras.Optimizer,
    keras.optimizers.LossScaleOptimizer,
    keras.optimizers.MultiOptimizer,
):
    _kind.apply = _applying(_kind.apply)
for _kind in (keras.Optimizer, keras.optimizers.LossScaleOptimizer):
    _kind.stateless_apply = _applying_stateless(_kind.stateless_apply)
    _kind.scale_loss = _announcing(_kind.scale_loss)
keras.Loss.__call__ = _noting_logits(keras.Loss.__call__)
