"""What the server asks of its half of the network, whichever framework runs it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from keras_extgrad.split.errors import SplitError
from keras_extgrad.split.server.accumulation import Turn
from keras_extgrad.split.server.randomness import Generator
from keras_extgrad.split.server.tallies import Score


@dataclass
class Batch:
    """Rows on their way into the server's model.

    Attributes:
        share: The fraction of the client's whole batch that these rows are.
        training: The mode of the layers in a pass that gives gradients.
        seed: Where `Top.forward` starts the random layers.
        is_part: Whether these rows are to add up with others to the step of their whole batch.
        all_labels: The labels of that whole batch, if the client has sent them.
    """

    activations: list[np.ndarray]
    labels: np.ndarray | None = None
    sample_weight: np.ndarray | None = None
    mask: np.ndarray | None = None
    share: float = 1.0
    training: bool = True
    seed: int | None = None
    is_part: bool = False
    all_labels: np.ndarray | None = None


@dataclass
class Result:
    """What a pass gave.

    Attributes:
        gradients: One for each activation.
        update: All that `Top.apply` needs to make the pass count.
        part: If the rows are a part of a batch, they with the output in place of the activations.
    """

    output: np.ndarray | None = None
    loss: float | None = None
    scores: dict[str, Score] = field(default_factory=dict)
    gradients: list[np.ndarray] = field(default_factory=list)
    update: Any = None
    part: Batch | None = None


class Top(Protocol):
    """The server's model. Only `apply` and `load` change its weights.

    Attributes:
        is_distributed: Whether the model or a metric computes on several JAX devices.
        tolerance: The relative error that rounding may leave in `loss_gradient`.
        generators: The global generators that the model may draw from.
    """

    metric_names: list[str]
    has_loss: bool
    trains: bool
    is_distributed: bool
    tolerance: float
    generators: dict[str, Generator]

    @property
    def accumulates(self) -> bool:
        """Whether `apply` can follow a client that accumulates gradients."""

    def infer(self, batch: Batch) -> Result:
        """Gives the output in inference mode, with the loss and scores if there are labels."""

    def differentiate(self, batch: Batch) -> Result:
        """Gives the loss, scores, gradients and update."""

    def forward(self, batch: Batch) -> tuple[np.ndarray, Callable[[np.ndarray], Result]]:
        """Gives the output, and its backward pass at the present weights."""

    def loss_gradient(self, part: Batch) -> np.ndarray:
        """Gives the gradient at the output that `differentiate` takes for a `Result.part`."""

    def apply(self, updates: list[Any], weights: list[float], turn: Turn) -> None:
        """Takes one optimizer step on the weighted sum of the updates, or holds it for later."""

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
