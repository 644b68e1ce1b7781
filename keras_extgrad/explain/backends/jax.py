"""Guides `jax.nn.relu` and `jax.nn.relu6`."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from keras_extgrad.compat import patches

from . import base
from .base import Relus as Relus


@patches.wrapper_for("custom_jvp")
def _guided(call: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(call)
    def wrapper(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        output, guide = call(function, *args, **kwargs), base.guide.get()
        is_relu = function is jax.nn.relu or function is jax.nn.relu6
        return guide.output(output) if is_relu and guide is not None else output

    return wrapper
