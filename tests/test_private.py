"""Fails by name when Keras moves something private that `private.py` relies on."""

import ast
import configparser
import os
import re
import subprocess
import sys
from pathlib import Path

import keras
import pytest

import keras_extgrad
from tests.oracles import mlp, normal
from tests.support import OLD_KERAS

PACKAGE = Path(keras_extgrad.__file__).parent
KERAS = Path(keras.__file__).parent / "src"

pytestmark = pytest.mark.once


def private_names():
    """The attributes, methods and keywords of `private.py` that start with one underscore."""
    source = (PACKAGE / "compat/keras.py").read_text()
    names = set(re.findall(r'"(_[a-z]\w+)"', source))
    for node in ast.walk(ast.parse(source)):
        names.add(getattr(node, "attr", None) or getattr(node, "arg", None) or "")
    own = {"_at_epoch_end", "_before_steps", "_replace"}
    return {name for name in names - own if re.fullmatch(r"_[a-z]\w+", name)}


def test_every_private_keras_name_still_exists():
    folders = ("backend", "layers", "models", "optimizers", "trainers", "metrics", "ops")
    files = [path for folder in folders for path in (KERAS / folder).rglob("*.py")]
    words = set(re.findall(r"\b_\w+", "".join(path.read_text("utf-8") for path in files)))
    if OLD_KERAS:
        words.add("_initialize_ddp")  # It is for the PyTorch backend, which needs Keras 3.16.
    assert len(private_names()) > 20
    assert not private_names() - words, f"Keras {keras.__version__} has moved these names."


def test_keras_still_shows_a_model_its_data_before_the_first_step():
    from keras_extgrad.compat import keras as private

    class Watcher(private.Model):
        def call(self, x):
            return net(x)

        def _before_steps(self, iterator, batch, build):
            raise InterruptedError

    net, model = mlp(1), Watcher()
    model.compile("sgd", "mse")
    for method in (model.fit, model.evaluate, model.train_on_batch, model.test_on_batch):
        with pytest.raises(InterruptedError):
            method(normal(2, 3), normal(2, 1))


@pytest.mark.parametrize(
    ("pattern", "homes"),
    [
        (r"keras\.src", {"compat"}),
        (
            r"^\s*(import|from) (tensorflow|jax)\b|(config|backend)\.backend\(\)",
            {"backend", "__init__.py"},
        ),
    ],
)
def test_only_one_place_knows(pattern, homes):
    found = {
        path.relative_to(PACKAGE).parts[0]
        for path in PACKAGE.rglob("*.py")
        if re.search(pattern, path.read_text(), re.MULTILINE)
    }
    assert found == homes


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
