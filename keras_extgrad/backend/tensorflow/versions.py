"""Adds a version to what `tf.function` tells its traces apart by."""

import contextlib
import contextvars
import functools
from collections.abc import Hashable, Iterator
from typing import Any

from tensorflow.python.eager.polymorphic_function import function_context

_version: list[Hashable] = [None]
_variant = contextvars.ContextVar[Hashable]("variant", default=None)


def set_version(version: Hashable) -> None:
    _patch()
    _version[0] = version


@contextlib.contextmanager
def in_variant(variant: Hashable) -> Iterator[None]:
    token = _variant.set(variant)
    try:
        yield
    finally:
        _variant.reset(token)


@functools.cache
def _patch() -> None:
    make = function_context.make_function_context

    @functools.wraps(make)
    def with_version(*args: Any, **kwargs: Any) -> Any:
        found, version = make(*args, **kwargs), _version[0]
        return (
            found._replace(context=(found.context, version, _variant.get())) if version else found
        )

    function_context.make_function_context = with_version
