import gc
import os
import re
from importlib import metadata
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.setdefault("MPLBACKEND", "Agg")
os.environ.setdefault("OMP_NUM_THREADS", "1")  # Idle threads spin, and tests run side by side.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "2")

# Compiling is most of a test's time, and these two make it quicker.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
os.environ.setdefault(
    "XLA_FLAGS", "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters"
)

if os.environ.get("KERAS_TORCH_DEVICE") == "sim":
    import tests.device.simulator  # noqa: F401

import keras
import pytest

BACKEND = keras.config.backend()
OLD_KERAS = keras.__version__.startswith("3.15.")
OLD_TENSORFLOW = BACKEND != "torch" and int(metadata.version("tensorflow").split(".")[1]) < 22

if BACKEND == "tensorflow":
    import tensorflow as tf

    [_cpu] = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(_cpu, [tf.config.LogicalDeviceConfiguration()] * 4)

    # Dropping an iterator waits for its tuning thread, which sleeps for up to a minute at a time.
    _untuned = tf.data.Options()
    _untuned.autotune.enabled = False
    tf.data.Dataset._apply_debug_options = lambda dataset: dataset.with_options(_untuned)


def support():
    """The table in docs/backends.md: whether this backend has each feature."""
    page = (Path(__file__).parent.parent / "docs" / "backends.md").read_text()
    column = ["tensorflow", "jax", "torch"].index(BACKEND)
    rows = re.findall(r"^\| `([\w-]+)` \|[^|]*\|(.*)\|$", page, re.MULTILINE)
    table = {name: cells.split("|")[column].strip().startswith("yes") for name, cells in rows}
    if OLD_KERAS:
        table["keras-grad"] = False
    if OLD_TENSORFLOW and BACKEND == "jax":
        table["saved-model"] = False
    return table


def supports(feature):
    return support()[feature]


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
    gc.set_threshold(50_000)
    table = support()
    for item in items:
        if _is_repeat(item):
            item.add_marker(pytest.mark.slow)
        for mark in item.iter_markers("needs"):
            if not table[mark.args[0]]:
                item.add_marker(pytest.mark.skip(f"docs/backends.md: no {mark.args[0]}"))


@pytest.fixture(autouse=True)
def _fresh_keras():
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
