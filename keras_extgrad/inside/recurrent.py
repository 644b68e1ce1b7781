"""Lets hooks act at each time step of a recurrent layer's cell.

Keras's own loop runs, with its masks and its direction. Two things are changed for a layer that
has a hook inside: it takes no fused kernel, which would never call the cell, and no observer sees
the trial calls with which Keras finds shapes.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import keras

from keras_extgrad import backend
from keras_extgrad.compat import keras as private
from keras_extgrad.compat import patches
from keras_extgrad.core import active, interception, survey
from keras_extgrad.inside import loops
from keras_extgrad.protocol.sites import SIDES, Key
from keras_extgrad.values import state
from keras_extgrad.values.types import Nested, Tensor


def _is_watched(layer: keras.Layer) -> bool:
    passes = active.all_current()
    is_hooked = any(
        any(map(one.wants, _sites_in(layer, one.plan.hookset.outline))) for one in passes
    )
    return is_hooked or survey.current() is not None


def _sites_in(layer: keras.Layer, outline: survey.Outline) -> Iterable[Key]:
    if id(layer) in outline.inside:
        return outline.inside[id(layer)]
    parts = private.sublayers(layer, recursive=True)  # No survey has reached it.
    return [(side, id(part)) for part in parts for side in SIDES]


def _without_cudnn(layer: keras.Layer) -> dict[str, bool]:
    """What to swap to keep `layer` from its fused kernel. Only `LSTM` and `GRU` have one."""
    return {"use_cudnn": False} if hasattr(layer, "use_cudnn") else {}


@patches.wrapper_for("rnn")
def _observable(call: Callable[..., Nested]) -> Callable[..., Nested]:
    @functools.wraps(call)
    def wrapper(layer: keras.layers.RNN, *args: Any, **kwargs: Any) -> Nested:
        if not _is_watched(layer):
            return call(layer, *args, **kwargs)
        loop = functools.partial(_loop, layer, layer.inner_loop)
        changes = private.swapped(layer, inner_loop=loop, **_without_cudnn(layer))
        with changes, interception.changed(muted=True):
            return call(layer, *args, **kwargs)

    return wrapper


@patches.wrapper_for("bidirectional")
def _unfused(call: Callable[..., Nested]) -> Callable[..., Nested]:
    @functools.wraps(call)
    def wrapper(layer: keras.layers.Bidirectional, *args: Any, **kwargs: Any) -> Nested:
        halves = (layer.forward_layer, layer.backward_layer) if _is_watched(layer) else ()
        with contextlib.ExitStack() as stack:
            for half in halves:
                stack.enter_context(private.swapped(half, **_without_cudnn(half)))
            return call(layer, *args, **kwargs)

    return wrapper


@backend.compiler.plain
def _loop(
    layer: keras.layers.RNN,
    inner_loop: Callable[..., Nested],
    sequences: Tensor,
    initial_state: Sequence[Nested],
    mask: Tensor,
    training: bool = False,
) -> Nested:
    """Stands in for the layer's `inner_loop`. Observers are muted until the cell is called."""
    cell = layer.cell
    takes_training = isinstance(cell, keras.Layer) and private.takes_training(cell)
    step = functools.partial(cell, **{"training": training} if takes_training else {})

    def observed(inputs: Nested, states: Nested) -> Nested:
        with interception.changed(muted=False):
            return step(inputs, states)

    def run(inputs: Nested, turn: Callable[[Nested, Nested], Nested], plain: Any = step) -> Nested:
        calls: list[bool] = []

        def adapter(inputs: Nested, states: Nested) -> Nested:
            calls.append(backend.compiler.tries_cells and not layer.unroll and not calls)
            return (plain if calls[-1] else turn)(inputs, states)

        with private.swapped(layer, cell=adapter):
            result = inner_loop(inputs, initial_state, mask=mask, training=training)
        if not is_compiled and calls.count(False) != sequences.shape[1]:
            raise ValueError(
                f"Layer '{layer.name}' called its cell {calls.count(False)} times for "
                f"{sequences.shape[1]} time steps, so a hook inside cannot tell which step it is "
                "at. Put the hook on the layer itself, or leave `inner_loop` as Keras has it."
            )
        return result

    is_compiled = backend.compiler.traces_loops() and not layer.unroll
    with interception.changed(muted=False):
        surveyor, passes = survey.current(), active.all_current()
    if surveyor is not None:
        with surveyor.gathering(surveyor.outline.in_cells), state.Scope():
            observed(sequences[:, 0], tuple(initial_state))
        return inner_loop(sequences, initial_state, mask=mask, training=training)
    if not is_compiled:
        return run(sequences, observed)
    return loops.run(layer, passes, sequences, initial_state, step, run)
