"""What `gradients` leaves for `apply_gradients`, and what a sum of `Gradients` makes of it."""

import keras
import numpy as np
import pytest
import torch
from keras import layers, ops

import keras_extgrad as kx
from tests.oracles import array, assert_close, mlp, normal, seeded, state_of, stock_gradients
from tests.support import BACKEND

X, Y = normal(8, 3) + 2, normal(8, 1, seed=1)


def noisy():
    norm = layers.BatchNormalization(momentum=0.5, name="norm")
    rewritten = layers.SpectralNormalization(layers.Dense(16))
    return keras.Sequential(
        [keras.Input((3,)), norm, rewritten, layers.Dropout(0.5), layers.Dense(1)]
    )


def compiled(net, *hooks, **mode):
    model = kx.ExtGradModel(net, hooks=list(hooks))
    model.compile(keras.optimizers.SGD(0.01), "mse", **mode)
    return model


def mean_of(model):
    return array(model.get_layer("norm").moving_mean).copy()


@pytest.mark.parametrize("edit", [lambda g: g, lambda g: 2 * g.replace(weights=g.weights) / 2])
def test_a_loop_by_hand_equals_fit(edit):
    model = compiled(seeded(noisy))
    for _ in range(3):
        model.train_on_batch(X, Y)
    by_hand = compiled(seeded(noisy))
    for _ in range(3):
        by_hand.gradients(X, Y)
        by_hand.apply_gradients(edit(by_hand.gradients(X, Y)))
    assert_close(state_of(by_hand), state_of(model), 1e-4)


def test_a_step_of_ones_own_with_gradients_equals_fit(mode):
    class Own(kx.ExtGradModel):
        def fit_step(self, x, y, sample_weight):
            self.apply_gradients(self.gradients(x, y))
            return self.get_metrics_result()

    found = []
    for kind in (kx.ExtGradModel, Own):
        (model := kind(seeded(noisy))).compile("sgd", "mse", **mode)
        model.fit(X, Y, epochs=3, shuffle=False, verbose=0)
        found.append(state_of(model))
    assert_close(*found, 1e-4)


def test_the_assignments_are_made_once_and_never_rewind_newer_state():
    model = compiled(noisy())
    first, late = model.gradients(X, Y), model.gradients(X + 100, Y)
    model.apply_gradients(first.weights)
    assert not mean_of(model).any()
    for grads in (first, first):
        model.apply_gradients(grads)
        assert_close(mean_of(model), X.mean(0) / 2)
    model.train_on_batch(X, Y)
    before, output = mean_of(model), model.gradients(X, Y).output
    model.apply_gradients(0 * late)
    assert_close([mean_of(model), model.gradients(X, Y).output], [before, output])


def test_a_sum_takes_the_mean_of_the_statistics_that_are_due_and_new_dropout_masks():
    net = keras.Sequential(
        [keras.Input((3,)), layers.BatchNormalization(momentum=0.5, name="norm")]
    )
    net.add(layers.RepeatVector(16)), net.add(layers.Dropout(0.5))
    model = compiled(net)
    stale = model.gradients(X + 100, 0 * X[:, None])
    model.record(0 * X + 2)
    chunks = [X[:1], X[1:4], X[4:]]
    terms = [model.gradients(x, 0 * x[:, None]) for x in chunks]
    model.apply_gradients(0 * (terms[0] + stale + sum(terms[1:])))
    assert_close(mean_of(model), 0.5 + np.mean([x.mean(0) for x in chunks], axis=0) / 2)
    again = model.gradients(X[4:], 0 * X[4:, None]).output
    assert not np.array_equal(array(again) == 0, array(terms[-1].output) == 0)


@pytest.mark.skipif(BACKEND != "torch", reason="It wraps a module of PyTorch.")
def test_the_buffers_of_a_wrapped_module_wait_too():
    norm = torch.nn.BatchNorm1d(3, momentum=0.5)
    model = compiled(keras.Sequential([keras.Input((3,)), keras.layers.TorchModuleWrapper(norm)]))
    model.evaluate(X, X, verbose=0)
    norm.reset_running_stats()
    grads = model.gradients(X, X)
    assert not norm.running_mean.any()
    model.apply_gradients(grads)
    assert_close(norm.running_mean, X.mean(0) / 2)


@pytest.mark.needs("graph")
@pytest.mark.parametrize("kind", ["cond", "loop", "function"])
def test_an_assignment_inside_control_flow_waits_too(kind):
    import tensorflow as tf

    class Counting(keras.Layer):
        def build(self, shape):
            self.calls = self.add_weight((), "zeros", trainable=False)
            self.compiled = tf.function(self.count)

        def compute_output_shape(self, shape):
            return shape

        def count(self, *_):
            self.calls.assign_add(1)
            return (False,)

        def call(self, x):
            if kind == "cond":
                tf.cond(ops.sum(x) > 0, self.count, lambda: (False,))
            else:
                self.compiled() if kind == "function" else tf.while_loop(
                    bool_of, self.count, (True,)
                )
            return x

    def bool_of(flag):
        return flag

    layer = Counting()
    nan = kx.Lambda(lambda grad, ctx: ctx.check(ops.all(ops.isfinite(grad)), "Not finite."))
    model = compiled(keras.Sequential([keras.Input((3,)), layer, layers.Dense(1)]), nan)
    model.evaluate(X, Y, verbose=0)
    layer.calls.assign(0)
    grads = [model.gradients(X, Y) for _ in range(2)]
    with pytest.raises(ValueError, match="Not finite"):
        model.train_on_batch(X, Y * np.nan)
    assert layer.calls.numpy() == 0
    model.apply_gradients(grads[0])
    model.micro_batches = 2
    model.train_on_batch(X, Y)
    assert layer.calls.numpy() == 3


def test_chunks_without_regularisers_keep_their_activity_penalties():
    def net(activity):
        penalties = {
            "kernel_regularizer": "l2",
            "activity_regularizer": keras.regularizers.L2(activity),
        }
        return keras.Sequential([keras.Input((3,)), layers.Dense(1, **penalties)])

    # Keras divides an activity penalty by the rows, so those of two chunks are twice the batch's.
    model, twin = compiled(seeded(net, 1.0)), seeded(net, 2.0)
    runs = [(model.record(x), y) for x, y in zip(np.split(X, 2), np.split(Y, 2), strict=True)]
    total = sum(r.backward((r.output - y) / 4, regularize=r is runs[0][0]) for r, y in runs)
    assert_close(total.weights, stock_gradients(twin, X, Y), 1e-4)
    assert_close(total.loss, twin.evaluate(X, twin(X), verbose=0))


def test_scaled_gradients_scale_only_what_grows_with_them():
    class Gather(kx.GradientHook):
        def on_activation(self, activation, ctx):
            ctx.collect("activations", activation)

        def on_gradient(self, grad, ctx):
            ctx.collect("gradients", grad)
            ctx.accumulate("square", ops.sum(grad**2), degree=2)

        def on_update(self, totals, ctx):
            seen.update(totals)

    seen, monitor = {}, kx.Monitor(at="d1", every=1, statistics=["activation_rms", "dead"])
    model = compiled(mlp(4, 1, activation="relu"), monitor, Gather(at="d1"), run_eagerly=True)
    whole = model.gradients(X, Y, at="d1")
    chunks = zip(np.split(X, 4), np.split(Y, 4), strict=True)
    model.apply_gradients(sum(model.gradients(x, y) for x, y in chunks) / 4)
    model.set_weights(mlp(4, 1, activation="relu").get_weights())
    gradient = whole.at["d1"]
    assert_close([*seen.values()], [ops.sum(gradient**2), whole.activations["d1"], gradient])
    model.apply_gradients(whole)
    for key, values in monitor.steps.items():
        assert key == "step" or values[0] == pytest.approx(values[1], rel=1e-4), key


def test_a_list_of_weights_gives_and_applies_their_gradients_alone():
    model = kx.ExtGradModel(mlp(4, 1))
    model.compile(keras.optimizers.SGD(1.0, weight_decay=0.5), "mse")
    expected, before, chosen = stock_gradients(mlp(4, 1), X, Y), model.get_weights(), [2, 1]
    weights = [model.trainable_weights[index] for index in chosen]
    for grads in (
        model.record(X, Y).backward(weights=weights),
        model.gradients(X, Y, weights=weights),
    ):
        assert_close(grads.weights, [expected[index] for index in chosen], 1e-4)
    model.apply_gradients((grads + grads) / 2)
    after = [w / 2 - expected[i] if i in chosen else w for i, w in enumerate(before)]
    assert_close(model.get_weights(), after, 1e-4)


@pytest.mark.once
@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"weights": "d1"}, TypeError),
        ({"weights": [keras.Variable(1.0)]}, ValueError),
        ({"training": "false"}, TypeError),
        ({"per_loss": ["a"]}, TypeError),
    ],
)
def test_an_argument_that_would_be_read_as_true_is_refused(options, error):
    with pytest.raises(error, match=f"`{next(iter(options))}` must be True"):
        compiled(mlp(1)).gradients(X, Y, **options)


def test_gradients_of_chosen_weights_leave_a_module_with_its_own_optimizer_alone():
    module, first = torch.nn.Linear(4, 1), layers.Dense(4)
    layer = kx.TorchModule(module, torch.optim.SGD(module.parameters(), 0.1))
    model = compiled(keras.Sequential([keras.Input((3,)), first, layer]))
    before = model.get_weights()
    model.apply_gradients(model.gradients(X, Y, weights=[first.kernel]))
    assert_close(model.get_weights()[1:4], before[1:4], 0)
    assert not np.allclose(array(first.kernel), before[0])
