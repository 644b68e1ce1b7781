"""When a call by hand is compiled, and what its trace depends on."""

from collections.abc import Callable
from typing import Any

import keras

from keras_extgrad import private
from keras_extgrad.model.traces import Traces, runs_in_place
from keras_extgrad.step import interception, loss_scale, update
from keras_extgrad.step.plan import Plan


def in_place(plan: Plan) -> bool:
    """Whether not to compile. Attached hooks come and go, and are no part of a trace's key."""
    return runs_in_place(plan.model) or any(map(interception.guests_of, plan.layers))


def call(plan: Plan, traces: Traces, function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`, compiled for the model as it is now."""
    optimizer: Any = getattr(plan.model, "optimizer", None)
    matters = function is update.apply or loss_scale.scales(optimizer)
    optimizers = [optimizer, *private.workers(optimizer)] if matters else []
    return traces.call([*parts_of(plan), *optimizers], function, *args)


def parts_of(plan: Plan) -> list[Any]:
    """The objects whose attributes decide what a forward pass computes."""
    model = plan.model
    layers = [model, *private.sublayers(model, recursive=True), *plan.hooks]
    weights = [weight for layer in layers for weight in private.own_variables(layer)]
    given = keras.tree.flatten(getattr(model, "loss", None))
    losses = [loss for loss in given if isinstance(loss, keras.Loss)]
    settings = [hook._settings for hook in plan.hooks]
    return [*layers, *weights, *losses, *settings]
