"""The straight-through estimator."""

from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from keras_extgrad.layers.custom import CustomGradientLayer
from keras_extgrad.values import tensors

_FUNCTIONS: dict[str, Callable[[Any], Any]] = {
    "round": ops.round,
    "floor": ops.floor,
    "sign": lambda x: ops.where(x < 0, -1, 1),
    "step": lambda x: x > 0,
    "one_hot": lambda x: ops.one_hot(ops.argmax(x, axis=-1), x.shape[-1]),
}


@keras.saving.register_keras_serializable("keras_extgrad")
class StraightThrough(CustomGradientLayer):
    """Applies a step function, and passes the gradient back as if it had not.

    The output is exactly that of `function`. `x + stop_gradient(function(x) - x)` rounds it.

    Args:
        function: `"round"`, `"floor"`, `"sign"` (which gives 1 at zero), `"step"`, `"one_hot"`
            (of the largest entry on the last axis), or a function that keeps its input's shape.
        limit: If given, no gradient passes where the input's absolute value exceeds it.
        surrogate: If given, `surrogate(x)` is the slope to use on the way back, in `keras.ops`, as
            for the spikes of a spiking network. The default slope is 1.
        **kwargs: Those of `keras.Layer`.
    """

    def __init__(
        self,
        function: str | Callable[[Any], Any] = "round",
        *,
        limit: float | None = None,
        surrogate: Callable[[Any], Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if isinstance(function, keras.Layer) or not (callable(function) or function in _FUNCTIONS):
            raise ValueError(
                f"`function` must be a plain function or one of {list(_FUNCTIONS)}, but is "
                f"{function!r}. For a layer with weights, subclass `CustomGradientLayer`."
            )
        if limit is not None and not limit > 0:
            raise ValueError(f"`limit` must be positive or None, but is {limit!r}.")
        if surrogate is not None and (
            isinstance(surrogate, keras.Layer) or not callable(surrogate)
        ):
            raise TypeError(f"`surrogate` must be a plain function of `x`, but is {surrogate!r}.")
        self.function, self.limit, self.surrogate = function, limit, surrogate
        self.supports_masking = True

    def forward_pass(self, x: Any) -> tuple[Any, Any]:
        function = _FUNCTIONS[self.function] if isinstance(self.function, str) else self.function
        output = tensors.match(function(x), x, f"The result of the function of '{self.name}'")
        passes = None if self.limit is None else ops.abs(x) <= self.limit
        what = f"The result of the surrogate of '{self.name}'"
        slope = None if self.surrogate is None else tensors.match(self.surrogate(x), x, what)
        return tensors.cast(output, tensors.dtype_of(x)), (passes, slope)

    def backward_pass(self, saved: Any, grad: Any) -> Any:
        passes, slope = saved
        grad = grad if slope is None else grad * tensors.cast(slope, tensors.dtype_of(grad))
        return grad if passes is None else ops.where(passes, grad, 0)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        functions = {"function": self.function, "surrogate": self.surrogate}
        functions = keras.saving.serialize_keras_object(functions)
        return {**super().get_config(), **functions, "limit": self.limit}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "StraightThrough":
        functions = {
            name: keras.saving.deserialize_keras_object(config[name])
            for name in ("function", "surrogate")
            if isinstance(config.get(name), dict)
        }
        return cls(**{**config, **functions})
