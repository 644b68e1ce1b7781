"""Remembers the logits behind a softmax or a sigmoid.

On TensorFlow, cross-entropy reads those logits and skips the probabilities, and with them any
hook there. So a site carries the logits along with its activation. The other backends follow
suit, so that a hook sees the same gradient on all three.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
from keras import ops

from keras_extgrad import autodiff, backend, private

_ATTRIBUTE = "_extgrad_logits"
_CROSS_ENTROPIES = (
    keras.losses.binary_crossentropy,
    keras.losses.binary_focal_crossentropy,
    keras.losses.categorical_crossentropy,
    keras.losses.sparse_categorical_crossentropy,
)


class Squash:
    """The function that made probabilities from logits, if it is known. It holds no tensor."""

    def __init__(self, function: Callable[[Any], Any] | None) -> None:
        self.function = function
        self.feeds_cross_entropy = False

    def pull_back(self, gradient: Any, logits: Any, probabilities: Any) -> Any:
        """Turns d/d(probabilities) into d/d(logits)."""
        function = self.function or functools.partial(_recognise, probabilities)
        logits = ops.cast(logits, gradient.dtype)
        return autodiff.vjp(lambda z: (function(z), ()), logits)[2](gradient)


class Link(NamedTuple):
    logits: Any
    squash: Squash


def _recognise(probabilities: Any, logits: Any) -> Any:
    """Whichever of sigmoid and softmax gave `probabilities`. For neither, NaN beats a guess."""
    sigmoid, softmax = ops.sigmoid(logits), ops.softmax(logits)
    probabilities = ops.cast(probabilities, logits.dtype)
    errors = [ops.max(ops.abs(candidate - probabilities)) for candidate in (sigmoid, softmax)]
    trust = ops.cast(ops.where(ops.minimum(*errors) < 0.01, 1.0, float("nan")), logits.dtype)
    return trust * ops.where(errors[0] <= errors[1], sigmoid, softmax)


def noting(activation: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps the backend's softmax or sigmoid, so that its result leads back to its argument."""

    @functools.wraps(activation)
    def wrapper(x: Any, *args: Any, **kwargs: Any) -> Any:
        output = activation(x, *args, **kwargs)
        if backend.is_differentiable(x):
            squash = Squash(lambda logits: activation(logits, *args, **kwargs))
            private.set_attribute(output, _ATTRIBUTE, Link(x, squash))
        return output

    return wrapper


def behind(tensor: Any) -> Link | None:
    if not backend.is_differentiable(tensor):
        return None
    link = private.get_attribute(tensor, _ATTRIBUTE)
    if link is None and (logits := backend.logits_read_by_loss(tensor)) is not None:
        return Link(logits, Squash(None))
    return link


def split(value: Any) -> tuple[list[Any], list[Squash | None]]:
    """The logits and the squash behind each leaf of `value`, or `None`."""
    links = [behind(leaf) for leaf in keras.tree.flatten(value)]
    return [link and link.logits for link in links], [link and link.squash for link in links]


def join(value: Any, logits: list[Any], squashes: list[Squash | None]) -> None:
    """Puts what `split` gave behind the leaves of a new `value`."""
    for leaf, z, squash in zip(keras.tree.flatten(value), logits, squashes, strict=True):
        if squash is not None:
            put_behind(leaf, z, squash)


def put_behind(probabilities: Any, logits: Any, squash: Squash) -> None:
    private.set_attribute(probabilities, _ATTRIBUTE, Link(logits, squash))
    private.set_logits(probabilities, logits)


def note_loss(loss: Any, output: Any) -> None:
    """Marks `output` if `loss` is a cross-entropy of probabilities."""
    if getattr(loss, "fn", None) in _CROSS_ENTROPIES and (link := behind(output)):
        link.squash.feeds_cross_entropy = not getattr(loss, "from_logits", False)
