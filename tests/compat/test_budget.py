"""Only `compat/` uses private names of the frameworks, and all that it offers has a test."""

import ast
import re
from pathlib import Path

import keras
import pytest

import keras_extgrad
from tests.compat.private_names import Checker, is_private

PACKAGE = Path(keras_extgrad.__file__).parent
SOURCES = {path.relative_to(PACKAGE): path.read_text() for path in sorted(PACKAGE.rglob("*.py"))}

pytestmark = pytest.mark.once


@pytest.fixture(scope="module")
def attributes():
    import torch

    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    objects = {
        "Layer": keras.Layer(),
        "Model": model,
        "Variable": model.weights[0],
        "Optimizer": model.optimizer,
        "Loss": keras.losses.MeanSquaredError(),
        "Metric": keras.metrics.Mean(),
        "Callback": keras.callbacks.Callback(),
        "PyDataset": keras.utils.PyDataset(),
        "Module": torch.nn.Module(),
        "Tensor": torch.zeros(()),
    }
    found = {name: set(filter(is_private, dir(value))) for name, value in objects.items()}
    # On the PyTorch backend, a layer is a module.
    return found | {name: found[name] | found["Module"] for name in ("Layer", "Model")}


def test_no_file_outside_compat_uses_a_private_name_of_a_framework(attributes):
    outside = {path: text for path, text in SOURCES.items() if path.parts[0] != "compat"}
    # Of `compat`, only `Model` adds names of the package's own.
    hooks = "class Model:\n    _before_steps = _at_epoch_end = None"
    checker = Checker([*outside.values(), hooks], attributes)
    found = [
        f"{path}:{line}: {name}"
        for path, text in outside.items()
        for line, name in checker.offences(text)
    ]
    assert not found, "Move these to compat/, or rename our own:\n" + "\n".join(found)


OWN = """
class Notes:
    _limit = 3

    def __init__(self):
        self._notes, self._version, self._losses = [], 0, []
        vars(self).update(_hidden=True)
"""


@pytest.mark.parametrize(
    "source",
    [
        "import keras.src.backend",
        "from keras import src",
        "import keras\nkeras.src.backend.name_scope",
        "from tensorflow.python.eager import record",
        "import tensorflow as tf\ntf.__internal__.get_name_scope()",
        "from jax._src import core",
        "from torch.utils._python_dispatch import TorchDispatchMode",
        "from torch.utils.checkpoint import _checkpoint_hook",
        "importlib.import_module('jax._src.core')",
        "import torch\ntorch.autograd._notes",
        "operation._set_attr('a', 1)",
        "operation._unheard_of = 1",
        "tensor._version",
        "getattr(layer, '_softmax', None)",
        "NAME = '_softmax'\nhasattr(layer, NAME)",
        "operator.attrgetter('cell._softmax')",
        "vars(layer)['_softmax']",
        "vars(layer)['_losses'] = []",
        "'_softmax' in layer.__dict__",
        "vars(layer).get('_softmax')",
        "private.swapped(layer, _softmax=None)",
        "private.swapped(layer, **{'_softmax': None})",
        "class A(keras.Layer):\n    def f(self):\n        self._losses = []",
        "class A(keras.Model): ...\nclass B(A):\n    def _flatten_layers(self): ...",
    ],
)
def test_the_check_finds(source, attributes):
    assert Checker([OWN, source], attributes).offences(source)


@pytest.mark.parametrize(
    "source",
    [
        OWN,
        "notes._notes, notes._limit, getattr(notes, '_hidden'), row._replace(a=1)",
        "private.swapped(notes, _notes=[])",
        "vars(layer).get('_extgrad_mark')",
        "name.endswith('_mask')",
        "import jax.extend\nfrom jax.interpreters import ad\njax.__version__",
        "from . import _helper",
    ],
)
def test_the_check_allows(source, attributes):
    assert not Checker([OWN], attributes).offences(source)


def test_only_the_backends_and_compat_know_which_framework_runs():
    pattern = r"^\s*(import|from) (tensorflow|jax)\b|(config|backend)\.backend\(\)"
    found = {path for path, text in SOURCES.items() if re.search(pattern, text, re.M)}
    outside = {path.parts[0] for path in found if path.parent.name != "backends"}
    assert outside == {"backend", "compat", "__init__.py"}


@pytest.mark.parametrize("name", ["jax", "tensorflow", "torch"])
def test_a_feature_reaches_a_backend_only_from_its_module_for_that_backend(name):
    own = f"from keras_extgrad\\.backend\\.{name}\\b|from \\.{name} import"
    for path, text in SOURCES.items():
        if path.parent.name == "backends" and re.search(rf"^(import|from) {name}\b", text, re.M):
            assert path.stem.startswith(name), path
        if path.parts[0] != "backend" and re.search(own, text):
            assert path.parent.name == "backends" and path.stem.startswith(name), path


def test_importing_compat_loads_no_framework():
    [docstring] = ast.parse(SOURCES[Path("compat/__init__.py")]).body
    assert isinstance(docstring.value, ast.Constant)


def defined_in(statements):
    for node in statements:
        if isinstance(node, ast.With | ast.If | ast.Try):
            yield from defined_in(node.body)
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            yield from (target.id for target in targets if isinstance(target, ast.Name))


@pytest.mark.parametrize("module", ["jax", "keras", "tensorflow", "torch"])
def test_each_name_of_a_compat_module_is_used_by_its_tests(module):
    offered = set(defined_in(ast.parse(SOURCES[Path(f"compat/{module}.py")]).body))
    tests = ast.parse(Path(__file__).with_name(f"test_{module}.py").read_text())
    attributes = [node for node in ast.walk(tests) if isinstance(node, ast.Attribute)]
    used = {node.attr for node in attributes if getattr(node.value, "id", None) == "private"}
    untested = {name for name in offered - used if not name.startswith("_")}
    assert not untested, f"Use these in tests/compat/test_{module}.py, as the package does."
