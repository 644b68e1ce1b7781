"""Stops a step whose gradient is not finite, and names the cause."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
from keras import ops

from keras_extgrad import backend
from keras_extgrad.backend import errors
from keras_extgrad.hooks.monitor.statistics import NONFINITE, NORM, Measured
from keras_extgrad.protocol.context import Context
from keras_extgrad.values.types import Tensor

# A key and a message for each of some places, and a vector that is true where one is to blame.
Suspects = tuple[dict[str, str], Tensor]

# No weight of a run that is sound has a norm near this.
_HUGE = 1e6

_UNCHANGED = "No weight was changed."
_DIVERGED = (
    "This step was not applied, but the weights are lost. Start from a checkpoint with a lower "
    "learning rate, or give the optimizer a `global_clipnorm`."
)


def suspects(
    values: Measured,
    activations: Measured,
    sites: Measured,
    weights: Measured,
    layer_of: dict[str, str],
) -> Iterator[Suspects]:
    """Where a non-finite value can come from, in the order in which a step gets there.

    Args:
        values: The weights themselves.
        activations: The activations, in the order of the backward pass.
        sites: Their gradients, in the same order.
        weights: The gradients of the weights.
        layer_of: The layer of each site that is an input.
    """
    if values.names:
        said = "Weight '{}' was NaN or infinite before this step, as after too large an update. "
        yield _each("value", values, said + _DIVERGED), values[NONFINITE] > 0
        said = f"Training has diverged: weight '{{}}' has grown to a norm above {_HUGE:g}. "
        yield _each("growth", values, said + _DIVERGED), values[NORM] > _HUGE
    if activations.names:
        said = (
            "It arose in the forward pass: '{}' is the first site whose output is NaN or infinite. "
            "Check that layer and its inputs. "
        )
        messages = _each("forward", activations, said + _UNCHANGED)
        yield dict(reversed(messages.items())), ops.flip(activations[NONFINITE], 0) > 0
    if sites.names:
        messages = {}
        for name in sites.names:
            if name in layer_of:
                place = f"the backward pass of layer '{layer_of[name]}'"
            else:
                place = f"the loss, hook or operation that reads the output of '{name}'"
            messages[f"stopped/backward/{name}"] = f"It arose in {place}. {_UNCHANGED}"
        yield messages, sites[NONFINITE] > 0
    if weights.names:
        said = "It arose at weight '{}', in its layer or in its regularizer. "
        yield _each("weight", weights, said + _UNCHANGED), weights[NONFINITE] > 0


def _each(kind: str, measured: Measured, template: str) -> dict[str, str]:
    return {f"stopped/{kind}/{name}": template.format(name) for name in measured.names}


def stop(
    hook: str, failed: Tensor, found: Iterator[Suspects], known: dict[str, str], ctx: Context
) -> None:
    """Fails the step if `failed`, and adds the messages to `known` by their keys in the logs."""
    groups, flags = zip(*found, strict=True)
    messages = {key: message for group in groups for key, message in group.items()}
    guilty = ops.logical_and(failed, ops.concatenate(flags))
    ctx.log(list(messages), guilty, progress=False)
    for key, is_sound in zip(messages, ops.unstack(ops.logical_not(guilty)), strict=True):
        known[f"{hook}/{key}"] = f"Hook '{hook}' found a non-finite gradient. {messages[key]}"
        ctx.check(is_sound, known[f"{hook}/{key}"])
    if not backend.compiler.can_raise():
        with contextlib.suppress(ValueError):  # Under `attach`, there may be no count of the steps.
            ctx.log("stopped/step", ctx.step, weight=failed, progress=False)


class Raise(keras.callbacks.Callback):
    """Raises for compiled code that cannot, and has skipped the step instead."""

    def __init__(self, hook: str, messages: dict[str, str]) -> None:
        super().__init__()
        self.step_key, self.messages = f"{hook}/stopped/step", messages

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        message = next((m for key, m in self.messages.items() if logs.get(key, 0) > 0), None)
        if message is None:
            return
        if (step := logs.get(self.step_key)) is None:
            raise ValueError(message)
        # If several steps of one call have failed, the logs have only the mean of their numbers.
        is_exact = self.model.steps_per_execution == 1
        number = f"{round(float(step))}{'' if is_exact else ' or one near it'}"
        raise ValueError(errors.at_step(message, number))

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.on_train_batch_end(0, logs)  # A step of the user's own may leave the keys out.
        for key in [*self.messages, self.step_key]:
            logs.pop(key, None)
