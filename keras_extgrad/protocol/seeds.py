"""Random numbers for hooks, which depend on their place in a run and change no state."""

import hashlib
from typing import Any

import keras
from keras import ops

from keras_extgrad import backend
from keras_extgrad.compat import keras as private
from keras_extgrad.values.types import Tensor


class Seeds(keras.random.SeedGenerator):
    """Computes each seed, where its base class would keep a counter in a variable."""

    def __init__(
        self, seed: Any, step: Any, place: tuple[Any, ...], part: Any, time: int | Tensor = 0
    ) -> None:
        self.parts = [ops.cast(ops.convert_to_tensor(n), "int32") for n in (seed, step, part, time)]
        self.place, self.draws = place, 0

    def next(self, ordered: bool = True) -> Any:
        self.draws += 1
        digest = hashlib.sha256(repr((self.place, self.draws)).encode()).digest()
        # PyTorch adds the two numbers, so neighbouring seeds must not stay neighbours.
        seed, step, part, time = self.parts
        stream = seed * 1_000_003 + time * 7_368_787 + part * 179_424_673
        stream += int.from_bytes(digest[:4], "big") >> 1
        with backend.devices.for_seeds():
            return ops.cast(ops.stack([stream, step]), private.seed_dtype())
