"""The examples that batches are drawn from: arrays, or anything else that an index reads."""

import copy
import zlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import keras
import numpy as np

from keras_extgrad.compat import loaded
from keras_extgrad.model import tasks
from keras_extgrad.values import structure, tensors
from keras_extgrad.values.types import Nested


class Examples:
    """The arguments of `DPSGD.batches`, of which only the rows that are drawn get read."""

    _task: keras.Model | None = None

    def __init__(self, x: Any, y: Any, sample_weight: Any) -> None:
        self._data = tuple(map(_sources, (x, y, sample_weight)))
        sources = structure.present(self._data)
        sizes = {s.shape[:1] if isinstance(s, np.ndarray) else (len(s.source),) for s in sources}
        if len(sizes) != 1 or sizes == {()}:
            raise ValueError(
                "`batches` takes data with one row for each example, but got first axes of "
                f"{sorted(sizes)}. Pass inputs, labels and weights of one length. As in `fit`, "
                "a list of arrays is several inputs, so stack a list of examples first."
            )
        self.count: int = sizes.pop()[0]
        # As in `fit`, a dataset that comes alone has the labels and the weights in its items.
        self._is_packed = isinstance(self._data[0], _Indexed) and y is None
        self._arrays = [source for source in sources if isinstance(source, np.ndarray)]

    def preprocessed_by(self, task: keras.Model) -> "Examples":
        found = copy.copy(self)
        found._task = task
        return found

    def take(self, rows: np.ndarray) -> tuple[Nested, Nested, Nested]:
        """New arrays with the inputs, labels and float32 weights of `rows`."""
        x, y, weights = self._raw(rows) if self._task is None else self._preprocessed(rows)
        weights = np.ones(len(rows)) if weights is None else weights
        # Adding zero turns any -0.0 of the user's into 0.0.
        return x, y, structure.map_present(lambda w: w.astype("float32") + 0, weights)

    def _preprocessed(self, rows: np.ndarray) -> tuple[Nested, Nested, Nested]:
        """The preprocessor gets one example at a time, so that it cannot mix them."""

        def example(row: int) -> Nested:
            batch = tasks.preprocess(self._task, *self._raw(np.array([row])))
            return structure.map_present(lambda leaf: tensors.to_numpy(leaf)[0], batch)

        return _stacked(example, rows, "preprocessor")

    def _raw(self, rows: np.ndarray) -> tuple[Nested, Nested, Nested]:
        x, y, weights = structure.map_present(lambda source: source[rows], self._data)
        if self._is_packed and isinstance(x, tuple):
            if len(x) > (3 if weights is None else 2):
                raise ValueError(
                    f"An example of the dataset has {len(x)} parts. Give `x`, `(x, y)` or, unless "
                    "you pass `sample_weight`, `(x, y, sample_weight)`."
                )
            x, y, own = keras.utils.unpack_x_y_sample_weight(x)
            weights = own if weights is None else weights
        return x, y, weights

    def checksum(self) -> int:
        """That of a few rows of the arrays. A dataset's items may be random, and do not count."""
        rows = np.linspace(0, self.count - 1, 32).astype(int)
        numeric = [array[rows] for array in self._arrays if not array.dtype.hasobject]
        return zlib.crc32(b"".join(array.tobytes() for array in numeric))


class _Indexed:
    """Gives arrays of many rows, from a source that reads one example at a time."""

    def __init__(self, source: Any) -> None:
        self.source = source

    def __getitem__(self, rows: np.ndarray) -> Nested:
        return _stacked(lambda row: _as_arrays(self.source[row]), rows, type(self.source).__name__)


def _stacked(example: Callable[[int], Nested], rows: np.ndarray, source: str) -> Any:
    distinct, places = np.unique(rows, return_inverse=True)

    def stacked(*leaves: np.ndarray) -> np.ndarray:
        if len(shapes := {leaf.shape for leaf in leaves}) > 1:
            raise ValueError(
                f"The examples of the {source} have the shapes {sorted(shapes)}, which make no "
                "batch. Pad them to one shape."
            )
        return np.stack(leaves)[places]

    return structure.map_present(stacked, *map(example, distinct.tolist()))


def _as_arrays(value: Any, convert: Any = tensors.to_numpy) -> Nested:
    """`value` with tuples for its lists, and `convert` applied to its leaves."""
    if isinstance(value, Mapping):
        return {key: _as_arrays(item, convert) for key, item in value.items()}
    if isinstance(value, list | tuple) and not _is_one_array(value):
        return tuple(_as_arrays(item, convert) for item in value)
    return None if value is None else convert(value)


def _is_one_array(value: list[Any] | tuple[Any, ...]) -> bool:
    """A tuple such as `([1, 2], 0)` is an example with its label."""
    return isinstance(value, list) and tensors.is_nested_scalars(value)


def _sources(value: Any) -> Nested:
    is_numbers = isinstance(value, tuple) and not any(isinstance(item, list) for item in value)
    is_numbers = is_numbers and tensors.is_nested_scalars(value)
    return tensors.to_numpy(value) if is_numbers else _as_arrays(value, _source)


def _source(value: Any) -> Any:
    kind, is_indexed = (
        type(value).__name__,
        hasattr(value, "__len__") and hasattr(value, "__getitem__"),
    )
    if isinstance(value, keras.utils.PyDataset):
        raise TypeError(
            f"`batches` has to toss a coin for each example, but a {kind} gives whole batches. "
            "Pass arrays, or an object whose `[i]` is example `i` and whose `len` is their number."
        )
    is_stream = loaded.is_instance(value, "torch.utils.data", "IterableDataset")
    if is_stream or (
        isinstance(value, Iterable) and not is_indexed and not hasattr(value, "shape")
    ):
        raise TypeError(
            f"`batches` has to toss a coin for every example in each step, but a {kind} is a "
            "stream, which gives them only in its own order. Pass arrays, or an object whose `[i]` "
            "is example `i` and whose `len` is their number, such as a PyTorch `Dataset`."
        )
    # An array of HDF5 or Zarr has `chunks`. It is on disk, and converting it would read it all.
    is_array = isinstance(value, list | range) or hasattr(value, "__array__")
    is_lazy = is_indexed and (hasattr(value, "chunks") or not is_array)
    return _Indexed(value) if is_lazy else tensors.to_numpy(value)
