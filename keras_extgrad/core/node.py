"""One call of one site: an identity whose derivative shows the gradient to hooks."""

import itertools
from collections.abc import Callable
from typing import Any

from keras_extgrad import autodiff, backend
from keras_extgrad.compat import keras as private
from keras_extgrad.core import logits
from keras_extgrad.protocol.sites import Key
from keras_extgrad.values import structure
from keras_extgrad.values.types import Nested, Same, Tensor, Tensors

# Takes what a node has saved, its leaves and their gradients. Gives new ones, and those of extras.
Pulled = Callable[[Any, Tensors, Tensors], tuple[Tensors, Tensors]]


class Node:
    """It holds no tensor, since its backward pass may run in another compiled function.

    The backend sees a flat list: the activation's own tensors, and then the logits behind them.

    Attributes:
        key: The site.
        serial: Its place among the nodes of that site in this forward pass.
        is_paused: Whether it only serves a caller who asked for the gradient.
        copies: Whether it keeps a copy of the activation, which the model cannot write to.
        hooks: Which of the site's hooks it runs.
        is_one_tensor: Whether the activation is a single tensor without a mask.
        count: The number of the activation's own tensors.
        origins: By the place of each that has logits behind it, how it came from those.
    """

    copies = False

    def __init__(
        self, key: Key, serial: int, *, is_paused: bool = False, hooks: slice = slice(None)
    ) -> None:
        self.key, self.serial, self.is_paused, self.hooks = key, serial, is_paused, hooks

    def take(self, activation: Nested) -> Tensors:
        """Learns the layout of `activation`, and returns its leaves."""
        own, self._skeleton = structure.flatten(activation)
        self.is_one_tensor = len(own) == 1 and own[0] is activation
        behind: Tensors = []
        self.origins: dict[int, logits.Origin] = {}
        self.count = len(own)
        if (
            any(map(private.get_attribute, own, itertools.repeat(logits.NOTE)))
            or backend.autodiff.losses_read_logits
        ):
            behind, self.origins = logits.split(own)
        self._floats = autodiff.Floats(own + behind)
        return own + behind

    def attach(
        self,
        activation: Same,
        anchor: Tensor | None,
        extras: Tensors,
        saved: Nested,
        pulled: Pulled,
        on_tangent: Callable[[], None],
    ) -> tuple[Same, Tensor | None]:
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
        if self.origins:
            logits.join(leaves, leaves[self.count :], self.origins)
        return self.nest_leaves(leaves), given[count] if ends else None

    def nest_leaves(self, leaves: Tensors) -> Any:
        return structure.unflatten(self._skeleton, leaves)

    def nest(self, gradients: Tensors) -> Any:
        """In new containers, so that a hook can assign to the one that it gets."""
        return (
            gradients[0]
            if self.is_one_tensor
            else structure.unflatten(structure.tensors_only(self._skeleton), gradients)
        )

    def unnest(self, gradient: Nested) -> Tensors:
        return structure.flatten_like(self._skeleton, gradient)
