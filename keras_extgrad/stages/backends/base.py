"""Puts a stage's weights on its device, on a backend that can place them."""

import keras


class Placing:
    def find_device(self, name: str) -> str:
        """The backend's own name for a device that a stage can have. Raises if there is none."""
        raise ValueError(
            f"A stage cannot have a device ({name!r}) on the {keras.config.backend()} backend. "
            "Leave out the device, or use TensorFlow or PyTorch. `recompute` works on every "
            "backend."
        )

    def check_placeable(self, subject: str) -> None:
        """Raises if the code being run or traced could not keep to a device."""

    def device_of(self, variable: keras.Variable) -> str | None:
        """Its device as `find_device` would name it, or `None` if the variable has no value yet."""
        raise NotImplementedError

    def move(self, variable: keras.Variable, device: str | None) -> None:
        """Makes `variable` anew on `device`. Nothing may have been traced with it."""
        raise NotImplementedError
