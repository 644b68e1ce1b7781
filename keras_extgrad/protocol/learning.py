"""Tells the weights that a hook has made, and which train, from those that it only refers to."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras

from keras_extgrad.compat import keras as private

# The name scope in which a hook makes its variables. Only a path tells where a variable was made.
SCOPE = "extgrad_hook"


@contextlib.contextmanager
def making(hook: Any) -> Iterator[None]:
    """A context that notes which variables `hook` makes, itself or in its layers."""
    private.forget_place(hook)
    try:
        with keras.name_scope(SCOPE, override_parent=""):
            yield
    finally:
        for variable in hook.variables if private.is_initialized(hook) else ():
            if variable.path.startswith(f"{SCOPE}/"):
                hook._made.add(id(variable))
                private.set_path(variable, variable.path.removeprefix(f"{SCOPE}/"))


def has_unbuilt_layers(hook: keras.Layer) -> bool:
    return not all(layer.built for layer in private.sublayers(hook, recursive=True))


def layers_of(hook: Any) -> list[keras.Layer]:
    """The layers that `hook` has made, as far as their weights tell."""
    layers, handed = private.sublayers(hook, recursive=True), _handed(hook)
    return [x for x in layers if x.weights and set(map(id, x.weights)) <= hook._made - handed]


def _handed(hook: Any) -> set[int]:
    given = keras.tree.flatten([hook._arguments.named, hook._arguments.positional])
    return {id(w) for layer in given if isinstance(layer, keras.Layer) for w in layer.weights}


def made_by(hook: Any) -> list[keras.Variable]:
    """The trainable weights that `hook` has made, less those of any layer that it was handed."""
    made = [weight for weight in hook.trainable_weights if id(weight) in hook._made]
    handed = _handed(hook) if made else set()
    return [weight for weight in made if id(weight) not in handed]
