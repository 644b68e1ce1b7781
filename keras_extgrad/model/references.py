"""Saves a layer or a weight of the model that a hook was given as its place, and not as a copy."""

import collections
import contextlib
import contextvars
import copy
from collections.abc import Iterator
from typing import Any

import keras

from keras_extgrad.compat import keras as private
from keras_extgrad.protocol.catalog import Catalog

_MARK = "shared_object_id"
_model = contextvars.ContextVar[keras.Model]("model")


@keras.saving.register_keras_serializable("keras_extgrad")
class Reference:
    """Stands for a part of the model in a hook's config, and loads as that part.

    Args:
        address: The way down to a layer. It is empty for the wrapped model.
        weight: The place of a weight among that layer's own, or `None` for the layer.
    """

    def __init__(self, address: Any, weight: int | None = None) -> None:
        self.address, self.weight = list(address), weight

    def get_config(self) -> dict[str, Any]:
        return dict(vars(self))

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        model = _model.get()
        for part, reference in _parts(model):
            if vars(reference) == config:
                return part
        raise ValueError(
            f"A hook of model '{model.name}' was given a layer or a weight of it, at {config}, "
            "which the model does not have until it is built. Make it in the model's `__init__`, "
            "or make the model and its hooks in code and call `load_weights`."
        )


def _parts(model: Any) -> Iterator[tuple[Any, Reference]]:
    entries = [((), model.wrapped or model), *(entry[1:] for entry in Catalog(model).entries)]
    for address, layer in entries:
        yield layer, Reference(address)
        for place, weight in enumerate(private.own_variables(layer)):
            yield weight, Reference(address, place)


@contextlib.contextmanager
def saving(model: Any) -> Iterator[None]:
    """A context in which the hooks' arguments have references for the parts of `model`."""
    known = {id(part): reference for part, reference in _parts(model)}

    def replaced(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: replaced(item) for key, item in value.items()}
        if isinstance(value, list) or type(value) is tuple:
            return (list if isinstance(value, list) else tuple)(map(replaced, value))
        return known.get(id(value), value)

    with contextlib.ExitStack() as stack:
        for arguments in (hook._arguments for hook in model.hooks):
            stack.enter_context(private.swapped(arguments, named=replaced(arguments.named)))
        yield


def has_parts(configs: list[Any]) -> bool:
    """Whether the configs of some hooks may stand for a part of the model."""
    names = [config.get("registered_name") for config in _objects(configs)]
    return "keras_extgrad>Reference" in names or bool(_shared_with_model(configs))


def _objects(config: Any) -> Iterator[dict[str, Any]]:
    """The config of each object inside `config`."""
    if isinstance(config, dict) and isinstance(config.get("config"), dict):
        yield config
    items = config.values() if isinstance(config, dict) else config
    for item in items if isinstance(config, dict | list | tuple) else ():
        yield from _objects(item)


def _shared_with_model(configs: list[Any]) -> list[dict[str, Any]]:
    """Keras marks an object as shared from its second config on. These had their first before."""
    groups = _by_label(configs)
    return [one for group in groups if all(_MARK in one for one in group) for one in group]


def _mark_first_configs(configs: list[Any]) -> None:
    """Makes an object that several hooks were given, such as a teacher, load as one."""
    for group in _by_label(configs):
        if len(group) > 1 and all(_MARK in one for one in group[1:]):
            group[0].setdefault(_MARK, group[1][_MARK])


def _by_label(configs: list[Any]) -> list[list[dict[str, Any]]]:
    groups = collections.defaultdict(list)
    for config in _objects(configs):
        groups[_label(config)].append(config)
    return list(groups.values())


def _label(config: dict[str, Any]) -> tuple[str, str]:
    return str(config.get("class_name")), str(config["config"].get("name"))


def load_hooks(configs: list[Any], model: Any = None) -> list[Any]:
    """The hooks of those configs, with the parts of `model` that they were given, if any."""
    configs = copy.deepcopy(configs if model is None else _from_format_1(configs, model))
    _mark_first_configs(configs)
    token = _model.set(model)
    try:
        return keras.saving.deserialize_keras_object(configs)
    finally:
        _model.reset(token)


def _from_format_1(configs: list[Any], model: Any) -> list[Any]:
    """Puts references where a file of format 1 has a copy of a layer's config.

    Keras has marked such a config as shared, unless the layer is one that a subclass makes itself.
    A subclass that also makes its hooks has just given them the same layers again.
    """
    parts = [(part, ref) for part, ref in _parts(model) if isinstance(part, keras.Layer)]
    known = {id(part): keras.saving.serialize_keras_object(ref) for part, ref in parts}
    shared = _shared_with_model(configs)

    def replaced(config: Any, own: Any) -> Any:
        if isinstance(config, list):
            items = own if isinstance(own, list | tuple) else ()
            return [replaced(c, items[i] if i < len(items) else None) for i, c in enumerate(config)]
        if not isinstance(config, dict):
            return config
        if "class_name" not in config:
            named = own if isinstance(own, dict) else {}
            return {key: replaced(value, named.get(key)) for key, value in config.items()}
        if id(own) in known and type(own).__name__ == config["class_name"]:
            return known[id(own)]
        if config not in shared:
            return config
        found = {id(p) for p, _ in parts if (type(p).__name__, p.name) == _label(config)}
        return known[found.pop()] if len(found) == 1 else config

    given = [hook._arguments.named for hook in model.hooks] + [None] * len(configs)
    pairs = zip(configs, given, strict=False)
    return [{**config, "config": replaced(config["config"], own)} for config, own in pairs]
