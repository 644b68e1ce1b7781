"""Every feature that some backend lacks, by the key that tests ask for it with.

docs/backends.md tells users the same, so change the two together.
"""

from typing import NamedTuple


class Feature(NamedTuple):
    """What it is, and for each backend "yes" or "no", with any details behind that."""

    description: str
    tensorflow: str
    jax: str
    torch: str


FEATURES = {
    "graph": Feature(
        "Graph mode without XLA, and calls inside a `tf.function`",
        "yes",
        "no: `jit_compile=False` is eager, as in Keras",
        "no: always eager",
    ),
    "xla": Feature(
        "`jit_compile=True` compiles the whole step",
        "yes",
        "yes, the default",
        "no: only the optimizer's update goes through `torch.compile`",
    ),
    "xla-host": Feature(
        "Host calls in a step compiled with XLA",
        'no: `"auto"` turns XLA off, `True` is an error',
        "yes",
        "no: there is no such step",
    ),
    "compiled-calls": Feature(
        "`record`, `backward`, `gradients` and `apply_gradients` compile themselves",
        "yes, without XLA",
        "yes",
        "no: they run eagerly",
    ),
    "stale-runs": Feature(
        "Finishing a run after the weights were updated",
        "yes",
        "yes",
        "no: an error, unless recorded with `snapshot=True`",
    ),
    "open-shapes": Feature(
        "One trace for all batch sizes",
        "yes",
        "no: one trace for each size",
        "yes: nothing is traced",
    ),
    "saved-randomness": Feature(
        "A file holds the random state of a `Dropout` without a `seed`",
        "yes",
        "yes",
        "no: it draws from PyTorch's global generator",
    ),
    "sparse": Feature(
        "Sparse gradients for `Embedding`",
        "yes",
        "no: dense, as in Keras",
        "no: dense, as in Keras",
    ),
    "sparse-inputs": Feature(
        "Sparse tensors as inputs and sites", "yes", "yes", "no: nor in Keras"
    ),
    "ragged": Feature(
        "Ragged tensors as inputs and sites", "yes", "no: nor in Keras", "no: nor in Keras"
    ),
    "python-branches": Feature(
        "A Python `if` on a tensor's value, with `run_eagerly=True`",
        "yes",
        "no: nor in Keras",
        "yes",
    ),
    "strings": Feature("Strings as a model's input", "yes", "no: nor in Keras", "no: nor in Keras"),
    "assigned-statistics": Feature(
        "A gradient goes through a non-trainable variable to the value that `call` has just "
        "assigned to it",
        "no: nor in Keras",
        "yes, as in Keras",
        "no: nor in Keras",
    ),
    "train-step": Feature(
        "Overriding `train_step(self, data)`",
        "yes",
        "no: it is stateless there, so override `fit_step`",
        "yes",
    ),
    "attached-state": Feature(
        "An attached hook has `on_update`",
        "yes",
        "no: an error, as a pure function keeps no state",
        "yes",
    ),
    "overwritten": Feature(
        "A hook reads an activation that the model went on to change with `+=`",
        "yes",
        "yes",
        "no: an error, as the old values are gone. Set `keeps_activation`, as `Monitor` does.",
    ),
    "attached-step": Feature(
        "An attached hook reads `ctx.step` in a function that you compile",
        "yes",
        "no: an error, as the step would be frozen",
        "yes",
    ),
    "keras-grad": Feature(
        "A loss trains through `keras.ops.grad`, which came with Keras 3.16",
        "yes",
        "yes",
        "no: Keras returns a plain value, so use `kx.grad`",
    ),
    "plain-results": Feature(
        "Differentiating a result made without `create_graph=True` raises",
        "yes",
        "no: under `jax.grad` every result has its derivative",
        "yes",
    ),
    "loop-sites": Feature(
        "A hook at a layer inside a loop such as `keras.ops.scan`",
        "no: an error",
        "no: an error",
        "yes: the loop is plain Python",
    ),
    "checkpoint-sites": Feature(
        "A gradient hook at a layer inside the backend's own checkpointing",
        "no: an error",
        "no: an error",
        "yes, with `use_reentrant=False` and no `on_activation`",
    ),
    "eager-cells": Feature(
        "Hooks at a cell are free of the [limits of a traced loop](hooks.md#recurrent-cells) "
        "without `unroll=True`",
        "yes, with `run_eagerly=True`",
        "no: the loop is traced even in an eager step",
        "yes",
    ),
    "cell-second-order": Feature(
        "A gradient of a gradient through a hooked recurrent cell, in a compiled step",
        "no: an error, unless the layer has `unroll=True`",
        "yes",
        "yes",
    ),
    "raising-steps": Feature(
        "A failed check raises inside the step",
        "yes, without XLA",
        "no: a compiled step is skipped, and `fit` warns",
        "yes",
    ),
    "stock-assignments": Feature(
        "Stock `fit`, which attached hooks run under, keeps what a layer assigns to its own "
        "trainable weight",
        "yes",
        "no: only an `ExtGradModel` does",
        "yes",
    ),
    "module-on-device": Feature(
        "A `TorchModule`'s tensors stay on their device",
        "no: they pass through the host",
        "no: they pass through the host",
        "yes",
    ),
    "saved-model": Feature(
        "`export` to a SavedModel",
        "yes",
        "yes, with TensorFlow 2.22: 2.18 refuses what JAX writes",
        "no: Keras's own error",
    ),
    "torch-export": Feature(
        '`export` with `format="torch"`', "no: Keras's own error", "no: Keras's own error", "yes"
    ),
    "stage-devices": Feature(
        "A `device` for each stage",
        "yes, without XLA",
        "no: an error, and a warning on loading",
        "yes",
    ),
    "logical-cpus": Feature(
        "Several devices on one CPU, as stages' devices", "yes", "no", 'no: it has only `"CPU:0"`'
    ),
    "stage-second-order": Feature(
        "A gradient of a gradient through a recomputed stage", "yes", "yes", "no: an error"
    ),
    "stage-closures": Feature(
        "A recomputed stage reads a tensor that needs a gradient from an attribute or a closure",
        "yes, with a warning: it is not recomputed",
        "no: an error",
        "yes, with a warning: it is not recomputed",
    ),
    "local-replicas": Feature(
        "Several replicas in one process", "yes", "yes", "no: each replica is a process"
    ),
    "global-batch": Feature(
        "Under data parallelism, `on_gradient` and a default `BatchNormalization` see the whole"
        " batch",
        "no: one replica's rows",
        "yes",
        "no: one process's rows",
    ),
    "parallel-split": Feature(
        "`Remote` and `RemoteLayer` under data parallelism", "yes", "yes", "no: an error"
    ),
    "parallel-privacy": Feature("`DPSGD` over several processes", "yes", "no: an error", "yes"),
    "tf-distribute": Feature("`tf.distribute` strategies", "yes", "no", "no"),
    "data-parallel": Feature(
        "`keras.distribution.DataParallel` over the devices of one process",
        "no: Keras has none",
        "yes",
        "no: there it means processes",
    ),
    "processes": Feature(
        "A `torch.distributed` process group, with or without `keras.distribution.DataParallel`",
        "no",
        "no",
        "yes",
    ),
}
