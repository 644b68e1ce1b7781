"""Runs PyTorch code alike on the CPU and on any accelerator. It imports nothing of Keras."""

import contextlib
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import torch

CPU = torch.device("cpu")

# One entry for each pass that has cuDNN off. The last to end puts back what the first has found.
_lock, _cudnn_before = threading.Lock(), list[bool]()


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


def can_rewind(device: torch.device) -> bool:
    """A plug-in's device need not give its generator's state."""
    return device.type == "cpu" or hasattr(torch.get_device_module(device), "get_rng_state")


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


@contextlib.contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """A context in which the random numbers of the CPU and of `device` follow from `seed`."""
    devices = set(filter(can_rewind, (CPU, device)))
    with drawing_from({device: get_state(device) for device in devices}):
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(seed)
        elif devices != {CPU}:
            torch.get_device_module(device).manual_seed(seed)
        yield


@contextlib.contextmanager
def differentiable(modules: Iterable[torch.nn.Module]) -> Iterator[None]:
    """The context of a forward pass with `modules` in eval mode, which a backward pass follows.

    cuDNN's recurrent layers have none in that mode, so PyTorch's own kernels stand in.
    """
    if not any(isinstance(module, torch.nn.RNNBase) for module in modules):
        yield
        return
    with _lock:
        _cudnn_before.append(torch.backends.cudnn.enabled)
        torch.backends.cudnn.enabled = False
    try:
        yield
    finally:
        with _lock:
            torch.backends.cudnn.enabled = _cudnn_before.pop()


@contextlib.contextmanager
def full_precision() -> Iterator[None]:
    """A context in which no float32 operation rounds its inputs, as TF32 does."""
    backends: Any = torch.backends
    kernels = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]
    kernels += [backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn]
    with contextlib.ExitStack() as stack:
        for kernel in kernels:
            stack.callback(setattr, kernel, "fp32_precision", kernel.fp32_precision)
            kernel.fp32_precision = "ieee"
        yield
