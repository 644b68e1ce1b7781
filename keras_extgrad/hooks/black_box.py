"""Trains on a loss that has values and no derivative."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_extgrad.differences import Estimator, in_float64
from keras_extgrad.hooks import entries
from keras_extgrad.hooks.on_host import HostCalls
from keras_extgrad.hooks.seeds import checked_seed, seed_weight
from keras_extgrad.protocol.context import Context
from keras_extgrad.protocol.hook import GradientHook
from keras_extgrad.values import structure, tensors
from keras_extgrad.values.types import Nested


class _Copies:
    """The `ctx` of one call, so that what a function writes to an array reaches no other call."""

    def __init__(self, ctx: Any, output: Nested) -> None:
        self._ctx, self.output, self.activation = ctx, output, output

    def __getattr__(self, name: str) -> Any:
        if name == "report_loss":
            raise AttributeError("A `BlackBox` function has no `ctx.report_loss`. Return the loss.")
        value = getattr(self._ctx, name)
        return vars(self).setdefault(name, value if callable(value) else copy.deepcopy(value))


@keras.saving.register_keras_serializable("keras_extgrad")
class BlackBox(GradientHook):
    """Adds a loss that is computed in NumPy, or by any other program, and has no derivative.

    Its gradient is estimated at the site, and backprop does the rest. The loss is the mean over the
    rows, with their `sample_weight`, and counts in `loss` and `val_loss` beside any compiled one.
    An attached hook logs it as `reported_loss` instead.

    ```python
    kx.BlackBox(lambda output, ctx: np.abs(simulate(output) - ctx.y).sum(axis=1))
    ```

    Args:
        fn: `fn(output, ctx)` gives one loss for each row, which no other row may change. It gets
            float64 arrays, and the `ctx` of `Supply(host=True)` without `report_loss`.
        step: How far each value is moved: a number, or an array with one for each value of a row.
            A large one smooths a loss that is made of steps.
        samples: `None` for central differences, which take two calls for each value of a row and
            one for the loss. A number takes that many pairs of random moves, and logs their mean.
        seed: Makes those moves repeatable.
        at: The sites. The default is the model's output.
        name: The hook's name.
    """

    supplies_gradient = uses_host = True
    acts_in_predict = False

    def __init__(
        self,
        fn: Callable[[Any, Any], Any],
        step: Any = 0.01,
        samples: int | None = None,
        seed: int | None = None,
        *,
        at: Any = None,
        name: str | None = None,
    ) -> None:
        super().__init__(at=at, name=name)
        if not callable(fn):
            raise TypeError(
                f"Hook '{self.name}' needs a function `fn(output, ctx)`, but got {fn!r}."
            )
        self.fn, self.seed, self._host = fn, checked_seed(seed, self), HostCalls(self.name)
        self._estimator = Estimator(step, samples, f"The function of hook '{self.name}'")

    def build(self, shapes: dict[str, Any]) -> None:
        entries.check_dense_and_real(self)
        self.saved_seed = seed_weight(self.seed, self)

    def on_activation(self, activation: Any, ctx: Context) -> None:
        if not (ctx.recording or ctx.training):
            ctx.report_loss(self._host.gradient(self._evaluate, activation, None, ctx)[1])

    def on_gradient(self, grad: Any, ctx: Context) -> Any:
        seed = None if self._estimator.samples is None else ctx.seeds(self.saved_seed).next()
        estimate, loss = self._host.gradient(self._estimate, ctx.output, grad, ctx, seed=seed)
        ctx.report_loss(loss)
        ctx.check_finite(estimate, "The gradient")
        return structure.map_present(ops.add, grad, ctx.pull_back(estimate))

    def callbacks(self) -> list[keras.callbacks.Callback]:
        return [self._host]

    # On the host

    def _evaluate(self, output: Nested, ctx: Any) -> None:
        ctx.report_loss(self._checked(ctx, output) * self._row_weights(ctx))

    def _estimate(self, output: Nested, ctx: Any) -> Nested:
        losses, weights = functools.partial(self._checked, ctx), self._row_weights(ctx)
        random = np.random.default_rng(np.abs(getattr(ctx, "seed", 0), dtype="int64"))
        self._estimator.check_apart(losses, output)
        gradient, mean = self._estimator.by_row(losses, output, random)
        ctx.report_loss((losses(output) if mean is None else mean) * weights)
        return structure.map_present(lambda g: (g.T * weights / ctx.batch_size).T, gradient)

    def _checked(self, ctx: Any, output: Nested) -> np.ndarray:
        """What `fn` gives, checked."""
        subject, rows = self._estimator.subject, tensors.rows(output)
        own = _Copies(ctx, in_float64(output))
        try:
            found = self.fn(own.output, own)
        except Exception as error:
            error.add_note(f"{subject} raised this. No weight was changed.")
            raise
        losses = tensors.to_numpy(found)
        if losses.shape not in ((rows,), (rows, 1)) or losses.dtype.kind not in "biuf":
            raise ValueError(
                f"{subject} returned {tensors.describe(found)}, but must return one loss for each "
                f"row, of shape ({rows},). Sum over the other axes, and leave the mean to the hook."
            )
        losses = losses.astype("float64").ravel()
        for row in np.flatnonzero(~np.isfinite(losses)):
            raise ValueError(
                f"{subject} returned {losses[row]} for row {row}. No weight was changed. It has to "
                f"be finite up to `step={self._estimator.step}` around each value of the output: "
                "clip the output there, or take a smaller step."
            )
        return losses

    def _row_weights(self, ctx: Any) -> Any:
        """One for each row. `fit` copies a single array for each of the model's outputs."""
        given, rows = structure.present(ctx.sample_weight), tensors.rows(ctx.output)
        if any(w.size != rows or not np.array_equal(w, given[0]) for w in given):
            raise ValueError(
                f"Hook '{self.name}' has one loss for each of {rows} rows, but `sample_weight` has "
                f"the shapes {[w.shape for w in given]}. Give one weight for each row."
            )
        return given[0].ravel() if given else 1.0
