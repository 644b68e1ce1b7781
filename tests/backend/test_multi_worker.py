"""`MultiWorkerMirroredStrategy` with two worker processes, against one device."""

import pickle
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from tests import workers
from tests.backend.test_distribute import assert_same_logs
from tests.oracles import assert_close

pytestmark = pytest.mark.needs("tf-distribute")

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "multi_worker.py"


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("workers")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(ROOT)
        runpy.run_path(str(EXAMPLE))["launch"]([sys.executable, "-m", "tests.workers", str(folder)])
    return [pickle.loads((folder / worker / "results").read_bytes()) for worker in "01"]


@pytest.mark.parametrize("job", workers.JOBS)
def test_both_workers_end_with_one_devices_state_and_logs(results, job, tmp_path):
    state, logs = workers.run(job, tmp_path)
    for result in results:
        assert_close(result[job][0], state, 1e-4)
        assert_same_logs(result[job][1], logs)
    assert_close(results[0][job][0], results[1][job][0], 0)


@pytest.mark.long
def test_the_example_trains_both_workers_to_the_same_weights():
    output = subprocess.run([sys.executable, EXAMPLE], capture_output=True, text=True, check=True)
    first, second = re.findall(r"loss (\S+) -> (\S+), weights ([\d.]+)", output.stdout)
    assert first == second
    assert float(first[1]) < float(first[0]) / 2
