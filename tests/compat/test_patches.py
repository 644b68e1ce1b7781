"""Nothing is patched until it is needed, and each patch is harmless and can be undone."""

import json
import os
import re
import subprocess
import sys
import types
from pathlib import Path

import pytest

from keras_extgrad.compat import patches
from tests.support import BACKEND

ROOT = Path(__file__).parents[2]
ONLY_ON = {
    "tensorflow": {"conv", "cudnn_derivative", "relu_derivative", "trace_context"},
    "jax": {"custom_jvp", "scan_transpose", "tensor_attributes"},
    "torch": {name for name, row in patches.TABLE.items() if row.trigger in ("device", "listener")},
}


@pytest.fixture(scope="module")
def report():
    command = [sys.executable, "-m", "tests.compat.life_cycle"]
    environment = {**os.environ, "KERAS_TORCH_DEVICE": "cpu"}
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env=environment)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout.splitlines()[-1])


def test_a_process_patches_late_changes_no_stock_result_and_undoes_everything(report):
    # It is one test, since tests may be dealt out to workers that would each start the process.
    assert report["changed by loading"] == []

    expected = {step: [] for step in report["made"]}
    elsewhere = set().union(*ONLY_ON.values()) - ONLY_ON[BACKEND]
    for name in sorted(patches.TABLE.keys() - elsewhere):
        trigger = patches.TABLE[name].trigger
        expected["attach" if trigger == "listener" else trigger].append(name)
    assert report["made"] == expected

    assert report["other results"] == []

    # All that has changed is in the table, because undoing the table leaves no change.
    assert len(report["changed by use"]) >= sum(map(len, expected.values()))
    assert report["changed after undo"] == []
    assert report["hooks act"] == [True, True]


@pytest.fixture
def row(monkeypatch):
    """Gives `patches` a table with one row, whose wrapper doubles a result."""

    def add(*places):
        for name, empty in {"_installers": {}, "_made": {}, "_settled": set()}.items():
            monkeypatch.setattr(patches, name, empty)
        monkeypatch.setattr(patches, "TABLE", {"row": patches.Patch("hook", lambda: places, "")})
        patches.make("hook")  # A module may load after its trigger has come once.
        patches.wrapper_for("row")(lambda function: lambda *args: 2 * function(*args))

    return add


@pytest.mark.once
def test_a_patch_is_made_once_and_leaves_no_trace(row):
    base = type("Base", (), {"one": lambda self: 1})
    derived, registry = type("Derived", (base,), {}), {"one": (one := lambda: 1)}
    row((derived, "one"), (registry, "one"))
    for _ in range(2):
        patches.make("model")
        assert not patches.made()
        patches.make("hook"), patches.make("hook")
        assert (base().one(), derived().one(), registry["one"]()) == (1, 2, 2)
        patches.undo()
        assert "one" not in vars(derived) and registry["one"] is one


@pytest.mark.once
def test_undoing_leaves_the_wrapper_of_other_code(row):
    owner = types.SimpleNamespace(one=lambda: 1)
    row((owner, "one"))
    patches.make("hook")
    owner.one = theirs = lambda ours=owner.one: ours()
    patches.undo("row")
    assert owner.one is theirs


@pytest.mark.once
def test_a_patch_without_a_row_is_refused():
    with pytest.raises(KeyError, match="no row in the table"):
        patches.wrapper_for("unlisted")


@pytest.mark.once
def test_the_manual_names_every_place_under_its_trigger():
    section = (ROOT / "docs/backends.md").read_text().partition("## What is patched")[2]
    rows = re.findall(r"^\|(.*?)\|(.*)\|$", section.partition("\n## ")[0], re.MULTILINE)
    openings = {
        "derivative": "The first derivative",
        "model": "The first `ExtGradModel`",
        "hook": "The first hook",
        "attach": "The first `attach`",
        "listener": "While",
        "device": "The first stage",
        "guide": "The first `explain.guided_backprop`",
    }
    # A private place goes by what it does.
    words = {
        "attention": "attention",
        "cudnn_derivative": "cuDNN",
        "optimizer_step": "`torch.optim`",
        "custom_jvp": "`custom_jvp`",
        "hard_sigmoid": "`hard_sigmoid`",
        "hard_silu": "`hard_silu`",
        "relu": "`activations.relu`",
        "relu_derivative": "`Relu6`",
        "scan_transpose": "`scan`",
        "tensor_attributes": "masks",
        "trace_context": "`tf.function`",
        "update_device": "update",
        "variable_device": "`tensor + variable`",
    }
    for name, patch in patches.TABLE.items():
        text = " ".join(what for when, what in rows if openings[patch.trigger] in when)
        for word in [words[name]] if name in words else [f"{key}`" for _, key in patch.places()]:
            assert word in text, f"docs/backends.md does not say when '{name}' is made."
