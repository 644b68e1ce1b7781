import signal

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from keras_extgrad import split
from keras_extgrad.split import cli
from keras_extgrad.split.security import Token

from .halves import (
    ask,
    assert_same,
    batch,
    connect,
    eventually,
    server_process,
    train,
    weights,
    with_dropout,
)

pytestmark = pytest.mark.once


def test_a_pytorch_server_runs_without_keras_and_finishes_its_step_at_sigterm(tmp_path):
    def health():
        request = health_pb2.HealthCheckRequest()
        return health_pb2_grpc.HealthStub(channel).Check(request, timeout=30).status

    log = tmp_path / "log"
    command = ["-X", "importtime", "-m", "keras_extgrad.split.cli", "serve"]
    command += ["tests.split.halves:with_dropout", "--port", 0, "--log-every", 2, "--grace", 60]
    command += ["--checkpoint-dir", tmp_path, "--max-open-steps", 5]
    with (
        server_process(command, log, KERAS_EXTGRAD_TOKEN="sesame") as (process, address),
        grpc.insecure_channel(address) as channel,
    ):
        assert health() == health_pb2.HealthCheckResponse.SERVING
        with pytest.raises(split.SplitError, match="token"):
            connect(address).hello()
        client = connect(address, token=Token("sesame"))
        assert client.hello().header["limits"]["open_steps"] == 5
        train(client, range(2))
        ticket = ask(client, batch(2), step=2).ticket
        process.send_signal(signal.SIGTERM)
        eventually(lambda: health() == health_pb2.HealthCheckResponse.NOT_SERVING)
        client.commit(("a", 2), [ticket], [1.0])
        assert process.wait(60) == 0

    with split.Server(**(resumed := with_dropout()), checkpoint_dir=tmp_path) as server:
        train(connect(server.address), [3])
    with split.Server(**(unbroken := with_dropout())) as server:
        train(connect(server.address), range(4))
    assert_same(weights(resumed["top"]), weights(unbroken["top"]), 1e-7)
    text = log.read_text()
    assert "Step 2: loss" in text
    assert "sesame" not in text
    imported = {line.split("|")[-1].strip().split(".")[0] for line in text.splitlines()}
    assert "torch" in imported
    assert not imported & {"keras", "tensorflow", "jax"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["server.py"], "module:function"),
        (["no_such_module:build"], "cannot import 'no_such_module'"),
        (["tests.split.halves:nothing"], "has no function 'nothing'"),
        (["tests.split.halves:top"], "must return split.Server's arguments"),
        (["tests.split.halves:arguments", "--certificate", "cert.pem"], "`private_key`"),
    ],
)
def test_a_mistake_ends_with_a_message_and_no_traceback(arguments, message, capsys, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr(cli, "_log_to_stderr", lambda: None)
    monkeypatch.setenv("OMP_WAIT_POLICY", "PASSIVE")  # The command would leave it set.
    monkeypatch.setattr("sys.path", cli.sys.path.copy())
    with pytest.raises(SystemExit) as stop:
        cli.main(["serve", *arguments])
    assert stop.value.code != 0
    assert message in capsys.readouterr().err


def test_a_missing_extra_says_what_to_install(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(ImportError, match=r'pip install "\.\[split\]"'):
        split.__getattr__("Server")
