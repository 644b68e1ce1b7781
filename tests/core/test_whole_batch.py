"""Losses that are no mean over rows, in micro-batches, against stock Keras on the whole batch."""

import keras
import numpy as np
import pytest
from keras import layers, losses, ops

import keras_extgrad as kx
from tests.core.test_microbatches import EAGER, TOKENS, WEIGHTS, X, Y, assert_as_whole, tagger
from tests.oracles import after_steps, array, assert_close, mlp, normal, seeded, state_of
from tests.support import BACKEND

CLASSES = np.arange(10, dtype="int32") % 3
MODES = [pytest.param(EAGER, marks=pytest.mark.long_on_jax, id="eager")]
MODES += [pytest.param({}, marks=pytest.mark.needs("xla"), id="compiled")]


def info_nce(_, z):
    a, b = z[:, :2], z[:, 2:]
    return ops.logsumexp(a @ ops.transpose(b), 1) - ops.sum(a * b, 1)


def cox(times, risks):
    at_risk = ops.cast(times[None, :, 0] >= times[:, None, 0], "float32")
    return ops.log(ops.sum(at_risk * ops.exp(risks[None, :, 0]), axis=1)) - risks[:, 0]


def over_unpadded(y, output):
    counted = ops.cast(y > 0, "float32")
    return ops.sum(counted * ops.square(y - output)) / ops.sum(counted)


def stack(*rest):
    return keras.Sequential([keras.Input((3,)), layers.Dense(4, "tanh", name="d1"), *rest])


@pytest.mark.once
@pytest.mark.parametrize(
    ("loss", "y", "activation"),
    [
        ("dice", (Y > 0.5).astype("float32"), "sigmoid"),
        (losses.Circle(gamma=4.0), CLASSES, None),
        (cox, Y, None),
        (over_unpadded, Y, None),
        (lambda y, output: ops.sum(ops.abs(y - output)), Y, None),
        (losses.CosineSimilarity(axis=0), Y, None),
    ],
    ids=["dice", "circle", "cox", "unpadded", "sum", "along_rows"],
)
def test_a_loss_that_relates_rows_gives_the_whole_batchs_step(loss, y, activation):
    assert_as_whole(lambda: stack(layers.Dense(2, activation)), (X, y), 4, loss=loss, **EAGER)


class Tempered(keras.Model):
    """Its loss has a weight of its own, reads a penalty row by row, and calls the model again."""

    def __init__(self):
        super().__init__()
        self.net, self.penalty = mlp(4, 4), Penalty(lambda h: ops.sum(h**2, axis=1))
        self.log_scale = self.add_weight(shape=(), initializer="ones", regularizer="l2")
        self(X)

    def call(self, x):
        return self.penalty(self.net(x))

    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        per_row = self.losses[0]
        other = self.net(x[:, :1] * x)
        scores = ops.exp(self.log_scale) * y_pred @ ops.transpose(other)
        return ops.mean(ops.logsumexp(scores, 1) - ops.diagonal(scores)) + ops.max(per_row)


class Penalty(keras.Layer):
    def __init__(self, function, in_training_only=False):
        super().__init__()
        self.function, self.in_training_only = function, in_training_only
        self.supports_masking = True

    def call(self, h, training=None):
        if training or not self.in_training_only:
            self.add_loss(self.function(h))
        return h


@pytest.mark.parametrize("mode", MODES)
def test_a_compiled_loss_may_have_weights_and_call_the_model_in_uneven_parts(mode):
    options = {"batch_size": 9, "tolerance": 1e-4}  # The last batch has one row.
    assert_as_whole(Tempered, (X, Y, None), 4, loss=None, **options, **mode)


@pytest.mark.long_on_jax
def test_a_compute_loss_may_slice_what_it_hands_to_keras():
    class LastStep(keras.Model):
        def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
            return super().compute_loss(x, y[:, -1:], y_pred[:, -1:], sample_weight, training)

    def make():
        inputs = keras.Input((8, 3))
        return LastStep(inputs, layers.Dense(2)(inputs))

    assert_as_whole(make, (normal(4, 8, 3), normal(4, 8, 2, seed=1)), 2, **EAGER)


def test_masks_logits_and_weights_reach_a_loss_of_the_users():
    def make():
        net = tagger()
        net.add(layers.Lambda(lambda z: 300 * z, mask=lambda _, mask: mask))
        net.add(layers.Activation("softmax"))
        return net

    def loss(y, output):
        return losses.sparse_categorical_crossentropy(y, output)

    data = TOKENS, TOKENS % 3, np.abs(normal(5, 4))
    assert_as_whole(make, data, 3, loss=loss, tolerance=1e-4, **EAGER)


@pytest.mark.parametrize("mode", MODES)
def test_dropout_statistics_and_logs_move_once_for_each_part(mode):
    """With a mean over rows, the two passes have to give what the one pass gives."""

    class Count(kx.GradientHook):
        def build(self, shapes):
            self.rows = self.add_weight(shape=(2,), initializer="zeros")

        def on_activation(self, activation, ctx):
            ctx.collect("forward", activation)

        def on_gradient(self, grad, ctx):
            ctx.collect("backward", grad * ctx.y[:, :1] * ctx.output_gradient[:, :1])

        def on_update(self, totals, ctx):
            self.rows.assign_add([ops.sum(totals[key] ** 2) for key in ("forward", "backward")])

    def trained(loss):
        net = seeded(
            lambda: stack(layers.Dropout(0.5), layers.BatchNormalization(), layers.Dense(2))
        )
        hooks = [Count(at="d1"), kx.Noise(0.1, at="d1", seed=1)]
        model = kx.ExtGradModel(net, hooks=hooks, micro_batches=3)
        return after_steps(model, X[:9], Y[:9], 2, loss, **mode)

    assert_close(
        trained(lambda y, output: losses.mean_squared_error(y, output)), trained("mse"), 1e-4
    )


@pytest.mark.skipif(BACKEND != "torch", reason="Only there do they share one.")
def test_a_hook_may_draw_from_the_generator_that_dropout_draws_from():
    import torch

    drawn = []

    def draw(grad, ctx):
        drawn.append(float(torch.rand(())))

    net = stack(layers.Dropout(0.5), layers.Dense(4))
    model = kx.ExtGradModel(net, hooks=kx.Lambda(draw, at="d1"), micro_batches=2)
    after_steps(model, X, Y, 2, info_nce, **EAGER)
    assert len(set(drawn)) == len(drawn) == 4


@pytest.mark.long_on_jax
def test_the_loss_scale_goes_through_both_passes():
    keras.config.set_dtype_policy("mixed_float16")

    def trained(wrap):
        optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.1), 64.0)
        return after_steps(wrap(mlp(4, 4)), X, Y, 1, info_nce, optimizer, **EAGER)[1]

    ours, stock = trained(lambda net: kx.ExtGradModel(net, micro_batches=3)), trained(lambda n: n)
    assert not np.allclose(stock[0], mlp(4, 4).get_weights()[0], atol=1e-3)
    np.testing.assert_allclose(ours[0], stock[0], atol=2e-4)


def two_heads():
    inputs = keras.Input((3,))
    shared = layers.Dense(4, "tanh", name="shared")(inputs)
    return keras.Model(inputs, [layers.Dense(4, name=name)(shared) for name in "ab"])


def assert_as_unsplit(make, hooks, y, loss, count=3, **mode):
    found = [
        after_steps(
            kx.ExtGradModel(seeded(make), hooks=hooks(), micro_batches=n), X, y, 1, loss, **mode
        )
        for n in (count, 1)
    ]
    assert_close(*found, 1e-4)


@pytest.mark.long_on_jax
def test_combined_losses_may_relate_rows():
    y = [normal(10, 4), normal(10, 4, seed=1)]

    def hooks():
        return [kx.UPGrad(), kx.Scale(0.5, at="shared")]

    assert_as_unsplit(two_heads, hooks, y, [info_nce, "mse"], **EAGER)


@pytest.mark.parametrize("at", [None, "d2"])
@pytest.mark.parametrize("host", [False, True])
@pytest.mark.long_on_jax
def test_a_supplied_gradient_at_the_output_is_that_of_the_whole_batch(host, at):
    seen = []

    def gradient(output, ctx):
        seen.append(len(output))
        return 2 * (output - ctx.y) / (2 * len(output))

    def rows(grad, ctx):
        seen.append(len(grad))

    hooks = [kx.Supply(gradient, host=host, at=at), kx.Lambda(rows, at=at)]
    model = kx.ExtGradModel(mlp(4, 2), hooks=hooks, micro_batches=4)
    found = after_steps(model, X, Y, 1, None, **EAGER)[1]
    assert_close(found, after_steps(mlp(4, 2), X, Y, 1, **EAGER)[1])
    assert seen[-5:] == [10, 3, 3, 2, 2]


def test_a_norm_at_the_output_bounds_the_whole_batchs_gradient():
    net = mlp(2)
    gradient = (array(net(X)) - Y) / 10
    expected = net.get_weights()[0] - X.T @ gradient * 0.01 / np.linalg.norm(gradient)
    model = kx.ExtGradModel(net, hooks=kx.Clip(norm=0.01), micro_batches=10)
    assert_close(after_steps(model, X, Y, 1, optimizer=keras.optimizers.SGD(1.0))[1][0], expected)


def assert_refused(model, message, x=X, y=Y, loss="mse", **mode):
    model.compile("sgd", loss, **(mode or EAGER))
    before = model.get_weights()
    with pytest.raises(ValueError, match=message):
        model.train_on_batch(x, y)
    assert_close(model.get_weights(), before, 0)


@pytest.mark.parametrize("hook", [kx.Clip, kx.UPGrad])
def test_a_hook_that_needs_the_whole_batch_further_in_is_refused(hook):
    hook = hook(at="shared", name="hook", **({"norm": 0.1} if hook is kx.Clip else {}))
    model, y = kx.ExtGradModel(two_heads(), hooks=hook, micro_batches=2), [normal(10, 4)] * 2
    assert_refused(model, "'hook' at 'shared' needs the whole batch.*whole_batch=False", y=y)
    model.whole_batch = False
    assert np.isfinite(model.train_on_batch(X, y)).all()


def test_a_loss_that_reads_a_tensor_in_an_attribute_is_refused():
    class Stashing(keras.Model):
        def __init__(self):
            super().__init__()
            self.net = mlp(4, 2)

        def call(self, x):
            output = self.net(x)
            self.spread = ops.var(output)
            return output

        def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
            return ops.mean((y - y_pred) ** 2) + ops.sum(self.spread)

    assert_refused(kx.ExtGradModel(Stashing(), micro_batches=2), "reads `spread`", loss=None)


@pytest.mark.long_on_jax
def test_a_model_that_gives_another_result_the_second_time_is_refused():
    noisy = layers.Lambda(lambda h: h + float(np.random.normal()), output_shape=(4,))
    model = kx.ExtGradModel(stack(noisy), micro_batches=2)
    assert_refused(model, "another result the second time", loss=info_nce)


def test_an_output_with_a_column_for_each_row_is_refused():
    scores = layers.Lambda(lambda h: h @ ops.transpose(h), output_shape=(None,))
    model = kx.ExtGradModel(stack(scores), micro_batches=2)
    assert_refused(model, "compares rows.*as outputs", loss=lambda _, s: ops.logsumexp(s, 1))


@pytest.mark.long_on_jax
def test_an_output_without_rows_counts_as_what_it_is():
    class Three(keras.Model):
        def __init__(self):
            super().__init__()
            self.net, self.scale = mlp(4, 2), self.add_weight(shape=(3,), initializer="ones")
            self(X)

        def call(self, x):
            output = self.net(x)
            return output, 2 * self.scale, ops.sum(output**2), ops.mean(output, axis=0)

        def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
            output, scale, total, mean = y_pred
            return ops.mean((output * ops.sum(scale) - y) ** 2) + ops.sqrt(total) + ops.prod(mean)

    assert_as_whole(Three, (X, Y), 4, loss=None, **EAGER)


@pytest.mark.parametrize(
    "arrange",
    [
        lambda h: ops.concatenate([h, h**2]),
        pytest.param(lambda h: ops.reshape(h, (-1, 2)), marks=pytest.mark.once),
        pytest.param(lambda h: ops.stack([h, h**2]), marks=pytest.mark.once),
    ],
    ids=["views", "positions", "second_axis"],
)
def test_an_output_reaches_the_loss_in_the_order_of_the_whole_batch(arrange):
    class Arranged(keras.Layer):
        def call(self, h):
            return arrange(h)

    def by_place(_, output):
        return ops.mean(ops.cumsum(ops.ravel(output)) ** 2) / 100

    assert_as_whole(lambda: stack(Arranged()), (X, Y), 3, loss=by_place, tolerance=1e-4)


@pytest.mark.skipif(BACKEND != "torch", reason="Only there does Dropout draw from a generator.")
def test_a_recomputed_stage_with_dropout_may_run_in_both_passes():
    def trained(recompute):
        block = seeded(lambda: kx.Stage(stack(layers.Dropout(0.5)), recompute=recompute))
        model = kx.ExtGradModel(keras.Sequential([keras.Input((3,)), block]), micro_batches=3)
        return after_steps(model, X, Y, 2, info_nce)

    assert_close(trained(True), trained(False))


# Penalties


@pytest.mark.parametrize(
    "loss",
    [pytest.param("mse", marks=pytest.mark.long_on_jax), over_unpadded],
    ids=["one_pass", "two_passes"],
)
def test_each_penalty_counts_as_the_sum_or_the_mean_that_it_is(loss):
    def make():
        functions = (
            lambda h: ops.sum(h**2) / 8,
            lambda h: ops.mean(ops.abs(h)),
            lambda h: ops.sum(h**4, axis=1) / 8,
            lambda h: ops.sum(h, axis=1) / ops.cast(ops.shape(h)[0], "float32"),
            lambda h: ops.sum(h - ops.stop_gradient(h)) / 8,  # Only its gradient tells.
            lambda h: ops.sum(ops.relu(ops.abs(h) - 1.5)),  # Zero on small inputs.
        )
        first = layers.Dense(2, kernel_regularizer="l2", activity_regularizer="l1")
        return keras.Sequential([keras.Input((3,)), first, *map(Penalty, functions)])

    assert_as_whole(make, (X, Y, WEIGHTS), 4, loss=loss, batch_size=10, tolerance=1e-4)


class Sampling(keras.Layer):
    def __init__(self, reduce):
        super().__init__()
        self.reduce, self.seeds = reduce, keras.random.SeedGenerator(1)

    def call(self, h):
        drawn = h + 1e-3 * keras.random.normal(ops.shape(h), seed=self.seeds)
        self.add_loss(self.reduce(drawn**2))
        return h


@pytest.mark.once
@pytest.mark.parametrize("reduce", [ops.sum, ops.mean])
def test_that_holds_for_a_penalty_on_random_draws(reduce):
    def make():
        return stack(Sampling(reduce), layers.Dense(2))

    found = [
        after_steps(wrap(seeded(make)), X, Y, 1, **EAGER)[0]
        for wrap in (lambda net: kx.ExtGradModel(net, micro_batches=4), lambda net: net)
    ]
    assert_close(*found, 1e-2)


@pytest.mark.once
def test_dropout_and_batch_normalization_ahead_of_a_penalty_are_no_comparison():
    rest = layers.Dropout(0.5), layers.BatchNormalization(), Penalty(lambda h: ops.sum(h**2), True)
    model = kx.ExtGradModel(stack(*rest), micro_batches=2)
    [loss] = after_steps(model, X, normal(10, 4), 1, lambda y, output: 0 * output, **EAGER)[0]
    assert 25 < loss <= 40  # The variances of forty values, of which a mean would give half.


@pytest.mark.parametrize(
    "layer",
    [
        lambda: Penalty(lambda h: ops.sum(ops.var(h, axis=0))),
        lambda: Penalty(ops.max),
        lambda: Penalty(lambda h: ops.sum(ops.mean(ops.softmax(h / 50), axis=0) ** 2)),
        lambda: Penalty(lambda h: ops.maximum(ops.mean(h**2), 0.03)),
        lambda: Sampling(lambda h: ops.sum(ops.mean(h, axis=0) ** 2)),
    ],
    ids=["variance", "largest", "balance", "free_bits", "drawn"],
)
@pytest.mark.once
def test_a_penalty_that_compares_rows_is_refused(layer):
    model = kx.ExtGradModel(stack(layer(), layers.Dense(2)), micro_batches=2)
    assert_refused(model, "neither a sum nor a mean.*as outputs.*whole_batch=False")


@pytest.mark.parametrize("mode", MODES)
def test_one_that_does_so_only_on_the_real_rows_is_refused_too(mode):
    def over_positions(x):
        counted = ops.cast(x != -100, "float32")
        return ops.sum(counted * x**2) / ops.sum(counted)

    net = keras.Sequential([keras.Input((3,)), Penalty(over_positions), layers.Dense(2)])
    x = np.where(np.arange(30).reshape(10, 3) % 3 < np.arange(10)[:, None] // 4, -100, X)
    assert_refused(
        kx.ExtGradModel(net, micro_batches=2), "neither a sum nor", x=x, run_eagerly=bool(mode)
    )


# Plain accumulation


@pytest.mark.long_on_jax
def test_without_whole_batch_each_part_is_a_batch_of_its_own_and_runs_once():
    calls = []

    def counted(y, output):
        calls.append(len(y))
        return info_nce(y, output)

    model = kx.ExtGradModel(mlp(4, 4), micro_batches=3, whole_batch=False)
    found = after_steps(model, X, Y, 1, counted, **EAGER)
    rows = np.array_split(np.arange(10), 3)
    steps = [after_steps(mlp(4, 4), X[own], Y[own], 1, info_nce, **EAGER) for own in rows]
    assert_close(
        found, keras.tree.map_structure(lambda a, b, c: (4 * a + 3 * b + 3 * c) / 10, *steps), 1e-4
    )
    assert calls[-3:] == [4, 3, 3]


@pytest.mark.once
@pytest.mark.parametrize(
    ("make", "loss", "expected"),
    [
        (lambda: mlp(2), "dice", False),
        (lambda: mlp(2), losses.Huber(reduction="sum"), True),
        (tagger, "mse", True),
    ],
)
def test_a_file_without_the_setting_goes_on_as_it_trained(make, loss, expected):
    model = kx.ExtGradModel(make(), micro_batches=2)
    model.compile("sgd", loss)
    stored = keras.saving.serialize_keras_object(model)
    assert keras.saving.deserialize_keras_object(stored).whole_batch is True
    del stored["config"]["whole_batch"]
    assert keras.saving.deserialize_keras_object(stored).whole_batch is expected


# Inputs with different numbers of rows


class Tasks(keras.Model):
    def __init__(self, penalty=None):
        super().__init__()
        self.net, self.penalty = mlp(4, 2), penalty
        self([X, X])

    def call(self, x):
        outputs = self.net(x[0]), self.net(x[1])
        if self.penalty:
            self.add_loss(self.penalty(outputs[1]))
        return outputs


@pytest.mark.parametrize(
    ("loss", "penalty"),
    [("mse", None), (over_unpadded, None), ("mse", ops.mean)],
    ids=["one_pass", "two_passes", "mean"],
)
@pytest.mark.long_on_jax
def test_each_input_is_cut_by_its_own_rows(loss, penalty):
    data = (X[:2], X[3:]), (Y[:2] + 2, Y[3:])
    assert_as_whole(lambda: Tasks(penalty), data, 4, loss=[loss] * 2, **EAGER)


@pytest.mark.once
def test_that_holds_where_a_trace_leaves_the_rows_open():
    batches = [((X[:n], X[4:]), (Y[:n], Y[4:])) for n in (2, 3, 4)]

    def trained(model):
        model.compile(keras.optimizers.SGD(0.1), ["mse", "mae"])
        return model.fit((batch for batch in batches), shuffle=False, verbose=0).history[
            "loss"
        ], state_of(model)

    ours, stock = trained(kx.ExtGradModel(Tasks(), micro_batches=3)), trained(Tasks())
    assert_close(ours, stock, 1e-4)


# Tracing


@pytest.mark.needs("xla")
@pytest.mark.parametrize("loss", ["mse", info_nce], ids=["one_pass", "two_passes"])
def test_equal_parts_are_traced_as_often_however_many_they_are(loss):
    def traces(count):
        seen = []
        hook = kx.Lambda(lambda grad, ctx: seen.append(None), at="d1")
        model = kx.ExtGradModel(mlp(4, 4), hooks=hook, micro_batches=count)
        return after_steps(model, normal(16, 3), normal(16, 4), 1, loss), len(seen)

    (few, first), (many, second) = traces(4), traces(16)
    assert_close(few, many, 1e-4)
    assert first == second


@pytest.mark.needs("graph")
@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_hooked_model_may_return_its_input_in_parts_of_open_sizes(jit_compile):
    inputs = keras.Input((2,))
    model = kx.ExtGradModel(inputs, layers.Identity()(inputs), hooks=kx.Scale(0.5), micro_batches=3)
    model.compile("sgd", lambda y, output: ops.max(y - output), jit_compile=jit_compile)
    with pytest.warns(UserWarning, match="trainable weights"):
        assert_close(model.fit(Y, Y + 1, batch_size=4, verbose=0).history["loss"], [1.0])
