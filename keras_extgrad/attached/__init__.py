"""Hooks on a model whose backward pass and update are someone else's code."""

# Importing these registers their wrappers with `compat/patches.py`, ahead of any trigger.
from keras_extgrad.attached import fitting, optimizers

__all__ = ["fitting", "optimizers"]
