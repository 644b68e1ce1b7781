"""Remembers the logits behind a softmax or a sigmoid.

On TensorFlow, cross-entropy reads those logits and skips the probabilities, and with them any
hook there. So a site carries the logits along with its activation. The other backends follow
suit, so that a hook sees the same gradient on all three.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from keras_extgrad import autodiff, backend
from keras_extgrad.compat import keras as private
from keras_extgrad.values.types import Tensor, Tensors

# The attribute of probabilities that has their logits and their `Origin`.
NOTE = "_extgrad_logits"
CROSS_ENTROPIES = (
    keras.losses.binary_crossentropy,
    keras.losses.binary_focal_crossentropy,
    keras.losses.categorical_crossentropy,
    keras.losses.sparse_categorical_crossentropy,
)


class Origin:
    """How some probabilities came from their logits. It holds no tensor.

    Attributes:
        function: The softmax or sigmoid, or `None` if only Keras saw it.
        feeds_cross_entropy: Whether the compiled loss has taken them for probabilities.
    """

    def __init__(self, function: Callable[[Tensor], Tensor] | None) -> None:
        self.function, self.feeds_cross_entropy = function, False

    def pull_back(self, gradient: Tensor, logits: Tensor, probabilities: Tensor) -> Tensor:
        """Turns d/d(probabilities) into d/d(logits)."""
        function = self.function or functools.partial(_recognise, probabilities)
        logits = ops.cast(logits, gradient.dtype)
        return autodiff.vjp(lambda z: (function(z), ()), logits)[2](gradient)


def _recognise(probabilities: Tensor, logits: Tensor) -> Tensor:
    """Whichever of sigmoid and softmax gave `probabilities`. For neither, NaN beats a guess."""
    sigmoid, softmax = ops.sigmoid(logits), ops.softmax(logits)
    probabilities = ops.cast(probabilities, logits.dtype)
    errors = [ops.max(ops.abs(candidate - probabilities)) for candidate in (sigmoid, softmax)]
    trust = ops.cast(ops.where(ops.minimum(*errors) < 0.01, 1.0, float("nan")), logits.dtype)
    return trust * ops.where(errors[0] <= errors[1], sigmoid, softmax)


def note(probabilities: Tensor, logits: Tensor, function: Callable[[Tensor], Tensor]) -> None:
    if backend.values.is_differentiable(logits) and backend.values.entries(logits) is logits:
        private.set_attribute(probabilities, NOTE, (logits, Origin(function)))


def note_loss(loss: Any, output: Any) -> None:
    """Marks `output` if `loss` is a cross-entropy of probabilities."""
    if getattr(loss, "fn", None) in CROSS_ENTROPIES and (found := _behind(output)):
        found[1].feeds_cross_entropy = not private.loss_options(loss).get("from_logits")


def split(leaves: Tensors) -> tuple[Tensors, dict[int, Origin]]:
    """The logits behind some of `leaves`, and by the place of each such leaf, its origin."""
    found = {place: pair for place, leaf in enumerate(leaves) if (pair := _behind(leaf))}
    if not found:
        return [], {}
    return [z for z, _ in found.values()], {place: origin for place, (_, origin) in found.items()}


def join(leaves: Tensors, logits: Tensors, origins: dict[int, Origin]) -> None:
    """Puts what `split` gave behind new `leaves`."""
    for z, (place, origin) in zip(logits, origins.items(), strict=True):
        private.set_attribute(leaves[place], NOTE, (z, origin))
        private.set_logits(leaves[place], z)


def redirect(
    origins: dict[int, Origin], leaves: Tensors, gradients: Tensors, *, from_loss: bool
) -> list[int]:
    """Moves the gradient of probabilities to their logits, where a loss reads those.

    `leaves` are an activation's own tensors and then the logits, and `gradients` are theirs. The
    result is the place at which hooks see each of the activation's tensors.
    """
    places = list(range(len(leaves) - len(origins)))
    for behind, (place, origin) in enumerate(origins.items(), len(places)):
        if gradients[behind] is not None or (from_loss and origin.feeds_cross_entropy):
            places[place], own, gradients[place] = behind, gradients[place], None
            pulled = None if own is None else origin.pull_back(own, leaves[behind], leaves[place])
            gradients[behind] = autodiff.add(gradients[behind], pulled)
    return places


def pulling_back(
    origins: dict[int, Origin], leaves: Tensors, places: list[int]
) -> Callable[[Tensors], Tensors]:
    """What turns gradients of an activation into those at the `places` that `redirect` gave."""

    def pull_back(place: int, gradient: Tensor | None) -> Tensor | None:
        if gradient is None or places[place] == place:
            return gradient
        return origins[place].pull_back(gradient, leaves[places[place]], leaves[place])

    return lambda gradients: list(itertools.starmap(pull_back, enumerate(gradients)))


def _behind(tensor: Tensor) -> tuple[Tensor, Origin] | None:
    if not backend.values.is_differentiable(tensor) or backend.values.entries(tensor) is not tensor:
        return None
    found = private.get_attribute(tensor, NOTE)
    if found is None and (logits := backend.autodiff.logits_read_by_loss(tensor)) is not None:
        return logits, Origin(None)
    return found
