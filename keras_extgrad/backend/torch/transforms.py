"""Takes values out of `torch.func`'s transformations and of batched backward passes."""

import contextlib
from typing import Any

from keras_extgrad.compat import torch as private_torch
from keras_extgrad.values.types import Tensor

is_wrapped = private_torch.is_wrapped


def outside() -> contextlib.AbstractContextManager[Any]:
    """A context in which no transformation wraps the tensors that are made."""
    is_inside = private_torch.transform_level() is not None
    return private_torch.without_transforms() if is_inside else contextlib.nullcontext()


def unwrapped(value: Tensor) -> Tensor:
    """An ordinary tensor, with a first axis for all that `vmap` has run side by side."""
    shape = value.shape
    with outside():
        inner, axes = private_torch.unwrap(value)
        return inner.detach().movedim(axes, list(range(-len(axes), 0))).reshape(-1, *shape)
