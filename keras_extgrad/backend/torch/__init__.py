"""PyTorch: autograd, run operation by operation."""

from ..interface import Devices, Replicas
from .autodiff import Autodiff
from .compiler import Compiler
from .training import Trainer, Training
from .values import Values

__all__ = ["Autodiff", "Compiler", "Devices", "Replicas", "Trainer", "Training", "Values"]
