"""The peak memory of a training step on TensorFlow, against that of stock `fit`."""

import gc
import statistics
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import keras

from benchmarks import harness

COLUMNS = "Peak memory", "Ours, MiB", "Stock, MiB", "Ratio", "Control", "Target"
STEPS = 9

# Makes a new compiled model, and its batches for `STEPS` steps.
Training = Callable[[], tuple[keras.Model, Sequence[Any]]]


def tensorflow_peak(step: Callable[[], object]) -> int:
    """The most bytes that tensors take during `step`, beyond those that they took before."""
    import tensorflow as tf

    tf.config.experimental.reset_memory_stats("CPU:0")
    before = tf.config.experimental.get_memory_info("CPU:0")["current"]
    step()
    return tf.config.experimental.get_memory_info("CPU:0")["peak"] - before


def peak_bytes(training: Training) -> float:
    """The median, over the steps, of the tensor memory at its peak, the model's own included."""
    gc.collect()
    model, batches = training()
    model.train_on_batch(*batches[0])
    own = sum(v.numpy().nbytes for v in (*model.variables, *model.optimizer.variables))
    steps = (partial(model.train_on_batch, *batch) for batch in batches)
    return own + statistics.median(map(tensorflow_peak, steps))


def row(name: str, ours: Training, stock: Training, target: float) -> tuple[str, ...]:
    """Each round has new models, since a peak depends on the blocks that a model happens to get."""
    found = harness.compare(ours, stock, measure=peak_bytes)
    figures = found.ours / 2**20, found.theirs / 2**20, found.ratio, found.control
    return name, *(f"{figure:.2f}" for figure in figures), harness.verdict(found.ratio, target)


def print_table(rows: harness.Part) -> None:
    # Without oneDNN, a convolution's scratch space is ten times the rest, and varies by chance.
    options = {"KERAS_BACKEND": "tensorflow", "TF_ENABLE_ONEDNN_OPTS": "1"}
    harness.print_table(COLUMNS, harness.rows_from(rows, **options, **harness.COUNTING_MEMORY))
