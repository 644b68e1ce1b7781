"""Asks the `dp-accounting` library what privacy the steps of DP-SGD spend."""

import collections
import functools
import math
from typing import Any, NamedTuple

import numpy as np

ACCOUNTANTS = ("pld", "rdp")


class Entry(NamedTuple):
    """Some steps, with each example's chance to be in a batch, and their noise multiplier."""

    rate: float
    multiplier: float
    steps: int


def library() -> Any:
    try:
        import dp_accounting
    except ImportError as error:
        raise ImportError(
            'Privacy accounting needs dp-accounting. In a clone, run `pip install ".[privacy]"`.'
        ) from error
    return dp_accounting


@functools.lru_cache(maxsize=64)
def epsilon(entries: tuple[Entry, ...], delta: float, accountant: str) -> float:
    """For datasets that differ by adding or removing one example."""
    steps = collections.Counter[tuple[float, float]]()
    for rate, multiplier, count in entries:
        steps[rate, multiplier] += count
    merged = tuple(Entry(*kind, count) for kind, count in steps.items())
    if not merged or not all(entry.multiplier for entry in merged):
        return math.inf if merged else 0.0
    if accountant == "pld":
        return float(_distribution(merged).get_epsilon_for_delta(delta))
    rdp = library().rdp
    orders = rdp.RdpAccountant().orders
    total = sum(entry.steps * _divergences(entry.rate, entry.multiplier) for entry in merged)
    return float(rdp.compute_epsilon(orders, total, delta)[0])


@functools.lru_cache(maxsize=4096)
def _divergences(rate: float, multiplier: float) -> np.ndarray:
    """The Rényi divergences of one step."""
    dp = library()
    step = dp.PoissonSampledDpEvent(rate, dp.GaussianDpEvent(multiplier))
    return dp.rdp.RdpAccountant().compose(step).rdp


# The last composition of all entries but one. Under a schedule, each epoch's list extends it.
_composed: dict[tuple[tuple[Entry, ...], float], Any] = {}


def _distribution(entries: tuple[Entry, ...]) -> Any:
    """The privacy loss distribution of all the steps."""
    # Its grid decides the time that each entry takes. With many, it is a tenth of the typical loss
    # of a step, about rate / multiplier, at which epsilon comes out a few thousandths too high.
    least = min(entry.rate / entry.multiplier for entry in entries)
    grid = next((g for g in (1e-3, 3e-4) if len(entries) > 8 and g <= least / 10), 1e-4)
    done, total = 0, None
    for (start, earlier_grid), found in list(_composed.items()):
        if earlier_grid == grid and entries[:-1][: len(start)] == start:
            done, total = len(start), found
    for place, (rate, multiplier, steps) in enumerate(entries[done:], done):
        if place == len(entries) - 1 and total is not None:
            _composed.clear()
            _composed[entries[:-1], grid] = total
        own = _one_step(rate, multiplier, grid).self_compose(steps)
        total = own if total is None else total.compose(own)
    return total


@functools.lru_cache(maxsize=2)
def _one_step(rate: float, multiplier: float, grid: float) -> Any:
    """Its privacy loss distribution, which takes longer to make than to compose."""
    return library().pld.privacy_loss_distribution.from_gaussian_mechanism(
        multiplier, sampling_prob=rate, value_discretization_interval=grid
    )


def multiplier_for(rate: float, steps: int, budget: float, delta: float, accountant: str) -> float:
    """The least noise multiplier, to a thousandth of itself, that keeps within `budget`."""

    def is_enough(multiplier: float) -> bool:
        return epsilon((Entry(rate, multiplier, steps),), delta, accountant) <= budget

    # It comes from above in small steps, since PLD takes gigabytes for a multiplier near zero.
    # Each is rounded, so that the float32 which a step notes stands for the same number.
    high = 2.0
    while not is_enough(high):
        if (high := 2 * high) > 1e6:
            raise ValueError(f"No noise gets '{accountant}' down to epsilon={budget}. Allow more.")
    while is_enough(low := float(f"{high / 1.5:.6g}")):
        high = low
    while high > 1.001 * low:
        middle = float(f"{(low + high) / 2:.6g}")
        low, high = (low, middle) if is_enough(middle) else (middle, high)
    return high
