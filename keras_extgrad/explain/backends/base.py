"""Reaches the backend's own ReLU, by whatever name a model calls it."""

import contextlib
import contextvars
import dataclasses
from contextlib import AbstractContextManager
from typing import Any

from keras import ops

from keras_extgrad import autodiff
from keras_extgrad.values.types import Tensor


@dataclasses.dataclass(eq=False)
class Guide:
    """Guides the ReLUs of one model. Doing so twice at one of them changes nothing.

    Attributes:
        has_met: Whether it has met a ReLU, in this call or in one that was traced earlier.
    """

    has_met: bool = False

    def gradient(self, gradient: Tensor) -> Tensor:
        """What goes into a ReLU's own derivative."""
        self.has_met = True
        return ops.maximum(gradient, ops.zeros_like(gradient))

    def output(self, output: Tensor) -> Tensor:
        """The output of a ReLU, with that in its backward pass."""

        def backward(_: Any, gradient: Tensor | None) -> Tensor | None:
            return None if gradient is None else self.gradient(gradient)

        return autodiff.attach(output, output, (), backward)


guide = contextvars.ContextVar[Guide | None]("guide", default=None)


class Relus:
    def guided(self) -> AbstractContextManager[Any]:
        """What both passes need to run in, besides the patches, for `guide` to meet each ReLU."""
        return contextlib.nullcontext()
