"""The two halves belong together, or the client is told how to get the right one."""

import contextlib
import errno
import random
import shutil
import signal
import socket
import threading
import time
from pathlib import Path

import keras
import numpy as np
import pytest
import torch

from keras_extgrad import split

from .clients import as_torch, bottom, client, fit
from .halves import (
    ask,
    assert_same,
    batch,
    connect,
    data,
    serve,
    server_process,
    top,
    train,
    weights,
)
from .proxy import MessageProxy, once

X, Y = data(32, 6)


class After(keras.callbacks.Callback):
    """Unlike LambdaCallback, it is never run in the background."""

    def __init__(self, action):
        super().__init__()
        self.action = action

    def on_train_batch_end(self, batch, logs=None):
        self.action(batch)


def disk_full(descriptor):
    raise OSError(errno.ENOSPC, "No space left on device")


def unbroken(x=X, y=Y, **options):
    with serve(module := top()) as server:
        fit(model := client(split.Remote(server.address)), x, y, **options)
    return as_torch(*model.layers) + weights(module)


def test_fit_goes_on_when_the_server_is_restarted_between_two_batches(tmp_path):
    def restart(_):
        servers[-1].stop()
        modules.append(top())
        port = int(servers[0].address.split(":")[1])
        servers.append(serve(modules[-1], checkpoint_dir=tmp_path, port=port).start())

    servers, modules = [serve(checkpoint_dir=tmp_path).start()], []
    try:
        fit(model := client(split.Remote(servers[0].address)), X, Y, callbacks=[After(restart)])
    finally:
        servers[-1].stop()
    assert_same(as_torch(*model.layers) + weights(modules[-1]), unbroken())


def test_a_request_that_was_sent_behind_a_commit_reaches_the_restarted_server(tmp_path):
    def restart(data):
        time.sleep(0.2)  # The client gets the commit's reply meanwhile.
        first.stop()
        second.append(serve(checkpoint_dir=tmp_path, port=int(first.address.split(":")[1])).start())
        return "cut"

    first, second = serve(checkpoint_dir=tmp_path), []
    with first, MessageProxy(first.address, once("up", restart, lambda h: h["id"] == 4)) as proxy:
        connected = connect(proxy.address, retries=3)
        connected.wait_for_commits = False
        train(connected, range(3))
    second[0].stop()
    assert second[0].step == 3


@pytest.mark.parametrize("stops", [2, pytest.param(12, marks=pytest.mark.long)])
def test_fit_goes_on_through_sigterm_at_random_moments(stops, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = ["-m", "keras_extgrad.split.cli", "serve", "tests.split.halves:arguments"]
    command += ["--checkpoint-dir", tmp_path, "--port", port]
    model, moments = client(split.Remote(f"127.0.0.1:{port}", retries=30)), random.Random(0)
    (x, y), stepped, done, codes = data(800, 6), threading.Event(), threading.Event(), []

    def keep_restarting():
        for remaining in range(stops, -1, -1):
            with server_process(command, tmp_path / "log") as (process, _):
                stepped.clear()
                (stepped if remaining else done).wait(120)
                time.sleep(moments.uniform(0, 0.05))
                process.send_signal(signal.SIGTERM)
                codes.append(process.wait(60))

    def note(_):
        stepped.set()
        model.stop_training = len(codes) == stops

    (thread := threading.Thread(target=keep_restarting)).start()
    try:
        fit(model, x, y, epochs=100, callbacks=[After(note)])
    finally:
        stepped.set(), done.set()
        thread.join()
    with serve(module := top(), checkpoint_dir=tmp_path) as server:
        rows = np.arange(8 * server.step) % len(x)
    assert codes == [0] * (stops + 1) and server.step == model.optimizer.iterations
    assert_same(as_torch(*model.layers) + weights(module), unbroken(x[rows], y[rows]), 1e-5)


def loaded(path, server):
    model = keras.saving.load_model(path)
    linked = model.hooks[0] if model.hooks else model.layers[-1]
    linked.connect(server.address)
    return model, linked


def test_the_best_model_keeps_its_half_and_says_how_to_get_it(tmp_path):
    best = keras.callbacks.ModelCheckpoint(tmp_path / "best.keras", save_best_only=True)
    options = {"checkpoint_dir": tmp_path / "server", "keep_checkpoints": 2, "keep_saved": 2}
    callbacks = [best, keras.callbacks.BackupAndRestore(tmp_path / "backup")]
    validation = X, Y * 0 + 1  # Other labels, so that the first epoch is the best.
    with serve(**options) as server:
        model = client(split.Remote(server.address))
        history = fit(model, X, Y * 0, epochs=6, validation_data=validation, callbacks=callbacks)
    assert len(list(options["checkpoint_dir"].glob("*.safetensors"))) == 3

    with serve(**options) as server:
        model, remote = loaded(best.filepath, server)
        for read in (lambda: model.evaluate(*validation), lambda: model.predict(X)):
            with pytest.raises(split.SplitError, match=r"at step 4.*24 steps.*Call.*`resume\(\)`"):
                read()
        with pytest.warns(UserWarning, match="gone from step 24 to step 4"):
            remote.resume()
        assert model.evaluate(*validation, verbose=0) == pytest.approx(history["val_loss"][0])


def u_shaped(address):
    net = keras.Sequential([keras.Input((6,)), bottom(), split.RemoteLayer(address, 10)])
    return client(net=net, loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True))


@pytest.mark.parametrize("make", [lambda a: client(split.Remote(a)), u_shaped], ids=["plain", "U"])
def test_halves_from_two_runs_of_one_length_are_no_pair(make, tmp_path):
    with serve(keep_checkpoints=1) as server:
        fit(model := make(server.address), X, Y)
        model.save_weights(start := tmp_path / "start.weights.h5")
        fit(model, X, Y)
        model.save(tmp_path / "a.keras")
        expected = model.evaluate(X, Y, verbose=0)
        model.load_weights(start)
        with pytest.warns(UserWarning, match="gone from step 8 to step 4"):
            fit(model, X, 9 - Y)

        model, linked = loaded(tmp_path / "a.keras", server)
        with pytest.raises(split.SplitError, match="8 steps with it, but in another run"):
            model.evaluate(X, Y, verbose=0)
        with pytest.warns(UserWarning, match="gone from step 8 to step 8"):
            linked.resume()
        assert model.evaluate(X, Y, verbose=0) == pytest.approx(expected)


def test_only_the_last_files_keep_their_halves(tmp_path):
    with serve(keep_checkpoints=1, keep_saved=2) as server:
        model = client(split.Remote(server.address))
        for name in "abcd":
            fit(model, X, Y)
            if name != "d":
                model.save(tmp_path / f"{name}.keras")
        with pytest.raises(split.SplitError, match=r"no checkpoint.*steps \[8, 12, 16\]"):
            loaded(tmp_path / "a.keras", server)[1].resume()
        with pytest.warns(UserWarning, match="gone from step 16 to step 8"):
            loaded(tmp_path / "b.keras", server)[1].resume()
        assert server.step == 8


@pytest.mark.once
@pytest.mark.parametrize("is_durable", [False, True])
def test_a_look_at_early_clients_loses_none_of_the_servers_training(is_durable, tmp_path):
    folder = tmp_path if is_durable else None
    with serve(module := top(), checkpoint_dir=folder, keep_checkpoints=1, keep_saved=2) as server:
        connected = connect(server.address)
        for step in (1, 2):
            train(connected, [step - 1])
            connected.keep(("a", step), f"file {step}")
        train(connected, range(2, 6))
        newest = weights(module)
        with pytest.warns(UserWarning) as told:
            for step in (1, 2, 1, 2, 1):
                connected.resume(("a", step))
        assert "at its step 6, and call its hook's `resume()`" in str(told[0].message)
        train(connected, [1])  # A branch from the early client, which prunes.
        connected.checkpoint()
        with pytest.warns(UserWarning, match="from step 2 to step 6"):
            connected.resume(("a", 6))
        assert_same(weights(module), newest)


@pytest.mark.once
def test_a_server_that_cannot_save_where_it_is_stays_there(monkeypatch):
    with serve(module := top(), checkpoint_every=2) as server:
        train(connected := connect(server.address), range(3))
        before = weights(module)
        monkeypatch.setattr("os.fsync", disk_full)
        with pytest.raises(split.SplitError, match="would lose its step 3"):
            connected.resume(("a", 2))
        assert_same(weights(module), before)


@pytest.mark.once
def test_forcing_an_early_client_on_the_server_keeps_the_newest_pair():
    with serve(module := top(), keep_checkpoints=1) as server:
        train(connected := connect(server.address), range(5))
        newest = weights(module)
        connected.resume(("a", 1), force=True)
        train(connected, [1])
        connected.checkpoint()
        with pytest.warns(UserWarning, match="from step 6 to step 5"):
            connected.resume(("a", 5))
        assert_same(weights(module), newest)


@pytest.mark.once
def test_no_copy_pulls_the_server_from_under_a_live_fit(tmp_path, monkeypatch):
    def interfere(batch):
        if batch == 2:
            for call in (
                remote.resume,
                lambda: remote.resume(force=True),
                lambda: fit(early, X, Y),
            ):
                with pytest.raises(split.SplitError, match=r"copy of client .* middle of `fit`"):
                    call()

    monkeypatch.setattr("keras_extgrad.split.server.fits._NOTICE_SECONDS", 0)
    with serve(module := top()) as server:
        fit(model := client(split.Remote(server.address)), X, Y)
        model.save(tmp_path / "early.keras")
        early, remote = loaded(tmp_path / "early.keras", server)
        fit(model, X, Y, callbacks=[After(interfere)])
        actual = as_torch(*model.layers) + weights(module)
        with pytest.warns(UserWarning, match="from step 8 to step 4"):
            remote.resume()
    assert_same(actual, unbroken(epochs=2))


def test_saving_warns_and_does_not_wait_if_the_server_is_gone(tmp_path):
    with serve() as server:
        fit(model := client(split.Remote(server.address, retries=1000)), X, Y)
    with pytest.warns(UserWarning, match="client is saved, but the server may not keep its half"):
        model.save(tmp_path / "model.keras")
    assert_same(
        keras.saving.load_model(tmp_path / "model.keras").get_weights(), model.get_weights()
    )


def test_a_trained_client_may_read_from_a_server_that_it_has_not_met():
    with serve(module := top()) as server:
        fit(model := client(split.Remote(server.address)), X, Y)
        expected = model.evaluate(X, Y, verbose=0)
    warning = pytest.warns(UserWarning, match="trained, but not with this server")
    for options, context in [({"optimizer": None}, contextlib.nullcontext()), ({}, warning)]:
        with serve(module, **options) as server, context:
            model.hooks[0].connect(server.address)
            assert model.evaluate(X, Y, verbose=0) == pytest.approx(expected)


def test_a_server_that_is_behind_advises_what_can_work(tmp_path):
    with serve(checkpoint_dir=tmp_path / "live", checkpoint_every=8) as server:
        train(connect(server.address), range(19))
        shutil.copytree(tmp_path / "live", tmp_path / "killed")
    with serve(checkpoint_dir=tmp_path / "killed") as server:
        connected = connect(server.address)
        advice = r"at step 19.*applied 16.*no checkpoint.*steps \[8, 16\]: load the client"
        for call in (lambda: ask(connected, batch(), 19), lambda: connected.resume(("a", 19))):
            with pytest.raises(split.SplitError, match=advice):
                call()
        with pytest.warns(UserWarning, match="gone from step 16 to step 8"):
            connected.resume(("a", 8))
        train(connected, [8])


def test_a_full_disk_stops_training_only_if_checkpoints_were_asked_for(tmp_path, monkeypatch):
    expected = unbroken(epochs=2)
    with serve(module := top()) as server, serve(checkpoint_dir=tmp_path) as durable:
        monkeypatch.setattr("os.fsync", disk_full)
        with pytest.warns(UserWarning, match="No space left on device.*Training goes on"):
            fit(model := client(split.Remote(server.address)), X, Y, epochs=2)
        with pytest.raises(split.SplitError, match="No space left on device"):
            fit(client(split.Remote(durable.address)), X, Y)
        assert not list(tmp_path.iterdir())
        monkeypatch.undo()
    assert_same(as_torch(*model.layers) + weights(module), expected)


@pytest.mark.parametrize(
    "name", ["plain", "u_shaped", pytest.param("with_history", marks=pytest.mark.once)]
)
def test_a_pair_that_an_earlier_version_stored_resumes(name, tmp_path):
    # Each pair is from one epoch on `X` and `Y`. `after.npy` is the first kernel after another.
    shutil.copytree(Path(__file__).parent / "format_1_pairs" / name, tmp_path, dirs_exist_ok=True)
    with serve(torch.nn.Linear(10, 10), checkpoint_dir=tmp_path) as server:
        model, _ = loaded(tmp_path / "client.keras", server)
        fit(model, X, Y)
        assert server.step == 8
    assert_same(model.get_weights()[:1], [np.load(tmp_path / "after.npy")], 1e-5)
