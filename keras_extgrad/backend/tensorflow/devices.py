"""Runs operations on a named device."""

import contextlib
from contextlib import AbstractContextManager
from typing import Any

import tensorflow as tf

from .. import interface


class Devices(interface.Devices):
    def on(self, name: str | None) -> AbstractContextManager[Any]:
        return contextlib.nullcontext() if name is None else tf.device(name)
