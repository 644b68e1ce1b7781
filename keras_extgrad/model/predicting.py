"""Gathers each row's gradients over a whole dataset."""

import itertools
import warnings
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_extgrad import private
from keras_extgrad.model import gradients
from keras_extgrad.model.gradients import Gradients
from keras_extgrad.model.run import Data
from keras_extgrad.values import structure, tensors
from keras_extgrad.values.types import Nested

# Takes a batch, and gives the gradients of the mean of its rows' own losses.
OfRows = Callable[[Data], Gradients]


def gather(
    model: keras.Model, of_rows: OfRows, adapter: Any, *, steps: int | None, verbose: int | str
) -> Gradients:
    """Runs through the batches of one of Keras's data adapters."""
    count = min(filter(None, (steps, adapter.num_batches)), default=None)
    bar = keras.utils.Progbar(count, verbose=1 if verbose == "auto" else verbose)
    found, done, are_apart = _Rows(), 0, None
    adapter.on_epoch_begin()
    try:
        for batch in itertools.islice(adapter.get_numpy_iterator(), steps):
            batch = keras.utils.unpack_x_y_sample_weight(batch)
            rows = tensors.rows(batch[0])
            if are_apart is not False and rows:
                whole = _as_numpy(of_rows, batch)
                if are_apart is None and rows > 1:
                    are_apart = _are_apart(model, of_rows, batch, whole)
                if are_apart is not False:
                    found.append(whole)
            for index in range(rows) if are_apart is False else ():
                found.append(_as_numpy(of_rows, _row(batch, index)))
            bar.update(done := done + 1, finalize=False)
    finally:
        adapter.on_epoch_end()
    if found.values is None:
        raise ValueError("`predict_gradients` got no rows. Pass data with at least one.")
    bar.target = done
    bar.update(done, finalize=True)
    return gradients.without_step(**found.values)


def _as_numpy(of_rows: OfRows, batch: Data) -> dict[str, Nested]:
    grads, rows = of_rows(batch), tensors.rows(batch[0])
    found = {"inputs": grads.inputs, "at": dict(grads.at)}
    found = structure.map_present(lambda g: ops.convert_to_numpy(g) * rows, found)
    shown = {"activations": dict(grads.activations), "output": grads.output}
    found |= structure.map_present(_array, shown)
    for path, leaf in keras.tree.flatten_with_path(found):
        if leaf is not None and leaf.shape[:1] != (rows,):
            raise ValueError(
                f"`predict_gradients` needs one row for each of the batch's {rows}, but "
                f"{_name(path)} has shape {leaf.shape}. Use `gradients` for such a tensor."
            )
    return found


def _array(value: Any) -> np.ndarray | None:
    return ops.convert_to_numpy(value) if structure.is_tensor(value) else None


def _name(path: tuple[Any, ...]) -> str:
    return f"`{path[0]}{''.join(f'[{step!r}]' for step in path[1:])}`"


def _row(batch: Nested, index: int) -> Nested:
    return structure.map_present(lambda leaf: leaf[index : index + 1], batch)


def _are_apart(model: keras.Model, of_rows: OfRows, batch: Data, whole: dict[str, Nested]) -> bool:
    """Whether the first and the last row get in their batch what they get alone."""
    layers = private.sublayers(model, recursive=True)
    rounding = 0.05 if any("float16" in layer.compute_dtype for layer in layers) else 0.005
    for index in (0, tensors.rows(batch[0]) - 1):
        alone = _as_numpy(of_rows, _row(batch, index))
        both = (structure.present([found["inputs"], found["at"]]) for found in (whole, alone))
        for of_all, of_one in zip(*both, strict=True):
            error = np.abs(of_all[index] - of_one[0]).max(initial=0)
            if error > rounding * np.abs(of_all).max(initial=0):
                warnings.warn(
                    "A row's gradient depends on the rest of its batch, through a layer, the loss "
                    "or a hook, or is random. So `predict_gradients` takes one row at a time, "
                    "which is slower. Pass `batch_size=1` to do so without this warning.",
                    stacklevel=4,
                )
                return False
    return True


class _Rows:
    """Nested arrays that grow in place, where joining the batches would hold each row twice."""

    values: Nested = None

    def append(self, batch: Nested) -> None:
        if self.values is None:
            self.values = structure.map_present(lambda leaf: np.array(leaf, order="C"), batch)
            return
        old, new = (
            {path: leaf for path, leaf in keras.tree.flatten_with_path(side) if leaf is not None}
            for side in (self.values, batch)
        )
        for path in old | new:
            shapes = [side[path].shape[1:] if path in side else None for side in (old, new)]
            if shapes[0] != shapes[1]:
                raise ValueError(
                    f"The rows of {_name(path)} have shape {shapes[0]} in one batch and "
                    f"{shapes[1]} in another, so they cannot be joined. Pad all batches alike."
                )
        for path, array in old.items():
            start = len(array)
            array.resize((start + len(new[path]), *array.shape[1:]), refcheck=False)
            array[start:] = new[path]
