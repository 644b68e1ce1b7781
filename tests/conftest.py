import gc
import os
import tempfile

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.setdefault("MPLBACKEND", "Agg")
os.environ.setdefault("OMP_NUM_THREADS", "1")  # Idle threads spin, and tests run side by side.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "2")
if os.environ.get("KERAS_BACKEND") == "jax":
    # XLA optimises and fuses as ever, and writes the loops with its quicker code generator.
    _option = "xla_cpu_disable_new_fusion_emitters"
    os.environ.setdefault("XLA_FLAGS", f"--xla_backend_extra_options={_option}")

# Split servers write their tokens below this folder, which is otherwise in the user's home.
_state = tempfile.TemporaryDirectory(prefix="keras-extgrad-tests-")
os.environ["XDG_STATE_HOME"] = _state.name

gc.set_threshold(50_000)  # Importing and tracing make many objects, and little garbage.


def pytest_collection(session):
    # Not at import: the process that only hands out tests would spend seconds on loading Keras.
    session.config.pluginmanager.import_plugin("tests.plugin")
