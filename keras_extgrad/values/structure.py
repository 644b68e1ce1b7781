"""Splits a nested value into its tensors and a hashable rest, and joins them again.

Unlike `keras.tree`, this keeps the order of dicts, looks into dataclasses, and treats a tensor's
Keras mask as one more tensor, so that masks survive every boundary that a value crosses.

The rest is a *skeleton*: a flat list of parts, in which each container follows its items.

    [a, {"k": b, "n": 3}]   -->   tensor, tensor, static 3, dict of ("k", "n"), list of 2
"""

import dataclasses
import functools
import types
from collections.abc import Callable, Iterable
from typing import Any, TypeGuard

import keras
import numpy as np

from keras_extgrad.compat import keras as private
from keras_extgrad.values.types import Nested, Same, Tensor, Tensors

# Each part has a tag, a class, and its number of items, its keys or its value.
Skeleton = tuple[tuple[int, Any, Any], ...]
_TENSOR, _MASKED, _STATIC, _DICT, _SEQUENCE, _RECORD = range(1, 7)
_A_TENSOR, _A_MASKED_TENSOR = (_TENSOR, None, None), (_MASKED, None, None)
_ONE_TENSOR = (_A_TENSOR,)
_PLAIN = bool, int, float, str, type(None)
_NONE = _STATIC, type(None), None


def _identity(value: Any) -> Any:
    """Bound to any object, it makes a value that is hashed and compared by that one's identity."""
    return value


# A backend that runs each step's Python anew asks this of a few types, thousands of times.
_tags: dict[type, int] = {}


def _tag(value: Any) -> int:
    if isinstance(value, list | tuple):
        tag = _SEQUENCE
    elif isinstance(value, dict):
        tag = _DICT
    elif isinstance(value, keras.Variable):
        tag = _STATIC
    elif keras.ops.is_tensor(value) or isinstance(value, np.ndarray | keras.KerasTensor):
        tag = _TENSOR
    else:
        tag = _RECORD if dataclasses.is_dataclass(type(value)) else _STATIC
    _tags[type(value)] = tag
    return tag


def is_tensor(value: Any) -> TypeGuard[Tensor]:
    return (_tags.get(type(value)) or _tag(value)) == _TENSOR


def flatten(value: Any) -> tuple[Tensors, Skeleton]:
    leaves: Tensors = []
    parts: list[tuple[int, Any, Any]] = []
    waiting = [value]
    while waiting:  # It goes from the last item to the first, so both lists come out reversed.
        value = waiting.pop()
        kind: Any = type(value)
        tag = _tags.get(kind) or _tag(value)
        if tag == _TENSOR:
            mask = private.get_attribute(value, private.MASK)
            leaves += [value] if mask is None else [mask, value]
            parts.append(_A_TENSOR if mask is None else _A_MASKED_TENSOR)
        elif tag == _SEQUENCE:
            parts.append((tag, kind if isinstance(value, tuple) else list, len(value)))
            waiting.extend(value)
        elif tag == _DICT:
            parts.append((tag, dict, tuple(value)))
            waiting += value.values()
        elif tag == _RECORD:
            parts.append((tag, kind, _fields(kind)))
            waiting += map(value.__getattribute__, _fields(kind))
        elif isinstance(value, _PLAIN):
            parts.append((tag, kind, value))
        else:
            parts.append((tag, None, types.MethodType(_identity, value)))
    return leaves[::-1], tuple(parts[::-1])


@functools.cache
def _fields(record: Any) -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(record))


def tensors_only(skeleton: Skeleton) -> Skeleton:
    """`skeleton` with `None` for each value that is no tensor, as its gradient has."""
    return tuple([_NONE if part[0] == _STATIC else part for part in skeleton])


def unflatten(skeleton: Skeleton, leaves: Iterable[Tensor | None]) -> Any:
    """The reverse of `flatten`. Of an iterator it takes only the `leaves` that it needs."""
    remaining = iter(leaves)
    if skeleton == _ONE_TENSOR:
        return next(remaining)
    made: list[Any] = []
    for tag, kind, about in skeleton:
        if tag in (_TENSOR, _MASKED):
            made.append(next(remaining))
            if tag == _MASKED and (mask := next(remaining)) is not None and made[-1] is not None:
                private.set_mask(made[-1], mask)
        elif tag == _STATIC:
            made.append(about.__self__ if kind is None else about)
        else:
            start = len(made) - (about if tag == _SEQUENCE else len(about))
            items = made[start:]
            if tag == _DICT:
                made[start:] = [dict(zip(about, items, strict=True))]
            else:
                takes_fields = tag == _RECORD or (kind is not tuple and hasattr(kind, "_fields"))
                made[start:] = [kind(*items) if takes_fields else kind(items)]
    return made[0]


def plain(value: Same) -> Same:
    """`value` in the containers that its gradient has. Keras sorts a dict, but no `OrderedDict`."""
    leaves, skeleton = flatten(value)
    return unflatten(skeleton, leaves)


def flatten_like(skeleton: Skeleton, value: Any) -> Tensors:
    """What `value` has in the place of each tensor of `skeleton`. `None` covers a whole branch."""
    leaves: Tensors = []
    waiting = [value]
    for tag, _, about in reversed(skeleton):
        value = waiting.pop()
        if tag in (_TENSOR, _MASKED):
            leaves += [value] if tag == _TENSOR else [None, value]
        elif tag == _STATIC:
            continue
        elif value is None:
            waiting += [None] * (about if tag == _SEQUENCE else len(about))
        elif tag != _SEQUENCE:
            waiting += map(value.get if tag == _DICT else value.__getattribute__, about)
        elif len(value) == about:
            waiting.extend(value)
        else:
            raise ValueError(f"Expected {about} items, but got {len(value)}.")
    return leaves[::-1]


def map_tensors(function: Callable[..., Any], *values: Nested) -> Any:
    """Applies `function` to the tensors, masks included, of values that share a structure."""
    leaves, skeletons = zip(*map(flatten, values), strict=True)
    return unflatten(skeletons[0], map(function, *leaves))


def map_like(function: Callable[[Tensor | None, Tensor], Any], value: Nested, like: Same) -> Same:
    """For each tensor of `like`, `function(what value has in its place or None, that tensor)`."""
    leaves, skeleton = flatten(like)
    return unflatten(skeleton, map(function, flatten_like(skeleton, value), leaves))


def map_present(function: Callable[..., Any], value: Same, *others: Nested) -> Same:
    """`keras.tree.map_structure` that leaves `None` in `value` as it is."""
    if is_tensor(value):
        return function(value, *others)
    return keras.tree.map_structure(
        lambda leaf, *rest: None if leaf is None else function(leaf, *rest), value, *others
    )


def present(value: Nested) -> list[Any]:
    """`keras.tree.flatten`, less each `None`."""
    return [leaf for leaf in keras.tree.flatten(value) if leaf is not None]


def with_masks_of(result: Same, activation: Nested) -> Same:
    """Keeps each mask on the tensor that replaces its own, if the shapes agree."""
    old, new = keras.tree.flatten(activation), keras.tree.flatten(result)
    for before, after in zip(old, new, strict=False) if len(old) == len(new) else ():
        if is_tensor(before) and is_tensor(after):
            mask = private.get_mask(before)
            rank = 0 if mask is None else len(mask.shape)
            if (
                rank
                and private.get_mask(after) is None
                and after.shape[1:rank] == before.shape[1:rank]
            ):
                private.set_mask(after, mask)
    return result


def signature(leaves: Tensors) -> tuple[Any, ...]:
    """What tells tensors apart for a compiler."""
    return tuple([(type(leaf), leaf.dtype, tuple(leaf.shape)) for leaf in leaves])
