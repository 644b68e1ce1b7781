"""When a call by hand is compiled, and what its trace depends on."""

from collections.abc import Callable
from typing import Any, NamedTuple

from keras_extgrad.backend.interface import Pullback
from keras_extgrad.compat import keras as private
from keras_extgrad.core import interception, update
from keras_extgrad.core.forward import Recording
from keras_extgrad.core.plan import Plan
from keras_extgrad.model.traces import Traces, runs_in_place
from keras_extgrad.watch.cache import Entry
from keras_extgrad.watch.walk import parts_of


class _Uncompiled(NamedTuple):
    """The pullback of a forward pass that was not compiled."""

    pullback: Pullback


def cannot_compile(plan: Plan) -> bool:
    """Attached hooks come and go, and are no part of a trace's key."""
    return runs_in_place(plan.model) or any(map(interception.subscribers_of, plan.layers))


def in_place(plan: Plan) -> bool:
    """Whether not to compile. A loss function may read anything, and be new in each call."""
    return plan.create_graph or callable(plan.loss) or cannot_compile(plan)


def call(traces: Traces, function: Callable[..., Any], plan: Plan, *args: Any) -> Any:
    """`function(plan, *args)`, compiled unless it is to run `in_place`."""
    return function(plan, *args) if in_place(plan) else if_settled(traces, function, plan, *args)


def if_settled(traces: Traces, function: Callable[..., Any], plan: Plan, *args: Any) -> Any:
    """`function(plan, *args)`, compiled for the model as it is now unless that keeps changing."""
    entry = _entry(traces, plan, is_update=function is update.apply)
    if traces.compiles(entry):
        return traces.compiled(entry, function, plan, *args)
    result = traces.eager(entry, function, plan, *args)
    if isinstance(result, tuple) and isinstance(result[1], Recording):
        return _Uncompiled(result[0]), *result[1:]
    return result


def pull(
    traces: Traces, plan: Plan, function: Callable[..., Any], pullback: Any, *args: Any
) -> Any:
    """`function(pullback, *args)`, compiled if and only if the forward pass was."""
    entry = _entry(traces, plan, is_update=False)
    if isinstance(pullback, _Uncompiled):
        return traces.eager(entry, function, pullback.pullback, *args)
    return traces.compiled(entry, function, pullback, *args)


def _entry(traces: Traces, plan: Plan, *, is_update: bool) -> Entry:
    optimizer: Any = plan.optimizer
    optimizers = [optimizer, *private.workers(optimizer)] if is_update or plan.scales_loss else []
    traces.follow(plan.hookset.version)
    return traces.find([*parts_of(plan), *optimizers])
