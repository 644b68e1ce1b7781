"""Makes a gradient that a user's code returned fit the tensors that it is for."""

from typing import Any

from keras_extgrad import backend
from keras_extgrad.protocol.ledger import Ledger
from keras_extgrad.values import structure, tensors
from keras_extgrad.values.types import Nested, Tensor


def conform(value: Any, like: Nested, what: str, ledger: Ledger) -> Nested:
    """`value` as tensors with the structure, shapes and dtypes of `like`, or an error.

    A size that only the running graph knows is checked there, and `ledger` gets the fault.
    """
    if tensors.alike(value, like):
        return value

    def convert(leaf: Any, part: Tensor) -> Tensor:
        if leaf is None or leaf is part:
            return leaf
        values, needed = backend.values, backend.values.entries(part)
        leaf = tensors.cast(values.entries(values.dense(leaf)), tensors.dtype_of(part))
        leaf = leaf if needed is part else tensors.match(leaf, needed, f"{what}, in its entries,")
        message = f"{what} does not have the shape that it needs."
        leaf, fault = backend.compiler.match_shape(leaf, needed, message)
        if fault is not None:
            ledger.add("fault", message, fault)
        return values.with_entries(part, leaf)

    return structure.map_like(convert, tensors.match(value, like, what, optional=True), like)
