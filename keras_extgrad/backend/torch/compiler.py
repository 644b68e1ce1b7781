"""Keeps `torch.compile` out of the passes, whose Python therefore runs anew in each step.

Dynamo cannot follow the scope of a forward pass: it has been seen to lose an added loss there.
"""

import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch._functorch.eager_transforms import enable_inplace_requires_grad

from keras_extgrad import private
from keras_extgrad.values.types import Tensor, Tensors

from .. import interface
from .nodes import transform_level

_Function = TypeVar("_Function", bound=Callable[..., Any])


class _StepTable(interface.StepTable):
    def _set_row(self, variable: torch.Tensor, row: Tensor, value: Tensor) -> None:
        # With a tensor as an index, the host would wait for the device to read it.
        variable.index_copy_(0, row[None].to(variable.device).long(), value[None].to(variable))


class Compiler(interface.Compiler):
    vectorizes = True

    def opaque(self, function: _Function) -> _Function:
        return torch.compiler.disable(function)

    plain = opaque

    def vectorize(self, function: Callable[[Tensors], Tensors], batch: Tensors) -> Tensors:
        # `vmap` alone records no graph for the passes in `function`. `grad` is there to record one.
        def recording(unused: Tensor, row: Tensors) -> tuple[Tensor, Tensors]:
            with enable_inplace_requires_grad(True):
                return unused, function(row)

        mapped = torch.func.vmap(torch.func.grad(recording, has_aux=True), in_dims=(None, 0))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a performance drop")
            return mapped(torch.zeros(()), batch)[1]

    def step_table(self, rows: int, columns: int) -> interface.StepTable:
        with private.isolated():
            return _StepTable(rows, columns)

    def trace_identity(self) -> Any:
        return transform_level()  # No tensor leaves a transformation of `torch.func`.
