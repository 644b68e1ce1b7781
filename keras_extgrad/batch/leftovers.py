"""Keeps a loss of the whole batch from reading a tensor that one part has left in an attribute."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
from keras import ops

from keras_extgrad.compat import keras as private
from keras_extgrad.core.plan import Plan
from keras_extgrad.protocol.gathering import Missing
from keras_extgrad.values import structure
from keras_extgrad.values.types import Tensors


class Leftovers:
    """Is made ahead of the forward pass."""

    def __init__(self, plan: Plan) -> None:
        layers = plan.model, *plan.layers, *plan.hooks
        self._holders = [layer for layer in layers if not private.is_stock(type(layer))]
        self._before = self._tensors()  # Holding them keeps their `id`s from being reused.

    def _tensors(self) -> dict[tuple[int, str], Tensors]:
        return {
            (place, name): found
            for place, holder in enumerate(self._holders)
            for name, value in vars(holder).items()
            if not name.startswith(private.TENSOR_BOOKKEEPING) and (found := _tensors_in(value))
        }

    @contextlib.contextmanager
    def hidden(self) -> Iterator[None]:
        """A context in which using such an attribute raises, unless it is assigned first."""
        known = {id(tensor) for found in self._before.values() for tensor in found}
        with contextlib.ExitStack() as stack:
            for (place, name), found in self._tensors().items():
                if not known.issuperset(map(id, found)):
                    holder = self._holders[place]
                    stack.enter_context(private.swapped(holder, **{name: _missing(holder, name)}))
            yield


def _tensors_in(value: Any) -> Tensors:
    return list(filter(ops.is_tensor, structure.flatten(value)[0]))


def _missing(holder: keras.Layer, name: str) -> Missing:
    return Missing(
        f"The loss reads `{name}` of '{holder.name}', where the forward pass has left a tensor of "
        "one micro-batch or replica, but the loss is that of the whole batch. Return the tensor as "
        "an output, pass it to `add_loss`, or give the model `whole_batch=False`."
    )
