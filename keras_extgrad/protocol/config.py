"""Saves an object as the arguments that it was made with."""

import contextlib
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import keras

from keras_extgrad.compat import keras as private


class Arguments:
    """The arguments of one constructor call, by name. Keras does not track what this holds."""

    def __init__(self, cls: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.named: dict[str, Any] = {}
        self.positional: tuple[Any, ...] = ()
        signature = inspect.signature(cls.__init__)  # type: ignore[misc]
        try:
            bound = signature.bind(None, *args, **kwargs).arguments
        except TypeError:
            return  # The constructor is about to raise the same error, better worded.
        for name, value in list(bound.items())[1:]:
            kind = signature.parameters[name].kind
            if kind is inspect.Parameter.VAR_KEYWORD:
                self.named.update(value)
            elif kind is inspect.Parameter.VAR_POSITIONAL:
                self.positional = value
            else:
                self.named[name] = value


def serialize(arguments: dict[str, Any]) -> dict[str, Any]:
    """Leaves alone what Keras cannot serialize, for a subclass's `get_config` to replace."""

    def attempt(value: Any) -> Any:
        try:
            return private.portable(keras.saving.serialize_keras_object(value))
        except TypeError:
            return value

    return {name: attempt(value) for name, value in arguments.items()}


def parameters(cls: type) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(cls.__init__).parameters  # type: ignore[misc]


@contextlib.contextmanager
def dtype_policy(policy: Any) -> Iterator[None]:
    """Makes `policy`, unless it is `None`, the default of the layers that are made inside."""
    before = keras.config.dtype_policy()
    keras.config.set_dtype_policy(policy or before)
    try:
        yield
    finally:
        keras.config.set_dtype_policy(before)


def construct(cls: type, config: dict[str, Any], *args: Any, optional: tuple[str, ...]) -> Any:
    """Calls `cls` with `config`, less those `optional` keys that its constructor does not take."""
    named = parameters(cls)
    takes_any = any(p.kind is inspect.Parameter.VAR_KEYWORD for p in named.values())
    arguments = {
        name: _deserialize(value)
        for name, value in config.items()
        if takes_any or name in named or name not in optional
    }
    instance = cls(*args, **arguments)
    instance.name = config.get("name", instance.name)
    return instance


def _deserialize(value: Any) -> Any:
    if isinstance(value, dict):
        return keras.saving.deserialize_keras_object(value)
    return type(value)(map(_deserialize, value)) if isinstance(value, list | tuple) else value
