"""The `seed` argument of the hooks that draw random numbers."""

import numbers
import random
from typing import Any

import keras

from keras_extgrad import backend
from keras_extgrad.protocol.hook import GradientHook


def checked_seed(seed: Any, hook: GradientHook) -> int:
    """`seed`, or for `None` one that `keras.utils.set_random_seed` decides."""
    if seed is None:
        return random.randrange(2**31)
    if not isinstance(seed, numbers.Integral) or not 0 <= int(seed) < 2**31:
        raise ValueError(
            f"`seed` of hook '{hook.name}' must be an integer from 0 to 2**31 - 1, but is {seed!r}."
        )
    return int(seed)


def seed_weight(seed: int, hook: GradientHook) -> keras.Variable:
    """As state, a seed that was drawn at random reaches a weights file too."""
    with backend.devices.for_seeds():
        return hook.add_weight((), keras.initializers.Constant(seed), "int", name="seed")
