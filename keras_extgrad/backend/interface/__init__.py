"""What the package asks of a backend, as one base class for each subject.

A method that has a body does what suits a backend with one device that never compiles.
"""

from .autodiff import Autodiff, Backward, FirstPass, ForwardScope, Pullback
from .compiler import Compiler
from .devices import Devices
from .replicas import Replicas
from .training import StatefulTrainer, Trainer, Training
from .values import Values

__all__ = [
    "Autodiff",
    "Backward",
    "Compiler",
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
