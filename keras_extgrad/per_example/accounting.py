"""The privacy that steps of DP-SGD spend, as the `dp-accounting` library computes it."""

import functools
import math
from typing import Any

ACCOUNTANTS = ("pld", "rdp")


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
    return float(
        _accountant(accountant).compose(_event(rate, multiplier, steps)).get_epsilon(delta)
    )


def multiplier_for(rate: float, steps: int, budget: float, delta: float, accountant: str) -> float:
    """The least noise multiplier, to a thousandth, with which the steps keep within `budget`."""
    dp = library()
    return float(
        dp.calibrate_dp_mechanism(
            functools.partial(_accountant, accountant),
            lambda multiplier: _event(rate, multiplier, steps),
            budget,
            delta,
            _bracket(rate, steps, budget, delta, accountant),
            tol=1e-3,
        )
    )


def _bracket(rate: float, steps: int, budget: float, delta: float, accountant: str) -> Any:
    """Comes from above, since PLD takes minutes and gigabytes for a multiplier near zero."""
    high = 2.0
    while epsilon(rate, high, steps, delta, accountant) > budget:
        high *= 2
    low = high / 1.5
    while epsilon(rate, low, steps, delta, accountant) <= budget:
        high, low = low, low / 1.5
    return library().ExplicitBracketInterval(low, high)


def _accountant(name: str) -> Any:
    return library().pld.PLDAccountant() if name == "pld" else library().rdp.RdpAccountant()


def _event(rate: float, multiplier: float, steps: int) -> Any:
    dp = library()
    step = dp.PoissonSampledDpEvent(rate, dp.GaussianDpEvent(multiplier))
    return dp.SelfComposedDpEvent(step, steps)
