"""Shows a listener the steps of `torch.optim`'s optimizers, and the scale of `GradScaler`."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import optimizer as hooks

from keras_extgrad.compat import patches
from keras_extgrad.compat.torch import tensor_version
from keras_extgrad.values.types import Native, Tensor, Tensors

from .base import Listener

# The steps of each optimizer that a listener has been shown.
_seen = weakref.WeakKeyDictionary[torch.optim.Optimizer, int]()


_PATCHES = [name for name, patch in patches.TABLE.items() if patch.trigger == "listener"]


class Subscription:
    """Keeps the patches for a listener in place from `start` to `stop`."""

    _watcher: "_StepWatcher | None" = None

    def start(self, listener: Listener) -> None:
        if self._watcher is None:
            self._watcher = watcher = _StepWatcher(listener)
            patches.installer_for("optimizer_step")(watcher.register)
            patches.wrapper_for("scaler_scale")(watcher.announcing)
            patches.wrapper_for("scaler_update")(watcher.ending)
        patches.make("listener")

    def stop(self) -> None:
        watcher, self._watcher = self._watcher, None
        if watcher is not None:
            watcher.is_active = False
            patches.undo(*_PATCHES)


class _StepWatcher:
    """Shows `listener` the gradients of each step, once, and the scale of each loss."""

    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        # False after `stop`, for a wrapper that stays because other code has wrapped it in turn.
        self.is_active = True
        # What is left to do after each optimizer's step.
        self._after = weakref.WeakKeyDictionary[torch.optim.Optimizer, Callable[[], None]]()
        # The gradients that were last shown, with their versions.
        self._done: list[tuple[weakref.ref[Tensor], int]] = []

    def register(self) -> list[patches.Undo]:
        return [
            hooks.register_optimizer_step_pre_hook(self._before_step).remove,
            hooks.register_optimizer_step_post_hook(self._after_step).remove,
        ]

    def announcing(self, scale: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps `GradScaler.scale`."""

        @functools.wraps(scale)
        def wrapper(scaler: Any, outputs: Any) -> Any:
            if not (self.is_active and scaler.is_enabled()):
                return scale(scaler, outputs)
            if not isinstance(outputs, torch.Tensor):
                scaled = [wrapper(scaler, output) for output in outputs]
                return type(outputs)(scaled) if isinstance(outputs, list | tuple) else iter(scaled)
            return self._listener.scaled(
                scale(scaler, outputs), scale(scaler, outputs.new_ones((), dtype=torch.float32))
            )

        return wrapper

    def ending(self, update: Callable[..., None]) -> Callable[..., None]:
        """Wraps `GradScaler.update`."""

        @functools.wraps(update)
        def wrapper(scaler: Any, *args: Any, **kwargs: Any) -> None:
            update(scaler, *args, **kwargs)
            if self.is_active:
                self._listener.end_of_scaled_step()

        return wrapper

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

        def write(new: list[Native]) -> None:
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


def steps_taken(optimizer: torch.optim.Optimizer) -> int:
    """By its own count if it keeps one, as Adam does, or else by those that hooks have seen."""
    own = [int(slots.get("step", 0)) for slots in optimizer.state.values()]
    return max(_seen.get(optimizer, 0), *own, 0)
