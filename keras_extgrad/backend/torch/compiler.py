"""Nothing is compiled, but tensors do not leave a transformation of `torch.func` either."""

from typing import Any

from .. import interface
from .nodes import transform_level


class Compiler(interface.Compiler):
    def trace_identity(self) -> Any:
        return transform_level()
