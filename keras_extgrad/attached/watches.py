"""Tells a hook that weights which it has trained were trained without it."""

import contextlib
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import keras

from keras_extgrad import backend
from keras_extgrad.attached.attachment import among, changed
from keras_extgrad.compat import keras as private
from keras_extgrad.protocol.hook import GradientHook


class Watch:
    """Notes any optimizer that updates some weights outside the updates of their hook.

    A compiled step is seen when it is traced, so Keras's functions from before are made anew.

    Attributes:
        weights: The weights, by their `id`.
        bypassed: The path of the first that was updated so, or `None`.
        checked: The models whose training function was made while the watch was on.
    """

    def __init__(self) -> None:
        self.weights: dict[int, keras.Variable] = {}
        self.bypassed: str | None = None
        self.checked = weakref.WeakSet[keras.Model]()


_watches = weakref.WeakKeyDictionary[GradientHook, Watch]()
# The hooks of the updates in progress. A strategy runs an update in another thread than its caller.
_updating: list[Sequence[GradientHook]] = []


def watch(hook: GradientHook, weights: Iterable[keras.Variable]) -> None:
    """Watches `weights` too, for as long as `hook` lives."""
    if (found := _watches.get(hook)) is None:
        found = _watches[hook] = Watch()
        weights = [*weights, *(w for model in hook._settings.models for w in model.weights)]
        changed()
    found.weights.update((id(weight), weight) for weight in weights)


def bypassed(hook: GradientHook) -> str | None:
    """The path of a watched weight that an optimizer has updated without `hook`, if any."""
    return found.bypassed if (found := _watches.get(hook)) else None


def are_any() -> bool:
    return bool(_watches)


@contextlib.contextmanager
def updating(hooks: Sequence[GradientHook]) -> Iterator[None]:
    """The context of an update that runs `hooks`."""
    _updating.append(hooks)
    try:
        yield
    finally:
        _updating.remove(hooks)


@backend.compiler.opaque
def note_update(optimizer: Any, gradients: Any, weights: Any = None) -> None:
    """`optimizer` is about to update `weights`, or else those that it was built for."""
    present = {id(hook) for hooks in _updating for hook in hooks}
    for found in [one for hook, one in _watches.items() if id(hook) not in present]:
        weights = private.optimized_variables(optimizer) if weights is None else weights
        moved = [w for w, g in zip(weights, gradients, strict=False) if g is not None]
        for weight in among(moved, list(found.weights.values())).values():
            found.bypassed = found.bypassed or weight.path


def unchecked(model: keras.Model) -> list[Watch]:
    """The watches on weights of `model` that its training function may have been made before."""
    return [
        found
        for hook, found in _watches.items()
        if model not in (*found.checked, *hook._settings.models, *hook._settings.steppers)
        and any(id(weight) in found.weights for weight in model.weights)
    ]
