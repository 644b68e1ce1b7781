"""Takes values out of `torch.func`'s transformations and of batched backward passes."""

import contextlib
from typing import Any

import torch
from torch._C import _functorch
from torch._functorch import pyfunctorch

from keras_extgrad.values.types import Tensor


def outside() -> contextlib.AbstractContextManager[Any]:
    """A context in which no transformation wraps the tensors that are made."""
    is_inside = _functorch.maybe_current_level() is not None
    return (
        pyfunctorch.temporarily_clear_interpreter_stack() if is_inside else contextlib.nullcontext()
    )


def is_wrapped(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and (
        _functorch.is_functorch_wrapped_tensor(value) or _functorch.is_legacy_batchedtensor(value)
    )


def unwrapped(value: Tensor) -> Tensor:
    """An ordinary tensor, with a first axis for all that `vmap` has run side by side."""
    shape, axes = value.shape, list(range(value.ndim))
    with outside():
        while _functorch.is_functorch_wrapped_tensor(value):
            if _functorch.is_batchedtensor(value):
                mapped = _functorch.maybe_get_bdim(value)
                axes = [axis + (axis >= mapped) for axis in axes]
            value = _functorch.get_unwrapped(value)
        if _functorch.is_legacy_batchedtensor(value):  # That of `is_grads_batched=True`.
            value, axes = torch._remove_batch_dim(value, 1, 1, 0), [axis + 1 for axis in axes]
        ordered = value.detach().movedim(axes, list(range(-len(axes), 0)))
        return ordered.reshape(-1, *shape)
