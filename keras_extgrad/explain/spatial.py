"""Finds where a model's features still have a position."""

from typing import Any

import keras

from keras_extgrad.compat import keras as private
from keras_extgrad.core.survey import Survey


class Sites:
    """The sites of a model that carry one tensor with axes besides the batch and the channels."""

    def __init__(self, survey: Survey) -> None:
        self._model = survey.model
        layers: dict[Any, keras.Layer] = {
            id(layer): layer for layer in private.sublayers(self._model, recursive=True)
        }
        # In an attention layer, the extra axis is that of the heads.
        attention = [key for key, layer in layers.items() if isinstance(layer, private.ATTENTION)]
        skipped = survey.outline.at_output.union(
            *(survey.outline.inside.get(k, ()) for k in attention)
        )
        self._shapes, self._convolution = {}, None
        for name, key in survey.names().items():
            spec = survey.activations[key]
            if isinstance(spec, keras.KerasTensor) and spec.ndim > 2 and key not in skipped:
                self._shapes[name] = spec.shape
                if hasattr(layer := layers.get(key[1]), "kernel_size"):
                    self._convolution = layer, spec.ndim

    def channel_axis(self) -> int:
        layout = getattr(self._convolution and self._convolution[0], "data_format", None)
        return 1 if layout == "channels_first" else -1

    def last(self) -> str:
        """The last with more than one position, and with as many axes as the last convolution."""
        for name, shape in reversed(self._shapes.items()):
            positions = shape[2:] if self.channel_axis() == 1 else shape[1:-1]
            is_alike = self._convolution is None or len(shape) == self._convolution[1]
            if is_alike and any(size != 1 for size in positions):
                return name
        raise ValueError(
            f"Grad-CAM needs a site with spatial axes, but model '{self._model.name}' has none. "
            "Use `saliency` or `integrated_gradients`."
        )
