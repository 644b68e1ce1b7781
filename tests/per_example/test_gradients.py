"""Each example's gradient, against stock Keras on batches of one."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_extgrad as kx
from keras_extgrad.per_example import apart
from tests.oracles import ScaleGradient, array, assert_close, normal, seeded
from tests.per_example import models
from tests.per_example.models import ROWS, Case, norms_of, shaken, stack
from tests.support import BACKEND


def wrapped(case, hooks=(), **mode):
    model = kx.ExtGradModel(case.net, hooks=hooks)
    model.compile("sgd", case.loss, **mode)
    return model


def check(case, tolerance=2e-4, **mode):
    model = wrapped(case, **mode)
    found = model.gradients(*case.data, per_example=True).weights
    norms, expected = model.gradient_norms(*case.data), case.one_by_one()
    assert_close(found, expected, tolerance)
    assert_close(norms, norms_of(expected), tolerance)


@pytest.fixture
def no_loop(monkeypatch):
    """Takes away the general path, which would hide a wrong rule."""
    monkeypatch.delattr(apart, "Rows")


@pytest.mark.parametrize("name", ["mlp", "convnet", "transformer", "lstm", "custom"])
def test_gradients_and_norms_equal_a_loop_over_batches_of_one(name):
    check(getattr(models, name)())


@pytest.mark.parametrize("name", ["mlp", "convnet", "transformer", "lstm", "custom"])
def test_they_do_in_every_mode(name, mode):
    check(getattr(models, name)(), **mode)


def test_lora_in_attention_and_in_a_tied_embedding():
    check(models.transformer(lora=True))


STOCK = {
    "1d": lambda: stack(
        (9, 4),
        layers.Conv1D(4, 3, padding="causal", dilation_rate=2),
        layers.Conv1D(6, 2, 2, groups=2, use_bias=False),
        layers.DepthwiseConv1D(2, padding="same", depth_multiplier=2),
        layers.SeparableConv1D(3, 2, depth_multiplier=2),
        layers.Conv1DTranspose(2, 3, 2, "same"),
        layers.EinsumDense("abc,bcd->abd", (6, 3), bias_axes="b"),
        layers.EinsumDense("...c,dc->...d", (5,), bias_axes="d"),
        layers.LayerNormalization(axis=(1, 2), center=False),
    ),
    "2d": lambda: stack(
        (6, 5, 2),
        layers.Conv2D(4, (2, 3), padding="same", dilation_rate=(2, 1)),
        layers.DepthwiseConv2D(2, 2, "same"),
        layers.SeparableConv2D(3, 2, 2, "same"),
        layers.Conv2DTranspose(2, (4, 1), 2, "same"),
        layers.Conv2DTranspose(2, 3, 2, "same", output_padding=1),
        # TensorFlow dilates this one on a CPU only with oneDNN, which depends on the processor.
        layers.Conv2DTranspose(2, 2, dilation_rate=1 if BACKEND == "tensorflow" else 2),
    ),
    "3d": lambda: stack((3, 4, 3, 2), layers.Conv3D(2, 2, (1, 2, 1)), layers.Conv3DTranspose(2, 2)),
    "lora": lambda: stack((5, 4, 3), layers.Conv2D(4, 2), layers.Dense(5), lora=True),
}


@pytest.mark.parametrize("name", STOCK)
def test_stock_layers_need_no_loop(name, no_loop):
    check(STOCK[name]())


def test_open_sizes_and_batch_normalization_in_inference_mode(no_loop):
    body = [
        layers.Conv2D(8, 3, 2, "same"),
        layers.BatchNormalization(),
        layers.GlobalAveragePooling2D(),
    ]
    net = shaken(keras.Sequential([keras.Input((None, None, 2)), *body]))
    model = kx.ExtGradModel(net)
    for size in (3, 4, 9):
        x, y, options = (
            normal(3, size, size + 1, 2),
            normal(3, 8),
            {"loss": "mse", "training": False},
        )
        rows = [model.gradients(x[[i]], y[[i]], **options).weights for i in range(3)]
        expected = [np.stack(list(map(array, column))) for column in zip(*rows, strict=True)]
        assert_close(model.gradient_norms(x, y, **options), norms_of(expected), 1e-4)


def test_no_gradient_is_formed_where_the_positions_are_fewer(formed, no_loop):
    inputs, embedding = keras.Input((4,), dtype="int32"), layers.ReversibleEmbedding(40, 16)
    x = layers.Conv1D(16, 2, padding="same")(embedding(inputs))
    outputs = embedding(layers.MultiHeadAttention(2, 8)(x, x), reverse=True)
    case = Case(keras.Model(inputs, outputs), models.tokens(), models.tokens(seed=1), models.SPARSE)
    assert_close(wrapped(case).gradient_norms(*case.data), norms_of(case.one_by_one()), 1e-4)
    assert set(formed) == {(16,), (2, 8)}  # Only the biases.


@pytest.mark.parametrize("gap", [1e-2, 1e-4])
def test_norms_are_exact_where_positions_cancel(gap):
    """A Siamese pair of near inputs, and last one of far ones."""
    left, right, shared = keras.Input((64,)), keras.Input((64,)), layers.Dense(64, use_bias=False)
    model = kx.ExtGradModel([left, right], shared(left) - shared(right))
    a, y = normal(8, 64), normal(8, 64, seed=2)
    b = a + np.float32([[gap]] * 7 + [[1]]) * normal(8, 64, seed=1)
    errors = (a.astype("float64") - b) @ array(shared.kernel) - y
    expected = norms_of([np.einsum("bi,bo->bio", a.astype("float64") - b, errors / 32)])
    found = array(model.gradient_norms([a, b], y, loss="mse"))
    np.testing.assert_allclose(found, expected, 5e-4)


class Folded(keras.Layer):
    """Its Dense layers see twice the rows, and time ahead of the batch."""

    def build(self, shape):
        self.first, self.second = layers.Dense(2), layers.Dense(2)
        self.first.build((None, 2)), self.second.build((None, 2))

    def call(self, x):
        flat = self.first(ops.reshape(x, (-1, 2)))
        return ops.swapaxes(self.second(ops.swapaxes(ops.reshape(flat, (-1, 3, 2)), 0, 1)), 0, 1)


def test_layers_whose_first_axis_is_not_the_batch():
    check(stack((3, 2), Folded(), layers.TimeDistributed(layers.Dense(2)), rows=3))


class Summed(keras.Layer):
    def call(self, x):
        self.add_loss(ops.sum(x**2))
        return x


class Slopes(keras.Layer):
    """Its output is a derivative, so its weights' gradients do not pass their layer's output."""

    def build(self, shape):
        self.inner = layers.Dense(2, "tanh")
        self.inner.build(shape)

    def call(self, x):
        return kx.grad(self.inner)(x)


def test_a_layer_that_gives_a_derivative():
    check(stack((3,), layers.Dense(3), Slopes()))


def test_a_penalty_that_sums_over_the_rows():
    check(stack((3,), layers.Dense(3), Summed()))


@pytest.mark.needs("train-step")
def test_a_small_penalty_on_a_derivative_of_the_backend_s_own():
    class Penalised(Slopes):
        def call(self, x):
            if BACKEND == "torch":
                import torch

                with torch.enable_grad():
                    output = self.inner(x := x.detach().requires_grad_())
                    [slope] = torch.autograd.grad(output.sum(), x, create_graph=True)
            else:
                import tensorflow as tf

                with tf.GradientTape() as tape:
                    tape.watch(x)
                    output = self.inner(x)
                slope = tape.gradient(output, x)
            self.add_loss(1e-4 * ops.mean(slope**2))
            return output

    check(stack((3,), Penalised()))


class Noisy(keras.Layer):
    def build(self, shape):
        self.gain, self.dropout = self.add_weight(shape[-1:], "ones"), layers.Dropout(0.5)

    def call(self, x, training=None):
        return self.dropout(x * self.gain, training=training)


def test_with_dropout_the_examples_gradients_average_to_the_batch_s():
    case = stack((8,), layers.Dense(8), layers.Dropout(0.5))
    model = wrapped(case)
    each = model.gradients(*case.data, per_example=True).weights
    assert_close([array(g).mean(0) for g in each], model.gradients(*case.data).weights, 1e-4)


def test_rows_that_run_alone_get_dropout_masks_of_their_own():
    model = kx.ExtGradModel(keras.Sequential([keras.Input((64,)), Noisy()]))
    x, y = np.ones((4, 64)), np.zeros((4, 64))
    [found] = model.gradients(x, y, loss="mse", per_example=True).weights
    assert set(np.unique(array(found) * 8)) == {0, 1} and len(np.unique(array(found), axis=0)) == 4


def test_hooks_and_recomputed_stages_act_on_each_example_s_gradient():
    def make(middle, stage):
        return stack((3,), stage(layers.Dense(4, "tanh", name="low")), middle(), layers.Dense(3))

    twin = seeded(make, lambda: ScaleGradient(0.25), lambda layer: layer)
    case = seeded(make, layers.Identity, lambda layer: kx.Stage(layer, recompute=True))
    case.net.set_weights(twin.net.get_weights())
    model = wrapped(case, [kx.Scale(0.25, at="low"), kx.Monitor()])
    assert_close(model.gradients(*case.data, per_example=True).weights, twin.one_by_one(), 1e-4)


def test_several_outputs_a_weight_that_no_gradient_reaches_and_a_regulariser():
    inputs = keras.Input((3,))
    hidden = layers.Dense(4, kernel_regularizer="l2", name="body")(inputs)
    outputs = {name: layers.Dense(2, name=name)(hidden) for name in ("a", "b", "unused")}
    net, x, y = keras.Model(inputs, outputs), normal(ROWS, 3), normal(ROWS, 2, seed=1)
    model = kx.ExtGradModel(net)
    model.compile(loss={"a": "mse", "b": "mae"}, loss_weights={"a": 2.0, "b": 1.0})
    each = model.gradients(x, {"a": y, "b": y}, per_example=True)
    kernel = net.get_layer("body").kernel
    alone = model.gradients(x[2:3], {"a": y[2:3], "b": y[2:3]}).of(kernel)
    assert_close(each.of(kernel)[2], array(alone) - 0.02 * array(kernel), 1e-4)
    assert each.of(net.get_layer("unused").kernel) is None


# Refusals


class Centred(keras.Layer):
    def call(self, x):
        return x - ops.mean(x, axis=0)


class Spread(keras.Layer):
    def call(self, x):
        self.add_loss(ops.mean(ops.var(x, axis=0)))
        return x


def contrastive(y, output):
    return ops.logsumexp(ops.matmul(output, ops.transpose(y)), axis=1)


@pytest.mark.parametrize(
    ("layer", "options", "culprit"),
    [
        (layers.BatchNormalization, {}, "layer 'odd' mixes.*GroupNormalization"),
        (Centred, {}, "layer 'odd' mixes"),
        (Spread, {}, "the penalty of 'odd' mixes"),
        (layers.Identity, {"loss": contrastive}, "the loss 'contrastive' mixes"),
        (layers.Identity, {"hooks": lambda: kx.Clip(100.0, at="odd", name="c")}, "hook 'c' mixes"),
    ],
)
def test_whatever_mixes_rows_is_refused_by_name(layer, options, culprit):
    case = stack((3,), layers.Dense(3), layer(name="odd"), layers.Dropout(0.1))
    case.loss = options.get("loss", "mse")
    with pytest.raises(ValueError, match=culprit):
        wrapped(case, options.get("hooks", list)()).gradient_norms(*case.data)


@pytest.mark.parametrize("option", [{"per_loss": True}, {"create_graph": True}, {"weights": False}])
def test_options_that_do_not_go_with_it_are_refused(option):
    case = stack((3,))
    with pytest.raises(ValueError, match=f"per_example.*{next(iter(option))}"):
        wrapped(case).gradients(*case.data, per_example=True, **option)


def test_what_trains_or_weighs_by_the_whole_batch_is_refused():
    import torch

    module = torch.nn.Linear(3, 3)
    case = stack((3,), kx.TorchModule(module, torch.optim.SGD(module.parameters(), 1), name="odd"))
    with pytest.raises(ValueError, match="'odd' trains itself"):
        wrapped(case).gradient_norms(*case.data)
    with pytest.raises(ValueError, match="hook 'odd' weighs the losses"):
        wrapped(stack((3,)), kx.PCGrad(name="odd")).gradient_norms(*case.data)


def test_neither_a_teacher_nor_a_regulariser_under_an_own_loss_counts_for_an_example():
    class Own(keras.Model):
        def compute_loss(self, *args, **kwargs):
            return super().compute_loss(*args, **kwargs)

    class Taught(kx.GradientHook):
        def __init__(self, teacher):
            super().__init__()
            self.teacher = teacher

        def on_activation(self, activation, ctx):
            return activation + 0 * self.teacher(activation)

    teacher, x = keras.Sequential([keras.Input((1,)), layers.Dense(1)]), keras.Input((1,))
    dense = layers.Dense(1, use_bias=False, kernel_initializer="ones", kernel_regularizer="l2")
    model = kx.ExtGradModel(Own(x, dense(x)), hooks=Taught(teacher))
    model.compile("sgd", "mse")
    assert_close(model.gradient_norms(np.array([[1.0], [2.0]]), np.zeros((2, 1))), np.array([2, 8]))
