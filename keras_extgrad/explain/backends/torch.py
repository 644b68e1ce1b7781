"""Guides the kernels that are the derivatives of ReLU and ReLU6."""

from contextlib import AbstractContextManager
from typing import Any

import torch

from keras_extgrad.compat.torch import DispatchMode

from . import base


class _Guiding(DispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self._guide: Any = base.guide.get()  # A device's backward pass has a thread of its own.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_relu6 = func is torch.ops.aten.hardtanh_backward.default and tuple(args[2:]) == (0, 6)
        if is_relu6 or func is torch.ops.aten.threshold_backward.default:
            args = self._guide.gradient(args[0]), *args[1:]
        return func(*args, **kwargs or {})


class Relus(base.Relus):
    def guided(self) -> AbstractContextManager[Any]:
        return _Guiding()
