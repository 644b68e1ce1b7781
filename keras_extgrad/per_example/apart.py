"""Runs a function on each row of a batch alone, side by side where the backend can."""

import contextlib
import dataclasses
import pickle
import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_extgrad import backend
from keras_extgrad.compat import keras as private
from keras_extgrad.core.plan import Plan
from keras_extgrad.per_example import memory, tracing
from keras_extgrad.per_example.backends import framework
from keras_extgrad.protocol.ledger import Ledger
from keras_extgrad.protocol.part import Part
from keras_extgrad.values import state, structure, tensors
from keras_extgrad.values.types import Nested, Same, Tensor
from keras_extgrad.watch.cache import Entry
from keras_extgrad.watch.snapshots import Snapshot

# They keep the seeds of a batch's rows apart from one another, and from those of other steps.
_ROW_STRIDE, _STEP_STRIDE = 7919, 4099

_IN_TURN = "rows in turn"

# From this many rows on, running them in turn is slow enough for a warning.
_MANY = 64


class Rows:
    """Gives a model the rows of `part` one at a time.

    Each row finds the state that the batch found, with seeds of its own and with metrics at zero.

    Args:
        plan: The model and its hooks.
        part: The rows.
        entry: The model's present Python state.

    Attributes:
        kept: The names of the state that rows have changed behind the back of their scope.
        are_in_turn: Whether Python has run for each row, and so may have decided by its values.
    """

    def __init__(self, plan: Plan, part: Part, entry: Entry) -> None:
        self._plan, self._part, self._entry = plan, part, entry
        self._seeds = {id(seed): seed for seed in private.seed_states(plan.model)}
        self.kept: list[str] = []
        self.are_in_turn = False

    def map(self, function: Callable[[Part], Same]) -> list[tuple[Any, Same]]:
        """Groups of rows, each with their number and their results along a new first axis.

        There is one group, unless Python has to run for each row, whose results may then differ in
        structure too.
        """
        compiler, known = backend.compiler, self._entry.results
        if compiler.tracing():
            return [self._side_by_side(function)]
        if not tensors.rows(self._part.x):  # An idle replica still has to give every result.
            found: Any = self.on_made_up_row(function)
            return [(0, structure.map_tensors(lambda leaf: leaf[None][:0], found))]
        reason = known.get(_IN_TURN)
        if framework.vectorizes and reason is None:
            try:
                with _without_numpy_draws(self._entry.snapshot):
                    return [self._side_by_side(function)]
            except Exception as error:  # If it is the model's own, it comes again below.
                reason = " ".join(re.sub(r"\x1b\[\d+m", "", str(error)).split())[:300]
        found, self.are_in_turn = self._in_turn(function), True
        known[_IN_TURN] = reason
        if reason is not None and len(found) >= _MANY and _IN_TURN not in self._plan.hookset.warned:
            self._plan.hookset.warned.add(_IN_TURN)
            warnings.warn(
                f"Model '{self._plan.model.name}' runs once for each example to find its gradient, "
                f"which is slow. It cannot be vectorised: {reason}",
                stacklevel=2,
            )
        return found

    def on_made_up_row(self, function: Callable[[Part], Same]) -> Same:
        row = tracing.made_up(tracing.specs_of(self._part), [0])
        with memory.forgetting(self._plan, self._entry.snapshot):
            return self._of_row(function, (row.x, row.y, row.sample_weight), 0)

    def seeds(self) -> state.Updates:
        """The seeds for the next batch. They do not tell how many draws the rows took."""
        return {
            key: (seed, state.current(seed) + ops.convert_to_tensor([0, 1], seed.dtype))
            for key, seed in self._seeds.items()
        }

    def _side_by_side(self, function: Callable[[Part], Same]) -> tuple[Any, Same]:
        part, nesting = self._part, list[structure.Skeleton]()
        batch, skeleton = structure.flatten((part.x, part.y, part.sample_weight))
        owners = self._plan.model, *self._plan.hooks
        weights = framework.for_rows([w for x in owners for w in x.weights if w.trainable])

        def flat(row: list[Tensor], index: Tensor) -> list[Tensor]:
            data = structure.unflatten(skeleton, [leaf[None] for leaf in row])
            with state.Scope(weights):
                results, found = structure.flatten(self._of_row(function, data, index))
            nesting.append(found)
            return results

        with memory.forgetting(self._plan, self._entry.snapshot) as kept:
            results = framework.map_rows(flat, batch)
        self.kept += kept
        return tensors.rows(part.x), structure.unflatten(nesting[-1], results)

    def _in_turn(self, function: Callable[[Part], Same]) -> list[tuple[Any, Same]]:
        data, found = (self._part.x, self._part.y, self._part.sample_weight), []
        with memory.forgetting(self._plan, self._entry.snapshot) as kept:
            for index in range(tensors.rows(data[0])):
                row = structure.map_tensors(lambda leaf, i=index: leaf[i : i + 1], data)
                result = self._of_row(function, row, index)
                found.append((1, structure.map_tensors(lambda leaf: leaf[None], result)))
        self.kept += kept
        return found

    def _of_row(
        self, function: Callable[[Part], Same], data: tuple[Nested, Nested, Nested], index: Any
    ) -> Same:
        whole, offset = self._part, (index + 1) * _ROW_STRIDE
        x, y, weights = data
        row = dataclasses.replace(
            whole, x=x, y=y, sample_weight=weights, rows=1, replica=whole.replica + offset
        )
        metrics = [(v, ops.zeros(v.shape, v.dtype)) for v in self._plan.model.metrics_variables]
        with Reseeded(metrics, offset) as scope, memory.attributes(self._plan) as kept:
            result = function(row)
        self._seeds.update(scope.seeds)
        self.kept += kept
        return result


class Reseeded(state.Scope):
    """Moves each seed that is read by `offset`, and notes it in `seeds`."""

    def __init__(self, values: state.Values, offset: Any) -> None:
        super().__init__(values)
        self._offset, self._graphs = offset, backend.compiler.graphs()
        self.seeds: dict[int, keras.Variable] = {}

    def get_current_value(self, variable: keras.Variable) -> Tensor:
        value = super().get_current_value(variable)
        # In compiled control flow, a seed moves on at once and so differs from row to row.
        if not private.is_seed_state(variable) or backend.compiler.graphs() != self._graphs:
            return value
        if value is None or self.decides(variable):
            return value
        self.seeds[id(variable)] = variable
        offset = ops.cast(self._offset, variable.dtype)
        return ops.stack([value[0] + offset, value[1] * _STEP_STRIDE])


@contextlib.contextmanager
def _without_numpy_draws(found: Snapshot) -> Iterator[None]:
    """Raises after a draw from NumPy, which rows that run side by side would all share."""
    generators = [g.bit_generator for g in found.opaque if isinstance(g, np.random.Generator)]

    def states() -> bytes:
        return pickle.dumps((np.random.get_state(), [bits.state for bits in generators]))

    before = states()
    yield
    if states() != before:
        raise RuntimeError("It draws random numbers from NumPy.")


def joined(groups: list[Same]) -> Same:
    """The rows' tensors, each of a batch of one, as those of one batch. Scalars give their mean."""

    def join(*stacks: Tensor) -> Tensor:
        if len(stacks[0].shape) == 1:
            values = ops.concatenate(stacks)
            return ops.mean(values) if tensors.is_float(values) else ops.max(values)
        return backend.values.join_rows(list(map(merged, stacks)))

    return structure.map_tensors(join, *groups)


def merged(stack: Tensor) -> Tensor:
    """Makes one axis of the first two."""
    rows, count, *rest = ops.shape(stack)
    return ops.reshape(stack, (rows * count, *rest))


def summed(value: Same) -> Same:
    return structure.map_tensors(lambda stack: ops.sum(stack, 0), value)


def ledger_of(stacked: Ledger) -> Ledger:
    """One ledger for the rows of a group."""
    return Ledger(
        {
            key: structure.map_tensors(merged, value) if key[0] == "list" else summed(value)
            for key, value in stacked.entries.items()
        }
    )
