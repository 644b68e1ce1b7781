"""Arguments that count something, or switch it on."""

import numbers
from typing import Any


def check_counts(**counts: Any) -> None:
    for name, count in counts.items():
        if not isinstance(count, numbers.Integral) or isinstance(count, bool) or int(count) < 1:
            raise ValueError(f"`{name}` must be a whole number from 1, but is {count!r}.")


def check_flags(**flags: Any) -> None:
    """A list or a string would otherwise be read as `True`."""
    for name, flag in flags.items():
        if isinstance(flag, str | list | tuple | dict | set) or callable(flag):
            raise TypeError(f"`{name}` must be True or False, but is {flag!r}.")
