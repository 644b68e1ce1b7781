"""The backward pass of a step, which runs the hooks at each node that it reaches."""

import dataclasses
from collections.abc import Hashable

from keras import ops

from keras_extgrad import backend
from keras_extgrad.backend.interface import Pullback
from keras_extgrad.batch import parts
from keras_extgrad.core import gates, loss_scale, recorder, singles, upstream
from keras_extgrad.core.assignments import Assignments
from keras_extgrad.core.forward import Forward
from keras_extgrad.core.node import Node
from keras_extgrad.core.objective import Objective
from keras_extgrad.core.pending import Pending, add_lists, with_reported
from keras_extgrad.core.pull import AtGate, Pull
from keras_extgrad.core.singles import Place, Singles
from keras_extgrad.protocol.context import Context, conform
from keras_extgrad.protocol.hook import GradientHook
from keras_extgrad.protocol.ledger import WATCHED, Ledger
from keras_extgrad.values import structure, tensors
from keras_extgrad.values.types import Nested, Tensor, Tensors


@dataclasses.dataclass(frozen=True)
class Result:
    """What a backward pass gives: what the update needs, and what a caller asked to see."""

    pending: Pending
    inputs: Nested
    at: dict[str, Nested]
    activations: dict[str, Nested] = dataclasses.field(default_factory=dict)

    def with_assignments(self, waiting: Assignments) -> "Result":
        return dataclasses.replace(
            self, pending=dataclasses.replace(self.pending, assignments=waiting)
        )


def run(
    pullback: Pullback,
    forward: Forward,
    output_gradient: Nested = None,
    keep: bool = False,
    weights: bool = True,
    regularize: bool = True,
    inputs: bool = True,
) -> Result:
    """Goes back through the hooks, from `output_gradient` or else from the loss."""
    route, found, from_loss = forward.route, forward.objective, output_gradient is None
    if from_loss and forward.no_loss is not None:
        raise forward.no_loss
    checks = _check_upstream(pullback, forward) if from_loss else Ledger()
    apart, by_loss = None, {}
    if combiners := route.plan.combiners:
        _check_several_losses(list(found.terms) if from_loss else [], combiners[0])
        on_weights = weights and any(not hook.at for hook in combiners)

        def sweep(through: Pull, seeds: Objective, at_gate: AtGate) -> Tensors:
            options = {"keep": True, "weights": on_weights, "inputs": False}
            return _sweep(pullback, forward, through, (None, seeds), at_gate, **options)[0]

        apart = singles.run(forward, sweep, regularize=regularize)
        named = [*apart.terms.items(), (None, apart.rest)] if on_weights else []
        by_loss = {name: gradient.weights for name, gradient in named}

    backward = Backward(forward, from_loss=from_loss, regularize=regularize, apart=apart)
    has_loss = from_loss and found.loss is not None
    start = Objective(found.loss) if has_loss else Objective(penalty=found.penalty)
    result = backward.pull(
        pullback, start, output_gradient, keep=keep, weights=weights, inputs=inputs
    )
    loss = found.total if regularize else found.unregularized
    ledger = forward.ledger + checks + result.pending.ledger
    pending = dataclasses.replace(
        result.pending,
        loss=with_reported(parts.values_of(forward.part, loss), ledger),
        ledger=ledger.without("loss", "activation"),
        by_loss=by_loss,
        combined_by=backward.combined_by,
        losses=parts.values_of(forward.part, backward.losses),
    )
    return dataclasses.replace(result, pending=pending)


def run_per_loss(pullback: Pullback, forward: Forward, *, weights: bool) -> dict[str, Result]:
    """One backward pass through the hooks for each output's loss. Penalties are in none."""
    if not forward.objective.terms:
        raise ValueError("`per_loss=True` needs `y` and a compiled loss, but there is no loss.")
    results, checks = {}, _check_upstream(pullback, forward)
    for name, term in forward.objective.terms.items():
        start = Objective(terms={name: term})
        found = Backward(forward, single=True).pull(pullback, start, weights=weights)
        loss, ledger = parts.values_of(forward.part, term), checks + found.pending.ledger
        pending = dataclasses.replace(found.pending, loss=loss, ledger=ledger)
        results[name] = dataclasses.replace(found, pending=pending)
    return results


def _check_upstream(pullback: Pullback, forward: Forward) -> Ledger:
    return parts.ledger_of(forward.part, upstream.check(pullback, forward))


def _sweep(
    pullback: Pullback,
    forward: Forward,
    through: Pull,
    seeds: tuple[Nested, Objective],
    at_gate: AtGate,
    *,
    keep: bool,
    weights: bool,
    inputs: bool,
) -> tuple[Tensors, Nested]:
    """From seeds at the output and the loss, the weights' gradients and the inputs' raw ones."""
    assert forward.layout is not None
    route, seeded = forward.route, (*seeds, recorder.seeds(forward.tokens))
    x = forward.part.x if route.by_hand and inputs else None
    wants_all = (weights and inputs) or forward.below is not None
    wanted = None if wants_all else (forward.weights if weights else None, x, True)
    with route.pulled_by(through, at_gate):
        of_weights, of_x, _ = forward.layout.pull(pullback, seeded, keep=keep, wanted=wanted)
    if forward.below is not None:
        of_weights = add_lists(forward.below(through, at_gate, of_x), of_weights, forward.weights)
    of_weights = loss_scale.of_weights(of_weights, forward.weights, through.loss_scale)
    return parts.values_of(forward.part, of_weights), of_x


class Backward(Pull):
    """One pull on a forward pass's nodes.

    Args:
        forward: That pass.
        from_loss: Whether it starts at the loss, and not at a given output gradient.
        regularize: Whether the weights' regularisers count.
        single: Whether it is that of one loss among several. Hooks that it misses are left out.
        apart: The parts of the gradient, if a hook is to combine them.

    Attributes:
        combined_by: The name of a hook that has combined the losses at a site.
    """

    combined_by: str | None = None

    def __init__(
        self,
        forward: Forward,
        *,
        from_loss: bool = True,
        regularize: bool = True,
        single: bool = False,
        apart: Singles | None = None,
    ) -> None:
        super().__init__(forward.route, forward.part, **forward.route.scaling(forward.part))
        self._forward, self.single, self._apart = forward, single, apart
        self.from_loss, self._regularize = from_loss, regularize
        self.losses = forward.objective.terms if from_loss else None
        self._combined: dict[Hashable, dict[Place, Tensors]] = {}

    def pull(
        self,
        pullback: Pullback,
        start: Objective,
        output_gradient: Nested = None,
        *,
        keep: bool = True,
        weights: bool = True,
        inputs: bool = True,
    ) -> Result:
        """Seeds what `start` holds with ones, and the output with `output_gradient`."""
        forward, part, route = self._forward, self.part, self.route
        of_output = None if output_gradient is None else self._as_seed(output_gradient)
        seeds = of_output, structure.map_tensors(self.seed, start)
        at_gate = gates.closing(*[gates.REGULARIZERS] * (not self._regularize))
        options = {"keep": keep, "weights": weights, "inputs": inputs}
        of_weights, of_x = _sweep(pullback, forward, self, seeds, at_gate, **options)
        pending = Pending(
            of_weights if weights else None,
            forward.weights,
            rows=backend.values.scalar(tensors.rows(part.x)),
            ledger=parts.ledger_of(part, self.ledger.without(*WATCHED)),
            idle=route.plan.idle,
        )
        has_inputs = route.by_hand and inputs
        of_x = structure.map_present(self._of_input, part.x, of_x) if has_inputs else None
        activations = forward.ledger.of("activation") | self.ledger.of("activation")
        at = route.by_name(self.ledger.of("gradient"))
        return Result(pending, of_x, at, route.by_name(activations))

    def _through(
        self, hook: GradientHook, node: Node, flat: Tensors, reached: bool, ctx: Context
    ) -> Tensors:
        if self._apart and hook.at and hook in self.route.plan.combiners:
            site = singles.place_of(self, hook, node)[:2]
            if site not in self._combined:
                self._combined[site] = self._combine(self._apart, hook, node, ctx)
            if new := self._combined[site].get((*site, node.serial)):
                flat = [old if leaf is None else leaf for leaf, old in zip(new, flat, strict=True)]
        return super()._through(hook, node, flat, reached, ctx)

    def _combine(
        self, apart: Singles, hook: GradientHook, node: Node, ctx: Context
    ) -> dict[Place, Tensors]:
        combined = apart.combine(hook, node, self, ctx)
        if not apart.fed.isdisjoint(combined) and (self.combined_by or len(combined) > 1):
            other = f"'{self.combined_by}' at another site" if self.combined_by else "another call"
            raise ValueError(
                f"Hook '{hook.name}' combines the losses at '{ctx.name}', but the gradient there "
                f"comes by way of {other}, where they are combined already. Combine them at one "
                "site that is called once on each path to a loss, or leave out `at`."
            )
        self.combined_by = hook.name if combined else self.combined_by
        return combined

    def _as_seed(self, gradient: Nested) -> Nested:
        output, what = self._forward.output, "The output gradient"
        like = structure.map_present(tensors.widen, tensors.floats_of(output))
        gradient = conform(gradient, like, what, self.ledger)
        self.check_finite(gradient, what)
        return structure.map_like(
            lambda g, leaf: loss_scale.rescale(g, self.loss_scale, leaf), gradient, output
        )

    def _of_input(self, x: Tensor, gradient: Tensor) -> Tensor:
        values = backend.values
        if not values.is_differentiable(x) or values.is_sparse(x):
            return None
        gradient = ops.zeros_like(values.entries(x)) if gradient is None else gradient
        return values.with_entries(x, loss_scale.unscale(values.dense(gradient), self.loss_scale))


def _check_several_losses(names: list[str], hook: GradientHook) -> None:
    if len(names) < 2:
        raise ValueError(
            f"Hook '{hook.name}' combines losses, so it needs two or more, but this backward pass "
            f"starts from {len(names)}: {names}. Compile the model with a loss for each of several "
            "outputs."
        )
