"""The code objects by which a framework's function is recognised on the call stack."""

import inspect
from collections.abc import Callable
from types import CodeType
from typing import Any


def of(*functions: Callable[..., Any]) -> frozenset[CodeType]:
    """The code of each function itself, and not that of its decorators, which others share."""
    return frozenset(inspect.unwrap(function).__code__ for function in functions)


def inside(decorator: Callable[..., Any]) -> frozenset[CodeType]:
    """The code of the functions that `decorator` defines, one of which it returns."""
    constants = inspect.unwrap(decorator).__code__.co_consts
    return frozenset(constant for constant in constants if isinstance(constant, CodeType))
