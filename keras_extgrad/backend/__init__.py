"""The one seam to TensorFlow, JAX and PyTorch. `interface.py` says what each part does."""

import importlib
from typing import TYPE_CHECKING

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
