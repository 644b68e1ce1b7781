"""Hooks that scale, reverse, stop or freely change a gradient."""

from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from keras_extgrad.autodiff import map_entries
from keras_extgrad.hooks.on_host import HostCalls
from keras_extgrad.protocol.context import Context
from keras_extgrad.protocol.hook import GradientHook, read_only
from keras_extgrad.protocol.settings import NeededSetting
from keras_extgrad.values.tensors import dtype_of


@keras.saving.register_keras_serializable("keras_extgrad")
class Scale(GradientHook):
    """Multiplies the gradient by `factor`.

    Args:
        factor: A number, or a schedule of the step.
        at: The sites. The default is the model's output.
        name: The hook's name.
    """

    factor = NeededSetting()
    _keeps_rows_apart = True

    def __init__(self, factor: Any, *, at: Any = None, name: str | None = None) -> None:
        super().__init__(at=at, name=name)
        self.factor = factor

    @read_only
    def on_gradient(self, grad: Any, ctx: Context) -> Any:
        return map_entries(lambda g: g * self.value_of("factor", ctx, dtype=dtype_of(g)), grad)


@keras.saving.register_keras_serializable("keras_extgrad")
class Reverse(Scale):
    """Multiplies the gradient by `-factor`, as in domain-adversarial training.

    Args:
        factor: A number, or a schedule of the step such as `DANNSchedule`.
        at: The sites. The default is the model's output.
        name: The hook's name.
    """

    _keeps_rows_apart = True

    def __init__(self, factor: Any = 1.0, *, at: Any = None, name: str | None = None) -> None:
        super().__init__(factor, at=at, name=name)

    @read_only
    def on_gradient(self, grad: Any, ctx: Context) -> Any:
        return map_entries(ops.negative, super().on_gradient(grad, ctx))


@keras.saving.register_keras_serializable("keras_extgrad")
class Stop(GradientHook):
    """Sends zeros. Momentum and weight decay still act: to freeze, set `trainable=False`.

    Args:
        at: The sites. The default is the model's output.
        name: The hook's name.
    """

    _keeps_rows_apart = True

    @read_only
    def on_gradient(self, grad: Any, ctx: Context) -> Any:
        return map_entries(ops.zeros_like, grad)


@keras.saving.register_keras_serializable("keras_extgrad")
class Lambda(GradientHook):
    """Replaces the gradient by `fn(grad, ctx)`, unless that is `None`.

    Args:
        fn: Written in `keras.ops`. A saved `lambda` loads only with `safe_mode=False`; a function
            registered with `keras.saving.register_keras_serializable` always does.
        at: The sites. The default is the model's output.
        host: Whether `fn` is plain Python, which gets NumPy arrays, in `ctx` too. What it logs
            appears at the end of each epoch.
        name: The hook's name.
    """

    def __init__(
        self,
        fn: Callable[[Any, Context], Any],
        *,
        at: Any = None,
        host: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(at=at, name=name)
        if not callable(fn):
            raise TypeError(f"Hook '{self.name}' needs a function `fn(grad, ctx)`, but got {fn!r}.")
        self.fn, self.uses_host, self._host = fn, host, HostCalls(self.name)

    def on_gradient(self, grad: Any, ctx: Context) -> Any:
        if not self.uses_host:
            return self.fn(grad, ctx)

        def edit(grad: Any, ctx: Any) -> Any:
            result = self.fn(grad, ctx)
            return grad if result is None else result

        shown = {"activation": ctx.activation, "output": ctx.output}
        edited, loss = self._host.gradient(edit, grad, grad, ctx, **shown)
        ctx.check_finite(edited, "The gradient")
        ctx.report_loss(loss)
        return edited

    def callbacks(self) -> list[keras.callbacks.Callback]:
        return [self._host] if self.uses_host else []
