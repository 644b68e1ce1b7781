"""Repeats what PyTorch's global generators gave, as Keras's unseeded Dropout draws from them."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch

from keras_extgrad import pytorch
from keras_extgrad.compat import torch as private_torch
from keras_extgrad.values.types import Tensor


def random_state() -> Callable[[], AbstractContextManager[Any]]:
    return functools.partial(pytorch.drawing_from, states())


def states() -> dict[torch.device, Tensor]:
    # Asking CUDA for a state would start it, also for a model on the CPU.
    started = [d for d in pytorch.accelerators() if d.type != "cuda" or torch.cuda.is_initialized()]
    devices = pytorch.CPU, *filter(pytorch.can_rewind, started)
    return {device: pytorch.get_state(device) for device in devices}


class Draws:
    """The random operations of one pass, each by the state of the generator that it started from.

    Other threads draw from the global generator too, so rewinding that would not repeat the pass.
    Each operation gets a generator of its own instead, which starts as a copy of the global one.
    """

    def __init__(self, subject: str) -> None:
        self._subject, self._draws = subject, list[_Draw]()

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        # Inside another pass, these draws are a run of that pass's.
        mode = _thread.mode or _Mode([], repeats=False)
        start = mode.position
        with contextlib.nullcontext() if mode is _thread.mode else mode.running():
            yield
        self._draws = mode.draws[start : mode.position]

    @contextlib.contextmanager
    def repeating(self) -> Iterator[None]:
        with (mode := _Mode(self._draws, repeats=True)).running():
            yield
        if mode.position != len(self._draws):
            raise ValueError(
                f"{self._subject} drew random numbers {len(self._draws)} times, and "
                f"{mode.position} times when it was recomputed, which would give wrong gradients. "
                "Make it do the same in every call, or leave out `recompute`."
            )

    @property
    def can_repeat(self) -> bool:
        """A `torch.utils.checkpoint` repeats its own draws, from the global generator."""
        return not any(draw.in_checkpoint or draw.state is None for draw in self._draws)

    def undo(self) -> None:
        if _thread.mode is not None:
            _thread.mode.step_back(len(self._draws))
        for draw in reversed(self._draws) if not getattr(_thread.mode, "repeats", False) else ():
            if draw.state is not None:
                pytorch.set_state(draw.device, draw.state)


class _Draw:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.state = pytorch.get_state(device) if pytorch.can_rewind(device) else None
        self.in_checkpoint = private_torch.has_saved_tensor_hooks()


class _Mode(private_torch.DispatchMode):
    def __init__(self, draws: list[_Draw], *, repeats: bool) -> None:
        super().__init__()
        self.draws, self.repeats, self.position = draws, repeats, 0

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        outer, _thread.mode = _thread.mode, self
        try:
            with self if self.draws or not self.repeats else contextlib.nullcontext():
                yield
        finally:
            _thread.mode = outer

    def step_back(self, count: int) -> None:
        self.position -= count
        if not self.repeats:
            del self.draws[self.position :]

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded not in op.tags:
            return op(*args, **kwargs)
        given = [*args, *kwargs.values()]
        devices = (value.device for value in given if isinstance(value, torch.Tensor))
        device = kwargs.get("device") or next(devices, torch.get_default_device())
        if device.type == "meta" or any(isinstance(value, torch.Generator) for value in given):
            return op(*args, **kwargs)
        if not self.repeats:
            self.draws.append(_Draw(device))
        state = self.draws[min(self.position, len(self.draws) - 1)].state
        self.position += 1
        if state is None:
            return op(*args, **kwargs)
        result, state = _from_state(op, args, kwargs, device, state)
        if not self.repeats:
            pytorch.set_state(device, state)
        return result


def _from_state(op: Any, args: Any, kwargs: Any, device: torch.device, state: Tensor) -> Any:
    """The result of a random operation, and the state that it leaves."""
    if device.type in ("cpu", "cuda") and private_torch.takes_generator(op.overloadpacket):
        generator = torch.Generator(device).set_state(state)
        result = op.overloadpacket(*args, **{**kwargs, "generator": generator})
        return result, generator.get_state()
    # Fused kernels, and some devices, know only the global generator.
    with _lock, pytorch.drawing_from({device: state}):
        return op(*args, **kwargs), pytorch.get_state(device)


class _Thread(threading.local):
    mode: _Mode | None = None


_thread, _lock = _Thread(), threading.RLock()
