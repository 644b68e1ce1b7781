"""Where a step runs: on which device, and in which replicas."""

import contextlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, TypeVar

import keras
from keras import ops

from keras_extgrad.values import state
from keras_extgrad.values.types import Tensor, Tensors

_Result = TypeVar("_Result")


class Devices:
    """Where operations run."""

    # Whether the derivative of an operation runs on that operation's device by itself.
    derivatives_follow = False

    def on(self, name: str | None) -> AbstractContextManager[Any]:
        """A context in which operations run on this device, unless it is `None`."""
        return contextlib.nullcontext() if name is None else keras.device(name)

    def for_seeds(self) -> AbstractContextManager[Any]:
        """The context of the counters from which seeds are made, if the host has to read those."""
        return contextlib.nullcontext()


class Dealing(NamedTuple):
    """How `fit` deals out the batches of a `keras.utils.PyDataset`.

    Attributes:
        total: The number of replicas in all processes.
        processes: The number of processes.
        order: The replica that gets each of the equal slices of a batch of this process.
        stride: This process takes only one in so many of the dataset's batches.
    """

    total: int = 1
    processes: int = 1
    order: tuple[int, ...] = (0,)
    stride: int = 1


class Replicas:
    """Replicas that each run the step on their own part of a batch."""

    # Whether each has a process and a model of its own, so that Keras knows nothing of the others.
    are_apart = False

    def distributed(self) -> bool:
        """Whether the running code is under a strategy that keeps copies of the variables."""
        return False

    def in_use(self) -> bool:
        """Whether a step that starts now may have other replicas, or copies of its variables."""
        return self.distributed() or self.count() > 1

    def in_none(self) -> bool:
        """Whether it is under such a strategy, but in none of its replicas."""
        return False

    def count(self) -> int:
        return 1

    def processes(self) -> int:
        """The number of processes that train the model together."""
        return 1

    def index(self) -> int | Tensor:
        return 0

    def all_sum(self, values: Tensors) -> Tensors:
        return values

    def all_gather(self, value: Tensor) -> Tensor:
        return value

    def dealing(self, model: keras.Model | None) -> Dealing:
        """How the batches of `model` reach its replicas. It is for use outside a step."""
        return Dealing()

    def from_processes(self, model: keras.Model | None, numbers: list[int]) -> list[list[int]]:
        """The 64-bit integers that each process gives, outside a step. All have to call it."""
        return [numbers]

    def check_alike(self, description: Any) -> None:
        """Raises in all replicas unless all give the same nested numbers and strings."""

    def aggregated(self, variable: keras.Variable, value: Tensor) -> Tensor:
        """What assigning `value` in each replica is to store, given the `aggregation`."""
        if variable.aggregation == "none" or variable.synchronization == "on_read":
            return value
        if variable.aggregation == "only_first_replica":
            value = ops.where(ops.equal(self.index(), 0), value, ops.zeros_like(value))
        [total] = self.all_sum([value])
        return total / self.count() if variable.aggregation == "mean" else total

    def as_one(self) -> AbstractContextManager[Any]:
        """The context of a loss: no one divides it by the number of replicas, as Keras would.

        The attributes that a replica has `private.swapped` in it are hidden from the others.
        """
        return contextlib.nullcontext()

    def with_all_rows(self) -> AbstractContextManager[Any]:
        """`as_one`, for a loss that has the rows of all replicas and must not gather them again."""
        return contextlib.nullcontext()

    def once(
        self, function: Callable[[Callable[[], None]], _Result], updates: state.Updates
    ) -> _Result:
        """Runs `function(commit)` once in each process, for all its replicas.

        The replicas must agree on the tensors that it reads. Its assignments reach them all, while
        `commit()` applies each replica's own `updates`.
        """
        return function(lambda: state.commit(updates))

    def check(self, model: keras.Model, variables: dict[str, list[keras.Variable]]) -> None:
        """Raises if the replicas of `model` cannot use these variables, listed by their owner."""
