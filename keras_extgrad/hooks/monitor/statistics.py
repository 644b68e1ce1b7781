"""Turns the raw sums of a step into statistics, and those of many steps into series."""

import collections
import dataclasses
from collections.abc import Container, Mapping, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_extgrad.hooks import entries, norms
from keras_extgrad.hooks.monitor.backends import framework
from keras_extgrad.values.types import MaybeTensor, Tensor

# The columns of `framework.measure`.
NORM, ZEROS, NONFINITE, SIZE = range(4)


@dataclasses.dataclass(frozen=True)
class Measured:
    """One row of measures for each of some sites or weights, so that few operations serve all."""

    names: list[str]
    rows: MaybeTensor

    def __getitem__(self, column: int) -> Tensor:
        return self.rows[:, column]

    def __add__(self, other: "Measured") -> "Measured":
        if not self.names or not other.names:
            return self if self.names else other
        return Measured(self.names + other.names, framework.join([self.rows, other.rows]))

    def without(self, names: Container[str]) -> "Measured":
        places = [place for place, name in enumerate(self.names) if name not in names]
        if len(places) == len(self.names):
            return self
        rows = ops.take(self.rows, places, axis=0) if places else None
        return Measured([self.names[place] for place in places], rows)


def joined(found: dict[str, Tensor]) -> Measured:
    """The measures of each site's tensors, calls, micro-batches and replicas, as those of one."""
    blocks, counts = list(found.values()), {block.shape[0] for block in found.values()}
    if len(counts) == 1 and not counts & {1, None}:
        return Measured(list(found), _join(ops.stack(blocks)))
    rows = [block if block.shape[0] == 1 else _join(block[None]) for block in blocks]
    return Measured(list(found), framework.join(rows) if rows else None)


def _join(blocks: Tensor) -> Tensor:
    norm = norms.norm([blocks[:, :, NORM]], per_row=True)
    return ops.concatenate([norm[:, None], ops.sum(blocks[:, :, ZEROS:], axis=1)], axis=1)


def active_units(activation: Tensor) -> Tensor | None:
    """For each unit or channel, 1 if it is ever other than zero. `None` if there are no units."""
    values = entries.magnitudes(activation)
    rank = len(values.shape)
    axis = 1 if rank > 3 and keras.config.image_data_format() == "channels_first" else rank - 1
    if rank < 2 or values.shape[axis] is None:
        return None
    others = [other for other in range(rank) if other != axis]
    return ops.cast(ops.any(ops.not_equal(values, 0), axis=others), "float32")


def dead_shares(active: dict[str, Tensor]) -> dict[str, Tensor]:
    """Takes sums of `active_units`, each under a word that tells it apart and its site's name."""
    by_site = collections.defaultdict(list)
    for key, counts in active.items():
        by_site[key.split(" ", 1)[1]].append(counts)
    return {
        name: ops.mean(ops.cast(ops.equal(ops.concatenate(counts), 0), "float32"))
        for name, counts in by_site.items()
    }


@dataclasses.dataclass(frozen=True)
class Timeline:
    """What has been recorded of a run.

    Attributes:
        unit: "step" or "epoch".
        times: The numbers of those.
        series: A value for each of them by key, with NaN where none was logged.
        sites: From the input to the output.
    """

    unit: str
    times: np.ndarray
    series: Mapping[str, np.ndarray]
    sites: list[str]

    @property
    def weights(self) -> list[str]:
        names = (key.removesuffix("/norm") for key in self.series if key.endswith("/norm"))
        sites = set(self.sites)
        return [name for name in names if name not in sites]

    def table(self, names: Sequence[str], statistic: str) -> np.ndarray:
        """A row for each of `names`."""
        missing = np.full(len(self.times), np.nan)
        rows = [self.series.get(f"{name}/{statistic}", missing) for name in names]
        return np.array(rows, "float64").reshape(len(names), len(self.times))

    def broken(self, names: Sequence[str]) -> np.ndarray:
        """Where the gradient was not finite, other than by overflows that a loss scale took up."""
        norm, counts = self.table(names, "norm"), self.table(names, "nonfinite")
        return np.isinf(norm) | ((counts > 0) & ~(norm > 0))


def timelines(steps: dict[str, Any], history: dict[str, Any], sites: list[str]) -> list[Timeline]:
    """That of the single steps and that of the epochs, as far as they have anything."""
    found = []
    for unit, series in (("step", steps), ("epoch", history)):
        if count := max(map(len, series.values()), default=0):
            # A layer that was frozen at first has values for the last epochs only.
            padded = {k: np.r_[np.full(count - len(v), np.nan), v] for k, v in series.items()}
            times = series["step"] if unit == "step" else np.arange(1, count + 1)
            found.append(Timeline(unit, times, padded, [n for n in sites if f"{n}/norm" in series]))
    return found
