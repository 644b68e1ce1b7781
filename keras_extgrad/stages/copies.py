"""Copies a model, so that the copy's variables can go to other devices."""

from typing import Any

import keras

from keras_extgrad.compat import keras as private

_WAY_OUT = "Fix that, or wrap the model's parts in `Stage` before they are built."


def copy_of(graph: keras.Model) -> keras.Model:
    """A functional model like `graph`, with its values. Layers without variables are shared."""
    originals = list({id(layer): layer for layer in _stateful_layers(graph)}.values())
    copies = dict(zip(map(id, originals), _remade(originals), strict=True))

    def copy(layer: Any) -> Any:
        if id(layer) not in copies and _is_plain_graph(layer):
            copies[id(layer)] = keras.models.clone_model(layer, clone_function=copy)
        return copies.get(id(layer), layer)

    result = copy(graph)
    parts = [private.sublayers(model, recursive=True) for model in (graph, result)]
    parts = [[part for part in found if _is_state_holder(part)] for found in parts]
    if len(parts[0]) != len(parts[1]) or _shapes(graph) != _shapes(result):
        raise ValueError(
            f"`partition` copies a model to put it on devices, but the copy of '{graph.name}' has "
            f"{len(result.variables)} variables for its {len(graph.variables)}, or other shapes. A "
            f"layer's config probably loses a weight that it shares with another. {_WAY_OUT}"
        )
    for source, target in zip(*parts, strict=True):
        target.name = source.name  # Keras numbers the layers that a subclass makes.
        if target.trainable != source.trainable:
            target.trainable = source.trainable
    for source, target in zip(graph.variables, result.variables, strict=True):
        target.trainable = source.trainable
        target.regularizer, target.constraint = source.regularizer, source.constraint
    copy_values(graph, result)
    return result


def copy_values(source: keras.Model, target: keras.Model) -> None:
    """Copies the weights and the random state."""
    if _shapes(source) != _shapes(target):
        ours, theirs = _shapes(source), _shapes(target)
        raise ValueError(
            f"Model '{target.name}' cannot take these weights: the shapes of its {len(theirs)} "
            f"variables are {theirs[:8]}..., and those of the {len(ours)} here are {ours[:8]}.... "
            "Pass the model that was partitioned."
        )
    for given, variable in zip(source.variables, target.variables, strict=True):
        if given is not variable:
            variable.assign(given.value)
    for layer in private.sublayers(target, recursive=True):
        if isinstance(layer, keras.layers.Normalization):
            layer.finalize_state()  # It keeps its statistics as tensors too.


def _shapes(model: keras.Model) -> list[tuple[int, ...]]:
    return [tuple(variable.shape) for variable in model.variables]


def _is_state_holder(layer: keras.Layer) -> bool:
    return bool(layer.variables)


def _is_plain_graph(layer: Any) -> bool:
    return private.functional(layer) is not None and type(layer).__module__.startswith("keras.")


def _stateful_layers(model: keras.Model) -> list[keras.Layer]:
    found = []
    for layer in filter(_is_state_holder, model.layers):
        found += _stateful_layers(layer) if _is_plain_graph(layer) else [layer]
    return found


def _remade(layers: list[keras.Layer]) -> list[keras.Layer]:
    """Makes the layers anew from their configs, together, so that one may refer to another."""
    parts = [part for top in layers for part in (top, *private.sublayers(top, recursive=True))]
    # The model's own classes and functions need not be registered.
    held = [value for part in parts for value in (part, *vars(part).values()) if callable(value)]
    known = [value if hasattr(value, "__name__") else type(value) for value in held]
    own = [item for item in known if not str(item.__module__).startswith("keras.")]
    names = {keras.saving.get_registered_name(item): item for item in own}
    try:
        with private.sharing_objects():
            configs = keras.saving.serialize_keras_object(layers)
            return keras.saving.deserialize_keras_object(configs, names, safe_mode=False)
    except (NotImplementedError, TypeError, ValueError) as error:
        raise ValueError(
            "`partition` copies a model to put it on devices, but a layer cannot be made from its "
            f"config: {error}\n{_WAY_OUT}"
        ) from error
