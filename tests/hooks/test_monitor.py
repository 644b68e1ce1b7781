import csv
import sys

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_extgrad as kx
from tests.hooks.training import EAGER, FIT, assert_resumes, mirrored
from tests.oracles import array, assert_close, mlp, normal, state_of

X, Y = normal(12, 3), normal(12, 2, seed=1)


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__(name="net")
        self.first = layers.Dense(4, use_bias=False, name="first")
        self.last = layers.Dense(2, use_bias=False, name="last")

    def call(self, x):
        return self.last(kx.tap(ops.relu(self.first(x)), "rectified"))


def compiled(net, hook, optimizer="sgd", micro_batches=1, **options):
    model = kx.ExtGradModel(net, hooks=hook, micro_batches=micro_batches)
    model.compile(optimizer, "mse", **options)
    return model


@pytest.mark.parametrize(
    ("micro_batches", "replicas"),
    [(1, False), (2, False), pytest.param(1, True, marks=pytest.mark.needs("tf-distribute"))],
)
def test_every_site_and_weight_is_measured_for_the_whole_batch(micro_batches, replicas):
    with mirrored(replicas):
        net = Subclassed()
        net(X)
        model = compiled(net, kx.Monitor(), keras.optimizers.SGD(0.1), micro_batches)
    first, last = net.get_weights()
    history = model.fit(X, Y, batch_size=6, **FIT).history
    steps = []
    for x, y in zip(np.split(X, 2), np.split(Y, 2), strict=True):
        hidden = np.maximum(x @ first, 0)
        grads = {"last": (hidden @ last - y) / 6}
        grads["rectified"] = grads["last"] @ last.T
        grads["first"] = grads["rectified"] * (hidden > 0)
        of_first = grads[net.first.kernel.path] = x.T @ grads["first"]
        of_last = grads[net.last.kernel.path] = hidden.T @ grads["last"]
        first, last = first - 0.1 * of_first, last - 0.1 * of_last
        steps.append({"monitor/norm": np.hypot(*map(np.linalg.norm, (of_first, of_last)))})
        for name, grad in grads.items():
            steps[-1][f"monitor/{name}/norm"] = np.linalg.norm(grad)
            steps[-1][f"monitor/{name}/zeros"] = np.mean(grad == 0)
            steps[-1][f"monitor/{name}/nonfinite"] = 0
    del history["loss"]
    assert_close(history, {key: [(steps[0][key] + steps[1][key]) / 2] for key in steps[0]})
    assert history["monitor/first/zeros"][0] > 0
    assert_close(net.get_weights(), [first, last])


def test_a_norm_is_right_where_its_square_leaves_float32_and_nonfinite_values_are_counted():
    spoil = np.float32([[np.nan, np.inf, 1]] + [[1, 1, 1]] * 3)
    values = {"d1": spoil, "d2": 1e-30, "d3": 1e30}
    hooks = [kx.Lambda(lambda g, ctx: ops.ones_like(g) * values[ctx.name], at=list(values))]
    model = compiled(mlp(3, 1, 1), [*hooks, kx.Monitor()], run_eagerly=EAGER)
    logs = model.train_on_batch(X[:4], Y[:4, :1], return_dict=True)
    assert logs["monitor/d2/norm"] == pytest.approx(2e-30, rel=1e-5, abs=0)
    assert logs["monitor/d3/norm"] == pytest.approx(2e30, rel=1e-5)
    assert [logs[f"monitor/{name}/nonfinite"] for name in values] == [2, 0, 0]


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    folder, monitor = tmp_path_factory.mktemp("logs"), kx.Monitor(at=["d1", "d2"])
    model = compiled(mlp(4, 4, 2), monitor)
    logger = keras.callbacks.CSVLogger(folder / "log.csv")
    history = model.fit(X, Y, epochs=3, validation_data=(X, Y), callbacks=[logger], **FIT).history
    return model, monitor, history, folder


def test_results_reach_the_csv_file_and_stay_off_the_progress_bar(fitted, capsys):
    model, _, history, folder = fitted
    with open(folder / "log.csv") as file:
        logged = [float(row["monitor/d1/norm"]) for row in csv.DictReader(file)]
    assert_close(logged, history["monitor/d1/norm"])
    assert not any("d3" in key for key in history)
    model.fit(X, Y, verbose=2)
    shown = capsys.readouterr().out
    assert shown.count("monitor/") == 1 and "monitor/norm" in shown


@pytest.mark.once
def test_results_reach_tensorboard(fitted, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    board = keras.callbacks.TensorBoard(tmp_path, write_graph=False)
    fitted[0].fit(X, Y, callbacks=[board], **FIT)
    tags = EventAccumulator(str(tmp_path / "train")).Reload().Tags()["tensors"]
    assert "epoch_monitor/d1/norm" in tags


@pytest.mark.once
def test_the_plot_shows_the_history_by_depth_and_over_time(fitted):
    _, monitor, history, _ = fitted
    by_depth, over_time = monitor.plot().axes[:2]
    norms = np.array([history[f"monitor/{name}/norm"] for name in ("d1", "d2")])
    assert [label.get_text() for label in by_depth.get_xticklabels()] == ["d1", "d2"]
    assert_close([line.get_ydata() for line in by_depth.lines[:3]], list(norms.T))
    assert_close([line.get_ydata()[:3] for line in over_time.lines], list(norms))
    assert len(monitor.plot("zeros", weights=True).axes[1].lines) == 4


def test_a_plot_that_cannot_be_drawn_says_why(fitted, monkeypatch):
    with pytest.raises(ValueError, match="nothing to plot"):
        kx.Monitor().plot()
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match=r"\.\[plot\]"):
        fitted[1].plot()


def with_branch(function):
    """`function` is on one of two branches from `d1`, and gets exact zeros from a row of zeros."""
    x = keras.Input((3,))
    hidden = layers.Dense(2, use_bias=False, name="d1")(x)
    branches = layers.Lambda(function, name="culprit")(hidden), layers.Dense(2, name="d2")(hidden)
    return keras.Model(x, layers.Add()(branches))


def assert_stops(model, message, y=Y):
    x = np.concatenate([X[:11], np.zeros((1, 3), "float32")])
    model.fit(x[:6], y[:6], **FIT)
    before = state_of(model)
    with pytest.raises(ValueError, match=message):
        model.fit(x[6:], y[6:], **FIT)
    assert_close(state_of(model), before, 0)


@pytest.mark.parametrize(
    "jit_compile", ["auto", pytest.param(True, marks=pytest.mark.needs("xla"))]
)
def test_stopping_names_the_layer_whose_backward_pass_is_to_blame(jit_compile):
    net = with_branch(lambda x: ops.sqrt(x * x))
    model = compiled(net, kx.Monitor(stop_on_nonfinite=True), jit_compile=jit_compile)
    assert_stops(model, "backward pass of layer 'culprit'")


def test_stopping_names_the_layer_whose_forward_pass_is_to_blame():
    model = compiled(
        with_branch(lambda x: x / x), kx.Monitor(stop_on_nonfinite=True), run_eagerly=EAGER
    )
    assert_stops(model, "forward pass: 'culprit'")


def test_stopping_blames_the_loss_for_a_label_that_is_not_a_number():
    model = compiled(mlp(4, 2), kx.Monitor(stop_on_nonfinite=True), run_eagerly=EAGER)
    assert_stops(model, "the loss.*'d2'", np.where(np.arange(12)[:, None] < 11, Y, np.nan))


def test_a_routine_overflow_is_counted_but_stops_nothing_until_the_scale_is_spent():
    keras.config.set_dtype_policy("mixed_float16")
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.01), 2.0**20)
    model = compiled(mlp(4, 2), kx.Monitor(stop_on_nonfinite=True), optimizer)
    history = model.fit(X, Y, batch_size=1, **FIT).history
    assert 1 < array(optimizer.dynamic_scale) < 2**20
    assert history["monitor/d2/nonfinite"][0] > 0 and 0 < history["monitor/d2/norm"][0] < 10
    assert not any("stopped" in key for key in history)
    with pytest.raises(ValueError, match="non-finite gradient"):
        model.fit(X, Y * np.nan, batch_size=1, epochs=2, **FIT)


def test_a_monitored_model_resumes_from_a_file(tmp_path):
    model = compiled(mlp(2), kx.Monitor(stop_on_nonfinite=True), run_eagerly=EAGER)
    assert_resumes(model, [(X, Y)] * 3, tmp_path)
