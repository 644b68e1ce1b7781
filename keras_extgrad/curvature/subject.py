"""A user's compiled model, with its data and the weights in question."""

import inspect
import warnings
import zlib
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Any

import keras
import numpy as np

from keras_extgrad.compat import keras as private
from keras_extgrad.core import interception
from keras_extgrad.core.plan import Plan
from keras_extgrad.model import by_example, reading, tasks
from keras_extgrad.model.model import ExtGradModel
from keras_extgrad.model.run import Data
from keras_extgrad.protocol import sites
from keras_extgrad.protocol.catalog import Catalog, NoMatch
from keras_extgrad.values import foreign, structure, tensors
from keras_extgrad.values.arguments import check_counts

_WRAPPER = "_extgrad_curvature"


class _Wrapper:
    """A stock model's, with its compiled functions. Keras neither tracks nor saves it."""

    def __init__(self, model: keras.Model) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* which its wrapper does not run")
            self.model = ExtGradModel(model, name=model.name)
        self.loss = private.compiled_loss(model)
        losses = private.given_loss(model), private.given_loss_weights(model)
        self.model.compile(None, *losses, run_eagerly=model.run_eagerly, auto_scale_loss=False)


def of(model: keras.Model, caller: str) -> ExtGradModel:
    """The model as an `ExtGradModel` with its present loss."""
    foreign.refuse(model, caller)
    if not isinstance(model, keras.Model):
        raise TypeError(f"`{caller}` takes a Keras model, but got {model!r}.")
    if not model.compiled:
        raise ValueError(f"Model '{model.name}' has no loss. Call `compile` before `{caller}`.")
    if isinstance(model, ExtGradModel):
        return model
    known = vars(model).get(_WRAPPER)
    if known is None or known.loss is not private.compiled_loss(model):
        known = vars(model)[_WRAPPER] = _Wrapper(model)
    return known.model


def prepare(model: ExtGradModel, batch: Data) -> tuple[Plan, Data]:
    """The plan of a pass in inference mode that no gradient hook acts in, and its tensors."""
    with interception.paused():
        return model._prepare("gradients", batch, False, (), None)


def reduced(model: ExtGradModel, batch: Data, function: Any, *args: Any) -> Any:
    """`by_example.reduced` in such a pass."""
    plan, data = prepare(model, batch)
    with interception.paused():
        model._hookset.survey(data[0])
        return by_example.reduced(plan, data, model._runtime.traces, function, *args)


def chosen(model: ExtGradModel, weights: Any) -> list[int]:
    """The places among the trainable weights of those that `weights` picks, in its order."""
    places = {id(weight): place for place, weight in enumerate(model.trainable_weights)}
    if weights is None:
        return list(places.values())
    found, catalog = list[int](), Catalog(model)
    for item in weights if isinstance(weights, list | tuple) else [weights]:
        own = [item] if isinstance(item, keras.Variable) else _of_layers(item, catalog, model)
        if not own or any(id(weight) not in places for weight in own):
            raise ValueError(
                f"`weights` has {getattr(item, 'path', item)!r}, which comes to no trainable "
                f"weight of model '{model.name}'. Unfreeze it, or leave it out."
            )
        found += [places[id(weight)] for weight in own]
    if not found:
        raise ValueError("`weights` is empty. Name some, or leave it out for all.")
    return list(dict.fromkeys(found))


def _of_layers(item: Any, catalog: Catalog, model: ExtGradModel) -> list[keras.Variable]:
    """The weights of the layers that `item` picks, or else those whose paths end in it."""
    [site] = sites.parse(item)
    try:
        picked = catalog.choose(site, "`weights`") if catalog.is_choice(site) else [site]
        layers: list[Any] = [catalog.resolve(one, "`weights`")[1] for one in picked]
    except NoMatch:
        if found := [w for w in model.trainable_weights if fnmatchcase(f"/{w.path}", f"*/{item}")]:
            return found
        raise
    return [weight for layer in layers for weight in layer.trainable_weights]


def _as_arrays(value: Any) -> Any:
    """Keras cuts no nested lists of numbers into batches."""
    if isinstance(value, list) and tensors.is_nested_scalars(value):
        return np.asarray(value)
    if isinstance(value, dict):
        return {key: _as_arrays(item) for key, item in value.items()}
    return value


class Examples:
    """Data that is gone through batch by batch, and preprocessed if the model is a task.

    Args:
        model: The model.
        data: `(x, y)`, `(x, y, sample_weight)` or a dataset.
        name: The argument that it was given as.
        batch_size: The rows in a batch of arrays.
        verbose: The progress bar of each pass.
    """

    def __init__(
        self, model: ExtGradModel, data: Any, name: str, batch_size: int, verbose: int | str
    ) -> None:
        check_counts(batch_size=batch_size)
        self._task, self._name, self._size, self._verbose = model._task, name, batch_size, verbose
        if isinstance(data, tuple) and not 1 <= len(data) <= 3:
            raise ValueError(f"`{name}` has {len(data)} parts. Pass `(x, y)` or a dataset.")
        self._data: Any = keras.utils.unpack_x_y_sample_weight(
            data if isinstance(data, tuple) else (data,)
        )
        if self._task is not None:
            self._data = tasks.raw_dataset(self._data, batch_size), None, None
        else:
            self._data = tuple(map(_as_arrays, self._data))

    def __iter__(self) -> Iterator[Data]:
        is_empty, (x, y, weights) = True, self._data
        for batch in reading.batches(x, y, weights, self._size, verbose=self._verbose):
            if tensors.rows(batch[0]):
                is_empty = False
                yield batch if self._task is None else tasks.preprocess(self._task, *batch)
        if is_empty:
            raise ValueError(f"`{self._name}` has no rows. Pass data with at least one.")

    def check_order(self, *, is_repeated: bool) -> None:
        """Raises for data whose examples have no places that a result could refer to."""
        source = self._data[0]
        if inspect.isgenerator(source) and is_repeated:
            raise TypeError(
                f"`{self._name}` is a generator, which can be read only once, but several passes "
                "are needed. Pass arrays, a dataset or a loader."
            )
        if (
            reading.is_dataset(source)
            and not inspect.isgenerator(source)
            and self._start() != self._start()
        ):
            raise ValueError(
                f"`{self._name}` starts with other values in each pass, so the result could not be "
                "matched to its examples. Turn off its shuffling and its augmentation."
            )

    def _start(self) -> int:
        """A checksum of the first batches."""
        batches = reading.batches(self._data[0], steps=4, verbose=0)
        leaves = (np.asarray(leaf) for batch in batches for leaf in structure.present(batch))
        return zlib.crc32(
            b"".join((a.astype(str) if a.dtype.hasobject else a).tobytes() for a in leaves)
        )
