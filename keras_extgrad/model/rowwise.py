"""Recognises code that treats each row of a batch on its own, whatever the data.

No trial could show that: a layer, a hook or a loss may mix rows only where some are large, or
alike. So only what is listed here counts, and `False` means no more than "not known".
"""

from typing import Any

import keras
from keras import layers, losses

from keras_extgrad import private
from keras_extgrad.hooks.basic import Reverse, Scale, Stop
from keras_extgrad.hooks.monitor.hook import Monitor
from keras_extgrad.step import interception
from keras_extgrad.step.plan import Plan
from keras_extgrad.step.taps import Tap
from keras_extgrad.values import structure

_HOOKS = Monitor, Reverse, Scale, Stop

# Keras's families of layers that keep rows apart in inference mode, and single layers that do.
_FAMILIES = {"activations", "attention", "convolutional", "merging", "normalization", "pooling"}
_FAMILIES |= {"regularization", "reshaping", "rnn"}
_LAYERS = (
    *(layers.Dense, layers.Embedding, layers.Identity, layers.InputLayer, layers.Masking),
    *(layers.CenterCrop, layers.Normalization, layers.Rescaling, layers.Resizing),
    *(layers.RandomFlip, layers.RandomRotation, layers.RandomTranslation, layers.RandomZoom),
)
_ARITHMETIC = {"Add", "Divide", "Multiply", "Negative", "Subtract", "TrueDivide"}

_LOSSES = {
    *("BinaryCrossentropy", "BinaryFocalCrossentropy", "CategoricalCrossentropy"),
    *("CategoricalFocalCrossentropy", "CategoricalHinge", "CosineSimilarity", "Hinge", "Huber"),
    *("KLDivergence", "LogCosh", "MeanAbsoluteError", "MeanAbsolutePercentageError"),
    *("MeanSquaredError", "MeanSquaredLogarithmicError", "Poisson", "SquaredHinge"),
    "SparseCategoricalCrossentropy",
}
_LOSS_CLASSES = [getattr(losses, name) for name in _LOSSES]
_LOSS_FUNCTIONS = [kind().fn for kind in _LOSS_CLASSES]


def is_known(plan: Plan, loss: Any) -> bool:
    """Whether both passes keep rows apart in inference mode. `loss` replaces the model's."""
    network, model = plan.network, plan.model
    if network.has_own_call or (loss is None and network.has_own_loss) or plan.supplied:
        return False
    if any(map(interception.guests_of, plan.layers)):
        return False
    if any(layer.activity_regularizer for layer in (model, *plan.layers)):
        return False
    hooks = [hook for site in (*plan.forward.values(), *plan.backward.values()) for hook, _ in site]
    terms = structure.present(getattr(model, "loss", None) if loss is None else loss)
    return (
        all(type(hook) in _HOOKS for hook in (*hooks, *plan.combiners))
        and all(map(_is_known_loss, terms))
        and _is_known_graph(model.wrapped)
    )


def _is_known_loss(loss: Any) -> bool:
    if isinstance(loss, str):
        try:
            loss = losses.get(loss)
        except ValueError:  # Only `compile` knows such a name as "crossentropy".
            return False
    if type(loss) in _LOSS_CLASSES:
        return loss.get_config().get("axis", -1) == -1
    return any(loss is function for function in _LOSS_FUNCTIONS)


def _is_known_graph(model: keras.Layer) -> bool:
    graph = private.functional(model)
    return (
        graph is not None
        and _is_untouched(model)
        and all(map(_is_known_call, private.nodes(graph)))
    )


def _is_known_call(node: Any) -> bool:
    given = keras.tree.flatten((node.arguments.args, node.arguments.kwargs))
    tensors = [value for value in (*given, *node.outputs) if structure.is_tensor(value)]
    # A constant may have an entry for each place in the batch. And where the rows are a tensor's
    # only axis, a softmax or a loss runs along them.
    if not all(isinstance(t, keras.KerasTensor) and t.ndim > 1 for t in tensors):
        return False
    operation, ranks = node.operation, {tensor.ndim for tensor in node.input_tensors}
    if not isinstance(operation, keras.Layer):
        is_arithmetic = private.is_stock(operation) and type(operation).__name__ in _ARITHMETIC
        return is_arithmetic and len(ranks) == 1
    return not node.arguments.kwargs.get("training") and _is_known_layer(operation, min(ranks))


def _is_known_layer(layer: keras.Layer, rank: int) -> bool:
    """`rank` is the lowest among its inputs."""
    if isinstance(layer, keras.Model):
        return _is_known_graph(layer)
    if type(layer) is Tap:
        return True
    if not _is_untouched(layer):
        return False
    if type(layer) is layers.EinsumDense:
        inputs, kernel, output = layer.equation.replace("->", ",").split(",")
        return inputs[0] == output[0] and inputs[0] not in kernel
    if type(layer) not in _LAYERS and type(layer).__module__.split(".")[3] not in _FAMILIES:
        return False
    axes = structure.present([getattr(layer, n, None) for n in ("axis", "axes", "attention_axes")])
    inner = rank - isinstance(layer, layers.TimeDistributed)
    return all(axis > 0 or 0 > axis > -rank for axis in axes) and all(
        _is_known_layer(sublayer, inner) for sublayer in private.sublayers(layer)
    )


def _is_untouched(layer: keras.Layer) -> bool:
    """Whether it is Keras's own, with no function of the user's in it."""
    parts = [
        v for k, v in vars(layer).items() if k.endswith(("activation", "call")) and callable(v)
    ]
    return all(map(private.is_stock, (layer, *parts)))
