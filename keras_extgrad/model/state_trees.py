"""A model's state as nested dicts by the variables' paths, which is what Orbax checkpoints hold.

Keras's own tree needs paths that are unique, and that are the same when the model is made again. It
passes over any other in silence. But a Sequential model's paths change on loading, and so do the
names that Keras makes up. So one more entry has the order of the variables, what it takes to
build the hooks, and what hooks and layers save besides variables.
"""

import io
import json
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from keras_extgrad.compat import keras as private
from keras_extgrad.model import saving, slots
from keras_extgrad.protocol.hook import GradientHook, Participant
from keras_extgrad.values import state, tensors

_TRAINED, _OTHERS = "trainable_variables", "non_trainable_variables"
_OPTIMIZER, _METRICS = "optimizer_variables", "metrics_variables"
_NOTES, _SPECS = "extgrad_notes", "specs"


def get(model: Any, value_format: str) -> dict[str, Any]:
    if value_format not in ("backend_tensor", "numpy_array"):
        raise ValueError(
            f"`value_format` is {value_format!r}. Use 'backend_tensor' or 'numpy_array'."
        )
    tree: dict[str, Any] = {}
    notes: dict[str, Any] = {
        f"{index}/{key}": v for index, part in _savers(model) for key, v in _extras(part)
    }
    notes[_SPECS] = np.array(json.dumps(saving.get_specs(model)))
    for group, variables in _groups(model).items():
        tree[group], notes[group] = {}, np.array([*variables], str)
        for key, variable in variables.items():
            *folders, name = key.split("/")
            branch = tree[group]
            for folder in folders:
                branch = branch.setdefault(folder, {})
            branch[name] = variable.numpy() if value_format == "numpy_array" else variable.value
    np.savez(file := io.BytesIO(), **notes)
    tree[_OTHERS][_NOTES] = np.frombuffer(file.getvalue(), np.uint8)
    return tree


def load(model: Any, tree: dict[str, Any]) -> None:
    """Assigns all of `tree`, or raises and assigns nothing."""
    given = {group: dict(_leaves(part)) for group, part in tree.items()}
    if unknown := given.keys() - (known := [_TRAINED, _OTHERS, _OPTIMIZER, _METRICS]):
        raise ValueError(f"The state tree has the keys {sorted(unknown)}. Use {known}.")
    stored = given.get(_OTHERS, {}).pop(_NOTES, None)
    notes = {} if stored is None else dict(np.load(io.BytesIO(tensors.to_numpy(stored).tobytes())))
    if specs := json.loads(str(notes.get(_SPECS, "null"))):
        saving.build_from_specs(model, specs)
    if given.get(_OPTIMIZER) and model.built:
        slots.build_optimizer(model)
    groups = _groups(model)
    for index, part in _savers(model):
        # An older tree has these among its variables. The hook decides what to make of them.
        for variable in _own_affairs(part):
            if (value := given.get(_OTHERS, {}).pop(variable.path, None)) is not None:
                notes.setdefault(f"{index}/{variable.name}", tensors.to_numpy(value))
    pairs = [
        pair
        for group, values in given.items()
        for pair in _matched(model, group, values, groups[group], list(notes.get(group, ())))
    ]
    for variable, value in pairs:
        variable.assign(value)
    for index, part in _savers(model):
        start = f"{index}/"
        if extras := {k.removeprefix(start): v for k, v in notes.items() if k.startswith(start)}:
            part.load_own_variables({k: v for k, v in _saved(part).items() if k.isdigit()} | extras)


def _matched(
    model: Any,
    group: str,
    values: dict[str, Any],
    variables: dict[str, keras.Variable],
    order: list[str],
) -> Iterator[tuple[keras.Variable, Any]]:
    if (
        values.keys() != variables.keys()
        and len(order) == len(variables)
        and set(order) >= {*values}
    ):
        variables = dict(zip(order, variables.values(), strict=True))
    # Metrics start anew in each epoch, and as in Keras, a model without an optimizer needs none.
    is_needed = group != _METRICS and (group != _OPTIMIZER or model.compiled)
    settings = {variable.path for variable in _settings(model)}
    for key, value in values.items():
        if key in variables and tuple(np.shape(value)) == tuple(variables[key].shape):
            yield variables[key], value
        elif is_needed and key not in settings:
            shapes = {name: tuple(variable.shape) for name, variable in variables.items()}
            raise ValueError(
                f"The state tree has '{key}' of shape {tuple(np.shape(value))} in its {group}, but "
                f"model '{model.name}' has {shapes}. Build and compile the model, with its hooks, "
                "as the saved one was, or leave that entry out."
            )


def _groups(model: Any) -> dict[str, dict[str, keras.Variable]]:
    """The variables of each group by their paths, which get a number if they are taken."""
    kept = [variable for hook in model._all_hooks() for variable in _own_affairs(hook)]
    left_out = set(map(id, [*_settings(model), *kept, *model._borrowed_variables()]))
    groups = {
        _TRAINED: model.trainable_variables,
        _OTHERS: [v for v in model.non_trainable_variables if id(v) not in left_out],
        _OPTIMIZER: getattr(getattr(model, "optimizer", None), "variables", []),
        _METRICS: model.metrics_variables,
    }
    return {group: state.by_path(variables) for group, variables in groups.items()}


def _settings(model: Any) -> list[keras.Variable]:
    """As in a weights file, they are no state: they stay what the hook was given."""
    return [variable for hook in model._all_hooks() for variable in hook._settings.variables]


def _own_affairs(part: keras.Layer) -> list[keras.Variable]:
    """Variables that a hook lists for its steps only, and saves and loads in a way of its own."""
    if not isinstance(part, GradientHook):
        return []
    usual = set(map(id, GradientHook.variables.fget(part)))  # type: ignore[attr-defined]
    return [variable for variable in part.variables if id(variable) not in usual]


def _savers(model: Any) -> Iterator[tuple[int, keras.Layer]]:
    parts = *model._all_hooks(), *private.sublayers(model, recursive=True)
    return enumerate(part for part in parts if isinstance(part, Participant))


def _saved(part: keras.Layer) -> dict[str, Any]:
    store: dict[str, Any] = {}
    part.save_own_variables(store)
    return store


def _extras(part: keras.Layer) -> list[tuple[str, np.ndarray]]:
    """What a layer saves besides its variables, which are numbered."""
    return [(key, np.asarray(value)) for key, value in _saved(part).items() if not key.isdigit()]


def _leaves(tree: dict[str, Any], start: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        yield from (
            _leaves(value, f"{start}{key}/") if isinstance(value, dict) else [(start + key, value)]
        )
