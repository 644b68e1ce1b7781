"""Which of Keras's steps is running, for hooks that are no part of it."""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras

from keras_extgrad import backend
from keras_extgrad.attached.backends import framework
from keras_extgrad.compat import keras as private
from keras_extgrad.values import state

WAY_OUT = "Give the hook to a `kx.ExtGradModel`, and train in its `fit` or its `fit_step`."


@dataclasses.dataclass(frozen=True)
class Step:
    """One call of `train_step`, `test_step` or `predict_step`.

    Attributes:
        phase: "train", "test" or "predict".
        scope: Has the values of the variables, if the step takes those as arguments.
        is_weighted: Whether it is Keras's own step, and its data have sample weights.
        depth: The number of compiled functions that it is traced inside.
    """

    model: keras.Model
    phase: str
    scope: state.Scope | None
    is_weighted: bool
    depth: int


_current = contextvars.ContextVar[Step | None]("step", default=None)
current = _current.get


@contextlib.contextmanager
def running(
    model: keras.Model, phase: str, values: state.Values | None = None, data: Any = None
) -> Iterator[None]:
    scope = state.Rewound(values) if values else None
    is_weighted = isinstance(data, tuple | list) and len(data) == 3 and data[2] is not None
    is_weighted &= type(model).train_step is keras.Model.train_step
    token = _current.set(Step(model, phase, scope, is_weighted, len(backend.compiler.graphs())))
    try:
        with scope or contextlib.nullcontext():
            yield
    finally:
        _current.reset(token)


def announced(model: keras.Model, phase: str, step: Callable[..., Any]) -> Callable[..., Any]:
    """`step`, which is then the `current` one while it runs."""

    @functools.wraps(step, updated=())
    def wrapper(*args: Any) -> Any:
        with running(model, phase, framework.carried(model, phase, args), *args[-1:]):
            return step(*args)

    return wrapper


@contextlib.contextmanager
def reading(variable: keras.Variable, what: str) -> Iterator[None]:
    """A context in which an optimizer's `variable` has its present value, if it can have."""
    step, is_stored = current(), state.current(variable) is private.stored_value(variable)
    if (
        is_stored
        and step is None
        and backend.compiler.freezes_variables
        and backend.compiler.graphs()
    ):
        raise ValueError(
            f"An attached hook needs {what}, but in a function that you compile yourself, the "
            f"optimizer's variables keep the values that they had when it was traced. {WAY_OUT}"
        )
    is_carried = is_stored and step is not None and step.scope is not None
    with private.in_scope(step.scope) if is_carried and step else contextlib.nullcontext():
        yield
