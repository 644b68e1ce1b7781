"""What a backward pass can start from."""

import dataclasses
from collections.abc import Callable
from typing import Any

from keras import ops

from keras_extgrad.values import structure
from keras_extgrad.values.types import MaybeTensor, Tensor, Tensors


@dataclasses.dataclass(frozen=True)
class Objective:
    """A loss and its terms, or the seeds for those.

    Attributes:
        loss: What `compute_loss` gives, or `None` if there is nothing for it to compute.
        penalty: The sum of the model's penalties, or `None`.
        terms: Each output's weighted loss, by name.
        added: The part of `penalty` that was given to `add_loss`, or `None`.
        gated: If a hook combines the losses, the value ahead of each one's gate, by the gate's
            key: the loss's name, and a number in case `compute_loss` asks for it again.
        results: For a part whose loss is computed elsewhere, what that loss takes from it.
    """

    loss: MaybeTensor = None
    penalty: MaybeTensor = None
    terms: dict[str, Tensor] = dataclasses.field(default_factory=dict)
    added: Tensor | None = None
    gated: dict[Any, Tensor] = dataclasses.field(default_factory=dict)
    results: Tensors | Any = None

    @property
    def total(self) -> MaybeTensor:
        return self.penalty if self.loss is None else self.loss

    @property
    def unregularized(self) -> MaybeTensor:
        """`total` without the weights' regularisers."""
        if self.loss is None or self.penalty is None:
            return self.added if self.loss is None else self.loss
        regularizers = self.penalty if self.added is None else self.penalty - self.added
        return self.loss - ops.cast(regularizers, self.loss.dtype)

    def mapped(self, function: Callable[[Tensor], Tensor]) -> "Objective":
        """Applies `function` to the loss, the penalties and the terms."""
        found = structure.map_tensors(function, dataclasses.replace(self, gated={}))
        return dataclasses.replace(found, gated=self.gated)
