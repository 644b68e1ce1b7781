"""Goes through any data that `fit` takes, batch by batch, with a progress bar."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import keras

from keras_extgrad.compat import keras as private
from keras_extgrad.values.types import Nested


def is_dataset(data: Any) -> bool:
    """Whether `data` yields batches, and is not itself one."""
    if isinstance(data, list | tuple | Mapping | str | bytes) or hasattr(data, "shape"):
        return False
    return isinstance(data, keras.utils.PyDataset) or hasattr(data, "__iter__")


def batches(
    data: Any,
    y: Any = None,
    sample_weight: Any = None,
    batch_size: int | None = None,
    *,
    steps: int | None = None,
    verbose: int | str = "auto",
) -> Iterator[tuple[Nested, Nested, Nested]]:
    """The inputs, labels and sample weights of each batch, as NumPy arrays."""
    adapter = private.data_adapter(data, y, sample_weight, batch_size, steps)
    count = min(filter(None, (steps, adapter.num_batches)), default=None)
    bar, done = keras.utils.Progbar(count, verbose=1 if verbose == "auto" else verbose), 0
    adapter.on_epoch_begin()
    try:
        for batch in itertools.islice(adapter.get_numpy_iterator(), steps):
            yield keras.utils.unpack_x_y_sample_weight(batch)
            bar.update(done := done + 1, finalize=False)
    finally:
        adapter.on_epoch_end()
    if done:
        bar.target = done
        bar.update(done, finalize=True)
