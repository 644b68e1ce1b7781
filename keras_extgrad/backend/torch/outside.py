"""Holds back changes to PyTorch's own state: its global generators, and its modules' buffers."""

import contextlib
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

import keras
import torch

from keras_extgrad import pytorch
from keras_extgrad.compat import torch as private_torch

from . import randomness, transforms
from .values import version

# A larger tensor is watched by its version alone, which saves the memory of a second model.
_MOST_COPIED = 2**20

# A generator, by its device, or a buffer, by its module and its name.
Place: TypeAlias = torch.device | tuple[torch.nn.Module, str]


class Change(NamedTuple):
    """What one pass has made of the state in one place."""

    place: Place
    before: torch.Tensor
    after: torch.Tensor


@contextlib.contextmanager
def withheld(modules: list[torch.nn.Module]) -> Iterator[list[Change]]:
    """A context at whose end the state is put back, and the list gets what had changed."""
    places = [(m, name) for m in modules for name, _ in m.named_buffers(recurse=False)]
    before = {place: getattr(*place).clone() for place in places} | randomness.states()
    changes: list[Change] = []
    try:
        yield changes
    finally:
        for place, old in before.items():
            if not _is_same(new := _read(place), old):
                changes.append(Change(place, old, new.detach().clone()))
                _write(place, old)


@contextlib.contextmanager
def restored(held: list[tuple[str, Any]]) -> Iterator[list[str]]:
    """`Autodiff.restoring`, for tensors and modules."""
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
    return _is_same(a, b) or (a.shape == b.shape and torch.allclose(a, b, 0, 0, equal_nan=True))


def commit(changes: list[Change]) -> None:
    """Makes the changes of passes that found the state as it is now."""
    due: dict[Place, list[torch.Tensor]] = {}
    for place, before, after in changes:
        if _is_same(_read(place), before):
            due.setdefault(place, []).append(after)
    for place, values in due.items():
        _write(place, _merged(place, values))


def _merged(place: Place, values: list[torch.Tensor]) -> torch.Tensor:
    if all(_is_same(value, values[0]) for value in values):
        return values[0]
    if isinstance(place, torch.device):
        # No one can tell which of two states is the later, so the generator starts a new stream.
        with pytorch.seeded(zlib.crc32(torch.cat(values).numpy().tobytes()), place):
            return pytorch.get_state(place)
    stacked = torch.stack(values)
    return stacked.mean(0) if stacked.is_floating_point() else stacked.amax(0)


def _is_same(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.shape == b.shape and torch.equal(a, b)


def _read(place: Place) -> torch.Tensor:
    return pytorch.get_state(place) if isinstance(place, torch.device) else getattr(*place)


def _write(place: Place, value: torch.Tensor) -> None:
    if isinstance(place, torch.device):
        pytorch.set_state(place, value)
    else:
        getattr(*place).data = value.clone()
