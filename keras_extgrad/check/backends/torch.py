"""Lets any leaf tensor that requires a gradient be checked."""

from typing import Any

import keras
import torch

from keras_extgrad.compat import keras as private

from . import base


class Variables(base.Variables):
    def as_variable(self, value: Any) -> keras.Variable | None:
        is_variable = isinstance(value, torch.Tensor) and value.is_leaf and value.requires_grad
        return private.variable_around(value, "parameter") if is_variable else None
