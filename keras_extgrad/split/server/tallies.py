"""Metrics over all the batches since a client has reset them, as Keras computes its own."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from keras_extgrad.split.errors import SplitError

State = list[np.ndarray]

# Adds one batch to a metric's state, which is None at first. Returns the new state and its value.
Score = Callable[[State | None], tuple[State, float]]


def mean_score(total: float, count: float) -> Score:
    """One batch's part in a mean."""

    def add(state: State | None) -> tuple[State, float]:
        sums = np.array([total, count], "float64") + (state[0] if state else 0)
        return [sums], float(sums[0] / sums[1]) if sums[1] else 0.0

    return add


def keras_score(metric: Any, labels: Any, output: Any, weights: Any) -> Score:
    """One batch's part in a `keras.Metric`. All clients share the object, and not its state."""
    from keras import ops, tree

    def add(state: State | None) -> tuple[State, float]:
        if state is None:
            metric.reset_state()
        else:
            if len(metric.variables) < len(state):  # It makes its variables at its first batch.
                metric.update_state(labels, output, sample_weight=weights)
            for variable, value in zip(metric.variables, state, strict=True):
                variable.assign(value)
        metric.update_state(labels, output, sample_weight=weights)
        values = [*map(ops.convert_to_numpy, tree.flatten(metric.result()))]
        if (count := sum(value.size for value in values)) != 1:
            raise SplitError(
                f"The server's metric {metric.name!r} gives {count} values, and a server reports "
                "one for each metric. Give it an `average`, or make a metric for each threshold "
                "or class.",
                "batch",
            )
        state = [np.array(variable.numpy()) for variable in metric.variables]
        return state, float(values[0].item())

    return add


@dataclasses.dataclass(frozen=True)
class Tally:
    """The metrics of some passes.

    Attributes:
        name: What the client calls it. A new name starts a new tally.
        passes: How many passes it covers.
        request: The number of the last request that added to it, by which a retry is known.
    """

    name: str | None = None
    passes: int = 0
    request: int = 0
    states: dict[str, State] = dataclasses.field(default_factory=dict)
    values: dict[str, float] = dataclasses.field(default_factory=dict)

    def fields(self) -> dict[str, Any]:
        """As a reply has it."""
        return {"metrics": self.values, "passes": self.passes}


class Pass:
    """The scores of one pass, which may be added to a tally later or never.

    Attributes:
        total: `base` with this pass added.
    """

    def __init__(self, scores: dict[str, Score], base: Tally) -> None:
        self._scores, self._base = scores, base
        self.total = self._add(base)

    def added_to(self, tally: Tally) -> Tally:
        is_base = tally.states is self._base.states or tally.passes == self._base.passes == 0
        return dataclasses.replace(self.total, name=tally.name) if is_base else self._add(tally)

    def _add(self, tally: Tally) -> Tally:
        states, values = {}, {}
        for name, score in self._scores.items():
            states[name], values[name] = score(tally.states.get(name))
        return dataclasses.replace(tally, passes=tally.passes + 1, states=states, values=values)


class Tallies:
    """The latest tally of training, and that of evaluation, of the last `sessions` sessions."""

    def __init__(self, sessions: int) -> None:
        self._most = 2 * sessions
        self._tallies: dict[str, Tally] = {}

    def get(self, key: str, name: str | None) -> Tally:
        found = self._tallies.get(key)
        return found if found is not None and found.name == name else Tally(name)

    def add(self, key: str, name: str | None, request: int, passes: list[Pass]) -> Tally:
        """Adds the passes once, even if a restarted server gets the request again."""
        tally = self.get(key, name)
        if request <= tally.request:
            return tally
        for one in passes:
            tally = one.added_to(tally)
        if name is not None:
            self._tallies.pop(key, None)
            self._tallies[key] = dataclasses.replace(tally, request=request)
            if len(self._tallies) > self._most:
                del self._tallies[next(iter(self._tallies))]
        return tally

    def state(self) -> dict[str, Any]:
        return {key: vars(tally) for key, tally in self._tallies.items()}

    def load(self, state: dict[str, Any]) -> None:
        self._tallies = {key: Tally(**fields) for key, fields in state.items()}
