"""Keeps the values of single steps."""

import collections
import json
from typing import Any

import numpy as np
from keras import ops

from keras_extgrad.hooks.monitor.backends import framework
from keras_extgrad.hooks.monitor.backends.base import StepTable
from keras_extgrad.values.types import Tensor

# Some keys, the numbers of some steps, and a row of values for each of those.
_Block = tuple[list[str], np.ndarray, np.ndarray]


class Steps:
    """The last `keep` of every nth step.

    The step itself writes them, to tables that are no part of the model's state. So no callback is
    needed, and a step that raises has left its values by then.
    """

    STORED = ("step_keys", "step_numbers", "step_values")

    def __init__(self, every: int, keep: int) -> None:
        self._every, self._keep = every, keep
        self._tables: dict[tuple[str, ...], StepTable] = {}
        self._loaded: list[_Block] = []

    def put(
        self, keys: list[str], values: Tensor, step: Tensor, is_kept: Tensor | None = None
    ) -> None:
        if tuple(keys) not in self._tables:
            self._tables[tuple(keys)] = framework.step_table(self._keep + 1, len(keys))
        is_due = ops.equal(step % self._every, 0)
        is_due = is_due if is_kept is None else ops.logical_and(is_due, is_kept)
        # Other steps go to a spare row. For a conditional, the host would wait for the device.
        row = ops.where(is_due, step // self._every % self._keep, ops.full_like(step, self._keep))
        self._tables[tuple(keys)].put(row, step, values)

    def read(self) -> dict[str, np.ndarray]:
        keys, numbers, values = self._joined()
        return {"step": numbers, **dict(zip(keys, values.T, strict=True))}

    def _joined(self) -> _Block:
        now = [key for keys in self._tables for key in keys]
        blocks = [(_renamed(keys, now), steps, values) for keys, steps, values in self._loaded]
        for keys, table in self._tables.items():
            steps, values = (part[: self._keep] for part in table.read())
            blocks.append((list(keys), steps[steps >= 0], values[steps >= 0]))
        blocks = [block for block in blocks if len(block[1])]
        numbers = np.unique([step for _, steps, _ in blocks for step in steps]).astype("int64")
        numbers = numbers[-self._keep :]
        distinct = dict.fromkeys(key for names, _, _ in blocks for key in names)
        columns = {key: place for place, key in enumerate(distinct)}
        result = np.full((len(numbers), len(columns)), np.nan, "float32")
        for names, steps, values in blocks:
            is_recent = steps >= numbers[0]
            rows = np.searchsorted(numbers, steps[is_recent])
            result[np.ix_(rows, [columns[key] for key in names])] = values[is_recent]
        return list(columns), numbers, result

    def save(self, store: Any) -> None:
        keys, *arrays = self._joined()
        encoded = np.frombuffer(json.dumps(keys).encode(), np.uint8)
        for name, array in zip(self.STORED, [encoded, *arrays], strict=True):
            store[name] = array

    def load(self, store: dict[str, Any]) -> None:
        """Forgets all steps but those that were saved, as the model forgets their updates."""
        for table in self._tables.values():
            table.reset()
        self._loaded = []
        if store:
            keys, numbers, values = (np.array(store[name]) for name in self.STORED)
            self._loaded = [(json.loads(keys.tobytes()), numbers, values)]


def _renamed(saved: list[str], now: list[str]) -> list[str]:
    """The path of a weight may start otherwise once Keras has loaded its model."""

    def end(key: str) -> tuple[str, ...]:
        return tuple(key.split("/")[-3:])

    new, kept = collections.defaultdict[Any, list[str]](list), set(saved) & set(now)
    for key in reversed(now):
        new[end(key)] += [] if key in kept else [key]
    return [new[end(key)].pop() if key not in kept and new[end(key)] else key for key in saved]
