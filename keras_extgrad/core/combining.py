"""Backward passes that tell the outputs' losses apart, for a caller or for a hook."""

import dataclasses
from collections.abc import Hashable
from typing import Any

from keras_extgrad.backend.interface import Pullback
from keras_extgrad.core import backward, empty, singles
from keras_extgrad.core.backward import Backward, Result
from keras_extgrad.core.forward import AtGate, Recording
from keras_extgrad.core.node import Node
from keras_extgrad.core.objective import Objective
from keras_extgrad.core.singles import Place, Singles
from keras_extgrad.protocol.context import Context
from keras_extgrad.protocol.hook import GradientHook
from keras_extgrad.values.types import Nested, Tensors


def per_loss(pullback: Pullback, recording: Recording, *, weights: bool) -> dict[str, Result]:
    """One backward pass through the hooks for each output's loss. Penalties are in none."""
    if not recording.objective.terms:
        raise ValueError("`per_loss=True` needs `y` and a compiled loss, but there is no loss.")
    return {
        name: backward.run(pullback, recording, term=name, keep=True, weights=weights)
        for name in recording.objective.terms
    }


def run(
    pullback: Pullback, recording: Recording, output_gradient: Nested = None, **options: Any
) -> Result:
    """`backward.run`, after the passes that the hooks with `on_loss_gradients` need, if any."""
    combiners, from_loss = recording.forward.plan.combiners, output_gradient is None
    if not combiners or (from_loss and recording.no_loss is not None):
        return backward.run(pullback, recording, output_gradient, **options)
    _check_several_losses(list(recording.objective.terms) if from_loss else [], combiners[0])
    on_weights = options.get("weights", True) and any(not hook.at for hook in combiners)

    def sweep(through: Backward, seeds: Objective, at_gate: AtGate) -> Tensors:
        wanted = {"keep": True, "weights": on_weights, "inputs": False}
        found, _ = backward.sweep(pullback, recording, through, (None, seeds), at_gate, **wanted)
        return empty.values_of(recording.part, found)

    apart = singles.run(recording, sweep, regularize=options.get("regularize", True))
    through = _Combining(recording, apart)
    result = backward.run(pullback, recording, through=through, **options)
    named = [*apart.terms.items(), (None, apart.rest)] if on_weights else []
    by_loss = {name: gradient.weights for name, gradient in named}
    pending = dataclasses.replace(result.pending, by_loss=by_loss, combined_by=through.combined_by)
    return dataclasses.replace(result, pending=pending)


def _check_several_losses(names: list[str], hook: GradientHook) -> None:
    if len(names) < 2:
        raise ValueError(
            f"Hook '{hook.name}' combines losses, so it needs two or more, but this backward pass "
            f"starts from {len(names)}: {names}. Compile the model with a loss for each of several "
            "outputs."
        )


class _Combining(Backward):
    """The pass from the whole loss, in which hooks at sites combine the parts of the gradient.

    Attributes:
        combined_by: The name of a hook that has combined the losses at a site.
    """

    combined_by: str | None = None

    def __init__(self, recording: Recording, apart: Singles) -> None:
        super().__init__(recording.forward, recording.part)
        self._apart, self._combined = apart, dict[Hashable, dict[Place, Tensors]]()

    def through(
        self, hook: GradientHook, node: Node, flat: Tensors, reached: bool, ctx: Context
    ) -> Tensors:
        if hook.at and hook in self.plan.combiners:
            site = singles.place_of(self, hook, node)[:2]
            if site not in self._combined:
                self._combined[site] = self._combine(hook, node, ctx)
            if new := self._combined[site].get((*site, node.serial)):
                flat = [old if leaf is None else leaf for leaf, old in zip(new, flat, strict=True)]
        return super().through(hook, node, flat, reached, ctx)

    def _combine(self, hook: GradientHook, node: Node, ctx: Context) -> dict[Place, Tensors]:
        combined = self._apart.combine(hook, node, self, ctx)
        if not self._apart.fed.isdisjoint(combined) and (self.combined_by or len(combined) > 1):
            other = f"'{self.combined_by}' at another site" if self.combined_by else "another call"
            raise ValueError(
                f"Hook '{hook.name}' combines the losses at '{ctx.name}', but the gradient there "
                f"comes by way of {other}, where they are combined already. Combine them at one "
                "site that is called once on each path to a loss, or leave out `at`."
            )
        self.combined_by = hook.name if combined else self.combined_by
        return combined
