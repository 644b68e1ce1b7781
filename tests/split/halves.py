"""The PyTorch halves that the tests serve, the data, and ways to start and call a server."""

import contextlib
import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from torch import nn

from keras_extgrad import split
from keras_extgrad.split.client.client import Client, Rows
from keras_extgrad.split.client.connection import Endpoint

ROOT = Path(__file__).parents[2]
RATE = 0.1


def top(width=10, *first):
    torch.manual_seed(0)
    return nn.Sequential(*first, nn.Linear(width, 50), nn.ReLU(), nn.Linear(50, 10))


def arguments(module=None, **options):
    """`split.Server`'s arguments for a classifier that SGD trains. Also a factory for the CLI."""
    module = top() if module is None else module
    parameters = list(module.parameters())
    defaults = {"loss": nn.CrossEntropyLoss(), "optimizer": torch.optim.SGD(parameters, RATE)}
    return {"top": module, **defaults, **options}


def with_dropout():
    return arguments(top(10, nn.Dropout()))


def serve(module=None, **options):
    return split.Server(**arguments(module, **options))


def weights(module):
    return [value.numpy().copy() for value in module.state_dict().values()]


def assert_same(actual, expected, atol=0.0):
    assert len(actual) == len(expected) > 0
    for a, b in zip(actual, expected, strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=atol)


def data(rows=8, width=10, seed=0):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(rows, width)).astype("float32"), rng.integers(10, size=rows)


def batch(seed=0, rows=8, width=10, **extras):
    x, y = data(rows, width, seed)
    return Rows([x], {"labels": y, **extras})


def connect(address, party=None, encoding=None, **options):
    """A client that speaks the protocol from NumPy, with no Keras model."""
    endpoint = Endpoint(address, **{"retries": 0, **options})
    return Client(endpoint, party=party, activation_encoding=encoding, gradient_encoding=encoding)


def ask(client, rows, step=0, name="a"):
    return client.finish_step(client.start_step((name, step), rows))


def train(client, steps, name="a"):
    """Applies the steps with these numbers, each on its own batch, and returns the gradients."""
    gradients = []
    for step in steps:
        answer = ask(client, batch(step), step, name)
        client.commit((name, step), [answer.ticket], [1.0])
        gradients.append(answer.tensors[0])
    client.confirm()
    return gradients


def together(*calls, catch=False):
    """Runs the calls at once, and returns their results or, with `catch`, their exceptions."""
    with ThreadPoolExecutor(len(calls)) as pool:
        futures = [pool.submit(call) for call in calls]
    return [future.exception() if catch else future.result() for future in futures]


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return result


@contextlib.contextmanager
def server_process(command, log, **environment):
    """Runs Python with `command`, and yields the process and the address that it logs."""
    with open(log, "w") as file:
        process = subprocess.Popen(
            [sys.executable, *map(str, command)],
            cwd=ROOT,
            env={**os.environ, "OMP_NUM_THREADS": "1", **environment},
            stdout=file,
            stderr=file,
        )

    def address():
        assert process.poll() is None, Path(log).read_text()
        return re.search(r"Listening on (\S+),", Path(log).read_text())

    try:
        yield process, eventually(address, 180)[1]
    finally:
        process.kill()
        process.wait()
