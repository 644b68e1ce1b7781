"""Recognises the objects of a framework without importing it.

A value of any framework may turn up on any backend, as the specification of a `tf.data` element
does. If the framework is not loaded, no value can be one of its own.
"""

import sys
from typing import Any


def is_instance(value: object, module: str, *classes: str) -> bool:
    """Whether `value` is of one of these public classes of `module`."""
    found = sys.modules.get(module)
    return isinstance(value, tuple(getattr(found, name, ()) for name in classes))


def tensor_layout(leaf: Any) -> dict[str, Any]:
    """The arguments of `keras.KerasTensor` that say how a tensor, or one of a spec, is stored."""
    if is_instance(leaf, "tensorflow", "RaggedTensor"):
        splits = leaf.row_splits.dtype
    elif getattr(leaf, "ragged", False) is True or is_instance(
        leaf, "tensorflow", "RaggedTensorSpec"
    ):
        splits = leaf.row_splits_dtype
    else:
        is_sparse = (
            getattr(leaf, "sparse", False) is True
            or is_instance(leaf, "tensorflow", "SparseTensor", "SparseTensorSpec")
            or is_instance(leaf, "jax.experimental.sparse", "BCOO")
        )
        return {"sparse": is_sparse}
    return {"ragged": True, "ragged_rank": leaf.ragged_rank, "row_splits_dtype": splits}
