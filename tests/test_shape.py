"""The budgets that keep the core small: what one step enters, and which file may know what."""

import ast
import graphlib
import json
import subprocess
import sys
from pathlib import Path

import pytest

import keras_extgrad
from tests.support import BACKEND

PACKAGE = Path(keras_extgrad.__file__).parent
TREES = {
    path.relative_to(PACKAGE).with_suffix("").parts: ast.parse(path.read_text())
    for path in sorted(PACKAGE.rglob("*.py"))
}

# From the bottom up, as in docs/architecture.md. Each imports only itself and the rows above it.
LAYERS = [
    *("__init__", "compat", "pytorch", "plotting", "values", "backend", "autodiff", "host"),
    "differences",
    *("versions", "protocol", "watch", "core", "inside", "batch", "derivatives", "attached"),
    *(
        "per_example",
        "model",
        "hooks",
        "layers",
        "stages",
        "check",
        "explain",
        "curvature",
        "privacy",
        "split",
    ),
]

ONE_STEP = """
import json, sys
import keras, numpy as np
import keras_extgrad as kx

dense = [keras.layers.Dense(64, "relu", name=name) for name in "abc"]
net = keras.Sequential([keras.Input((64,)), *dense, keras.layers.Dense(10)])
model = kx.ExtGradModel(net, hooks=kx.Scale(0.5, at="a"))
model.compile("adam", "mse")
calls = []

def note(frame, event, _):
    if event == "call" and frame.f_code.co_filename.startswith(kx.__path__[0]):
        calls.append((frame.f_code.co_filename, frame.f_code.co_qualname))

class ThirdStep(keras.callbacks.Callback):
    def on_train_batch_begin(self, batch, logs=None):
        sys.setprofile(note if batch == 2 else None)

    def on_train_batch_end(self, batch, logs=None):
        sys.setprofile(None)

model.fit(np.ones((128, 64), "f4"), np.ones((128, 10), "f4"), callbacks=[ThirdStep()], verbose=0)
print(json.dumps(calls))
"""


@pytest.mark.skipif(BACKEND != "torch", reason="Only PyTorch runs a step's Python every time.")
def test_an_eager_step_with_one_hook_enters_little():
    # In a new process, since other tests leave patches in place that this step does not ask for.
    done = subprocess.run([sys.executable, "-c", ONE_STEP], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    calls = json.loads(done.stdout.splitlines()[-1])
    files = {file for file, _ in calls}
    classes = {(file, name.split(".")[0]) for file, name in calls if name.lstrip("_")[0].isupper()}
    assert "Scale.on_gradient" in [name for _, name in calls]
    assert len(files) <= 20, sorted(files)
    assert len(classes) <= 18, sorted(classes)
    assert len(calls) <= 250


def imports_of(module):
    """The package's modules that `module` imports, also in a function or only for its types."""

    def found(parts):
        return next((key for key in (parts, (*parts, "__init__")) if key in TREES), None)

    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.Import):
            names = [alias.name.split(".") for alias in node.names]
            yield from (found((*name[1:],)) for name in names if name[0] == PACKAGE.name)
        elif isinstance(node, ast.ImportFrom):
            named = node.module.split(".") if node.module else []
            if node.level or named[0] == PACKAGE.name:
                start = (*module[: -node.level], *named) if node.level else (*named[1:],)
                yield from (found((*start, alias.name)) or found(start) for alias in node.names)


@pytest.mark.once
def test_no_import_runs_upward():
    upward = [
        f"{'/'.join(module)} imports {'/'.join(other)}"
        for module in TREES
        for other in imports_of(module)
        if LAYERS.index(other[0]) > LAYERS.index(module[0])
    ]
    assert not upward, "\n".join(upward)


@pytest.mark.once
def test_no_imports_run_in_a_circle():
    graph = {module: set(imports_of(module)) for module in TREES}
    assert ("core", "forward") in graph["core", "backward"]
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(TREES)


@pytest.mark.once
def test_at_most_two_files_outside_the_backends_and_batch_ask_about_replicas():
    # That is `backend.replicas`, and the number of replicas of a `Part`.
    asking = {
        "/".join(module)
        for module, tree in TREES.items()
        if any(
            isinstance(node, ast.Attribute) and node.attr == "replicas" for node in ast.walk(tree)
        )
    }
    assert "batch/replicas" in asking
    outside = {name for name in asking if not name.startswith(("backend/", "batch/"))}
    assert len(outside) <= 2, sorted(outside)
