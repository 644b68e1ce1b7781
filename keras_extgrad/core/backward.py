"""A backward pass: it runs the hooks at each node that it reaches."""

import contextlib
import copy
import dataclasses
import functools
import operator
import warnings
from collections.abc import Iterator
from typing import Any

from keras import ops

from keras_extgrad import autodiff, backend
from keras_extgrad.backend import errors
from keras_extgrad.backend.interface import Pullback
from keras_extgrad.core import empty, gates, logits, loss_scale, upstream
from keras_extgrad.core.assignments import Assignments
from keras_extgrad.core.forward import AtGate, Call, Forward, Recording
from keras_extgrad.core.node import Node
from keras_extgrad.core.objective import Objective
from keras_extgrad.core.pending import Pending, add_lists, with_reported
from keras_extgrad.core.plan import Plan
from keras_extgrad.protocol.context import Context, Phase, conform
from keras_extgrad.protocol.hook import GradientHook, lend
from keras_extgrad.protocol.ledger import WATCHED, Ledger, only_if
from keras_extgrad.protocol.part import Part
from keras_extgrad.protocol.sites import MODEL_OUTPUT
from keras_extgrad.values import structure, tensors
from keras_extgrad.values.types import MaybeTensor, Nested, Tensor, Tensors


class Backward(Phase):
    """One backward pass, as hooks and nodes see it.

    Args:
        forward: The pass whose nodes it goes through.
        part: The rows.
        scaling: What it has to know of the loss scale, if `forward` does not say.

    Attributes:
        from_loss: Whether it starts at the loss, and not at a given output gradient.
        single: Whether it is that of one loss among several. Hooks that it misses are left out.
        in_loop: Whether it is the part of one that runs inside a compiled loop.
        counts: Whether its logs and totals are those of the step.
        runs_hooks: Whether any hook runs in it.
        has_changed: Whether a hook may have changed a gradient so far.
    """

    from_loss = counts = runs_hooks = True
    single = in_loop = has_changed = False

    def __init__(self, forward: Forward, part: Part, scaling: dict[str, Any] | None = None) -> None:
        self.forward, self.plan = forward, forward.plan
        scaling = forward.scaling(part) if scaling is None else scaling
        super().__init__(part, self.plan.hookset.step, training=self.plan.training, **scaling)

    def seed(self, loss: Tensor) -> MaybeTensor:
        """The backend's gradient of `loss` with respect to itself."""
        return self._for_backend(ops.ones_like(loss), loss)

    @contextlib.contextmanager
    def on(self, part: Part) -> Iterator["Backward"]:
        """A context in which its hooks see other rows than the pass started from."""
        outer, self.part = self.part, part
        try:
            yield self
        finally:
            self.part = outer

    def for_loop(self) -> "Backward":
        """This pass inside a compiled loop, from which its ledger has to be carried out."""
        self.has_changed = True
        inner = copy.copy(self)
        inner.ledger, inner.output_gradient, inner.in_loop = Ledger(), None, True
        inner.losses = None
        return inner

    def pull(self, node: Node, call: Call, leaves: Tensors, gradients: Tensors) -> Tensors:
        """The backend's gradients after the hooks, given one or `None` for each of `leaves`."""
        places, output = list(range(node.count)), node.nest_leaves(leaves)
        view = {"activation": output, "output": output, "call_index": call[0], "inputs": call[1]}
        if node.origins:
            places = logits.redirect(node.origins, leaves, gradients, from_loss=self.from_loss)
            pull_back = logits.pulling_back(node.origins, leaves, places)
            view["activation"] = node.nest_leaves([leaves[place] for place in places])
            view["pull_back"] = lambda gradient: node.nest(pull_back(node.unnest(gradient)))
        shown = [self._for_hooks(gradients[place], leaves[place]) for place in places]
        arrived = [gradients[place] is not None for place in places]
        changed = self.through_hooks(node, shown, arrived, view)
        for place, before, after in zip(places, shown, changed, strict=True):
            if after is not before:
                gradients[place] = self._for_backend(after, leaves[place])
        return gradients

    def _for_hooks(self, gradient: Tensor | None, leaf: Tensor) -> MaybeTensor:
        """Zeros if no gradient has arrived, and `None` for integers."""
        values = backend.values
        if gradient is None:
            if not values.is_differentiable(leaf):
                return None
            gradient = tensors.widen(ops.zeros_like(values.entries(leaf)))
        elif self.loss_scale is not None or tensors.dtype_of(gradient) not in tensors.WIDE_REAL:
            gradient = loss_scale.unscale(gradient, self.loss_scale)
        return gradient if values.are_all_dense else values.with_entries(leaf, gradient)

    def _for_backend(self, gradient: Tensor | None, leaf: Tensor) -> MaybeTensor:
        if self.loss_scale is None and tensors.dtype_of(leaf) in tensors.WIDE_REAL:
            return gradient
        return loss_scale.rescale(gradient, self.loss_scale, leaf)

    def through_hooks(
        self, node: Node, shown: Tensors, arrived: list[bool], view: dict[str, Any]
    ) -> Tensors:
        """What the hooks of `node` make of the gradients that they are `shown`.

        Args:
            node: The node.
            shown: A gradient for each tensor of the activation.
            arrived: For each, whether it has come from above.
            view: What each hook's `ctx` is to say of the site.
        """
        plan, key, flat = self.plan, node.key, shown
        if self.skips_overflow:
            self.check_finite(flat, "")
        for hook, name in () if node.is_paused else plan.gradient_hooks.get(key, [])[node.hooks]:
            if key == MODEL_OUTPUT:
                self.output_gradient = node.nest(flat)
            ctx = self.context(hook, name, **view)
            ctx.arrived = any(arrived) or flat is not shown
            before, self.missed = flat, None
            try:
                flat = self.through(hook, node, flat, any(arrived), ctx)
            except Exception as error:
                if (why := self._why_failed(hook, name, error)) is None:
                    raise
                raise ValueError(f"Hook '{hook.name}' failed at '{name}'{why}") from error
            if flat is not before:
                self.has_changed = True
                if self.part.counts is not None:
                    flat = only_if(self.part.counts, "total", flat)
                if key in self.forward.differentiated:
                    warn_of_bypass(plan, hook, name)
        if key == MODEL_OUTPUT:
            self.output_gradient = node.nest(flat)
        if key in plan.watched:
            self.ledger.add("gradient", (key, node.serial), node.nest(flat))
            is_missed = self.in_loop or key in self.forward.out_of_reach
            if is_missed or view["activation"] is not view["output"]:
                kept = self.forward.kept(view["activation"])
                self.ledger.add("activation", (key, node.serial), kept)
        return flat

    def through(
        self, hook: GradientHook, node: Node, flat: Tensors, reached: bool, ctx: Context
    ) -> Tensors:
        """What one hook makes of `flat`, which is `flat` itself if it returns no new tensor."""
        if self.single and not reached:
            return flat
        result = lend(hook.on_gradient, node.nest(flat), ctx)
        if result is None:
            return flat
        if node.is_one_tensor and tensors.alike(result, flat[0]):
            return flat if result is flat[0] else [result]
        result = ctx.conform(result, node.nest(flat), "The gradient")
        pairs = zip(node.unnest(result), flat, strict=True)
        new = [old if leaf is None else leaf for leaf, old in pairs]
        return flat if all(map(operator.is_, new, flat)) else new

    def _why_failed(self, hook: GradientHook, name: str, error: Exception) -> str | None:
        """The rest of a sentence about the error of a hook, if its cause is known."""
        if isinstance(error, errors.Overwritten):
            return f". {error}"
        if hook.spec is not None and name in hook.spec.late_sites:
            return (
                ", which no pass had reached when the hook was built. Start with a batch that "
                "reaches all of its sites."
            )
        if self.missed and (way_out := self.way_out(self.missed)):
            return f" after it read `ctx.{self.missed}`, which is None {way_out}"
        return None

    def way_out(self, missed: str) -> str | None:
        """Where this pass runs, if that is why `ctx` lacks `missed`, and what to do about it."""
        if self.in_loop and missed in ("output_gradient", "losses"):
            return "inside a compiled loop. Give the recurrent layer `unroll=True`."
        return None


def warn_of_bypass(plan: Plan, hook: GradientHook, name: str) -> None:
    if name not in plan.hookset.warned:
        plan.hookset.warned.add(name)
        warnings.warn(
            f"Hook '{hook.name}' changes the gradient at '{name}', and the model or its loss "
            "also takes a derivative through that site. The loss reaches the layers below by "
            "way of that derivative too, as by a skip connection, where no hook acts. To "
            "freeze those layers, set `trainable=False`.",
            stacklevel=2,
        )


def token_seeds(count: int) -> Nested:
    return [ops.zeros((), "float32")] * count if count else []


@dataclasses.dataclass(frozen=True)
class Result:
    """What a backward pass gives: what the update needs, and what a caller asked to see."""

    pending: Pending
    inputs: Nested
    at: dict[str, Nested]
    activations: dict[str, Nested] = dataclasses.field(default_factory=dict)

    def with_assignments(self, waiting: Assignments) -> "Result":
        pending = dataclasses.replace(self.pending, assignments=waiting)
        return dataclasses.replace(self, pending=pending)


def run(
    pullback: Pullback,
    recording: Recording,
    output_gradient: Nested = None,
    *,
    term: str | None = None,
    through: Backward | None = None,
    at_gate: AtGate | None = None,
    keep: bool = False,
    weights: bool = True,
    inputs: bool = True,
    regularize: bool = True,
) -> Result:
    """Goes back through the hooks, from `output_gradient`, one `term` of the loss, or the loss.

    Args:
        pullback: That of the forward pass.
        recording: Its results.
        output_gradient: A caller's gradient of the output.
        term: The name of one output's loss. No penalty counts then.
        through: The pass, if it is not to be an ordinary one.
        at_gate: What happens at the gates, unless all are open.
        keep: Whether another backward pass may follow.
        weights: Whether to find the weights' gradients.
        inputs: Whether to find those of the inputs, in a pass by hand.
        regularize: Whether the weights' regularisers count.
    """
    part, found, from_loss = recording.part, recording.objective, output_gradient is None
    backward = through or Backward(recording.forward, part)
    plan = backward.plan
    backward.from_loss, backward.losses = from_loss, found.terms if from_loss else None
    loss: MaybeTensor
    if term is not None:
        loss, backward.single = found.terms[term], True
    elif from_loss and recording.no_loss is not None:
        raise recording.no_loss
    else:
        loss = found.penalty if found.loss is None else found.loss
        loss = loss if regularize else found.unregularized
        if recording.ledger.entries:
            backward.ledger = recording.ledger.without("activation")
    if from_loss and (plan.has_loss_code or found.added is not None):
        backward.ledger += upstream.check(pullback, recording)

    of_output = None if from_loss else _as_seed(backward, recording.output, output_gradient)
    if term is not None:
        start = Objective(terms={term: backward.seed(loss)})
    elif from_loss and found.loss is not None:
        start = Objective(backward.seed(found.loss))
    else:
        start = Objective(penalty=None if found.penalty is None else backward.seed(found.penalty))
    at_gate = at_gate if regularize else gates.closing(gates.REGULARIZERS)
    options = {"keep": keep, "weights": weights, "inputs": inputs}
    of_weights, of_x = sweep(pullback, recording, backward, (of_output, start), at_gate, **options)

    ledger, at, activations = backward.ledger, {}, {}
    if plan.watched:
        calls = recording.ledger.of("activation") | ledger.of("activation")
        at, activations = plan.by_name(ledger.of("gradient")), plan.by_name(calls)
    if ledger.entries:
        loss = loss if term is not None else with_reported(loss, ledger)
        ledger = ledger.without("loss", *WATCHED)
    pending = Pending(
        of_weights if weights else None,
        recording.weights,
        loss,
        tensors.scalar(tensors.rows(part.x)),
        ledger,
        idle=plan.idle,
        losses=None if term is not None else backward.losses,
    )
    pending = empty.pending_of(part, pending) if part.may_be_empty else pending
    if plan.by_hand and inputs:
        of_x = structure.map_present(functools.partial(_of_input, backward), part.x, of_x)
    return Result(pending, of_x if plan.by_hand and inputs else None, at, activations)


def sweep(
    pullback: Pullback,
    recording: Recording,
    through: Backward,
    seeds: tuple[Nested, Objective],
    at_gate: AtGate | None,
    *,
    keep: bool,
    weights: bool,
    inputs: bool,
) -> tuple[Tensors, Nested]:
    """From seeds at the output and the loss, the weights' gradients and the inputs' raw ones."""
    assert recording.layout is not None
    seeded, variables = (*seeds, token_seeds(recording.tokens)), recording.weights
    x = recording.part.x if through.plan.by_hand and inputs else None
    wants_all = (weights and inputs) or recording.below is not None
    wanted = None if wants_all else (variables if weights else None, x, True)
    with recording.forward.pulled_by(through, at_gate):
        gradients, of_x, _ = autodiff.pull(
            pullback, recording.layout, seeded, keep=keep, wanted=wanted
        )
    if recording.below is not None:
        gradients = add_lists(recording.below(through, at_gate, of_x), gradients, variables)
    if through.loss_scale is not None or not tensors.are_float32(variables):
        gradients = loss_scale.of_weights(gradients, variables, through.loss_scale)
    return gradients, of_x


def _as_seed(backward: Backward, output: Nested, gradient: Nested) -> Nested:
    like = structure.map_present(tensors.widen, tensors.floats_of(output))
    gradient = conform(gradient, like, "The output gradient", backward.ledger)
    backward.check_finite(gradient, "The output gradient")
    return structure.map_like(
        lambda g, leaf: loss_scale.rescale(g, backward.loss_scale, leaf), gradient, output
    )


def _of_input(backward: Backward, x: Tensor, gradient: Tensor | None) -> Tensor | None:
    values = backend.values
    if not values.is_differentiable(x) or values.is_sparse(x):
        return None
    gradient = ops.zeros_like(values.entries(x)) if gradient is None else gradient
    return values.with_entries(x, loss_scale.unscale(values.dense(gradient), backward.loss_scale))
