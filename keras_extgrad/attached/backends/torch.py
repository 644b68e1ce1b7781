"""Attached hooks on PyTorch: under `torch.func`, `torch.optim` and `torch.distributed`."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import distributed

from keras_extgrad.backend.torch import transforms
from keras_extgrad.backend.torch.replicas import is_sharded
from keras_extgrad.values.types import Native, Tensor

from . import base, torch_optimizers


class Attaching(base.Attaching):
    _subscription = torch_optimizers.Subscription()

    def join_instances(self, value: Tensor, *, rows: bool) -> Tensor:
        if not transforms.is_wrapped(value):
            return value
        instances: Native = transforms.unwrapped(value)
        with transforms.outside():
            return instances.flatten(0, 1) if rows else instances.sum(0, dtype=instances.dtype)

    def untransformed(self) -> AbstractContextManager[Any]:
        return transforms.outside()

    def averages_gradients(self) -> bool:
        is_one_of_many = distributed.is_initialized() and distributed.get_world_size() > 1
        return is_one_of_many and not is_sharded()

    def is_own_optimizer(self, value: Any) -> bool:
        return isinstance(value, torch.optim.Optimizer)

    def steps_taken(self, optimizer: Any) -> int:
        return torch_optimizers.steps_taken(optimizer)

    def listen(self, listener: base.Listener | None) -> None:
        self._subscription.stop() if listener is None else self._subscription.start(listener)
