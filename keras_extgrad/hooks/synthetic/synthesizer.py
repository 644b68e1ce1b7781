"""The network that `SyntheticGradient` uses unless it is given another."""

import math
from typing import Any

import keras
import numpy as np
from keras import ops

# The norms that an activation and its labels are brought to, at each position.
_ACTIVATION_NORM, _LABEL_NORM = 16.0, 4.0
_MOMENTUM = 0.99


class Synthesizer(keras.Layer):
    """One hidden ReLU layer on standardized inputs, and an output layer that starts at zero.

    On images and sequences it works position by position, and sees each position's neighbours and
    the mean of all. Its first weights come from `random`, so they are the same on every backend,
    and no other layer's random numbers depend on whether it exists.

    Args:
        shape: That of the activation, with the features last.
        label_features: The width of the labels, or 0 for none.
        random: The source of its first weights.
    """

    def __init__(
        self, shape: tuple[Any, ...], label_features: int, random: np.random.Generator
    ) -> None:
        super().__init__(name="synthesizer", dtype=keras.config.floatx())
        features, axes = shape[-1], len(shape) - 2
        hidden = min(max(2 * features, 64), 256) if axes else 256

        def kernel(name: str, *shape: int) -> keras.Variable:
            weight = self.add_weight(shape=(*shape, hidden), initializer="zeros", name=name)
            stddev = 1 / (_ACTIVATION_NORM * math.sqrt(math.prod(shape[:-1])))
            weight.assign(random.normal(0, stddev, weight.shape))
            return weight

        self.of_activation = _Standardize(features, _ACTIVATION_NORM)
        self.kernel = kernel("kernel", *[3] * (axes if axes <= 3 else 0), features)
        self.context_kernel = kernel("context_kernel", features) if axes else None
        if label_features:
            self.of_labels = _Standardize(label_features, _LABEL_NORM)
            self.label_kernel = kernel("label_kernel", label_features)
        self.bias = self.add_weight(shape=(hidden,), initializer="zeros", name="bias")
        self.output_kernel = self.add_weight(
            shape=(hidden, features), initializer="zeros", name="output_kernel"
        )
        self.output_bias = self.add_weight(
            shape=(features,), initializer="zeros", name="output_bias"
        )
        self.built = True

    def call(self, activation: Any, labels: Any = None) -> Any:
        x = self.of_activation(activation)
        if len(self.kernel.shape) > 2:
            hidden = ops.conv(x, self.kernel, padding="same", data_format="channels_last")
        else:
            hidden = ops.matmul(x, self.kernel)
        if self.context_kernel is not None:
            context = ops.mean(x, axis=tuple(range(1, len(x.shape) - 1)), keepdims=True)
            hidden = hidden + ops.matmul(context, self.context_kernel)
        if labels is not None:
            hidden = hidden + ops.matmul(self.of_labels(labels), self.label_kernel)
        return ops.matmul(ops.relu(hidden + self.bias), self.output_kernel) + self.output_bias


class _Standardize(keras.Layer):
    """Centres each feature, and scales them all alike to a root-mean-square `norm`.

    It goes by running means of earlier steps, so a row's result does not depend on the other rows
    of its batch. Before it has seen any, it gives zeros.
    """

    def __init__(self, features: int, norm: float) -> None:
        super().__init__(name="standardize", dtype=keras.config.floatx())
        self.norm = norm
        self.mean, self.square, self.count = (
            self.add_weight(shape=shape, initializer="zeros", trainable=False, name=name)
            for name, shape in (("mean", (features,)), ("square", ()), ("count", ()))
        )
        self.built = True

    def call(self, x: Any) -> Any:
        mean, square, count = map(ops.convert_to_tensor, (self.mean, self.square, self.count))
        # The first few rows, if the batches are tiny, say little about the spread.
        floor = square * ops.maximum(ops.exp(-count), 1e-4)
        variance = ops.maximum(square - ops.sum(ops.square(mean)), floor)
        result = (x - mean) * ops.divide_no_nan(self.norm, ops.sqrt(variance))

        rate = ops.maximum(1 / (count + 1), 1 - _MOMENTUM)
        rows = ops.reshape(x, (-1, x.shape[-1]))
        self.mean.assign(mean + rate * (ops.mean(rows, axis=0) - mean))
        self.square.assign(square + rate * (ops.mean(ops.sum(ops.square(rows), axis=1)) - square))
        self.count.assign(count + 1)
        return result
