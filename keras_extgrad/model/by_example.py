"""The calls by hand that go by way of each example's own gradient."""

from typing import Literal

from keras_extgrad import backend
from keras_extgrad.batch import parts
from keras_extgrad.core import assignments
from keras_extgrad.core.backward import Result
from keras_extgrad.model import run
from keras_extgrad.model.gradients import Gradients
from keras_extgrad.model.traces import Traces
from keras_extgrad.per_example.passes import Passes
from keras_extgrad.values.types import Nested, Tensor

Wanted = Literal["norms", "each", "weighed"]


def gradients(
    request: run.Request,
    traces: Traces,
    *,
    each: bool,
    per_loss: bool,
    create_graph: bool,
    weights: bool,
) -> Gradients:
    """The gradient of `each` example, or else their mean as the hooks weigh them."""
    for option, is_given in (("per_loss=True", per_loss), ("weights=False", not weights)):
        if is_given:
            raise ValueError(f"{_subject(request, each)} cannot go with `{option}`. Leave one out.")
    if create_graph or run.is_differentiated():
        raise ValueError(
            f"{_subject(request, each)} gives gradients that cannot be differentiated again. Leave "
            "out `create_graph`, and make the call outside any derivative."
        )
    return _call(request, traces, "each" if each else "weighed")


def norms(request: run.Request, traces: Traces) -> Tensor:
    return _call(request, traces, "norms").output


def _subject(request: run.Request, each: bool) -> str:
    return "`per_example=True`" if each else f"Hook '{request.plan.example_hooks[0].name}'"


def _call(request: run.Request, traces: Traces, wanted: Wanted) -> Gradients:
    with backend.autodiff.withholding(request.plan.model) as changes:
        result, output = run.sealed(run.call(request, traces, _passes, request, wanted), request)
    return run.checked(result, output, request.plan, changes)


def _passes(request: run.Request, wanted: Wanted) -> tuple[Result, Nested]:
    """The function that is compiled. The norms take the place of the output."""
    options = {"training": request.training, "loss": request.loss, "watched": request.watched}
    with backend.autodiff.postponing(request.plan.model) as postponed:
        part = parts.of_batch(*request.data)
        passes = Passes(request.plan, part, by_hand=True, **options)
        if wanted == "norms":
            return passes.norms()
        found = passes.each() if wanted == "each" else passes.weighed()(part)
    return found.result.with_assignments(assignments.of(found.updates | postponed)), found.output
