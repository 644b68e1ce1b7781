"""Splits a nested value into its tensors and a hashable rest, and joins them again.

Unlike `keras.tree`, this keeps the order of dicts, looks into dataclasses, and treats a tensor's
Keras mask as one more tensor, so that masks survive every boundary that a value crosses.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import numpy as np

from keras_extgrad.compat import keras as private
from keras_extgrad.values.types import Nested, Tensor, Tensors

Skeleton = tuple[Any, ...]

_TENSOR, _MASKED, _STATIC, _DICT, _SEQUENCE, _RECORD = range(1, 7)
_NONE: Skeleton = (_STATIC, type(None), None)


class _Same:
    """Compares an object by identity."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and self.value is other.value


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


def is_tensor(value: Any) -> bool:
    return (_tags.get(type(value)) or _tag(value)) == _TENSOR


def flatten(value: Nested) -> tuple[Tensors, Skeleton]:
    leaves: Tensors = []
    return leaves, _flatten(value, leaves)


def _flatten(value: Nested, leaves: Tensors) -> Skeleton:
    if value is None:
        return _NONE
    kind: Any = type(value)
    tag = _tags.get(kind) or _tag(value)
    if tag == _TENSOR:
        leaves.append(value)
        mask = private.get_attribute(value, private.MASK)
        if mask is None:
            return (_TENSOR,)
        leaves.append(mask)
        return (_MASKED,)
    if tag == _SEQUENCE:
        kind = kind if isinstance(value, tuple) else list
        return tag, kind, tuple([_flatten(item, leaves) for item in value])
    if tag == _DICT:
        return tag, tuple(value), tuple([_flatten(item, leaves) for item in value.values()])
    if tag == _RECORD:
        return tag, kind, tuple([_flatten(getattr(value, name), leaves) for name in _fields(kind)])
    if isinstance(value, bool | int | float | str):
        return tag, kind, value
    return tag, _Same, _Same(value)


@functools.cache
def _fields(record: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(record)]


def tensors_only(skeleton: Skeleton) -> Skeleton:
    """`skeleton` with `None` for each value that is no tensor, as its gradient has."""
    if skeleton[0] in (_TENSOR, _MASKED):
        return skeleton
    tag, kind, children = skeleton
    return _NONE if tag == _STATIC else (tag, kind, tuple(map(tensors_only, children)))


def unflatten(skeleton: Skeleton, leaves: Iterable[Tensor]) -> Nested:
    return next(iter(leaves)) if skeleton[0] == _TENSOR else _unflatten(skeleton, iter(leaves))


def _unflatten(skeleton: Skeleton, leaves: Iterator[Tensor]) -> Nested:
    tag = skeleton[0]
    if tag == _TENSOR:
        return next(leaves)
    if tag == _MASKED:
        tensor, mask = next(leaves), next(leaves)
        if mask is not None and tensor is not None:
            private.set_mask(tensor, mask)
        return tensor
    _, kind, children = skeleton
    if tag == _STATIC:
        return children.value if kind is _Same else children
    items = [next(leaves) if c[0] == _TENSOR else _unflatten(c, leaves) for c in children]
    if tag == _DICT:
        return dict(zip(kind, items, strict=True))
    return kind(*items) if tag == _RECORD or hasattr(kind, "_fields") else kind(items)


def plain(value: Nested) -> Nested:
    """`value` in the containers that its gradient has. Keras sorts a dict, but no `OrderedDict`."""
    leaves, skeleton = flatten(value)
    return unflatten(skeleton, leaves)


def flatten_like(skeleton: Skeleton, value: Nested) -> Tensors:
    """What `value` has in the place of each tensor of `skeleton`. `None` covers a whole branch."""
    tag = skeleton[0]
    if tag in (_TENSOR, _MASKED):
        return [value] if tag == _TENSOR else [value, None]
    if tag == _STATIC:
        return []
    _, kind, children = skeleton
    items: Any = value
    if value is None:
        items = [None] * len(children)
    elif tag == _DICT:
        items = [value.get(key) for key in kind]
    elif tag == _RECORD:
        items = [getattr(value, name) for name in _fields(kind)]
    pairs = zip(children, items, strict=True)
    return [leaf for child, item in pairs for leaf in flatten_like(child, item)]


def map_tensors(function: Callable[..., Tensor], *values: Nested) -> Nested:
    """Applies `function` to the tensors, masks included, of values that share a structure."""
    leaves, skeletons = zip(*map(flatten, values), strict=True)
    return unflatten(skeletons[0], map(function, *leaves))


def map_like(function: Callable[[Tensor, Tensor], Tensor], value: Nested, like: Nested) -> Nested:
    """For each tensor of `like`, `function(what value has in its place or None, that tensor)`."""
    leaves, skeleton = flatten(like)
    return unflatten(skeleton, map(function, flatten_like(skeleton, value), leaves))


def map_present(function: Callable[..., Any], value: Nested, *others: Nested) -> Nested:
    """`keras.tree.map_structure` that leaves `None` in `value` as it is."""
    if is_tensor(value):
        return function(value, *others)
    return keras.tree.map_structure(
        lambda leaf, *rest: None if leaf is None else function(leaf, *rest), value, *others
    )


def present(value: Nested) -> Tensors:
    """`keras.tree.flatten`, less each `None`."""
    return [leaf for leaf in keras.tree.flatten(value) if leaf is not None]


def signature(leaves: Tensors) -> tuple[Any, ...]:
    """What tells tensors apart for a compiler."""
    return tuple([(type(leaf), leaf.dtype, tuple(leaf.shape)) for leaf in leaves])
