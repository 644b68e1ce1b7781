"""`Recompute` on a KerasHub GPT-2, on TensorFlow. It runs in the environment that has KerasHub."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import keras
import keras_hub
import numpy as np
import tensorflow as tf

import keras_extgrad as kx
from benchmarks import harness, models
from benchmarks.peaks import tensorflow_peak
from benchmarks.stages import MEMORY_COLUMNS, against_the_first

WORDS, DEPTH, WIDTH, ROWS, LENGTH = 1000, 12, 256, 8, 256


def gpt2(scope: Any = None) -> keras.Model:
    keras.utils.set_random_seed(0)
    with scope or contextlib.nullcontext():
        backbone = keras_hub.models.GPT2Backbone(WORDS, DEPTH, 4, WIDTH, 4 * WIDTH, 0.1, LENGTH)
        return keras_hub.models.GPT2CausalLM(backbone, preprocessor=None)


def fitting(model: keras.Model, **mode: bool) -> Callable[[], object]:
    tokens = np.random.default_rng(0).integers(0, WORDS, (ROWS, LENGTH), "int32")
    data = tf.data.Dataset.from_tensors(
        ({"token_ids": tokens, "padding_mask": np.ones_like(tokens)}, tokens)
    )
    model.compile(
        keras.optimizers.SGD(1e-4), models.LOSS, weighted_metrics=[], jit_compile=False, **mode
    )
    return lambda: models.fit(model, data)


def recomputation() -> Iterator[tuple[str, ...]]:
    attached, ours = gpt2(), ("`Recompute`, attached", "`Recompute` in `hooks=`")
    kx.attach(attached, kx.Recompute(at="transformer_layer_*"))
    wrapped = kx.ExtGradModel(gpt2(), hooks=kx.Recompute(at="transformer_layer_*"))
    blocks = [f"transformer_layer_{depth}" for depth in range(DEPTH)]
    scope = keras.RematScope("list_of_layers", layer_names=blocks)
    steps = {
        "GPT-2, stock `fit`": (stock := fitting(gpt2())),
        "GPT-2, stock `fit` again (control)": stock,
        ours[0]: fitting(attached),
        ours[1]: fitting(wrapped),
        "GPT-2, stock `fit`, eager": fitting(gpt2(), run_eagerly=True),
        # In a graph, TensorFlow refuses the keyword arguments that the blocks get.
        "`RematScope` on the blocks, eager": fitting(gpt2(scope), run_eagerly=True),
    }
    yield from against_the_first(
        steps, tensorflow_peak, dict.fromkeys(ours, (0.15, 1.35)), rounds=15
    )


def main() -> None:
    harness.print_table(MEMORY_COLUMNS, harness.rows_from(recomputation, **harness.COUNTING_MEMORY))


if __name__ == "__main__":
    harness.run(main, recomputation)
