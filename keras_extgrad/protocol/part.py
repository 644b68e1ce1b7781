"""The rows that one pass runs on, and their place in the batch."""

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
        index: Which of the micro-batches they are. In a compiled loop it is a tensor.
        count: How many micro-batches were asked for.
        replica: Which of the replicas has them.
        replicas: How many replicas there are.
        may_be_empty: Whether they may be no rows at all, as at the end of a replica's epoch.
        whole_batch: False if each part is a batch of its own, which counts by its rows.
        counts: For a replica's copy of the whole batch, whether it is the one that counts.
        all_y: In a micro-batch, the labels of the whole batch, unless other replicas have some.
    """

    x: Nested = None
    y: Nested = None
    sample_weight: Nested = None
    size: Any = None
    rows: Any = None
    index: Any = 0
    count: int = 1
    replica: Any = 0
    replicas: int = 1
    may_be_empty: bool = False
    whole_batch: bool = True
    counts: Tensor | None = None
    all_y: Nested = None

    @property
    def is_whole(self) -> bool:
        return self.rows is None

    @property
    def is_split(self) -> bool:
        """Whether the step has other passes too: over other rows, or on other replicas' copies."""
        return not self.is_whole or self.counts is not None

    @property
    def is_first(self) -> bool:
        """Whether it is its replica's first micro-batch, which is never in a compiled loop."""
        return isinstance(self.index, int) and self.index == 0

    def share(self, dtype: str = "float32") -> Tensor:
        """The fraction of the whole batch that these rows are, unless they are all of it."""
        return ops.divide_no_nan(tensors.cast(self.rows, dtype), tensors.cast(self.size, dtype))
