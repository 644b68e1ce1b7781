"""Optimizers, metrics and Keras's own loops."""

import contextlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import keras

from keras_extgrad.compat import keras as private
from keras_extgrad.values.types import Nested, Tensor, Tensors


class Training:
    """Optimizers and metrics."""

    def scope_of(self, model: keras.Model) -> AbstractContextManager[Any]:
        """The context in which the variables of `model` are made."""
        return contextlib.nullcontext()

    def start_alike(self, variables: list[keras.Variable]) -> None:
        """Gives new variables the same values wherever the model has a copy."""

    def apply(
        self,
        optimizer: keras.Optimizer,
        gradients: Tensors,
        weights: list[keras.Variable],
        finite: Tensor | None,
        **options: bool,
    ) -> None:
        """`optimize`, in `updating`. Under a dynamic scale, `finite` says if the gradients are."""
        with self.updating(optimizer, weights):
            self.optimize(optimizer, gradients, weights, **options)

    def optimize(
        self,
        optimizer: keras.Optimizer,
        gradients: Tensors,
        weights: list[keras.Variable],
        *,
        gaps: bool,
        jit: bool,
    ) -> None:
        """Applies gradients as stock `fit` does.

        Args:
            optimizer: The optimizer.
            gradients: With the loss scale in them.
            weights: Their weights.
            gaps: Whether a `None` is no surprise.
            jit: Whether the model has `jit_compile=True`.
        """
        with private.skipping_gaps(optimizer) if gaps else contextlib.nullcontext():
            optimizer.apply(gradients, weights)

    def updating(
        self, optimizer: keras.Optimizer, weights: list[keras.Variable]
    ) -> AbstractContextManager[Any]:
        """A context in which `optimizer` updates each weight after its readings, on its device."""
        return contextlib.nullcontext()

    def count(self, counter: keras.Variable) -> None:
        """Adds 1 to a variable that was made under `devices.for_seeds`."""
        counter.assign(counter.value + 1)

    def guard(
        self, model: keras.Model, function: Callable[..., Any], *, uses_host: bool
    ) -> Callable[..., Any]:
        """Wraps a step function, so that an error reaches the user and leaves the model whole."""
        return function

    def watches(self, layer: keras.Layer) -> bool:
        """Whether the backend's own hooks would run around a call of `layer`."""
        return False


class Trainer(private.Model):
    """Leads the backend's `train_step` and `test_step` to two steps that suit every backend."""

    def _train_on(self, x: Nested, y: Nested, sample_weight: Nested) -> dict[str, Tensor]:
        raise NotImplementedError

    def _test_on(self, x: Nested, y: Nested, sample_weight: Nested) -> dict[str, Tensor]:
        raise NotImplementedError

    def _first_batch(self, iterator: Any) -> Nested:
        """A batch, or its specification, taken from an epoch iterator as stock Keras takes it."""
        return next(iter(iterator))[-1][0]

    def _build_steps(
        self, batch: Nested, build: Callable[[Nested], None], *, training: bool
    ) -> None:
        """Makes what has to exist before the first step. `build` is Keras's part of that."""
        build(batch)

    def _borrowed_variables(self) -> list[keras.Variable]:
        """Variables from outside the model that Keras has to carry from step to step."""
        return []


class StatefulTrainer(Trainer):
    """For a backend whose steps take only the data."""

    def train_step(self, data: Nested) -> dict[str, Tensor]:
        return self._train_on(*keras.utils.unpack_x_y_sample_weight(data))

    def test_step(self, data: Nested) -> dict[str, Tensor]:
        return self._test_on(*keras.utils.unpack_x_y_sample_weight(data))
