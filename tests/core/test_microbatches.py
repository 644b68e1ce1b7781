"""Every case compares a split batch with stock Keras on the whole batch."""

import keras
import numpy as np
import pytest
from keras import layers, losses, ops

import keras_extgrad as kx
from tests import unusual
from tests.oracles import ScaleGradient, after_steps, array, assert_close, mlp, normal, seeded

X, Y = normal(10, 3), normal(10, 2, seed=1)
WEIGHTS = np.abs(normal(10, seed=2)) * (np.arange(10) != 3)
# The last part of three has no token at all.
TOKENS = np.array([[1, 2, 3, 4], [5, 0, 0, 0], [6, 7, 0, 0], [8, 1, 2, 0], [0, 0, 0, 0]], "int32")
EAGER = {"run_eagerly": True}


def assert_as_whole(make, data, count, *, loss="mse", batch_size=None, tolerance=1e-5, **options):
    """The weights and logs of an epoch in `count` micro-batches are those of stock `fit`."""
    results = []
    for split in (True, False):
        keras.utils.set_random_seed(0)
        model = kx.ExtGradModel(make(), micro_batches=count) if split else make()
        mode = {} if split else {**EAGER, "jit_compile": False}
        model.compile(keras.optimizers.SGD(0.1), loss, **{**options, **mode})
        if batch_size is None:
            logs = model.train_on_batch(*data, return_dict=True)
        else:
            x, y, weights = data
            fit = {"batch_size": batch_size, "shuffle": False, "verbose": 0}
            logs = model.fit(x, y, sample_weight=weights, **fit).history
        results.append((logs, model.get_weights()))
    assert list(results[0][0]) == list(results[1][0])
    assert_close(*results, tolerance)


def regularized():
    hidden = layers.Dense(4, "tanh", kernel_regularizer="l2", activity_regularizer="l1")
    return keras.Sequential([keras.Input((3,)), hidden, layers.Dense(2)])


def tagger():
    embed = layers.Embedding(9, 4, mask_zero=True)
    return keras.Sequential([keras.Input((4,), dtype="int32"), embed, layers.Dense(3)])


def test_ten_weighted_rows_in_four_parts_equal_one_batch(mode):
    metrics = {"metrics": ["mae"], "weighted_metrics": ["mse"]}
    assert_as_whole(regularized, (X, Y, WEIGHTS), 4, **metrics, **mode)


@pytest.mark.parametrize("rows", [1, 3])
def test_a_batch_may_have_fewer_rows_than_parts(rows):
    assert_as_whole(regularized, (X[:rows], Y[:rows]), 4, metrics=["mae"], **EAGER)


def test_a_batch_size_that_the_trace_leaves_open_may_fall_below_the_parts(mode):
    loss = losses.MeanSquaredError(reduction="mean_with_sample_weight")
    options = {"batch_size": 4, "steps_per_execution": 2, "metrics": ["mae"]}
    assert_as_whole(regularized, (X, Y, WEIGHTS), 3, loss=loss, **options, **mode)


@pytest.mark.parametrize("reduction", ["sum_over_batch_size", "sum", "mean_with_sample_weight"])
@pytest.mark.parametrize("weights", [None, WEIGHTS[:5], np.abs(normal(5, 4))], ids=["1", "b", "bt"])
@pytest.mark.parametrize("ignored", [None, 2])
def test_masks_ignored_classes_and_reductions_give_the_whole_loss(reduction, weights, ignored):
    loss = losses.SparseCategoricalCrossentropy(True, ignore_class=ignored, reduction=reduction)
    weights = None if weights is None else weights.reshape(5, -1)
    data = TOKENS, TOKENS % 3, weights
    assert_as_whole(tagger, data, 3, loss=loss, **EAGER)


def test_masks_hold_in_a_compiled_step_with_an_uneven_last_batch():
    loss = losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=2)
    data = TOKENS[::-1].copy(), TOKENS[::-1] % 3, None
    options = {"batch_size": 4, "steps_per_execution": 2}
    assert_as_whole(tagger, data, 2, loss=loss, **options)


def test_metrics_leave_out_the_masked_entries_of_every_part():
    net, labels = tagger(), TOKENS % 3
    right = array(net(TOKENS)).argmax(-1) == labels
    model = kx.ExtGradModel(net, micro_batches=3)
    model.compile("sgd", losses.SparseCategoricalCrossentropy(True), metrics=["accuracy"], **EAGER)
    logs = model.train_on_batch(TOKENS, labels, return_dict=True)
    assert logs["accuracy"] == pytest.approx(right[TOKENS != 0].mean())
    assert logs["accuracy"] != pytest.approx(right.mean())


def test_each_output_has_its_own_divisor_and_its_own_log():
    def make():
        words = keras.Input((4,), dtype="int32")
        embedded = layers.Embedding(9, 4, mask_zero=True)(words)
        tags = layers.Dense(3, "softmax", name="tags")(embedded)
        score = layers.Dense(1, name="score")(layers.GlobalAveragePooling1D()(embedded))
        return keras.Model(words, {"tags": tags, "score": score})

    loss = {"tags": "sparse_categorical_crossentropy", "score": losses.Huber(reduction="sum")}
    data = TOKENS[:4], {"tags": TOKENS[:4] % 3, "score": Y[:4, :1]}
    assert_as_whole(make, data, 3, loss=loss, loss_weights={"tags": 2.0, "score": 0.5}, **EAGER)


def test_a_loss_that_takes_its_own_mean_is_weighted_by_rows():
    def loss(y, output):
        return ops.mean(ops.abs(y - output))

    assert_as_whole(regularized, (X, Y), 4, loss=loss, **EAGER)


def test_an_overridden_compute_loss_is_weighted_by_rows():
    class Own(keras.Model):
        def __init__(self):
            super().__init__()
            self.net = mlp(4, 2)

        def call(self, x):
            return self.net(x)

        def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
            return ops.mean((y_pred - y) ** 2) + ops.mean(y_pred * x[:, :2])

    assert_as_whole(Own, (X, Y), 4, loss=None, **EAGER)


def test_hooks_see_the_whole_batchs_gradient_and_the_optimizer_steps_once():
    net = mlp(4, 2)
    supply = kx.Supply(lambda output, ctx: output - ctx.y, per_example=True)
    model = kx.ExtGradModel(net, hooks=[supply, kx.Scale(0.25, at="d1")], micro_batches=4)
    model.compile("adam", **EAGER)
    model.train_on_batch(X, Y, WEIGHTS)
    first, last = mlp(4, 2).layers
    stock = keras.Sequential([first, ScaleGradient(0.25), last])
    stock.compile("adam", "mse", **EAGER)  # Over two columns, its gradient is `output - y`.
    stock.train_on_batch(X, Y, WEIGHTS)
    assert_close(model.optimizer.variables, stock.optimizer.variables)
    assert_close(net.get_weights(), stock.get_weights())


def test_batch_normalization_and_dropout_see_one_micro_batch_after_another():
    def make():
        stack = [layers.Dropout(0.5, seed=1), layers.BatchNormalization(momentum=0.5)]
        return keras.Sequential([keras.Input((3,)), *stack])

    # Five rows and then two: the third part of the second batch is empty, and must not count.
    net, expected = make(), make()
    model = kx.ExtGradModel(net, micro_batches=3)
    model.compile(keras.optimizers.SGD(0.0), "mse", steps_per_execution=2)
    model.fit(X[:7], X[:7], batch_size=5, shuffle=False, verbose=0)
    for part in np.split(X[:7], [2, 4, 5, 6]):
        expected(part, training=True)
    assert_close(net.layers[0].variables, expected.layers[0].variables)
    assert_close(net.get_weights(), expected.get_weights())


def test_micro_batches_of_recomputed_stages_work_under_mixed_precision():
    keras.config.set_dtype_policy("mixed_float16")
    staged, stock = kx.partition(mlp(4, 4, 2), at=2, recompute=True), mlp(4, 4, 2)
    for model in (kx.ExtGradModel(staged, micro_batches=3), stock):
        model.compile(keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.1), 64.0), "mse")
        model.train_on_batch(X, Y)
    assert not np.allclose(stock.get_weights()[0], mlp(4, 4, 2).get_weights()[0], atol=1e-3)
    for ours, theirs in zip(staged.get_weights(), stock.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-4)


@pytest.mark.parametrize("count", [0, -1, 1.5, True, None])
def test_a_count_that_is_no_whole_number_from_one_is_refused(count):
    with pytest.raises(ValueError, match=f"`micro_batches` must be .* but is {count}"):
        kx.ExtGradModel(mlp(2), micro_batches=count)


def test_an_input_that_all_rows_share_is_refused():
    rows, table = keras.Input((3,)), keras.Input((3,))
    output = layers.Dense(2)(rows + ops.mean(table, axis=0))
    model = kx.ExtGradModel([rows, table], output, micro_batches=2)
    model.compile("sgd", "mse", **EAGER)
    with pytest.raises(ValueError, match=r"have \[10, 4\] rows.*table"):
        model.train_on_batch([X, X[:4]], Y)


def test_a_custom_step_that_would_ignore_micro_batches_is_refused():
    class Whole(kx.ExtGradModel):
        def fit_step(self, x, y, sample_weight):
            self.apply_gradients(self.record(x, y).backward())
            return {}

    class Logging(kx.ExtGradModel):
        def fit_step(self, x, y, sample_weight):
            return {**super().fit_step(x, y, sample_weight), "one": ops.ones(())}

    refused, allowed = Whole(mlp(2), micro_batches=2), Logging(mlp(2), micro_batches=2)
    refused.compile("sgd", "mse")
    with pytest.raises(ValueError, match=r"`micro_batches=2`, but its own step calls `record`"):
        refused.train_on_batch(X, Y)
    assert_close(refused.get_weights(), mlp(2).get_weights(), 0)
    allowed.compile("sgd", "mse", **EAGER)
    assert allowed.train_on_batch(X, Y, return_dict=True)["one"] == 1
    assert allowed.record(X).output.shape == (10, 2)


def dropping(drop):
    stack = [drop, layers.Embedding(9, 4, mask_zero=True), layers.Dense(3)]
    return keras.Sequential([keras.Input((4,), dtype="int32"), *stack])


@pytest.mark.parametrize("batch_size", [None, 4])
def test_masks_that_only_training_makes_give_the_whole_loss(batch_size):
    loss = losses.SparseCategoricalCrossentropy(from_logits=True)
    data, options = (TOKENS, TOKENS % 3, None), {"loss": loss, "batch_size": batch_size}
    assert_as_whole(lambda: dropping(unusual.DropTokens()), data, 3, **options)


class DropAtRandom(unusual.DropTokens):
    def __init__(self, draw):
        super().__init__()
        self.draw, self.seeds, self.seen = draw, keras.random.SeedGenerator(1), []

    def call(self, tokens, training=False):
        self.seen.append(ops.where(self.draw(self, ops.shape(tokens)) < 0.5, 0, tokens))
        return self.seen[-1]


def test_random_masks_are_those_that_the_parts_go_on_to_draw():
    tokens, loss = np.tile(TOKENS[:1], (6, 1)), losses.SparseCategoricalCrossentropy(True)
    drop = DropAtRandom(lambda layer, shape: keras.random.uniform(shape, seed=layer.seeds))
    model = kx.ExtGradModel(seeded(dropping, drop), micro_batches=2)
    found = after_steps(model, tokens, tokens % 3, 1, loss, **EAGER)
    dropped = np.concatenate([array(part) for part in list(drop.seen)[-2:]])
    stock = seeded(dropping, layers.Identity())
    assert_close(found, after_steps(stock, dropped, tokens % 3, 1, loss, **EAGER))


def test_masks_that_cannot_be_drawn_again_are_refused():
    values = iter(np.tile([0.0, 0.0, 1.0], 9))
    drop = DropAtRandom(lambda layer, shape: ops.full(shape, float(next(values))))
    model = kx.ExtGradModel(dropping(drop), micro_batches=2)
    with pytest.raises(ValueError, match=r"masks .* differ between two runs.*SeedGenerator"):
        after_steps(model, TOKENS, normal(5, 4, 3), 3, **EAGER)


@pytest.mark.parametrize("scale", [None, 6.0])
def test_the_statistics_of_float8_layers_are_those_of_the_whole_batch(scale):
    class Halve(kx.GradientHook):
        def on_weight_gradients(self, grads, weights, ctx):
            return [grad / 2 for grad in grads]

    def trained(wrap, rate):
        (net := mlp(4, 2)).quantize("float8")
        optimizer = keras.optimizers.SGD(rate, loss_scale_factor=scale)
        return after_steps(wrap(net), X[:8], Y[:8], 6, optimizer=optimizer)

    ours = trained(lambda net: kx.ExtGradModel(net, hooks=Halve(), micro_batches=4), 0.2)
    # Such a layer rounds each part's gradient of its bias to bfloat16.
    assert_close(ours, trained(lambda net: net, 0.1), 1e-2)


@pytest.mark.needs("sparse")
def test_embedding_gradients_stay_sparse_over_the_parts(mode):
    import tensorflow as tf

    class Spy(keras.optimizers.SGD):
        def update_step(self, gradient, variable, learning_rate):
            kinds.add(type(gradient))

    kinds = set()
    net = keras.Sequential([keras.Input((4,), dtype="int32"), layers.Embedding(9, 3)])
    model = kx.ExtGradModel(net, micro_batches=3)
    model.compile(Spy(), "mse", **mode)
    model.fit(TOKENS, normal(5, 4, 3), batch_size=4, verbose=0)
    assert kinds == {tf.IndexedSlices}
