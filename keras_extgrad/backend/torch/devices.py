"""Runs operations on a named device."""

import contextlib
from contextlib import AbstractContextManager
from typing import Any

import keras
import torch

from keras_extgrad import pytorch
from keras_extgrad.compat import keras as private

from .. import interface


def by_name() -> dict[str, torch.device]:
    """The names are TensorFlow's, so that a saved model finds its devices on either backend."""
    return {"CPU:0": pytorch.CPU} | {f"GPU:{d.index}": d for d in pytorch.accelerators()}


class Devices(interface.Devices):
    derivatives_follow = True

    def on(self, name: str | None) -> AbstractContextManager[Any]:
        if name is None or (private.symbolic() and private.torch_device() == "meta"):
            return contextlib.nullcontext()
        return keras.device(str(by_name()[name]))

    def for_seeds(self) -> AbstractContextManager[Any]:
        return self.on("CPU:0")
