"""Makes Keras's own loops follow attached hooks: their steps, their callbacks and their logs."""

import contextlib
import functools
import inspect
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import keras

from keras_extgrad import backend
from keras_extgrad.attached import bypass, functions, steps, watches
from keras_extgrad.attached.attachment import Attachment, all_live, live
from keras_extgrad.compat import keras as private
from keras_extgrad.compat import patches
from keras_extgrad.core import interception, logs
from keras_extgrad.protocol.hook import GradientHook


def attachments_in(model: keras.Model) -> list[Attachment]:
    """The attachments on `model` or on any of its layers."""
    layers = [model, *private.sublayers(model, recursive=True)] if live else []
    subscribers = {
        subscriber for layer in layers for subscriber in interception.subscribers_of(layer)
    }
    return [one for one in all_live() if one in subscribers]


def is_stale(model: keras.Model, phase: str) -> bool:
    """Whether the model's function for a phase was made without hooks that are attached now."""
    if phase == "train" and watches.unchecked(model):
        return True
    paused = interception.state().paused
    return any(
        one.paused_when_made.get(model, {}).get(phase) != paused for one in attachments_in(model)
    )


def _holds_hooked_model(model: keras.Model) -> bool:
    """Whether it is a stock model, whose step could take a gradient past an inner model's hooks."""
    layers = () if hasattr(model, "fit_step") else private.sublayers(model, recursive=True)
    return any(hasattr(layer, "fit_step") and layer.hooks for layer in layers)


@patches.wrapper_for("make_function")
def _making(make: Callable[..., Any]) -> Callable[..., Any]:
    name = make.__name__.removeprefix("make_")
    phase = name.removesuffix("_function")

    @functools.wraps(make)
    def wrapper(model: keras.Model, force: bool = False) -> Any:
        attachments = attachments_in(model)
        bypass.forget(*bypass.bypassed_models)  # A step of Keras's takes gradients of its own.
        is_made = getattr(model, name, None) is not None
        if is_made and not force and not is_stale(model, phase):
            return make(model, force)
        unchecked = watches.unchecked(model) if phase == "train" else []
        if not (attachments or unchecked or (phase == "train" and _holds_hooked_model(model))):
            return make(model, force)
        for watch in unchecked:
            watch.checked.add(model)
        for attachment in attachments:
            attachment.paused_when_made.setdefault(model, {})[phase] = interception.state().paused
            for hook in attachment.hooks:
                hook._settings.attached.add(model)
        step = steps.announced(model, phase, getattr(model, f"{phase}_step"))
        hooks = [hook for one in attachments for hook in one.hooks]
        with _compiling(model, hooks):
            function = functions.remake(model, phase, lambda: make(model, True), step, hooks)
        setattr(model, name, function)
        return None

    return wrapper


def _compiling(model: keras.Model, hooks: list[GradientHook]) -> AbstractContextManager[Any]:
    """Turns off `jit_compile` where it cannot work. No error, as it may have been "auto"."""
    unfit = [h.name for h in (functions.beyond_xla(hooks) if backend.compiler.compiles else hooks)]
    if not unfit or not model.jit_compile or model.run_eagerly:
        return contextlib.nullcontext()
    warnings.warn(
        f"Model '{model.name}' runs with `jit_compile=False` for as long as the hooks {unfit} are "
        "attached, since they cannot be compiled on this backend.",
        stacklevel=2,
    )
    return private.without_jit(model)


class _Report(keras.callbacks.Callback):
    """Adds an attachment's logs to those of each epoch."""

    def __init__(self, attachment: Attachment) -> None:
        super().__init__()
        self._logs = attachment.logs

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._logs.reset()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        logs.update(self._logs.read())


@patches.wrapper_for("fit")
def _fitting(fit: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(fit)
    def wrapper(model: keras.Model, /, *args: Any, **kwargs: Any) -> Any:
        attachments = [one for one in attachments_in(model) if not one.is_own]
        if not attachments:
            return fit(model, *args, **kwargs)
        options = inspect.signature(fit).bind(model, *args, **kwargs).arguments
        del options["self"]
        for one in reversed(attachments):
            own = [callback for hook in one.hooks for callback in hook.callbacks()]
            logs.with_callbacks(options, [_Report(one), *own], one.logs.quiet.__contains__)
        return fit(model, **options)

    return wrapper


@patches.wrapper_for("export")
def _exporting(export: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(export)
    def wrapper(model: keras.Model, /, *args: Any, **kwargs: Any) -> Any:
        with interception.paused():
            return export(model, *args, **kwargs)

    return wrapper
