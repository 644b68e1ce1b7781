"""The two sides stay in step, through faults, restarts and restored weights."""

import keras
import numpy as np
import pytest
from torch import nn

import keras_extgrad as kx
from keras_extgrad import split
from tests.native import replicas

from .clients import as_torch, bottom, client, dense, fit, train_unsplit, twin
from .halves import RATE, assert_same, data, serve, server_process, together, top, weights
from .proxy import MessageProxy, SocketProxy, one_in_ten

X, Y = data(32, 6)


def test_200_steps_through_a_faulty_proxy_end_as_a_clean_run_does():
    def run(proxy):
        module = top(10, nn.Dropout())
        with serve(module) as server, proxy(server.address) as relay:
            model = client(split.Remote(relay.address, timeout=0.15, retries=10))
            fit(model, *data(1600, 6))
            assert server.step == 200
        return as_torch(*model.layers) + weights(module), relay

    actual, proxy = run(lambda target: MessageProxy(target, one_in_ten(0), delay=0.2))
    assert {fault for _, fault in proxy.faults} == {"drop", "delay", "cut", "repeat"}
    assert proxy.faults.total() >= 30
    assert_same(actual, run(SocketProxy)[0])


class Killed(Exception):
    pass


def dies_at(epoch, batch, also=lambda: None):
    epochs = []

    def check(number, logs):
        if (epochs[-1], number) == (epoch, batch):
            also()
            raise Killed

    # Unlike LambdaCallback, a subclass is never run in the background.
    methods = {
        "on_epoch_begin": lambda self, number, logs=None: epochs.append(number),
        "on_train_batch_end": lambda self, number, logs=None: check(number, logs),
    }
    return type("Dies", (keras.callbacks.Callback,), methods)()


def three_epochs(address, *callbacks):
    model = client(split.Remote(address), optimizer=keras.optimizers.Adam())
    fit(model, X, Y, epochs=3, callbacks=list(callbacks))
    return as_torch(*model.layers)


def uninterrupted():
    with serve(module := top()) as server:
        return three_epochs(server.address) + weights(module)


def test_a_killed_client_resumes_in_step(tmp_path):
    with serve(module := top()) as server:
        with pytest.raises(Killed):
            three_epochs(server.address, keras.callbacks.BackupAndRestore(tmp_path), dies_at(1, 2))
        with pytest.warns(UserWarning, match="gone from step 7 to step 4"):
            actual = three_epochs(server.address, keras.callbacks.BackupAndRestore(tmp_path))
        assert server.step == 12
    assert_same(actual + weights(module), uninterrupted(), 1e-7)


def test_a_run_resumes_in_step_after_sigkill_and_says_so_if_it_cannot(tmp_path):
    def backup():
        return keras.callbacks.BackupAndRestore(tmp_path / "client")

    command = ["-m", "keras_extgrad.split.cli", "serve", "tests.split.halves:arguments"]
    command += ["--checkpoint-dir", tmp_path / "server", "--checkpoint-every", 1]
    with server_process(command, tmp_path / "log") as (process, address), pytest.raises(Killed):
        three_epochs(address, backup(), dies_at(1, 2, process.kill))

    with serve() as server, pytest.raises(split.SplitError, match=r"at step 4.*applied 0 steps"):
        three_epochs(server.address, backup())
    with serve(module := top(), checkpoint_dir=tmp_path / "server") as server:
        assert server.step > 4
        with pytest.warns(UserWarning, match="gone from step . to step 4"):
            actual = three_epochs(server.address, backup())
    assert_same(actual + weights(module), uninterrupted(), 1e-6)


def stop_early(server):
    """Validates on other labels, so that the first epoch is the best."""
    model = client(split.Remote(server.address))
    stopping = keras.callbacks.EarlyStopping(patience=2, restore_best_weights=True)
    data = X, (Y * 0 + 1)
    return model, data, fit(model, X, Y * 0, epochs=9, validation_data=data, callbacks=[stopping])


def test_early_stopping_restores_the_best_weights_of_both_halves():
    with serve() as server:
        model, validation, history = stop_early(server)
        assert (len(history["val_loss"]), server.step) == (3, 4)
        assert model.evaluate(*validation, verbose=0) == pytest.approx(history["val_loss"][0])


def test_early_stopping_warns_if_the_server_cannot_follow():
    with serve(keep_checkpoints=1) as server:
        with pytest.warns(UserWarning, match="restored, and not the server's"):
            model, _, _ = stop_early(server)
        model.hooks[0].resume(force=True)
        model.train_on_batch(X, Y)
        assert server.step == 13


def test_clients_that_start_from_the_same_weights_share_a_server():
    with serve() as server:
        first, second = (client(split.Remote(server.address)) for _ in range(2))
        second.set_weights(first.get_weights())
        together(lambda: fit(first, X, Y, epochs=2), lambda: fit(second, X[:24], Y[:24], epochs=2))
        assert server.step == 14


def test_an_overflow_of_one_party_skips_the_step_for_all():
    def party(name, scale):
        optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(RATE))
        hooks = split.Remote(server.address, party=name), kx.Scale(scale)
        return client(*hooks, net=bottom(6, 5), optimizer=optimizer)

    def step(model):
        return lambda: model.train_on_batch(X, {"rows": np.arange(32)}, return_dict=True)

    with serve(module := top(), parties=["left", "right"], labels=Y) as server:
        left, right = party("left", 1.0), party("right", 1e38)
        before = as_torch(*left.layers, *right.layers) + weights(module)
        assert together(step(left), step(right))[0]["skipped_steps"] == 1
        assert_same(as_torch(*left.layers, *right.layers) + weights(module), before)
        right.hooks[1].factor = 1.0
        together(step(left), step(right))
        assert (server.step, server.open_steps) == (1, 0)


def test_parties_predict_together_from_rows_that_are_checked():
    class Party(kx.ExtGradModel):
        def __init__(self, name):
            super().__init__(hooks=[split.Remote(server.address, party=name)])
            self.cut = dense(6, 5, 0)

        def call(self, x):
            return self.cut(x["columns"])

    def predict(model, rows):
        return lambda: model.predict({"columns": X, "rows": rows}, verbose=0)

    with serve(parties=["left", "right"]) as server:
        left, right, rows = Party("left"), Party("right"), np.arange(32)
        ours, theirs = together(predict(left, rows), predict(right, rows))
        assert ours.shape == (32, 10)
        assert_same([ours], [theirs])
        for outcome in together(predict(left, rows), predict(right, rows[::-1]), catch=True):
            assert "not aligned" in str(outcome)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"encoding": "zip"}, "Unknown encoding"),
        ({"gradient_encoding": "zip"}, "Unknown encoding"),
        ({"timeout": 0}, "`timeout` must be positive"),
        ({"party": 0}, "`party` is a name"),
        ({"at": ["a", "b"]}, "takes one site"),
    ],
)
def test_bad_options_are_refused_at_once(options, message):
    with pytest.raises(ValueError, match=message):
        split.Remote("127.0.0.1:1", **options)


@pytest.mark.needs("parallel-split")
def test_replicas_make_one_step_on_the_server():
    with serve(module := top()) as server:
        with replicas():
            model = client(split.Remote(server.address))
            fit(model, X, Y)
        assert server.step == 4
    train_unsplit(expected := nn.Sequential(twin(*bottom().layers), top()), X, Y)
    assert_same(as_torch(*model.layers) + weights(module), weights(expected), 1e-5)
