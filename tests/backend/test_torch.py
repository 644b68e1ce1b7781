"""The PyTorch backend in two processes against one, and under `torch.compile`."""

import os
import pickle
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import keras
import pytest
import torch
from keras import layers, ops

import keras_extgrad as kx
from tests import native
from tests.backend import processes
from tests.backend.test_distribute import assert_same_logs
from tests.oracles import ScaleGradient, after_steps, assert_close, seeded

pytestmark = pytest.mark.needs("processes")

X, Y = processes.X, processes.Y
ROOT = Path(__file__).parents[2]
LOOPBACK = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("processes")
    command = [sys.executable, "-m", "tests.backend.processes", folder]
    started = [subprocess.Popen([*command, rank], cwd=ROOT, env=LOOPBACK) for rank in "01"]
    assert [process.wait() for process in started] == [0, 0]
    return [pickle.loads((folder / rank).read_bytes()) for rank in "01"]


@pytest.mark.parametrize("job", processes.JOBS)
def test_both_processes_end_with_the_state_and_the_logs_of_one(results, job):
    state, logs = results[0]["alone"][job]
    for result in results:
        assert_close(result[job][0], state, 1e-4)
        assert_same_logs(result[job][1], logs)
    assert_close(results[0][job][0], results[1][job][0], 0)


@pytest.mark.parametrize(
    "reason",
    [
        "not finite",
        "different paths",
        "count them twice",
        "plain list",
        "noise of its own",
        "different data",
        "one client",
    ],
)
def test_what_goes_wrong_in_one_process_stops_both_before_the_update(results, reason):
    for result in results:
        message, is_unchanged = result["refusals"][reason]
        assert reason in message and is_unchanged


@pytest.mark.needs("parallel-privacy")
def test_processes_without_a_seed_add_the_same_noise_and_know_their_epsilon(results):
    (first, logs), (second, _) = (result["secret"] for result in results)
    assert_close(first, second, 0)
    assert logs["dp/epsilon"] == results[0]["alone"]["private_dealt_out"][1]["dp/epsilon"]


def test_each_process_keeps_its_own_moving_statistics_as_in_stock_keras(results):
    assert_close([r["mean"] for r in results], [processes.X[rank::2].mean(0) for rank in (0, 1)])


@pytest.mark.long
def test_the_example_trains_both_processes_to_the_same_weights():
    command = [sys.executable, ROOT / "examples" / "torch_processes.py"]
    output = subprocess.check_output(command, env=LOOPBACK, text=True)
    first, second = re.findall(r"loss (\S+) -> (\S+), weights ([\d.]+)", output)
    assert first == second
    assert float(first[1]) < float(first[0]) / 2


def penalized(*between):
    stack = [layers.Dense(4, "tanh", activity_regularizer="l2", name="d1"), *between]
    return keras.Sequential([keras.Input((3,)), *stack, layers.Dropout(0.5), layers.Dense(2)])


@pytest.fixture
def graphs(monkeypatch):
    """The graphs that `torch.compile` makes. They are run as they are, which needs no compiler."""
    from keras_extgrad.backend.torch import training

    found, compile = [], torch.compile
    training._compiled_apply.cache_clear()
    torch.compiler.reset()
    monkeypatch.setattr(
        torch, "compile", partial(compile, backend=lambda g, _: found.append(g) or g)
    )
    yield found
    training._compiled_apply.cache_clear()


@pytest.mark.parametrize("is_traced", [True, False])
def test_jit_compile_gives_the_eager_result_and_compiles_the_update(is_traced, request):
    graphs = request.getfixturevalue("graphs") if is_traced else [None]

    def trained(**mode):
        model = kx.ExtGradModel(seeded(penalized), hooks=[kx.Scale(0.5, at="d1"), kx.Monitor()])
        steps = after_steps(model, X, Y, 3, optimizer=keras.optimizers.Adam(0.1), **mode)
        return steps[1], model.evaluate(X, Y, verbose=0), model.predict(X, verbose=0)

    assert_close(trained(jit_compile=True), trained(), 1e-4)
    assert len(graphs) == 1


def test_a_compiled_update_skips_an_overflow_as_the_eager_one_does(graphs):
    def trained(**mode):
        optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.1), 2.0**127)
        model = kx.ExtGradModel(seeded(penalized), hooks=kx.Scale(16.0))
        return after_steps(model, X, Y, 8, optimizer=optimizer, **mode), optimizer.dynamic_scale

    found = trained(jit_compile=True)
    assert 2.0**119 < found[1].numpy() < 2.0**127
    assert_close(found, trained(), 1e-4)


def test_attached_hooks_are_right_under_a_torch_compile_of_ones_own(graphs):
    def gradients(net):
        def loss():
            return ops.mean(ops.square(net(torch.tensor(X)))) + sum(net.losses)

        return native.gradients(loss, net.trainable_weights)

    net = seeded(penalized)
    kx.attach(net, kx.Scale(0.5, at="d1"))
    assert_close(torch.compile(gradients)(net), gradients(seeded(penalized, ScaleGradient(0.5))))


def test_a_stock_step_is_still_one_graph_beside_a_model_whose_stages_have_devices():
    code = """
import keras, numpy as np, torch, keras_extgrad as kx
other = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2), keras.layers.Dense(2)])
kx.ExtGradModel(kx.partition(other, 2, devices=["CPU:0", "CPU:0"]))
graphs, compile = [], torch.compile
torch.compile = lambda step: compile(step, backend=lambda graph, _: graphs.append(graph) or graph)
net = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2, "softmax")])
net.compile("sgd", "categorical_crossentropy", jit_compile=True)
net.train_on_batch(np.ones((2, 3)), np.eye(2))
assert len(graphs) == 1
"""
    subprocess.run([sys.executable, "-c", code], check=True)  # No model has hooks attached there.


def test_keras_3_15_is_refused_at_import():
    code = "import keras; keras.__version__ = '3.15.2'; import keras_extgrad"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "needs Keras 3.16 or newer, but 3.15.2 is installed" in result.stderr
