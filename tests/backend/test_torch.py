"""The PyTorch backend in two processes, against one process on the same global batches."""

import os
import pickle
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.backend import processes
from tests.backend.test_distribute import assert_same_logs
from tests.oracles import assert_close

pytestmark = pytest.mark.needs("processes")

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


@pytest.mark.parametrize("reason", ["not finite", "different paths", "plain list"])
def test_what_goes_wrong_in_one_process_stops_both_before_the_update(results, reason):
    for result in results:
        message, is_unchanged = result["refusals"][reason]
        assert reason in message and is_unchanged


def test_each_process_keeps_its_own_moving_statistics_as_in_stock_keras(results):
    assert_close([r["mean"] for r in results], [processes.X[rank::2].mean(0) for rank in (0, 1)])


@pytest.mark.slow
def test_the_example_trains_both_processes_to_the_same_weights():
    command = [sys.executable, ROOT / "examples" / "torch_processes.py"]
    output = subprocess.check_output(command, env=LOOPBACK, text=True)
    first, second = re.findall(r"loss (\S+) -> (\S+), weights ([\d.]+)", output)
    assert first == second
    assert float(first[1]) < float(first[0]) / 2


def test_keras_3_15_is_refused_at_import():
    code = "import keras; keras.__version__ = '3.15.2'; import keras_extgrad"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "needs Keras 3.16 or newer, but 3.15.2 is installed" in result.stderr
