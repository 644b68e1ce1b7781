"""A model that changes while a compiled call or an open run still refers to it."""

import gc
import pickle
import weakref

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_extgrad as kx
from tests.oracles import array, assert_close, mlp, normal, state_of, stock_gradients
from tests.support import BACKEND, OLD_TENSORFLOW

X, Y = normal(8, 3), normal(8, 3, seed=1)


def compiled(net, **options):
    model = kx.ExtGradModel(net, **options)
    model.compile(keras.optimizers.SGD(1.0), "mse")
    return model


def swap_flags(net):
    for layer in net.layers:
        layer.trainable = not layer.trainable


def test_gradients_of_one_weight_are_never_applied_or_added_to_another():
    model = compiled(net := mlp(3, 3))
    model.optimizer.build(model.trainable_weights)
    net.layers[1].trainable = False
    run, before = model.record(X, Y), state_of(model)
    swap_flags(net)
    of_first, of_second = run.backward(), model.gradients(X, Y)
    message = r"d1/kernel' stands where that of '.*d2/kernel' belongs"
    for stale in (of_first, of_first / 2, of_first.replace(weights=of_first.weights)):
        with pytest.raises(ValueError, match=message):
            model.apply_gradients(stale)
    with pytest.raises(ValueError, match=message):
        of_second + of_first
    assert_close(state_of(model), before, 0)
    model.apply_gradients(of_second)
    assert_close(net.get_weights()[:3], [*before[:2], before[2] - array(of_second.weights[0])])


def test_a_twin_model_may_apply_the_gradients():
    worker, central = compiled(mlp(3)), compiled(mlp(3))
    central.apply_gradients(worker.gradients(X, Y) / 2)
    central.apply_gradients(pickle.loads(pickle.dumps(worker.gradients(X, Y) / 2)))
    worker.train_on_batch(X, Y)
    assert_close(central.get_weights(), worker.get_weights())


@pytest.mark.parametrize("where", ["run", "stage"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: model.compile("sgd", "mae"), "`compile_loss` of"),
        (lambda model: setattr(model.get_layer("norm"), "trainable", False), "`trainable` of"),
        (lambda model: setattr(model.get_layer("drop"), "rate", 0.1), "`rate` of 'drop'"),
    ],
)
def test_a_run_that_would_be_recomputed_by_a_changed_model_is_refused(change, message, where):
    stack = [layers.Dropout(0.5, name="drop"), layers.BatchNormalization(name="norm")]
    net = keras.Sequential([keras.Input((3,)), layers.Dense(3), *stack])
    model = kx.ExtGradModel(net if where == "run" else kx.partition(net, 1, recompute=True))
    model.compile("sgd", "mse", run_eagerly=True)
    model.get_layer = net.get_layer
    run = model.record(X, Y, recompute=where == "run")
    change(model)
    with pytest.raises(RuntimeError, match=rf"{message}.* has changed since the run was recorded"):
        run.backward()


def test_predicting_and_evaluating_leave_a_recomputed_run_open():
    model = compiled(mlp(3))
    run = model.record(X, recompute=True)
    model.predict(X, verbose=0), model.evaluate(X, Y, verbose=0)
    assert_close(run.backward(Y).weights[0], X.T @ Y)


def test_a_kept_run_has_the_loss_that_it_was_recorded_with():
    model, expected = compiled(mlp(3)), stock_gradients(mlp(3), X, Y)
    run = model.record(X, Y)
    model.compile("sgd", "mae")
    assert_close(run.backward().weights, expected, 1e-4)


@pytest.mark.parametrize("recompute", [False, True])
def test_a_run_keeps_its_data_when_the_caller_fills_the_array_anew(recompute):
    model, x = compiled(mlp(3)), X.copy()
    run = model.record(x, recompute=recompute)
    x[:] = 0
    assert_close(run.backward(Y).weights[0], X.T @ Y)


CHANGES = {
    "activation": lambda net: setattr(net.layers[0], "activation", keras.activations.linear),
    "a frozen statistic": lambda net: setattr(net.layers[1], "trainable", False),
    "a number": lambda net: setattr(net.layers[1], "epsilon", 1.0),
    "regularizer": lambda net: setattr(net.weights[0], "regularizer", keras.regularizers.L2(1.0)),
    "a new layer": lambda net: net.add(layers.Activation("tanh")),
}


@pytest.mark.needs("xla")
@pytest.mark.parametrize("change", CHANGES)
def test_compiled_gradients_follow_a_change_of_the_model(change):
    norm = layers.BatchNormalization(scale=False, center=False)
    net = keras.Sequential([keras.Input((3,)), layers.Dense(3, "tanh", name="d"), norm])
    model = compiled(net, hooks=kx.Scale(1, at="d"))
    before = model.gradients(X, Y).weights
    CHANGES[change](net)
    found = model.gradients(X, Y).weights
    assert not np.allclose(before[0], found[0], atol=1e-3)
    model.run_eagerly = True
    assert_close(found, model.gradients(X, Y).weights, 1e-4)


def test_a_compiled_update_follows_a_change_of_the_optimizer():
    model = compiled(mlp(3))
    gradients = [np.ones((3, 3)), np.ones(3)]
    model.apply_gradients(gradients)
    model.optimizer.clipvalue = 0.25
    model.apply_gradients(gradients)
    assert_close(model.weights[1], np.full(3, -1.25))


def test_a_compiled_backward_pass_follows_the_loss_scale_of_an_optimizer_built_since():
    scales = kx.Lambda(lambda grad, ctx: ops.ones_like(grad) * ctx.loss_scale)
    model = kx.ExtGradModel(mlp(3), hooks=scales)
    model.compile(keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(), 8.0, 1), "mse")
    for scale in (8, 16):
        found = model.gradients(X, Y, at="output")
        assert array(found.at["output"]).max() == scale
        model.apply_gradients(found)


@pytest.mark.needs("xla")
def test_a_counter_that_the_model_keeps_itself_causes_no_new_trace():
    class Counting(keras.Layer):
        calls = 0

        def call(self, x):
            self.calls += 1
            return x

    model = compiled(keras.Sequential([keras.Input((3,)), layers.Dense(3), counting := Counting()]))
    model.gradients(X, Y)
    calls = counting.calls
    model.gradients(X, Y)
    assert counting.calls == calls


def test_trained_models_are_freed(mode):
    if BACKEND == "tensorflow" and OLD_TENSORFLOW and not mode.get("run_eagerly"):
        pytest.skip("docs/backends.md: `tf.custom_gradient` holds on to each graph.")

    def trained():
        net = kx.partition(mlp(3, 3), 2, recompute=[True, False])
        model = kx.ExtGradModel(net, hooks=kx.Scale(0.5, at="d2"))
        model.compile("sgd", "mse", **mode)
        model.train_on_batch(X, Y)
        model.apply_gradients(model.record(X, Y).backward())
        return [weakref.ref(part) for part in (model, model.hooks[0], *net.flat.layers)]

    references = trained()
    for _ in range(3):  # Compilers let go of their caches only once the model has gone.
        gc.collect()
    assert [reference() for reference in references] == [None] * len(references)
