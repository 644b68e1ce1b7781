"""The forward pass of a step."""

import contextlib
import dataclasses
import functools
from typing import Any

import keras

from keras_extgrad import autodiff, backend, private
from keras_extgrad.backend.interface import Pullback
from keras_extgrad.protocol.context import Part
from keras_extgrad.protocol.ledger import Ledger
from keras_extgrad.step import gates, interception, objective, parts
from keras_extgrad.step.objective import Objective
from keras_extgrad.step.pull import Route
from keras_extgrad.step.recorder import Recorder
from keras_extgrad.values import state, structure
from keras_extgrad.values.types import Nested, Tensor, Tensors


@dataclasses.dataclass(frozen=True)
class Forward:
    """A forward pass that has run. It can leave a compiled function.

    Attributes:
        route: Its plan and its nodes.
        part: Its rows.
        output: The model's output.
        objective: The loss and its terms.
        ledger: What the hooks left.
        updates: The assignments to variables, which are still to be made.
        no_loss: Why a backward pass cannot start from the loss, if it cannot.
        tokens: The number of tokens to seed.
        weights: The weights that it was differentiated for.
        layout: How the pullback's arguments and results nest.
    """

    route: Route
    part: Part
    output: Nested
    objective: Objective
    ledger: Ledger
    updates: state.Updates
    no_loss: Exception | None
    tokens: int = 0
    weights: tuple[keras.Variable, ...] = ()
    layout: autodiff.Layout | None = None

    @property
    def activations(self) -> dict[str, Nested]:
        """Those of the watched sites, as far as they can leave the forward pass."""
        calls, missed = self.ledger.of("activation").items(), self.route.out_of_reach
        return self.route.by_name(
            {place: value for place, value in calls if place[0] not in missed}
        )


def run(route: Route, part: Part, divisors: objective.Divisors | None = None) -> Forward:
    """Runs the model and its loss, with nothing kept for a backward pass, and no variable changed.

    Args:
        route: The model, its hooks and its mode.
        part: The rows to run.
        divisors: Needed if `part` is a micro-batch.
    """
    (output, found, _), held_back = _run(route, part, divisors, (), ([], None, None))
    return Forward(route, part, output, found, *held_back)


def differentiate(
    route: Route, part: Part, divisors: objective.Divisors | None = None
) -> tuple[Pullback, Forward]:
    """`run`, ready for a backward pass."""
    weights = tuple(route.plan.model.trainable_weights)
    has_nodes = route.nodes or route.plan.participants or route.needs_anchor
    anchor = backend.values.scalar(0.0) if has_nodes or route.checks_loss(part) else None
    inputs = structure.map_present(_unless_sparse, part.x) if route.by_hand else None
    primals = list(map(backend.autodiff.source, weights)), inputs, anchor
    function = functools.partial(_run, route, part, divisors, weights)
    model, nothing = route.plan.model, contextlib.nullcontext()
    with nothing if route.training else backend.autodiff.in_inference_mode(model):
        linearized = autodiff.linearize(function, primals, nestable=route.create_graph)
    (output, found, tokens), held_back, pullback, layout = linearized
    ledger, updates, no_loss = held_back
    ends = len(tokens), weights, layout
    return pullback, Forward(route, part, output, found, ledger, updates, no_loss, *ends)


def _unless_sparse(x: Tensor) -> Tensor:
    """Few of the operations on a sparse input have a derivative for it."""
    return None if backend.values.is_sparse(x) else x


def _run(
    route: Route,
    part: Part,
    divisors: objective.Divisors | None,
    weights: tuple[keras.Variable, ...],
    primals: tuple[Tensors, Nested, Tensor],
) -> tuple[tuple[Nested, Objective, Tensors], tuple[Ledger, state.Updates, Any]]:
    values, x, anchor = primals
    plan = route.plan
    for hook in plan.hooks if route.recording else ():
        if hook.needs_labels and id(hook) not in plan.idle and part.y is None:
            raise ValueError(f"Hook '{hook.name}' needs labels, but `y` is None. Pass `y`.")
    if x is not None:
        x = keras.tree.map_structure(lambda old, new: old if new is None else new, part.x, x)
    rows = part if x is None else dataclasses.replace(part, x=x)
    recorder = Recorder(route, part, anchor)
    with backend.autodiff.scope(zip(weights, values, strict=True)) as scope, recorder.observing():
        output = plan.network.call(rows.x, route.training)
        interception.check_in_place(recorder)
        adds_loss = bool(scope.losses)
        is_checked = route.recording and (
            route.checks_loss(part) or (adds_loss and route.checks_added(part))
        )
        for_loss = gates.gate(route, gates.OUTPUT, output, anchor) if is_checked else output
        found, error = _objective(route, rows, for_loss, divisors)
    if found.loss is not None or not plan.network.has_own_loss:
        route.plan.check_matched()
    if error is None and found.loss is None and not plan.supplied:
        error = _why_no_loss(plan.model, adds_loss=adds_loss)
    ledger, updates = parts.ledger_of(part, recorder.phase.ledger), scope.updates
    return (output, found, recorder.tokens), (ledger, parts.updates_of(part, updates), error)


def _objective(
    route: Route, part: Part, output: Nested, divisors: objective.Divisors | None
) -> tuple[Objective, Exception | None]:
    network = route.plan.network
    if divisors is None and not part.is_whole and not route.by_row:
        divisors = parts.divisors(part)
    if route.loss is not None:
        return objective.given(route, part, output, divisors), None
    evaluate = functools.partial(objective.evaluate, route, part, output, divisors)
    if not route.by_hand or part.y is not None:
        with_loss = network.has_own_loss or private.compiled_loss(network.model) is not None
        with_penalty = route.by_hand or not with_loss or bool(route.plan.combiners)
        return evaluate(with_loss=with_loss, with_penalty=with_penalty), None
    try:
        return evaluate(with_loss=network.has_own_loss, with_penalty=True), None
    except Exception as error:
        # An overridden loss may need the labels, which a run that is given a gradient does not.
        return evaluate(with_loss=False, with_penalty=True), error.with_traceback(None)


def _why_no_loss(model: keras.Model, *, adds_loss: bool) -> ValueError | None:
    if private.compiled_loss(model) is not None:
        return ValueError(
            f"Model '{model.name}' has a compiled loss, but `y` is None. Pass `y`, or give "
            "`backward` the gradient of the output."
        )
    if not adds_loss:
        return ValueError(
            f"Model '{model.name}' has no loss and no other source of gradients. Compile it with "
            "a `loss`, add a `Supply` hook, or give `backward` the gradient of the output."
        )
    return None
