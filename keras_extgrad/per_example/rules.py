"""Turns a stock layer's input and its output's gradient into terms of its weights' gradients."""

import itertools
import math
import string
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
from keras import layers, ops

from keras_extgrad.core import interception
from keras_extgrad.per_example import rowwise, terms
from keras_extgrad.per_example.terms import Explicit, Term
from keras_extgrad.values import state, tensors
from keras_extgrad.values.types import Tensor

Terms = Iterator[tuple[keras.Variable, Term]]

# Takes a layer, the gradient ahead of its activation function, and the arguments of its `call`.
Rule = Callable[..., Terms]


def of(layer: keras.Layer) -> Rule | None:
    """The rule for `layer`, if it is sure to compute what that assumes. A subclass never is."""
    rule = _RULES.get(type(layer))
    if (
        layer.quantization_mode
        or interception.has_own_call(layer)
        or "convolution_op" in vars(layer)
    ):
        return None
    if getattr(layer, "lora_enabled", False):
        # Setting `trainable` brings back the weight that LoRA has frozen.
        if any(w.name in ("kernel", "embeddings") for w in layer.trainable_weights):
            return None
        is_grouped = getattr(layer, "groups", 1) > 1
        if is_grouped or (rule is _einsum_dense and _contracts_last_axis(layer)):
            return None
    if rule is _reversible_embedding and layer.logit_soft_cap is not None:
        return None
    return rule


def suits(layer: Any, inputs: Tensor, output: Tensor) -> bool:
    """Whether this call of a layer that has a rule treats the entries of the first axis apart."""
    rank = len(output.shape)
    if type(layer) is layers.EinsumDense:
        return rowwise.keeps_first_axis(layer, len(inputs.shape))
    if _RULES[type(layer)] is _normalization:
        return all(axis % rank for axis in keras.tree.flatten(layer.axis))
    return rank == layer.rank + 2 if hasattr(layer, "kernel_size") else rank > 1


def _dense(layer: layers.Dense, grad: Tensor, inputs: Tensor, training: Any = None) -> Terms:
    yield from _kernel(layer, "bti,bto->io", _positions(inputs), _positions(grad))
    yield from _bias(layer, grad)


def _einsum_dense(
    layer: layers.EinsumDense, grad: Tensor, inputs: Tensor, training: Any = None
) -> Terms:
    of_input, of_kernel, of_output = _axes(layer)
    unused = "".join(letter for letter in string.ascii_uppercase if letter not in layer.equation)
    elided = unused[: len(inputs.shape) - len(of_input.replace("...", ""))]
    equation = f"{of_input},{of_output}->{of_kernel}".replace("...", elided)
    yield from _kernel(layer, equation, inputs, grad)
    yield from _bias(layer, grad)


def _axes(layer: layers.EinsumDense) -> list[str]:
    return layer.equation.replace("->", ",").split(",")


def _contracts_last_axis(layer: layers.EinsumDense) -> bool:
    of_input, of_kernel, _ = _axes(layer)
    return of_kernel[-1] in of_input


def _kernel(layer: Any, equation: str, left: Tensor, right: Tensor) -> Terms:
    """For a kernel whose gradient is `einsum(equation, left, right)`, with or without LoRA."""
    if not layer.lora_enabled:
        yield layer.kernel, terms.product(equation, left, right, layer.kernel.shape)
        return
    of_left, of_right, of_kernel = equation.replace("->", ",").split(",")
    last, a, b = of_kernel[-1], layer.lora_kernel_a, layer.lora_kernel_b
    rank = next(letter for letter in string.ascii_letters if letter not in equation)
    of_a, of_reduced = (axes.replace(last, rank) for axes in (of_kernel, of_right))
    right = right * (layer.lora_alpha / layer.lora_rank)
    reduced = ops.einsum(f"{of_right},{rank}{last}->{of_reduced}", right, _value(b, right))
    yield a, terms.product(f"{of_left},{of_reduced}->{of_a}", left, reduced, a.shape)
    sizes = dict(zip(of_left + of_reduced, (*left.shape, *reduced.shape), strict=True))
    value = ops.reshape(_value(a, left), [sizes[axis] for axis in of_a])
    middle = ops.einsum(f"{of_left},{of_a}->{of_reduced}", left, value)
    yield b, terms.product(f"{of_reduced},{of_right}->{rank}{last}", middle, right, b.shape)


def _bias(layer: Any, grad: Tensor) -> Terms:
    if layer.bias is not None:
        first = len(grad.shape) - len(layer.bias.shape)
        axes = [axis for axis, size in enumerate(layer.bias.shape, first) if size > 1]
        yield layer.bias, _summed(grad, axes, layer.bias)


def _summed(grad: Tensor, axes: Sequence[int], weight: keras.Variable) -> Explicit:
    """The gradient of a weight that is broadcast along all but these axes."""
    others = [axis for axis in range(1, len(grad.shape)) if axis not in axes]
    grad = ops.sum(grad, others) if others else grad
    return Explicit(ops.reshape(grad, (-1, *weight.shape)))


def _value(weight: keras.Variable, like: Tensor) -> Tensor:
    return ops.cast(ops.stop_gradient(state.current(weight)), like.dtype)


def _positions(tensor: Tensor) -> Tensor:
    """`tensor` with one axis between its first and its last."""
    shape = ops.shape(tensor)
    return ops.reshape(tensor, (shape[0], math.prod(shape[1:-1]), tensor.shape[-1]))


# Embeddings


def _embedding(layer: layers.Embedding, grad: Tensor, inputs: Tensor) -> Terms:
    grad = _positions(grad)
    indices = ops.reshape(ops.cast(inputs, "int32"), ops.shape(grad)[:2]) % layer.input_dim
    if not layer.lora_enabled:
        yield layer.embeddings, terms.lookup(indices, grad, layer.embeddings.shape)
        return
    a, b = layer.lora_embeddings_a, layer.lora_embeddings_b
    grad = grad * (layer.lora_alpha / layer.lora_rank)
    yield a, terms.lookup(indices, ops.matmul(grad, ops.transpose(_value(b, grad))), a.shape)
    yield b, terms.product("btr,bto->ro", ops.take(_value(a, grad), indices, 0), grad, b.shape)


def _reversible_embedding(layer: Any, grad: Tensor, inputs: Tensor, reverse: bool = False) -> Terms:
    if not reverse:
        yield from _embedding(layer, grad, inputs)
        return
    inputs, grad = _positions(inputs), _positions(grad)
    if not layer.tie_weights:
        table = layer.reverse_embeddings
        yield table, terms.product("bti,bto->io", inputs, grad, table.shape)
    elif not layer.lora_enabled:
        yield layer.embeddings, terms.product("btv,btd->vd", grad, inputs, layer.embeddings.shape)
    else:
        a, b = layer.lora_embeddings_a, layer.lora_embeddings_b
        inputs = inputs * (layer.lora_alpha / layer.lora_rank)
        reduced = ops.matmul(inputs, ops.transpose(_value(b, inputs)))
        yield a, terms.product("btv,btr->vr", grad, reduced, a.shape)
        yield b, terms.product("btr,btd->rd", ops.matmul(grad, _value(a, grad)), inputs, b.shape)


# Convolutions


def _convolution(layer: Any, grad: Tensor, inputs: Tensor) -> Terms:
    inputs, grad = _channels_last(layer, inputs), _channels_last(layer, grad)
    patches, flat = _patches(layer, inputs, grad), _positions(grad)
    if layer.groups == 1:
        yield from _kernel(layer, "btkc,bto->kco", patches, flat)
    else:
        patches, flat = _split(patches, layer.groups), _split(flat, layer.groups)
        yield from _kernel(layer, "btkgc,btgo->kcgo", patches, flat)
    yield from _bias(layer, grad)


def _depthwise(layer: Any, grad: Tensor, inputs: Tensor) -> Terms:
    inputs, grad = _channels_last(layer, inputs), _channels_last(layer, grad)
    patches, flat = _patches(layer, inputs, grad), _split(_positions(grad), inputs.shape[-1])
    yield layer.kernel, terms.product("btkc,btcm->kcm", patches, flat, layer.kernel.shape)
    yield from _bias(layer, grad)


def _separable(layer: Any, grad: Tensor, inputs: Tensor) -> Terms:
    inputs, grad = _channels_last(layer, inputs), _channels_last(layer, grad)
    patches, flat = _patches(layer, inputs, grad), _positions(grad)
    depthwise, pointwise = layer.depthwise_kernel, layer.pointwise_kernel
    first = ops.reshape(_value(depthwise, grad), (-1, *depthwise.shape[-2:]))
    second = ops.reshape(_value(pointwise, grad), (*depthwise.shape[-2:], -1))
    middle = ops.einsum("btkc,kcm->btcm", patches, first)
    of_middle = ops.einsum("bto,cmo->btcm", flat, second)
    yield depthwise, terms.product("btkc,btcm->kcm", patches, of_middle, depthwise.shape)
    yield pointwise, terms.product("btcm,bto->cmo", middle, flat, pointwise.shape)
    yield from _bias(layer, grad)


def _transposed(layer: Any, grad: Tensor, inputs: Tensor) -> Terms:
    """It is the adjoint of a convolution from its output to its input."""
    inputs, grad = _channels_last(layer, inputs), _channels_last(layer, grad)
    before = [0] * layer.rank
    for axis, (reach, stride) in enumerate(zip(_reach(layer), layer.strides, strict=True)):
        if layer.padding == "same":
            extra = layer.output_padding
            surplus = reach - (stride if extra is None else reach % 2 + extra[axis])
            before[axis] = max(surplus, 0) // 2
    patches = _patches(layer, grad, inputs, before)
    term = terms.product("btko,bti->koi", patches, _positions(inputs), layer.kernel.shape)
    yield layer.kernel, term
    yield from _bias(layer, grad)


def _channels_last(layer: Any, tensor: Tensor) -> Tensor:
    if layer.data_format == "channels_last":
        return tensor
    return ops.transpose(tensor, (0, *range(2, len(tensor.shape)), 1))


def _split(tensor: Tensor, groups: int) -> Tensor:
    return ops.reshape(tensor, (*ops.shape(tensor)[:-1], groups, tensor.shape[-1] // groups))


def _reach(layer: Any) -> list[int]:
    """How many places the kernel spans along each axis."""
    pairs = zip(layer.kernel_size, layer.dilation_rate, strict=True)
    return [(size - 1) * rate + 1 for size, rate in pairs]


def _patches(layer: Any, wide: Tensor, narrow: Tensor, before: list[int] | None = None) -> Tensor:
    """What the kernel covers of `wide` at each position of `narrow`.

    The result is (examples, positions, kernel entries, channels). `before` is the padding ahead of
    each axis, if not that of a convolution.
    """
    padding, slices = [], []
    for axis, (reach, stride) in enumerate(zip(_reach(layer), layer.strides, strict=True)):
        span = (ops.shape(narrow)[axis + 1] - 1) * stride + 1
        lack = span + reach - 1 - ops.shape(wide)[axis + 1]
        usual = {"valid": 0, "causal": reach - 1, "same": _at_least_zero(lack) // 2}
        ahead = usual[layer.padding] if before is None else before[axis]
        padding.append((ahead, _at_least_zero(lack - ahead)))
        starts = range(0, reach, layer.dilation_rate[axis])
        slices.append([slice(start, start + span, stride) for start in starts])
    if not all(isinstance(size, int) and size == 0 for pair in padding for size in pair):
        wide = ops.pad(wide, [(0, 0), *padding, (0, 0)])
    taps = [wide[(slice(None), *window)] for window in itertools.product(*slices)]
    rows, *positions, _ = ops.shape(taps[0])
    shape = rows, math.prod(positions), len(taps), wide.shape[-1]
    return ops.reshape(ops.stack(taps, axis=len(wide.shape) - 1), shape)


def _at_least_zero(size: Any) -> Any:
    return max(size, 0) if isinstance(size, int) else ops.maximum(size, 0)


# Normalisation


def _normalization(layer: Any, grad: Tensor, *args: Any, **kwargs: Any) -> Terms:
    """Each of these layers gives `scale * normalised + offset`."""
    scale = layer.scale if isinstance(layer, layers.RMSNormalization) else layer.gamma
    offset = getattr(layer, "beta", None)
    axes = [axis % len(grad.shape) for axis in keras.tree.flatten(layer.axis)]
    neutral = [(scale, ops.ones), (offset, ops.zeros)]
    with state.Scope((w, make(w.shape, w.dtype)) for w, make in neutral if w is not None):
        normalised = layer.call(*args, **kwargs)
    if scale is not None:
        yield scale, _summed(grad * tensors.cast(normalised, tensors.dtype_of(grad)), axes, scale)
    if offset is not None:
        yield offset, _summed(grad, axes, offset)


_RULES: dict[type, Rule] = {
    layers.Dense: _dense,
    layers.EinsumDense: _einsum_dense,
    layers.Embedding: _embedding,
    layers.ReversibleEmbedding: _reversible_embedding,
    **dict.fromkeys((layers.Conv1D, layers.Conv2D, layers.Conv3D), _convolution),
    **dict.fromkeys((layers.DepthwiseConv1D, layers.DepthwiseConv2D), _depthwise),
    **dict.fromkeys((layers.SeparableConv1D, layers.SeparableConv2D), _separable),
    **dict.fromkeys(
        (layers.Conv1DTranspose, layers.Conv2DTranspose, layers.Conv3DTranspose), _transposed
    ),
    **dict.fromkeys(
        (
            layers.BatchNormalization,
            layers.GroupNormalization,
            layers.LayerNormalization,
            layers.RMSNormalization,
        ),
        _normalization,
    ),
}
