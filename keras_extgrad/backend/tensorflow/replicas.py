"""Replicas under `MirroredStrategy` and `MultiWorkerMirroredStrategy`.

Replicas cannot meet inside a conditional, and an update is full of both: skipped steps, loss
scaling and gradient accumulation are conditionals, and optimizers meet to sum their gradients.
So the replicas sum first, and the update then runs outside them, where an assignment reaches
every copy of a variable.
"""

import collections
import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import keras
import tensorflow as tf

from keras_extgrad.compat import keras as private
from keras_extgrad.compat import tensorflow as private_tf
from keras_extgrad.values import state
from keras_extgrad.values.types import Tensor, Tensors

from .. import interface

_Result = TypeVar("_Result")

STRATEGIES = (tf.distribute.MirroredStrategy, tf.distribute.MultiWorkerMirroredStrategy)

# TensorFlow's NCCL kernels take only float16, float32, float64, int32 and int64.
_SUMMED_AS = {
    tf.bfloat16: tf.float32,
    **dict.fromkeys((tf.bool, tf.int8, tf.uint8, tf.int16, tf.uint16), tf.int32),
    tf.uint32: tf.int64,
}


def distributed() -> bool:
    return isinstance(tf.distribute.get_strategy(), STRATEGIES)


def count() -> int:
    context = tf.distribute.get_replica_context()
    return 1 if context is None else context.num_replicas_in_sync


def all_sum(values: Tensors) -> Tensors:
    if count() == 1 and not private_tf.counts_one_replica(tf.distribute.get_strategy()):
        return values
    # The values of one reduction may be packed into one tensor.
    kinds: dict[Any, dict[int, Tensor]] = collections.defaultdict(dict)
    for index, value in enumerate(values):
        value = _placed(tf.cast(value, _SUMMED_AS.get(value.dtype, value.dtype)))
        kinds[value.dtype, isinstance(value, tf.IndexedSlices)][index] = value
    sums = {}
    for kind in kinds.values():
        sums.update(tf.distribute.get_replica_context().all_reduce("SUM", kind))
    return [_shaped(sums[index], value) for index, value in enumerate(values)]


@contextlib.contextmanager
def taking_turns() -> Iterator[None]:
    """Keeps what this replica has swapped from the others, which use the same layers.

    Replicas are threads that run one at a time, each until its next `merge_call`. The wrapper is on
    this replica's own context, and goes with it.
    """
    context = tf.distribute.get_replica_context()
    if count() == 1 or "merge_call" in vars(context):
        yield
        return
    context.merge_call = private.unswapped()(context.merge_call)
    try:
        yield
    finally:
        del context.merge_call


@contextlib.contextmanager
def _as_one() -> Iterator[None]:
    with taking_turns(), private_tf.counting_one_replica(tf.distribute.get_strategy()):
        yield


class Replicas(interface.Replicas):
    def distributed(self) -> bool:
        return distributed()

    def in_none(self) -> bool:
        return distributed() and tf.distribute.in_cross_replica_context()

    def count(self) -> int:
        return count()

    def processes(self) -> int:
        strategy = tf.distribute.get_strategy()
        return 1 if count() == 1 else count() // len(strategy.extended.worker_devices)

    def index(self) -> int | Tensor:
        return 0 if count() == 1 else tf.distribute.get_replica_context().replica_id_in_sync_group

    def all_sum(self, values: Tensors) -> Tensors:
        return all_sum(values)

    def all_gather(self, value: Tensor) -> Tensor:
        if count() == 1:
            return value
        if isinstance(value, tf.RaggedTensor):
            parts = map(self.all_gather, (value.values, value.row_lengths()))
            return tf.RaggedTensor.from_row_lengths(*parts, validate=False)
        if isinstance(value, tf.SparseTensor):
            shapes, first_axis = (
                self.all_gather(value.dense_shape[None]),
                tf.one_hot(0, len(value.shape), dtype="int64"),
            )
            indices = value.indices + first_axis * tf.reduce_sum(shapes[: self.index(), 0])
            shape = tf.concat([tf.reduce_sum(shapes[:, :1], 0), tf.reduce_max(shapes[:, 1:], 0)], 0)
            return tf.SparseTensor(self.all_gather(indices), self.all_gather(value.values), shape)
        wide = tf.cast(value, _SUMMED_AS.get(value.dtype, value.dtype))
        gathered = tf.distribute.get_replica_context().all_gather(_placed(wide), 0)
        gathered.set_shape([None, *value.shape[1:]])
        return tf.cast(gathered, value.dtype)

    def as_one(self) -> AbstractContextManager[Any]:
        return contextlib.nullcontext() if count() == 1 else _as_one()

    @contextlib.contextmanager
    def with_all_rows(self) -> Iterator[None]:
        alone = {
            "all_gather": lambda value, *_, **__: value,
            "all_reduce": lambda _, value, **__: value,
        }
        with _as_one(), private.swapped(tf.distribute.get_replica_context(), **alone):
            yield

    def dealing(self, model: keras.Model | None) -> interface.Dealing:
        if model is None or not isinstance(strategy := model.distribute_strategy, STRATEGIES):
            return interface.Dealing()
        total, local = strategy.num_replicas_in_sync, len(strategy.extended.worker_devices)
        # The workers take the slices in turn, and each numbers its own replicas in a row.
        order = [first + place for place in range(local) for first in range(0, total, local)]
        return interface.Dealing(total, total // local, tuple(order))

    def from_processes(self, model: keras.Model | None, numbers: list[int]) -> list[list[int]]:
        if model is None or self.dealing(model).processes == 1:
            return [numbers]
        strategy = model.distribute_strategy
        own = strategy.experimental_distribute_values_from_function(
            lambda _: tf.constant([numbers], tf.int64)
        )
        return strategy.gather(own, 0).numpy()[:: len(strategy.extended.worker_devices)].tolist()

    def once(
        self, function: Callable[[Callable[[], None]], _Result], updates: state.Updates
    ) -> _Result:
        if not distributed():
            return super().once(function, updates)
        if self.in_none():
            with private_tf.without_merge_calls(tf.distribute.get_strategy()):
                return super().once(function, updates)

        def merged(strategy: Any, brought: Any) -> Callable[[], _Result]:
            def commit() -> None:
                for index, replica in enumerate(strategy.experimental_local_results(brought)):
                    for variable, value in replica.updates.values():
                        copies = strategy.experimental_local_results(private.stored_value(variable))
                        for copy in copies[index : index + 1]:
                            copy.assign(tf.cast(value, copy.dtype))

            # Of the replicas' functions, TensorFlow keeps the first, with the first one's tensors.
            first = strategy.extended.worker_devices[0]
            with tf.device(first), private_tf.without_merge_calls(strategy):
                result = function(commit)
            return lambda: result

        own = _Replica({key: (v, self.aggregated(v, x)) for key, (v, x) in updates.items()})
        return tf.distribute.get_replica_context().merge_call(merged, args=(own,))()

    def check(self, model: keras.Model, variables: dict[str, list[keras.Variable]]) -> None:
        strategy = model.distribute_strategy
        expected = strategy if isinstance(strategy, STRATEGIES) else None
        if expected is None and strategy.num_replicas_in_sync > 1:
            raise ValueError(
                f"Model '{model.name}' is under a {type(strategy).__name__}, which is not "
                "supported. Use MirroredStrategy or MultiWorkerMirroredStrategy."
            )
        for owner, listed in variables.items():
            for variable in listed:
                found = getattr(private.stored_value(variable), "distribute_strategy", None)
                if found is not expected:
                    raise ValueError(
                        f"{owner} has a variable, '{variable.path}', that was made "
                        f"{_where(found)}, but model '{model.name}' runs {_where(expected)}. "
                        "Create the network, its hooks, the ExtGradModel, the optimizer and the "
                        "metrics inside `with strategy.scope():`, all with the same strategy."
                    )


@dataclasses.dataclass
class _Replica:
    """What one replica brings to `once`. TensorFlow would look into a list or a dict."""

    updates: state.Updates


def _placed(value: Tensor) -> Tensor:
    """A reduction goes to the device of its value, and a variable's value is read on none."""
    return tf.identity(value)


def _shaped(total: Tensor, value: Tensor) -> Tensor:
    if isinstance(total, tf.Tensor):
        total.set_shape(value.shape)
    return tf.cast(total, value.dtype)


def _where(strategy: Any) -> str:
    return "without a strategy" if strategy is None else f"under a {type(strategy).__name__}"
