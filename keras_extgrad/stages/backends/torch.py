"""Keeps a stage's weights, their slots and their updates on the stage's device."""

import collections
import contextlib
import functools
from collections.abc import Callable
from typing import Any

import keras
import torch

from keras_extgrad import backend, pytorch
from keras_extgrad.backend.torch.devices import by_name
from keras_extgrad.compat import keras as private
from keras_extgrad.compat import patches
from keras_extgrad.values.types import Native, Tensors

from . import base

# Marks a variable of an optimizer that belongs to one weight.
_SLOT = "_extgrad_slot"


def _name(kind: str, index: Any) -> str:
    is_accelerator = any(device.type == kind.lower() for device in pytorch.accelerators())
    return f"{'GPU' if is_accelerator else kind.upper()}:{index or 0}"


class Placing(base.Placing):
    def find_device(self, name: str) -> str:
        kind, _, index = name.partition(":")
        if (short := _name(kind, index)) not in (present := list(by_name())):
            raise ValueError(f"There is no device {name!r}. The devices present are {present}.")
        patches.make("device")
        return short

    def check_placeable(self, subject: str) -> None:
        if torch.distributed.is_initialized():
            raise ValueError(
                f"{subject} has a device, but a `torch.distributed` process group is open, in "
                "which each process has one. Leave out the device, or the process group."
            )

    def device_of(self, variable: keras.Variable) -> str | None:
        value = private.stored_value(variable)
        return None if value is None else _name(value.device.type, value.device.index)

    def move(self, variable: keras.Variable, device: str | None) -> None:
        value = private.stored_value(variable)
        with backend.devices.on(device):
            moved = value.detach().to(private.torch_device())
        # The layers list this very object among their parameters.
        torch.utils.swap_tensors(value, torch.nn.Parameter(moved, value.requires_grad))


@patches.wrapper_for("slot_device")
def _with_slots_beside_weights(add_slot: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(add_slot)
    def wrapper(optimizer: Any, reference_variable: Any, *args: Any, **kwargs: Any) -> Any:
        with keras.device(_home(reference_variable)):
            slot = add_slot(optimizer, reference_variable, *args, **kwargs)
        vars(slot)[_SLOT] = True
        return slot

    return wrapper


@patches.wrapper_for("update_device")
def _on_each_device(apply_gradients: Callable[..., None]) -> Callable[..., None]:
    return private.around_updates(
        apply_gradients,
        _beside_weights,
        when=_any_elsewhere,
        clip=_on_one_device,
        change=_device_by_device,
        decorate=torch.compiler.disable,
    )


@patches.wrapper_for("variable_device")
def _following(torch_function: Callable[..., Any]) -> Any:
    """Lets `tensor + variable` work across devices, as `keras.ops` does."""

    def wrapper(_: type, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        device = args[0].device if args and isinstance(args[0], torch.Tensor) else None
        variables = [a for a in args if isinstance(a, keras.Variable)]
        if device is None or all(variable.value.device == device for variable in variables):
            return torch_function(function, types, args, kwargs)
        # PyTorch lets a number on the CPU meet a variable anywhere. That stays so, unless the CPU
        # is the device in force, as in a stage on it, where the result has to be too.
        if device.type != torch.device(private.torch_device()).type:
            with contextlib.suppress(RuntimeError):
                return torch_function(function, types, args, kwargs)
        args = [a.value.to(device) if isinstance(a, keras.Variable) else a for a in args]
        return torch_function(function, types, args, kwargs)

    return classmethod(wrapper)


def _home(weight: Any) -> str:
    [value] = private.stored_values([weight])
    return str(getattr(value, "device", private.torch_device()))


def _any_elsewhere(gradients: list[Native], weights: list[Any]) -> bool:
    """Whether an update leaves the default device. If not, `torch.compile` may trace it."""
    default = torch.empty(0, device=private.torch_device()).device  # "cuda" gains its index.
    values = private.stored_values(weights)
    return any(torch.is_tensor(x) and x.device != default for x in [*gradients, *values])


def _beside_weights(gradients: list[Native], weights: list[Any]) -> Tensors:
    pairs = zip(gradients, weights, strict=True)
    return [g.to(_home(weight)) if torch.is_tensor(g) else g for g, weight in pairs]


def _on_one_device(optimizer: keras.Optimizer, clip: Callable[..., Any], gradients: Tensors) -> Any:
    if optimizer.global_clipnorm:
        gradients = [keras.ops.convert_to_tensor(g, g.dtype) for g in gradients]
    return clip(gradients)


def _device_by_device(
    optimizer: keras.Optimizer, change: Callable[..., None], weights: list[Any], *others: Any
) -> None:
    groups = collections.defaultdict(list)
    for place, weight in enumerate(weights):
        groups[_home(weight)].append(place)
    # An update may move on a number that all weights share, as Nadam's does.
    shared = [v for v in optimizer.variables if not v.shape and _SLOT not in vars(v)]
    before = [(v, v.value.clone()) for v in shared if groups.keys() != {_home(v)}]
    for device, places in groups.items():
        for variable, value in before:
            variable.assign(value)
        with keras.device(device):
            own = [_share(other, places) for other in others]
            change([weights[place] for place in places], *own)


def _share(value: Any, places: list[int]) -> Any:
    if isinstance(value, list | tuple):
        return [_share(value[place], places) for place in places]
    return keras.ops.convert_to_tensor(value, value.dtype) if hasattr(value, "dtype") else value
