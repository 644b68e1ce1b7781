"""Bounds a gradient."""

from typing import Any

import keras
from keras import ops

from keras_extgrad import autodiff
from keras_extgrad.hooks import axes, norms
from keras_extgrad.protocol.context import Context
from keras_extgrad.protocol.hook import GradientHook, read_only
from keras_extgrad.protocol.settings import Setting
from keras_extgrad.values.structure import map_present, present
from keras_extgrad.values.tensors import cast, dtype_of, floatx_for, is_complex


@keras.saving.register_keras_serializable("keras_extgrad")
class Clip(GradientHook):
    """Bounds the gradient at a site, by its norm or value by value.

    To clip the gradients of weights, use the optimizer's `clipnorm` or `clipvalue`.

    Args:
        norm: The largest Euclidean norm, over all the tensors of the site: a number or a schedule.
        value: The largest magnitude of each value. Give either this or `norm`.
        per_example: Whether to bound the gradient of each example's own loss, which is one row of
            `grad * ctx.batch_size`. Otherwise `norm` bounds the whole batch's gradient, which
            with `micro_batches` it can do only at the model's output.
        at: The sites. The default is the model's output.
        name: The hook's name.
    """

    norm = Setting(minimum=0)
    value = Setting(minimum=0)
    _keeps_rows_apart = property(lambda hook: hook.per_example)

    def __init__(
        self,
        norm: Any = None,
        value: Any = None,
        *,
        per_example: bool = False,
        at: Any = None,
        name: str | None = None,
    ) -> None:
        super().__init__(at=at, name=name)
        if (norm is None) == (value is None):
            raise ValueError(
                f"Hook '{self.name}' got norm={norm} and value={value}. Give exactly one of them."
            )
        self.norm, self.value, self.per_example = norm, value, per_example

    @property
    def needs_whole_batch(self) -> bool:  # type: ignore[override]
        return self.norm is not None and not self.per_example

    @read_only
    def on_gradient(self, grad: Any, ctx: Context) -> Any:
        if self.value is not None:
            bound = self._limit("value", ctx, floatx_for(present(grad)))
            grad = autodiff.map_entries(lambda leaf: _clip(leaf, bound), grad)
        if self.norm is None:
            return grad
        leaves = present(grad)
        if self.per_example and not all(len(leaf.shape) for leaf in leaves):
            raise ValueError(
                f"Hook '{self.name}' clips per example, but '{ctx.name}' holds a scalar, which has "
                "no rows. Leave out `per_example`, or use another site."
            )
        norm = norms.norm(leaves, per_row=self.per_example)
        if not self.per_example and (found := ctx.gather(norm[None])).shape[0] != 1:
            norm = norms.norm([found])
        limit = self._limit("norm", ctx, dtype_of(norm))
        factor = ops.where(norm > limit, limit / norm, ops.ones_like(norm))
        return map_present(lambda leaf: axes.weighted(leaf, factor), grad)

    def _limit(self, setting: str, ctx: Context, dtype: str) -> Any:
        limit = self.value_of(setting, ctx, dtype=dtype)
        if callable(getattr(self, setting)):
            ctx.check(limit >= 0, f"The `{setting}` schedule of '{self.name}' fell below 0.")
        return limit / ops.cast(ctx.batch_size, limit.dtype) if self.per_example else limit


def _clip(values: Any, bound: Any) -> Any:
    """Leaves NaN as it is, which not every backend's `clip` does."""
    size = ops.abs(values)
    direction = values / cast(size, dtype_of(values)) if is_complex(values) else ops.sign(values)
    edge = direction * cast(bound, dtype_of(values))
    return ops.where(size > cast(bound, dtype_of(size)), edge, values)
