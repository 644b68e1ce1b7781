"""Runs the preprocessor of a KerasHub task, which its `fit` and `predict` run and its `call` not.

A task is any model with `preprocess_samples`, so KerasHub is never imported.
"""

import contextlib
import inspect
import operator
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_extgrad import autodiff
from keras_extgrad.model import reading
from keras_extgrad.values import structure, tensors
from keras_extgrad.values.types import Nested

Data = tuple[Nested, Nested, Nested]

# The datasets that yield preprocessed batches.
preprocessed = weakref.WeakSet[Any]()


def is_task(model: Any) -> bool:
    return hasattr(type(model), "preprocess_samples")


def of(model: Any) -> keras.Model | None:
    """`model`, if it has anything to preprocess."""
    return model if is_task(model) and getattr(model, "preprocessor", True) is not None else None


def as_rows(value: Any) -> Any:
    """Raw data as arrays. As for a task, a list is one array, and a tuple or a dict several."""
    if isinstance(value, Mapping):
        return {key: as_rows(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return tuple(map(as_rows, value))
    if value is None or ops.is_tensor(value):
        return value
    if isinstance(value, list) and value and isinstance(value[0], str | bytes):
        return np.array(value, object)  # NumPy's own strings are all as long as the longest.
    array = tensors.to_numpy(value)
    return array.astype(keras.config.floatx()) if array.dtype == "float64" else array


def preprocess(task: keras.Model, x: Any, y: Any = None, sample_weight: Any = None) -> Data:
    """What the task's network and loss get for one raw batch."""

    def given(leaf: Any) -> Any:
        if not isinstance(leaf, np.ndarray) or leaf.dtype.kind not in "OSU":
            return leaf
        decode = np.frompyfunc(
            lambda item: item.decode() if isinstance(item, bytes) else item, 1, 1
        )
        return decode(leaf).tolist()

    raw = as_rows((x, y, sample_weight))
    if any(not len(leaf.shape) for leaf in structure.present(raw[0])):
        raise ValueError(f"Model '{task.name}' takes a batch, but got {x!r}. Put it in a list.")
    try:
        found = task.preprocess_samples(*structure.map_present(given, raw))
    except Exception as error:
        error.add_note(
            f"This is the preprocessor of model '{task.name}', which takes raw data as in "
            "`predict`. To pass preprocessed data, set the model's `preprocessor` to None."
        )
        raise
    return keras.utils.unpack_x_y_sample_weight(found)


def differentiate(task: keras.Model, data: Data) -> tuple[Data, Callable[[Nested], Nested]]:
    """`preprocess`, and what takes the gradient of its inputs back to the raw ones.

    That has `None` for text and integers, and if the backend cannot follow the preprocessor.
    """
    x, *rest = as_rows(data)
    floats = structure.map_present(ops.convert_to_tensor, tensors.floats_of(x))

    def function(floats: Nested) -> tuple[Nested, Nested]:
        inputs = keras.tree.map_structure(lambda a, b: b if a is None else a, floats, x)
        inputs, *labels = preprocess(task, inputs, *rest)
        return tensors.as_batch(inputs), tensors.as_batch(labels)

    if structure.present(floats):
        with contextlib.suppress(Exception):  # An error of the preprocessor's own comes again.
            inputs, (y, weights), pullback = autodiff.vjp(function, floats, nestable=True)
            return (inputs, y, weights), lambda grad: pullback(_like(grad, inputs), keep=True)
    return preprocess(task, x, *rest), lambda _: structure.map_present(lambda _: None, x)


def _like(gradient: Nested, inputs: Nested) -> Nested:
    def cast(leaf: Any, like: Any) -> Any:
        return None if leaf is None else tensors.cast(leaf, tensors.dtype_of(like))

    return structure.map_like(cast, gradient, inputs)


class _Batches(keras.utils.PyDataset):
    """Raw arrays in batches. Keras's own adapter takes no text."""

    def __init__(self, data: Data, size: int) -> None:
        super().__init__()
        self._data, self._size = structure.map_present(tensors.to_numpy, as_rows(data)), size
        counts = {leaf.shape[:1] for leaf in structure.present(self._data)}
        if len(counts) != 1 or counts == {()}:
            raise ValueError(
                "The inputs, labels and weights must have one row for each example, but have first "
                f"axes of {sorted(counts)}. Put a single example in a list."
            )
        [(self._rows,)] = counts

    def __len__(self) -> int:
        return -(-self._rows // self._size)

    def __getitem__(self, index: int) -> Any:
        rows = slice(index * self._size, (index + 1) * self._size)
        return _packed(structure.map_present(lambda leaf: leaf[rows], self._data))


class _Mapped(keras.utils.PyDataset):
    def __init__(self, source: keras.utils.PyDataset, function: Callable[[Any], Any]) -> None:
        super().__init__(source.workers, source.use_multiprocessing, source.max_queue_size)
        self._source, self._function = source, function
        self.on_epoch_begin, self.on_epoch_end = source.on_epoch_begin, source.on_epoch_end

    @property
    def num_batches(self) -> int | None:
        return self._source.num_batches

    def __getitem__(self, index: int) -> Any:
        return self._function(self._source[index])


def _packed(data: Data) -> tuple[Nested, ...]:
    x, y, sample_weight = data
    if sample_weight is None:
        return (x,) if y is None else (x, y)
    return x, () if y is None else y, sample_weight  # TensorFlow's datasets cannot carry `None`.


def split(data: Data, share: float) -> tuple[Any, Any]:
    """The rows to train on, and the last `share` of them, as `validation_split` has it."""
    if reading.is_dataset(data[0]):
        raise ValueError("`validation_split` needs arrays. With a dataset, pass `validation_data`.")
    rows = as_rows(data)
    cut = int((count := len(structure.present(rows)[0])) * (1 - share))
    if not 0 < cut < count:
        raise ValueError(
            f"`validation_split={share}` leaves {cut} of {count} rows to train on. Use a share "
            "that leaves some on both sides."
        )
    first, last = (
        structure.map_present(operator.itemgetter(own), rows)
        for own in (slice(cut), slice(cut, None))
    )
    return first, last


def raw_dataset(data: Data, batch_size: int | None) -> Any:
    """A task's data as something that yields raw batches."""
    x, y, sample_weight = data
    if not reading.is_dataset(x):
        return _Batches(data, batch_size or 32)
    if y is not None or sample_weight is not None:
        raise ValueError(
            f"The data are a {type(x).__name__}, so leave out `y` and `sample_weight`, and let it "
            "yield them."
        )
    return x


def dataset(task: keras.Model, data: Data, batch_size: int | None) -> Any:
    """The same with preprocessed batches."""

    def of_batch(batch: Any) -> tuple[Nested, ...]:
        found = preprocess(task, *keras.utils.unpack_x_y_sample_weight(batch))
        return _packed(structure.map_present(tensors.to_numpy, found))

    source = raw_dataset(data, batch_size)
    if source in preprocessed:
        return source
    found: Any
    if isinstance(source, keras.utils.PyDataset):
        found = _Mapped(source, of_batch)
    elif inspect.isgenerator(source):
        found = (of_batch(batch) for batch in source)
    elif hasattr(source, "element_spec"):  # Of `tf.data`, in whose graph a task preprocesses too.
        found = source.map(task.preprocess_samples, num_parallel_calls=-1).prefetch(-1)
    elif hasattr(source, "map"):
        found = source.map(of_batch)
    else:
        raise TypeError(
            f"The preprocessor of model '{task.name}' cannot be mapped over a "
            f"{type(source).__name__}. Pass arrays, a `tf.data` or Grain dataset, or a `PyDataset`."
        )
    preprocessed.add(found)
    return found
