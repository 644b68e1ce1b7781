"""The backward pass of a step, which runs the hooks at each node that it reaches."""

import dataclasses
from collections.abc import Hashable

from keras import ops

from keras_extgrad import backend
from keras_extgrad.backend.interface import Pullback
from keras_extgrad.protocol import copies
from keras_extgrad.protocol.context import Context, conform
from keras_extgrad.protocol.hook import GradientHook
from keras_extgrad.protocol.ledger import WATCHED
from keras_extgrad.step import loss_scale, parts, recorder
from keras_extgrad.step.forward import Forward
from keras_extgrad.step.node import Node
from keras_extgrad.step.objective import Objective
from keras_extgrad.step.pending import Pending, with_reported
from keras_extgrad.step.pull import Pull, replace
from keras_extgrad.step.singles import Single, Singles, runs_only_keras, total_of
from keras_extgrad.values import structure, tensors
from keras_extgrad.values.types import Nested, Tensor, Tensors


@dataclasses.dataclass(frozen=True)
class Result:
    """What a backward pass gives: what the update needs, and what a caller asked to see."""

    pending: Pending
    inputs: Nested
    at: dict[str, Nested]
    activations: dict[str, Nested] = dataclasses.field(default_factory=dict)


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
    combiners, found = forward.route.plan.combiners, forward.objective
    from_loss = output_gradient is None
    if from_loss and forward.no_loss is not None:
        raise forward.no_loss
    singles = Singles()
    if combiners:
        _check_several_losses(list(found.terms) if from_loss else [], combiners[0])
        on_weights = weights and any(not hook.at for hook in combiners)
        singles = _run_singles(pullback, forward, weights=on_weights, regularize=regularize)

    if from_loss and found.loss is not None:
        start = Objective(loss=found.loss)
    else:
        start = Objective(penalty=found.penalty if regularize else None)
    backward = Backward(forward, from_loss=from_loss, regularize=regularize, singles=singles)
    result = backward.pull(
        pullback, start, output_gradient, keep=keep, weights=weights, inputs=inputs
    )

    loss = found.total
    if not regularize and found.penalty is not None:
        loss = None if found.loss is None else found.loss - found.penalty
    ledger = forward.ledger + result.pending.ledger
    pending = dataclasses.replace(
        result.pending,
        weights=backward.summed(result.pending.weights),
        loss=with_reported(parts.values_of(forward.part, loss), ledger),
        ledger=ledger.without("loss", "activation"),
        by_loss={name: one.weights for name, one in singles.terms.items() if one.weights},
        losses=parts.values_of(forward.part, backward.losses),
    )
    return dataclasses.replace(result, pending=pending)


def _run_singles(
    pullback: Pullback, forward: Forward, *, weights: bool, regularize: bool
) -> Singles:
    def alone(start: Objective) -> Single:
        backward = Backward(forward, single=True)
        found = backward.pull(pullback, start, weights=weights, inputs=False).pending.weights
        return Single(backward.to_combine, found, backward.is_plain)

    penalty = forward.objective.penalty if regularize else None
    terms = {n: alone(Objective(terms={n: term})) for n, term in forward.objective.terms.items()}
    addends = list(terms.values())
    if not (runs_only_keras(forward.route.plan) and all(one.is_plain for one in addends)):
        return Singles(terms)
    return Singles(terms, addends + ([] if penalty is None else [alone(Objective(None, penalty))]))


def run_per_loss(pullback: Pullback, forward: Forward, *, weights: bool) -> dict[str, Result]:
    """One backward pass through the hooks for each output's loss. Penalties are in none."""
    if not forward.objective.terms:
        raise ValueError("`per_loss=True` needs `y` and a compiled loss, but there is no loss.")
    results = {}
    for name, term in forward.objective.terms.items():
        start = Objective(terms={name: term})
        found = Backward(forward, single=True).pull(pullback, start, weights=weights)
        pending = dataclasses.replace(found.pending, loss=parts.values_of(forward.part, term))
        results[name] = dataclasses.replace(found, pending=pending)
    return results


class Backward(Pull):
    """One pull on a forward pass's nodes.

    Args:
        forward: That pass.
        from_loss: Whether it starts at the loss, and not at a given output gradient.
        regularize: Whether the model's penalties count.
        single: Whether it is that of one loss among several. Hooks that it misses are left out.
        singles: The passes of the single losses, if a hook combines them.
    """

    def __init__(
        self,
        forward: Forward,
        *,
        from_loss: bool = True,
        regularize: bool = True,
        single: bool = False,
        singles: Singles | None = None,
    ) -> None:
        super().__init__(forward.route, forward.part, **forward.route.scaling(forward.part))
        self._forward, self.single, self._singles = forward, single, singles or Singles()
        self.from_loss, self.regularize = from_loss, regularize
        self.losses = forward.objective.terms if from_loss else None
        self.to_combine: dict[Hashable, Tensors] = {}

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
        forward, part, scale = self._forward, self.part, self.loss_scale
        route = forward.route
        assert forward.layout is not None
        seeds = (
            None if output_gradient is None else self._as_seed(output_gradient),
            structure.map_tensors(
                lambda value: loss_scale.rescale(backend.values.ones_like(value), scale, value),
                start,
            ),
            recorder.seeds(forward.tokens),
        )
        x = part.x if route.by_hand and inputs else None
        wanted = None if weights and inputs else (forward.weights if weights else None, x, True)
        with route.pulled_by(self):
            of_weights, of_x, _ = forward.layout.pull(pullback, seeds, keep=keep, wanted=wanted)

        of_weights = loss_scale.of_weights(of_weights, forward.weights, scale)
        pending = Pending(
            parts.values_of(part, of_weights) if weights else None,
            forward.weights,
            rows=backend.values.scalar(tensors.rows(part.x)),
            ledger=parts.ledger_of(part, self.ledger.without(*WATCHED)),
            idle=route.plan.idle,
        )
        of_x = None if x is None else structure.map_present(self._of_input, x, of_x)
        activations = forward.ledger.of("activation") | self.ledger.of("activation")
        at = route.by_name(self.ledger.of("gradient"))
        return Result(pending, of_x, at, route.by_name(activations))

    def summed(self, whole: Tensors | None) -> Tensors | None:
        """The weight gradients that this pass gave, added up anew if their parts are known."""
        addends = [one.weights for one in self._singles.addends if one.weights]
        if not (whole and addends and self.is_plain):
            return whole
        found = zip(whole, total_of(addends), self._forward.weights, strict=True)
        return [g if weight.overwrite_with_gradient else total for g, total, weight in found]

    def _through(
        self, hook: GradientHook, node: Node, flat: Tensors, reached: bool, ctx: Context
    ) -> Tensors:
        if hook.at and hook in self.route.plan.combiners:
            flat = self._combine_losses(hook, node, flat, ctx)
        return super()._through(hook, node, flat, reached, ctx)

    def _combine_losses(
        self, hook: GradientHook, node: Node, flat: Tensors, ctx: Context
    ) -> Tensors:
        place = id(hook), node.key, node.serial
        if self.single:
            self.to_combine[place] = flat
            return flat
        by_loss = {name: one.at[place] for name, one in self._singles.terms.items()}
        nested = {name: node.nest(gradients) for name, gradients in by_loss.items()}
        combined = copies.lend(hook.on_loss_gradients, nested, ctx)
        if combined is None:
            return flat
        if self.is_plain and self._singles.addends:
            flat = total_of([one.at[place] for one in self._singles.addends])
        total = total_of(list(by_loss.values()))
        combined = replace(node, total, combined, ctx)
        return structure.map_present(lambda g, t, c: c + (g - t), flat, total, combined)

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
