"""`MirroredStrategy` against one device on the same global batch."""

import contextlib
import functools

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_extgrad as kx
from keras_extgrad import host
from tests.oracles import ScaleGradient, array, assert_close, mlp, normal, state_of, stock_gradients
from tests.support import OLD_KERAS

pytestmark = pytest.mark.needs("tf-distribute")

# Batches of 5 are split 3 + 2, and the last one, of a single row, leaves a replica empty.
X, Y, WEIGHTS = normal(11, 3), normal(11, 2, seed=1), 1 + normal(11, seed=2) ** 2
FIT = {"batch_size": 5, "shuffle": False, "verbose": 0}


@pytest.fixture(scope="module")
def tf():
    return pytest.importorskip("tensorflow")


@pytest.fixture(scope="module")
def strategy(tf):
    return two_replicas(tf)


@functools.cache
def two_replicas(tf):
    """The collectives of a second strategy on the same devices would collide with the first's."""
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])


class Tally(kx.GradientHook):
    """Damps the gradient by its own state, which grows with the sum of all gradients so far."""

    def build(self, shapes):
        [shape] = shapes.values()
        self.total = self.add_weight(shape=shape[1:], initializer="zeros")

    def on_activation(self, activation, ctx):
        ctx.log("activation", activation)

    def on_gradient(self, grad, ctx):
        ctx.accumulate("sum", ops.sum(grad, axis=0))
        ctx.log("square", grad**2)
        return grad / (1 + self.total**2)

    def on_update(self, totals, ctx):
        self.total.assign_add(totals["sum"])
        ctx.log("rows", ctx.batch_size)


def twins(strategy, make):
    """What `make` gives under `strategy`, and on one device from the same weights."""
    models = []
    for scope in (strategy.scope(), contextlib.nullcontext()):
        keras.utils.set_random_seed(0)
        with scope:
            models.append(make())
    return models


def copies(strategy, variable):
    return [array(copy) for copy in strategy.experimental_local_results(variable.value)]


def assert_same_state(strategy, mirrored, single, tolerance=1e-4):
    """Compares every replica's copy of the weights and of the optimizer's variables."""
    found = [copies(strategy, v) for v in (*mirrored.weights, *mirrored.optimizer.variables)]
    assert {len(each) for each in found} == {strategy.num_replicas_in_sync}
    for replica in zip(*found, strict=True):
        assert_close(replica, state_of(single), tolerance)


def assert_same_logs(actual, expected, tolerance=1e-4):
    assert actual.keys() == expected.keys()
    assert_close(*({k: np.array(v) for k, v in d.items()} for d in (actual, expected)), tolerance)


def assert_same_fit(strategy, make, y=Y, tolerance=1e-4, **options):
    mirrored, single = twins(strategy, make)
    histories = [model.fit(X, y, **FIT, **options).history for model in (mirrored, single)]
    assert_same_state(strategy, mirrored, single, tolerance)
    assert_same_logs(*histories, tolerance)
    return mirrored, single


def hooked(*hooks, optimizer="sgd", loss="mse", net=None, micro_batches=1, **options):
    model = kx.ExtGradModel(net or mlp(4, 2), hooks=hooks, micro_batches=micro_batches)
    model.compile(optimizer, loss, **options)
    return model


def tally():
    return Tally(at="d1", name="tally")


@pytest.mark.parametrize("run_eagerly", [False, True], ids=["graph", "eager"])
def test_weights_hook_state_and_logs_equal_one_devices(strategy, run_eagerly):
    def make():
        return hooked(tally(), optimizer="adam", metrics=["mae"], run_eagerly=run_eagerly)

    assert_same_fit(strategy, make, epochs=2, validation_data=(X, Y), sample_weight=WEIGHTS)


def test_weights_equal_those_of_stock_keras_on_one_device(strategy):
    def net(*between):
        keras.utils.set_random_seed(0)
        penalties = {"kernel_regularizer": "l2", "activity_regularizer": "l1"}
        first = layers.Dense(4, "tanh", name="d1", **penalties)
        return keras.Sequential([keras.Input((3,)), first, *between, layers.Dense(2)])

    def optimizer():
        return keras.optimizers.AdamW(0.1, weight_decay=0.1, global_clipnorm=0.2)

    with strategy.scope():
        model = hooked(kx.Scale(0.25, at="d1"), net=net(), optimizer=optimizer())
    stock = net(ScaleGradient(0.25))
    stock.compile(optimizer(), "mse")
    histories = [m.fit(X, Y, sample_weight=WEIGHTS, **FIT).history for m in (model, stock)]
    assert_same_state(strategy, model, stock)
    assert_same_logs(*histories)


def test_a_weight_hook_sees_the_gradient_of_the_global_batch_once(strategy):
    seen = []

    class Watch(kx.GradientHook):
        uses_host = True

        def on_weight_gradients(self, grads, weights, ctx):
            host.call(seen.append, (grads,), None)
            return [ops.sign(grad) for grad in grads]

    with strategy.scope():
        model = hooked(Watch(), optimizer=keras.optimizers.SGD(1.0))
    before = model.get_weights()
    model.train_on_batch(X, Y)
    expected = stock_gradients(mlp(4, 2), X, Y)
    assert_close(seen, [expected], 1e-4)
    assert_close(
        model.get_weights(), [w - np.sign(g) for w, g in zip(before, expected, strict=True)]
    )


def test_on_update_runs_once_with_all_rows_and_may_use_an_optimizer(strategy):
    rows = []

    class Learner(kx.GradientHook):
        uses_host = True

        def build(self, shapes):
            self.guess = self.add_weight(shape=(4,), initializer="ones", trainable=True)
            self.optimizer = keras.optimizers.Adam(0.1, weight_decay=0.1)
            self.optimizer.build([self.guess])

        def on_gradient(self, grad, ctx):
            ctx.accumulate("error", ops.sum(self.guess - ctx.activation, axis=0))
            ctx.accumulate("rows", ops.shape(grad)[0])
            ctx.collect("y", ctx.y)
            ctx.check(ops.isfinite(ops.mean(grad)), "The gradient's mean is not finite.")

        def on_update(self, totals, ctx):
            self.optimizer.apply([totals["error"] / ops.cast(totals["rows"], "float32")])
            host.call(rows.append, (totals["y"],), None)

    assert_same_fit(strategy, lambda: hooked(Learner(at="d1")))
    assert_close(rows, [Y[:5], Y[5:10], Y[10:]] * 2)


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda: keras.optimizers.Adam(0.1, gradient_accumulation_steps=2, clipnorm=0.1),
        lambda: keras.optimizers.Nadam(0.1, use_ema=True, ema_overwrite_frequency=2),
    ],
    ids=["accumulation", "ema"],
)
def test_optimizer_options_act_as_on_one_device(strategy, optimizer):
    assert_same_fit(strategy, lambda: hooked(tally(), optimizer=optimizer()), epochs=2)


@pytest.mark.parametrize("steps", [2, 8])
def test_several_steps_run_in_one_execution(strategy, steps):
    def make():
        return hooked(tally(), steps_per_execution=steps if tf_distributes() else 1)

    mirrored, single = assert_same_fit(strategy, make, validation_data=(X, Y))
    assert array(mirrored.optimizer.iterations) == 3
    assert_close(*(model.predict(X, batch_size=5, verbose=0) for model in (mirrored, single)))


def tf_distributes():
    return pytest.importorskip("tensorflow").distribute.has_strategy()


def test_an_overflow_in_one_replica_skips_the_step_in_all(strategy):
    keras.config.set_dtype_policy("mixed_float16")
    y = Y.copy()
    y[4] = 6e4

    def make():
        optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.1), 256.0)
        return hooked(tally(), optimizer=optimizer)

    mirrored, single = twins(strategy, make)
    for model in (mirrored, single):
        model.fit(X, y, **FIT)
    assert_same_state(strategy, mirrored, single, 1e-2)
    assert copies(strategy, mirrored.optimizer.dynamic_scale) == [128, 128]
    assert copies(strategy, mirrored.optimizer.iterations) == [2, 2]


def test_a_bad_gradient_in_one_replica_raises_and_changes_nothing(strategy):
    with strategy.scope():
        model = hooked(kx.Supply(), tally(), loss=None)
    model.train_on_batch(X, Y)
    before, y = state_of(model), Y.copy()
    y[-1] = np.nan
    with pytest.raises(ValueError, match="not finite"):
        model.train_on_batch(X, y)
    for replica in (0, 1):
        variables = (*model.weights, *model.optimizer.variables)
        assert_close([copies(strategy, v)[replica] for v in variables], before, 0)


def normalizing(**options):
    stack = [layers.Dense(4, name="d1"), layers.BatchNormalization(**options), layers.Dense(2)]
    return keras.Sequential([keras.Input((3,)), *stack])


def test_synchronized_batch_normalization_equals_one_devices(strategy):
    assert_same_fit(
        strategy, lambda: hooked(tally(), net=normalizing(synchronized=True)), tolerance=1e-3
    )


def test_a_replica_without_rows_spoils_no_statistic(strategy):
    mirrored, single = twins(strategy, lambda: hooked(tally(), net=normalizing()))
    assert_same_logs(
        *(m.train_on_batch(X[:1], Y[:1], return_dict=True) for m in (mirrored, single))
    )
    assert_close(mirrored.get_weights(), single.get_weights())
    assert all(np.isfinite(copies(strategy, weight)).all() for weight in mirrored.weights)


@pytest.mark.parametrize("aggregation", ["none", "mean", "only_first_replica"])
def test_a_layers_assignment_follows_its_variables_aggregation(strategy, aggregation):
    class Remember(keras.Layer):
        def build(self, shape):
            self.top = self.add_weight((), "zeros", trainable=False, aggregation=aggregation)

        def call(self, x):
            self.top.assign(ops.max(x))
            return x

    with strategy.scope():
        layer = Remember()
        model = hooked(net=keras.Sequential([keras.Input((3,)), layer, layers.Dense(2)]))
    model.train_on_batch(X[:4], Y[:4])
    a, b = X[:2].max(), X[2:4].max()
    expected = {"none": [a, b], "mean": [(a + b) / 2] * 2, "only_first_replica": [a, a]}
    assert_close(copies(strategy, layer.top), list(map(np.asarray, expected[aggregation])))


def test_masks_sparse_gradients_and_several_losses_are_weighted_globally(strategy):
    tokens = np.random.default_rng(0).integers(0, 4, (11, 3))
    labels = {"each": tokens[:, ::-1].copy(), "all": Y}

    def make():
        x = keras.Input((3,), dtype="int32")
        hidden = layers.Embedding(4, 4, mask_zero=True, name="d1")(x)
        outputs = {
            "each": layers.Dense(4, "softmax", name="each")(hidden),
            "all": layers.Dense(2, name="all")(layers.Flatten()(hidden * 1)),
        }
        losses = {
            "each": "sparse_categorical_crossentropy",
            "all": keras.losses.MeanSquaredError(reduction="sum"),
        }
        return hooked(kx.Scale(0.5, at="all"), net=keras.Model(x, outputs), loss=losses)

    mirrored, single = twins(strategy, make)
    histories = [model.fit(tokens, labels, **FIT).history for model in (mirrored, single)]
    if not OLD_KERAS:  # On one device it gives a short last batch full weight in each output's log.
        assert_same_logs(*histories)
    assert_same_state(strategy, mirrored, single)


def test_a_loss_may_gather_the_other_replicas_rows(strategy, tf):
    def contrast(y, output):
        replica = tf.distribute.get_replica_context()  # Keras builds the loss outside of one.
        everyone = output if replica is None else replica.all_gather(output, axis=0)
        return ops.logsumexp(output @ ops.transpose(everyone), -1) - ops.sum(output * y, -1)

    assert_same_fit(strategy, lambda: hooked(tally(), loss=contrast), validation_data=(X, Y))


def squared_error(output, ctx):
    assert not isinstance(output, np.ndarray) or len(output) > 0
    ctx.report_loss(ops.mean((output - ctx.y) ** 2))
    return output - ctx.y


@pytest.mark.parametrize(
    "options",
    [{"fn": squared_error}, {"fn": squared_error, "host": True}, {}],
    ids=["function", "host", "data"],
)
def test_a_supplied_gradient_trains_as_on_one_device(strategy, options):
    def make():
        return hooked(kx.Supply(per_example=True, **options), tally(), loss=None)

    assert_same_fit(strategy, make, sample_weight=WEIGHTS)


def test_micro_batches_split_each_replicas_rows(strategy):
    def make():
        return hooked(tally(), micro_batches=2 if tf_distributes() else 1, metrics=["mae"])

    assert_same_fit(strategy, make, sample_weight=WEIGHTS)


def test_micro_batches_refuse_synchronized_batch_normalization(strategy):
    with strategy.scope():
        model = hooked(net=normalizing(synchronized=True), micro_batches=2)
    with pytest.raises(ValueError, match=r"`synchronized=True`.*micro_batches=2"):
        model.fit(X, Y, **FIT)


def test_a_recomputed_stage_equals_a_kept_one(strategy):
    def make(recompute):
        keras.utils.set_random_seed(0)
        normalize = layers.BatchNormalization(synchronized=True)
        block = keras.Sequential([layers.Dense(4, name="d1"), layers.Dropout(0.5), normalize])
        stage = kx.Stage(block, recompute=recompute)
        return hooked(tally(), net=keras.Sequential([keras.Input((3,)), stage, layers.Dense(2)]))

    with strategy.scope():
        recomputed, kept = make(True), make(False)
    assert_same_logs(*(model.fit(X, Y, **FIT).history for model in (recomputed, kept)))
    assert_same_state(strategy, recomputed, kept)


def test_the_built_in_hooks_with_state_act_as_on_one_device(strategy):
    def make():
        return hooked(kx.SyntheticGradient(at="d1"), kx.Clip(value=0.1), kx.Monitor(name="monitor"))

    mirrored, single = twins(strategy, make)
    for model in (mirrored, single):
        model.fit(X, Y, **FIT)
    assert_same_state(strategy, mirrored, single)


def test_a_stage_with_a_device_is_refused(strategy):
    with strategy.scope(), pytest.raises(ValueError, match="strategy places every replica"):
        kx.Stage(layers.Dense(2), "CPU:1")


@pytest.mark.parametrize("recompute", [False, True])
def test_a_custom_fit_step_trains_as_on_one_device(strategy, recompute):
    class Custom(Subclass):
        def fit_step(self, x, y, sample_weight):
            run = self.record(x, recompute=recompute)
            self.apply_gradients(run.backward((run.output - y) / run.batch_size))
            return {"error": ops.mean((run.output - y) ** 2)}

    def make():
        model = Custom(hooks=[tally()])
        model.compile("sgd")
        return model

    assert_same_fit(strategy, make)


GIVEN_LOSSES = {
    "mean": "mse",
    "sum": keras.losses.MeanSquaredError(reduction="sum"),
    "weighted mean": keras.losses.MeanSquaredError(reduction="mean_with_sample_weight"),
    "function": lambda y, output: ops.sum(ops.square(output - y), axis=1),
    "scalar": lambda y, output: ops.mean(ops.square(output - y)),
}


@pytest.mark.parametrize("weights", [None, np.full(5, 2, "float32"), WEIGHTS[:5]])
def test_a_given_loss_is_that_of_the_whole_batch(strategy, tf, weights):
    losses = dict(GIVEN_LOSSES)
    mirrored, single = twins(strategy, hooked)
    batch = X[:5], Y[:5], *([] if weights is None else [weights])
    single.gradients(*batch), mirrored.gradients(*batch)
    parts = next(
        iter(strategy.experimental_distribute_dataset(tf.data.Dataset.from_tensors(batch)))
    )

    def gradients(model, batch):
        return {name: model.gradients(*batch, loss=f).weights for name, f in losses.items()}

    found = strategy.reduce("sum", strategy.run(lambda p: gradients(mirrored, p), (parts,)), None)
    assert_close(found, gradients(single, batch))


@pytest.mark.parametrize("traced", [True, False], ids=["graph", "eager"])
def test_a_loop_of_ones_own_runs_in_strategy_run(strategy, tf, traced):
    def make():
        model = Subclass(hooks=[tally()])
        model.compile("adam", "mse")
        return model

    mirrored, single = twins(strategy, make)

    def step(x, y):
        mirrored.apply_gradients(mirrored.record(x, y).backward())

    def run(batch):
        strategy.run(step, batch)

    run = tf.function(run, reduce_retracing=True) if traced else run
    batches = tf.data.Dataset.from_tensor_slices((X, Y)).batch(5)
    for batch in strategy.experimental_distribute_dataset(batches):
        run(batch)
    single.fit(X, Y, **FIT)
    assert_same_state(strategy, mirrored, single)


class Subclass(kx.ExtGradModel):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.first, self.last = layers.Dense(4, "tanh", name="d1"), layers.Dense(2)

    def call(self, x):
        return self.last(self.first(x))


def test_a_step_outside_the_scope_updates_every_copy(strategy):
    mirrored, single = twins(strategy, lambda: hooked(tally(), optimizer="adam"))
    with strategy.scope(), pytest.raises(ValueError, match=r"inside `strategy\.run`"):
        mirrored.gradients(X, Y)
    mirrored.apply_gradients(mirrored.gradients(X, Y))
    single.train_on_batch(X, Y)
    assert_same_state(strategy, mirrored, single)


def test_single_batches_are_dealt_out_and_predictions_keep_their_order(strategy):
    def make():
        model = Subclass(hooks=[tally()])
        model.compile("sgd", keras.losses.MeanSquaredError(reduction="sum"), metrics=["mae"])
        return model

    models = twins(strategy, make)
    assert_close(*(model.predict(X, batch_size=5, verbose=0) for model in models))
    for method in ("train_on_batch", "test_on_batch"):
        assert_same_logs(*(getattr(m, method)(X, Y, WEIGHTS, return_dict=True) for m in models))
    assert_close(*(model.predict_on_batch(X) for model in models))
    assert_same_state(strategy, *models)


def test_each_batchs_logs_cover_all_replicas(strategy):
    seen = []
    note = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: seen.append(logs))
    metrics = lambda: [keras.metrics.RootMeanSquaredError()]  # noqa: E731
    assert_same_fit(strategy, lambda: hooked(tally(), metrics=metrics()), callbacks=[note])
    for mirrored, single in zip(seen[:3], seen[3:], strict=True):
        assert_same_logs(mirrored, single)


@pytest.mark.parametrize("devices", [["CPU:1"], [f"CPU:{i}" for i in range(4)]], ids=len)
def test_the_number_of_replicas_changes_nothing(tf, devices):
    def make():
        optimizer = keras.optimizers.SGD(0.1, gradient_accumulation_steps=2)
        return hooked(tally(), optimizer=optimizer)

    # The default, collectives, allows only one number of devices in a process.
    strategy = tf.distribute.MirroredStrategy(devices, tf.distribute.ReductionToOneDevice())
    assert_same_fit(strategy, make)


def test_hooks_and_compile_may_stand_outside_the_scope_and_a_callback_may_set_a_factor(strategy):
    models = twins(strategy, lambda: kx.ExtGradModel(mlp(4, 2)))
    for model in models:
        scale = kx.Scale(1.0, at="d1")
        model.hooks = [scale, tally()]
        model.compile("sgd", "mse", metrics=["mae"])
        change = keras.callbacks.LambdaCallback(
            on_train_batch_begin=lambda batch, logs, hook=scale: setattr(
                hook, "factor", 10.0 * batch
            )
        )
        model.fit(X, Y, callbacks=[change], **FIT)
    assert_same_state(strategy, *models)


class Eager(kx.GradientHook):
    """Makes its state without waiting for `build`."""

    def __init__(self):
        super().__init__(name="early")
        self.count = self.add_weight(shape=(), name="count")


@pytest.mark.parametrize(
    ("stray", "owner"),
    [
        ("net", "The model"),
        ("model", "The model"),
        ("hook", "Hook 'early'"),
        ("optimizer", "The optimizer"),
        ("metric", "A metric"),
    ],
)
def test_state_made_outside_the_scope_is_named(strategy, stray, owner):
    def made(part, make):
        with contextlib.nullcontext() if part == stray else strategy.scope():
            return make()

    net, hooks = made("net", lambda: mlp(4, 2)), [made("hook", Eager)] * (stray == "hook")
    model = made("model", lambda: kx.ExtGradModel(net, hooks=hooks))
    metrics = [made("metric", keras.metrics.MeanAbsoluteError)]
    model.compile(made("optimizer", keras.optimizers.Adam), "mse", metrics=metrics)
    with pytest.raises(ValueError, match=rf"{owner} has a variable.*strategy\.scope"):
        model.fit(X, Y, **FIT)


def test_another_kind_of_strategy_is_refused_at_compile(tf):
    with tf.distribute.experimental.CentralStorageStrategy(["CPU:0", "CPU:1"]).scope():
        model = kx.ExtGradModel(mlp(4, 2))
        with pytest.raises(ValueError, match="CentralStorageStrategy, which is not supported"):
            model.compile("sgd", "mse")


def test_a_saved_model_resumes_with_and_without_replicas(strategy, tmp_path):
    with strategy.scope():
        model = hooked(tally(), kx.Scale(0.5), optimizer="adam")
    model.fit(X, Y, **FIT)
    model.save(tmp_path / "model.keras")
    mirrored, single = assert_same_fit(
        strategy, lambda: keras.saving.load_model(tmp_path / "model.keras", {"Tally": Tally})
    )
    model.fit(X, Y, **FIT)
    assert_same_state(strategy, model, single)
    assert array(mirrored.optimizer.iterations) == 6


def test_float8_statistics_and_a_rewritten_weight_are_those_of_one_device(strategy):
    def make():
        (body := mlp(4, 4)).quantize("float8")
        head = layers.SpectralNormalization(layers.Dense(2))
        model = kx.ExtGradModel(keras.Sequential([keras.Input((3,)), body, head]))
        model.compile(keras.optimizers.SGD(0.1), "mse")
        return model

    models = twins(strategy, make)
    for model in models:
        model.fit(X, Y, **FIT)
    assert_close(*(model.get_weights() for model in models), 1e-2)
