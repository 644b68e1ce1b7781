"""`keras.distribution.ModelParallel`, in real processes, against one device."""

import fcntl
import functools
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

from tests.backend import sharded
from tests.backend.test_distribute import assert_same_logs
from tests.oracles import assert_close
from tests.support import BACKEND, OLD_KERAS

pytestmark = pytest.mark.skipif(
    BACKEND == "tensorflow" or OLD_KERAS, reason="It takes JAX or PyTorch, and Keras 3.16."
)
ON_TORCH = pytest.mark.needs("processes")

ROOT = Path(__file__).parents[2]
CPU = {"GLOO_SOCKET_IFNAME": "lo", "KERAS_TORCH_DEVICE": "cpu", "JAX_PLATFORMS": "cpu"}
RANKS = {name: range(count) for name, (count, _, _) in sharded.RUNS.items()}
CASES = [(name, job) for name, (_, _, jobs) in sharded.RUNS.items() for job in jobs]


def launch(folder):
    command = [sys.executable, "-m", "tests.backend.sharded", folder]
    cache = {
        "JAX_COMPILATION_CACHE_DIR": str(folder.parent / "xla"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    subprocess.run(command, cwd=ROOT, env=os.environ | CPU | cache, check=True)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """For each way to run, what each process found. The workers of pytest share one launch."""
    own = tmp_path_factory.getbasetemp()
    folder = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "sharded"
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            folder.mkdir()
            launch(folder)
    return {
        name: [pickle.loads((folder / f"{name} {rank}").read_bytes()) for rank in ranks]
        for name, ranks in RANKS.items()
    }


on_one_device = functools.cache(sharded.run)


@pytest.mark.parametrize(("name", "job"), CASES)
def test_all_processes_end_with_one_devices_state_and_logs_and_stay_sharded(results, name, job):
    expected = on_one_device(job)
    for result in results[name]:
        found = result[job.__name__]
        assert_close(found["state"], expected["state"], 1e-4)
        assert_same_logs(found["logs"], expected["logs"])
        # A kernel of shape (3, 4), and the optimizer's slots for it.
        assert len(found["shapes"]) > 1
        assert set(found["shapes"]) == {(3, 2)}


@ON_TORCH
def test_a_micro_batch_is_shared_out_among_the_processes_too(results):
    # Half of the 4 rows of each part, and half of the layer's 4 units.
    assert [result["seen"][:2] for result in results["both axes"]] == [[(2, 2)] * 2] * 4


@ON_TORCH
def test_processes_with_different_seeds_drop_the_same_units(results):
    first, second = (result["dropped"] for result in results["one axis"])
    assert_close(first, second, 0)


@ON_TORCH
@pytest.mark.parametrize(
    "reason", ["not finite", "noise of its own", "one client", "same sizes", "same rows"]
)
def test_what_cannot_be_right_stops_all_processes_before_the_update(results, reason):
    for result in results["one axis"]:
        message, is_unchanged = result["refusals"][reason]
        assert reason in message and is_unchanged
