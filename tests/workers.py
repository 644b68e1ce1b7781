"""The jobs that `test_multi_worker.py` runs in each worker process, and on one device."""

import json
import os
import pickle
import signal
import sys
from pathlib import Path

import keras
import numpy as np
from keras import layers, ops

import keras_extgrad as kx
from tests.backend.test_distribute import FIT, WEIGHTS, Tally, X, Y, hooked, squared_error, tally
from tests.oracles import normal, state_of


class Rows(kx.GradientHook):
    """Keeps what takes all rows to compute, and clips by the norm of the global gradient."""

    def build(self, shapes):
        self.spread = self.add_weight(shape=(), initializer="zeros")

    def on_gradient(self, grad, ctx):
        ctx.collect("y", ctx.y)
        ctx.accumulate("rows", ops.shape(grad)[0])

    def on_weight_gradients(self, grads, weights, ctx):
        return [grad / ops.maximum(10 * ops.norm(ops.ravel(grad)), 1) for grad in grads]

    def on_update(self, totals, ctx):
        self.spread.assign_add(ops.std(totals["y"]) * ops.cast(totals["rows"], "float32"))


def regularized(folder):
    """Uneven batches, penalties, hook state, validation, single batches and prediction."""
    first = layers.Dense(4, "tanh", kernel_regularizer="l2", activity_regularizer="l1", name="d1")
    net = keras.Sequential([keras.Input((3,)), first, layers.Dense(2)])
    model = hooked(tally(), Rows(), net=net, optimizer="adam", metrics=["mae"])
    logs = model.fit(X, Y, sample_weight=WEIGHTS, epochs=2, validation_data=(X, Y), **FIT).history
    logs["batch"] = model.train_on_batch(X[:5], Y[:5])
    logs["prediction"] = model.predict(X, batch_size=5, verbose=0)
    logs["batch_prediction"] = model.predict_on_batch(X)
    model.save(folder / "model.keras")
    loaded = keras.saving.load_model(folder / "model.keras", {"Tally": Tally, "Rows": Rows})
    return state_of(model) + state_of(loaded), logs


def supplied(folder):
    """A host function, a recomputed stage, sparse gradients, and what stock Keras cannot run."""
    tokens = np.abs(normal(11, 3) * 2).astype("int32") % 4
    block = keras.Sequential([layers.Flatten(), layers.Dense(4, "tanh", name="d1")])
    stack = [layers.Embedding(4, 2), kx.Stage(block, recompute=True), layers.Dense(2)]
    net = keras.Sequential([keras.Input((3,), dtype="int32"), *stack])
    inner = keras.optimizers.SGD(0.1, gradient_accumulation_steps=2)
    model = hooked(
        kx.Supply(squared_error, host=True, per_example=True),
        tally(),
        net=net,
        loss=None,
        optimizer=keras.optimizers.LossScaleOptimizer(inner, 8.0),
        steps_per_execution=2,
    )
    logs = model.fit(tokens, Y, epochs=2, **FIT).history
    return state_of(model), logs


def in_private(folder, seed=0):
    """`DPSGD`. A worker's own secret must not count, so all but the first have another seed."""
    task = json.loads(os.environ.get("TF_CONFIG", "{}")).get("task", {})
    seed = task["index"] if task else seed
    dp = kx.DPSGD(0.5, 1.0, seed, accountant="rdp", name="dp")
    model = hooked(dp, metrics=["mae"])
    logs = model.fit(dp.batches(X, Y, batch_size=4), epochs=2, verbose=0).history
    return state_of(model), logs


JOBS = {job.__name__: job for job in (regularized, supplied, in_private)}


def run(name, folder):
    keras.utils.set_random_seed(0)
    return JOBS[name](folder)


if __name__ == "__main__":
    signal.alarm(600)  # A worker that has lost the other would wait for it for ever.
    import tensorflow as tf

    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    folder = Path(sys.argv[1]) / str(strategy.cluster_resolver.task_id)
    folder.mkdir()
    with strategy.scope():
        results = {name: run(name, folder) for name in JOBS}
    (folder / "results").write_bytes(pickle.dumps(results))
