"""The synthesizer of one site, with what adapts it to that site's tensors."""

import math
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_extgrad.hooks.synthetic import labels as label_codes
from keras_extgrad.hooks.synthetic.synthesizer import Synthesizer
from keras_extgrad.values import tensors
from keras_extgrad.values.structure import map_present, present

_MOMENTUM = 0.99


class Interface(keras.Layer):
    """Predicts the gradient of each example's own loss at one site, in units of `scale`.

    Args:
        activation: The site's specification.
        labels: That of the labels, or `None` if the prediction does without them.
        classes: What `labels.class_counts` says of them.
        network: The user's synthesizer, or `None` for one default for each tensor.
        flatten: Whether a default reads each example as one vector.
        subject: Names the hook and the site in errors.

    Attributes:
        scale: The running root mean square of those gradients. It is 1 until one has arrived.
    """

    def __init__(
        self, activation: Any, labels: Any, classes: Any, network: Any, flatten: bool, subject: str
    ) -> None:
        super().__init__(name="interface", dtype=keras.config.floatx())
        self.classes, self.network, self.flatten, self.subject = classes, network, flatten, subject
        self.scale = self.add_weight(shape=(), initializer="ones", trainable=False, name="scale")
        self.count = self.add_weight(shape=(), initializer="zeros", trainable=False, name="count")
        self.built = True

        activation = tensors.floats_of(activation)
        if any(not leaf.shape for leaf in present(activation)):
            raise ValueError(f"{subject} predicts row by row, but the site holds a scalar.")
        activation, labels = tensors.for_any_batch((activation, labels))
        if network is None:
            random = np.random.default_rng(0)
            self.defaults = [self._default(leaf, labels, random) for leaf in present(activation)]
        else:
            self._check_network(activation, labels)

    def _default(self, activation: Any, labels: Any, random: np.random.Generator) -> Synthesizer:
        shape = activation.shape if len(activation.shape) > 1 else (None, 1)
        if self.flatten:
            if None in shape[1:]:
                raise ValueError(
                    f"{self.subject} has `flatten=True`, which needs a fixed size, but the "
                    f"activation has shape {shape}. Fix the size of the inputs, or leave that out."
                )
            shape = None, math.prod(shape[1:])
        if shape[-1] is None:
            raise ValueError(
                f"{self.subject} needs a fixed number of features, but the activation has shape "
                f"{shape}. Give it a `synthesizer` that can do without."
            )
        width = 0 if labels is None else label_codes.width(labels, self.classes, shape)
        return Synthesizer(shape, width, random)

    def _check_network(self, activation: Any, labels: Any) -> None:
        """Builds the user's synthesizer, and makes sure that it fits the site."""

        def widened(spec: Any) -> Any:
            extra = label_codes.width(labels, self.classes, spec.shape) if self._joins else 0
            width = spec.shape[-1] if len(spec.shape) > 1 else 1
            return keras.KerasTensor(
                (None, *spec.shape[1:-1], width + extra) if extra else spec.shape
            )

        inputs = map_present(widened, activation)
        inputs = inputs if labels is None or self._joins else [inputs, labels]
        try:
            output = self.network(inputs)
        except ValueError as error:
            shapes = map_present(lambda spec: spec.shape, inputs)
            raise ValueError(
                f"{self.subject} gives its synthesizer inputs of shape {shapes}, which it does not "
                "take. Change its `Input`, or leave that out."
            ) from error
        found, needed = ([leaf.shape for leaf in present(v)] for v in (output, activation))
        if len(found) != len(needed) or not all(map(_fits, found, needed)):
            raise ValueError(
                f"{self.subject} has a synthesizer whose output has shape {found}, but the "
                f"gradient there has shape {needed}. End the synthesizer in a layer of that shape."
            )

    @property
    def _joins(self) -> bool:
        """Whether the labels go after the activation's features, and not to a second input."""
        inputs = getattr(self.network, "input", None) if self.network.built else None
        return self.classes is not None and not (isinstance(inputs, list) and len(inputs) == 2)

    def predict(self, activation: Any, labels: Any, *, training: bool) -> list[Any]:
        """One prediction for each floating-point tensor of the site."""
        activation = map_present(
            lambda x: tensors.cast(x, self.dtype), tensors.floats_of(activation)
        )

        def with_labels(leaf: Any) -> list[Any]:
            if self.flatten or len(leaf.shape) == 1:
                leaf = ops.reshape(leaf, (-1, math.prod(leaf.shape[1:])))
            if self.classes is None:
                return [leaf]
            return [leaf, label_codes.features(labels, self.classes, leaf)]

        if self.network is None:
            pairs = zip(self.defaults, present(activation), strict=True)
            found = [(network(*with_labels(leaf)), leaf) for network, leaf in pairs]
            return [ops.reshape(output, ops.shape(leaf)) for output, leaf in found]
        if self._joins:
            inputs = map_present(lambda leaf: ops.concatenate(with_labels(leaf), -1), activation)
        else:
            inputs = activation if self.classes is None else [activation, labels]
        output = self.network(inputs, training=training)
        return [tensors.cast(leaf, self.dtype) for leaf in present(output)]

    def rescale(self, mean_square: Any) -> Any:
        """Moves `scale` on, given the gradients' mean square in its units. Returns its growth."""
        informative = ops.cast(mean_square > 0, self.dtype)
        rate = informative * ops.maximum(1 / (self.count + 1), 1 - _MOMENTUM)
        growth = ops.sqrt((1 - rate) + rate * mean_square)
        # A long run of tiny gradients must not take it to zero.
        self.scale.assign(ops.maximum(self.scale * growth, 1e-18))
        self.count.assign_add(informative)
        return growth


def _fits(found: tuple[Any, ...], needed: tuple[Any, ...]) -> bool:
    return len(found) == len(needed) and all(
        a is None or a == b for a, b in zip(found[1:], needed[1:], strict=True)
    )
