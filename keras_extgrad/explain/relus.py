"""Finds a model's ReLUs, and guides the gradient through them."""

import warnings
from typing import Any

import keras
from keras import layers, ops

from keras_extgrad import autodiff
from keras_extgrad.compat import keras as private
from keras_extgrad.protocol.context import Context
from keras_extgrad.protocol.hook import GradientHook
from keras_extgrad.values.types import Tensor

_FUNCTIONS = (keras.activations.relu, keras.activations.relu6, ops.relu, ops.relu6)

# The layers whose last step is their `activation`.
_FUSING = (
    *(layers.Activation, layers.Dense, layers.EinsumDense),
    *(layers.Conv1D, layers.Conv2D, layers.Conv3D),
    *(layers.Conv1DTranspose, layers.Conv2DTranspose, layers.Conv3DTranspose),
    *(layers.DepthwiseConv1D, layers.DepthwiseConv2D),
    *(layers.SeparableConv1D, layers.SeparableConv2D),
)


class Guide(GradientHook):
    """Behind a ReLU, lets only the positive part of the gradient go back."""

    def on_activation(self, activation: Tensor, ctx: Context) -> Tensor:
        return autodiff.attach(activation, activation, (), _positive_part)


def _positive_part(_: Any, gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None else ops.relu(gradient)


def find(model: keras.Model) -> list[keras.Layer]:
    """The layers whose output is that of a ReLU."""
    every = private.sublayers(model, recursive=True)
    # TimeDistributed goes to its layer's `call` directly, so that the wrapper is the site.
    wrapped = {id(layer.layer) for layer in every if isinstance(layer, layers.TimeDistributed)}
    found = [layer for layer in every if _ends_in_relu(layer) and id(layer) not in wrapped]
    missed = [layer.name for layer in every if _has_relu(layer) and not _ends_in_relu(layer)]
    for graph in filter(None, map(private.functional, every)):
        missed += [op.name for op in graph.operations if type(op) in private.RELU_OPERATIONS]
    advice = "Write each as a `ReLU` layer, or as the `activation` of a dense or convolutional one."
    if not found:
        where = f", and cannot reach those in {missed}. {advice}" if missed else ""
        raise ValueError(
            f"Guided backprop finds no ReLU in model '{model.name}'{where or '.'} Without any, it "
            "would be the plain gradient, which `saliency` gives."
        )
    if missed:
        warnings.warn(
            f"Guided backprop cannot reach the ReLUs in {missed}, which pass on the plain "
            f"gradient. {advice}",
            stacklevel=3,
        )
    return found


def _has_relu(layer: keras.Layer) -> bool:
    return any(getattr(layer, name, None) in _FUNCTIONS for name in ("activation", "function"))


def _ends_in_relu(layer: keras.Layer) -> bool:
    if isinstance(layer, layers.TimeDistributed):
        return _ends_in_relu(layer.layer)
    if isinstance(layer, layers.ReLU):
        return not layer.negative_slope
    return isinstance(layer, (*_FUSING, layers.Lambda)) and _has_relu(layer)
