"""Lets a `tf.Variable` be checked."""

from typing import Any

import keras
import tensorflow as tf

from keras_extgrad.compat import keras as private

from . import base


class Variables(base.Variables):
    def as_variable(self, value: Any) -> keras.Variable | None:
        if not isinstance(value, tf.Variable):
            return None
        return private.variable_around(value, value.name.partition(":")[0].rpartition("/")[2])
