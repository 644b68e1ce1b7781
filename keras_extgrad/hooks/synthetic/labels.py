"""Turns labels of any kind into features that a network can read beside an activation."""

from typing import Any

import keras
from keras import ops

# An index from an unknown range is written as digits, each one-hot.
_BASE, _DIGITS = 32, 4


def class_counts(labels: Any, outputs: Any, num_classes: int | None) -> list[int | None]:
    """For each tensor of the labels: its number of classes, 0 if unknown, `None` for values.

    Args:
        labels: Their specification.
        outputs: That of the predictions for them, or `None` if those are made elsewhere.
        num_classes: The user's word on the number of classes.
    """
    labels, outputs = keras.tree.flatten(labels), _paired(outputs, labels)

    def count(label: Any, output: Any) -> int | None:
        if label is None:
            return None
        is_integer = keras.backend.is_int_dtype(label.dtype)
        is_single = len(label.shape) == 1 or label.shape[-1] == 1
        if output is None or len(output.shape) < 2:
            if num_classes is not None and (is_integer or is_single):
                return num_classes if label.shape[-1:] != (num_classes,) else None
            return 0 if is_integer and is_single and output is None else None
        lacks_axis = len(label.shape) == len(output.shape) - 1 or is_single
        if not lacks_axis or output.shape[-1] == 1:
            return None
        return num_classes or output.shape[-1] or 0

    return list(map(count, labels, outputs))


def _paired(outputs: Any, labels: Any) -> list[Any]:
    """The output that goes with each tensor of the labels, or `None` where that is not plain."""
    found, count = keras.tree.flatten(outputs), len(keras.tree.flatten(labels))
    same_order = count == 1 or isinstance(outputs, dict) == isinstance(labels, dict)
    return found if same_order and len(found) == count else [None] * count


def features(labels: Any, counts: list[int | None], activation: Any) -> Any:
    """The labels as one tensor, which differs from `activation` only in its last axis.

    Labels that have the activation's positions keep them. Any others hold for every position.
    """
    positions = tuple(activation.shape[1:-1])
    parts = []
    for label, count in zip(keras.tree.flatten(labels), counts, strict=True):
        if label is None:
            continue
        part = _encode(label, count, activation.dtype)
        if count is None and _lacks_features(label.shape, activation.shape):
            part = ops.expand_dims(part, -1)
        if tuple(part.shape[1:-1]) != positions:
            if len(part.shape) > 2:
                part = ops.mean(part, axis=tuple(range(1, len(part.shape) - 1)))
            for _ in positions:
                part = ops.expand_dims(part, 1)
            part = part + ops.zeros_like(activation[..., :1])
        parts.append(part)
    return parts[0] if len(parts) == 1 else ops.concatenate(parts, axis=-1)


def width(labels: Any, counts: list[int | None], shape: tuple[Any, ...]) -> int:
    """The last axis of `features`, given the labels' specification and the activation's shape."""

    def of(label: Any, count: int | None) -> int:
        if count is not None:
            return count or _BASE * _DIGITS
        return 1 if _lacks_features(label.shape, shape) else label.shape[-1]

    pairs = zip(keras.tree.flatten(labels), counts, strict=True)
    return sum(of(label, count) for label, count in pairs if label is not None)


def _lacks_features(label: Any, activation: Any) -> bool:
    """Whether labels of this shape are one number for each row, or for each position."""
    return len(label) == 1 or label[-1] is None or tuple(label[1:]) == tuple(activation[1:-1])


def _encode(label: Any, count: int | None, dtype: Any) -> Any:
    """An index that is out of range, as those that a loss ignores are, becomes all zeros."""
    if count is None:
        return ops.cast(label, dtype)
    index = ops.cast(label, "int32")
    if len(index.shape) == 1 or index.shape[-1] != 1:
        index = ops.expand_dims(index, -1)
    if count:
        return ops.cast(ops.equal(index, ops.arange(count)), dtype)
    digits = [ops.equal(index // _BASE**k % _BASE, ops.arange(_BASE)) for k in range(_DIGITS)]
    return ops.cast(ops.concatenate(digits, axis=-1), dtype)
