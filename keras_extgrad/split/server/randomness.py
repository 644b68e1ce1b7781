"""The random generators that a server has drawn from, whose states its checkpoints hold."""

import contextlib
import functools
import pickle
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np


class Generator(NamedTuple):
    """Reads and writes a generator's state, as a tree of arrays and numbers."""

    get: Callable[[], Any]
    set: Callable[[Any], None]


PYTHON_AND_NUMPY = {
    "python": Generator(random.getstate, random.setstate),
    "numpy": Generator(functools.partial(np.random.get_state, legacy=False), np.random.set_state),
}


def of_torch(devices: Iterable[Any]) -> dict[str, Generator]:
    """PyTorch's global generators on the CPU and on `devices`."""
    import torch

    from keras_extgrad import pytorch

    def on(device: torch.device) -> Generator:
        return Generator(
            lambda: pytorch.get_state(device).numpy(),
            lambda state: pytorch.set_state(device, torch.from_numpy(state)),
        )

    return {f"torch {d}": on(d) for d in {pytorch.CPU, *devices} if pytorch.can_rewind(d)}


def of_numpy(generator: np.random.Generator) -> Generator:
    bits = generator.bit_generator
    return Generator(lambda: bits.state, functools.partial(setattr, bits, "state"))


class Randomness:
    """Global generators serve the whole process, so one that no request moves is left alone."""

    def __init__(self, generators: dict[str, Generator]) -> None:
        self._generators = generators
        self._used: set[str] = set()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """A context in which a generator that moves counts as the server's."""
        before = {name: self._bytes(name) for name in self._generators.keys() - self._used}
        try:
            yield
        finally:
            self._used.update(name for name in before if self._bytes(name) != before[name])

    def state(self) -> dict[str, Any]:
        return {name: self._generators[name].get() for name in sorted(self._used)}

    def load(self, state: dict[str, Any]) -> None:
        for name in state.keys() & self._generators.keys():  # The model may have changed devices.
            self._generators[name].set(state[name])
            self._used.add(name)

    def _bytes(self, name: str) -> bytes:
        return pickle.dumps(self._generators[name].get())  # Only to compare trees of arrays.
