"""What `keras.ops` cannot do with tensors."""

import abc
from collections.abc import Callable, Sequence
from typing import Any

import keras
from keras import ops

from keras_extgrad.values import tensors
from keras_extgrad.values.types import Same, Tensor, Tensors


class Values(abc.ABC):
    """What `keras.ops` cannot do with a backend's tensors."""

    # Whether `x *= 2` changes the tensor that `x` names.
    writes_in_place = False

    # Whether the backend has neither ragged nor sparse tensors.
    are_all_dense = False

    is_differentiable = staticmethod(tensors.is_differentiable)

    def all_finite(self, gradients: Tensors) -> Tensor:
        finite = [ops.all(ops.isfinite(self.entries(gradient))) for gradient in gradients]
        return ops.all(ops.stack(finite)) if finite else ops.convert_to_tensor(True)

    def here(self, value: Same, like: Tensor | None = None) -> Same:
        """`value` on the device of `like`, or on that in force, if it would not go by itself."""
        return value

    @abc.abstractmethod
    def is_on_host(self, tensor: Tensor) -> bool:
        """Whether `tensor` is sure to be in the CPU's memory."""

    def fetch(self, scalars: Tensors) -> Tensors:
        """Scalars that Python is going to read, after one wait for the device instead of many."""
        return scalars

    # Ragged and sparse tensors

    def is_sparse(self, tensor: Tensor) -> bool:
        return False

    def entries(self, tensor: Tensor) -> Tensor:
        """The dense tensor of the numbers that a ragged or sparse tensor holds, or `tensor`."""
        return tensor

    def with_entries(self, like: Tensor, entries: Tensor) -> Tensor:
        """The reverse of `entries`: these numbers in the layout of `like`."""
        return entries

    def map_entries(self, function: Callable[[Tensor], Tensor], gradient: Tensor) -> Tensor:
        """Applies an elementwise linear function to a gradient, which stays sparse if it is."""
        return self.with_entries(gradient, function(self.entries(gradient)))

    def from_dense(self, tensor: Tensor, spec: keras.KerasTensor) -> Tensor:
        """`tensor` as a ragged or sparse one, if `spec` is and it is not."""
        return tensor

    def dense(self, gradient: Tensor) -> Tensor:
        """A gradient that lists only some rows, as an Embedding's may, with all its rows."""
        return gradient

    def lists_rows(self, gradient: Tensor) -> bool:
        """Whether it is such a gradient."""
        return False

    def shaped_like(self, gradient: Tensor, weight: keras.Variable) -> Tensor:
        """`gradient`, with the sizes of `weight` for those that a trace has left open."""
        return gradient

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        """The sum of two gradients, which is sparse if both are."""
        return a + b

    def take_rows(self, tensor: Tensor, start: Any, stop: Any) -> Tensor:
        return tensor[start:stop]

    def join_rows(self, parts: Sequence[Tensor]) -> Tensor:
        return ops.concatenate(parts)

    # Writes in place

    def hold(self, value: Tensor, *, copy: bool) -> Tensor:
        """A variable's value as of now. Without `copy`, it lasts only until `version` changes."""
        return value

    def copy(self, value: Any) -> Any:
        """A tensor `here`, with the value and history of `value`, that shares no memory."""
        return value

    def version(self, value: Any) -> int:
        """How often `value` has been written to, or -1 if no one counts."""
        return 0
