"""Counts the steps of DP-SGD, and asks the `dp-accounting` library what privacy they spend."""

import functools
import math
from typing import Any

import keras
import numpy as np

from keras_extgrad import backend, private

ACCOUNTANTS = ("pld", "rdp")


class Account:
    """A hook's secret and its counts, which Keras neither tracks nor saves.

    The counts are no weights, since putting earlier weights back returns no privacy.

    Attributes:
        key: Decides the noise, together with the number of steps.
        counts: The steps that were taken on drawn batches, and all others.
        examples: The size of the dataset, or 0 while it is not known.
        batches: The number of batches that were drawn.
    """

    counts: Any = None

    def __init__(self, secret: int) -> None:
        self._secret, self.examples, self.batches = secret, 0, 0
        self.key = np.random.SeedSequence(secret, spawn_key=[0]).generate_state(4)

    def build(self) -> None:
        options = {"trainable": False, "aggregation": "only_first_replica"}
        if self.counts is None:
            with private.isolated(), backend.devices.for_seeds():
                self.counts = keras.Variable("zeros", (2,), "int32", name="steps", **options)

    def steps(self) -> list[int]:
        return [0, 0] if self.counts is None else self.counts.numpy().tolist()

    def draw(self) -> np.random.Generator:
        self.batches += 1
        return np.random.default_rng(np.random.SeedSequence(self._secret, spawn_key=[self.batches]))

    def resume(self, steps: list[int], batches: int) -> None:
        self.build()
        self.counts.assign(np.maximum(self.steps(), steps))
        self.batches = max(self.batches, batches)


def library() -> Any:
    try:
        import dp_accounting
    except ImportError as error:
        raise ImportError(
            'Privacy accounting needs dp-accounting. In a clone, run `pip install ".[privacy]"`.'
        ) from error
    return dp_accounting


@functools.lru_cache(maxsize=64)
def epsilon(rate: float, multiplier: float, steps: int, delta: float, accountant: str) -> float:
    """For datasets that differ by adding or removing one example."""
    if not steps or not multiplier:
        return math.inf if steps else 0.0
    if accountant == "pld":
        return float(_one_step(rate, multiplier).self_compose(steps).get_epsilon_for_delta(delta))
    dp = library()
    step = dp.PoissonSampledDpEvent(rate, dp.GaussianDpEvent(multiplier))
    return float(dp.rdp.RdpAccountant().compose(step, steps).get_epsilon(delta))


@functools.lru_cache(maxsize=2)
def _one_step(rate: float, multiplier: float) -> Any:
    """Its privacy loss distribution, which takes longer to make than to compose."""
    distributions = library().pld.privacy_loss_distribution
    return distributions.from_gaussian_mechanism(multiplier, sampling_prob=rate)


def multiplier_for(rate: float, steps: int, budget: float, delta: float, accountant: str) -> float:
    """The least noise multiplier, to a thousandth of itself, that keeps within `budget`."""

    def is_enough(multiplier: float) -> bool:
        return epsilon(rate, multiplier, steps, delta, accountant) <= budget

    # It comes from above in small steps, since PLD takes gigabytes for a multiplier near zero.
    high = 2.0
    while not is_enough(high):
        if (high := 2 * high) > 1e6:
            raise ValueError(f"No noise gets '{accountant}' down to epsilon={budget}. Allow more.")
    while is_enough(low := high / 1.5):
        high = low
    while high > 1.001 * low:
        middle = (low + high) / 2
        low, high = (low, middle) if is_enough(middle) else (middle, high)
    return high
