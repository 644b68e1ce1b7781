"""Keeps `x *= 2` in a hook from changing anything else, on a backend where it writes in place."""

from collections.abc import Callable
from typing import Any

from keras_extgrad import backend
from keras_extgrad.values import structure
from keras_extgrad.values.types import Nested, Same


def own(value: Same) -> Same:
    """Nested tensors that whoever gets them may write to."""
    return (
        structure.map_tensors(backend.values.copy, value)
        if backend.values.writes_in_place
        else value
    )


def lend(method: Callable[..., Any], value: Nested, *args: Any) -> Any:
    """`method(own(value), *args)`. A copy that comes back unchanged is the original again."""
    if not backend.values.writes_in_place:
        return method(value, *args)
    leaves, skeleton = structure.flatten(value)
    copies = list(map(backend.values.copy, leaves))
    result = method(structure.unflatten(skeleton, copies), *args)
    originals = {
        id(c): x for c, x in zip(copies, leaves, strict=True) if backend.values.version(c) == 0
    }
    returned, skeleton = structure.flatten(result)
    return structure.unflatten(skeleton, [originals.get(id(leaf), leaf) for leaf in returned])
