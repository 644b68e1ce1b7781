"""The gradients at points on a straight line, added up in one compiled loop.

A call for each point would leave the cores idle while Python runs, and take new memory each time.
"""

from typing import Any, NamedTuple

import numpy as np
from keras import ops

from keras_extgrad import backend
from keras_extgrad.core.plan import Plan
from keras_extgrad.explain.scorer import Scorer
from keras_extgrad.model import compiled, run
from keras_extgrad.values import structure, tensors
from keras_extgrad.values.types import Nested, Tensor, Tensors


class Line(NamedTuple):
    """The points `start + share * change`. An integer input has no change."""

    start: Nested
    change: Nested

    def point(self, share: Any) -> Nested:
        def move(start: Tensor, change: Tensor | None) -> Tensor:
            return start if change is None else start + _times(change, share)

        return structure.map_present(move, self.start, self.change)


def sum_along(
    scorer: Scorer, x: Nested, classes: np.ndarray, line: Line, nodes: np.ndarray, like: Nested
) -> Nested:
    """The weighted sum, `like` one gradient. `nodes` has a share and a weight in each row.

    The model must be made of stock code, since one's own may not be able to run in a loop.
    """
    zeros = structure.map_present(ops.zeros_like, like)
    with scorer.prepared(x, {"class": classes}) as (plan, data):
        table = tensors.cast(nodes, "float64")
        return compiled.call(scorer._runtime.traces, _loop, plan, data, line, table, zeros)


def _loop(plan: Plan, data: Any, line: Line, nodes: Tensor, zeros: Nested) -> Nested:
    scorer: Any = plan.model
    (x, labels, _), (sums, skeleton) = data, structure.flatten(zeros)

    def turn(index: Any, sums: Tensors) -> tuple[Tensors, Tensors]:
        point, weight = line.point(nodes[index, 0]), nodes[index, 1]
        given = (point, labels, None) if scorer.at is None else (x, labels | {"point": point}, None)
        grads = run.gradients(plan, given, scorer._runtime.traces, weights=False)
        found = grads.inputs if scorer.at is None else scorer.by_call(grads.at)
        pairs = zip(sums, structure.flatten_like(skeleton, found), strict=True)
        return [total + _times(tensors.widen(one), weight) for total, one in pairs], []

    if backend.compiler.can_fold(equal_rows=True):
        sums, _ = backend.compiler.fold(turn, (0, ops.shape(nodes)[0]), sums, [])
    else:
        for index in range(nodes.shape[0]):
            sums, _ = turn(index, sums)
    return structure.unflatten(skeleton, sums)


def _times(value: Tensor, factor: Any) -> Tensor:
    return value * tensors.cast(factor, tensors.dtype_of(value))
