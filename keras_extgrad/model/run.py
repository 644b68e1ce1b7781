"""The forward pass and the backward pass, as separate calls."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import keras
from keras import ops

from keras_extgrad import autodiff, backend
from keras_extgrad.backend.interface import Pullback
from keras_extgrad.batch import passes, replicas
from keras_extgrad.core import active, assignments, combining, interception
from keras_extgrad.core.backward import Result
from keras_extgrad.core.forward import Recording
from keras_extgrad.core.plan import Plan
from keras_extgrad.inside import segments
from keras_extgrad.inside.recompute import Recomputation, sketch
from keras_extgrad.model import compiled
from keras_extgrad.model import gradients as results
from keras_extgrad.model.gradients import Gradients
from keras_extgrad.model.traces import Traces, runs_in_place
from keras_extgrad.values import state, structure, tensors
from keras_extgrad.values.arguments import check_flags
from keras_extgrad.values.types import Nested, Same, Tensor, Tensors
from keras_extgrad.watch.snapshots import Snapshot
from keras_extgrad.watch.walk import parts_of

Data = tuple[Nested, Nested, Nested]

# What a run that recomputes keeps of its first pass: the variables, and a sketch of the results.
Kept = tuple[state.Values, Tensors]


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
    _data: Data
    _is_compiled: bool
    _was_taped: bool
    # The output with its history.
    _output: Nested
    # Tensors that must not be written to, each with its version.
    _versions: list[tuple[Tensor, int]]
    # The model as it was, if the backward pass is going to run some of it again.
    _snapshot: Snapshot | None
    # Takes the inputs' gradient back through a preprocessor, if one has run.
    _to_raw: Callable[[Nested], Nested] | None = None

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
        arguments = (
            *kept,
            output_gradient,
            {"weights": weights, "regularize": regularize, "inputs": inputs},
        )
        if self._is_compiled:
            result, output = (
                compiled.pull(self._traces, self._plan, function, *arguments),
                self.output,
            )
            result = sealed(result, self._plan, self._data)
        elif function is _replay and not compiled.in_place(self._plan):
            result, output = (
                compiled.call(self._traces, function, kept[0], *arguments[1:]),
                self.output,
            )
            result = sealed(result, self._plan, self._data)
        elif create_graph:
            result, output = function(*arguments), self._output
        else:
            with backend.autodiff.unrecorded():
                result, output = _released(function(*arguments)), self.output
        gradients = checked(result, output, self._plan)
        if inputs and self._to_raw is not None:
            gradients.inputs = self._to_raw(gradients.inputs)
        if not keep:
            self._finish, self._versions, self._snapshot = None, [], None
            self._data, self._output = (None, None, None), self.output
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


def record(plan: Plan, data: Data, traces: Traces, *, recompute: bool, copy: bool) -> Run:
    run = Run()
    run._model, run._plan, run._traces, run._snapshot = plan.model, plan, traces, None
    run._data, run._was_taped = data, backend.autodiff.is_taped()
    has_stages = any(segments.is_stage(layer) and layer.recompute for layer in plan.layers)
    if not (recompute or has_stages or plan.call_hooks):
        return _keep(run)
    with traces.running(parts_of(plan)):
        if not (recompute and _start_recomputing(run, copy)):
            _keep(run)
    run._snapshot = traces.snapshot(parts_of(plan))
    return run


def _keep(run: Run) -> Run:
    run._is_compiled = not (compiled.in_place(run._plan) or run._was_taped)
    if run._is_compiled:
        pullback, recording = compiled.if_settled(run._traces, _record, run._plan, run._data)
    else:
        pullback, recording = _record(run._plan, run._data)
    run._output, run.output = recording.output, _released(recording.output)
    run.batch_size = recording.part.size
    run.activations = _Activations(_released(recording.activations))
    run._finish = _pull, (pullback, recording)
    run._versions = _versions(list(map(state.current, recording.weights)))
    return run


def _start_recomputing(run: Run, copy: bool) -> bool:
    plan, data = run._plan, run._data
    twice, (output, activations), rows, kept = compiled.call(run._traces, _first, plan, data, copy)
    run.output = run._output = output
    run.batch_size, run.activations = rows, _Activations(activations)
    run._finish, run._is_compiled = (_replay, (plan, data, twice, kept)), False
    run._versions = _versions(structure.flatten((data, kept))[0])
    return twice.is_possible


def _versions(values: list[Tensor]) -> list[tuple[Tensor, int]]:
    if not backend.values.writes_in_place:
        return []
    return [(value, backend.values.version(value)) for value in values]


def gradients(
    plan: Plan, data: Data, traces: Traces, *, per_loss: bool = False, weights: bool = True
) -> Any:
    if per_loss and plan.loss is not None:
        raise ValueError("`per_loss=True` needs the compiled losses, so leave out `loss`.")
    plan = plan.but(create_graph=True) if is_differentiated() else plan
    with backend.autodiff.withholding(plan.model) as changes:
        result, output = compiled.call(traces, _both_passes, plan, data, per_loss, weights)
    if not compiled.in_place(plan):
        result, output = sealed((result, output), plan, data)
    if per_loss:
        return {name: checked(found, output, plan, changes) for name, found in result.items()}
    return checked(result, output, plan, changes)


def is_differentiated() -> bool:
    """Whether this code runs inside a step's forward pass, `kx.grad` or `kx.vjp`."""
    return bool(interception.state().derivatives or getattr(active.current(), "recording", False))


def _released(value: Same) -> Same:
    return structure.map_tensors(backend.autodiff.release, value)


def sealed(value: Same, plan: Plan, data: Data) -> Same:
    """The result of a compiled call, for which a tape would otherwise find no gradient."""
    if not backend.autodiff.is_taped():
        return value

    def refuse(*_: Any) -> None:
        raise ValueError(
            f"A tape asks for the derivative of gradients of model '{plan.model.name}', "
            "which were computed as plain values. Pass `create_graph=True` to get that."
        )

    weights = list(map(backend.autodiff.source, plan.model.trainable_weights))
    return autodiff.attach((weights, data), value, (), refuse)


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


def _record(plan: Plan, data: Data) -> tuple[Pullback, Recording]:
    pullback, recording = passes.differentiate(plan.but(create_graph=True), replicas.part_of(*data))
    state.commit(recording.updates)
    return pullback, dataclasses.replace(recording, updates={})


def _pull(
    pullback: Pullback, recording: Recording, gradient: Nested, options: dict[str, bool]
) -> Result:
    # The pullback is kept until the call has succeeded, so that a refused one can be retried.
    return combining.run(pullback, recording, gradient, keep=True, **options)


def _both_passes(plan: Plan, data: Data, per_loss: bool, weights: bool) -> tuple[Any, Nested]:
    with backend.autodiff.postponing(plan.model) as postponed:
        pullback, recording = passes.differentiate(plan, replicas.part_of(*data))
        pull: Any = combining.per_loss if per_loss else combining.run
        found = pull(pullback, recording, weights=weights)
    waiting = assignments.of(recording.updates | postponed if weights else {})
    if per_loss:
        return {
            name: one.with_assignments(waiting) for name, one in found.items()
        }, recording.output
    return found.with_assignments(waiting), recording.output


def _first(plan: Plan, data: Data, copy: bool) -> tuple[Recomputation, Nested, Any, Kept]:
    model, part = plan.model, replicas.part_of(*data)
    twice = Recomputation(f"Model '{model.name}'", model)

    def run(_: Any) -> tuple[Nested, state.Updates]:
        recording = passes.run(plan, part)
        return ((recording.output, recording.activations), recording.objective), recording.updates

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
    plan: Plan, data: Data, twice: Recomputation, kept: Kept, gradient: Nested, options: Any
) -> Result:
    (held, first), part = kept, replicas.part_of(*data)
    if gradient is not None:
        part, held = autodiff.after((part, held), gradient)
    with twice.rewound(held):
        with twice.repeating(), interception.changed(paused=plan.paused, repeating=True):
            pullback, recording = passes.differentiate(plan, part)
            fault = twice.differs(first, (recording.output, recording.objective.total))
        result = _pull(pullback, recording, gradient, options)
    result.pending.ledger.add("fault", twice.refusal, fault)
    return result
