"""The calls by hand that go by way of each example's own gradient."""

from keras_extgrad import backend
from keras_extgrad.model import run
from keras_extgrad.model.gradients import Gradients
from keras_extgrad.model.traces import Traces
from keras_extgrad.per_example.passes import Examples
from keras_extgrad.step import parts
from keras_extgrad.step.backward import Result
from keras_extgrad.values.types import Nested, Tensor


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
    result, output = _call(request, traces, _each if each else _combined)
    return run.checked(result, output, request.plan)


def norms(request: run.Request, traces: Traces) -> Tensor:
    result, found = _call(request, traces, _norms)
    run.checked(result, None, request.plan)
    return found


def _subject(request: run.Request, each: bool) -> str:
    return "`per_example=True`" if each else f"Hook '{request.plan.example_hooks[0].name}'"


def _call(request: run.Request, traces: Traces, function: Nested) -> tuple[Result, Nested]:
    with backend.autodiff.random_state()():
        return run.sealed(run.call(request, traces, function, request), request)


# The functions that are compiled


def _examples(request: run.Request) -> Examples:
    options = {"training": request.training, "loss": request.loss, "watched": request.watched}
    return Examples(request.plan, parts.of_batch(*request.data), by_hand=True, **options)


def _each(request: run.Request) -> tuple[Result, Nested]:
    return (examples := _examples(request)).each(), examples.passed.output


def _combined(request: run.Request) -> tuple[Result, Nested]:
    return (examples := _examples(request)).combined(), examples.passed.output


def _norms(request: run.Request) -> tuple[Result, Tensor]:
    return (examples := _examples(request)).result, examples.norms()
