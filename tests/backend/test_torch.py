"""What the PyTorch backend refuses. It has a process of its own, for the process group's sake."""

import os
import subprocess
import sys

import pytest

from tests.conftest import OLD_KERAS

PROCESS_GROUP = """
import sys, keras, numpy as np, torch.distributed as dist, keras_extgrad as kx
dist.init_process_group("gloo", f"file://{sys.argv[1]}", rank=0, world_size=1)
model = kx.ExtGradModel(keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)]))
model.compile("sgd", "mse")
model.fit(np.ones((2, 3)), np.ones((2, 1)))
"""


@pytest.mark.once
@pytest.mark.skipif(OLD_KERAS, reason="Stock Keras 3.15 ignores a process group too.")
def test_a_process_group_is_refused_where_stock_fit_would_average_over_it(tmp_path):
    command = [sys.executable, "-c", PROCESS_GROUP, tmp_path / "store"]
    environment = {**os.environ, "KERAS_BACKEND": "torch", "GLOO_SOCKET_IFNAME": "lo"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert "does not average gradients over processes" in result.stderr
