"""Hooks that hold layers. The files `tests/stored/format_1_learners.*` were saved with these."""

import keras
from keras import layers, ops

import keras_extgrad as kx


@keras.saving.register_keras_serializable("tests")
class Remember(kx.GradientHook):
    """Holds something and changes nothing, as a hook for pruning or a logit lens would."""

    def __init__(self, held, **kwargs):
        super().__init__(**kwargs)
        self.held = held

    def on_activation(self, activation, ctx):
        return None


@keras.saving.register_keras_serializable("tests")
class Head(kx.GradientHook):
    """Adds the error of a linear head of its own."""

    def build(self, shapes):
        self.head = layers.Dense(1, kernel_initializer="ones", name="head")
        self.head.build(*shapes.values())

    def on_activation(self, activation, ctx):
        if ctx.y is not None:
            self.add_loss(ops.mean(ops.square(self.head(activation) - ctx.y)))


def model_with_both():
    keras.utils.set_random_seed(0)
    stack = [layers.Dense(size, "tanh", name=f"d{size}") for size in (4, 2, 1)]
    net = keras.Sequential([keras.Input((3,)), *stack], name="net")
    model = kx.ExtGradModel(net, hooks=[Remember(stack[1]), Head(at="d4")])
    model.compile(keras.optimizers.Adam(0.1), "mse")
    return model
