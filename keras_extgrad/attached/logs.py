"""The running means of what attached hooks log."""

from typing import Any

import numpy as np

from keras_extgrad.attached import steps
from keras_extgrad.attached.backends import framework
from keras_extgrad.attached.backends.base import RunningSum
from keras_extgrad.core import logs
from keras_extgrad.values.types import Tensor


class RunningLogs(logs.Logs):
    """Keeps the sums outside any metric, since a user's compiled step would not carry those."""

    def __init__(self) -> None:
        super().__init__()
        self._groups: dict[tuple[str, tuple[Any, ...], object], RunningSum] = {}
        self._withdrawn: set[object] = set()

    def add(
        self, entries: dict[Any, Any], is_void: Tensor | None = None, *, provisional: object = None
    ) -> None:
        """Entries that are added with a `provisional` mark can be withdrawn later."""
        phase = getattr(steps.current(), "phase", "train")
        if not entries or phase == "predict":
            return
        key = "val_" if phase == "test" else "", tuple(entries), provisional
        if key not in self._groups:
            self.enrol(entries)
            self._groups[key] = framework.running_sum((2, len(logs.labels(entries))))
        self._groups[key].add(logs.stacked(entries, is_void))

    def withdraw(self, provisional: object) -> None:
        """Ignores all entries with this mark, also those that a compiled function adds later."""
        self._withdrawn.update(() if provisional is None else [provisional])

    def read(self) -> dict[str, float]:
        groups = [item for item in self._groups.items() if item[0][2] not in self._withdrawn]
        if not groups:
            return {}
        columns = [prefix + label for (prefix, keys, _), _ in groups for label in logs.labels(keys)]
        sums = np.concatenate([group.read() for _, group in groups], axis=1)
        logs.warn_of_skips(zip(columns, sums[0], strict=True))
        return logs.numbers(columns, sums)

    def reset(self) -> None:
        for group in self._groups.values():
            group.reset()
