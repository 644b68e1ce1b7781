"""Names a tensor that is no layer's output."""

import contextlib
import inspect
import weakref
from typing import Any

import keras

from keras_extgrad import backend
from keras_extgrad.compat import keras as private
from keras_extgrad.core import interception
from keras_extgrad.values import tensors
from keras_extgrad.values.types import Nested

# The subscribers that a tap may belong to even where none of their layers is being called.
subscribers = weakref.WeakSet[Any]()


@backend.compiler.plain
def tap(tensor: Nested, name: str) -> Any:
    """Makes `tensor` a site called `name`, and returns it. Use the result in its place.

    It works in a `call` method, in `compute_loss` and while building a functional model, and does
    nothing unless a hook is at the site.
    """
    if not isinstance(name, str):
        raise TypeError(f"A tap's name must be a string, but got {name!r}: `tap(tensor, name)`.")
    if tensors.is_symbolic(tensor):
        return Tap(name)(tensor)
    with contextlib.ExitStack() as stack:
        if subscribers and private.call_in_progress()[0] is None and not private.symbolic():
            inside, owner = [observer.owner for observer in interception.observers()], _caller()
            for subscriber in sorted(
                set(subscribers).difference(inside), key=lambda subscriber: subscriber.serial
            ):
                stack.enter_context(subscriber.enter_tap(name, owner))
        return interception.visit(("tap", name), tensor, interception.observers())


def _caller() -> keras.Layer | None:
    """The layer or model in whose method this runs, such as `compute_loss` or `train_step`."""
    frame = inspect.currentframe()
    while frame is not None and not isinstance(frame.f_locals.get("self"), keras.Layer):
        frame = frame.f_back
    return frame and frame.f_locals["self"]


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
