"""The suite's devices, its choice of tests for each backend, and its fixtures."""

import functools
import gc
import os

if os.environ.get("KERAS_TORCH_DEVICE") == "sim":
    import tests.device.simulator  # noqa: F401

import keras
import pytest

from tests.shortcuts import on_a_roomy_stack, place_eager_operations
from tests.support import BACKEND, support

if BACKEND == "tensorflow":
    import tensorflow as tf

    [_cpu] = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(_cpu, [tf.config.LogicalDeviceConfiguration()] * 4)


def _is_repeat(item):
    """Whether the suite checks the same thing on another backend or in another mode, for less."""
    marks = {mark.name for mark in item.iter_markers()}
    mode = item.callspec.params.get("mode") if hasattr(item, "callspec") else None
    if BACKEND == "torch":
        return False
    if mode is None:
        return "any_backend" in marks and not marks & {"every_backend", "needs", "once"}
    rare = {"tensorflow": {"jit_compile": True}, "jax": {"run_eagerly": True}}[BACKEND]
    return mode == rare and bool(marks & {"any_backend", "default_modes"})


@pytest.hookimpl(tryfirst=True)  # Ahead of the choice by marks.
def pytest_collection_modifyitems(items):
    gc.freeze()  # Tracing makes many objects, and each collection would walk the frameworks too.
    table = support()
    for item in items:
        item.runtest = functools.partial(on_a_roomy_stack, item.runtest)
        if _is_repeat(item):
            item.add_marker(pytest.mark.slow)
        for mark in item.iter_markers("needs"):
            if not table[mark.args[0]]:
                item.add_marker(pytest.mark.skip(f"docs/backends.md: no {mark.args[0]}"))


@pytest.fixture(autouse=True)
def _fresh_keras(request):
    needs = {mark.args[0] for mark in request.node.iter_markers("needs")}
    place_eager_operations(bool(needs & {"logical-cpus", "stage-devices", "tf-distribute"}))
    keras.utils.set_random_seed(0)
    yield
    keras.config.set_dtype_policy("float32")


@pytest.fixture(
    params=[
        pytest.param({"run_eagerly": True}, id="eager"),
        pytest.param({"jit_compile": False}, id="graph", marks=pytest.mark.needs("graph")),
        pytest.param({"jit_compile": True}, id="xla", marks=pytest.mark.needs("xla")),
    ]
)
def mode(request):
    """Arguments for `compile`, for each way in which the backend can run a step."""
    return request.param
