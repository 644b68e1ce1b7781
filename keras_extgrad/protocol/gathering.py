"""Brings the replicas' rows together, in every replica. Gradients find their way back."""

from typing import Any, NoReturn

from keras import ops

from keras_extgrad import autodiff, backend
from keras_extgrad.protocol.part import Part
from keras_extgrad.values import structure, tensors
from keras_extgrad.values.types import Nested, Same, Tensor, Tensors


class Missing:
    """Stands in for a value that cannot be had, and says why when it is used."""

    def __init__(self, why: str) -> None:
        self.why = why

    def __repr__(self) -> str:  # TensorFlow shows only this of what it cannot convert.
        return self.why

    def refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise ValueError(self.why)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        self.refuse()

    __array__ = __bool__ = __float__ = __getitem__ = __iter__ = __len__ = __neg__ = refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __pow__ = refuse
    __truediv__ = __rtruediv__ = __matmul__ = __rmatmul__ = __lt__ = __gt__ = refuse


def has_other_rows(part: Part) -> bool:
    """Whether other replicas have rows of the batch that `part` belongs to."""
    return part.replicas > 1 and not part.is_whole


def whole_of(part: Part, x: Nested, y: Nested, sample_weight: Nested) -> Part:
    """The whole batch, given its data. The copy of the first replica with any rows counts."""
    start, stop = span(part.rows)
    counts = ops.logical_and(ops.equal(start, 0), stop > 0)
    return Part(x, y, sample_weight, part.size, counts=counts)


def draw_number(part: Part, step: int | Tensor) -> Tensor:
    """A number that no other replica and no other step has."""
    return step * part.replicas + part.replica


def summed(values: Tensors) -> Tensors:
    """The sums of `values` over the replicas, without a gradient."""
    return backend.replicas.all_sum(values)


def joined(values: Tensors, has_rows: list[bool]) -> Tensors:
    """The rows of all replicas for each of `values` that has rows, and for the others their sum."""
    replicas, pairs = backend.replicas, list(zip(values, has_rows, strict=True))
    _check_shapes([tuple(value.shape)[rows:] for value, rows in pairs])
    results = [
        replicas.all_gather(value) if rows else replicas.all_sum([value])[0]
        for value, rows in autodiff.detach(pairs)
    ]
    entries = backend.values.entries
    spans = [span(tensors.rows(entries(value))) if rows else None for value, rows in pairs]

    def backward(spans: Any, gradients: Tensors) -> Tensors:
        pairs = zip(_summed(gradients), spans, strict=True)
        return [g if g is None or ends is None else g[ends[0] : ends[1]] for g, ends in pairs]

    return autodiff.attach(values, results, spans, backward)


def _summed(gradients: Tensors) -> Tensors:
    """Their sums over the replicas, which can be differentiated in their turn."""
    leaves, skeleton = structure.flatten(gradients)
    sums = backend.replicas.all_sum(autodiff.detach(leaves))
    return structure.unflatten(skeleton, autodiff.attach(leaves, sums, (), lambda _, g: _summed(g)))


def gathered(value: Same) -> Same:
    """The rows of all replicas for nested tensors, without a gradient. A scalar stays as it is."""

    def gather(leaf: Tensor) -> Any:
        if tensors.dtype_of(leaf) == "string":
            return Missing("Strings cannot be gathered from the replicas. Pass numbers instead.")
        return backend.replicas.all_gather(leaf) if len(leaf.shape) else leaf

    leaves, skeleton = structure.flatten(autodiff.detach(value))
    _check_shapes([tuple(leaf.shape)[1:] for leaf in leaves])
    return structure.unflatten(skeleton, map(gather, leaves))


def span(rows: Any) -> tuple[Tensor, Tensor]:
    """Where this replica's `rows` start and stop among those of all."""
    replicas, rows = backend.replicas, tensors.cast(rows, "int32")
    counts = replicas.all_gather(ops.reshape(rows, (1,)))
    start = ops.sum(ops.where(ops.arange(replicas.count()) < replicas.index(), counts, 0))
    return start, start + rows


def _check_shapes(shapes: list[tuple[Any, ...]]) -> None:
    try:
        backend.replicas.check_alike(shapes)
    except ValueError:
        raise ValueError(
            "The loss or a hook needs the rows of all processes, but theirs differ in shape: this "
            f"one's have {shapes}. Pad them alike, or give the model `whole_batch=False`."
        ) from None
