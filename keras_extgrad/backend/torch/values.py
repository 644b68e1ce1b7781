"""Tensors that can be written to in place."""

import functools
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from keras_extgrad.compat import keras as private
from keras_extgrad.values.types import Native, Tensor, Tensors

from .. import interface
from .nodes import version

_device = functools.cache(torch.device)


class Values(interface.Values):
    writes_in_place = are_all_dense = True

    def here(self, value: Native, like: Native | None = None) -> Native:
        if not isinstance(value, torch.Tensor):
            return value
        device = _device(private.torch_device()) if like is None else like.device
        return value if value.device == device else value.to(device)

    def is_on_host(self, tensor: Native) -> bool:
        return tensor.is_cpu

    def fetch(self, scalars: list[Native]) -> Tensors:
        away = [x for x in scalars if torch.is_tensor(x) and not x.is_cpu and not x.ndim]
        away = [x for x in away if x.dtype in (torch.float32, torch.bool)]
        if not away:
            return scalars
        values = torch.stack([x.detach().to(away[0].device, torch.float32) for x in away]).cpu()
        fetched = {id(x): value.to(x.dtype) for x, value in zip(away, values, strict=True)}
        return [fetched.get(id(x), x) for x in scalars]

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        return a + self.here(b, a)

    def take_rows(self, tensor: Native, start: Any, stop: Any) -> Tensor:
        rows = tensor[start:stop]
        if not isinstance(tensor, DTensor):
            return rows
        # A slice gives every process all its rows, and each would then do the others' work too.
        mesh, placements = tensor.device_mesh, list(rows.placements)
        for axis, placement in enumerate(tensor.placements):
            if placement.is_shard(0) and len(rows) % mesh.size(axis) == 0:
                placements[axis] = placement
        return rows.redistribute(mesh, placements)

    def hold(self, value: Native, *, copy: bool) -> Tensor:
        return value.detach().clone() if copy else value

    def copy(self, value: Any) -> Any:
        is_tensor = isinstance(value, torch.Tensor)
        return value.to(private.torch_device(), copy=True) if is_tensor else value

    def version(self, value: Any) -> int:
        return version(value)
