"""Adds a version to what `tf.function` tells its traces apart by."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from keras_extgrad.compat import patches
from keras_extgrad.compat import tensorflow as private_tf

_version: list[Hashable] = [None]
_variant = contextvars.ContextVar[Hashable]("variant", default=None)


def set_version(version: Hashable) -> None:
    if version:
        patches.make("attach")
    _version[0] = version


@contextlib.contextmanager
def in_variant(variant: Hashable) -> Iterator[None]:
    patches.make("attach")
    token = _variant.set(variant)
    try:
        yield
    finally:
        _variant.reset(token)


@patches.wrapper_for("trace_context")
def _with_version(make: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(make)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        found, version = make(*args, **kwargs), _version[0]
        if not version and _variant.get() is None:
            return found
        return private_tf.extended_trace_context(found, (version, _variant.get()))

    return wrapper
