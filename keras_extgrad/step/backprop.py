"""The forward pass and the backward pass of a step."""

import dataclasses
from typing import Any

import keras
from keras import ops

from keras_extgrad import autodiff, backend, private
from keras_extgrad.protocol.context import Batch, Frame
from keras_extgrad.protocol.ledger import Ledger
from keras_extgrad.protocol.sites import Key
from keras_extgrad.step import idle, loss_scale, objective, passes
from keras_extgrad.step.gradients import Gradients, Pending, add
from keras_extgrad.step.objective import Divisors, Objective
from keras_extgrad.step.plan import Plan
from keras_extgrad.step.sweep import Sweep
from keras_extgrad.values import state, structure, tensors


class Tape:
    """What a backward pass needs to know of its forward pass. It holds no tensor."""

    layout: autodiff.Layout
    tokens = 0
    has_added_loss = False
    loss_error: Exception | None = None

    def __init__(self, active: passes.Pass, weights: list[keras.Variable], *, inputs: bool) -> None:
        self.active, self.weights, self.inputs = active, weights, inputs


@dataclasses.dataclass
class Forward:
    """The result of a forward pass. Its assignments to variables are still to be made."""

    tape: Tape
    output: Any
    objective: Objective
    ledger: Ledger
    updates: state.Updates

    @property
    def loss(self) -> Any:
        return self.objective.penalty if self.objective.loss is None else self.objective.loss


def whole_batch(x: Any, y: Any, sample_weight: Any) -> Batch:
    """This replica's rows, and their place in the whole batch."""
    if backend.replicas() == 1:
        return Batch(x, y, sample_weight, tensors.batch_size(x))
    rows = ops.cast(tensors.rows(x), "float32")
    [size] = backend.all_sum([rows])
    return Batch(x, y, sample_weight, size, ops.divide_no_nan(rows, size))


def forward(
    plan: Plan,
    batch: Batch,
    *,
    training: bool,
    recording: bool = True,
    differentiate: bool = True,
    manual: bool = False,
    watched: dict[Key, list[str]] | None = None,
    divisors: Divisors | None = None,
) -> tuple[Any, Forward]:
    """Runs the model and its loss, and changes no variable.

    Args:
        plan: The model and its hooks.
        batch: The rows to run.
        training: The mode of the layers.
        recording: What hooks are told about whether a backward pass may follow.
        differentiate: Whether to return a pullback.
        manual: Whether the backward pass may start anywhere, and has to reach the inputs.
        watched: The sites whose gradients are wanted.
        divisors: Needed if `batch` is a micro-batch.
    """
    model = plan.model
    if recording:
        _check_labels(plan, batch)
    frame = Frame(batch, plan.step, training=training, recording=recording)
    active = passes.Pass(plan, frame, watched)
    active.gates_penalties = manual
    tape = Tape(active, model.trainable_weights, inputs=manual)
    if divisors is None and batch.share is not None:
        divisors = Divisors(batch)
    unlabelled = manual and batch.y is None
    with_loss = model._has_own_loss if unlabelled else objective.has_loss(model)

    def run(primals: Any) -> tuple[Any, Any]:
        values, x, anchor = primals
        rows = batch if x is None else dataclasses.replace(batch, x=x)
        scope = backend.Scope(zip(tape.weights, values, strict=False))
        with scope, active.running(anchor) as tokens:
            output = model._forward(rows.x, training=training)
            tape.has_added_loss = bool(scope.losses)

            def evaluate(with_loss: bool) -> Objective:
                return objective.evaluate(
                    model,
                    rows,
                    output,
                    training=training,
                    with_loss=with_loss,
                    with_penalty=manual or not with_loss,
                    divisors=divisors,
                )

            try:
                found = evaluate(with_loss)
            except Exception as error:
                # An overridden loss may need the labels that a run given a gradient can do without.
                if not unlabelled:
                    raise
                tape.loss_error, found = error.with_traceback(None), evaluate(False)
        tape.tokens = len(tokens)
        return (output, found, tokens), (frame.ledger, scope.updates)

    pullback = None
    if differentiate:
        anchored = active.sees_gradients or plan.participants or plan.hooks
        values = [state.current(weight) for weight in tape.weights]
        primals = values, batch.x if manual else None, backend.scalar(0.0) if anchored else None
        targets, others, pullback, tape.layout = autodiff.linearize(run, primals)
    else:
        targets, others = autodiff.constant(run, ([], None, None))
    frame.ledger = Ledger()
    ledger, updates = idle.emptied(others[0], batch.x), idle.unspoilt(others[1], batch.x)
    return pullback, Forward(tape, targets[0], targets[1], ledger, updates)


def _check_labels(plan: Plan, batch: Batch) -> None:
    for hook in plan.hooks:
        if hook.needs_labels and batch.y is None:
            raise ValueError(f"Hook '{hook.name}' needs labels, but `y` is None. Pass `y`.")


def backward(
    pullback: Any,
    recorded: Forward,
    batch: Batch,
    output_gradient: Any = None,
    *,
    keep: bool = False,
    weights: bool = True,
    regularize: bool = True,
) -> Gradients:
    """One backward pass through the hooks, from `output_gradient` or else from the loss."""
    tape, found = recorded.tape, recorded.objective
    plan = tape.active.plan
    from_loss = output_gradient is None
    if from_loss:
        _check_source(recorded)
    sweep = tape.active.new_sweep(from_loss=from_loss, regularize=regularize)
    singles: dict[str, Gradients] = {}
    if combiners := plan.having("on_loss_gradients"):
        _check_several_losses(recorded, from_loss, f"Hook '{combiners[0].name}' combines losses")
        on_weights = weights and any(not hook.at for hook in combiners)
        sweeps = {name: tape.active.new_sweep(single=True) for name in found.terms}
        for name, single in sweeps.items():
            start = Objective(terms={name: found.terms[name]})
            singles[name] = _sweep(pullback, recorded, batch, single, start, weights=on_weights)
        sweep.by_loss = {name: single.arrived for name, single in sweeps.items()}

    if from_loss and found.loss is not None:
        start = Objective(loss=found.loss)
    else:
        start = Objective(penalty=found.penalty if regularize else None)
    gradients = _sweep(
        pullback, recorded, batch, sweep, start, output_gradient, keep=keep, weights=weights
    )
    pending = gradients._pending
    pending.by_loss = {name: g.weights for name, g in singles.items() if g.weights is not None}
    pending.ledger = recorded.ledger + pending.ledger
    loss = recorded.loss
    if not regularize and found.penalty is not None:
        loss = None if found.loss is None else found.loss - found.penalty
    gradients.loss = with_reported(idle.zeroed(loss, batch.x), pending.ledger)
    pending.ledger = pending.ledger.without("loss")
    return gradients


def backward_per_loss(pullback: Any, recorded: Forward, batch: Batch) -> dict[str, Gradients]:
    """One backward pass through the hooks for each output's loss. Penalties are in none."""
    if not recorded.objective.terms:
        raise ValueError("`per_loss=True` needs `y` and a compiled loss, but there is no loss.")
    results = {}
    for name, term in recorded.objective.terms.items():
        sweep, start = recorded.tape.active.new_sweep(single=True), Objective(terms={name: term})
        results[name] = _sweep(pullback, recorded, batch, sweep, start)
        results[name].loss = idle.zeroed(term, batch.x)
    return results


def with_reported(loss: Any, ledger: Ledger) -> Any:
    reported = ledger.of("loss").get(None)
    return (
        loss
        if reported is None
        else add(reported, loss if loss is None else tensors.cast(loss, "float32"))
    )


def _sweep(
    pullback: Any,
    recorded: Forward,
    batch: Batch,
    sweep: Sweep,
    start: Objective,
    output_gradient: Any = None,
    *,
    keep: bool = True,
    weights: bool = True,
) -> Gradients:
    tape = recorded.tape
    active, frame = tape.active, tape.active.frame
    frame.batch, frame.ledger, frame.output_gradient = batch, Ledger(), None
    loss_scale.note(frame, getattr(active.model, "optimizer", None))
    scale = frame.loss_scale

    if output_gradient is not None:
        what = "The output gradient"
        floats = structure.map_present(
            lambda leaf: tensors.widen(leaf) if backend.is_differentiable(leaf) else None,
            recorded.output,
        )
        output_gradient = frame.conform(output_gradient, floats, what)
        frame.check_finite(output_gradient, what)
        output_gradient = structure.map_like(
            lambda g, leaf: loss_scale.rescale(g, scale, leaf), output_gradient, recorded.output
        )
    ones = structure.map_tensors(
        lambda v: loss_scale.rescale(backend.ones_like(v), scale, v), start
    )
    seeds = output_gradient, ones, passes.seed_tokens(tape.tokens)

    wanted = None if weights else (None, batch.x if tape.inputs else None, True)
    active.sweep = sweep
    try:
        of_weights, of_inputs, _ = tape.layout.pull(pullback, seeds, keep=keep, wanted=wanted)
    finally:
        active.sweep = frame.output_gradient = None

    def of_input(leaf: Any, gradient: Any) -> Any:
        if not backend.is_differentiable(leaf):
            return None
        gradient = ops.zeros_like(leaf) if gradient is None else backend.dense(gradient)
        return loss_scale.unscale(gradient, scale)

    seen = {name: [calls[i] for i in sorted(calls)] for name, calls in sweep.seen.items()}
    names = [name for names in active.watched.values() for name in names if name in seen]
    return Gradients(
        idle.zeroed([loss_scale.unscale(g, scale) for g in of_weights], batch.x)
        if weights
        else None,
        structure.map_present(of_input, batch.x, of_inputs) if tape.inputs else None,
        {name: seen[name][0] if len(seen[name]) == 1 else tuple(seen[name]) for name in names},
        output=recorded.output,
        _pending=Pending(
            idle.emptied(frame.ledger, batch.x), backend.scalar(tensors.rows(batch.x))
        ),
    )


def _check_source(recorded: Forward) -> None:
    tape = recorded.tape
    model = tape.active.model
    if tape.loss_error is not None:
        raise tape.loss_error
    if recorded.objective.loss is not None or tape.active.plan.supplied:
        return
    if private.compiled_loss(model) is not None:
        raise ValueError(
            f"Model '{model.name}' has a compiled loss, but `y` is None. Pass `y`, or give "
            "`backward` the gradient of the output."
        )
    if not tape.has_added_loss:
        raise ValueError(
            f"Model '{model.name}' has no loss and no other source of gradients. Compile it with "
            "a `loss`, add a `Supply` hook, or give `backward` the gradient of the output."
        )


def _check_several_losses(recorded: Forward, from_loss: bool, subject: str) -> None:
    names = list(recorded.objective.terms) if from_loss else []
    if len(names) < 2:
        raise ValueError(
            f"{subject}, so it needs two or more, but this backward pass starts from "
            f"{len(names)}: {names}. Compile the model with a loss for each of several outputs."
        )
