"""The one seam to TensorFlow, JAX and PyTorch.

`interface` lists what the core and several features need. What only one feature needs is in that
feature's folder `backends/`, from which `load` picks the module.
"""

import importlib.util
from typing import TYPE_CHECKING, TypeVar

import keras

from keras_extgrad.backend import interface

_name = keras.config.backend()
if _name not in ("tensorflow", "jax", "torch"):
    raise RuntimeError(
        f"keras_extgrad needs a Keras backend that computes gradients, but the backend is "
        f"{_name!r}. Set KERAS_BACKEND to 'tensorflow', 'jax' or 'torch' before importing Keras."
    )

_module = importlib.import_module(f"keras_extgrad.backend.{_name}")

values: interface.Values = _module.Values()
autodiff: interface.Autodiff = _module.Autodiff()
compiler: interface.Compiler = _module.Compiler()
devices: interface.Devices = _module.Devices()
replicas: interface.Replicas = _module.Replicas()
training: interface.Training = _module.Training()
if TYPE_CHECKING:
    Trainer = interface.Trainer
else:
    Trainer = _module.Trainer

_Base = TypeVar("_Base")


def load(base: type[_Base]) -> _Base:
    """An instance of a feature's class `base`, in the form for the running backend.

    That is the subclass of the same name in the module `tensorflow`, `jax` or `torch` beside
    `base`'s own. A backend without such a module gets `base` itself.
    """
    name = f"{base.__module__.rpartition('.')[0]}.{_name}"
    if importlib.util.find_spec(name) is None:
        return base()
    return getattr(importlib.import_module(name), base.__name__)()
