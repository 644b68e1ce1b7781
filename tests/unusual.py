"""Layers that stock Keras trains, and that break the easy assumptions about a forward pass."""

import keras
from keras import layers, ops

register = keras.saving.register_keras_serializable("tests")


class Keeping(keras.Layer):
    """A layer whose output has the shape and the mask of its input."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.supports_masking = True

    def compute_output_shape(self, shape):
        return shape


class Square(Keeping):
    """A base for layers with one square kernel."""

    def build(self, shape):
        self.kernel = self.add_weight((shape[-1], shape[-1]), name="kernel")

    def project(self, x):
        return ops.tanh(ops.matmul(x, self.kernel))


@register
class Shrinking(Square):
    """Reads its kernel, assigns it, and reads it again."""

    def call(self, x, training=False):
        before = ops.sum(ops.copy(self.kernel))
        if training:
            self.kernel.assign(0.9 * ops.cast(self.kernel, self.variable_dtype))
        return self.project(x) + 0.1 * before


@register
class Centring(Keeping):
    """Subtracts a running mean that it has just updated."""

    def build(self, shape):
        self.mean = self.add_weight(shape[-1:], "zeros", trainable=False, autocast=False)

    def call(self, x, training=False):
        if training:
            seen = ops.mean(ops.reshape(ops.cast(x, self.mean.dtype), (-1, x.shape[-1])), axis=0)
            self.mean.assign(0.5 * self.mean + 0.5 * seen)
        return x - ops.cast(self.mean, x.dtype)


@register
class Force(Square):
    """Adds the derivative of an energy, by `ops.grad`."""

    def call(self, x):
        return x + ops.grad(lambda x: ops.sum(self.project(x) ** 2))(x)


@register
class NativeForce(Square):
    """The same, by the backend's own means."""

    def call(self, x):
        backend = keras.config.backend()
        if backend == "jax":
            import jax

            return x + jax.grad(lambda x: ops.sum(self.project(x) ** 2))(x)
        if backend == "tensorflow":
            import tensorflow as tf

            with tf.GradientTape() as tape:
                tape.watch(x)
                energy = ops.sum(self.project(x) ** 2)
            return x + tape.gradient(energy, x)
        import torch

        with torch.enable_grad():
            z = x if x.requires_grad else x.detach().requires_grad_()
            return x + torch.autograd.grad(ops.sum(self.project(z) ** 2), z, create_graph=True)[0]


@register
class Rematerialized(Square):
    def call(self, x):
        return keras.remat(self.project)(x)


@register
class Compiled(Square):
    """Has a method that is a `tf.function`, on TensorFlow."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        if keras.config.backend() == "tensorflow":
            import tensorflow as tf

            vars(self)["project"] = tf.function(self.project)

    def call(self, x):
        return self.project(x)


@register
class ToComplex(Keeping):
    def call(self, x):
        x = ops.cast(x, "float32")
        return ops.view_as_complex(ops.stack([x, ops.sin(x)], axis=-1))

    def compute_output_spec(self, x):
        return keras.KerasTensor(x.shape, "complex64")


@register
class FromComplex(Keeping):
    def call(self, z):
        return ops.cast(ops.real(z * z) + 2 * ops.imag(z), self.compute_dtype)

    def compute_output_spec(self, z):
        return keras.KerasTensor(z.shape, self.compute_dtype)


@register
class ToRagged(keras.Layer):
    """Keeps the entries of each row that are above -0.5."""

    def call(self, x):
        import tensorflow as tf

        return tf.ragged.boolean_mask(x, x > -0.5)

    def compute_output_spec(self, x):
        return keras.KerasTensor((x.shape[0], None), x.dtype, ragged=True, ragged_rank=1)


@register
class FromRagged(keras.Layer):
    def __init__(self, width, **kwargs):
        super().__init__(**kwargs)
        self.width = width

    def call(self, x):
        squares = x.with_flat_values(x.flat_values + x.flat_values**2)
        return squares.to_tensor(shape=(None, self.width))

    def compute_output_spec(self, x):
        return keras.KerasTensor((x.shape[0], self.width), x.dtype)


@register
class DropTokens(keras.Layer):
    """Turns every odd token into padding, in training only."""

    def call(self, tokens, training=False):
        return ops.where(tokens % 2 == 1, 0, tokens) if training else tokens

    def compute_output_spec(self, tokens, training=False):
        return keras.KerasTensor(tokens.shape, tokens.dtype)


def tied_to(dense):
    """A layer that reads the kernel of `dense`, a square one, and does not hold it."""
    return layers.Lambda(lambda x: ops.matmul(x, ops.transpose(ops.cast(dense.kernel, x.dtype))))
