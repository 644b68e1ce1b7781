"""A device for each stage, on a backend that can place them."""

import contextlib
from contextlib import AbstractContextManager
from typing import Any

import keras


class Devices:
    def find(self, name: str) -> str:
        """The backend's own name for a device that a stage can have. Raises if there is none."""
        raise ValueError(
            f"A stage cannot have a device ({name!r}) on the {keras.config.backend()} backend. "
            "Leave out the device, or use the TensorFlow backend. `recompute` works on every "
            "backend."
        )

    def check_placeable(self, subject: str) -> None:
        """Raises if the code being run or traced could not keep to a device."""

    def of(self, variable: keras.Variable) -> str | None:
        """Its device as `find` would name it, or `None` if the variable has no value yet."""
        raise NotImplementedError

    def move(self, variable: keras.Variable, device: str | None) -> None:
        """Makes `variable` anew on `device`. Nothing may have been traced with it."""
        raise NotImplementedError

    def on(self, name: str | None) -> AbstractContextManager[Any]:
        """A context in which operations run on this device, unless it is `None`."""
        return contextlib.nullcontext() if name is None else keras.device(name)
