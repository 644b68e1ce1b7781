"""Runs a hook's function as plain Python, on NumPy arrays."""

import collections
import contextlib
import types
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from keras_extgrad import host
from keras_extgrad.core.logs import numbers
from keras_extgrad.protocol.context import Context
from keras_extgrad.values import tensors
from keras_extgrad.values.structure import map_present
from keras_extgrad.values.types import Nested, Tensor

_SEEN = (
    *("name", "call_index", "training", "batch_size"),
    *("x", "y", "sample_weight", "mask", "output_gradient"),
)


class HostCalls(keras.callbacks.Callback):
    """Makes one hook's calls, and averages their logs, whose keys no compiled step can know."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self._name = name
        self._sums: dict[str, Any] = collections.defaultdict(lambda: np.zeros(2))

    def gradient(
        self,
        fn: Callable[[Any, Any], Any],
        given: Nested,
        grad: Nested,
        ctx: Context,
        *,
        seed: Tensor | None = None,
        **shown: Nested,
    ) -> tuple[Nested, Tensor]:
        """What `fn(given, ctx)` returns, in the form of `grad`, and the losses that it reports.

        Its `ctx` has the batch, `shown`, and a `seed` if there is one. With `None` for `grad`, it
        is to return `None`.
        """
        subject = f"The gradient of '{self._name}' at '{ctx.name}'"
        present = map_present(lambda _: True, tensors.floats_of(given) if grad is None else grad)

        def widened(value: Nested) -> Nested:
            return keras.tree.map_structure(
                lambda v, p: tensors.widen(v) if p else v, value, present
            )

        def call(given: Any, seen: dict[str, Any]) -> tuple[Any, float]:
            losses: list[float] = []
            host_ctx = types.SimpleNamespace(
                **{"activation": given, "output": given, **seen},
                report_loss=lambda value: losses.append(tensors.to_numpy(value).mean()),
                log=self._log,
            )
            like = map_present(lambda _, leaf: leaf, present, given) if has_result else None
            return tensors.match(fn(given, host_ctx), like, subject), sum(losses, 0.0)

        seen = {name: getattr(ctx, name) for name in _SEEN}
        seen.update({name: widened(value) for name, value in shown.items()})
        seen.update({} if seed is None else {"seed": seed})
        with contextlib.suppress(ValueError):  # Under `attach`, no one need be counting.
            seen["step"] = ctx.step
        like, has_result = (grad, keras.KerasTensor((), "float32")), grad is not None
        return host.call(call, (widened(given), seen), like, what=subject)

    def _log(self, key: str, value: Any, *, weight: float = 1, progress: bool = True) -> None:
        self._sums[f"{self._name}/{key}"] += tensors.to_numpy(value).mean() * weight, weight

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._sums.clear()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self._sums:
            logs.update(numbers(list(self._sums), np.stack(list(self._sums.values()), axis=1)))
