"""Gives the wrapper of a KerasHub task the raw data that the task itself takes."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import keras

from keras_extgrad.model import tasks
from keras_extgrad.model.wrapper import Wrapper
from keras_extgrad.values import structure, tensors


def _over_dataset(name: str) -> Callable[..., Any]:
    """The method `fit`, `evaluate` or `predict`."""

    @functools.wraps(getattr(keras.Model, name))
    def method(self: "Preprocessing", *args: Any, **kwargs: Any) -> Any:
        stock = getattr(super(Preprocessing, self), name)
        if (task := self._task) is None:
            return stock(*args, **kwargs)
        options = inspect.signature(stock).bind(*args, **kwargs).arguments
        options.update(options.pop("kwargs", {}))
        data = [options.pop(key, None) for key in ("x", "y", "sample_weight")]
        size, held_out = options.pop("batch_size", None), options.get("validation_data")
        if (share := options.pop("validation_split", 0)) and held_out is None:
            data, held_out = tasks.split(tuple(data), share)
        if held_out is not None:
            held_out = keras.utils.unpack_x_y_sample_weight(held_out)
            own_size = options.pop("validation_batch_size", None) or size
            options["validation_data"] = tasks.dataset(task, held_out, own_size)
        if name == "fit" and not isinstance(data[0], keras.utils.PyDataset):
            options.setdefault("shuffle", False)  # As in the task's own `fit`.
        return stock(tasks.dataset(task, tuple(data), size), **options)

    return method


def _on_batch(name: str) -> Callable[..., Any]:
    @functools.wraps(getattr(keras.Model, name))
    def method(self: "Preprocessing", *args: Any, **kwargs: Any) -> Any:
        stock = getattr(super(Preprocessing, self), name)
        if (task := self._task) is None:
            return stock(*args, **kwargs)
        options = inspect.signature(stock).bind(*args, **kwargs).arguments
        keys = ["x"] if name == "predict_on_batch" else ["x", "y", "sample_weight"]
        data = tasks.preprocess(task, *(options.pop(key, None) for key in keys))
        return stock(*structure.map_present(tensors.to_numpy, data[: len(keys)]), **options)

    return method


class Preprocessing(Wrapper):
    """Keras's loops, which get their data by way of the preprocessor if there is one."""

    @property
    def _task(self) -> keras.Model | None:
        """The wrapped model, if the wrapper takes raw data for it."""
        return tasks.of(self.wrapped) if self._only_wraps else None

    fit, evaluate, predict = map(_over_dataset, ("fit", "evaluate", "predict"))
    train_on_batch, test_on_batch, predict_on_batch = (
        _on_batch(f"{phase}_on_batch") for phase in ("train", "test", "predict")
    )
