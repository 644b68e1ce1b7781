"""Lets an error in a step reach the user as it is, past the runtime that wraps it."""

import collections
import contextlib
import functools
import uuid
from collections.abc import Callable, Iterator
from typing import Any

# Runtimes keep only an error's text, so the text carries a tag that leads back to the error.
_recent: collections.deque[tuple[str, Exception]] = collections.deque(maxlen=16)


class Overwritten(ValueError):
    """A tensor of the forward pass was read after it had been changed in place."""


def at_step(message: str, step: Any) -> str:
    return f"{message} This was step {step}, counting from 0."


def remembering(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def wrapper(*args: Any) -> Any:
        try:
            return function(*args)
        except Exception as error:
            tag = f"[host call {uuid.uuid4().hex[:8]}]"
            _recent.append((tag, error))
            raise RuntimeError(f"{type(error).__name__}: {error} {tag}") from error

    return wrapper


@contextlib.contextmanager
def as_raised() -> Iterator[None]:
    try:
        yield
    except Exception as wrapped:
        for entry in tuple(_recent):
            if entry[0] in str(wrapped):
                _recent.remove(entry)
                raise entry[1] from entry[1].__cause__
        raise
