"""Starts backprop from a gradient that was computed elsewhere."""

import collections
import contextlib
import types
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_extgrad import host as hosts
from keras_extgrad.hooks import axes
from keras_extgrad.protocol.context import Context
from keras_extgrad.protocol.hook import GradientHook
from keras_extgrad.values import tensors
from keras_extgrad.values.structure import map_present

_SEEN_BY_HOST = (
    *("name", "call_index", "training", "batch_size"),
    *("x", "y", "sample_weight", "mask", "output_gradient"),
)


@keras.saving.register_keras_serializable("keras_extgrad")
class Supply(GradientHook):
    """Supplies d(loss)/d(activation), so that the model needs no compiled loss.

    Args:
        fn: `fn(activation, ctx)` gives the gradient, and may call `ctx.report_loss`. Without it,
            the labels `y` are the gradient.
        at: The sites. The default is the model's output.
        mode: `"replace"` drops the gradient that arrives, and `"add"` keeps it.
        host: Whether `fn` is plain Python, which gets NumPy arrays, in `ctx` too. What it logs
            appears at the end of each epoch.
        per_example: Whether each row is the gradient of that example's own loss. It is then
            weighted by `sample_weight` and divided by the batch size.
        name: The hook's name.
    """

    supplies_gradient = True

    def __init__(
        self,
        fn: Callable[[Any, Any], Any] | None = None,
        *,
        at: Any = None,
        mode: str = "replace",
        host: bool = False,
        per_example: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(at=at, name=name)
        if fn is not None and not callable(fn):
            raise TypeError(
                f"Hook '{self.name}' needs a function `fn(activation, ctx)`, but got {fn!r}. "
                "To supply arrays, use `Supply()` and pass them to `fit` as `y`."
            )
        if mode not in ("replace", "add"):
            raise ValueError(f"`mode` of hook '{self.name}' is {mode!r}. Use 'replace' or 'add'.")
        self.fn, self.mode, self.per_example = fn, mode, per_example
        self.uses_host, self.needs_labels = host and fn is not None, fn is None
        self._host_logs = _HostLogs()

    def on_gradient(self, grad: Any, ctx: Context) -> Any:
        if self.fn is None:
            supplied = ctx.y
        elif self.uses_host:
            supplied = self._from_host(grad, ctx)
        else:
            supplied = self.fn(ctx.output, ctx)
        supplied = ctx.conform(supplied, grad, "The gradient", optional=False)
        ctx.check_finite(supplied, "The gradient")
        if self.per_example:
            supplied = _average(supplied, ctx)
        supplied = ctx.pull_back(supplied)
        return supplied if self.mode == "replace" else map_present(ops.add, grad, supplied)

    def _from_host(self, grad: Any, ctx: Context) -> Any:
        subject = f"The gradient of '{self.name}' at '{ctx.name}'"
        present = map_present(lambda _: True, grad)

        def call(activation: Any, seen: dict[str, Any]) -> tuple[Any, float]:
            assert self.fn is not None
            losses: list[float] = []
            host_ctx = types.SimpleNamespace(
                **seen,
                activation=activation,
                output=activation,
                report_loss=lambda value: losses.append(tensors.to_numpy(value).mean()),
                log=lambda key, *args, **kwargs: self._host_logs.add(
                    f"{self.name}/{key}", *args, **kwargs
                ),
            )
            like = map_present(lambda _, leaf: leaf, present, activation)
            return tensors.match(self.fn(activation, host_ctx), like, subject), sum(losses, 0.0)

        activation = keras.tree.map_structure(
            lambda leaf, flag: tensors.widen(leaf) if flag else leaf, ctx.output, present
        )
        seen = {name: getattr(ctx, name) for name in _SEEN_BY_HOST}
        with contextlib.suppress(ValueError):  # Under `attach`, no one need be counting.
            seen["step"] = ctx.step
        like = grad, keras.KerasTensor((), "float32")
        supplied, loss = hosts.call(call, (activation, seen), like, what=subject)
        ctx.report_loss(loss)
        return supplied

    def callbacks(self) -> list[keras.callbacks.Callback]:
        return [self._host_logs] if self.uses_host else []


def _average(gradient: Any, ctx: Context) -> Any:
    """Turns the gradients of single examples' losses into that of their weighted mean."""
    weights = ctx.sample_weight
    if not keras.tree.is_nested(weights):
        weights = keras.tree.map_structure(lambda _: ctx.sample_weight, gradient)
    elif len(keras.tree.flatten(weights)) == len(keras.tree.flatten(gradient)):
        weights = keras.tree.pack_sequence_as(gradient, keras.tree.flatten(weights))
    else:
        raise ValueError(
            f"`per_example=True` at '{ctx.name}' needs one `sample_weight`, or one for each tensor "
            f"there, but got {tensors.describe(weights)} for {tensors.describe(gradient)}."
        )

    def average(leaf: Any, weight: Any) -> Any:
        if weight is not None:
            while len(weight.shape) > len(leaf.shape) and weight.shape[-1] == 1:
                weight = ops.squeeze(weight, -1)
            if len(weight.shape) > len(leaf.shape):
                raise ValueError(
                    f"`per_example=True` at '{ctx.name}' cannot weight a gradient of shape "
                    f"{tuple(leaf.shape)} by a `sample_weight` of shape {tuple(weight.shape)}. "
                    "Give one weight for each row."
                )
            leaf = axes.weighted(leaf, weight)
        return leaf / ops.cast(ctx.batch_size, leaf.dtype)

    return map_present(average, gradient, weights)


class _HostLogs(keras.callbacks.Callback):
    """Averages what a host function logs, whose keys no compiled step can know ahead."""

    def __init__(self) -> None:
        super().__init__()
        self.sums: dict[str, Any] = collections.defaultdict(lambda: np.zeros(2))

    def add(self, key: str, value: Any, *, weight: float = 1, progress: bool = True) -> None:
        self.sums[key] += tensors.to_numpy(value).mean() * weight, weight

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self.sums.clear()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        logs.update({key: float(total / weight) for key, (total, weight) in self.sums.items()})
