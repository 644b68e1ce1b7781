"""Holds back changes to PyTorch's own state: its global generators, and its modules' buffers."""

import contextlib
import zlib
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

import torch

from keras_extgrad import pytorch

from . import randomness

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
            if not is_same(new := _read(place), old):
                changes.append(Change(place, old, new.detach().clone()))
                _write(place, old)


def commit(changes: list[Change]) -> None:
    """Makes the changes of passes that found the state as it is now."""
    due: dict[Place, list[torch.Tensor]] = {}
    for place, before, after in changes:
        if is_same(_read(place), before):
            due.setdefault(place, []).append(after)
    for place, values in due.items():
        _write(place, _merged(place, values))


def _merged(place: Place, values: list[torch.Tensor]) -> torch.Tensor:
    if all(is_same(value, values[0]) for value in values):
        return values[0]
    if isinstance(place, torch.device):
        # No one can tell which of two states is the later, so the generator starts a new stream.
        with pytorch.seeded(zlib.crc32(torch.cat(values).numpy().tobytes()), place):
            return pytorch.get_state(place)
    stacked = torch.stack(values)
    return stacked.mean(0) if stacked.is_floating_point() else stacked.amax(0)


def is_same(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.shape == b.shape and torch.equal(a, b)


def _read(place: Place) -> torch.Tensor:
    return pytorch.get_state(place) if isinstance(place, torch.device) else getattr(*place)


def _write(place: Place, value: torch.Tensor) -> None:
    if isinstance(place, torch.device):
        pytorch.set_state(place, value)
    else:
        getattr(*place).data = value.clone()
