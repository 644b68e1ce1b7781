"""Arguments that count something."""

import numbers
from typing import Any


def check_counts(**counts: Any) -> None:
    for name, count in counts.items():
        if not isinstance(count, numbers.Integral) or isinstance(count, bool) or int(count) < 1:
            raise ValueError(f"`{name}` must be a whole number from 1, but is {count!r}.")
