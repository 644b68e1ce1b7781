"""Calls NumPy code from inside a step, compiled or not."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import keras
import numpy as np

from keras_extgrad import backend
from keras_extgrad.compat import keras as private
from keras_extgrad.values import structure, tensors
from keras_extgrad.values.types import Nested


def call(
    function: Callable[..., Any],
    args: Sequence[Nested],
    like: Nested,
    *,
    what: str = "",
    borrow: bool = False,
    native: bool = False,
) -> Any:
    """Runs `function(*args)` on NumPy arrays, each time that the surrounding code runs.

    No gradient flows through the call. While Keras only infers shapes, `function` is not run,
    and neither is it for a replica that has no rows.

    Args:
        function: Gets arrays of its own, and returns arrays in the structure of `like`.
        args: Nested tensors. Other values in it are passed as they are.
        like: Nested tensors or `keras.KerasTensor`s with the shapes and dtypes of the results.
            A first dimension of `None` stands for that of the first tensor in `args`.
        what: Names the results in an error.
        borrow: Skips copying the arrays, for a function that neither changes nor keeps them.
        native: Whether `function` also takes the tensors of a backend that compiles nothing, which
            then stay on their device.
    """
    arguments, skeleton = structure.flatten(tuple(args))
    rows = arguments[0].shape[0] if arguments and len(arguments[0].shape) else None
    specs, result_skeleton = structure.flatten(
        structure.map_present(lambda leaf: _spec(leaf, rows), like)
    )
    expected = structure.unflatten(result_skeleton, specs)

    def run(given: Iterable[Any]) -> list[Any]:
        result = function(*structure.unflatten(skeleton, given))
        matched = tensors.match(result, expected, what or "The result of a host function")
        return structure.flatten_like(result_skeleton, matched)

    def on_host(arrays: list[Any]) -> list[Any]:
        pairs = zip(run(map(np.asarray if borrow else np.array, arrays)), specs, strict=True)
        return [np.asarray(tensors.to_numpy(leaf), _numpy_dtype(spec)) for leaf, spec in pairs]

    if private.symbolic():
        is_open = specs and arguments and len(arguments[0].shape) and not isinstance(rows, int)
        count = keras.ops.shape(arguments[0])[0] if is_open else 1
        shapes = [[count if size is None else size for size in spec.shape] for spec in specs]
        results = [keras.ops.zeros(s, spec.dtype) for s, spec in zip(shapes, specs, strict=True)]
    elif native and not backend.compiler.compiles:
        given = map(backend.autodiff.detach, arguments)
        pairs = zip(run(given if borrow else map(backend.values.copy, given)), specs, strict=True)
        results = [keras.ops.convert_to_tensor(leaf, spec.dtype) for leaf, spec in pairs]
    else:
        results = backend.compiler.host_call(on_host, arguments, specs)
    return structure.unflatten(result_skeleton, results)


def _spec(like: Any, rows: Any) -> keras.KerasTensor:
    shape = list(like.shape)
    if isinstance(like, keras.KerasTensor) and shape and shape[0] is None:
        shape[0] = rows
    shape = [size if isinstance(size, int) else None for size in shape]
    return keras.KerasTensor(tuple(shape), tensors.dtype_of(like))


def _numpy_dtype(spec: keras.KerasTensor) -> np.dtype:
    return np.dtype(object if spec.dtype == "string" else spec.dtype)
