"""`Recompute` against stock `fit` on the same seeds."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_extgrad as kx
from tests.oracles import ScaleGradient, after_steps, assert_close, mlp, normal, seeded

TOKENS, Y = np.array([[3, 1, 0, 0], [2, 8, 5, 7], [4, 6, 2, 0], [1, 0, 0, 0]]), normal(4, 2)
X = normal(4, 3)


class Block(keras.Layer):
    """Dropout, a mask, keyword arguments of both kinds, a penalty and a statistic."""

    def __init__(self, factor, **kwargs):
        super().__init__(**kwargs)
        self.supports_masking = True
        self.dense = layers.Dense(4, "tanh", activity_regularizer="l2", name="inner")
        self.scale, self.drop = ScaleGradient(factor), layers.Dropout(0.4, seed=1)
        self.norm = layers.BatchNormalization()

    def call(self, x, shift, x_mask=None, flips=False):
        hidden = self.norm(self.drop(self.scale(self.dense(x)))) + shift
        return x + (-hidden if flips else hidden) * ops.cast(x_mask[..., None], x.dtype)


class Reader(keras.Model):
    def __init__(self, factor=1.0):
        super().__init__()
        self.words, self.head = layers.Embedding(9, 4, mask_zero=True), layers.Dense(2)
        self.blocks = [Block(factor, name=f"block_{index}") for index in range(2)]
        self.pool = layers.GlobalAveragePooling1D()
        self(TOKENS)

    def call(self, tokens):
        x = first = self.words(tokens)
        for index, block in enumerate(self.blocks):
            x = block(x, shift=ops.mean(first, 1, keepdims=True), flips=index == 1)
        return self.head(self.pool(x))


def adapted(factor):
    net = seeded(Reader, factor)
    net.words.trainable = False
    net.blocks[0].dense.enable_lora(2)
    return net


def attached(net, hooks):
    kx.attach(net, hooks)
    return net


DRIVERS = pytest.mark.parametrize(
    "drive", [attached, lambda net, hooks: kx.ExtGradModel(net, hooks=hooks)], ids=["attach", "fit"]
)


@DRIVERS
def test_a_subclassed_model_with_hooks_inside_trains_as_stock_keras_does(drive):
    net, hooks = adapted(1.0), [kx.Recompute(at="block_*"), kx.Scale(0.5, at="*/inner")]
    losses, _ = after_steps(drive(net, hooks), TOKENS, Y)
    assert_close((losses, net.get_weights()), after_steps(adapted(0.5), TOKENS, Y), 1e-4)


class Counting(keras.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.seen = []

    def call(self, x):
        self.seen.append(None)
        return ops.sin(x)


@DRIVERS
def test_the_layer_runs_twice_in_a_step_and_once_in_a_prediction(drive):
    net = keras.Sequential([keras.Input((3,)), layers.Dense(2), counting := Counting(name="c")])
    model = drive(net, kx.Recompute(at="c"))
    model.compile("sgd", "mse", run_eagerly=True)
    for call, count in (
        (lambda: model.train_on_batch(X, Y), 2),
        (lambda: model.predict_on_batch(X), 1),
    ):
        call()
        before = len(counting.seen)
        call()
        assert len(counting.seen) - before == count


def test_mixed_precision_gives_the_stock_step():
    keras.config.set_dtype_policy("mixed_float16")
    model = kx.ExtGradModel(mlp(4, 4, 2), hooks=kx.Recompute(at=["d1", "d2"]))
    assert_close(after_steps(model, X, Y), after_steps(mlp(4, 4, 2), X, Y), 2e-3)


def test_the_sites_at_a_recomputed_layer_act_once_and_its_examples_keep_their_norms(tmp_path):
    sites = ["d2", kx.input_of("d2"), kx.preactivation_of("d2")]
    models = [
        kx.ExtGradModel(mlp(4, 4, 2), hooks=hooks)
        for hooks in ([kx.Scale(0.125, at="d1")], [kx.Scale(0.5, at=sites), kx.Recompute(at="d2")])
    ]
    models[1].save(tmp_path / "model.keras")
    models[1] = keras.saving.load_model(tmp_path / "model.keras")
    plain, found = (m.gradients(X, Y, loss="mse", per_example=True).weights for m in models)
    assert_close(found, [*plain[:2], *(g / 4 for g in plain[2:4]), *plain[4:]])


def test_what_is_no_layer_is_refused():
    for at in (kx.input_of("d2"), "output"):
        with pytest.raises(ValueError, match=r"around the call of a layer.*such as its blocks"):
            kx.ExtGradModel(mlp(4, 2), hooks=kx.Recompute(at=at))


class Cell(keras.Layer):
    state_size = 2

    def __init__(self, wrap):
        super().__init__()
        self.inner = wrap(layers.Dense(2, "tanh", name="inner"))

    def build(self, shape):
        self.inner.build((None, shape[-1] + 2))

    def call(self, x, states):
        state = self.inner(ops.concatenate([x, states[0]], -1))
        return state, [state]


@pytest.mark.parametrize("is_stage", [False, True])
@pytest.mark.parametrize("unroll", [False, True])
def test_in_a_hooked_cell_it_works_or_is_refused(is_stage, unroll):
    def net(wrap=lambda layer: layer):
        return keras.Sequential([keras.Input((2, 3)), layers.RNN(Cell(wrap), unroll=unroll)])

    x, hooks = normal(4, 2, 3), [kx.Scale(1.0, at="inner"), kx.Recompute(at="inner")]
    staged = seeded(net, lambda layer: kx.Stage(layer, recompute=True) if is_stage else layer)
    model = kx.ExtGradModel(staged, hooks=hooks[: 2 - is_stage])
    if unroll or keras.config.backend() == "torch":
        assert_close(after_steps(model, x, Y), after_steps(seeded(net), x, Y))
    else:
        with pytest.raises(ValueError, match="Recompute the recurrent layer instead"):
            after_steps(model, x, Y)
