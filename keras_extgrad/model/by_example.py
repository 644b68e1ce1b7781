"""The calls by hand that go by way of each example's own gradient."""

from collections.abc import Callable
from typing import Any, Literal

from keras_extgrad import backend
from keras_extgrad.batch import replicas
from keras_extgrad.core import assignments
from keras_extgrad.core.backward import Result
from keras_extgrad.core.plan import Plan
from keras_extgrad.model import compiled, run
from keras_extgrad.model.gradients import Gradients
from keras_extgrad.model.run import Data
from keras_extgrad.model.traces import Traces
from keras_extgrad.per_example.passes import Passes, norms_of
from keras_extgrad.values.types import Nested, Tensor

Reduce = Callable[..., Nested]
Wanted = Literal["each", "weighed"] | Reduce


def gradients(
    plan: Plan, data: Data, traces: Traces, *, each: bool, per_loss: bool, weights: bool
) -> Gradients:
    """The gradient of `each` example, or else their mean as the hooks weigh them."""
    subject = "`per_example=True`" if each else f"Hook '{plan.example_hooks[0].name}'"
    for option, is_given in (("per_loss=True", per_loss), ("weights=False", not weights)):
        if is_given:
            raise ValueError(f"{subject} cannot go with `{option}`. Leave one out.")
    if plan.create_graph or run.is_differentiated():
        raise ValueError(
            f"{subject} gives gradients that cannot be differentiated again. Leave out "
            "`create_graph`, and make the call outside any derivative."
        )
    return _call(plan, data, traces, "each" if each else "weighed")


def norms(plan: Plan, data: Data, traces: Traces) -> Tensor:
    return reduced(plan, data, traces, norms_of)


def reduced(plan: Plan, data: Data, traces: Traces, function: Reduce, *args: Nested) -> Any:
    """`function(groups, *args)`, compiled with the passes that give the examples' terms."""
    return _call(plan, data, traces, function, *args).output


def _call(plan: Plan, data: Data, traces: Traces, wanted: Wanted, *args: Nested) -> Gradients:
    with backend.autodiff.withholding(plan.model) as changes:
        found = compiled.call(traces, _passes, plan, data, wanted, args)
        result, output = run.sealed(found, plan, data)
    return run.checked(result, output, plan, changes)


def _passes(plan: Plan, data: Data, wanted: Wanted, args: Any) -> tuple[Result, Nested]:
    """The function that is compiled. What a function gives takes the place of the output."""
    with backend.autodiff.postponing(plan.model) as postponed:
        passes = Passes(plan, part := replicas.part_of(*data))
        if callable(wanted):
            result, groups = passes.groups()
            return result, wanted(groups, *args)
        found = passes.each() if wanted == "each" else passes.weighed()(part)
    return found.result.with_assignments(assignments.of(found.updates | postponed)), found.output
