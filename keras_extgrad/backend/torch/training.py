"""Keras's training loop on PyTorch."""

import contextlib
from collections.abc import Callable
from typing import Any

import keras
import torch

from keras_extgrad import private
from keras_extgrad.values.types import Nested, Tensor, Tensors

from .. import interface
from .randomness import random_state


class Training(interface.Training):
    def optimize(
        self,
        optimizer: keras.Optimizer,
        gradients: Tensors,
        weights: list[keras.Variable],
        *,
        gaps: bool,
    ) -> None:
        with torch.no_grad():
            super().optimize(optimizer, gradients, weights, gaps=gaps)

    def watches(self, layer: keras.Layer) -> bool:
        forward = layer._forward_hooks or layer._forward_pre_hooks
        return bool(forward or layer._backward_hooks or layer._backward_pre_hooks)

    # Every step needs the next two, and Keras's versions take a tenth of a small model's step.

    def count(self, variable: keras.Variable) -> None:
        if private.stateless_scope() is not None:
            return super().count(variable)
        private.stored_value(variable).add_(1)

    def add_to_mean(self, mean: keras.metrics.Mean, value: Tensor, weight: Any) -> None:
        is_plain = isinstance(value, torch.Tensor) and not value.ndim and weight is not None
        if not is_plain or private.stateless_scope() is not None:
            return super().add_to_mean(mean, value, weight)
        total = private.stored_value(mean.total)
        total.add_(value.detach().to(total) * weight)
        private.stored_value(mean.count).add_(weight)


class Trainer(interface.StatefulTrainer):
    def make_train_function(self, force: bool = False) -> None:
        super().make_train_function(force)
        if getattr(self, "ddp_model", None) is not None:
            self.train_function = None
            raise ValueError(
                "A `torch.distributed` process group is open, but ExtGradModel does not average "
                "gradients over processes on the PyTorch backend, as stock `fit` would. Use one "
                "process, or another backend."
            )

    def _first_batch(self, iterator: Any) -> Nested:
        # A data loader draws a seed when it starts, which must happen as often as in stock Keras.
        with contextlib.nullcontext() if private.has_unbuilt_parts(self) else random_state()():
            return super()._first_batch(iterator)

    def _guard(self, function: Callable[..., Any], *, uses_host: bool) -> Callable[..., Any]:
        if self.jit_compile:
            raise ValueError(
                "ExtGradModel cannot run under torch.compile, which `jit_compile=True` asks for on "
                "the PyTorch backend. Compile with `jit_compile=False` or 'auto'."
            )
        if keras.distribution.distribution() is not None:
            raise ValueError(
                "ExtGradModel does not support `keras.distribution` on the PyTorch backend. "
                "Use one device, or the JAX backend."
            )
        return function
