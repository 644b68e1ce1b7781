import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_extgrad as kx
from tests.oracles import array, assert_close, mlp, normal, state_of, stock_gradients

X, Y = normal(8, 3), normal(8, 2, seed=1)
WEIGHTS = np.linspace(0, 2, 8, dtype="float32")


def mse(output, ctx):
    ctx.report_loss(ops.mean(ops.square(output - ctx.y)))
    return (output - ctx.y) / ctx.batch_size


def mse_on_host(output, ctx):
    assert isinstance(output, np.ndarray)
    ctx.report_loss(np.mean((output - ctx.y) ** 2))
    ctx.log("rows", len(output))
    return ((output - ctx.y) / len(output)).astype("float64")


def fit(model, loss=None, y=Y, options=None, **kwargs):
    model.compile(keras.optimizers.SGD(0.1), loss, **(options or {}))
    history = model.fit(X, y, batch_size=5, epochs=2, shuffle=False, verbose=0, **kwargs).history
    return model.get_weights(), history


def test_a_supplied_gradient_and_reported_loss_train_like_the_compiled_loss(mode):
    weights, history = fit(kx.ExtGradModel(mlp(4, 2), hooks=kx.Supply(mse)), options=mode)
    expected = fit(mlp(4, 2), "mse", options=mode)
    assert_close((weights, history["loss"]), (expected[0], expected[1]["loss"]))


def test_a_host_function_trains_under_the_default_compilation():
    model = kx.ExtGradModel(mlp(4, 2), hooks=kx.Supply(mse_on_host, host=True, name="numpy"))
    weights, history = fit(model, options={"jit_compile": "auto"})
    expected = fit(mlp(4, 2), "mse")
    assert_close((weights, history["loss"]), (expected[0], expected[1]["loss"]))
    assert history["numpy/rows"] == [4, 4]
    assert model.jit_compile == (keras.config.backend() == "jax")


@pytest.mark.needs("graph")
def test_a_host_function_under_xla_is_refused_by_name():
    hook = kx.Supply(mse_on_host, host=True, name="numpy")
    with pytest.raises(ValueError, match=r"'numpy'.*jit_compile=True"):
        kx.ExtGradModel(mlp(4, 2), hooks=hook).compile("sgd", jit_compile=True)
    later = kx.ExtGradModel(mlp(4, 2))
    later.compile("sgd", jit_compile=True)
    later.hooks = hook
    with pytest.raises(ValueError, match=r"'numpy'.*jit_compile=True"):
        later.fit(X, Y, verbose=0)


def test_the_labels_can_be_the_gradient_and_then_no_loss_is_logged():
    model = kx.ExtGradModel(mlp(2), hooks=kx.Supply())
    kernel, bias = model.get_weights()
    weights, history = fit(model, options={"steps_per_execution": 2})
    assert_close(weights, [kernel - 0.2 * X.T @ Y, bias - 0.2 * Y.sum(0)])
    assert set(history) <= {"skipped_steps"}


def test_per_example_gradients_are_weighted_and_averaged():
    hook = kx.Supply(lambda output, ctx: output - ctx.y, per_example=True)
    found = fit(kx.ExtGradModel(mlp(4, 2), hooks=hook), sample_weight=WEIGHTS)
    assert_close(found[0], fit(mlp(4, 2), "mse", sample_weight=WEIGHTS)[0])


def test_per_example_weights_with_too_many_axes_are_refused():
    model = kx.ExtGradModel(mlp(2), hooks=kx.Supply(per_example=True))
    with pytest.raises(ValueError, match=r"`sample_weight` of shape.*one weight for each row"):
        model.gradients(X, Y, np.ones((*Y.shape, 3)))


def test_an_added_gradient_joins_that_of_the_compiled_loss():
    net = mlp(4, 2)
    expected = [2 * gradient for gradient in stock_gradients(net, X, Y)]
    model = kx.ExtGradModel(net, hooks=kx.Supply(mse, mode="add"))
    assert_close(stock_gradients(model, X, Y), expected, 1e-4)


def test_an_inner_site_trains_the_layers_below_it_and_regularisers_count():
    def lower():
        keras.utils.set_random_seed(0)
        dense = layers.Dense(2, "tanh", kernel_regularizer="l2", name="lower")
        return [keras.Input((3,)), dense]

    net = keras.Sequential([*lower(), layers.Dense(5)])
    upper = net.get_weights()[2:]
    weights, _ = fit(kx.ExtGradModel(net, hooks=kx.Supply(mse, at="lower")))
    assert_close(weights, fit(keras.Sequential(lower()), "mse")[0] + upper)


def test_supply_takes_the_gradient_of_probabilities_even_behind_cross_entropy():
    net = keras.Sequential([mlp(4, 2), layers.Activation("softmax")])
    y = np.eye(2, dtype="float32")[[0, 1] * 4]
    net(X)
    expected = stock_gradients(net, X, y, "mse")
    model = kx.ExtGradModel(net, hooks=kx.Supply(mse))
    assert_close(stock_gradients(model, X, y, "categorical_crossentropy"), expected, 1e-4)


def test_mixed_precision_gives_the_update_of_float32():
    def update(policy):
        keras.config.set_dtype_policy(policy)
        model = kx.ExtGradModel(mlp(4, 2), hooks=kx.Supply())
        return stock_gradients(model, X, Y / 100, None)

    for mixed, full in zip(update("mixed_float16"), update("float32"), strict=True):
        np.testing.assert_allclose(mixed, full, atol=0.01 * np.abs(full).max())


def test_a_non_finite_gradient_raises_or_is_skipped_and_logged(mode):
    net = keras.Sequential([mlp(4, 2), layers.BatchNormalization()])
    net(X)
    model = kx.ExtGradModel(net, hooks=kx.Supply(name="hook"))
    model.compile("adam", **mode)
    model.train_on_batch(X, Y)
    before, spoilt = state_of(model), np.where(Y.max() == Y, np.nan, Y)
    if model.jit_compile:
        with pytest.warns(UserWarning, match="1 training steps were skipped.*'hook' at 'output'"):
            assert model.train_on_batch(X, spoilt, return_dict=True)["skipped_steps"] == 1
    else:
        with pytest.raises(ValueError, match="'hook' at 'output' is not finite"):
            model.train_on_batch(X, spoilt)
    assert_close(state_of(model), before, 0)


def test_under_loss_scaling_a_non_finite_gradient_lowers_the_scale():
    keras.config.set_dtype_policy("mixed_float16")
    model = kx.ExtGradModel(mlp(4, 2), hooks=kx.Supply())
    model.compile("sgd")
    before = model.get_weights()
    model.train_on_batch(X, Y * np.inf)
    assert_close(model.get_weights(), before, 0)
    assert array(model.optimizer.dynamic_scale) == 2**14


def fails_from_the_second_call():
    calls = []

    def function(output, ctx):
        calls.append(None)
        if len(calls) == 2:
            raise ConnectionError("my own words")
        return output

    return function


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (fails_from_the_second_call, ConnectionError, "my own words"),
        (
            lambda: lambda output, ctx: output if ctx.step == 0 else output[:1],
            ValueError,
            r"'hook' at 'output' has shape \(1, 2\), but needs shape \(8, 2\)",
        ),
    ],
)
def test_a_failing_host_function_changes_nothing(function, error, message):
    model = kx.ExtGradModel(mlp(4, 2), hooks=kx.Supply(function(), host=True, name="hook"))
    model.compile("adam")
    model.fit(X, verbose=0)
    before = state_of(model)
    with pytest.raises(error, match=message):
        model.fit(X, verbose=0)
    assert_close(state_of(model), before, 0)
    model.hooks = kx.Supply(lambda output, ctx: output, host=True)
    model.fit(X, verbose=0)
    assert not np.allclose(model.get_weights()[0], before[0])


@pytest.mark.parametrize(
    ("hook", "y", "message"),
    [
        (lambda: kx.Supply(name="hook"), None, "'hook' needs labels"),
        (lambda: kx.Supply(name="hook"), Y[:, :1], r"'hook'.*\(8, 1\).*\(8, 2\)"),
        (lambda: kx.Supply(lambda output, ctx: None, name="hook"), Y, "'hook'.* is None"),
    ],
)
def test_a_missing_or_misshapen_gradient_is_refused(hook, y, message):
    model = kx.ExtGradModel(mlp(4, 2), hooks=hook())
    model.compile("sgd")
    with pytest.raises(ValueError, match=message):
        model.train_on_batch(X, y)


def test_an_inner_site_is_supplied_below_an_output_of_integers():
    net = keras.Sequential([keras.Input((3,)), layers.Dense(2, name="scores")])
    net.add(layers.Lambda(lambda scores: ops.argmax(scores, axis=1), output_shape=()))
    model = kx.ExtGradModel(net, hooks=kx.Supply(lambda scores, ctx: ctx.y, at="scores"))
    assert_close(model.gradients(X, Y).weights, [X.T @ Y, Y.sum(axis=0)])


def test_one_sample_weight_serves_a_model_with_two_outputs():
    x, body = keras.Input((3,)), layers.Dense(1, kernel_initializer="zeros")
    shared = body(x)
    hook = kx.Supply(lambda h, ctx: ops.ones_like(h), per_example=True, at=body)
    model = kx.ExtGradModel(x, [layers.Dense(2)(shared) for _ in range(2)], hooks=hook)
    model.compile(keras.optimizers.SGD(1.0), ["mse", "mse"])
    model.fit(X, [Y, Y], sample_weight=WEIGHTS / 2, verbose=0)
    assert_close(body.bias, np.array([-0.5]))
    with pytest.raises(ValueError, match="needs one `sample_weight`"):
        model.gradients(X, [Y, Y], [WEIGHTS, WEIGHTS / 2])
