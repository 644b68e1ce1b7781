"""Noise from a long secret, and a view of the operations in a step."""

import abc
from collections.abc import Callable
from typing import Any

import numpy as np

from keras_extgrad.values.types import Tensor, Tensors


class Privacy(abc.ABC):
    # Takes a `flow.tracker.Tracker`, and gives the `Reader` that reports to it.
    reader: Callable[[Any], Any]

    @abc.abstractmethod
    def with_noise(
        self, values: Tensors, stddev: Tensor, key: np.ndarray, count: Tensor
    ) -> Tensors:
        """Adds normal noise, which four 32-bit words and an integer decide, to dense tensors.

        A seed of `keras.random` has 32 bits, which anyone could try out one by one.
        """
