"""Gathers each row's gradients over a whole dataset.

A row's gradient is what it would get in a batch of its own. There are three ways to that, and each
is right without a check of its result:

1. One pass for the batch, if all the code is known to keep rows apart.
2. One pass for each row, which the backend vectorises or compiles into a loop.
3. One call for each row, if the code cannot be run like that.
"""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_extgrad import backend
from keras_extgrad.core.plan import Plan
from keras_extgrad.model import compiled, gradients, run, tasks
from keras_extgrad.model.gradients import Gradients
from keras_extgrad.model.run import Data
from keras_extgrad.model.traces import Traces
from keras_extgrad.per_example import rowwise
from keras_extgrad.per_example.backends import framework
from keras_extgrad.values import structure, tensors
from keras_extgrad.values.types import Nested, Tensor, Tensors

# The `inputs`, `at`, `activations` and `output` of some rows.
Found = dict[str, Nested]
# Gives the plan for a batch, and the batch as tensors.
Prepare = Callable[[Data], tuple[Plan, Data]]


def predict(
    prepare: Prepare, traces: Traces, batches: Iterable[Data], task: keras.Model | None
) -> Gradients:
    """Runs through `batches`, which the preprocessor of `task` gets first if there is one."""
    passes, found = _Passes(prepare, traces), _Rows()
    for batch in batches:
        if task is None:
            parts = passes.over(batch)
        else:
            batch, pull_back = tasks.differentiate(task, batch)
            whole = structure.map_tensors(lambda *rows: np.concatenate(rows), *passes.over(batch))
            parts = [{**whole, "inputs": structure.map_present(_array, pull_back(whole["inputs"]))}]
        for part in parts:
            found.append(part)
    if found.values is None:
        raise ValueError("`predict_gradients` got no rows. Pass data with at least one.")
    return gradients.without_step(**found.values)


class _Passes:
    """Takes each batch of one call in the first of the three ways that is open."""

    def __init__(self, prepare: Prepare, traces: Traces) -> None:
        self._prepare, self._traces, self._can_map = prepare, traces, True
        self._is_known: bool | None = None
        # A loss function may read anything, so its traces serve only this call.
        self._own_traces = Traces()

    def over(self, batch: Data) -> list[Found]:
        if not (rows := tensors.rows(batch[0])):
            return []
        plan, data = self._prepare(batch)
        if self._is_known is None:
            self._is_known = rowwise.is_known(plan)
        if self._is_known or rows == 1:
            return [self._together(plan, data, rows)]
        if self._can_map:
            # An error that is the model's own comes again below, with a plainer traceback.
            with contextlib.suppress(Exception):
                return [self._mapped(plan, data)]
            self._can_map = False
        return [self._together(*self._prepare(_row(batch, i)), 1) for i in range(rows)]

    def _together(self, plan: Plan, data: Data, rows: int | Tensor) -> Found:
        found = structure.map_present(_array, _found(_of_mean(plan, data, self._traces), rows))
        for name in ("inputs", "at"):
            found[name] = structure.map_present(lambda gradient: gradient * rows, found[name])
        return found

    def _mapped(self, plan: Plan, data: Data) -> Found:
        has_function = callable(plan.loss)
        if compiled.cannot_compile(plan) or (has_function and framework.vectorizes):
            found, faults = _of_each_row(plan, data)
        else:
            traces = self._own_traces if has_function else self._traces
            found, faults = compiled.if_settled(traces, _of_each_row, plan, data)
        backend.compiler.asserting({message: ops.any(fault) for message, fault in faults.items()})
        return structure.map_present(_array, found)


def _of_mean(plan: Plan, data: Data, traces: Traces) -> Gradients:
    """The gradients of the mean of the rows' own losses."""
    return run.gradients(plan.but(by_row=True), data, traces, weights=False)


def _of_each_row(plan: Plan, data: Data) -> tuple[Found, dict[str, Tensor]]:
    """Also gives the checks that could not raise where they ran, each with its rows' faults."""
    batch, skeleton = structure.flatten(data)
    nesting: list[structure.Skeleton] = []

    def of_row(row: Tensors) -> Tensors:
        alone = structure.unflatten(skeleton, [leaf[None] for leaf in row])
        grads = _of_mean(plan, alone, Traces())
        found = structure.map_tensors(lambda leaf: leaf[0], _found(grads, 1))
        leaves, nested = structure.flatten((found, grads._pending().ledger.of("fault")))
        nesting.append(nested)
        return leaves

    leaves = framework.vectorize(of_row, batch)
    return structure.unflatten(nesting[0], leaves)


def _found(grads: Gradients, rows: int | Tensor) -> Found:
    at, activations = dict(grads.at), dict(grads.activations)
    found = {"inputs": grads.inputs, "at": at, "activations": activations, "output": grads.output}
    for path, leaf in keras.tree.flatten_with_path(found):
        if structure.is_tensor(leaf) and tuple(leaf.shape[:1]) != (rows,):
            raise ValueError(
                f"`predict_gradients` needs one row for each example, but in a batch of {rows}, "
                f"{_name(path)} has shape {tuple(leaf.shape)}. Use `gradients` for such a tensor."
            )
    return found


def _array(value: Any) -> np.ndarray | None:
    return ops.convert_to_numpy(value) if structure.is_tensor(value) else None


def _name(path: tuple[Any, ...]) -> str:
    return f"`{path[0]}{''.join(f'[{step!r}]' for step in path[1:])}`"


def _row(batch: Data, index: int) -> Data:
    return structure.map_present(lambda leaf: leaf[index : index + 1], batch)


class _Rows:
    """Nested arrays that grow in place, where joining the batches would hold each row twice."""

    values: Any = None

    def append(self, batch: Nested) -> None:
        if self.values is None:
            self.values = structure.map_present(lambda leaf: np.array(leaf, order="C"), batch)
            return
        old, new = (
            {path: leaf for path, leaf in keras.tree.flatten_with_path(side) if leaf is not None}
            for side in (self.values, batch)
        )
        for path in old | new:
            shapes = [side[path].shape[1:] if path in side else None for side in (old, new)]
            if shapes[0] != shapes[1]:
                raise ValueError(
                    f"The rows of {_name(path)} have shape {shapes[0]} in one batch and "
                    f"{shapes[1]} in another, so they cannot be joined. Pad all batches alike."
                )
        for path, array in old.items():
            start = len(array)
            array.resize((start + len(new[path]), *array.shape[1:]), refcheck=False)
            array[start:] = new[path]
