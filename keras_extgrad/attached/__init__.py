"""Hooks on a model whose backward pass and update are someone else's code."""

# Each wraps a part of Keras, which then works as before for any model without attached hooks.
from keras_extgrad.attached import fitting, optimizers

__all__ = ["fitting", "optimizers"]
