"""The functions that Keras's loops call under a mirrored strategy.

Keras's own cannot reduce scalar logs across workers or loop over a distributed dataset, and they
give the whole of a `train_on_batch` batch to every replica.
"""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from keras_extgrad.values import structure, tensors

from . import replicas
from .values import Values


def make_function(model: Any, step: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """A function that runs `step` on `steps_per_execution` batches of an iterator."""
    strategy = model.distribute_strategy

    def replica_step(data: Any) -> Any:
        data = tf.nest.map_structure(_unless_optional, data)
        x, _, _ = keras.utils.unpack_x_y_sample_weight(data)
        with replicas.taking_turns():
            return _mean_over_rows(step(data), tensors.rows(x))

    def in_replicas(data: Any) -> Any:
        logs = strategy.run(replica_step, args=(data,))
        return strategy.experimental_local_results(logs)[0]

    def further_steps(iterator: Any, logs: Any) -> Any:
        def body(_: Any, logs: Any) -> tuple[Any, Any]:
            batch = iterator.get_next_as_optional()
            more = batch.has_value()
            return more, tf.cond(more, lambda: in_loop(batch.get_value()), lambda: logs)

        limit = model.steps_per_execution - 1
        return tf.while_loop(
            lambda more, _: more, body, (tf.constant(True), logs), maximum_iterations=limit
        )[1]

    one_step: Any = in_replicas
    if not model.run_eagerly:
        options = {"reduce_retracing": True}
        plain = tf.autograph.experimental.do_not_convert
        one_step = tf.function(plain(one_step), jit_compile=model.jit_compile, **options)
        further_steps = tf.function(plain(further_steps), **options)
    # The collectives of a `tf.function` fail if it is called in a loop, so it is traced again.
    in_loop = one_step if model.jit_compile else in_replicas

    traces: list[tuple[Any, Callable[[Any], Any]]] = []

    def for_spec(spec: Any) -> Callable[[Any], Any]:
        """One trace for all of a dataset's batches, and the same one in every worker."""
        for known, traced in traces:
            if known == spec:
                return traced
        traces.append(
            (spec, one_step if model.run_eagerly else one_step.get_concrete_function(spec))
        )
        return traces[-1][1]

    def function(iterator: Any) -> Any:
        if not isinstance(iterator, tf.distribute.DistributedIterator):
            return one_step(split(strategy, next(iterator)))
        logs = for_spec(iterator.element_spec)(next(iterator))
        return logs if model.steps_per_execution == 1 else further_steps(iterator, logs)

    return function


def _unless_optional(leaf: Any) -> Any:
    """An optional input that was left out travels through `tf.data` as an empty `Optional`."""
    return None if isinstance(leaf, tf.experimental.Optional) else leaf


def _mean_over_rows(logs: Any, rows: Any) -> Any:
    if replicas.count() == 1:
        return logs
    # Double precision leaves a value on which the replicas agree exactly as it is.
    rows = tf.cast(rows, "float64")
    values = [tf.convert_to_tensor(value) for value in tf.nest.flatten(logs)]
    parts = [tf.math.multiply_no_nan(tf.cast(value, "float64"), rows) for value in values]
    size, *sums = replicas.all_sum([rows, *parts])
    dtypes = [value.dtype if value.dtype.is_floating else "float32" for value in values]
    means = [tf.cast(total / size, dtype) for total, dtype in zip(sums, dtypes, strict=True)]
    return tf.nest.pack_sequence_as(logs, means)


def split(strategy: Any, batch: Any) -> Any:
    """Deals out the rows of a whole batch, in the order in which `predict` joins them again."""
    if any(isinstance(leaf, tf.distribute.DistributedValues) for leaf in tf.nest.flatten(batch)):
        return batch
    count, local = strategy.num_replicas_in_sync, len(strategy.extended.worker_devices)

    def deal(leaf: Any) -> Any:
        leaf = tensors.as_batch(leaf)
        size = -(-leaf.shape[0] // count) if len(leaf.shape) else None

        def part(context: Any) -> Any:
            worker, place = divmod(context.replica_id_in_sync_group, local)
            start = (place * (count // local) + worker) * (size or 0)
            return leaf if size is None else Values().take_rows(leaf, start, start + size)

        return strategy.experimental_distribute_values_from_function(part)

    return structure.map_present(deal, batch)
