"""`fit` through hooks against stock `fit`, feature by feature.

Each case has a layer `cut`. For identity hooks, stock Keras trains the same network. For a hook
that halves the gradient there, it trains one whose `cut` halves the gradient by itself.
"""

import dataclasses
from collections.abc import Callable

import keras
import numpy as np
import pytest
from keras import layers, ops, optimizers

import keras_extgrad as kx
from tests.oracles import ScaleGradient, array, assert_close, normal

X, Y = normal(10, 3), normal(10, 2, seed=1)
LABELS = np.arange(10) % 3
TOKENS = np.array([[1, 2, 2, 0], [3, 1, 0, 0], [4, 4, 4, 1], [2, 0, 0, 0]] * 2)


def dense(cut, head=None):
    stack = [layers.Dense(4, "tanh"), cut, head or layers.Dense(2)]
    return keras.Sequential([keras.Input((3,)), *stack])


def classifier(cut):
    return dense(cut, layers.Dense(3, "softmax"))


class Penalized(keras.Layer):
    def call(self, x):
        self.add_loss(0.1 * ops.mean(ops.square(x)))
        return x


def regularized(cut):
    first = layers.Dense(4, "tanh", kernel_regularizer="l2", activity_regularizer="l1")
    stack = [first, layers.Dropout(0.3), layers.BatchNormalization(), cut, Penalized()]
    return keras.Sequential([keras.Input((3,)), *stack, layers.Dense(3, "softmax")])


def two_heads(cut):
    x = keras.Input((3,))
    hidden = cut(layers.Dense(4, "tanh")(x))
    return keras.Model(x, [layers.Dense(2, name="a")(hidden), layers.Dense(1, name="b")(hidden)])


def recurrent(cut):
    stack = [layers.Embedding(5, 3, mask_zero=True), cut, layers.LSTM(2, return_sequences=True)]
    return keras.Sequential([keras.Input((4,), dtype="int32"), *stack])


def frozen(cut):
    stack = [layers.Dense(4), layers.BatchNormalization(trainable=False), cut]
    return keras.Sequential([keras.Input((3,)), *stack, layers.Dense(2, trainable=False)])


class OwnLoss(keras.Model):
    def __init__(self, cut):
        super().__init__()
        self.first, self.cut, self.last = layers.Dense(4), cut, layers.Dense(2)
        self.extra = keras.metrics.Mean(name="extra")

    def call(self, x):
        return self.last(self.cut(self.first(x)))

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        extra = ops.mean(ops.abs(y_pred))
        self.extra.update_state(extra)
        return 2 * super().compute_loss(x, y, y_pred, sample_weight, training) + extra


class Batches(keras.utils.PyDataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return X[5 * index : 5 * index + 5], Y[5 * index : 5 * index + 5]


def tf_dataset():
    import tensorflow as tf

    return {"x": tf.data.Dataset.from_tensor_slices((X, Y)).batch(5)}


@dataclasses.dataclass
class Case:
    net: Callable = dense
    data: Callable = lambda: {"x": X, "y": Y, "batch_size": 5}
    options: Callable = dict
    policy: str = "float32"
    # XLA fuses operations across a stock layer's edge, where a hook needs the tensor itself. In
    # 16 bits that changes which intermediate results are rounded.
    tolerance: float = 0


CROSS_ENTROPY = {"loss": "sparse_categorical_crossentropy", "metrics": ["accuracy"]}
EVERYTHING = Case(
    regularized,
    lambda: {"x": X, "y": LABELS, "batch_size": 4, "sample_weight": np.linspace(0, 2, 10)},
    lambda: {**CROSS_ENTROPY, "weighted_metrics": ["sparse_categorical_crossentropy"]},
)
CASES = {
    "steps_per_execution, class_weight": Case(
        classifier,
        lambda: {"x": X, "y": LABELS, "batch_size": 2, "class_weight": {0: 1.0, 1: 3.0, 2: 0.5}},
        lambda: {**CROSS_ENTROPY, "steps_per_execution": 3},
    ),
    "named losses, loss_weights, validation": Case(
        two_heads,
        lambda: {"x": X, "y": {"a": Y, "b": Y[:, :1]}, "batch_size": 4, "validation_split": 0.2},
        lambda: {"loss": {"a": "mse", "b": "mae"}, "loss_weights": {"a": 0.3, "b": 2.0}},
    ),
    "own compute_loss, PyDataset": Case(OwnLoss, lambda: {"x": Batches()}),
    "masks, Embedding": Case(recurrent, lambda: {"x": TOKENS, "y": normal(8, 4, 2)}),
    "frozen layers, tf.data": Case(frozen, tf_dataset),
    "clipping, EMA, accumulation, weight decay": Case(
        options=lambda: {
            "optimizer": optimizers.AdamW(
                0.1, global_clipnorm=0.1, use_ema=True, gradient_accumulation_steps=2
            )
        }
    ),
    "mixed_float16": Case(policy="mixed_float16", tolerance=5e-3),
    "mixed_bfloat16": Case(policy="mixed_bfloat16", tolerance=5e-2),
}


def train(case, cut, hooks, mode):
    keras.config.set_dtype_policy(case.policy)
    keras.utils.set_random_seed(0)
    net = case.net(cut(name="cut"))
    model = net if hooks is None else kx.ExtGradModel(net, hooks=hooks)
    optimizer = optimizers.SGD(0.1, momentum=0.9)
    model.compile(**{"optimizer": optimizer, "loss": "mse", **case.options(), **mode})
    history = model.fit(**case.data(), epochs=2, shuffle=False, verbose=0).history
    return model.get_weights(), history


def compare(case, factor, mode):
    if factor == 1:
        hooks = [kx.Scale(1.0, at="cut"), kx.Lambda(lambda grad, ctx: None)]
        stock = train(case, layers.Identity, None, mode)
    else:
        hooks = [kx.Scale(factor, at="cut")]
        stock = train(case, lambda name: ScaleGradient(factor, name=name), None, mode)
    weights, history = train(case, layers.Identity, hooks, mode)
    compiled_by_xla = mode.get("jit_compile", keras.config.backend() == "jax")
    assert history.keys() == stock[1].keys()
    # A factor gives XLA another program, which it may round otherwise.
    tolerance = max(case.tolerance, 0 if factor == 1 else 1e-5)
    assert_close((weights, history), stock, tolerance if compiled_by_xla else 0)


@pytest.mark.parametrize("factor", [1, 0.5])
@pytest.mark.parametrize("name", CASES)
def test_fit_equals_stock_fit(name, factor):
    compare(CASES[name], factor, {})


@pytest.mark.parametrize("factor", [1, 0.5])
def test_fit_equals_stock_fit_in_every_mode(mode, factor):
    """Sample weights, regularisers, add_loss, Dropout, BatchNormalization, a short last batch."""
    compare(EVERYTHING, factor, mode)


def test_without_hooks_every_entry_point_equals_stock():
    def results(wrap):
        keras.utils.set_random_seed(0)
        model = wrap(regularized(layers.Identity()))
        model.compile("adam", **CROSS_ENTROPY)
        steps = [model.train_on_batch(X, LABELS) for _ in range(2)]
        scores = model.evaluate(X, LABELS, verbose=0), model.test_on_batch(X, LABELS)
        return steps, scores, model.predict(X, verbose=0), model.get_weights()

    assert_close(results(kx.ExtGradModel), results(lambda net: net), 0)


def test_callbacks_see_the_same_run_as_in_stock_fit(tmp_path):
    def results(wrap, folder):
        keras.utils.set_random_seed(0)
        model = wrap(dense(layers.Identity(name="cut")))
        model.compile(optimizers.SGD(0.1), "mse")
        callbacks = [
            keras.callbacks.LearningRateScheduler(lambda epoch: 0.1 * 4.0**epoch),
            keras.callbacks.EarlyStopping(patience=1, restore_best_weights=True),
            keras.callbacks.CSVLogger(folder),
        ]
        model.fit(X, Y, epochs=9, callbacks=callbacks, validation_data=(X, Y), verbose=0)
        return model.get_weights(), folder.read_text()

    ours = results(lambda net: kx.ExtGradModel(net, hooks=kx.Scale(1, at="cut")), tmp_path / "a")
    stock = results(lambda net: net, tmp_path / "b")
    assert 2 < len(ours[1].splitlines()) < 10
    assert ours[1] == stock[1]
    assert_close(ours[0], stock[0], 0)


@pytest.mark.needs("sparse")
def test_embedding_gradients_stay_sparse():
    import tensorflow as tf

    class Reader(kx.GradientHook):
        def on_weight_gradients(self, grads, weights, ctx):
            return grads

    class Spy(optimizers.SGD):
        def update_step(self, gradient, variable, learning_rate):
            kinds.append(type(gradient))

    kinds = []
    net = keras.Sequential([keras.Input((4,), dtype="int32"), layers.Embedding(5, 3, name="e")])
    model = kx.ExtGradModel(net, hooks=[kx.Scale(0.5, at="e"), Reader()])
    model.compile(Spy(), "mse")
    model.train_on_batch(TOKENS, normal(8, 4, 3))
    model.apply_gradients(model.record(TOKENS).backward(normal(8, 4, 3)))
    assert kinds == [tf.IndexedSlices] * 2


def test_a_head_without_a_loss_is_treated_as_in_stock_fit():
    case = Case(
        two_heads,
        lambda: {"x": X, "y": [Y, Y[:, :1]]},
        lambda: {"loss": ["mse", None], "optimizer": optimizers.AdamW(0.1, weight_decay=0.5)},
    )
    compare(case, 1, {})


@pytest.mark.needs("graph")
def test_a_layer_may_assign_its_state_inside_a_conditional():
    class Counting(keras.Layer):
        def build(self, shape):
            self.count = self.add_weight(shape=(), initializer="zeros", trainable=False)

        def call(self, x):
            ops.cond(ops.sum(x * x) > 0, lambda: self.count.assign_add(1.0), lambda: 0.0)
            return x

    layer = Counting(name="cut")
    model = kx.ExtGradModel(dense(layer), hooks=kx.Scale(0.5, at="cut"))
    model.compile("sgd", "mse", jit_compile=False)
    model.fit(X, Y, batch_size=5, verbose=0)
    assert layer.count.numpy() == 2


@pytest.mark.parametrize("extra", ["activity", "weight", "added"])
def test_a_wrappers_own_penalty_counts_once_in_every_step(extra):
    class Penalizing(kx.ExtGradModel):
        def __init__(self, net, **kwargs):
            super().__init__(net, **kwargs)
            if extra == "weight":
                self.add_weight((), "ones", regularizer="l1")

        def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
            if extra == "added":
                self.add_loss(ops.sum(y_pred) / 10)
            return super().compute_loss(x, y, y_pred, sample_weight, training)

    net = dense(Penalized())
    model = Penalizing(net, activity_regularizer=ops.sum if extra == "activity" else None)
    model.compile("sgd", "mse", run_eagerly=True)
    expected = np.mean(np.square(array(net(X)) - Y)) + array(sum(net.losses))
    expected += 0.01 if extra == "weight" else array(net(X)).sum() / 10
    assert_close([model.gradients(X, Y).loss for _ in range(3)], [expected] * 3)
