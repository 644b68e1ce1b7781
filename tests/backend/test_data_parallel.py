"""`keras.distribution.DataParallel` on two host devices, against one device."""

import contextlib

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_extgrad as kx
from tests.backend.test_distribute import Tally, assert_same_logs, hooked, tally
from tests.native import replicas
from tests.oracles import ScaleGradient, assert_close, mlp, normal, state_of

pytestmark = pytest.mark.needs("data-parallel")

X, Y, WEIGHTS = normal(12, 3), normal(12, 2, seed=1), 1 + normal(12, seed=2) ** 2
FIT = {"batch_size": 6, "shuffle": False, "verbose": 0}


def on_both(job):
    """The results of `job`, a model and logs, agree on two devices and on one."""
    results = []
    for scope, devices in ((replicas(), 2), (contextlib.nullcontext(), 1)):
        keras.utils.set_random_seed(0)
        with scope:
            model, logs = job()
            assert {len(weight.value.devices()) for weight in model.weights} == {devices}
            results.append((state_of(model), logs))
    assert_close(results[0][0], results[1][0], 1e-4)
    assert_same_logs(results[0][1], results[1][1])


def test_weights_equal_those_of_stock_keras_on_one_device():
    def net(*between):
        keras.utils.set_random_seed(0)
        first = layers.Dense(4, "tanh", kernel_regularizer="l2", name="d1")
        stack = [first, *between, layers.BatchNormalization(), layers.Dense(2)]
        return keras.Sequential([keras.Input((3,)), *stack])

    with replicas():
        model = hooked(kx.Scale(0.25, at="d1"), net=net())
        logs = model.fit(X, Y, sample_weight=WEIGHTS, **FIT).history
    stock = net(ScaleGradient(0.25))
    stock.compile("sgd", "mse")
    assert_same_logs(logs, stock.fit(X, Y, sample_weight=WEIGHTS, **FIT).history)
    assert_close(model.get_weights(), stock.get_weights(), 1e-4)


def test_hook_state_logs_and_a_setting_from_a_callback_act_as_on_one_device():
    def job():
        scale = kx.Scale(1.0, at="d1")
        change = keras.callbacks.LambdaCallback(
            on_train_batch_begin=lambda batch, logs: setattr(scale, "factor", 10.0 * batch)
        )
        model = hooked(scale, tally(), metrics=["mae"])
        options = {"epochs": 2, "validation_data": (X, Y), "callbacks": [change]}
        logs = model.fit(X, Y, **options, **FIT).history
        return model, {**logs, "prediction": model.predict(X, verbose=0)}

    on_both(job)


def test_a_host_function_gets_the_global_batch_once():
    seen = []

    def error(output, ctx):
        seen.append(np.array(ctx.y))
        return output - ctx.y

    def job():
        model = hooked(kx.Supply(error, host=True, per_example=True), loss=None)
        return model, model.fit(X, Y, **FIT).history

    on_both(job)
    assert_close(seen, [Y[:6], Y[6:]] * 2)


def test_micro_batches_and_recomputation_act_as_on_one_device():
    def job():
        block = keras.Sequential([layers.Dense(4, name="d1"), layers.Dropout(0.5, seed=1)])
        stack = [keras.Input((3,)), kx.Stage(block, recompute=True), layers.Dense(2)]
        model = hooked(tally(), net=keras.Sequential(stack), micro_batches=2)
        return model, model.fit(X, Y, **FIT).history

    on_both(job)


def test_a_loaded_model_goes_on_with_a_loop_of_ones_own(tmp_path):
    saved = kx.ExtGradModel(mlp(4, 2), hooks=[tally()])
    saved.compile("adam")
    saved.optimizer.build(saved.trainable_variables)
    saved.save(tmp_path / "model.keras")

    def job():
        model = keras.saving.load_model(tmp_path / "model.keras", {"Tally": Tally})
        run = model.record(X)
        model.apply_gradients(run.backward(run.output - Y))
        return model, {"output": ops.convert_to_numpy(model(X))}

    on_both(job)
