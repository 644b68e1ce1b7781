"""When a call by hand is compiled, and what its trace depends on."""

from collections.abc import Callable
from typing import Any, NamedTuple

from keras_extgrad.backend.interface import Pullback
from keras_extgrad.compat import keras as private
from keras_extgrad.core import backward, forward, interception, loss_scale, update
from keras_extgrad.core.plan import Plan
from keras_extgrad.model.traces import Traces, runs_in_place
from keras_extgrad.watch.walk import parts_of


class _Uncompiled(NamedTuple):
    """The pullback of a forward pass that was not compiled."""

    pullback: Pullback


def in_place(plan: Plan) -> bool:
    """Whether not to compile. Attached hooks come and go, and are no part of a trace's key."""
    return runs_in_place(plan.model) or any(map(interception.guests_of, plan.layers))


def call(plan: Plan, traces: Traces, function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`, for the model as it is now.

    A backward pass is compiled if and only if its forward pass was.
    """
    optimizer: Any = getattr(plan.model, "optimizer", None)
    matters = function is update.apply or loss_scale.scales(optimizer)
    optimizers = [optimizer, *private.workers(optimizer)] if matters else []
    entry = traces.find([*parts_of(plan), *optimizers])
    if isinstance(args[0], _Uncompiled):
        return traces.eager(entry, function, args[0].pullback, *args[1:])
    if function is backward.run or traces.compiles(entry):
        return traces.compiled(entry, function, *args)
    result = traces.eager(entry, function, *args)
    if isinstance(result, tuple) and isinstance(result[1], forward.Forward):
        return _Uncompiled(result[0]), *result[1:]
    return result
