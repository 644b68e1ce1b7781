"""Keeps `torch.compile` out of the passes, whose Python therefore runs anew in each step.

Dynamo cannot follow the scope of a forward pass: it has been seen to lose an added loss there.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from keras_extgrad.compat import torch as private_torch

from .. import interface

_Function = TypeVar("_Function", bound=Callable[..., Any])


class Compiler(interface.Compiler):
    def opaque(self, function: _Function) -> _Function:
        return torch.compiler.disable(function)

    plain = opaque

    # No tensor leaves a transformation of `torch.func`.
    trace_identity = staticmethod(private_torch.transform_level)
