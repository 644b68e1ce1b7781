"""A framework that lacks a name gives an error with the versions that have it."""

import configparser
import os
import subprocess
import sys
from pathlib import Path

import pytest

import keras_extgrad
from tests.support import OLD_KERAS

PACKAGE = Path(keras_extgrad.__file__).parent

pytestmark = pytest.mark.once


MOVED = """
import sys
import keras, torch
import keras_extgrad as kx
from keras.src.trainers import data_adapters

def fails(use, *words):
    try:
        use()
    except ImportError as error:
        assert all(word in str(error) for word in words), error
    else:
        raise AssertionError("It raised nothing.")

def load():
    config = {"class_name": "Scale", "registered_name": "keras_extgrad>Scale", "config": {}}
    keras.saving.deserialize_keras_object({"module": "keras_extgrad.hooks.basic", **config})

keras.__version__ = "3.17.0"
words = "keras 3.17.0", 'pip install "keras>=3.15,<3.17"'
sys.modules["keras.src.saving"], saving = None, sys.modules["keras.src.saving"]
fails(lambda: kx.ExtGradModel, *words, "keras.src.saving")
sys.modules["keras.src.saving"] = saving

adapter = vars(data_adapters).pop("get_data_adapter")
for line in ("from keras_extgrad import ExtGradModel", "import keras_extgrad.explain", "load()"):
    fails(lambda: exec(line), *words, "get_data_adapter")
fails(lambda: kx.split.Remote, *words)
data_adapters.get_data_adapter = adapter

torch.__version__ = "2.8.0"
del torch._C._get_fp32_precision_getter
fails(lambda: kx.ExtGradModel, "torch 2.8.0", "torch>=2.9")
assert not hasattr(kx, "no_such_name")
"""


@pytest.mark.skipif(OLD_KERAS, reason="The PyTorch backend needs Keras 3.16.")
def test_a_name_that_has_moved_gives_an_error_with_the_version_and_the_fix():
    environment = {**os.environ, "KERAS_BACKEND": "torch"}
    subprocess.run([sys.executable, "-c", MOVED], check=True, env=environment)


def test_that_error_names_the_bounds_that_pip_is_given():
    setup = configparser.ConfigParser()
    setup.read(PACKAGE.parent / "setup.cfg")
    given = " ".join(
        [setup["options"]["install_requires"], *setup["options.extras_require"].values()]
    )
    for name, versions in keras_extgrad._SUPPORTED.items():
        assert name + (versions if name == "keras" else versions.split(",")[0]) in given.split()
