"""Keeps a stage's weights on the stage's device."""

import keras
import tensorflow as tf

from keras_extgrad.backend.tensorflow import graph
from keras_extgrad.compat import keras as private

from . import base


def _short(name: str) -> str:
    spec = tf.DeviceSpec.from_string(name)
    return f"{spec.device_type}:{spec.device_index or 0}"


class Placing(base.Placing):
    def find_device(self, name: str) -> str:
        present = [_short(found.name) for found in tf.config.list_logical_devices()]
        short = name.upper().rpartition("/")[2].removeprefix("DEVICE:")
        short = short if ":" in short else f"{short}:0"
        is_remote = "/job:" in name and "/job:localhost" not in name
        if short not in present or is_remote:
            raise ValueError(f"There is no device {name!r}. The devices present are {present}.")
        return short

    def check_placeable(self, subject: str) -> None:
        if tf.distribute.has_strategy():
            raise ValueError(
                f"{subject} has a device, but a `tf.distribute` strategy places every replica "
                "itself. Leave out the device, or the strategy."
            )
        if graph.under_xla():
            raise ValueError(
                f"{subject} has a device, but XLA compiles a whole function for one device. "
                "Use `jit_compile=False`, or leave out the device."
            )

    def device_of(self, variable: keras.Variable) -> str | None:
        value = private.stored_value(variable)
        return None if value is None else _short(value.device)

    def move(self, variable: keras.Variable, device: str | None) -> None:
        with tf.init_scope(), tf.device(device):
            private.store_anew(variable, tf.identity(private.stored_value(variable)))
