"""The running means of what attached hooks log."""

import collections
from typing import Any

import numpy as np

from keras_extgrad import backend
from keras_extgrad.attached import steps
from keras_extgrad.backend.interface import RunningSum
from keras_extgrad.core import logs
from keras_extgrad.values.types import Tensor


class RunningLogs:
    """Unlike a metric, it needs no one to carry its variables through a compiled step.

    Attributes:
        quiet: The keys that a progress bar is to leave out.
    """

    def __init__(self) -> None:
        self.quiet: set[str] = set()
        self._owners: dict[str, int] = {}
        self._groups: dict[tuple[str, tuple[Any, ...], object], RunningSum] = {}
        self._withdrawn: set[object] = set()

    def add(
        self, entries: dict[Any, Any], overflow: Tensor = None, *, early: object = None
    ) -> None:
        """Takes the "log" entries of a ledger. What an `overflow` has spoilt is left out."""
        phase = getattr(steps.current(), "phase", "train")
        if not entries or phase == "predict":
            return
        key = "val_" if phase == "test" else "", tuple(entries), early
        if key not in self._groups:
            logs.enrol(entries, self._owners, self.quiet)
            self._groups[key] = backend.compiler.running_sum((2, len(logs.labels(entries))))
        self._groups[key].add(logs.stacked(entries, overflow))

    def withdraw(self, early: object) -> None:
        """Leaves out all that is added under `early`. A compiled function goes on adding to it."""
        self._withdrawn.update(() if early is None else [early])

    def read(self) -> dict[str, float]:
        totals: dict[str, np.ndarray] = collections.defaultdict(lambda: np.zeros(2))
        for (prefix, keys, early), group in self._groups.items():
            if early in self._withdrawn:
                continue
            for label, pair in zip(logs.labels(keys), group.read().T, strict=True):
                totals[prefix + label] += pair
        logs.warn_of_skips((label, total) for label, (total, _) in totals.items())
        return {
            label: float(total if label == logs.SKIPPED else total / weight)
            for label, (total, weight) in totals.items()
            if weight and logs.FAILED not in label
        }

    def reset(self) -> None:
        for group in self._groups.values():
            group.reset()
