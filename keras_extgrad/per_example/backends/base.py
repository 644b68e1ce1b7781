"""Runs a function on each row of a batch, and undoes what a pass keeps of its rows."""

import contextlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import keras
from keras import ops

from keras_extgrad.values import state
from keras_extgrad.values.types import Native, Tensor, Tensors


class Rows:
    # Whether `vectorize` is fast outside compiled code too.
    vectorizes = False

    def map_rows(
        self, function: Callable[[Tensors, Tensor], Tensors], batch: list[Native]
    ) -> Tensors:
        """Stacks what `function` gives for each row of some tensors and a number for its seeds.

        Where the backend `vectorizes`, it raises for code that cannot run like that.
        """
        indices = ops.arange(len(batch[0]), dtype="int32")
        results = [function(row, index) for index, *row in zip(indices, *batch, strict=True)]
        return [ops.stack(list(column)) for column in zip(*results, strict=True)]

    def for_rows(self, weights: list[keras.Variable]) -> state.Values:
        """The values that weights need for `function` in `map_rows` to take their gradients."""
        return []

    def vectorize(self, function: Callable[[Tensors], Tensors], batch: Tensors) -> Tensors:
        """`map_rows` without the index, in the fastest form. Not all code can run in that."""
        return self.map_rows(lambda row, _: function(row), batch)

    def holds_state(self, value: Any) -> bool:
        """Whether `value` is an object of the backend's that code can write to in place."""
        return False

    def restoring(
        self, model: keras.Model, held: list[tuple[str, Any]]
    ) -> AbstractContextManager[list[str]]:
        """A context that undoes writes to the named objects, and to those in the model's modules.

        At its end, the list has the name of each that was written to.
        """
        return contextlib.nullcontext([])
