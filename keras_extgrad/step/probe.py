"""Finds out, without training anything, which sites a model calls and what they carry."""

import dataclasses
from collections.abc import Callable
from typing import Any

import keras

from keras_extgrad import backend, private
from keras_extgrad.protocol import sites
from keras_extgrad.protocol.sites import MODEL_OUTPUT, Key
from keras_extgrad.step import interception
from keras_extgrad.values import structure, tensors
from keras_extgrad.values.types import Nested, Tensor

# What an open dimension is tried as. Sizes that follow it differ between the two trials.
_TRIAL_SIZES = (32, 64)


@dataclasses.dataclass(frozen=True)
class Survey:
    """What one forward pass in training mode has shown of a model.

    Attributes:
        activations: The first activation at each site, as `keras.KerasTensor`s, in call order.
        in_loops: The sites that were called inside compiled control flow.
        at_output: The sites whose activation is the model's output itself.
    """

    model: keras.Model
    activations: dict[Key, Nested]
    in_loops: set[Key]
    at_output: set[Key]

    def catalog(self) -> sites.Catalog:
        keys = (*self.activations, *self.in_loops)
        return sites.Catalog(self.model, tuple(str(name) for kind, name in keys if kind == "tap"))

    def names(self) -> dict[str, Key]:
        """The sites that a hook can sit at, in the order in which they are first reached."""
        catalog = self.catalog()
        paths = catalog.paths()
        # A cell's loop is compiled on some backends only, and the list is the same on all.
        for layer in private.sublayers(self.model, recursive=True):
            if isinstance(layer, keras.layers.RNN) and not layer.unroll:
                for inner in private.sublayers(layer, recursive=True):
                    paths.pop(id(inner), None)
        names: dict[Key, str] = {("output", layer_id): path for layer_id, path in paths.items()}
        names.update({("tap", name): name for name in catalog.taps})
        return {names[k]: k for k in self.activations if k in names and not self.obstacle(k)}

    def check(self, key: Key, name: str, subject: str) -> None:
        if obstacle := self.obstacle(key):
            raise ValueError(f"{subject} is at '{name}', which {obstacle}")

    def obstacle(self, key: Key) -> str | None:
        """Why no hook can sit at a site, and what to do instead."""
        if key in self.in_loops:
            return (
                "is called inside compiled control flow, such as a recurrent layer's loop. Use "
                "the layer that holds the loop, or unroll it (`unroll=True`)."
            )
        if key not in self.activations:
            return (
                f"model '{self.model.name}' never calls. For an Input, use `input_of(next_layer)`; "
                "for a layer inside a wrapper such as TimeDistributed, use the wrapper. "
                "`model.sites()` lists the names that work."
            )
        for part in keras.tree.flatten(self.activations[key]):
            if not structure.is_tensor(part) and structure.flatten(part)[0]:
                return (
                    f"carries a {type(part).__name__}, but hooks take tensors in lists, tuples "
                    "and dicts. Name the tensor inside it with `tap`."
                )
        leaves = structure.flatten(self.activations[key])[0]
        if not any(map(tensors.is_float, leaves)):
            return (
                f"carries {' and '.join(leaf.dtype for leaf in leaves) or 'no'} values, but only "
                "floating-point values have a gradient, not integers. Use a later site."
            )
        return None


class _Surveyor(interception.Observer):
    def __init__(self, model: keras.Model) -> None:
        super().__init__(model)
        self.activations: dict[Key, Nested] = {}
        self.in_loops: set[Key] = set()

    def wants(self, key: Key) -> bool:
        return True

    def visit(self, key: Key, activation: Nested) -> Nested:
        if self.in_control_flow:
            self.in_loops.add(key)
        elif key not in self.activations:
            self.activations[key] = tensors.read(activation)
        return activation


def survey(model: keras.Model, call: Callable[[Nested, bool], Nested], inputs: Nested) -> Survey:
    """Runs `call(x, training=True)` on the specification `inputs`, which also builds the model."""
    in_loops: set[Key] = set()
    at_output: set[Key] = set()

    def activations(x: Nested) -> dict[Key, Nested]:
        surveyor = _Surveyor(model)
        with surveyor.observing():
            call(x, True)
        found = surveyor.activations
        ids = {key: list(map(id, structure.flatten(value)[0])) for key, value in found.items()}
        at_output.update(key for key in ids if ids[key] == ids.get(MODEL_OUTPUT))
        in_loops.update(surveyor.in_loops)
        return found

    return Survey(model, output_spec(activations, inputs), in_loops, at_output)


def output_spec(function: Callable[[Nested], Nested], inputs: Nested) -> Nested:
    """The specification of `function(x)`, for any `x` that fits `inputs`. No variable changes.

    The function is traced where it can be. One that needs sizes or values is run on zeros.
    """
    outer = private.stateless_scope()
    specs, skeleton = structure.flatten(inputs)
    trials: list[tuple[list[keras.KerasTensor], structure.Skeleton]] = []

    def trial(*leaves: Tensor) -> list[Any]:
        scope = backend.autodiff.scope()
        scope.parent = outer
        with scope:
            x = structure.unflatten(skeleton, map(backend.values.from_dense, leaves, specs))
            results, nesting = structure.flatten(function(x))
        trials.append((list(map(tensors.spec_of, results)), nesting))
        return []

    with private.isolated(), backend.autodiff.random_state()():
        try:
            with keras.StatelessScope(initialize_variables=False):
                _trace_or_run(trial, specs)
        finally:
            # Leaving a scope gives the new variables their values, which no trace may hold.
            with backend.compiler.outside_trace(), keras.StatelessScope():
                pass
    nesting = trials[-1][1]
    columns = zip(*(found for found, same in trials if same == nesting), strict=True)
    return structure.unflatten(nesting, [_common(column) for column in columns])


def _trace_or_run(trial: Callable[..., Any], specs: list[keras.KerasTensor]) -> None:
    try:
        private.compute_output_spec(trial, *specs)
    except Exception:
        is_open = any(None in spec.shape for spec in specs)
        with backend.compiler.outside_trace(), private.SymbolicScope():
            for size in _TRIAL_SIZES if is_open else _TRIAL_SIZES[:1]:
                trial(*(_zeros(spec, size) for spec in specs))


def _zeros(spec: keras.KerasTensor, size: int) -> Tensor:
    shape = [n or (size if axis else size // 16) for axis, n in enumerate(spec.shape)]
    return keras.ops.zeros(shape, spec.dtype)


def _common(specs: tuple[keras.KerasTensor, ...]) -> keras.KerasTensor:
    sizes = zip(*(spec.shape for spec in specs), strict=False)
    return tensors.reshaped(specs[0], tuple(n[0] if len(set(n)) == 1 else None for n in sizes))
