"""Lets hooks act inside `keras.remat` and `RematScope`.

A backend's own recomputation repeats a function where no observer is at work, or traces it apart.
So in a pass that has a hook inside one, each such function runs as a recomputed stage.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import keras

from keras_extgrad import backend
from keras_extgrad.compat import patches
from keras_extgrad.core import active, interception, survey
from keras_extgrad.inside import segments
from keras_extgrad.values.types import Nested


@patches.wrapper_for("remat")
def _hookable(remat: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(remat)
    def wrapper(function: Callable[..., Nested]) -> Callable[..., Nested]:
        native = remat(function)

        @backend.compiler.plain
        @functools.wraps(function, updated=())
        def rematerialized(*args: Any, **kwargs: Any) -> Nested:
            if (surveyor := survey.current()) is not None:
                with surveyor.gathering(surveyor.outline.in_remat):
                    return function(*args, **kwargs)
            hooked = [
                one
                for one in active.all_current()
                if one.plan.sites & one.plan.hookset.outline.in_remat
            ]
            if not hooked:
                # JAX would find the function's last trace, with the weights of another pass.
                anew = remat(functools.partial(function)) if interception.observers() else native
                return anew(*args, **kwargs)
            owner = _layer_of(function) or hooked[-1].model
            return segments.run(
                owner,
                lambda given: function(*given[0], **given[1]),
                (args, kwargs),
                device=None,
                recompute=True,
                training=hooked[-1].training,
            )

        return rematerialized

    return wrapper


def _layer_of(function: Callable[..., Nested]) -> keras.Layer | None:
    if isinstance(function, keras.Layer):
        return function
    holder = getattr(inspect.unwrap(function), "__self__", None)
    return holder if isinstance(holder, keras.Layer) else None
