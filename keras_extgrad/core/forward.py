"""The forward pass of a step."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import keras

from keras_extgrad import autodiff, backend
from keras_extgrad.backend.interface import Pullback
from keras_extgrad.batch import analysis, gathered, losses, micro, parts, reductions
from keras_extgrad.batch.leftovers import Leftovers
from keras_extgrad.batch.losses import Divisors
from keras_extgrad.batch.results import Results
from keras_extgrad.compat import keras as private
from keras_extgrad.core import gates, interception, objective
from keras_extgrad.core.objective import Objective
from keras_extgrad.core.pull import AtGate, Pull, Route
from keras_extgrad.core.recorder import Recorder
from keras_extgrad.protocol import gathering
from keras_extgrad.protocol.ledger import Ledger
from keras_extgrad.protocol.part import Part
from keras_extgrad.values import state, structure
from keras_extgrad.values.types import Nested, Tensor, Tensors

# What a forward pass runs. It takes the pass's recorder and the inputs that are differentiated, if
# any. It gives the output, the objective, and why no backward pass can start from the loss.
Body = Callable[[Recorder, Nested], tuple[Nested, Objective, Exception | None]]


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
        below: If the pass started from the results of micro-batches, what takes the gradients of
            those on through the model, and gives the weights' gradients.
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
    below: Callable[[Pull, AtGate, Tensors], Tensors] | None = None

    @property
    def activations(self) -> dict[str, Nested]:
        """Those of the watched sites, as far as they can leave the forward pass."""
        calls, missed = self.ledger.of("activation").items(), self.route.out_of_reach
        return self.route.by_name(
            {place: value for place, value in calls if place[0] not in missed}
        )


def run(route: Route, part: Part, divisors: Divisors | None = None) -> Forward:
    """Runs the model and its loss, with nothing kept for a backward pass, and no variable changed.

    Args:
        route: The model, its hooks and its mode.
        part: The rows to run.
        divisors: Needed if `part` is a micro-batch.
    """
    return run_body(route, *_model_and_loss(route, part, divisors))


def differentiate(
    route: Route, part: Part, divisors: Divisors | None = None
) -> tuple[Pullback, Forward]:
    """`run`, ready for a backward pass."""
    inputs = structure.map_present(_unless_sparse, part.x) if route.by_hand else None
    return differentiate_body(route, *_model_and_loss(route, part, divisors), inputs)


def run_body(route: Route, part: Part, body: Body) -> Forward:
    (output, found, _), held_back = _run(route, part, body, (), ([], None, None))
    return Forward(route, part, output, found, *held_back)


def differentiate_body(
    route: Route, part: Part, body: Body, inputs: Nested = None
) -> tuple[Pullback, Forward]:
    weights = tuple(route.plan.model.trainable_weights)
    has_nodes = route.nodes or route.plan.participants or route.needs_anchor
    anchor = backend.values.scalar(0.0) if has_nodes or route.checks_loss(part) else None
    primals = list(map(backend.autodiff.source, weights)), inputs, anchor
    function = functools.partial(_run, route, part, body, weights)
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
    body: Body,
    weights: tuple[keras.Variable, ...],
    primals: tuple[Tensors, Nested, Tensor],
) -> tuple[tuple[Nested, Objective, Tensors], tuple[Ledger, state.Updates, Any]]:
    values, inputs, anchor = primals
    plan = route.plan
    for hook in plan.hooks if route.recording else ():
        if hook.needs_labels and id(hook) not in plan.idle and part.y is None:
            raise ValueError(f"Hook '{hook.name}' needs labels, but `y` is None. Pass `y`.")
    recorder = Recorder(route, part, anchor)
    with backend.autodiff.scope(zip(weights, values, strict=True)) as scope, recorder.observing():
        output, found, error = body(recorder, inputs)
    ledger, updates = parts.ledger_of(part, recorder.phase.ledger), scope.updates
    return (output, found, recorder.tokens), (ledger, parts.updates_of(part, updates), error)


def call_model(recorder: Recorder, x: Nested) -> Nested:
    output = recorder.route.plan.network.call(x, recorder.route.training)
    interception.check_in_place(recorder)
    return output


def _model_and_loss(route: Route, part: Part, divisors: Divisors | None) -> tuple[Part, Body]:
    """The body of an ordinary pass, after what has to be found out ahead of it."""
    if route.by_row or not route.plan.network.whole_batch:
        part = dataclasses.replace(part, whole_batch=False)
    is_shared, checks, leftovers = part.whole_batch and not part.is_whole, Ledger(), None
    if is_shared and part.count == 1:
        found = analysis.ahead_of_step(route, part)
        checks = reductions.check(route, part, found)
        if adds_up(route, part, found):
            divisors = losses.divisors(part)
        else:
            leftovers = Leftovers(route.plan)

    def body(recorder: Recorder, x: Nested) -> tuple[Nested, Objective, Exception | None]:
        rows = part
        if x is not None:
            x = keras.tree.map_structure(lambda old, new: old if new is None else new, part.x, x)
            rows = dataclasses.replace(part, x=x)
        output = call_model(recorder, rows.x)
        if not is_shared:
            return output, *loss(recorder, rows, output, divisors)
        recorder.phase.ledger += checks
        results = Results(route, part, output)
        if leftovers is None:
            results.keep_sums_whole(part)
            return output, *loss(recorder, rows, output, divisors)
        flat = results.weighed(results.flatten(output), part)
        return output, *whole_loss(recorder, rows, results, flat, leftovers)

    return part, body


def adds_up(route: Route, part: Part, found: reductions.Reductions | None) -> bool:
    """Whether the parts' own losses are known to add up to that of the whole batch."""
    network = route.plan.network
    has_labels = part.y is not None and private.compiled_loss(network.model) is not None
    if not (has_labels or network.has_own_loss or route.loss is not None):
        return found is None or all(one.is_in_order for one in found.outputs)
    is_plain = found is not None and all(one.is_plain for one in found.outputs)
    return is_plain and losses.are_rowwise(route.plan, route.loss) and micro.can_cut_labels(part)


def whole_loss(
    recorder: Recorder, part: Part, results: Results, flat: Tensors, leftovers: Leftovers
) -> tuple[Objective, Exception | None]:
    """`loss` from the weighed results of this replica's rows, and those of the other replicas."""
    if part.replicas == 1:
        with leftovers.hidden():
            return loss(recorder, part, results.nest(flat))
    flat, whole = gathering.joined(flat, results.has_rows), gathered.whole_of(recorder, part)
    with backend.replicas.with_all_rows(), leftovers.hidden():
        compute = functools.partial(gathered.objective_of, recorder, part, whole)
        return _checked(recorder, part, results.nest(flat), compute)


def loss(
    recorder: Recorder, part: Part, output: Nested, divisors: Divisors | None = None
) -> tuple[Objective, Exception | None]:
    compute = functools.partial(objective.of, recorder.route, part, divisors=divisors)
    return _checked(recorder, part, output, compute)


def _checked(
    recorder: Recorder,
    part: Part,
    output: Nested,
    compute: Callable[[Nested], tuple[Objective, Exception | None]],
) -> tuple[Objective, Exception | None]:
    """`compute(output)`, behind the gate that `upstream.py` needs, and checked for a loss."""
    route, adds_loss = recorder.route, bool(private.stateless_scope().losses)
    is_checked = route.recording and (
        route.checks_loss(part) or (adds_loss and route.checks_added(part))
    )
    found, error = compute(
        gates.gate(route, gates.OUTPUT, output, recorder.anchor) if is_checked else output
    )
    if found.loss is not None or not route.plan.network.has_own_loss:
        route.plan.check_matched()
    if error is None and found.loss is None and not route.plan.supplied:
        error = _why_no_loss(route.plan.model, adds_loss=adds_loss)
    return found, error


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
