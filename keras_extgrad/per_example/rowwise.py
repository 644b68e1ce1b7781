"""Recognises code that treats each row of a batch on its own, whatever the data.

No trial could show that: a layer, a hook or a loss may mix rows only where some are large, or
alike. So only what is listed here counts, and `False` means no more than "not known". Anything
else is given one row at a time.
"""

import math
import numbers
from typing import Any

import keras
from keras import layers

from keras_extgrad.batch import losses
from keras_extgrad.compat import keras as private
from keras_extgrad.core import interception
from keras_extgrad.core.plan import Plan
from keras_extgrad.core.taps import Tap
from keras_extgrad.inside import segments
from keras_extgrad.values import structure


def _names(text: str) -> set[str]:
    """The words of `text`. A `#` stands for each of 1, 2 and 3."""
    return {word.replace("#", digit) for word in text.split() for digit in "123"}


# Keras's layers, each with the fewest axes at which its input's first one is the batch. With fewer,
# a softmax runs along the rows, attention takes them for tokens, and `Resizing` for one image.
_LAYERS = {
    **dict.fromkeys(_names("Embedding ReversibleEmbedding"), 1),
    **dict.fromkeys(
        _names(
            """Activation ELU LeakyReLU PReLU ReLU Softmax Dense EinsumDense Identity Masking
            Conv#D Conv#DTranspose DepthwiseConv#D SeparableConv#D Normalization Rescaling
            Add Average Concatenate Dot Maximum Minimum Multiply Subtract
            BatchNormalization GroupNormalization LayerNormalization RMSNormalization
            SpectralNormalization UnitNormalization AdaptiveAveragePooling#D AdaptiveMaxPooling#D
            AveragePooling#D GlobalAveragePooling#D GlobalMaxPooling#D MaxPooling#D
            ActivityRegularization AlphaDropout Dropout GaussianDropout GaussianNoise
            SpatialDropout#D Cropping#D Flatten Permute RepeatVector Reshape UpSampling#D
            ZeroPadding#D GRUCell LSTMCell SimpleRNNCell StackedRNNCells ConvLSTMCell"""
        ),
        2,
    ),
    **dict.fromkeys(
        _names(
            """AdditiveAttention Attention GroupedQueryAttention MultiHeadAttention
            Bidirectional ConvLSTM#D GRU LSTM RNN SimpleRNN TimeDistributed"""
        ),
        3,
    ),
    **dict.fromkeys(
        _names("CenterCrop RandomFlip RandomRotation RandomTranslation RandomZoom Resizing"), 4
    ),
}

# The layers whose purpose in training is to blend rows. On one row they would silently do nothing.
MIXERS = tuple(
    getattr(layers, name) for name in ("CutMix", "MixUp", "Mosaic") if hasattr(layers, name)
)

# Operations of `keras.ops` that work value by value, and those that work along their `axis`.
_ELEMENTWISE = _names(
    """Abs Absolute Add Cast Clip Cos Divide Elu Equal Exp Gelu Greater GreaterEqual LeakyRelu Less
    LessEqual Log LogicalAnd LogicalNot LogicalOr Maximum Minimum Multiply Negative NotEqual Power
    Relu Sigmoid Silu Sin Softplus Sqrt Square Subtract Tanh TrueDivide Where"""
)
_ALONG_AXES = _names("Concatenate ExpandDims LogSoftmax Max Mean Min Softmax Squeeze Stack Sum")


def is_known(plan: Plan) -> bool:
    """Whether both passes keep rows apart."""
    if plan.hookset.has_own_call or plan.supplied:
        return False
    if any(map(interception.subscribers_of, plan.layers)):
        return False
    tables = plan.activation_hooks, plan.gradient_hooks, plan.call_hooks
    hooks = [hook for table in tables for site in table.values() for hook, _ in site]
    return (
        all(map(_is_known_hook, (*hooks, *plan.combiners)))
        and losses.are_rowwise(plan)
        and losses.are_penalties_rowwise(plan)
        and is_known_graph(plan.model.wrapped, plan.training)
    )


def _is_known_hook(hook: Any) -> bool:
    """A built-in hook says so in its own class. A subclass may do anything."""
    return "_keeps_rows_apart" in vars(type(hook)) and hook._keeps_rows_apart


def is_known_graph(model: keras.Layer, training: bool) -> bool:
    """The same for a model's own layers and operations."""
    graph = private.functional(model)
    return (
        graph is not None
        and _is_untouched(model)
        and all(output.ndim > 1 for output in graph.outputs)  # A loss runs along the last axis.
        and all(_is_known_call(node, training) for node in private.nodes(graph))
    )


def _is_known_call(node: Any, training: bool) -> bool:
    operation, args, kwargs = node.operation, node.arguments.args, node.arguments.kwargs
    if not isinstance(operation, keras.Layer):
        return private.is_stock(operation) and _is_known_operation(node)
    while segments.is_stage(operation) and type(operation).__module__.startswith("keras_extgrad."):
        operation, kwargs = operation.layer, {**kwargs, **(kwargs.get("layer_options") or {})}
    # A constant may have an entry for each place in the batch.
    if not all(isinstance(t, keras.KerasTensor) for t in structure.flatten((args, kwargs))[0]):
        return False
    # Broadcasting would line up the rows of a tensor that has too few axes with another axis.
    given = [args, [v for k, v in kwargs.items() if not k.endswith(("mask", "initial_state"))]]
    ranks = {leaf.ndim for leaf in keras.tree.flatten(given) if structure.is_tensor(leaf)}
    if not ranks or (len(ranks) > 1 and not isinstance(operation, keras.Model)):
        return False
    if getattr(kwargs.get("attention_mask"), "ndim", 3) < 3:
        return False
    if type(operation) is layers.Softmax and len(structure.flatten((args, kwargs))[0]) > 1:
        return False
    # Before Keras 3.16, a graph overrides the `training=False` that it has recorded.
    is_frozen = (
        kwargs.get("training") is False and private.as_in_graph(operation, True) is operation
    )
    training = bool(kwargs.get("training")) or (training and not is_frozen)
    return _is_known_layer(operation, min(ranks), training)


def _is_known_operation(node: Any) -> bool:
    operation, args, [output, *_] = node.operation, node.arguments.args, node.outputs
    name, first = type(operation).__name__, node.input_tensors[0]
    if name == "GetItem":
        key = args[1] if isinstance(args[1], tuple) else (args[1],)
        is_plain = all(isinstance(k, int | slice | None) or k is ... for k in key)
        return is_plain and len(node.input_tensors) == 1 and key[:1] == (slice(None),)
    if name == "Reshape":
        sizes = first.shape[1:], tuple(operation.newshape[1:])
        is_fixed = all(isinstance(size, int) for size in (*sizes[0], *sizes[1]))
        return is_fixed and output.ndim > 0 and math.prod(sizes[0]) == math.prod(sizes[1])
    if name == "Transpose":
        return tuple(operation.axes or ())[:1] == (0,)
    for value in keras.tree.flatten((args, node.arguments.kwargs)):
        is_like = isinstance(value, keras.KerasTensor) and value.ndim == first.ndim
        if not (is_like or isinstance(value, numbers.Number | None)):
            return False
    if name not in _ALONG_AXES:
        return name in _ELEMENTWISE and (name != "Where" or len(structure.present(args)) == 3)
    axes = structure.present(operation.axis)
    return bool(axes) and _spare_the_batch(axes, max(first.ndim, output.ndim))


def _is_known_layer(layer: keras.Layer, rank: int, training: bool) -> bool:
    """`rank` is that of its inputs."""
    if isinstance(layer, keras.Model):
        return is_known_graph(layer, training)
    if type(layer) is Tap:
        return True
    if rank < _LAYERS.get(type(layer).__name__, math.inf) or not _is_untouched(layer):
        return False
    if type(layer) is layers.BatchNormalization and training and layer.trainable:
        return False
    if type(layer) is layers.EinsumDense and not keeps_first_axis(layer, rank):
        return False
    axes = structure.present([getattr(layer, n, None) for n in ("axis", "axes", "attention_axes")])
    inner = rank - isinstance(layer, layers.TimeDistributed)
    # An attention layer's own sublayers see tensors with one more axis, for the heads.
    inner += isinstance(layer, private.ATTENTION)
    return _spare_the_batch(axes, rank) and all(
        _is_known_layer(sublayer, inner, training) for sublayer in private.sublayers(layer)
    )


def keeps_first_axis(layer: layers.EinsumDense, rank: int) -> bool:
    """Whether the kernel has nothing to do with the first axis of an input of that rank."""
    inputs, kernel, output = layer.equation.replace("->", ",").split(",")
    if inputs.startswith("..."):
        return output.startswith("...") and rank > len(inputs) - 3
    return inputs[0] == output[0] and inputs[0] not in kernel + (layer.bias_axes or "")


def _spare_the_batch(axes: list[int], rank: int) -> bool:
    return all(axis > 0 or 0 > axis > -rank for axis in axes)


def _is_untouched(layer: keras.Layer) -> bool:
    """Whether it is Keras's own, with no function of the user's in it."""
    if not private.is_stock(layer) or layer.quantization_mode or getattr(layer, "stateful", False):
        return False
    endings = "activation", "call", "_op"
    parts = [v for k, v in vars(layer).items() if k.endswith(endings) and callable(v)]
    # An activation that is a layer is judged as a sublayer. One of `keras.ops` may use any axis.
    return all(private.is_stock(part) and ".ops." not in part.__module__ for part in parts)
