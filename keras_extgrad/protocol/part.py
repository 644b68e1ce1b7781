"""The rows that one pass sees."""

import dataclasses
from typing import Any

from keras import ops

from keras_extgrad.values import tensors
from keras_extgrad.values.types import Nested, Tensor


@dataclasses.dataclass(frozen=True)
class Part:
    """A whole batch, or the rows of one replica or micro-batch.

    Attributes:
        size: The number of rows in the whole batch, over all micro-batches and replicas.
        rows: The number of these rows, or `None` if they are all of it.
        index: Which of the micro-batches they are.
        replica: Which of the replicas has them.
        replicas: How many replicas there are.
    """

    x: Nested = None
    y: Nested = None
    sample_weight: Nested = None
    size: Any = None
    rows: Any = None
    index: int = 0
    replica: Any = 0
    replicas: int = 1

    @property
    def is_whole(self) -> bool:
        return self.rows is None

    def share(self, dtype: str = "float32") -> Tensor:
        """The fraction of the whole batch that these rows are, unless they are all of it."""
        return ops.divide_no_nan(tensors.cast(self.rows, dtype), tensors.cast(self.size, dtype))
