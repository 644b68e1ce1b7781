"""Adds noise to a gradient."""

from typing import Any

import keras
from keras import ops

from keras_extgrad.autodiff import map_entries
from keras_extgrad.hooks.seeds import checked_seed, seed_weight
from keras_extgrad.protocol.context import Context
from keras_extgrad.protocol.hook import GradientHook, read_only
from keras_extgrad.protocol.settings import NeededSetting
from keras_extgrad.values import tensors


@keras.saving.register_keras_serializable("keras_extgrad")
class Noise(GradientHook):
    """Adds Gaussian noise to each value of the gradient.

    The noise is new for each step, site, call, micro-batch and replica. It depends on nothing
    else, so a resumed run draws what the original would have.

    Args:
        stddev: The standard deviation: a number, or a schedule of the step.
        seed: Makes the noise repeatable.
        at: The sites. The default is the model's output.
        name: The hook's name.
    """

    stddev = NeededSetting(minimum=0)

    def __init__(
        self, stddev: Any, seed: int | None = None, *, at: Any = None, name: str | None = None
    ) -> None:
        super().__init__(at=at, name=name)
        self.stddev, self.seed = stddev, checked_seed(seed, self)

    def build(self, shapes: dict[str, Any]) -> None:
        self.saved_seed = seed_weight(self.seed, self)

    @read_only
    def on_gradient(self, grad: Any, ctx: Context) -> Any:
        stddev, seeds = self.value_of("stddev", ctx), ctx.seeds(self.saved_seed)

        def add_noise(leaf: Any) -> Any:
            def draw() -> Any:
                return ops.cast(
                    stddev * keras.random.normal(ops.shape(leaf), seed=seeds), leaf.dtype
                )

            return leaf + (draw() + 1j * draw() if tensors.is_complex(leaf) else draw())

        return map_entries(add_noise, grad)
