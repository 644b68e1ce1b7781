"""What `compile` and `fit` have to know of a model's hooks and layers."""

import warnings
from collections.abc import Sequence
from typing import Any

import keras

from keras_extgrad import backend
from keras_extgrad.compat import keras as private
from keras_extgrad.inside import segments
from keras_extgrad.protocol.hook import GradientHook, Participant, Step, overrides, supports_jit


def as_hooks(value: Any) -> tuple[GradientHook, ...]:
    """What was given as `hooks`, checked."""
    items = value if isinstance(value, list | tuple) else [] if value is None else [value]
    hooks = tuple(
        keras.saving.deserialize_keras_object(h) if isinstance(h, dict) else h for h in items
    )
    for index, hook in enumerate(hooks):
        if not isinstance(hook, GradientHook):
            raise TypeError(
                f"`hooks` takes GradientHook objects, but got {hook!r}. Make an instance of a hook "
                "class, or wrap a function in `Lambda`."
            )
        if "_sites" not in vars(hook):
            raise TypeError(f"{type(hook).__name__}.__init__ must call `super().__init__(at=...)`.")
        if any(hook is other for other in hooks[:index]):
            raise ValueError(f"Hook '{hook.name}' is listed twice. List its sites in one `at`.")
    return hooks


def around_step(
    model: keras.Model, hooks: Sequence[GradientHook], step: Step, *, is_own: bool
) -> Step:
    """`step` inside the `around_step` of each hook, the first hook's outermost."""
    for hook in reversed(hooks):
        if overrides(hook, "around_step"):
            step = hook.around_step(model, step, is_own=is_own)
    return step


def host_users(model: keras.Model, hooks: Sequence[GradientHook]) -> list[Participant]:
    parts = (*hooks, *private.sublayers(model, recursive=True))
    return [part for part in parts if isinstance(part, Participant) and part.uses_host]


def may_jit(model: keras.Model, hooks: Sequence[GradientHook], *, demanded: bool) -> bool:
    """Whether XLA can compile the model's step. If not, and it is `demanded`, this raises."""
    hosts = [] if backend.compiler.jit_calls_host else host_users(model, hooks)
    if hosts and demanded:
        raise ValueError(
            f"'{hosts[0].name}' calls Python code on the host, which XLA cannot compile, but "
            "the model has `jit_compile=True`. Compile with `jit_compile='auto'` or `False`."
        )
    devices = segments.devices(private.sublayers(model, recursive=True))
    placed = [device for device in devices if device and not backend.devices.derivatives_follow]
    if placed and demanded:
        raise ValueError(
            f"Model '{model.name}' has stages on {', '.join(placed)}, but `jit_compile=True`, "
            "and XLA compiles a step for one device. Compile with `jit_compile='auto'` or "
            "`False`, or leave out the devices."
        )
    unfit = [hook.name for hook in hooks if not supports_jit(hook)]
    if unfit and demanded:
        warnings.warn(
            f"Hook '{unfit[0]}' holds a layer that has `supports_jit=False`. Proceeding with "
            "`jit_compile=False`.",
            stacklevel=2,
        )
    return not (hosts or placed or unfit)
