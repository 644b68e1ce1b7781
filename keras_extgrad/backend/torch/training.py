"""Keras's training loop on PyTorch."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import keras
import torch

from keras_extgrad.compat import keras as private
from keras_extgrad.values import state, structure
from keras_extgrad.values.types import Nested, Tensor, Tensors

from .. import interface
from . import optimizers, replicas
from .randomness import random_state
from .values import Values


@functools.cache
def _compiled_apply() -> Callable[..., None]:
    return torch.compile(lambda optimizer, *args: optimizer.apply(*args))


class Training(interface.Training):
    _watch = optimizers.Watch()

    def is_own_optimizer(self, value: Any) -> bool:
        return isinstance(value, torch.optim.Optimizer)

    def steps_taken(self, optimizer: Any) -> int:
        return optimizers.steps_taken(optimizer)

    def listen(self, listener: interface.Listener | None) -> None:
        self._watch.stop() if listener is None else self._watch.start(listener)

    def optimize(
        self,
        optimizer: keras.Optimizer,
        gradients: Tensors,
        weights: list[keras.Variable],
        *,
        gaps: bool,
        jit: bool,
    ) -> None:
        with torch.no_grad():
            if jit and not gaps:
                return _compiled_apply()(optimizer, gradients, weights)
            return super().optimize(optimizer, gradients, weights, gaps=gaps, jit=jit)

    def knowing(self, optimizer: keras.Optimizer, finite: Tensor) -> AbstractContextManager[Any]:
        if type(optimizer) is not keras.optimizers.LossScaleOptimizer:
            return contextlib.nullcontext()
        return private.swapped(optimizer, check_finite=lambda _: finite)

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
    train_function: Any
    test_function: Any

    def train_step(self, data: Nested) -> dict[str, Tensor]:
        return super().train_step(structure.map_tensors(Values().here, data))

    def test_step(self, data: Nested) -> dict[str, Tensor]:
        return super().test_step(structure.map_tensors(Values().here, data))

    def make_train_function(self, force: bool = False) -> None:
        with self._making():
            super().make_train_function(force)
        self.train_function = replicas.in_step(self.train_function)

    def make_test_function(self, force: bool = False) -> None:
        with self._making():
            super().make_test_function(force)
        self.test_function = replicas.in_step(self.test_function)

    def make_predict_function(self, force: bool = False) -> None:
        with self._making():
            super().make_predict_function(force)

    @contextlib.contextmanager
    def _making(self) -> Iterator[None]:
        """The replicas sum the gradients. Only a `train_step` of one's own can use `ddp_model`."""
        is_own = type(self).train_step is not Trainer.train_step
        ddp = contextlib.nullcontext() if is_own else private.without_ddp(self)
        with ddp, private.without_jit(self):
            yield

    def get_metrics_result(self) -> dict[str, Any]:
        if (group := replicas.batch_group()) is None or not group.rank():
            return super().get_metrics_result()
        # Keras sums every variable over the processes, also one that has the whole batch's value.
        whole = self.metrics_variables
        if not replicas.is_sharded():
            whole = [v for v in whole if v.aggregation == "only_first_replica"]
        with state.Scope((v, torch.zeros_like(v.value)) for v in whole):
            return super().get_metrics_result()

    def _first_batch(self, iterator: Any) -> Nested:
        # A data loader draws a seed when it starts, which must happen as often as in stock Keras.
        with contextlib.nullcontext() if private.has_unbuilt_parts(self) else random_state()():
            return super()._first_batch(iterator)

    def _build_steps(
        self, batch: Nested, build: Callable[[Nested], None], *, training: bool
    ) -> None:
        build(batch)
        if training or self.train_function is None:
            slots = self.optimizer.variables if training else []
            with replicas.meeting():
                replicas.Replicas().align([*self.variables, *slots])
