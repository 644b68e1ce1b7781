"""PyTorch: autograd, run operation by operation."""

from .autodiff import Autodiff
from .compiler import Compiler
from .devices import Devices
from .replicas import Replicas
from .training import Trainer, Training
from .values import Values

__all__ = ["Autodiff", "Compiler", "Devices", "Replicas", "Trainer", "Training", "Values"]
