"""Keeps `torch.compile` out of the passes, whose Python therefore runs anew in each step.

Dynamo cannot follow the scope of a forward pass: it has been seen to lose an added loss there.
"""

import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import keras
import torch

from keras_extgrad.compat import keras as private
from keras_extgrad.compat import torch as private_torch
from keras_extgrad.values import state
from keras_extgrad.values.types import Tensor, Tensors

from .. import interface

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
        return _vmap(function, batch, "error")

    def map_rows(self, function: Callable[[Tensors, Tensor], Tensors], batch: Tensors) -> Tensors:
        def guarded(row: Tensors) -> Tensors:
            with _Guard():
                return function(row, 0)  # The rows draw apart without seeds of their own.

        return _vmap(guarded, batch, "different")

    def for_rows(self, weights: list[keras.Variable]) -> state.Values:
        return [(weight, state.current(weight).detach()) for weight in weights]

    def step_table(self, rows: int, columns: int) -> interface.StepTable:
        with private.isolated():
            return _StepTable(rows, columns)

    # No tensor leaves a transformation of `torch.func`.
    trace_identity = staticmethod(private_torch.transform_level)


def _vmap(function: Callable[[Tensors], Tensors], batch: Tensors, randomness: str) -> Tensors:
    # `vmap` alone records no graph for the passes in `function`. `grad` is there to record one.
    def recording(unused: Tensor, row: Tensors) -> tuple[Tensor, Tensors]:
        with private_torch.allowing_requires_grad(True):
            return unused, function(row)

    recorded = torch.func.grad(recording, has_aux=True)
    mapped = torch.func.vmap(recorded, in_dims=(None, 0), randomness=randomness)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "There is a performance drop")
        return mapped(torch.zeros(()), batch)[1]


def _is_fresh(generator: torch.Generator) -> bool:
    """Whether it has the seed that a `SeedGenerator` has just given out, and so serves one draw."""
    updates = getattr(private.stateless_scope(), "updates", {}).values()
    seeds = (int(value.sum()) - 1 for seed, value in updates if private.is_seed_state(seed))
    return generator.initial_seed() in (seed & 0xFFFFFFFF for seed in seeds)


class _Guard(torch.overrides.TorchFunctionMode):
    """Raises where `vmap` would silently give a row something else than it gets alone."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (generator := kwargs.get("generator")) is not None and not _is_fresh(generator):
            raise RuntimeError("It draws random numbers from a seed that all rows are to share.")
        for given in () if func.__name__ == "__get__" else (*args, *kwargs.values()):
            for value in given if isinstance(given, list | tuple) else [given]:
                if isinstance(value, torch.nn.Parameter) and value.requires_grad:
                    raise RuntimeError("It uses a PyTorch parameter directly.")
        return func(*args, **kwargs)
