"""Keeps `torch.compile` out of the passes, whose Python therefore runs anew in each step.

Dynamo cannot follow the scope of a forward pass: it has been seen to lose an added loss there.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from keras_extgrad import private
from keras_extgrad.values.types import Tensor

from .. import interface
from .nodes import transform_level

_Function = TypeVar("_Function", bound=Callable[..., Any])


class _StepTable(interface.StepTable):
    def _set_row(self, variable: torch.Tensor, row: Tensor, value: Tensor) -> None:
        # With a tensor as an index, the host would wait for the device to read it.
        variable.index_copy_(0, row[None].to(variable.device).long(), value[None].to(variable))


class Compiler(interface.Compiler):
    def opaque(self, function: _Function) -> _Function:
        return torch.compiler.disable(function)

    plain = opaque

    def step_table(self, rows: int, columns: int) -> interface.StepTable:
        with private.isolated():
            return _StepTable(rows, columns)

    def trace_identity(self) -> Any:
        return transform_level()  # No tensor leaves a transformation of `torch.func`.
