"""`BlackBox` and a `HostLayer` without an adjoint, against stock Keras on the same function."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_extgrad as kx
from tests.hooks.training import FIT, assert_resumes, mirrored
from tests.oracles import array, assert_close, mlp, normal, seeded, stock_gradients

X, Y, WEIGHTS = normal(12, 3), normal(12, 2, seed=1), 1 + normal(12, seed=2) ** 2


@keras.saving.register_keras_serializable("tests")
def log_cosh(output, ctx):
    return np.log(np.cosh(output - ctx.y)).mean(axis=1)


def fitted(model, loss=None):
    model.compile(keras.optimizers.SGD(0.3), loss)
    data = {"sample_weight": WEIGHTS, "validation_data": (X, -Y, WEIGHTS), "batch_size": 6}
    logs = model.fit(X, Y, epochs=2, **data, **FIT).history
    return logs["loss"], logs["val_loss"], [array(w) for w in model.trainable_weights]


@pytest.mark.parametrize(
    ("parts", "is_mirrored"),
    [(1, False), (2, False), pytest.param(1, True, marks=pytest.mark.needs("local-replicas"))],
)
def test_central_differences_train_and_log_as_the_compiled_loss_does(parts, is_mirrored):
    with mirrored(is_mirrored):
        hook = kx.BlackBox(log_cosh, step=[0.01, 0.02])
        found = fitted(kx.ExtGradModel(mlp(4, 2), hooks=hook, micro_batches=parts))
    assert_close(found, fitted(mlp(4, 2), "log_cosh"), 1e-3)


def test_behind_a_softmax_in_mixed_precision_it_adds_to_the_compiled_loss():
    def net():
        return keras.Sequential([keras.Input((3,)), layers.Dense(2, "softmax")])

    labels, loss = (Y[:, 0] > 0).astype("int32"), keras.losses.sparse_categorical_crossentropy
    expected = stock_gradients(seeded(net), X, labels, lambda y, p: loss(y, p) + p[:, 0] ** 2)
    keras.config.set_dtype_policy("mixed_float16")
    model = kx.ExtGradModel(seeded(net), hooks=kx.BlackBox(lambda p, ctx: p[:, 0] ** 2))
    model.compile("sgd", "sparse_categorical_crossentropy")
    assert_close(model.gradients(X, labels).weights, expected, 1e-2)


def test_random_moves_give_the_gradient_on_average_in_two_calls_each_and_none_in_predict():
    calls = []
    hook = kx.BlackBox(lambda output, ctx: calls.append(1) or log_cosh(output, ctx), samples=4)
    model = kx.ExtGradModel(mlp(4, 2), hooks=hook)
    found = [model.gradients(X, Y).weights]
    calls.clear()
    for seed in range(100):
        hook.saved_seed.assign(seed)
        found.append(model.gradients(X, Y).weights)
    model.predict_on_batch(X)
    assert len(calls) == 100 * 2 * 4
    expected = stock_gradients(mlp(4, 2), X, Y, "log_cosh")
    for exact, *estimates in zip(expected, *found, strict=True):
        estimates = np.stack(list(map(array, estimates)))
        assert (np.abs(estimates.mean(0) - exact) < 4 * estimates.std(0) / 10 + 1e-4).all()
        assert estimates.std(0).max() > 1e-3


def test_a_saved_run_draws_the_same_moves_and_is_explained_without_the_function(tmp_path):
    model = kx.ExtGradModel(mlp(4, 2), hooks=kx.BlackBox(log_cosh, np.full(2, 0.1), samples=1))
    model.compile("adam")
    assert_resumes(model, [(X, Y)] * 4, tmp_path)
    assert_close(kx.explain.saliency(model, X, 0), kx.explain.saliency(model.wrapped, X, 0))


def test_a_large_step_learns_from_a_count_of_mistakes():
    model = kx.ExtGradModel(mlp(2), hooks=kx.BlackBox(lambda out, ctx: out.argmax(1) != ctx.y, 2.0))
    model.wrapped.set_weights([np.array([[0.1, 0], [0, 0], [0, 0]]), np.zeros(2)])
    model.compile(keras.optimizers.SGD(1.0))
    x, labels = np.sign(X), (X[:, 0] > 0).astype("int32")
    losses = model.fit(x, labels, epochs=10, verbose=0).history["loss"]
    assert (losses[0], losses[-1]) == (1, 0)


def test_a_noisy_function_is_not_taken_for_one_that_mixes_rows():
    random = np.random.default_rng(0)
    hook = kx.BlackBox(lambda output, ctx: output[:, 0] + random.normal(0, 0.01, len(output)), 1.0)
    grads = kx.ExtGradModel(mlp(2), hooks=hook).gradients(X)
    np.testing.assert_allclose(array(grads.weights[1]), [1, 0], atol=0.01)


def test_a_bad_function_is_named_and_changes_no_weight():
    cases = [
        (lambda out: 1 / 0, ZeroDivisionError, "hook 'box' raised this"),
        (lambda out: out[:, 0] * np.nan, ValueError, "hook 'box' returned nan for row 0"),
        (lambda out: out.sum(), ValueError, r"shape \(\), but must .* of shape \(12,\)"),
        (lambda out: out[:, 0] - out[2, 1], ValueError, "lets one row change another"),
    ]
    model = kx.ExtGradModel(mlp(4, 2), hooks=kx.BlackBox(lambda out, ctx: bad(out), name="box"))
    model.compile("adam")
    model.optimizer.build(model.trainable_weights)
    before = [array(v).copy() for v in (*model.trainable_weights, *model.optimizer.variables)]
    for bad, kind, message in cases:  # noqa: B007
        with pytest.raises(kind, match=message):
            model.train_on_batch(X, Y)
        assert_close([*model.trainable_weights, *model.optimizer.variables], before, 0)
    with pytest.raises(ValueError, match="`step` must be a positive number or array, but is 0"):
        kx.BlackBox(log_cosh, step=0)


@keras.saving.register_keras_serializable("tests")
def wave(x, gain):
    return np.sin(gain * x).cumsum(axis=1)


class Wave(keras.Layer):
    def build(self, shape):
        self.gain = self.add_weight((2,), "ones")

    def call(self, x):
        return ops.cumsum(ops.sin(self.gain * x), axis=1)


def around(layer):
    return keras.Sequential([mlp(2), layer])


def test_a_host_layer_without_an_adjoint_has_the_gradients_of_its_inputs_and_weights():
    expected = stock_gradients(around(Wave()), X, Y)
    for forward in (wave, lambda x, gain: (wave(x, gain), None)):
        layer = kx.HostLayer(forward, None, initial_weights={"gain": np.ones(2)})
        assert_close(stock_gradients(around(layer), X, Y), expected, 1e-3)
    layer = kx.HostLayer(wave, None, initial_weights={"gain": np.ones(2)}, samples=2000, seed=0)
    for found, exact in zip(stock_gradients(around(layer), X, Y), expected, strict=True):
        assert 0 < np.abs(found - exact).max() < 0.1 * np.abs(exact).max()
    with pytest.raises(ValueError, match="lets one row change another"):
        kx.ExtGradModel(around(kx.HostLayer(lambda x: x - x.mean(0), None))).gradients(
            X, Y, loss="mse"
        )


def test_such_a_layer_is_saved_with_its_random_state(tmp_path):
    layer = kx.HostLayer(wave, None, initial_weights={"gain": np.ones(2)}, step=0.1, samples=1)
    model = kx.ExtGradModel(around(layer))
    model.compile("sgd", "mse")
    assert_resumes(model, [(X, Y)] * 4, tmp_path)


@pytest.mark.once
def test_a_function_may_write_to_its_labels():
    def smoothed(output, ctx):
        labels = ctx.y
        labels *= 0.9
        return np.square(output - labels).mean(1)

    net = mlp(4, 2)
    found = kx.ExtGradModel(net, hooks=kx.BlackBox(smoothed)).gradients(X, Y)
    stock = kx.ExtGradModel(net)
    stock.compile(loss="mse")
    assert_close(found.weights, stock.gradients(X, 0.9 * Y).weights, 1e-3)


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize(
    ("function", "message"),
    [(np.sqrt, "is not finite within"), (lambda x: x - x.mean(0), "one row")],
)
def test_stock_fit_stops_at_a_host_layer_that_has_no_estimate(function, message):
    stack = [keras.Input((3,)), keras.layers.ReLU(), keras.layers.Dense(3, use_bias=False)]
    net = keras.Sequential([*stack, kx.HostLayer(function, None)])
    net.set_weights([np.eye(3)])
    net.compile("sgd", "mse")
    with pytest.raises(Exception, match=message):
        net.fit(X, X, verbose=0)
