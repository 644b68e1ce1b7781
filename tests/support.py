"""The backend under test, and what it supports."""

from importlib import metadata

import keras

from tests.backends import FEATURES

BACKEND = keras.config.backend()
OLD_KERAS = keras.__version__.startswith("3.15.")
OLD_TENSORFLOW = BACKEND != "torch" and int(metadata.version("tensorflow").split(".")[1]) < 22


def supports(feature):
    """Whether this backend, in the installed version, has one of the `FEATURES`."""
    too_old = {"keras-grad": OLD_KERAS, "saved-model": OLD_TENSORFLOW and BACKEND == "jax"}
    return getattr(FEATURES[feature], BACKEND).startswith("yes") and not too_old.get(feature)
