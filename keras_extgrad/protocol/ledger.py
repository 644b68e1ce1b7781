"""What hooks leave behind in a step, besides gradients."""

import dataclasses
import functools
from collections.abc import Hashable
from typing import Any, Literal

from keras import ops

from keras_extgrad import backend
from keras_extgrad.values import structure, tensors
from keras_extgrad.values.types import Nested, Same, Tensor

# log: the weighted sum and the weight of a logged value.    total: an accumulated value.
# list: collected values.    loss: a reported loss.    fault: not zero if a check has failed.
# overflow: not zero if a gradient was not finite under dynamic loss scaling.
# gradient, activation: those of one call of a site that a caller asked for.
Kind = Literal["log", "total", "list", "loss", "fault", "overflow", "gradient", "activation"]
WATCHED: tuple[Kind, ...] = "gradient", "activation"


class Refusal(str):
    """The message of a fault in a user's code, and not in one batch.

    A compiled step that cannot raise is skipped, as for any fault. This one is raised afterwards.
    """


def only_if(condition: Tensor, kind: Kind, value: Same) -> Same:
    """The `value` of an entry, or unless `condition` holds, one that adds nothing."""

    def zero(tensor: Tensor) -> Tensor:
        return ops.where(condition, tensor, ops.zeros((), tensors.dtype_of(tensor)))

    def drop(rows: Tensor) -> Tensor:
        return rows[: ops.where(condition, ops.shape(rows)[0], 0)]

    empty = drop if kind == "list" else functools.partial(backend.values.map_entries, zero)
    return structure.map_tensors(empty, value)


class Latest(tuple[str, ...]):
    """Log keys whose values cover the epoch so far, so that each step's replace the last one's."""


class NotFinite(str):
    """The message of a fault that is a NaN or an infinity in a gradient from outside."""


@dataclasses.dataclass
class Ledger:
    """Tensors that add up over the calls, micro-batches and replicas of one step."""

    entries: dict[tuple[Kind, Hashable], Nested] = dataclasses.field(default_factory=dict)

    def add(self, kind: Kind, key: Hashable, value: Nested) -> None:
        if (kind, key) in self.entries:
            join = (lambda a, b: ops.concatenate([a, b])) if kind == "list" else ops.add
            value = structure.map_present(join, self.entries[kind, key], value)
        self.entries[kind, key] = value

    def of(self, kind: Kind) -> dict[Any, Any]:
        return {key: value for (found, key), value in self.entries.items() if found == kind}

    def without(self, *kinds: Kind) -> "Ledger":
        return Ledger({key: value for key, value in self.entries.items() if key[0] not in kinds})

    def __add__(self, other: "Ledger") -> "Ledger":
        result = Ledger(dict(self.entries))
        for (kind, key), value in other.entries.items():
            result.add(kind, key, value)
        return result

    def scaled(self, factor: Any) -> "Ledger":
        """Scales floating-point totals and collected values, each by the power in its key."""

        def scale(degree: Any, value: Tensor) -> Tensor:
            if not backend.values.is_differentiable(value):
                return value
            dtype = tensors.dtype_of(value)
            power = ops.power(tensors.cast(factor, dtype), tensors.cast(degree, dtype))
            return value * backend.values.here(power, value)

        entries: dict[Any, Nested] = dict(self.entries)
        for (kind, key), value in entries.items():
            if kind in ("total", "list") and (degree := key[2]) != 0:
                entries[kind, key] = structure.map_present(functools.partial(scale, degree), value)
        return Ledger(entries)
