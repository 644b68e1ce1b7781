"""The trained model can be taken home."""

import subprocess
import sys

import keras
import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

from keras_extgrad import split
from keras_extgrad.split import cli

from .halves import assert_same, connect, serve, top, train, weights

pytestmark = pytest.mark.once


@pytest.fixture
def export(monkeypatch):
    monkeypatch.setattr(cli, "_log_to_stderr", lambda: None)
    monkeypatch.setenv("OMP_WAIT_POLICY", "PASSIVE")  # The command would leave it set.
    monkeypatch.setattr("sys.path", sys.path.copy())
    return lambda *arguments: cli.main(["export", *map(str, arguments)])


def trained(server, steps):
    with server:
        train(connect(server.address), steps)


@pytest.mark.parametrize(
    ("name", "load"), [("top.pt", torch.load), ("top.safetensors", safetensors.torch.load_file)]
)
def test_a_module_loads_what_was_exported(export, name, load, tmp_path):
    stages = []
    for steps in (range(2), range(2, 5)):
        trained(serve(module := top(), checkpoint_dir=tmp_path), steps)
        stages.append(weights(module))
    for option, expected in [(["--step", 2], stages[0]), ([], stages[1])]:
        export(
            "tests.split.halves:arguments", "--checkpoint-dir", tmp_path, tmp_path / name, *option
        )
        (fresh := top()).load_state_dict(load(tmp_path / name))
        assert_same(weights(fresh), expected)


def test_a_checkpoints_tensors_have_the_modules_names(tmp_path):
    module = top()
    trained(
        serve(module, optimizer=torch.optim.Adam(module.parameters()), checkpoint_dir=tmp_path), [0]
    )
    [path] = tmp_path.iterdir()
    found = safetensors.numpy.load_file(path)
    assert_same([found[name] for name in module.state_dict()], weights(module))
    assert "optimizer/state/0/exp_avg" in found


def keras_arguments():
    stack = [keras.layers.BatchNormalization(), keras.layers.Dense(10, "softmax", name="head")]
    model = keras.Sequential(stack, name="top")  # The first batch decides its shapes.
    return {"top": model, "loss": "sparse_categorical_crossentropy", "optimizer": "adam"}


WITHOUT_THE_PACKAGE = """
import sys
sys.modules["keras_extgrad"] = None  # Importing it now fails.
import keras, numpy as np
np.save(sys.argv[2], keras.saving.load_model(sys.argv[1]).predict_on_batch(np.eye(10)))
"""


def test_keras_loads_what_was_exported_without_the_package(export, tmp_path):
    arguments = keras_arguments()
    trained(split.Server(**arguments, checkpoint_dir=tmp_path), range(3))
    [path] = tmp_path.iterdir()
    assert arguments["top"].layers[1].kernel.path in safetensors.numpy.load_file(path)
    export(f"{__name__}:keras_arguments", "--checkpoint-dir", tmp_path, tmp_path / "top.keras")
    files = tmp_path / "top.keras", tmp_path / "output.npy"
    subprocess.run([sys.executable, "-c", WITHOUT_THE_PACKAGE, *files], check=True)
    assert_same([np.load(files[1])], [arguments["top"].predict_on_batch(np.eye(10))], 1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "give --checkpoint-dir"),
        (["--checkpoint-dir", "nowhere"], "nowhere has no checkpoint"),
        (
            ["--checkpoint-dir", ".", "--step", 7],
            "no checkpoint of step 7. It has those of steps [1]",
        ),
    ],
)
def test_a_missing_checkpoint_is_an_error_and_no_untrained_model(
    export, options, message, capsys, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    trained(serve(checkpoint_dir=tmp_path), [0])
    with pytest.raises(SystemExit):
        export("tests.split.halves:arguments", "top.pt", *options)
    assert message in capsys.readouterr().err
    assert len(list(tmp_path.iterdir())) == 1
