"""The backward passes of single losses, and when they add up to that of the whole loss.

What a hook makes of the losses' gradients replaces their share of the whole gradient. A pass from
the whole loss rounds to the precision of its largest term, which in 16 bits can be more than all of
a smaller one. So the whole gradient is added up from its parts wherever that is sure to give it.
A compiler then leaves out the work that only the whole pass did.
"""

import dataclasses
import functools
from collections.abc import Hashable
from typing import NamedTuple

from keras_extgrad import autodiff, private
from keras_extgrad.step.plan import Plan
from keras_extgrad.values.types import Tensors


class Single(NamedTuple):
    """One pass: its gradients where hooks combine losses, and those of the weights."""

    at: dict[Hashable, Tensors]
    weights: Tensors | None
    is_plain: bool


@dataclasses.dataclass(frozen=True)
class Singles:
    """The passes that go before the whole one.

    Attributes:
        terms: Each loss's pass, by name.
        addends: Passes that add up to the whole one as long as no hook changes a gradient.
    """

    terms: dict[str, Single] = dataclasses.field(default_factory=dict)
    addends: list[Single] = dataclasses.field(default_factory=list)


def total_of(passes: list[Tensors]) -> Tensors:
    return [functools.reduce(autodiff.add, column) for column in zip(*passes, strict=True)]


def runs_only_keras(plan: Plan) -> bool:
    """Whether the model has no code of a user's, whose derivative might clip or add a gradient."""
    if plan.network.has_own_call or plan.network.has_own_loss or plan.forward:
        return False
    code: list[object] = []
    for layer in plan.layers:
        graph = private.functional(layer)
        code += [layer, *(() if graph is None else graph.operations)]
        code += [v for k, v in vars(layer).items() if k.endswith(("activation", "function")) and v]
    return all(map(private.is_stock, code))
