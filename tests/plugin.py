"""The suite's devices, the tests that a backend skips, and its fixtures."""

import gc
import os

if os.environ.get("KERAS_TORCH_DEVICE") == "sim":
    import tests.device.simulator  # noqa: F401

import keras
import pytest

from tests.support import BACKEND, supports

if BACKEND == "tensorflow":
    import tensorflow as tf

    [_cpu] = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(_cpu, [tf.config.LogicalDeviceConfiguration()] * 4)


@pytest.fixture(autouse=True, scope="session")
def _compile_once(tmp_path_factory):
    """Many tests make the same program anew, and compiling it is most of their time."""
    if BACKEND == "jax":
        import jax

        own = tmp_path_factory.getbasetemp()
        shared = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own
        jax.config.update("jax_compilation_cache_dir", str(shared / "xla"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def pytest_collection_modifyitems(items):
    gc.freeze()  # Tracing makes many objects, and each collection would walk the frameworks too.
    for item in items:
        if BACKEND == "jax" and item.get_closest_marker("long_on_jax"):
            item.add_marker(pytest.mark.long)
        for mark in item.iter_markers("needs"):
            if not supports(mark.args[0]):
                item.add_marker(pytest.mark.skip(f"tests/backends.py: no {mark.args[0]}"))


@pytest.fixture(autouse=True)
def _fresh_keras():
    keras.utils.set_random_seed(0)
    yield
    keras.config.set_dtype_policy("float32")


@pytest.fixture(
    params=[
        pytest.param({"run_eagerly": True}, id="eager", marks=pytest.mark.long_on_jax),
        pytest.param({"jit_compile": False}, id="graph", marks=pytest.mark.needs("graph")),
        pytest.param({"jit_compile": True}, id="xla", marks=pytest.mark.needs("xla")),
    ]
)
def mode(request):
    """Arguments for `compile`, for each way in which the backend can run a step."""
    return request.param
