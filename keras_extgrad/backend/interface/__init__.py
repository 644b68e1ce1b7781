"""What the core and several features ask of a backend, as one base class for each subject.

A method with a body does what suits a backend with one device that never compiles, or raises.
"""

from .autodiff import Autodiff, Backward, FirstPass, ForwardScope, Pullback
from .compiler import Compiler
from .replicas import Dealing, Devices, Replicas
from .training import StatefulTrainer, Trainer, Training
from .values import Values

__all__ = [
    "Autodiff",
    "Backward",
    "Compiler",
    "Dealing",
    "Devices",
    "FirstPass",
    "ForwardScope",
    "Pullback",
    "Replicas",
    "StatefulTrainer",
    "Trainer",
    "Training",
    "Values",
]
