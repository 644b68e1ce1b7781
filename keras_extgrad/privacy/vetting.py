"""Refuses a step in which data could reach the weights by another way than the clipped sum."""

from keras_extgrad.attached.attachment import all_live
from keras_extgrad.batch import replicas
from keras_extgrad.hooks.clip import Clip
from keras_extgrad.hooks.monitor.hook import Monitor
from keras_extgrad.hooks.supply import Supply
from keras_extgrad.protocol.hook import GradientHook, overrides

_IN_PASSES = "on_activation", "on_gradient", "on_loss_gradients"
_IN_UPDATE = "on_weight_gradients", "confirm_update", "on_update"


def check(own: GradientHook, *, is_shared: bool) -> None:
    """`is_shared` is whether the processes have one secret."""
    start = f"Hook '{own.name}' cannot keep the data private:"
    weights = own.spec.weights if own.spec else []
    for weight in (w for w in weights if w.overwrite_with_gradient and w.trainable):
        raise ValueError(
            f"{start} each step overwrites '{weight.path}' with a statistic of them, without any "
            "noise. Train without float8."
        )
    if (count := replicas.processes()) > 1 and not is_shared:
        raise ValueError(
            f"{start} each of the {count} processes would draw noise of its own. On PyTorch and "
            "TensorFlow, train on the hook's `batches` in all of them. On JAX, use one process."
        )
    for hooks in (model._hooks_now for model in own._settings.models):
        for place, hook in enumerate(hooks) if own in hooks else ():
            if hook is not own and (fault := _fault(hook, is_earlier=place < hooks.index(own))):
                raise ValueError(f"{start} hook '{hook.name}' {fault}")
    for attachment in (one for one in all_live() if one.own_weights(weights)):
        for hook in attachment.hooks:
            if fault := _fault(hook, is_earlier=False):
                raise ValueError(f"{start} the attached hook '{hook.name}' {fault}")


def _fault(hook: GradientHook, *, is_earlier: bool) -> str | None:
    if type(hook) is Monitor:
        if hook.stop_on_nonfinite:
            return "would stop at one example's gradient. Leave out `stop_on_nonfinite`."
        return None  # It changes nothing but the logs, which are not protected.
    if overrides(hook, "on_example_norms"):
        return "weighs the examples too, and sees all their norms. Use `sample_weight` instead."
    if all(any(overrides(hook, name) for name in names) for names in (_IN_PASSES, _IN_UPDATE)):
        return "sees the data in the passes, and acts again after the clipping. Leave it out."
    # These two check only their own arguments.
    if hook._settings.checks_passes and type(hook) not in (Clip, Supply):
        return "calls `ctx.check` in the passes, so one example could skip a step. Leave that out."
    if overrides(hook, "on_weight_gradients") and is_earlier:
        return "gets the weight gradients before they have their noise. List it after that hook."
    return None
