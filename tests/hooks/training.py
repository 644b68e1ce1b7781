"""The ways of training that every hook has to survive."""

import contextlib

import keras

from tests import native
from tests.oracles import array, assert_close, state_of

FIT = {"shuffle": False, "verbose": 0}

# The quicker way through a few steps: JAX compiles each operation of an eager step apart.
EAGER = keras.config.backend() != "jax"


def train(model, batches):
    return [model.train_on_batch(*batch, return_dict=True) for batch in batches]


def assert_resumes(model, batches, tmp_path):
    """Saves after the first two batches. The file has to go on as the model does, to the bit."""
    train(model, batches[:2])
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    before = array(model.weights[0]).copy()
    for each in (model, loaded):
        train(each, batches[2:])
    assert (array(model.weights[0]) != before).any()
    assert_close(state_of(loaded), state_of(model), 0)


def mirrored(wanted=True):
    """A scope with two replicas."""
    return native.replicas() if wanted else contextlib.nullcontext()
