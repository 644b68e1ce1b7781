"""Refuses a step in which data could reach the weights by another way than the clipped sum."""

from keras_extgrad import backend
from keras_extgrad.hooks.monitor.hook import Monitor
from keras_extgrad.protocol.context import Context
from keras_extgrad.protocol.hook import GradientHook, overrides

_IN_PASSES = "on_activation", "on_gradient"
_IN_UPDATE = "on_weight_gradients", "confirm_update", "on_update"


def check(own: GradientHook, ctx: Context) -> None:
    """Takes the `ctx` of `on_example_norms`."""
    hooks, start = ctx.hooks or (), f"Hook '{own.name}' cannot keep the data private:"
    for path in ctx.statistics or ():
        raise ValueError(
            f"{start} the forward pass assigns '{path}', which could keep a statistic of them "
            "without any noise. Freeze that layer, or use one without state."
        )
    if (count := backend.replicas.processes()) > 1:
        raise ValueError(
            f"{start} each of the {count} processes would draw batches and noise of its own. "
            "Train in one process, on as many devices as it has."
        )
    for place, hook in enumerate(hooks):
        if hook is not own and (fault := _fault(hook, is_earlier=place < hooks.index(own))):
            raise ValueError(f"{start} hook '{hook.name}' {fault}")


def _fault(hook: GradientHook, *, is_earlier: bool) -> str | None:
    if type(hook) is Monitor:
        return None  # It changes nothing but the logs, which are not protected.
    if overrides(hook, "on_example_norms"):
        return "weighs the examples too, and sees all their norms. Use `sample_weight` instead."
    if all(any(overrides(hook, name) for name in names) for names in (_IN_PASSES, _IN_UPDATE)):
        return "sees the data in the passes, and acts again after the clipping. Leave it out."
    if overrides(hook, "on_weight_gradients") and is_earlier:
        return "gets the weight gradients before they have their noise. List it after that hook."
    return None
