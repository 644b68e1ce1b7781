"""Keras's training loop on PyTorch."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import keras
import torch

from keras_extgrad.compat import keras as private
from keras_extgrad.compat.torch import module_hooks
from keras_extgrad.values import state, structure
from keras_extgrad.values.types import Nested, Tensor, Tensors

from .. import interface
from . import replicas
from .randomness import random_state


@functools.cache
def _compiled_apply() -> Callable[..., None]:
    return torch.compile(lambda optimizer, *args: optimizer.apply(*args))


class Training(interface.Training):
    def count(self, counter: keras.Variable) -> None:
        if private.stateless_scope() is not None:
            return super().count(counter)
        counter.value.add_(1)  # `assign` would send it to Keras's device, and wait to get it back.

    def apply(
        self,
        optimizer: keras.Optimizer,
        gradients: Tensors,
        weights: list[keras.Variable],
        finite: Tensor | None,
        **options: bool,
    ) -> None:
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.no_grad())
            if type(optimizer) is keras.optimizers.LossScaleOptimizer:
                # It would wait for the device once more, to learn what is known.
                stack.enter_context(private.swapped(optimizer, check_finite=lambda _: finite))
            if options["gaps"]:
                stack.enter_context(private.skipping_gaps(optimizer))
            elif options["jit"]:
                return _compiled_apply()(optimizer, gradients, weights)
            return optimizer.apply(gradients, weights)

    def start_alike(self, variables: list[keras.Variable]) -> None:
        replicas.Replicas().align(variables)

    def watches(self, layer: keras.Layer) -> bool:
        return any(module_hooks(layer))


def _unpacked(data: Nested) -> tuple[Nested, Nested, Nested]:
    """A batch's inputs, labels and weights, on the device in force."""
    leaves, skeleton = structure.flatten(data)
    device = private.torch_device()
    moved = [leaf.to(device) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
    if not all(map(operator.is_, moved, leaves)):
        data = structure.unflatten(skeleton, moved)
    return keras.utils.unpack_x_y_sample_weight(data)


def _in_all_processes(function: Callable[[list[Nested]], Any]) -> Callable[[list[Nested]], Any]:
    together = replicas.in_step(function)
    return lambda batches: (together if torch.distributed.is_initialized() else function)(batches)


class Trainer(interface.Trainer):
    train_function: Any
    test_function: Any

    def train_step(self, data: Nested) -> dict[str, Tensor]:
        return self._train_on(*_unpacked(data))

    def test_step(self, data: Nested) -> dict[str, Tensor]:
        return self._test_on(*_unpacked(data))

    def make_train_function(self, force: bool = False) -> None:
        with self._making():
            super().make_train_function(force)
        self.train_function = _in_all_processes(self.train_function)

    def make_test_function(self, force: bool = False) -> None:
        with self._making():
            super().make_test_function(force)
        self.test_function = _in_all_processes(self.test_function)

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
        if not torch.distributed.is_initialized() or not replicas.batch_group().rank():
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
