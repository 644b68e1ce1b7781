"""The logs and callbacks of hooked models that another model's step trains."""

import collections
from typing import Any

import keras

from keras_extgrad.compat import keras as private
from keras_extgrad.model.binding import Binding


def bindings(model: keras.Model) -> list[tuple[str, Binding]]:
    """That of `model` and of each hooked model in it, with a prefix for its logs.

    The prefix is empty, unless another of these models has a hook of the same name.
    """
    layers = private.sublayers(model, recursive=True)
    inner = [vars(layer)["_binding"] for layer in layers if "_binding" in vars(layer)]
    found = [vars(model)["_binding"], *(binding for binding in inner if binding.hooks)]
    uses = collections.Counter(name for one in found for name in {hook.name for hook in one.hooks})

    def prefix(binding: Binding) -> str:
        clashes = binding is not found[0] and any(uses[hook.name] > 1 for hook in binding.hooks)
        return f"{binding.model.name}/" if clashes else ""

    return [(prefix(binding), binding) for binding in found]


def epoch_logs(model: keras.Model) -> dict[str, Any]:
    found = ((prefix, binding.epoch_logs()) for prefix, binding in bindings(model))
    return {prefix + key: value for prefix, logs in found for key, value in logs.items()}


def is_quiet(found: list[tuple[str, Binding]], key: str) -> bool:
    return any(key.removeprefix(prefix) in binding.logs.quiet for prefix, binding in found)


class Callbacks(keras.callbacks.CallbackList):
    """Shows the callbacks of a submodel's hooks that model, and its logs under their own keys."""

    def __init__(self, prefix: str, binding: Binding) -> None:
        own = [callback for hook in binding.hooks for callback in hook.callbacks()]
        super().__init__(own, model=binding.model)
        self._prefix = prefix

    def set_model(self, model: keras.Model) -> None:
        if getattr(self, "_prefix", None) is None:
            super().set_model(model)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        own = {
            k.removeprefix(self._prefix): logs.pop(k) for k in [*logs] if k.startswith(self._prefix)
        }
        for callback in self.callbacks:
            callback.on_epoch_end(epoch, own)
        logs.update({self._prefix + key: value for key, value in own.items()})
