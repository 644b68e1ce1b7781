"""Turns what users give into tensors, and says clearly when it does not fit."""

import functools
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_extgrad.compat import loaded
from keras_extgrad.values import structure
from keras_extgrad.values.types import Nested, Same, Tensor

WIDE_REAL = "float32", "float64"
WIDE = *WIDE_REAL, "complex64", "complex128"


def dtype_of(tensor: Tensor) -> str:
    return dtype_name(tensor.dtype)


dtype_name = functools.lru_cache(maxsize=None, typed=True)(keras.backend.standardize_dtype)


def is_float(leaf: Any) -> bool:
    """Whether `leaf` is a tensor, symbolic tensor or NumPy array of real or complex floats."""
    return structure.is_tensor(leaf) and _is_float_dtype(leaf.dtype)


@functools.lru_cache(maxsize=None, typed=True)
def _is_float_dtype(dtype: Any) -> bool:
    return "float" in str(dtype) or "complex" in str(dtype)


def is_differentiable(value: Any) -> bool:
    """Whether `value` is one of the backend's own tensors, of real or complex floats."""
    return ops.is_tensor(value) and _is_float_dtype(value.dtype)


def is_complex(tensor: Tensor) -> bool:
    return dtype_of(tensor).startswith("complex")


def read(value: Same) -> Same:
    """`value` with its present value in the place of each Keras variable."""
    if isinstance(value, keras.Variable):
        return ops.copy(value.value)
    if structure.is_tensor(value) or not any(map(_is_variable, keras.tree.flatten(value))):
        return value
    return keras.tree.map_structure(lambda leaf: read(leaf) if _is_variable(leaf) else leaf, value)


def _is_variable(leaf: Any) -> bool:
    return isinstance(leaf, keras.Variable)


def floats_of(value: Same) -> Same:
    """`value` with `None` in the place of all that can have no gradient."""
    return structure.map_present(lambda leaf: leaf if is_float(leaf) else None, value)


def widen(tensor: Tensor) -> Tensor:
    """`tensor` in at least float32."""
    return tensor if dtype_of(tensor) in WIDE else ops.cast(tensor, "float32")


def cast(value: Any, dtype: str) -> Tensor:
    if ops.is_tensor(value):
        return value if dtype_of(value) == dtype else ops.cast(value, dtype)
    return ops.convert_to_tensor(value, dtype)


def scalar(value: Any) -> Tensor:
    """A number, or a tensor that holds one, as a float32 tensor on the device in force."""
    return (
        ops.cast(ops.convert_to_tensor(value), "float32")
        if ops.is_tensor(value)
        else ops.convert_to_tensor(value, "float32")
    )


def are_float32(values: Iterable[Any]) -> bool:
    """Whether each of these tensors or variables is, apart from any `None`."""
    dtypes = {value.dtype for value in values if value is not None}
    return set(map(dtype_name, dtypes)) <= {"float32"}


def rows(batch: Nested) -> int | Tensor:
    """The batch size: a number where it is known, and otherwise a tensor."""
    first = batch if structure.is_tensor(batch) else structure.present(batch)[0]
    if not len(first.shape):
        return 1
    if hasattr(first, "nrows") and first.shape[0] is None:  # A ragged tensor has no one shape.
        return first.nrows("int32")
    return ops.shape(first)[0] if first.shape[0] is None else first.shape[0]


def batch_size(batch: Nested) -> int | Tensor:
    """`rows` in a form that can multiply a gradient: a number, or else a float tensor."""
    count = rows(batch)
    return count if isinstance(count, int) else ops.cast(count, "float32")


def is_symbolic(value: Nested) -> bool:
    """Whether `value` holds a `keras.KerasTensor`."""
    if structure.is_tensor(value):
        return isinstance(value, keras.KerasTensor)
    return any(isinstance(leaf, keras.KerasTensor) for leaf in keras.tree.flatten(value))


def spec_of(value: Nested) -> Any:
    """Nested tensors, or a backend's specifications of them, as `keras.KerasTensor`s."""

    def spec(leaf: Any) -> keras.KerasTensor:
        shape = tuple(size if isinstance(size, int) else None for size in leaf.shape)
        return keras.KerasTensor(shape, dtype_of(leaf), **loaded.tensor_layout(leaf))

    return structure.map_present(spec, value)


def reshaped(spec: keras.KerasTensor, shape: tuple[int | None, ...]) -> keras.KerasTensor:
    """A specification like `spec`, of another shape."""
    return keras.KerasTensor(shape, spec.dtype, **layout_of(spec))


def layout_of(spec: keras.KerasTensor) -> dict[str, Any]:
    """The arguments of `keras.KerasTensor` that say how a sparse or ragged tensor is stored."""
    names = ("sparse", "ragged", "ragged_rank", "row_splits_dtype")
    return {name: getattr(spec, name) for name in names if getattr(spec, name)}


def to_numpy(value: Any) -> np.ndarray:
    """Converts an array of any framework, or nested lists of numbers."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = value.float() if "bfloat16" in str(value.dtype) else value
        return value.numpy()
    return np.asarray(value)


def is_nested_scalars(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and is_nested_scalars(value[0])
    return isinstance(value, numbers.Number | np.generic | str | bytes)


def as_batch(value: Any, spec: Any = None, *, floatx: str | None = None) -> Any:
    """Converts inputs, labels or sample weights to tensors, as `fit` does.

    Args:
        value: Tensors, arrays or nested lists of numbers, in any structure.
        spec: What the model is known to take, if anything. It tells a list of inputs from a list
            of rows, and gives the dtype of floating-point inputs.
        floatx: What float64 becomes where `spec` is silent. The default is Keras's.
    """
    if value is None:
        return None
    if isinstance(value, Mapping):
        specs = spec if isinstance(spec, dict) else {}
        return {key: as_batch(item, specs.get(key), floatx=floatx) for key, item in value.items()}
    several = isinstance(spec, list | tuple) and len(spec) > 1
    if isinstance(value, list | tuple) and (several or not is_nested_scalars(value)):
        inner = spec if several and len(spec) == len(value) else [None] * len(value)
        items = [as_batch(*pair, floatx=floatx) for pair in zip(value, inner, strict=True)]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    value = read(value) if _is_variable(value) else value
    if not ops.is_tensor(value):
        # A copy, since a tensor may share the memory of an array that its owner goes on to fill.
        value = np.array(to_numpy(value))
        if value.dtype.kind in "OSU":
            return ops.convert_to_tensor(value)
    dtype = dtype_of(value)
    wanted = getattr(spec, "dtype", None)
    if dtype == "float64" and wanted != "float64":
        dtype = floatx if floatx and wanted is None else keras.config.floatx()
    if wanted in WIDE and not keras.backend.is_float_dtype(dtype):
        dtype = wanted
    if ops.is_tensor(value) or dtype != dtype_of(value) or is_float(value):
        return cast(value, dtype)
    return ops.convert_to_tensor(value)


def floatx_for(values: Iterable[Any]) -> str:
    """float64 if any of these tensors or variables has it, and otherwise Keras's default."""
    is_double = any(dtype_of(value) in ("float64", "complex128") for value in values)
    return "float64" if is_double else keras.config.floatx()


def describe(value: Any) -> str:
    if isinstance(value, Mapping):
        return f"a dict with keys {sorted(value)}"
    if isinstance(value, list | tuple) and not is_nested_scalars(value):
        return f"a list of {len(value)}"
    if value is None:
        return "None"
    return f"one tensor of shape {tuple(getattr(value, 'shape', None) or np.shape(value))}"


def match(value: Any, like: Any, what: str, *, optional: bool = False) -> Any:
    """Returns `value` in the structure of `like`, after checking that it and its shapes fit.

    Args:
        value: Nested tensors, arrays of any framework, or nested lists of numbers.
        like: Nested tensors. Where it has `None`, so has the result.
        what: Names `value` in an error.
        optional: Whether `value` may have `None` in the place of a tensor.
    """
    if like is None or (value is None and optional):
        return None
    if isinstance(like, Mapping):
        if isinstance(value, Mapping) and set(value) == set(like):
            return {k: match(value[k], like[k], f"{what}[{k!r}]", optional=optional) for k in like}
    elif isinstance(like, list | tuple):
        if isinstance(value, list | tuple) and len(value) == len(like):
            items = [
                match(item, part, f"{what}[{index}]", optional=optional)
                for index, (item, part) in enumerate(zip(value, like, strict=True))
            ]
            return type(like)(*items) if hasattr(like, "_fields") else type(like)(items)
    elif hasattr(value, "shape") or is_nested_scalars(value):
        value = value.value if isinstance(value, keras.Variable) else value
        value = value if ops.is_tensor(value) else to_numpy(value)
        if compatible(value, like):
            return value
        raise ValueError(
            f"{what} has shape {tuple(value.shape)}, but needs shape {tuple(like.shape)}. "
            "Nothing is broadcast here: reshape or broadcast it yourself."
        )
    raise ValueError(
        f"{what} is {describe(value)}, but needs to be {describe(like)}. "
        "Give one array for each tensor, in the same structure."
    )


def alike(value: Any, tensor: Any) -> bool:
    """Whether `value` is plainly one tensor of the kind, dtype, shape and device of `tensor`."""
    return (
        type(value) is type(tensor)
        and structure.is_tensor(value)
        and value.dtype == tensor.dtype
        and value.shape == tensor.shape
        and getattr(value.shape, "rank", 0) is not None
        and None not in value.shape
        and getattr(value, "device", None) == getattr(tensor, "device", None)
    )


def compatible(value: Any, like: Any) -> bool:
    """Whether two shapes agree as far as they are known."""
    if getattr(value.shape, "rank", 0) is None:
        return True
    return len(value.shape) == len(like.shape) and all(
        a is None or b is None or a == b for a, b in zip(value.shape, like.shape, strict=True)
    )


def as_gradient(value: Any, like: Tensor) -> Tensor:
    """A tensor or a NumPy array as the gradient of `like`, with no history, in 32 bits or more."""
    if ops.is_tensor(value):
        return value.detach() if hasattr(value, "detach") else value
    return ops.convert_to_tensor(value, dtype_of(like) if dtype_of(like) in WIDE else "float32")


def for_any_batch(specs: Same) -> Same:
    return structure.map_present(
        lambda s: reshaped(s, (None, *s.shape[1:]) if s.shape else ()), specs
    )
