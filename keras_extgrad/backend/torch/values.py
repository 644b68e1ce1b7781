"""Tensors that can be written to in place."""

from typing import Any

import torch

from keras_extgrad.values.types import Tensor

from .. import interface


def version(value: Any) -> int:
    return value._version if isinstance(value, torch.Tensor) and not value.is_inference() else -1


class Values(interface.Values):
    writes_in_place = True

    # Every step needs the first three, and Keras's versions take many times as long.

    def is_differentiable(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex())

    def scalar(self, value: Any) -> Tensor:
        return torch.scalar_tensor(value, dtype=torch.float32)

    def ones_like(self, tensor: Tensor) -> Tensor:
        return torch.ones_like(tensor)

    def hold(self, value: Tensor, *, copy: bool) -> Tensor:
        return value.detach().clone() if copy else value

    def copy(self, value: Any) -> Any:
        return value.clone() if isinstance(value, torch.Tensor) else value

    def version(self, value: Any) -> int:
        return version(value)
