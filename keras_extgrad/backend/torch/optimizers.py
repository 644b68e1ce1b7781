"""Shows a listener the steps of `torch.optim`'s optimizers, and the scale of `GradScaler`."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import optimizer as hooks

from keras_extgrad.compat.torch import tensor_version
from keras_extgrad.values.types import Tensor, Tensors

from ..interface import Listener

# The steps of each optimizer that a listener has been shown.
_seen = weakref.WeakKeyDictionary[torch.optim.Optimizer, int]()


class Watch:
    """It is in place from `start` to `stop`."""

    def __init__(self) -> None:
        self._undo: list[Callable[[], None]] = []
        # What is left to do after each optimizer's step.
        self._after = weakref.WeakKeyDictionary[torch.optim.Optimizer, Callable[[], None]]()
        self._done: list[tuple[weakref.ref[Tensor], int]] = []

    def start(self, listener: Listener) -> None:
        if self._undo:
            return
        self._listener, scaler = listener, torch.amp.GradScaler
        self._undo = [
            hooks.register_optimizer_step_pre_hook(self._before_step).remove,
            hooks.register_optimizer_step_post_hook(self._after_step).remove,
            functools.partial(setattr, scaler, "scale", scaler.scale),
            functools.partial(setattr, scaler, "update", scaler.update),
        ]
        scaler.scale = _announcing(scaler.scale, listener)
        scaler.update = _ending(scaler.update, listener)

    def stop(self) -> None:
        while self._undo:
            self._undo.pop()()

    @torch.compiler.disable
    def _before_step(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> Any:
        if (closure := args[1] if len(args) > 1 else kwargs.get("closure")) is None:
            return self._show(optimizer)

        def shown() -> Any:  # The gradients do not exist until the optimizer has called this.
            loss = closure()
            self._show(optimizer)
            return loss

        if len(args) > 1:
            return (args[0], shown, *args[2:]), kwargs
        return args, {**kwargs, "closure": shown}

    @torch.compiler.disable
    def _after_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        with torch.no_grad():
            self._after.pop(optimizer, lambda: None)()

    def _show(self, optimizer: torch.optim.Optimizer) -> None:
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        gradients = [parameter.grad for parameter in parameters]
        # `GradScaler` calls a fused optimizer even after an overflow, and lets it unscale.
        if getattr(optimizer, "found_inf", False) or self._are_done(gradients):
            return
        scale = getattr(optimizer, "grad_scale", None)

        def write(new: Tensors) -> None:
            for parameter, old, value in zip(parameters, shown, new, strict=True):
                if value is None:
                    parameter.grad = None
                elif value is not old:
                    parameter.grad = (value if scale is None else value * scale).to(parameter)

        with torch.no_grad():
            shown = [g if g is None or scale is None else g / scale for g in gradients]
            self._after[optimizer] = self._listener.step(optimizer, shown, parameters, write)
        _seen[optimizer] = _seen.get(optimizer, 0) + 1
        present = [p.grad for p in parameters if p.grad is not None]
        self._done = [(weakref.ref(gradient), tensor_version(gradient)) for gradient in present]

    def _are_done(self, gradients: Tensors) -> bool:
        """True if this step is called by another one, of a wrapper or a subclass."""
        present = [gradient for gradient in gradients if gradient is not None]
        done = {id(known()): version for known, version in self._done}
        return bool(present) and all(done.get(id(g)) == tensor_version(g) for g in present)


def _announcing(scale: Callable[..., Any], listener: Listener) -> Callable[..., Any]:
    @functools.wraps(scale)
    def wrapper(scaler: Any, outputs: Any) -> Any:
        if not scaler.is_enabled():
            return scale(scaler, outputs)
        if not isinstance(outputs, torch.Tensor):
            scaled = [wrapper(scaler, output) for output in outputs]
            return type(outputs)(scaled) if isinstance(outputs, list | tuple) else iter(scaled)
        return listener.scaled(
            scale(scaler, outputs), scale(scaler, outputs.new_ones((), dtype=torch.float32))
        )

    return wrapper


def _ending(update: Callable[..., None], listener: Listener) -> Callable[..., None]:
    @functools.wraps(update)
    def wrapper(scaler: Any, *args: Any, **kwargs: Any) -> None:
        update(scaler, *args, **kwargs)
        listener.end_of_scaled_step()

    return wrapper


def steps_taken(optimizer: torch.optim.Optimizer) -> int:
    """By its own count if it keeps one, as Adam does, or else by those that hooks have seen."""
    own = [int(slots.get("step", 0)) for slots in optimizer.state.values()]
    return max(_seen.get(optimizer, 0), *own, 0)
