"""Keras's optimizers and its training loop, on one device or under a `tf.distribute` strategy."""

import contextlib
import functools
import types
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import keras
import tensorflow as tf

from keras_extgrad.compat import keras as private
from keras_extgrad.compat import tensorflow as private_tf
from keras_extgrad.values import state, tensors
from keras_extgrad.values.types import Nested, Tensors

from .. import interface
from . import graph, replicas, steps
from .graph import as_raised

_NOTHING = "_no_logs"


class Training(interface.Training):
    def scope_of(self, model: keras.Model) -> AbstractContextManager[Any]:
        if tf.distribute.has_strategy() or not isinstance(
            model.distribute_strategy, replicas.STRATEGIES
        ):
            return contextlib.nullcontext()
        return model.distribute_strategy.scope()

    def optimize(
        self,
        optimizer: keras.Optimizer,
        gradients: Tensors,
        weights: list[keras.Variable],
        *,
        gaps: bool,
        jit: bool,
    ) -> None:
        blind = replicas.distributed()
        apply = functools.partial(
            super().optimize, optimizer, gradients, weights, gaps=gaps, jit=jit
        )
        is_sparse = any(isinstance(gradient, tf.IndexedSlices) for gradient in gradients)
        if jit and graph.current() is not None and not (graph.under_xla() or blind or is_sparse):
            # The calls by hand are graphs, which can raise. XLA makes the update one kernel.
            apply = tf.function(apply, jit_compile=True, autograph=False)
        with private.blind_to_replicas(optimizer) if blind else contextlib.nullcontext():
            apply()

    def guard(
        self, model: keras.Model, function: Callable[..., Any], *, uses_host: bool
    ) -> Callable[..., Any]:
        def guarded(*args: Any) -> Any:
            with as_raised():
                result = function(*args)
            return {} if isinstance(result, dict) and _NOTHING in result else result

        return guarded

    @contextlib.contextmanager
    def updating(self, optimizer: keras.Optimizer, weights: list[keras.Variable]) -> Iterator[None]:
        # Even for one replica, Keras sums the gradients in one IdentityN. The graph optimiser
        # drops the edges from readings to updates that this node implies, and then the node.
        variables = [] if tf.distribute.has_strategy() else [*weights, *optimizer.variables[:1]]
        placed = len({private.stored_value(variable).device for variable in variables}) > 1
        with private.without_reduction(optimizer, _ON_EACH_DEVICE if placed else None):
            yield


def _update_on_device(variable: Any, function: Callable[..., Any], args: Any = (), **_: Any) -> Any:
    with tf.device(variable.device):
        return function(variable, *args)


# Keras hands each variable's update to a strategy, and the default one ignores devices.
_ON_EACH_DEVICE = types.SimpleNamespace(extended=types.SimpleNamespace(update=_update_on_device))


class Trainer(interface.StatefulTrainer):
    @property
    def _mirrored(self) -> bool:
        return isinstance(self.distribute_strategy, replicas.STRATEGIES)

    def make_train_function(self, force: bool = False) -> None:
        with private.swapped(self, train_step=_never_empty(self.train_step)):
            super().make_train_function(force)
        if self._mirrored:
            self.train_function = steps.make_function(self, self.train_step)

    def make_test_function(self, force: bool = False) -> None:
        with private.swapped(self, test_step=_never_empty(self.test_step)):
            super().make_test_function(force)
        if self._mirrored:
            self.test_function = steps.make_function(self, self.test_step)

    def predict_on_batch(self, x: Nested) -> Any:
        x = steps.split(self.distribute_strategy, x) if self._mirrored else x
        return super().predict_on_batch(x)

    def get_metrics_result(self) -> dict[str, Any]:
        """The metrics over all rows, also inside a replica, which has counted only its own."""
        if replicas.count() == 1 or private.symbolic():
            return super().get_metrics_result()
        counters = [v for v in self.metrics_variables if v.aggregation == "sum"]
        totals = replicas.all_sum([tf.convert_to_tensor(counter) for counter in counters])
        with state.Scope(zip(counters, totals, strict=True)):
            return super().get_metrics_result()

    def _first_batch(self, iterator: Any) -> Nested:
        specs = private.dataset_spec(iterator)
        if any(hasattr(s, "shape") and s.shape.rank is None for s in tf.nest.flatten(specs)):
            return None
        return keras.tree.map_structure(_keras_spec, specs)

    def _build_steps(
        self, batch: Nested, build: Callable[[Nested], None], *, training: bool
    ) -> None:
        if self._mirrored:
            build(batch)


def _keras_spec(spec: Any) -> keras.KerasTensor | None:
    spec = private_tf.spec_in_replica(spec)
    return tensors.spec_of(spec) if hasattr(spec, "dtype") else None


def _never_empty(step: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Keras's loop over several steps needs a tensor to return, and a step may log nothing."""

    def padded(data: Any) -> Any:
        logs = step(data)
        return {_NOTHING: tf.zeros(())} if isinstance(logs, dict) and not logs else logs

    return padded
