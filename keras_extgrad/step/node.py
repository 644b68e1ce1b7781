"""The tensors at one call of a site, as the backend differentiates them and as hooks see them."""

from typing import Any

from keras import ops

from keras_extgrad import backend
from keras_extgrad.step import logits, loss_scale
from keras_extgrad.step.gradients import add
from keras_extgrad.values import structure, tensors


class Node:
    """How an activation lies in a flat list: its own tensors, then the logits behind them.

    It holds no tensor, since the backward pass may run in another compiled function.

    Attributes:
        count: The number of the activation's own tensors, masks included.
        places: Where the tensors that have a gradient are.
        squashes: By the place of each tensor that has logits, their place and their squash.
    """

    def __init__(self, skeleton: structure.Skeleton, count: int) -> None:
        self.skeleton, self.count = skeleton, count
        self.places: list[int] = []
        self.squashes: dict[int, tuple[int, logits.Squash]] = {}

    @classmethod
    def of(cls, activation: Any) -> tuple[list[Any], "Node"]:
        leaves, skeleton = structure.flatten(activation)
        node = cls(skeleton, len(leaves))
        node.places = [i for i, leaf in enumerate(leaves) if backend.is_differentiable(leaf)]
        for place in tuple(node.places):
            if (link := logits.behind(leaves[place])) is not None:
                node.squashes[place] = len(leaves), link.squash
                node.places.append(len(leaves))
                leaves.append(link.logits)
        return leaves, node

    def activation(self, leaves: list[Any], floats: list[Any]) -> Any:
        """The activation, with `floats` for those of its `leaves` that have a gradient."""
        leaves = list(leaves)
        for place, value in zip(self.places, floats, strict=True):
            leaves[place] = value
        for place, (behind, squash) in self.squashes.items():
            logits.put_behind(leaves[place], leaves[behind], squash)
        return structure.unflatten(self.skeleton, leaves)


class Arrival:
    """The gradient that reaches a node in one backward pass.

    A tensor whose logits the loss reads is seen at those logits.

    Attributes:
        output: What the site handed on.
        activation: The same, with those logits in the place of their probabilities.
        shown: The gradient of each tensor of `activation`, as hooks see it, or `None`.
        reached: Whether any gradient arrived. Where none did, `shown` has zeros.
    """

    def __init__(
        self, node: Node, leaves: list[Any], gradients: list[Any], scale: Any, *, from_loss: bool
    ) -> None:
        self._node, self._leaves, self._scale = node, leaves, scale
        self._skeleton = structure.tensors_only(node.skeleton)
        self._arrived = arrived = dict(zip(node.places, gradients, strict=True))
        self._seen_at = list(range(node.count))
        self.output = self.activation = structure.unflatten(node.skeleton, leaves)
        for place, (behind, squash) in node.squashes.items():
            if arrived[behind] is not None or (from_loss and squash.feeds_cross_entropy):
                self._seen_at[place] = behind
                pulled, direct = self._pull_back(place, arrived[place]), arrived[behind]
                arrived[place], arrived[behind] = None, add(direct, pulled)
        if node.squashes:
            self.activation = structure.unflatten(node.skeleton, [leaves[i] for i in self._seen_at])
        self.reached = False
        self.shown: list[Any] = []
        for place in self._seen_at:
            gradient = arrived.get(place)
            if gradient is not None:
                self.reached, gradient = True, loss_scale.unscale(gradient, scale)
            elif place in arrived:
                gradient = tensors.widen(ops.zeros_like(leaves[place]))
            self.shown.append(gradient)

    def nest(self, gradients: list[Any]) -> Any:
        """In new containers, so that a hook can assign to the one that it gets."""
        return structure.unflatten(self._skeleton, gradients)

    def flatten(self, gradient: Any) -> list[Any]:
        return structure.flatten_like(self._skeleton, gradient)

    def pull_back(self, gradient: Any) -> Any:
        """Turns a gradient of `output` into one of `activation`."""
        return self.nest([self._pull_back(*item) for item in enumerate(self.flatten(gradient))])

    def _pull_back(self, place: int, gradient: Any) -> Any:
        if gradient is None or self._seen_at[place] == place:
            return gradient
        behind, squash = self._node.squashes[place]
        return squash.pull_back(gradient, self._leaves[behind], self._leaves[place])

    def leave(self, gradients: list[Any]) -> list[Any]:
        """The backend's gradients, given what the hooks made of `shown`."""
        leaving = dict(self._arrived)
        for place, shown, gradient in zip(self._seen_at, self.shown, gradients, strict=True):
            if gradient is not shown:
                leaving[place] = loss_scale.rescale(gradient, self._scale, self._leaves[place])
        return list(leaving.values())
