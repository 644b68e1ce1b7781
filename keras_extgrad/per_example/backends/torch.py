"""Runs the rows side by side with `vmap`, and undoes writes to PyTorch's tensors and modules."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import keras
import torch

from keras_extgrad.backend.torch import transforms
from keras_extgrad.backend.torch.nodes import version
from keras_extgrad.backend.torch.outside import is_same
from keras_extgrad.compat import keras as private
from keras_extgrad.compat import torch as private_torch
from keras_extgrad.values import state
from keras_extgrad.values.types import Native, Tensor, Tensors

from . import base

# A larger tensor is watched by its version alone, which saves the memory of a second model.
_MOST_COPIED = 2**20


class Rows(base.Rows):
    vectorizes = True

    def vectorize(self, function: Callable[[Tensors], Tensors], batch: Tensors) -> Tensors:
        return _vmap(function, batch, "error")

    def map_rows(self, function: Callable[[Tensors, Any], Tensors], batch: Tensors) -> Tensors:
        def guarded(row: Tensors) -> Tensors:
            with _Guard():
                return function(row, 0)  # The rows draw apart without seeds of their own.

        return _vmap(guarded, batch, "different")

    def for_rows(self, weights: list[keras.Variable]) -> state.Values:
        current: Callable[[keras.Variable], Native] = state.current
        return [(weight, current(weight).detach()) for weight in weights]

    def holds_state(self, value: Any) -> bool:
        is_module = isinstance(value, torch.nn.Module) and not isinstance(value, keras.Layer)
        return is_module or isinstance(value, torch.Tensor)

    def restoring(
        self, model: keras.Model, held: list[tuple[str, Any]]
    ) -> AbstractContextManager[list[str]]:
        layers = model, *private.sublayers(model, recursive=True)
        return _restored([*held, *((layer.name, layer) for layer in layers)])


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


@contextlib.contextmanager
def _restored(held: list[tuple[str, Any]]) -> Iterator[list[str]]:
    """`Rows.restoring`, for tensors and modules."""
    tables = {id(table): (name, table) for pair in held for name, table in _tables(*pair)}
    slots = [(name, table, _tensors_in(table)) for name, table in tables.values()]
    named = [(f"{name}/{key}", value) for name, _, old in slots for key, value in old.items()]
    named += [pair for pair in held if isinstance(pair[1], torch.Tensor)]
    # A write through `.data`, or by a kernel for statistics, leaves the version as it was.
    saved = {
        id(x): (name, x, version(x), x.detach().clone() if x.numel() <= _MOST_COPIED else None)
        for name, x in named
        if not (transforms.is_wrapped(x) or x.is_meta) and x.layout == torch.strided
    }
    written: list[str] = []
    try:
        yield written
    finally:
        for name, table, old in slots:
            for key, value in _tensors_in(table).items():
                if value is not old.get(key):
                    written.append(f"{name}/{key}")
                    table[key] = old.get(key)
        for name, tensor, then, copy in saved.values():
            if version(tensor) != then if copy is None else not _has_same_bits(tensor, copy):
                written.append(name)
                tensor.data = tensor.data if copy is None else copy


def _tables(name: str, holder: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    """The dicts in which a module keeps its tensors. Of a Keras layer, only the buffers count."""
    if isinstance(holder, torch.nn.Module):
        is_layer = isinstance(holder, keras.Layer)
        own = [] if is_layer else [private_torch.parameter_table(holder), vars(holder)]
        yield from ((name, table) for table in (private_torch.buffer_table(holder), *own))
        for key, part in holder.named_children():
            if not isinstance(part, keras.Layer | torch.nn.ParameterDict):
                yield from _tables(f"{name}/{key}", part)


def _tensors_in(table: dict[str, Any]) -> dict[str, torch.Tensor]:
    return {key: value for key, value in table.items() if isinstance(value, torch.Tensor)}


def _has_same_bits(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Unlike `torch.equal`, it takes NaN for itself."""
    return is_same(a, b) or (a.shape == b.shape and torch.allclose(a, b, 0, 0, equal_nan=True))
