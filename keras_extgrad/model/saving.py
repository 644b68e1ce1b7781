"""What an `ExtGradModel` adds to a `.keras` or weights file."""

import contextlib
import contextvars
import json
import os
import types
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from keras_extgrad.compat import keras as private
from keras_extgrad.model import references, slots
from keras_extgrad.protocol import config as configs
from keras_extgrad.protocol import sites
from keras_extgrad.protocol.hook import GradientHook
from keras_extgrad.values import structure, tensors
from keras_extgrad.values.types import Nested

# In format 1, the optimizer has no slots for a weight that a hook has made or refers to. A file
# without such a weight is still written as format 1.
FORMAT = 2

# The file that a model's `save` or `save_weights` is writing, for a hook or a layer that keeps a
# part of its state somewhere else.
destination = contextvars.ContextVar[str | None]("destination", default=None)


@contextlib.contextmanager
def writing(filepath: Any) -> Iterator[None]:
    token = destination.set(
        os.fspath(filepath) if isinstance(filepath, str | os.PathLike) else None
    )
    try:
        yield
    finally:
        destination.reset(token)


def get_config(model: Any, arguments: configs.Arguments) -> dict[str, Any]:
    """The constructor's arguments, with the model that `inputs` and `outputs` made as `net`."""

    def is_net(value: Any) -> bool:
        return tensors.is_symbolic(value) or (value is not None and value is model.wrapped)

    given = dict(arguments.named)
    named = {k: v for k, v in given.items() if k not in ("inputs", "outputs") or not is_net(v)}
    if len(named) < len(given) or any(map(is_net, arguments.positional)):
        named = {"wrapped": model.wrapped, **{k: v for k, v in named.items() if v is not None}}
    named.update(
        name=model.name,
        trainable=model.trainable,
        dtype=model.dtype_policy,
        hooks=list(model.hooks),
        micro_batches=model.micro_batches,
        whole_batch=model.whole_batch,
    )
    with sites.saved_with(model._hookset.catalog().locate), references.saving(model):
        return configs.serialize(named)


def from_config(cls: Any, config: dict[str, Any]) -> Any:
    config = dict(config)
    saved, args = config.pop("hooks", None), []
    waits = references.has_parts(saved)  # Hooks that were given a part of the model need it built.
    if "wrapped" in config:
        with private.building_at_once() if waits else contextlib.nullcontext():
            args.append(keras.saving.deserialize_keras_object(config.pop("wrapped")))
    settings = "trainable", "dtype", "micro_batches", "whole_batch"
    later = {key: config.pop(key) for key in settings if key in config}
    is_older = "whole_batch" not in later
    # A subclass may pass these to `super().__init__` itself, so it gets only those that it names.
    named = configs.parameters(cls)
    config.update({key: later.pop(key) for key in list(later) if key in named})
    hooks = None
    if "hooks" in named:
        hooks = None if waits else references.load_hooks(saved or [])
        config["hooks"] = [] if waits else hooks
    name = config.pop("name", None)
    if name is not None and "name" in named:
        config["name"] = name
    with configs.dtype_policy(keras.saving.deserialize_keras_object(later.get("dtype"))):
        model = configs.construct(cls, config, *args, optional=())
    model.name = name or model.name
    model.micro_batches = later.get("micro_batches", model.micro_batches)
    model.whole_batch = not is_older and later.get("whole_batch", model.whole_batch)
    vars(model)["_is_older_file"] = is_older
    if not later.get("trainable", True):
        model.trainable = False
    if saved is not None:
        _adopt(model, references.load_hooks(saved, model) if hooks is None else hooks)
    return model


def migrate_whole_batch(model: Any) -> None:
    """Lets a compiled model from a file without `whole_batch` go on as it trained.

    Its parts counted by their rows, which is `whole_batch=False`. But a loss that divided by
    something else, such as the unmasked positions, was that of the whole batch already.
    """
    if not vars(model).pop("_is_older_file", False) or model._hookset.has_own_loss:
        return
    found = [
        loss.get_config() for loss in keras.tree.flatten(model.loss) if isinstance(loss, keras.Loss)
    ]
    model.whole_batch = any(
        config.get("reduction", "mean") not in ("mean", "sum_over_batch_size")
        or config.get("ignore_class") is not None
        for config in found
    ) or any(
        isinstance(layer, keras.layers.Masking) or getattr(layer, "mask_zero", False)
        for layer in private.sublayers(model, recursive=True)
    )


def _adopt(model: Any, hooks: list[GradientHook]) -> None:
    """Swaps in the saved hooks, also in the attributes where a subclass keeps its own."""
    saved = {id(own): hook for own, hook in zip(model.hooks, hooks, strict=False)}
    for name, value in list(vars(model).items()):
        if isinstance(value, GradientHook) and type(saved.get(id(value))) is type(value):
            setattr(model, name, saved[id(value)])
    model.hooks = hooks


def get_specs(model: Any) -> dict[str, Any] | None:
    """What it takes to build the model and its hooks as they are now."""
    if model._hookset.inputs is None:
        return None
    return store_specs({"inputs": model._hookset.inputs, "labels": model._hookset.labels})


def store_specs(specs: Nested) -> Any:
    """Nested `keras.KerasTensor`s for JSON. Keras would forget that one is sparse or ragged."""

    def store(spec: keras.KerasTensor) -> dict[str, Any]:
        config = {"shape": list(spec.shape), "dtype": spec.dtype, "layout": tensors.layout_of(spec)}
        return {"class_name": "__keras_tensor__", "config": config}

    return keras.saving.serialize_keras_object(structure.map_present(store, specs))


def restore_specs(value: Any) -> Any:
    """The reverse of `store_specs`."""
    if isinstance(value, dict) and value.get("class_name") == "__keras_tensor__":
        config = restore_specs(value["config"])
        return keras.KerasTensor(
            tuple(config["shape"]), config["dtype"], **config.get("layout", {})
        )
    if isinstance(value, dict) and value.get("class_name") == "__tuple__":
        return tuple(map(restore_specs, value["config"]["value"]))
    if isinstance(value, dict):
        return {key: restore_specs(item) for key, item in value.items()}
    return [restore_specs(item) for item in value] if isinstance(value, list | tuple) else value


def build_from_specs(model: Any, specs: dict[str, Any]) -> None:
    model._hookset.plan_for(restore_specs(specs["inputs"]), restore_specs(specs["labels"]))


def settle_optimizer(model: Any) -> None:
    """Gives a built optimizer the slots that it will have when the model is loaded."""
    if getattr(getattr(model, "optimizer", None), "built", False):
        slots.build_optimizer(model)


class Progress(keras.Layer):
    """Saves what resuming needs and Keras leaves out.

    That is the step count, the state of the random generators, and enough to build the hooks and
    the optimizer before their values are read. Keras loads attributes in the order of their names,
    so the model keeps this under one that comes before `hooks`.
    """

    def __init__(self, model: Any) -> None:
        super().__init__(name="extgrad", dtype="float32")
        # Keras would take a model in an attribute for a sublayer.
        self._owner, self.built = types.SimpleNamespace(model=model), True

    def _seeds(self) -> dict[str, keras.Variable]:
        model = self._owner.model
        holders = {"model": model, **{f"hook{i}": hook for i, hook in enumerate(model.hooks)}}
        return {
            f"seed_{name}_{index}": variable
            for name, holder in holders.items()
            for index, variable in enumerate(private.seed_states(holder))
        }

    def save_own_variables(self, store: Any) -> None:
        model = self._owner.model
        optimizer = getattr(model, "optimizer", None)
        settle_optimizer(model)
        header = {
            "format": FORMAT if slots.shared_with_hooks(model) else 1,
            "specs": get_specs(model),
            "optimizer_built": optimizer is not None and optimizer.built,
        }
        store["header"] = np.frombuffer(json.dumps(header).encode(), np.uint8)
        for key, variable in {"step": model._step_counter, **self._seeds()}.items():
            store[key] = np.asarray(variable.numpy(), np.int64)

    def load_own_variables(self, store: Any) -> None:
        keys = set(store.keys())
        if "header" not in keys:
            return  # The weights of a plain Keras model.
        model = self._owner.model
        header = json.loads(np.asarray(store["header"]).tobytes())
        if header["format"] > FORMAT:
            raise ValueError(
                f"This file has keras_extgrad format {header['format']}, but this release reads "
                f"formats up to {FORMAT}. Upgrade keras_extgrad."
            )
        if header["specs"] is not None:
            build_from_specs(model, header["specs"])
        if header["optimizer_built"] and model.compiled:
            slots.build_optimizer(model)
            if header["format"] == 1 and (shared := slots.shared_with_hooks(model)):
                # The optimizer loads as it was saved, and gets the new slots later.
                slots.optimize_only(model, set(map(id, model.trainable_variables)) - shared)
                model._hookset.has_new_weights = True
        for key, variable in {"step": model._step_counter, **self._seeds()}.items():
            if key in keys:
                variable.assign(np.asarray(store[key]).astype(variable.dtype))
