"""Runs PyTorch code alike on the CPU and on any accelerator. It imports nothing of Keras."""

import contextlib
import threading
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch

from keras_extgrad.compat import torch as private_torch

CPU = torch.device("cpu")

# Settings of float32 precision, by library and operation. One that is "none" inherits its value.
_PARENTS = [("generic", "all"), ("cuda", "all"), ("mkldnn", "all")]
_KERNELS = [("cuda", "matmul"), ("mkldnn", "matmul"), ("mkldnn", "conv"), ("mkldnn", "rnn")]

# PyTorch's flags belong to the process, so passes in several threads share them. Each pass adds
# what it has found to a list, and the last to end puts back what the first has found.
_lock, _cudnn_before, _precision_before = threading.Lock(), list[bool](), list[Any]()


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


def differentiable(modules: Iterable[torch.nn.Module]) -> AbstractContextManager[None]:
    """The context of a forward pass with `modules` in eval mode, which a backward pass follows.

    cuDNN's recurrent layers have none in that mode, so PyTorch's own kernels stand in.
    """
    is_recurrent = any(isinstance(module, torch.nn.RNNBase) for module in modules)
    return _without_cudnn() if is_recurrent else contextlib.nullcontext()


@contextlib.contextmanager
def _without_cudnn() -> Iterator[None]:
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
    """A context in which no float32 operation rounds its inputs, as TF32 does.

    cuDNN is switched off rather than made precise. No setter can bring back its default precision,
    and `torch.backends.cudnn.flags` raises once that has been changed.
    """
    with _lock:
        own = _own_precisions()
        _set_precisions(dict.fromkeys(_KERNELS, "ieee"))
        # The older flag has to agree with those settings. It can always be read once they are ieee.
        _precision_before.append((torch.get_float32_matmul_precision(), own))
        torch.set_float32_matmul_precision("highest")
    try:
        with _without_cudnn():
            yield
    finally:
        with _lock:
            older, own = _precision_before.pop()
            torch.set_float32_matmul_precision(older)
            _set_precisions(own)


def _own_precisions() -> dict[tuple[str, str], str]:
    """What the kernels are set to. A getter shows "none" only while there is nothing to inherit."""
    parents = {}
    for parent in _PARENTS:
        parents[parent] = private_torch.get_precision(*parent)
        private_torch.set_precision(*parent, "none")
    own = {kernel: private_torch.get_precision(*kernel) for kernel in _KERNELS}
    _set_precisions(parents)
    return own


def _set_precisions(values: dict[tuple[str, str], str]) -> None:
    for setting, value in values.items():
        private_torch.set_precision(*setting, value)
