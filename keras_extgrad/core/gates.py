"""Points around the loss at which a backward pass can read, block or replace the gradient.

    model --> [ OUTPUT ] --> one output's loss --> [ its name ] --+
    `add_loss` values -----------------------------> [ ADDED ] ---+--> `compute_loss` --> loss
    the weights' regularisers ---------------> [ REGULARIZERS ] --+

No hook sees a gate, and a pass gets only those that it may need.
"""

from collections.abc import Hashable

from keras_extgrad.core.forward import AtGate, Forward
from keras_extgrad.core.node import Node
from keras_extgrad.protocol.part import Part
from keras_extgrad.values.types import Nested, Same, Tensor, Tensors

OUTPUT, ADDED, REGULARIZERS = "output", "added", "regularizers"


def gate(forward: Forward, key: Hashable, value: Same, anchor: Tensor | None = None) -> Same:
    """`value`, whose gradients are what the backward pass's `AtGate` makes of them."""
    root = forward.root

    def pulled(_: Nested, leaves: Tensors, gradients: Tensors) -> tuple[Tensors, Tensors]:
        return root.at_gate(key, gradients), []

    return Node(("gate", key), 0).attach(value, anchor, [], (), pulled, lambda: None)[0]


def of_output(forward: Forward, part: Part, output: Nested, *, adds_loss: bool) -> Nested:
    """A model's `output`, behind its gate if that is needed."""
    is_checked = forward.plan.checks_loss(part) or (adds_loss and forward.plan.checks_added(part))
    return gate(forward, OUTPUT, output, forward.anchor) if is_checked else output


def of_penalties(forward: Forward, penalties: Tensors, added: Tensors) -> Tensors:
    """A model's `penalties`, of which some were `added`, behind their gates if those are needed."""
    plan = forward.plan
    if not plan.recording or not (plan.by_hand or plan.checks_loss(forward.part)):
        return penalties
    is_added = [any(value is other for other in added) for value in penalties]
    pairs = list(zip(penalties, is_added, strict=True))
    gated = {
        flag: iter(gate(forward, key, [value for value, kind in pairs if kind is flag]))
        for flag, key in ((True, ADDED), (False, REGULARIZERS))
    }
    return [next(gated[flag]) for flag in is_added]


def closing(*keys: Hashable) -> AtGate:
    """What lets no gradient through these gates, and all through the others."""
    return lambda key, gradients: [None] * len(gradients) if key in keys else gradients
