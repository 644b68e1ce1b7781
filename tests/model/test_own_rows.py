"""`predict_gradients` gives each row the gradient it has alone, whatever ties rows together."""

import keras
import numpy as np
import pytest
from keras import layers, losses, ops

import keras_extgrad as kx
from keras_extgrad.per_example import rowwise
from tests.oracles import assert_close, normal

# The first batch of four, and the ends of the second, show nothing of what large rows bring about.
X = np.array([0.1, 0.2, 0.1, 0.3, 0.1, 40, -3, 0.2], "float32")[:, None]
Y = np.zeros_like(X)


def doubling(*later, loss="mse", hooks=()):
    """Without `later`, the gradient of a row's squared error is 8 x."""
    double = layers.Dense(1, use_bias=False, kernel_initializer=keras.initializers.Constant(2))
    net = keras.Sequential([keras.Input((1,)), double, *later])
    model = kx.ExtGradModel(net, hooks=hooks)
    model.compile("sgd", loss)
    return model


def gradients(model, batch_size=4, **options):
    return model.predict_gradients(X, Y, batch_size=batch_size, verbose=0, **options).inputs


@pytest.mark.parametrize("batch_size", [1, 8])
def test_a_summed_loss_is_not_scaled_where_the_first_and_last_rows_fit(batch_size):
    def summed(y, output):
        return ops.sum(ops.relu(ops.abs(output) - 1))

    assert_close(gradients(doubling(), batch_size, loss=summed), 2 * np.sign(X) * (abs(X) > 0.5))


def test_a_clip_that_bites_only_in_a_later_batch_clips_each_row_alone():
    assert_close(gradients(doubling(hooks=kx.Clip(norm=20.0))), 2 * np.clip(4 * X, -20, 20))


def test_a_layer_that_mixes_only_large_rows_leaves_small_ones_their_gradient():
    squash = layers.Lambda(lambda x: x / ops.stop_gradient(ops.maximum(ops.max(ops.abs(x)), 1)))
    assert_close(gradients(doubling(squash)), 8 * X / np.maximum(abs(2 * X), 1) ** 2)


def test_a_loss_whose_derivative_ignores_its_upstream_gradient_is_not_scaled():
    @ops.custom_gradient
    def half_square(output):
        return ops.sum(output**2, axis=1) / 2, lambda *_, **__: output

    assert_close(gradients(doubling(loss=lambda y, output: half_square(output))), 4 * X)


def test_code_that_decides_by_a_row_in_python_runs_too():
    def by_sign(y, output):
        return output[:, 0] if ops.sum(output) > 0 else -output[:, 0]

    assert_close(gradients(doubling(), loss=by_sign), 2 * np.sign(X))


def test_a_check_that_fails_in_one_row_raises():
    def checked(grad, ctx):
        ctx.check_finite(ops.log(grad), "The logarithm")

    with pytest.raises(Exception, match="The logarithm"):
        gradients(doubling(hooks=kx.Lambda(checked)))


class Own(layers.Dense):
    pass


def test_a_layer_of_ones_own_is_not_called_for_each_row():
    calls = []
    model = doubling(layers.Lambda(lambda x: calls.append(x.shape) or x))
    gradients(model, 8)
    calls.clear()
    assert_close(gradients(model, 8), 8 * X)
    assert len(calls) <= 1


def test_rows_that_run_apart_keep_their_structure_sites_masks_and_weights():
    def found(dense):
        keras.utils.set_random_seed(0)
        words, extra = keras.Input((3,), dtype="int32"), keras.Input((2,))
        rnn = layers.SimpleRNN(2, return_sequences=True)
        hidden = rnn(layers.Embedding(5, 2, mask_zero=True, name="words")(words))
        net = keras.Model([words, extra], {"a": dense(2)(hidden), "b": dense(1)(extra)})
        model = kx.ExtGradModel(net, hooks=kx.Scale(0.5, at=rnn))
        model.compile("sgd", {"a": "mse", "b": "mae"})
        x = [np.array([[3, 1, 0], [2, 4, 4], [4, 0, 0]]), normal(3, 2)]
        y = {"a": normal(3, 3, 2), "b": normal(3, 1)}
        weights = {"a": normal(3, 3) ** 2, "b": normal(3) ** 2}
        at = ["words", rnn.cell]
        grads = model.predict_gradients(x, y, at, sample_weight=weights, verbose=0)
        return grads.inputs, [(grads.at[s], grads.activations[s]) for s in at], grads.output

    assert_close(found(Own), found(layers.Dense))


def is_known(build, loss="mse", shape=(4, 4), hooks=()):
    inputs = keras.Input(shape)
    model = kx.ExtGradModel(keras.Model(inputs, build(inputs)), hooks=hooks)
    model.compile("sgd", loss)
    return rowwise.is_known(model._hookset.plan_for(normal(2, *shape)).but(training=False))


def transformer(x):
    x = x + 0.5 * layers.MultiHeadAttention(2, 2)(x, x)
    return layers.Dense(2, "softmax")(layers.LayerNormalization()(kx.tap(x, "mixed")))


def stack(x):
    parts = [layers.Conv1D(2, 2, activation="relu"), layers.BatchNormalization()]
    parts += [layers.TimeDistributed(layers.Dense(2)), layers.Bidirectional(layers.LSTM(2))]
    return keras.Sequential([*parts, layers.Dropout(0.5)])(x)


@pytest.mark.parametrize("build", [transformer, stack])
def test_ordinary_models_take_one_pass_for_a_batch(build):
    assert is_known(build, losses.CategoricalCrossentropy(), hooks=[kx.Monitor(), kx.Reverse()])


@pytest.mark.parametrize(
    "build",
    [
        lambda x: layers.Softmax(axis=0)(x),
        lambda x: layers.UnitNormalization(axis=-3)(x),
        lambda x: layers.Concatenate(axis=0)([x, x]),
        lambda x: layers.BatchNormalization()(x, training=True),
        lambda x: layers.EinsumDense("abc,cd->bad", (None, 2))(x),
        lambda x: layers.Dense(2, lambda h: h - ops.mean(h))(x),
        lambda x: layers.Dense(2, activity_regularizer="orthogonal_regularizer")(x[:, 0]),
        lambda x: layers.RNN(layers.GRUCell(2, recurrent_activation=lambda h: h / ops.max(h)))(x),
        lambda x: layers.TimeDistributed(layers.Softmax(axis=-2))(x),
        lambda x: layers.MultiHeadAttention(1, 2, attention_axes=(0, 1))(x, x),
        lambda x: layers.Activation("softmax")(layers.Reshape(())(layers.GRU(1)(x))),
        lambda x: keras.Sequential([Own(2)])(x),
        lambda x: x - ops.mean(x, axis=0, keepdims=True),
        lambda x: x + layers.GlobalMaxPooling1D()(x),
    ],
)
def test_stock_parts_that_can_mix_rows_are_not_trusted(build):
    assert not is_known(build)


@pytest.mark.parametrize(
    "loss", ["dice", "hinge", losses.Tversky(), losses.CosineSimilarity(axis=0)]
)
def test_stock_losses_that_mix_rows_are_not_trusted(loss):
    assert not is_known(layers.Dense(2), loss)


def test_hooks_that_are_attached_to_a_part_act_on_each_row_alone():
    model = doubling()
    kx.attach(model.wrapped, kx.Clip(norm=20.0))
    assert_close(gradients(model), 2 * np.clip(4 * X, -20, 20))
