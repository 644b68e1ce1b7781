"""PyTorch: autograd, run operation by operation."""

from ..interface import Compiler, Devices, Replicas
from .autodiff import Autodiff
from .training import Trainer, Training
from .values import Values

__all__ = ["Autodiff", "Compiler", "Devices", "Replicas", "Trainer", "Training", "Values"]
