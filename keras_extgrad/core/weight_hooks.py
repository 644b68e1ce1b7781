"""Shows hooks the whole batch's weight gradients, ahead of the optimizer."""

import keras

from keras_extgrad import autodiff, backend
from keras_extgrad.core.pending import Pending
from keras_extgrad.core.plan import Plan
from keras_extgrad.protocol import copies
from keras_extgrad.protocol.context import Phase
from keras_extgrad.protocol.hook import is_read_only, lend
from keras_extgrad.values.types import Tensors


def run(plan: Plan, phase: Phase, pending: Pending) -> Tensors:
    """The gradients after `on_loss_gradients` and `on_weight_gradients`."""
    if phase.skips_overflow and not pending.from_outside:
        # A hook could hide an overflow, as clipping does.
        phase.check_finite(list(pending.by_loss.values()) or pending.weights, "")
    return _through_hooks(plan, phase, _combine_losses(plan, phase, pending), pending.variables)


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


def _through_hooks(
    plan: Plan, phase: Phase, gradients: Tensors, weights: tuple[keras.Variable, ...]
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
