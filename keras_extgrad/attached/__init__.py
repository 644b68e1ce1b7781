"""Hooks on a model whose backward pass and update are someone else's code."""

# Each has wrappers for `compat/patches.py`.
from keras_extgrad.attached import fitting, optimizers

__all__ = ["fitting", "optimizers"]
