"""Names for the values that differ from one backend to the next."""

from typing import Any, TypeAlias

# A tensor of the backend. It may be ragged or sparse, and in a list of gradients it may be `None`.
Tensor: TypeAlias = Any
Tensors: TypeAlias = list[Tensor]

# A tensor, or lists, tuples and dicts of tensors, with `None` where there is none.
Nested: TypeAlias = Any
