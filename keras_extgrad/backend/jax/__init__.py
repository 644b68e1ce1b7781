"""JAX: pure functions, with Keras's variables carried in and out as values."""

from ..interface import Devices
from .autodiff import Autodiff, Values
from .compiler import Compiler
from .training import Replicas, Trainer, Training

__all__ = ["Autodiff", "Compiler", "Devices", "Replicas", "Trainer", "Training", "Values"]
