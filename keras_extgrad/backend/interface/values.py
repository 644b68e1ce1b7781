"""What `keras.ops` cannot do with a backend's tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
from keras import ops

from keras_extgrad.values import tensors
from keras_extgrad.values.types import Tensor, Tensors


class Values:
    # Whether `x *= 2` changes the tensor that `x` names.
    writes_in_place = False

    def is_differentiable(self, value: Any) -> bool:
        """Whether `value` is a floating-point or complex tensor."""
        return ops.is_tensor(value) and tensors.is_float(value)

    def scalar(self, value: Any) -> Tensor:
        """A number, or a tensor that holds one, as a float32 tensor."""
        return ops.cast(value, "float32")

    def ones_like(self, tensor: Tensor) -> Tensor:
        return ops.ones_like(tensor)

    def all_finite(self, gradients: Tensors) -> Tensor:
        finite = [ops.all(ops.isfinite(self.entries(gradient))) for gradient in gradients]
        return ops.all(ops.stack(finite)) if finite else ops.convert_to_tensor(True)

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
        """A tensor with the value and history of `value`, to which a write changes nothing else."""
        return value

    def version(self, value: Any) -> int:
        """How often `value` has been written to, or -1 if no one counts."""
        return 0
