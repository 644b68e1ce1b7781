"""One call of one site: an identity whose derivative shows the gradient to hooks."""

import dataclasses
from collections.abc import Callable
from typing import Protocol

from keras import ops

from keras_extgrad import autodiff, backend
from keras_extgrad.core import logits, loss_scale
from keras_extgrad.protocol.sites import Key
from keras_extgrad.values import structure, tensors
from keras_extgrad.values.types import Nested, Tensor, Tensors


@dataclasses.dataclass
class Shown:
    """What hooks are shown at a node in one backward pass.

    Attributes:
        gradients: One for each tensor of `activation`: zeros if none arrived, `None` for integers.
        arrived: For each of those, whether it arrived.
        call_index: How often the site was called before.
        output: What the site handed on.
        activation: The same, with logits in the place of probabilities that the loss skips.
        pull_back: Turns a gradient of `output` into one of `activation`.
    """

    gradients: Tensors
    arrived: list[bool]
    call_index: int | Tensor
    output: Nested
    activation: Nested
    pull_back: Callable[[Nested], Nested]

    @property
    def reached(self) -> bool:
        return any(self.arrived)


class Listener(Protocol):
    """A backward pass, as a node sees it."""

    loss_scale: Tensor
    from_loss: bool

    def through_hooks(self, node: "Node", shown: Shown) -> Tensors:
        """What the hooks make of `shown.gradients`."""


# Takes what a node has saved, its leaves and their gradients. Gives new ones, and those of extras.
Pulled = Callable[[Nested, Tensors, Tensors], tuple[Tensors, Tensors]]


class Node:
    """It holds no tensor, since its backward pass may run in another compiled function.

    The backend sees a flat list: the activation's own tensors, and then the logits behind them.

    Attributes:
        key: The site.
        serial: Its place among the nodes of that site in this forward pass.
        is_paused: Whether it only serves a caller who asked for the gradient.
        copies: Whether it keeps a copy of the activation, which the model cannot write to.
        hooks: Which of the site's hooks it runs.
    """

    hooks = slice(None)

    def __init__(
        self, key: Key, serial: int, *, is_paused: bool = False, copies: bool = False
    ) -> None:
        self.key, self.serial, self.is_paused, self.copies = key, serial, is_paused, copies

    def take(self, activation: Nested) -> Tensors:
        """Learns the layout of `activation`, and returns its leaves."""
        own, self._skeleton = structure.flatten(activation)
        self._gradient_skeleton = structure.tensors_only(self._skeleton)
        behind, self._origins = logits.split(own)
        self._count, self._floats = len(own), autodiff.Floats(own + behind)
        return own + behind

    def attach(
        self,
        activation: Nested,
        anchor: Tensor,
        extras: Tensors,
        saved: Nested,
        pulled: Pulled,
        on_tangent: Callable[[], None],
    ) -> tuple[Nested, Tensor]:
        """Returns the activation that goes on, and a token if there is an `anchor`.

        Args:
            activation: The site's.
            anchor: A scalar that is always differentiated, or `None`.
            extras: Tensors whose gradients `pulled` gives. If it gives none, they are tokens, and
                get that of this node's token.
            saved: Nested tensors for `pulled`.
            pulled: The derivative.
            on_tangent: Runs if forward mode goes through.
        """
        leaves = self.take(activation)
        kept, skeleton = structure.flatten(saved)
        floats, ends = self._floats.pick(leaves), [] if anchor is None else [anchor]
        if not floats:
            return activation, None
        size, count, waiting = len(leaves), len(floats), len(extras)

        def backward(kept: Tensors, gradients: Tensors) -> Tensors:
            saved, arriving = structure.unflatten(skeleton, kept[size:]), gradients[:count]
            leaving, of_extras = pulled(saved, kept[:size], self._floats.spread(arriving))
            of_token = gradients[count:]
            of_extras = of_extras or (of_token or [None]) * waiting
            return [*self._floats.pick(leaving), *[None] * len(of_token), *of_extras]

        own = list(map(backend.values.copy, autodiff.detach(leaves))) if self.copies else leaves
        given = backend.autodiff.identity(floats + ends, extras, own + kept, backward, on_tangent)
        leaves = self._floats.put(given[:count], leaves)
        logits.join(leaves, leaves[self._count :], self._origins)
        return structure.unflatten(self._skeleton, leaves), given[count] if ends else None

    def nest(self, gradients: Tensors) -> Nested:
        """In new containers, so that a hook can assign to the one that it gets."""
        return structure.unflatten(self._gradient_skeleton, gradients)

    def unnest(self, gradient: Nested) -> Tensors:
        return structure.flatten_like(self._gradient_skeleton, gradient)

    def pull(
        self, listener: Listener, call_index: int | Tensor, leaves: Tensors, gradients: Tensors
    ) -> Tensors:
        """The backend's gradients after the hooks, given one or `None` for each of `leaves`."""
        seen_at, scale = list(range(self._count)), listener.loss_scale

        def pull_back(place: int, gradient: Tensor) -> Tensor:
            if gradient is None or seen_at[place] == place:
                return gradient
            return self._origins[place].pull_back(gradient, leaves[seen_at[place]], leaves[place])

        for behind, (place, origin) in enumerate(self._origins.items(), self._count):
            if gradients[behind] is not None or (listener.from_loss and origin.feeds_cross_entropy):
                seen_at[place] = behind
                pulled, gradients[place] = pull_back(place, gradients[place]), None
                gradients[behind] = autodiff.add(gradients[behind], pulled)

        output = structure.unflatten(self._skeleton, leaves)
        seen = [leaves[place] for place in seen_at]
        shown = Shown(
            [_as_shown(gradients[place], leaves[place], scale) for place in seen_at],
            [gradients[place] is not None for place in seen_at],
            call_index,
            output,
            structure.unflatten(self._skeleton, seen) if self._origins else output,
            lambda g: self.nest([pull_back(*item) for item in enumerate(self.unnest(g))]),
        )
        changed = listener.through_hooks(self, shown)
        for place, before, after in zip(seen_at, shown.gradients, changed, strict=True):
            if after is not before:
                gradients[place] = loss_scale.rescale(after, scale, leaves[place])
        return gradients


def _as_shown(gradient: Tensor, leaf: Tensor, scale: Tensor) -> Tensor:
    values = backend.values
    if gradient is not None:
        return values.with_entries(leaf, loss_scale.unscale(gradient, scale))
    if not values.is_differentiable(leaf):
        return None
    return values.with_entries(leaf, tensors.widen(ops.zeros_like(values.entries(leaf))))
