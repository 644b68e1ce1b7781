"""Replicas that each run the step on their own part of a batch, on a backend that has them."""

import contextlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import keras

from keras_extgrad.values import state
from keras_extgrad.values.types import Tensor, Tensors

_Result = TypeVar("_Result")


class Replicas:
    def distributed(self) -> bool:
        """Whether the running code is under a strategy that keeps copies of the variables."""
        return False

    def in_none(self) -> bool:
        """Whether it is under such a strategy, but in none of its replicas."""
        return False

    def count(self) -> int:
        return 1

    def index(self) -> int | Tensor:
        return 0

    def all_sum(self, values: Tensors) -> Tensors:
        return values

    def all_gather(self, value: Tensor) -> Tensor:
        return value

    def taking_turns(self) -> AbstractContextManager[Any]:
        """A context in which a replica's `private.swapped` attributes are hidden from others."""
        return contextlib.nullcontext()

    def once(
        self, function: Callable[[Callable[[], None]], _Result], updates: state.Updates
    ) -> _Result:
        """Runs `function(commit)` once in each process, for all its replicas.

        The replicas must agree on the tensors that it reads. Its assignments reach them all, while
        `commit()` applies each replica's own `updates`.
        """
        return function(lambda: state.commit(updates))

    def scope_of(self, model: keras.Model) -> AbstractContextManager[Any]:
        """The context in which the variables of `model` are made."""
        return contextlib.nullcontext()

    def check(self, model: keras.Model, variables: dict[str, list[keras.Variable]]) -> None:
        """Raises if the replicas of `model` cannot use these variables, listed by their owner."""
