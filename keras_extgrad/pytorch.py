"""Runs PyTorch code alike on the CPU and on any accelerator. It imports nothing of Keras."""

import contextlib
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import torch

CPU = torch.device("cpu")

_flags = threading.RLock()


def grad(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
    """`torch.autograd.grad`, in the calling thread.

    An accelerator's backward passes otherwise share one thread, which has none of the caller's
    state, and in which a client would wait for ever for a server in the same process.
    """
    with torch.autograd.set_multithreading_enabled(False):
        return torch.autograd.grad(*args, **kwargs)


def accelerators() -> list[torch.device]:
    kind = torch.accelerator.current_accelerator(check_available=True)
    count = 0 if kind is None else torch.get_device_module(kind).device_count()
    return [torch.device(kind.type, index) for index in range(count) if kind]


def get_state(device: torch.device) -> torch.Tensor:
    """That of the device's global generator."""
    if device.type == "cpu":
        return torch.get_rng_state()
    return torch.get_device_module(device).get_rng_state(device)


def set_state(device: torch.device, state: torch.Tensor) -> None:
    if device.type == "cpu":
        return torch.set_rng_state(state)
    return torch.get_device_module(device).set_rng_state(state, device)


@contextlib.contextmanager
def drawing_from(states: dict[torch.device, torch.Tensor]) -> Iterator[None]:
    """A context in which global generators start from `states`, and after which they go on."""
    before = {device: get_state(device) for device in states}
    try:
        for device, state in states.items():
            set_state(device, state)
        yield
    finally:
        for device, state in before.items():
            set_state(device, state)


def seeded(seed: int, device: torch.device) -> contextlib.AbstractContextManager[None]:
    """A context in which the random numbers of the CPU and of `device` follow from `seed`."""
    devices = {CPU, device}
    return drawing_from({d: torch.Generator(d).manual_seed(seed).get_state() for d in devices})


@contextlib.contextmanager
def differentiable(modules: Iterable[torch.nn.Module]) -> Iterator[None]:
    """The context of a forward pass with `modules` in eval mode, which a backward pass follows.

    cuDNN's recurrent layers have none in that mode, so PyTorch's own kernels stand in.
    """
    if not any(isinstance(module, torch.nn.RNNBase) for module in modules):
        yield
        return
    with _flags, _assigned([(torch.backends.cudnn, "enabled", False)]):
        yield


def full_precision() -> contextlib.AbstractContextManager[None]:
    """A context in which no float32 operation rounds its inputs, as TF32 does."""
    backends: Any = torch.backends
    kernels = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]
    kernels += [backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn]
    return _assigned([(kernel, "fp32_precision", "ieee") for kernel in kernels])


@contextlib.contextmanager
def _assigned(settings: list[tuple[Any, str, Any]]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for holder, name, value in settings:
            stack.callback(setattr, holder, name, getattr(holder, name))
            setattr(holder, name, value)
        yield
