"""Lets only positive gradients go back through each ReLU, in whatever form a model has it."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
from keras import ops

from keras_extgrad import backend
from keras_extgrad.compat import keras as private
from keras_extgrad.compat import loaded, patches
from keras_extgrad.explain.backends import framework
from keras_extgrad.explain.backends.base import Guide, guide
from keras_extgrad.values.types import Tensor


@contextlib.contextmanager
def guided_by(own: Guide) -> Iterator[None]:
    """The context of both passes. No function that is traced inside is used outside."""
    patches.make("guide")
    token = guide.set(own)
    try:
        with backend.compiler.in_variant(own), framework.guided():
            yield
    finally:
        guide.reset(token)


def check_reachable(model: keras.Model) -> None:
    for layer in private.sublayers(model, recursive=True) if backend.compiler.compiles else ():
        if loaded.is_instance(layer, "keras_extgrad.layers.torch_module", "TorchModule"):
            raise ValueError(
                f"Guided backprop cannot reach a ReLU in the PyTorch module of '{layer.name}'. "
                "Use the PyTorch backend, or another method."
            )


@patches.wrapper_for("relu")
def _guided(relu: Callable[..., Tensor]) -> Any:
    def wrapper(
        x: Tensor, negative_slope: float = 0.0, max_value: Any = None, threshold: float = 0.0
    ) -> Tensor:
        if (own := guide.get()) is None or not (negative_slope or threshold):
            return relu(x, negative_slope, max_value, threshold)
        if not negative_slope:
            return own.output(relu(x, negative_slope, max_value, threshold))
        above = x if max_value is None else ops.minimum(x, max_value)
        return ops.where(x > threshold, above, negative_slope * (x - threshold))

    return staticmethod(wrapper)


def _while_guiding(formula: Callable[[Tensor], Tensor]) -> Callable[[Any], Any]:
    """Makes wrappers that compute `formula` in place of a function or a method."""

    def wrap(original: Callable[..., Tensor]) -> Callable[..., Tensor]:
        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Tensor:
            if guide.get() is None:
                return original(*args, **kwargs)
            return formula(kwargs["x"] if "x" in kwargs else args[-1])

        return wrapper

    return wrap


patches.wrapper_for("hard_sigmoid")(_while_guiding(lambda x: ops.clip(x / 6 + 0.5, 0, 1)))
patches.wrapper_for("hard_silu")(_while_guiding(lambda x: x * ops.hard_sigmoid(x)))
