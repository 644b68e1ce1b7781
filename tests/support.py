"""The backend under test, and what it supports."""

import re
from importlib import metadata
from pathlib import Path

import keras

BACKEND = keras.config.backend()
OLD_KERAS = keras.__version__.startswith("3.15.")
OLD_TENSORFLOW = BACKEND != "torch" and int(metadata.version("tensorflow").split(".")[1]) < 22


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
