"""Starts backprop from a gradient that was computed elsewhere."""

from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from keras_extgrad.hooks import axes
from keras_extgrad.hooks.on_host import HostCalls
from keras_extgrad.protocol.context import Context
from keras_extgrad.protocol.hook import GradientHook
from keras_extgrad.values import tensors
from keras_extgrad.values.structure import map_present


@keras.saving.register_keras_serializable("keras_extgrad")
class Supply(GradientHook):
    """Supplies d(loss)/d(activation), so that the model needs no compiled loss.

    Args:
        fn: `fn(activation, ctx)` gives the gradient, and may call `ctx.report_loss`. Without it,
            the labels `y` are the gradient. At the model's output it gets the whole batch, unless
            `per_example` is true. Elsewhere it gets one micro-batch or replica.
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
        self.needs_whole_batch = fn is not None and not per_example
        self._host = HostCalls(self.name)

    def on_gradient(self, grad: Any, ctx: Context) -> Any:
        is_at_output = not self.at or (self.spec and ctx.name in self.spec.output_sites)
        if self.needs_whole_batch and is_at_output:
            supplied = ctx.own_rows(self._supplied(ctx.gather(grad), ctx.whole))
        else:
            supplied = self._supplied(grad, ctx)
        ctx.check_finite(supplied, "The gradient")
        if self.per_example:
            supplied = _average(supplied, ctx)
        supplied = ctx.pull_back(supplied)
        return supplied if self.mode == "replace" else map_present(ops.add, grad, supplied)

    def _supplied(self, grad: Any, ctx: Context) -> Any:
        if self.fn is None:
            supplied = ctx.y
        elif self.uses_host:
            supplied, loss = self._host.gradient(self.fn, ctx.output, grad, ctx)
            ctx.report_loss(loss)
        else:
            supplied = self.fn(ctx.output, ctx)
        return ctx.conform(supplied, grad, "The gradient", optional=False)

    def callbacks(self) -> list[keras.callbacks.Callback]:
        return [self._host] if self.uses_host else []


def _average(gradient: Any, ctx: Context) -> Any:
    """Turns the gradients of single examples' losses into that of their weighted mean."""
    weights = ctx.sample_weight
    if not keras.tree.is_nested(weights):
        weights = keras.tree.map_structure(lambda _: ctx.sample_weight, gradient)
    elif len(keras.tree.flatten(weights)) == len(keras.tree.flatten(gradient)):
        weights = keras.tree.pack_sequence_as(gradient, keras.tree.flatten(weights))
    else:
        message = (
            f"`per_example=True` at '{ctx.name}' needs one `sample_weight`, or one for each tensor "
            f"there, but got {tensors.describe(weights)} for {tensors.describe(gradient)}."
        )
        # `fit` copies a single array for each of the model's outputs.
        first, *others = keras.tree.flatten(weights)
        for other in others:
            if first is None or other is None or not tensors.compatible(first, other):
                raise ValueError(message)
            ctx.check(ops.all(ops.equal(first, other)), message)
        weights = keras.tree.map_structure(lambda _: first, gradient)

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
