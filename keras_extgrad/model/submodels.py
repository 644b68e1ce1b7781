"""The logs and callbacks of hooked models that another model's step trains."""

import collections
from typing import Any

import keras

from keras_extgrad.compat import keras as private
from keras_extgrad.model.lists import Lists
from keras_extgrad.protocol.hook import GradientHook


def with_prefixes(model: Lists) -> list[tuple[str, Lists]]:
    """`model` and each hooked model in it, with a prefix for its logs.

    The prefix is empty, unless another of these models has a hook of the same name.
    """
    layers = private.sublayers(model, recursive=True)
    found = [model, *(one for one in layers if isinstance(one, Lists) and one._hooks_now)]
    uses = collections.Counter(name for one in found for name in {h.name for h in one._hooks_now})

    def prefix(one: Lists) -> str:
        clashes = one is not model and any(uses[hook.name] > 1 for hook in one._hooks_now)
        return f"{one.name}/" if clashes else ""

    return [(prefix(one), one) for one in found]


def hooks(model: Lists) -> list[GradientHook]:
    """Those of `model` and of the models in it."""
    return [hook for _, one in with_prefixes(model) for hook in one._hooks_now]


def epoch_logs(model: Lists) -> dict[str, Any]:
    """What all those have logged in training, by whichever way they were run."""
    logs: dict[str, Any] = {}
    for prefix, one in with_prefixes(model):
        attachment = one._runtime.attachment
        own = {} if attachment is None else attachment.logs.read()
        logs |= {prefix + k: v for k, v in (own | one._runtime.logs.means("train")).items()}
    return logs


def reset_logs(model: Lists) -> None:
    for _, one in with_prefixes(model):
        one._runtime.logs.metric.reset_state()
        if one._runtime.attachment is not None:
            one._runtime.attachment.logs.reset()


def is_quiet(found: list[tuple[str, Lists]], key: str) -> bool:
    return any(key.removeprefix(prefix) in one._runtime.logs.quiet for prefix, one in found)


class Callbacks(keras.callbacks.CallbackList):
    """Shows the callbacks of a submodel's hooks that model, and its logs under their own keys."""

    def __init__(self, prefix: str, model: Lists) -> None:
        own = [callback for hook in model._hooks_now for callback in hook.callbacks()]
        super().__init__(own, model=model)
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
