"""Losses and hooks that need the whole batch, under `MirroredStrategy`, against one device."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_extgrad as kx
from tests.backend.test_distribute import (  # noqa: F401
    FIT,
    X,
    Y,
    assert_same_fit,
    assert_same_logs,
    assert_same_state,
    hooked,
    strategy,
    tally,
    tf,
    twins,
)
from tests.core.test_whole_batch import Penalty, Tasks, info_nce, over_unpadded, stack, two_heads
from tests.oracles import assert_close, mlp, normal

pytestmark = pytest.mark.needs("tf-distribute")
# ruff: noqa: F811


class Contrasting(keras.Model):
    """Its loss has a weight, counts rows, calls a hooked layer, and divides as TensorFlow asks."""

    def __init__(self):
        super().__init__()
        self.net = stack(Penalty(lambda h: ops.sum(h**2) / 8), Penalty(ops.mean))
        self.scale = self.add_weight(shape=(), initializer="ones", regularizer="l2")
        self.seen = keras.metrics.Sum(name="seen")
        self(X)

    def call(self, x):
        return self.net(x)

    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        import tensorflow as tf

        self.seen.update_state(ops.ones_like(x[:, 0]))
        views = ops.concatenate([y_pred[:, :2], self.net.layers[0](x * x)[:, 2:]], axis=1)
        return tf.nn.compute_average_loss(info_nce(y, self.scale * views)) + ops.sum(
            self.losses
        ) / (tf.distribute.get_strategy().num_replicas_in_sync)


@pytest.mark.parametrize("parts", [1, 2])
def test_a_loss_that_relates_rows_is_that_of_one_device(strategy, parts):
    def make():
        eagerly = {"run_eagerly": parts > 1}
        return hooked(tally(), net=Contrasting(), loss=None, micro_batches=parts, **eagerly)

    mirrored, single = twins(strategy, make)
    single.micro_batches = 1
    logs = [model.fit(X, Y, **FIT, validation_data=(X, Y)).history for model in (mirrored, single)]
    assert_same_state(strategy, mirrored, single)
    for history in logs if parts > 1 else ():  # A mean for each call counts by its part's rows.
        del history["tally/square"]
    assert_same_logs(*logs)


def test_hooks_that_need_the_whole_batch_get_it(strategy):
    def gradient(output, ctx):
        ctx.report_loss(ops.mean(output[0]))
        return [
            ops.ones_like(o) * ops.mean(o * y, axis=0) for o, y in zip(output, ctx.y, strict=True)
        ]

    def make():
        hooks = kx.GradNorm(at="shared", name="norm"), kx.Clip(0.1, at="shared")
        supply = kx.Supply(gradient, mode="add")
        return hooked(
            supply, *hooks, net=two_heads(), loss=["mse", over_unpadded], run_eagerly=True
        )

    assert_same_fit(strategy, make, y=[normal(11, 4), 1 + normal(11, 4, seed=1)])


def test_a_second_derivative_goes_through_the_gathered_rows(strategy):
    class Penalised(kx.ExtGradModel):
        def fit_step(self, x, y, sample_weight):
            def penalty(x):
                found = self.gradients(x, y, create_graph=True, weights=False)
                return ops.sum(found.inputs**2)

            self.seen.append(kx.grad(penalty)(x))
            return {}

    def make():
        model = Penalised(mlp(4, 4))
        model.compile("sgd", info_nce, run_eagerly=True)
        vars(model)["seen"] = []
        return model

    mirrored, single = twins(strategy, make)
    for model in (mirrored, single):
        model.train_on_batch(X[:4], Y[:4])
    assert_close(ops.concatenate(mirrored.seen), single.seen[0], 1e-4)


def test_a_mean_over_one_of_two_unevenly_shared_inputs_is_refused(strategy):
    with strategy.scope():
        model = hooked(net=Tasks(ops.mean), loss=["mse", "mse"], run_eagerly=True)
    with pytest.raises(ValueError, match="other shares of one input"):
        model.train_on_batch((X[:4], X[:3]), (Y[:4], Y[:3]))


def test_without_whole_batch_each_replica_is_a_batch_of_its_own(strategy):
    mirrored, single = twins(
        strategy, lambda: hooked(net=mlp(4, 4), loss=info_nce, run_eagerly=True)
    )
    mirrored.whole_batch, single.whole_batch, single.micro_batches = False, False, 2
    assert_close(*(model.train_on_batch(X[:5], Y[:5]) for model in (mirrored, single)))
    assert_same_state(strategy, mirrored, single)


@pytest.mark.parametrize("run_eagerly", [False, True], ids=["graph", "eager"])
def test_attached_hooks_log_and_update_as_on_one_device(strategy, run_eagerly):
    def make():
        net = keras.Sequential(
            [keras.Input((3,)), layers.Dense(4, name="d1"), layers.Dense(2, name="d2")], name="net"
        )
        net.compile("adam", "mse", run_eagerly=run_eagerly)
        kx.attach(net, [kx.Monitor(name="monitor"), tally(), kx.Clip(0.1, at="d1")])
        return net

    mirrored, single = twins(strategy, make)
    options = {**FIT, "batch_size": 4, "epochs": 2}
    logs = [net.fit(X[:8], Y[:8], **options).history for net in (mirrored, single)]
    assert_same_state(strategy, mirrored, single)
    assert np.all(logs[0]["monitor/d1/norm"])
    assert_same_logs(*({k: v for k, v in found.items() if k != "loss"} for found in logs))
