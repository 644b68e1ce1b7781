"""What a release promises: stored files open, on every backend, and the API stays."""

import inspect
import os
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest

import keras_extgrad as kx
from tests.oracles import assert_close
from tests.support import OLD_KERAS

STORED = Path(__file__).parent / "stored"


def resume(path):
    """Trains a stored model for two more steps, on the batch that is stored with it."""
    model, stored = keras.saving.load_model(path), np.load(STORED / "format_1.npz")
    model.fit(stored["x"], stored["y"], batch_size=8, epochs=2, shuffle=False, verbose=0)
    return model


def weights_after(steps):
    """Those of the TensorFlow run that `format_1.keras` was saved from, when it went on."""
    stored = np.load(STORED / "format_1.npz")
    return [stored[key] for key in stored.files if key.startswith(f"after_{steps}_")]


def test_a_stored_file_with_stages_and_stateful_hooks_resumes():
    model = resume(STORED / "format_1.keras")
    assert [type(hook).__name__ for hook in model.hooks] == ["Scale", "Clip", "SyntheticGradient"]
    assert sum(isinstance(layer, kx.Stage) for layer in model.layers) == 2
    assert_close(model.get_weights(), weights_after(2), 1e-4)


def stored_with_hooks(name):
    """A model that was saved on TensorFlow, its batch, and the weights to expect."""
    stored = np.load(STORED / "format_1_hooks.npz")
    weights = [stored[key] for key in stored.files if key.startswith(name)]
    model = keras.saving.load_model(STORED / f"format_1_{name}.keras")
    return model, stored["x"], stored["y"], weights


def test_a_stored_file_with_learned_loss_weights_and_a_monitors_steps_resumes():
    model, x, y, two_steps_later = stored_with_hooks("gradnorm")
    model.fit(x, [y, 3 * y], batch_size=8, epochs=2, shuffle=False, verbose=0)
    assert_close(model.get_weights(), two_steps_later, 1e-4)
    assert list(model.hooks[1].steps["step"]) == [0, 1, 2, 3]


def test_a_stored_file_of_private_training_goes_on_counting_its_epsilon():
    import dp_accounting as peer

    def epsilon(steps):
        event = peer.PoissonSampledDpEvent(0.5, peer.GaussianDpEvent(1.1))
        return peer.rdp.RdpAccountant().compose(event, steps).get_epsilon(1e-5)

    model, x, y, as_saved = stored_with_hooks("dpsgd")
    assert_close(model.get_weights(), as_saved, 0)
    [hook] = model.hooks
    assert hook.epsilon() == pytest.approx(epsilon(4))
    model.fit(hook.batches(x, y, batch_size=4), verbose=0)
    assert hook.epsilon() == pytest.approx(epsilon(6))


WITHOUT_TENSORFLOW = """
import sys
sys.modules["tensorflow"] = None  # Importing it now fails.
from tests.test_compatibility import STORED, resume
resume(STORED / "format_1.keras").save(sys.argv[1])
"""


@pytest.mark.once
@pytest.mark.parametrize("other", ["jax", "torch"])
def test_another_backend_needs_no_tensorflow_and_hands_its_file_back(other, tmp_path):
    if other == "torch" and OLD_KERAS:
        pytest.skip("docs/backends.md: the PyTorch backend needs Keras 3.16.")
    command = [sys.executable, "-c", WITHOUT_TENSORFLOW, tmp_path / "model.keras"]
    environment = {**os.environ, "KERAS_BACKEND": other}
    subprocess.run(command, env=environment, cwd=STORED.parent.parent, check=True)
    assert_close(resume(tmp_path / "model.keras").get_weights(), weights_after(4), 1e-4)


def parameters(function):
    """A signature without its annotations, whose wording differs between Python versions."""
    listed = inspect.signature(function).parameters.values()
    return inspect.Signature([p.replace(annotation=p.empty) for p in listed if p.name != "self"])


def public_api(module):
    for name in module.__all__:
        value, path = getattr(module, name), f"{module.__name__}.{name}"
        if inspect.ismodule(value):
            yield from public_api(value)
        elif not inspect.isclass(value):
            yield f"{path}{parameters(value)}"
        else:
            own = [base for base in value.__mro__ if base.__module__.startswith("keras_extgrad")]
            inherited = set(dir(keras.Model)) if issubclass(value, keras.Layer) else set()
            if issubclass(value, kx.GradientHook) and value is not kx.GradientHook:
                inherited |= set(dir(kx.GradientHook))
            yield f"{path}{parameters(value.__init__)}"
            for member in sorted({member for base in own for member in vars(base)} - inherited):
                found = getattr(value, member)
                if member[0] != "_":
                    yield f"{path}.{member}{parameters(found) if inspect.isfunction(found) else ''}"


@pytest.mark.once
def test_the_public_api_is_as_recorded():
    """A line of `api.txt` may gain keyword-only options, and lines may be added. Nothing else."""
    assert list(public_api(kx)) == (STORED / "api.txt").read_text().splitlines()
