"""Makes the function of one of Keras's loops anew, for a step with hooks in it."""

from collections.abc import Callable, Sequence
from typing import Any

import keras

from keras_extgrad import backend
from keras_extgrad.compat import keras as private
from keras_extgrad.protocol.hook import GradientHook, Participant, supports_jit


def remake(
    model: keras.Model,
    phase: str,
    make: Callable[[], Any],
    step: Callable[..., Any],
    parts: Sequence[Participant],
) -> Callable[..., Any]:
    """The function that Keras's `make` gives for `step`, whose hooks and layers are `parts`."""
    with private.swapped(model, **{f"{phase}_step": step}):
        make()
    function, uses_host = getattr(model, f"{phase}_function"), any(p.uses_host for p in parts)
    return backend.training.guard(model, function, uses_host=uses_host)


def beyond_xla(parts: Sequence[Participant]) -> list[Participant]:
    """Those of the hooks and layers that keep a step from being compiled with `jit_compile`."""
    calls_host = backend.compiler.jit_calls_host
    return [
        part
        for part in parts
        if (part.uses_host and not calls_host)
        or (isinstance(part, GradientHook) and not supports_jit(part))
    ]
