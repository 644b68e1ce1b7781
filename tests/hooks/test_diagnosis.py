"""What `Monitor` keeps of single steps, and what it makes of them."""

import functools

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_extgrad as kx
from tests.hooks.training import FIT, mirrored
from tests.oracles import array, assert_close, mlp, normal

X, Y = normal(12, 3), normal(12, 2, seed=1)


def compiled(net, hook, optimizer="sgd", loss="mse", micro_batches=1, **options):
    model = kx.ExtGradModel(net, hooks=hook, micro_batches=micro_batches)
    model.compile(optimizer, loss, **options)
    return model


def still(monitor, **options):
    """A model that does not learn, so that a step's norm depends only on its batch."""
    return compiled(mlp(2), monitor, keras.optimizers.SGD(0.0), **options)


def norms_of(model, y, rows=2):
    errors = (array(model(X)) - y).reshape(-1, rows * 2)
    return np.linalg.norm(errors, axis=1) / rows


# Single steps


@pytest.mark.parametrize("steps_per_execution", [1, 4])
def test_a_spike_shows_in_its_own_step_only(mode, steps_per_execution):
    monitor, y = kx.Monitor(every=1), Y * np.where(np.arange(12) == 3, 1e3, 1)[:, None]
    model = still(monitor, steps_per_execution=steps_per_execution, **mode)
    model.fit(X, y, batch_size=2, **FIT)
    assert list(monitor.steps["step"]) == list(range(6))
    assert_close(monitor.steps["d1/norm"], norms_of(model, y))
    assert monitor.steps.keys() - monitor.history.keys() == {"step"}


def test_only_the_last_of_every_nth_step_are_kept_however_they_were_taken():
    monitor = kx.Monitor(every=2, keep=3)
    model = still(monitor)
    assert not len(monitor.steps["step"])
    for rows in np.split(np.arange(12), 6):
        model.train_on_batch(X[rows], Y[rows])
    for rows in np.split(np.arange(6), 3):
        model.apply_gradients(model.gradients(X[rows], Y[rows]))
    assert list(monitor.steps["step"]) == [4, 6, 8]
    assert_close(monitor.steps["d1/norm"], norms_of(model, Y)[[4, 0, 2]])


def test_the_steps_go_on_after_a_resume_and_back_with_the_weights(tmp_path):
    model = still(kx.Monitor(every=1, keep=5))
    model.fit(X[:6], Y[:6], batch_size=2, **FIT)
    model.save(path := tmp_path / "model.keras")
    loaded = keras.saving.load_model(path)
    loaded.fit(X[6:], Y[6:], batch_size=2, **FIT)
    steps = loaded.hooks[0].steps
    assert list(steps["step"]) == [1, 2, 3, 4, 5]
    assert_close(steps["d1/norm"], norms_of(model, Y)[1:])
    assert np.isfinite(list(steps.values())).all()
    loaded.load_weights(path)
    assert_close(loaded.hooks[0].steps["d1/norm"], norms_of(model, Y)[:3])


def test_step_numbers_are_exact_where_float32_is_not():
    model, first = still(monitor := kx.Monitor(every=1)), 2**24 - 2
    model._step_counter.assign(first)
    model.fit(X, Y, batch_size=2, **FIT)
    assert list(monitor.steps["step"]) == list(range(first, first + 6))


def test_an_attached_monitor_keeps_steps_too():
    net, monitor = mlp(2), kx.Monitor(every=1)
    net.compile(keras.optimizers.SGD(0.0), "mse")
    with kx.attach(net, monitor):
        net.fit(X, Y, batch_size=2, **FIT)
    assert_close(monitor.steps["d1/norm"], norms_of(net, Y))


def test_the_step_that_stops_a_run_is_kept_and_named(mode):
    monitor = kx.Monitor(every=1, stop_on_nonfinite=True)
    y = np.where(np.arange(12)[:, None] == 7, np.nan, Y)
    with pytest.raises(ValueError, match=r"No weight was changed\. This was step 3, counting"):
        still(monitor, **mode).fit(X, y, batch_size=2, **FIT)
    assert list(monitor.steps["d1/nonfinite"]) == [0, 0, 0, 2]
    assert "at step 3" in monitor.report()


@pytest.mark.parametrize("keep", [2, 9])
def test_a_step_that_breaks_off_before_it_is_measured_leaves_no_row(keep):
    seen = []

    def fourth_fails(x):
        seen.append(x)
        if len(seen) == 4:
            raise RuntimeError("The simulator is down.")
        return x, None

    net, monitor = mlp(2), kx.Monitor(at="d1", every=1, keep=keep)
    whole = keras.Sequential([net, kx.HostLayer(fourth_fails, lambda _, grad: grad)])
    with pytest.raises(RuntimeError, match="The simulator is down"):
        compiled(whole, monitor, keras.optimizers.SGD(0.0)).fit(X, Y, batch_size=2, **FIT)
    assert list(monitor.steps["step"]) == [0, 1, 2][-keep:]
    assert_close(monitor.steps["d1/norm"], norms_of(net, Y)[:3][-keep:])


@pytest.mark.parametrize(
    ("rate", "cause"),
    [
        (3e38, "d1/kernel' was NaN or infinite before this step"),
        (1.0, "diverged: weight '.*d1/kernel"),
    ],
)
def test_a_learning_rate_that_blows_up_is_blamed(rate, cause):
    net = mlp(2, 2, 2, activation=None)
    model = compiled(net, kx.Monitor(stop_on_nonfinite=True), keras.optimizers.SGD(rate))
    with pytest.raises(ValueError, match=f"{cause}.*lower learning rate") as caught:
        model.fit(X, 9 * Y, epochs=20, **FIT)
    assert f"step {int(array(model.optimizer.iterations))}," in str(caught.value)
    assert "No weight was changed" not in str(caught.value)


def test_an_overflow_under_loss_scaling_is_no_step_and_no_fault():
    keras.config.set_dtype_policy("mixed_float16")
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.01), 2.0**20)
    model = compiled(mlp(4, 2), monitor := kx.Monitor(every=1), optimizer)
    model.train_on_batch(X, Y)
    assert not len(monitor.steps["step"])
    model.fit(X, Y, batch_size=1, **FIT)
    assert monitor.history["d2/nonfinite"][0] > 0 and monitor.steps["d2/nonfinite"].max() == 0
    assert not monitor.report().findings


# Statistics


@pytest.mark.parametrize(
    ("micro_batches", "replicas"),
    [(1, False), (3, False), pytest.param(1, True, marks=pytest.mark.needs("tf-distribute"))],
)
def test_dead_units_activations_and_updates_are_measured(micro_batches, replicas):
    monitor = kx.Monitor(statistics=["dead", "activation_rms", "update_ratio"], every=1)
    with mirrored(replicas):
        net = mlp(32, 2, activation="relu")
        net.layers[0].bias.assign(np.where(np.arange(32) < 29, -9.0, -0.1))
        model = compiled(net, monitor, "adam", micro_batches=micro_batches)
    before, hidden = net.get_weights(), array(net.layers[0](X))
    logs = model.train_on_batch(X, Y, return_dict=True)
    expected = {"d1/dead": 29 / 32, "d2/dead": 0, "d1/zeros": 0}
    expected["d1/activation_rms"] = np.sqrt(np.mean(hidden**2))
    for weight, old in list(zip(net.weights, before, strict=True))[:3]:
        change = np.linalg.norm(array(weight) - old)
        expected[f"{weight.path}/update_ratio"] = change / np.linalg.norm(old)
    assert_close({key: logs[f"monitor/{key}"] for key in expected}, expected)
    assert_close({key: monitor.steps[key][0] for key in expected}, expected)


def test_an_embeddings_gradient_counts_with_its_repeated_and_its_unused_rows():
    net = keras.Sequential(
        [keras.Input((2,), dtype="int32"), layers.Embedding(10, 3), layers.Flatten()]
    )
    tokens, y = np.array([[1, 1], [1, 4]]), normal(2, 6)
    gradient = np.zeros((10, 3))
    np.add.at(gradient, tokens.ravel(), ((array(net(tokens)) - y) / 6).reshape(4, 3))
    logs = compiled(net, kx.Monitor()).train_on_batch(tokens, y, return_dict=True)
    found = [logs[f"monitor/{net.weights[0].path}/{key}"] for key in ("norm", "zeros")]
    assert_close(found, [np.linalg.norm(gradient), 0.8])


def test_without_details_only_the_monitor_has_them():
    monitor = kx.Monitor(details=False)
    history = compiled(mlp(2), monitor).fit(X, Y, **FIT).history
    assert sorted(history) == ["loss", "monitor/norm"]
    assert monitor.history["d1/norm"][0] > 0


def test_bad_options_are_refused():
    with pytest.raises(ValueError, match=r"`statistics` has 'dad'.*'dead'"):
        kx.Monitor(statistics=["dad"])
    with pytest.raises(ValueError, match="`every` must be a whole number from 1, but is 0"):
        kx.Monitor(every=0)
    with pytest.raises(ValueError, match=r"statistics=\['dead'\]"):
        kx.Monitor().plot("dead")
    with pytest.raises(ValueError, match="nothing to report"):
        kx.Monitor().report()


# Pictures


def spoilt_from_the_third_epoch(depth):
    monitor = kx.Monitor()
    model = compiled(mlp(*[2] * depth), monitor)
    model.fit(X, Y, epochs=2, **FIT)
    model.fit(X, Y * np.nan, epochs=3, **FIT)
    return monitor


def test_the_lines_go_on_to_the_epochs_that_are_not_finite_and_mark_them():
    over_time = spoilt_from_the_third_epoch(2).plot().axes[1]
    [mark] = over_time.patches
    assert (mark.get_x(), mark.get_width()) == (2.5, 3)
    assert over_time.get_xlim() == (0.5, 5.5)


@pytest.mark.long_on_jax
def test_many_layers_get_a_heatmap_whose_labels_do_not_overlap():
    monitor = spoilt_from_the_third_epoch(30)
    figure = monitor.plot()
    values, marks = figure.axes[0].collections
    expected = np.array([monitor.history[f"d{depth}/norm"][:2] for depth in range(1, 31)])
    assert_close(np.asarray(values.get_array()[:, :2]), expected)
    assert (~marks.get_array().mask == [False, False, True, True, True]).all()
    figure.draw_without_rendering()
    boxes = [label.get_window_extent() for label in figure.axes[0].get_yticklabels()]
    assert len(boxes) > 10 and all(box.count_overlaps(boxes) == 1 for box in boxes)


# The report


@functools.cache
def digits():
    from sklearn.datasets import load_digits

    images, labels = load_digits(return_X_y=True)
    return (images[:256] / 16).astype("float32"), labels[:256]


def report_of(body, optimizer="adam", spoil=lambda x: x, **options):
    net = keras.Sequential([keras.Input((64,)), *body, layers.Dense(10, name="logits")])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    monitor, (x, y) = kx.Monitor(**options), digits()
    compiled(net, monitor, optimizer, loss).fit(spoil(x), y, epochs=4, **FIT)
    return monitor.report()


def stack(depth, activation, **options):
    return [layers.Dense(32, activation, name=f"d{i + 1}", **options) for i in range(depth)]


@pytest.mark.long_on_jax
def test_a_vanishing_gradient_is_reported_as_text_and_in_a_notebook():
    report = report_of(stack(8, "sigmoid"), "sgd")
    assert list(report.findings) == ["vanishing"]
    assert {"d1", "d2", "d3"} <= set(report.findings["vanishing"]) <= {f"d{i}" for i in range(1, 6)}
    for shown in (str(report), repr(report), report._repr_html_()):
        assert "d1, d2, d3" in shown and "ReLU" in shown


@pytest.mark.long_on_jax
def test_a_gradient_that_explodes_with_depth_is_reported():
    large = keras.initializers.RandomNormal(stddev=3.0)
    report = report_of(stack(12, "tanh", kernel_initializer=large), keras.optimizers.SGD(1e-9))
    assert list(report.findings) == ["exploding"]
    assert "d1" in report.findings["exploding"] and "d12" not in report.findings["exploding"]


def test_a_run_that_diverges_is_reported_with_the_growth_before_the_end():
    report = report_of(stack(2, None), keras.optimizers.SGD(30.0), every=1)
    assert {"non-finite", "exploding"} <= set(report.findings)


def test_nan_in_the_data_is_reported_and_nothing_else():
    report = report_of(stack(2, "tanh"), spoil=lambda x: np.where(x == 1, np.nan, x))
    assert report.findings == {"non-finite": ["d1", "d2", "logits"]}


@pytest.mark.parametrize("statistics", [(), "dead"])
def test_dead_units_are_reported_with_or_without_their_statistic(statistics):
    bias = lambda shape, dtype: ops.where(ops.arange(32) < 29, -9.0, 2.0)  # noqa: E731
    body = [layers.Dense(32, "relu", bias_initializer=bias, name="sick"), *stack(1, "tanh")]
    report = report_of(body, statistics=statistics)
    assert report.findings == {"dead": ["sick"]}
    assert "91%" in report


@pytest.mark.parametrize("statistics", [(), "dead"])
def test_a_gradient_that_dead_units_cut_off_is_not_called_vanishing(statistics):
    bias = keras.initializers.Constant(-99)
    body = [*stack(2, "tanh"), layers.Dense(8, "relu", bias_initializer=bias, name="sick")]
    assert report_of(body, statistics=statistics).findings == {"dead": ["sick"]}


class Block(keras.Layer):
    def __init__(self):
        super().__init__()
        self.attention, self.norm = layers.MultiHeadAttention(2, 8), layers.LayerNormalization()
        self.wide, self.narrow = layers.Dense(32, "gelu"), layers.Dense(16)

    def call(self, x):
        x = self.norm(x + self.attention(x, x))
        return x + self.narrow(self.wide(x))


HEALTHY = {
    "deep": lambda: stack(10, "relu", kernel_initializer="he_normal"),
    "convolutional": lambda: [
        *(layers.Rescaling(255.0), layers.Reshape((8, 8, 1)), layers.Rescaling(1 / 255)),
        *(layers.Conv2D(8, 3), layers.BatchNormalization(), layers.ReLU(), layers.Dropout(0.5)),
        *(layers.Conv2D(16, 3, activation="relu"), layers.GlobalAveragePooling2D()),
    ],
    "recurrent": lambda: [
        layers.Reshape((8, 8)),
        layers.LSTM(16, return_sequences=True),
        layers.GRU(16),
    ],
    "transformer": lambda: [
        *(layers.Lambda(lambda x: ops.cast(16 * x, "int32")), layers.Embedding(999, 16)),
        *(Block(), Block(), layers.Flatten()),
    ],
    "partly frozen": lambda: [*stack(2, "tanh", trainable=False), layers.Dense(16, "relu")],
}


@pytest.mark.parametrize("name", HEALTHY)
@pytest.mark.long_on_jax
def test_nothing_is_said_of_a_healthy_network(name):
    options = {"every": 1} | ({"statistics": "dead"} if name != "convolutional" else {})
    report = report_of(HEALTHY[name](), **options)
    assert not report.findings and report.startswith("No fault")
