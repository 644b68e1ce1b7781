"""Names a tensor that is no layer's output."""

from typing import Any

import keras

from keras_extgrad import backend, private
from keras_extgrad.step import interception
from keras_extgrad.values import tensors
from keras_extgrad.values.types import Nested


@backend.compiler.plain
def tap(tensor: Nested, name: str) -> Nested:
    """Makes `tensor` a site called `name`, and returns it. Use the result in its place.

    It works in a `call` method and while building a functional model, and does nothing unless a
    hook is at the site.
    """
    if not isinstance(name, str):
        raise TypeError(f"A tap's name must be a string, but got {name!r}: `tap(tensor, name)`.")
    if tensors.is_symbolic(tensor):
        return Tap(name)(tensor)
    return interception.visit(("tap", name), tensor, interception.observers())


@keras.saving.register_keras_serializable("keras_extgrad")
class Tap(keras.Layer):
    """Stands for `tap` in the graph of a functional model."""

    in_site_paths = False

    def __init__(self, site: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.site = site
        self.supports_masking = True
        private.pass_inputs_through(self)

    def call(self, inputs: Nested) -> Nested:
        return tap(inputs, self.site)
