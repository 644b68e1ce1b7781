"""Gradient checkpointing for a model that stays as it is."""

from collections.abc import Callable
from typing import Any

import keras

from keras_extgrad.inside import segments
from keras_extgrad.protocol.context import Context
from keras_extgrad.protocol.hook import GradientHook
from keras_extgrad.values.types import Nested


@keras.saving.register_keras_serializable("keras_extgrad")
class Recompute(GradientHook):
    """Keeps only the arguments of some layers, and runs those again in the backward pass.

    Each becomes what `Stage(layer, recompute=True)` is: its repeat draws the same random numbers,
    updates no statistic, and runs the hooks inside.

    ```python
    kx.attach(lm, kx.Recompute(at="transformer_layer_*"))
    ```

    Args:
        at: The layers, such as the blocks of a transformer.
        name: The hook's name.
    """

    _keeps_rows_apart = True

    def __init__(self, *, at: Any, name: str | None = None) -> None:
        super().__init__(at=at, name=name)

    def around_call(
        self, layer: keras.Layer, call: Callable[..., Nested], ctx: Context
    ) -> Callable[..., Nested]:
        def recomputed(*args: Any, **kwargs: Any) -> Nested:
            options: dict[str, Any] = {"device": None, "recompute": True, "training": ctx.training}
            return segments.run(layer, lambda a: call(*a[0], **a[1]), (args, kwargs), **options)

        return recomputed
