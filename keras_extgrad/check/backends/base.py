"""Lets the backend's own variables be checked like Keras's."""

from typing import Any

import keras


class Variables:
    def as_variable(self, value: Any) -> keras.Variable | None:
        """A Keras variable that shares the value of one of the backend's own, if that is one."""
        return None
