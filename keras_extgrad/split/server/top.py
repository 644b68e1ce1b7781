"""What the server asks of its half of the network, whichever framework runs it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from keras_extgrad.split.errors import SplitError


@dataclass
class Batch:
    """Rows on their way into the server's model.

    Attributes:
        share: The fraction of the client's whole batch that these rows are.
        training: The mode of the layers in a pass that gives gradients.
        seed: Where `Top.forward` starts the random layers.
    """

    activations: list[np.ndarray]
    labels: np.ndarray | None = None
    sample_weight: np.ndarray | None = None
    mask: np.ndarray | None = None
    share: float = 1.0
    training: bool = True
    seed: int | None = None


@dataclass
class Result:
    """What a pass gave.

    Attributes:
        gradients: One for each activation.
        update: All that `Top.apply` needs to make the pass count.
    """

    output: np.ndarray | None = None
    loss: float | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    gradients: list[np.ndarray] = field(default_factory=list)
    update: Any = None


class Top(Protocol):
    """The server's model. Only `apply` and `load` change its weights."""

    metric_names: list[str]
    has_loss: bool
    trains: bool

    def infer(self, batch: Batch) -> Result:
        """Gives the output in inference mode, with the loss and metrics if there are labels."""

    def differentiate(self, batch: Batch) -> Result:
        """Gives the loss, metrics, gradients and update."""

    def forward(self, batch: Batch) -> tuple[np.ndarray, Callable[[np.ndarray], Result]]:
        """Gives the output, and its backward pass at the present weights."""

    def apply(self, updates: list[Any], weights: list[float]) -> None:
        """Takes one optimizer step on the weighted sum of the updates."""

    def size(self) -> int:
        """Gives the bytes of the model's weights."""

    def state(self) -> Any:
        """Gives the model's and the optimizer's state as a tree of arrays."""

    def load(self, state: Any) -> None:
        """Sets what `state` gave."""

    def named(self, state: Any) -> dict[str, np.ndarray]:
        """Gives the model's own arrays in `state`, by the names that it has for them."""

    def export(self, path: Path) -> None:
        """Writes the model to a file that its framework reads."""


def check_classes(labels: np.ndarray, count: int) -> None:
    """Raises for a class index that the model has no output for."""
    if labels.size and not 0 <= labels.min() <= labels.max() < count:
        raise SplitError(
            f"The labels range from {labels.min()} to {labels.max()}, but the server's model has "
            f"{count} classes. Labels must lie in 0 to {count - 1}.",
            "batch",
        )


def accuracy(
    output: np.ndarray, labels: np.ndarray, mask: np.ndarray | None, *, axis: int, threshold: float
) -> float:
    """The share of right answers: binary for a single output, else over the classes on `axis`."""
    if output.ndim == 1 or output.shape[axis] == 1:
        right = (output > threshold) == (labels.reshape(output.shape) > 0.5)
    else:
        guesses = output.argmax(axis)
        classes = labels.argmax(axis) if labels.shape == output.shape else labels
        right = guesses == classes.reshape(guesses.shape)
    if mask is not None and right.shape[: mask.ndim] == mask.shape:
        right = right[mask]
    return float(right.mean()) if right.size else 0.0
