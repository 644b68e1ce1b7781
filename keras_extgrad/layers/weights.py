"""The names by which a backward pass and a `gradcheck` report refer to weights."""

from collections.abc import Mapping
from typing import Any

import keras

from keras_extgrad.compat import keras as private
from keras_extgrad.values import tensors


def named(layer: keras.Layer) -> dict[str, keras.Variable]:
    """Names each weight by the attribute that holds it, or else by its own name.

    A weight of a sublayer is `"<sublayer>/<weight>"`, and the sublayer is named the same way.
    """
    attributes = {
        id(getattr(layer, name, None)): name
        for name in dir(layer)
        if not name.startswith("_") and not hasattr(type(layer), name)
    }
    names: dict[int, str] = {}
    for part in private.sublayers(layer):
        for name, weight in named(part).items():
            names.setdefault(id(weight), f"{attributes.get(id(part), part.name)}/{name}")
    found: dict[str, keras.Variable] = {}
    for index, weight in enumerate(layer.weights):
        name = attributes.get(id(weight)) or names.get(id(weight), weight.name)
        found[f"{name}_{index}" if name in found else name] = weight
    return found


def match(
    gradients: Mapping[str, Any], weights: Mapping[str, keras.Variable], who: str
) -> dict[str, Any]:
    """Returns a gradient for each weight, or `None` for a frozen one that was given none.

    Args:
        gradients: By a name in `weights`, or by the name that the weight was made with.
        weights: What `named` returned.
        who: Names the backward pass in an error.
    """
    given = {}
    for key, gradient in gradients.items():
        found = [key] if key in weights else [n for n, w in weights.items() if w.name == key]
        if len(found) != 1 or found[0] in given:
            known = {name: tuple(weight.shape) for name, weight in weights.items()}
            raise ValueError(
                f"{who} returned a gradient for {key!r}, {tensors.describe(gradient)}, but that is "
                f"not the name of one more weight. The names and shapes are {known}."
            )
        given[found[0]] = gradient
    for name, weight in weights.items():
        if weight.trainable and given.get(name) is None:
            raise ValueError(
                f"{who} returned no gradient for the trainable weight '{name}', of shape "
                f"{tuple(weight.shape)}, only for {[n for n in given if n != name]}. Add it to the "
                "dict, or make the weight with `trainable=False`."
            )
    return {
        name: tensors.match(
            given.get(name), weight, f"{who} returned a gradient for '{name}' that", optional=True
        )
        for name, weight in weights.items()
    }
