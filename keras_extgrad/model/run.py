"""The forward pass and the backward pass, as separate calls."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import keras
from keras import ops

from keras_extgrad import autodiff, backend
from keras_extgrad.backend.interface import Pullback
from keras_extgrad.batch import parts
from keras_extgrad.core import assignments, backward, forward, interception, recorder
from keras_extgrad.core.backward import Result
from keras_extgrad.core.plan import Plan, Watched
from keras_extgrad.core.pull import Route
from keras_extgrad.inside import segments
from keras_extgrad.inside.recompute import Recomputation, sketch
from keras_extgrad.model import compiled
from keras_extgrad.model import gradients as results
from keras_extgrad.model.binding import Binding
from keras_extgrad.model.gradients import Gradients
from keras_extgrad.model.traces import Traces, runs_in_place
from keras_extgrad.values import state, structure, tensors
from keras_extgrad.values.arguments import check_flags
from keras_extgrad.values.types import Nested, Tensor, Tensors
from keras_extgrad.watch.snapshots import Snapshot
from keras_extgrad.watch.walk import parts_of

Data = tuple[Nested, Nested, Nested]

# What a run that recomputes keeps of its first pass: the variables, and a sketch of the results.
Kept = tuple[state.Values, Tensors]


@dataclasses.dataclass(frozen=True)
class Request:
    """A forward pass that a user has asked for.

    Attributes:
        loss: What takes the place of the model's loss, if anything.
        paused: Whether it was asked for under `kx.paused`.
        create_graph: Whether its results may be differentiated.
        by_row: Whether the loss is the mean of those that the rows would have on their own.
    """

    plan: Plan
    data: Data
    training: bool
    watched: Watched
    loss: Any
    paused: bool
    create_graph: bool = False
    by_row: bool = False

    @classmethod
    def of(cls, binding: Binding, data: Data, training: bool, at: Any, loss: Any) -> "Request":
        model = binding.model
        if not (loss is None or isinstance(loss, str) or callable(loss)) or isinstance(loss, type):
            raise TypeError(
                f"`loss` must be a function `loss(y, output)`, a `keras.Loss` or the name of one, "
                f"but is {loss!r}. For several outputs, add up their losses in one function."
            )
        if backend.replicas.in_none():
            raise ValueError(
                f"Model '{model.name}' is asked for gradients inside `strategy.scope()` but in no "
                "replica, where Keras would still divide the loss by the number of replicas. Make "
                "the call inside `strategy.run`, or after leaving the scope."
            )
        is_double = model.compute_dtype == "float64"
        floatx = "float64" if is_double else tensors.floatx_for(model.trainable_weights)
        pairs = zip(data, (binding.inputs, None, None), strict=True)
        given = [tensors.as_batch(*pair, floatx=floatx) for pair in pairs]
        x, y, sample_weight = structure.map_tensors(backend.values.here, given)
        plan, paused = binding.bind(x, y), interception.state().paused
        plan = plan.paused if paused else plan
        return cls(plan, (x, y, sample_weight), training, binding.watched(at, x), loss, paused)

    @property
    def in_place(self) -> bool:
        """Whether not to compile. A loss function may read anything, and be new in each call."""
        return self.create_graph or callable(self.loss) or compiled.in_place(self.plan)

    def route(self, *, nestable: bool = False) -> Route:
        return Route(
            self.plan,
            training=self.training,
            by_hand=True,
            watched=self.watched,
            loss=self.loss,
            create_graph=nestable or self.create_graph,
            by_row=self.by_row,
        )


class _Activations(results.BySite):
    advice = (
        "Name the site in `at`. If it is inside a recurrent cell or `keras.remat`, read "
        "`run.backward(...).activations`."
    )


class Run:
    """A forward pass that waits for its backward pass. `model.record` makes it.

    Attributes:
        output: The model's output.
        activations: What each site in `at` has handed on, as a tuple if it was called several
            times. A site inside a compiled loop or `keras.remat` has its own only in `Gradients`.
        batch_size: The rows in the whole batch, over all replicas, as in `ctx.batch_size`.
    """

    output: Nested
    activations: dict[str, Nested]
    batch_size: int | Tensor

    _model: keras.Model
    _plan: Plan
    _traces: Traces
    # The function that takes the backward pass, and its arguments before the output gradient.
    _finish: tuple[Callable[..., Result], tuple[Any, ...]] | None
    _request: Request
    _is_compiled: bool
    _was_taped: bool
    # The output with its history.
    _output: Nested
    # Tensors that must not be written to, each with its version.
    _versions: list[tuple[Tensor, int]]
    # The model as it was, if the backward pass is going to run some of it again.
    _snapshot: Snapshot | None

    @backend.compiler.plain
    def backward(
        self,
        output_gradient: Any = None,
        *,
        keep: bool = False,
        weights: bool | Sequence[keras.Variable] = True,
        regularize: bool = True,
        create_graph: bool = False,
        inputs: bool = True,
    ) -> Gradients:
        """Runs the backward pass through the hooks, and changes no state.

        Args:
            output_gradient: d(loss)/d(output), in the structure of `output`: tensors, NumPy arrays
                or PyTorch tensors, or `None` for an output without one. If it is left out, the
                pass starts from the compiled loss and from hooks that supply gradients. Behind a
                softmax this is the gradient of the probabilities, whereas `Gradients.at` has that
                of the logits.
            keep: Whether to allow another call.
            weights: Whether to compute the weight gradients, or a list of the weights to give
                them for.
            regularize: Whether the weights' regularisers count. What layers add for these rows,
                such as an activity penalty, always does.
            create_graph: Whether the result can be differentiated in its turn. Record the run
                under the same tape or transformation.
            inputs: Whether to compute the inputs' gradient, which is work for the first layer.
        """
        check_flags(keep=keep, regularize=regularize, create_graph=create_graph, inputs=inputs)
        weights, chosen = results.choice(weights, self._model)
        function, kept = self._check_open()
        if create_graph:
            self._check_differentiable(function)
        create_graph = create_graph or (is_differentiated() and function is not _replay)
        if output_gradient is not None:
            output_gradient = self._as_gradient(output_gradient, create_graph)
        # The pullback is kept until this call has succeeded, so that a refused one can be retried.
        arguments = *kept, output_gradient, True, weights, regularize, inputs
        if self._is_compiled or (function is _replay and not self._request.in_place):
            result, output = (
                compiled.call(self._plan, self._traces, function, *arguments),
                self.output,
            )
            result = sealed(result, self._request)
        elif create_graph:
            result, output = function(*arguments), self._output
        else:
            with backend.autodiff.unrecorded():
                result, output = _released(function(*arguments)), self.output
        gradients = checked(result, output, self._plan)
        if not keep:
            self._finish, self._versions, self._snapshot = None, [], None
            self._request = dataclasses.replace(self._request, data=(None, None, None))
            self._output = self.output
        return results.only(gradients, chosen)

    def _as_gradient(self, given: Any, with_history: bool) -> Nested:
        def convert(gradient: Any, like: Tensor) -> Tensor:
            is_kept = with_history and ops.is_tensor(gradient)
            return gradient if is_kept else tensors.as_gradient(gradient, like)

        like = tensors.floats_of(self.output)
        given = tensors.match(given, like, "The output gradient", optional=True)
        return structure.map_present(convert, given, like)

    def _check_differentiable(self, function: Callable[..., Result]) -> None:
        if function is _replay:
            raise ValueError(
                "`create_graph=True` needs the forward pass's own graph, but this run was recorded "
                "with `recompute` or `snapshot`. Record it without."
            )
        if backend.autodiff.is_taped() and not self._was_taped:
            raise ValueError(
                "`create_graph=True` is asked under a tape that has not seen this run's forward "
                "pass. Call `record` and `backward` under the same tape."
            )

    def _check_open(self) -> tuple[Callable[..., Result], tuple[Any, ...]]:
        if self._finish is None:
            raise RuntimeError(
                "This run's backward pass has already been taken. Call `backward(keep=True)` to "
                "allow another, or record a new run."
            )
        if any(backend.values.version(value) != version for value, version in self._versions):
            raise RuntimeError(
                "The model's weights have changed since this run was recorded, or its data have, "
                "and this backend changes them in place. Call `backward` before `apply_gradients`."
            )
        if self._is_compiled and runs_in_place(self._model):
            raise RuntimeError(
                "This run was recorded outside the compiled function that calls its `backward`. "
                "Call `record` and `backward` in the same function, or both outside it."
            )
        now = self._snapshot and self._traces.snapshot(parts_of(self._plan))
        if self._snapshot and now and (change := self._traces.change(self._snapshot, now)):
            raise RuntimeError(
                f"This run's backward pass repeats its forward pass, but {change} has changed "
                "since the run was recorded. Call `compile`, and change `trainable` or any other "
                "setting, only between runs."
            )
        return self._finish


def record(request: Request, traces: Traces, *, recompute: bool, copy: bool) -> Run:
    run, plan = Run(), request.plan
    run._model, run._plan, run._traces, run._snapshot = plan.model, plan, traces, None
    run._request, run._was_taped = request, backend.autodiff.is_taped()
    if not (recompute or any(segments.is_stage(s) and s.recompute for s in plan.layers)):
        return _keep(run, request)
    with traces.running(parts_of(plan)):
        if not (recompute and _start_recomputing(run, request, copy)):
            _keep(run, request)
    run._snapshot = traces.snapshot(parts_of(plan))
    return run


def _keep(run: Run, request: Request) -> Run:
    run._is_compiled = not (request.in_place or run._was_taped)
    if run._is_compiled:
        pullback, passed = compiled.call(request.plan, run._traces, _record, request)
    else:
        pullback, passed = _record(request)
    run._output, run.output = passed.output, _released(passed.output)
    run.batch_size, run.activations = passed.part.size, _Activations(_released(passed.activations))
    run._finish = backward.run, (pullback, passed)
    run._versions = _versions(list(map(state.current, passed.weights)))
    return run


def _start_recomputing(run: Run, request: Request, copy: bool) -> bool:
    twice, (output, activations), rows, kept = call(request, run._traces, _first, request, copy)
    run.output = run._output = output
    run.batch_size, run.activations = rows, _Activations(activations)
    run._finish, run._is_compiled = (_replay, (request, twice, kept)), False
    run._versions = _versions(structure.flatten((request.data, kept))[0])
    return twice.is_possible


def _versions(values: list[Tensor]) -> list[tuple[Tensor, int]]:
    if not backend.values.writes_in_place:
        return []
    return [(value, backend.values.version(value)) for value in values]


def gradients(
    request: Request,
    traces: Traces,
    *,
    per_loss: bool = False,
    create_graph: bool = False,
    weights: bool = True,
) -> Any:
    if per_loss and request.loss is not None:
        raise ValueError("`per_loss=True` needs the compiled losses, so leave out `loss`.")
    plan = request.plan
    request = dataclasses.replace(request, create_graph=create_graph or is_differentiated())
    with backend.autodiff.withholding(plan.model) as changes:
        result, output = call(request, traces, _both_passes, request, per_loss, weights)
    if not request.in_place:
        result, output = sealed((result, output), request)
    if per_loss:
        return {name: checked(found, output, plan, changes) for name, found in result.items()}
    return checked(result, output, plan, changes)


def is_differentiated() -> bool:
    """Whether this code runs inside a step's forward pass, `kx.grad` or `kx.vjp`."""
    return bool(interception.state().derivatives or getattr(recorder.current(), "recording", False))


def _released(value: Nested) -> Nested:
    return structure.map_tensors(backend.autodiff.release, value)


def sealed(value: Nested, request: Request) -> Nested:
    """The result of a compiled call, for which a tape would otherwise find no gradient."""
    if not backend.autodiff.is_taped():
        return value

    def refuse(*_: Any) -> None:
        raise ValueError(
            f"A tape asks for the derivative of gradients of model '{request.plan.model.name}', "
            "which were computed as plain values. Pass `create_graph=True` to get that."
        )

    weights = list(map(backend.autodiff.source, request.plan.model.trainable_weights))
    return autodiff.attach((weights, request.data), value, (), refuse)


def call(request: Request, traces: Traces, function: Callable[..., Any], *args: Any) -> Any:
    if request.in_place:
        return function(*args)
    return compiled.call(request.plan, traces, function, *args)


def checked(result: Result, output: Nested, plan: Plan, changes: Sequence[Any] = ()) -> Gradients:
    """Raises the first fault now if that is possible. Otherwise `apply_gradients` skips."""
    ledger = result.pending.ledger
    if backend.compiler.can_raise():
        backend.compiler.asserting(ledger.of("fault"))
    if not backend.compiler.tracing():
        pending = dataclasses.replace(result.pending, ledger=ledger.without("fault"))
        result = dataclasses.replace(result, pending=pending)
    return results.wrap(result, output, plan.model, changes)


# The functions that are compiled


def _record(request: Request) -> tuple[Pullback, forward.Forward]:
    route = request.route(nestable=True)
    pullback, passed = forward.differentiate(route, parts.of_batch(*request.data))
    state.commit(passed.updates)
    return pullback, dataclasses.replace(passed, updates={})


def _both_passes(request: Request, per_loss: bool, weights: bool) -> tuple[Any, Nested]:
    with backend.autodiff.postponing(request.plan.model) as postponed:
        pullback, passed = forward.differentiate(request.route(), parts.of_batch(*request.data))
        pull: Any = backward.run_per_loss if per_loss else backward.run
        found = pull(pullback, passed, weights=weights)
    waiting = assignments.of(passed.updates | postponed if weights else {})
    if per_loss:
        return {name: one.with_assignments(waiting) for name, one in found.items()}, passed.output
    return found.with_assignments(waiting), passed.output


def _first(request: Request, copy: bool) -> tuple[Recomputation, Nested, Any, Kept]:
    model, part = request.plan.model, parts.of_batch(*request.data)
    twice = Recomputation(f"Model '{model.name}'", model)

    def run(_: Any) -> tuple[Nested, state.Updates]:
        passed = forward.run(request.route(), part)
        return ((passed.output, passed.activations), passed.objective), passed.updates

    # Only under differentiation does it show whether a weight is read past every scope.
    sources = list(map(backend.autodiff.source, model.trainable_weights))
    found: list[Any] = []

    def first(_: Any) -> tuple[Nested, Nested]:
        found.extend(twice.first(run, (), copy=copy))
        return (), ()

    autodiff.vjp(first, sources)
    (shown, objective), updates, held = found
    if twice.is_possible:
        state.commit(updates)
    return twice, shown, part.size, (held, sketch((shown[0], objective.total)))


def _replay(
    request: Request, twice: Recomputation, kept: Kept, gradient: Nested, *options: bool
) -> Result:
    (held, first), part = kept, parts.of_batch(*request.data)
    if gradient is not None:
        part, held = autodiff.after((part, held), gradient)
    with twice.rewound(held):
        with twice.repeating(), interception.changed(paused=request.paused, repeating=True):
            pullback, passed = forward.differentiate(request.route(), part)
            fault = twice.differs(first, (passed.output, passed.objective.total))
        result = backward.run(pullback, passed, gradient, *options)
    result.pending.ledger.add("fault", twice.refusal, fault)
    return result
