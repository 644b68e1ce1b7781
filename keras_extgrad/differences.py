"""Estimates the gradient of NumPy code from its values, for all rows of a batch at once.

With `samples=None`, each value of a row is moved up and down in its turn (central differences).
Otherwise all are moved at once, each up or down at random (Spall, 1992, IEEE TAC 37(3)). The mean
of that estimate is the gradient of the function as smoothed over those moves.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from keras_extgrad.values import structure, tensors
from keras_extgrad.values.arguments import check_counts
from keras_extgrad.values.types import Nested

# Takes nested arrays, and gives a number for each row.
Function = Callable[[Any], np.ndarray]

# One row counts as changing another from this share of what a move does to the moved rows.
_CROSSTALK = 1e-3


class Estimator:
    """The settings of one hook or layer. Keras neither tracks nor saves it.

    Args:
        step: How far a value is moved: a number, or an array that fits a row of each array.
        samples: The number of pairs of random moves, or `None` for a pair for each value.
        subject: Names the function in errors.
    """

    def __init__(self, step: Any, samples: int | None, subject: str) -> None:
        if samples is not None:
            check_counts(samples=samples)
        self.step, self.samples, self.subject = tensors.to_numpy(step), samples, subject
        if self.step.dtype.kind not in "iuf" or not np.all((self.step > 0) & (self.step < np.inf)):
            raise ValueError(f"`step` must be a positive number or array, but is {step!r}.")
        self._has_checked = False

    def by_row(
        self, function: Function, point: Nested, random: np.random.Generator
    ) -> tuple[Nested, np.ndarray | None]:
        """Each row's gradient at `point`, and with random moves, the mean of its values."""
        rows = _Rows(point, self)
        gradient, total = np.zeros_like(rows.values), np.zeros(len(rows.values))
        for columns, signs in self._moves(rows.values.shape, random):
            up, down, move = rows.values.copy(), rows.values.copy(), signs * rows.steps[columns]
            up[:, columns] += move
            down[:, columns] -= move
            above, below = function(rows.nest(up)), function(rows.nest(down))
            gradient[:, columns] += (above - below)[:, None] / (2 * move * (self.samples or 1))
            total += above + below
        mean = None if self.samples is None else total / (2 * self.samples)
        return rows.nest(gradient, fill=False), mean

    def shared(self, function: Function, point: Nested, random: np.random.Generator) -> Nested:
        """The gradient of the sum over the rows, at arrays that all rows share."""

        def total(row: Nested) -> np.ndarray:
            return function(structure.map_present(lambda leaf: leaf[0], row)).sum(keepdims=True)

        found = self.by_row(total, structure.map_present(lambda leaf: leaf[None], point), random)[0]
        return structure.map_present(lambda leaf: leaf[0], found)

    def _moves(self, shape: tuple[int, ...], random: np.random.Generator) -> Iterator[Any]:
        if self.samples is None:
            return ((slice(column, column + 1), 1.0) for column in range(shape[1]))
        return ((slice(None), random.choice([-1.0, 1.0], shape)) for _ in range(self.samples))

    def check_apart(self, function: Function, point: Nested) -> None:
        """Raises if one row changes another's value. Only the first batch with two is checked.

        It moves half of the rows at a time, in such halves that each pair is parted both ways.
        """
        if self._has_checked or len((rows := _Rows(point, self)).values) < 2:
            return
        random = np.random.default_rng(0)

        def moved_by(move: Any) -> np.ndarray:
            return function(rows.nest(rows.values + move))

        first, again = moved_by(0.0), moved_by(0.0)
        repeats = [again] + [moved_by(0.0) for _ in range(3 * (first != again).any())]
        noise, places = np.abs(repeats - first).max(), np.arange(len(first))
        bits = [places >> bit & 1 == 1 for bit in range(math.ceil(math.log2(len(first))))]
        for moved in (*bits, *map(np.logical_not, bits)):
            move = moved[:, None] * rows.steps * random.choice([-1.0, 1.0], rows.values.shape)
            change = np.abs(moved_by(move) - first)
            row = np.where(moved, -1, change).argmax()
            if change[row] > _CROSSTALK * change[moved].max() + 10 * noise:
                raise ValueError(
                    f"{self.subject} lets one row change another: moving other rows changed the "
                    f"value of row {row}, {first[row]:.6g}, by {change[row]:.3g}. All rows are "
                    "moved in one call, so compute each from that row alone."
                )
        self._has_checked = True


def in_float64(arrays: Nested) -> Any:
    """Copies that a function may write to, and in which it rounds no small move away."""
    return structure.map_present(
        lambda leaf: leaf.astype("float64" if tensors.is_float(leaf) else leaf.dtype), arrays
    )


class _Rows:
    """The floats of nested arrays as one float64 matrix."""

    def __init__(self, point: Nested, estimator: Estimator) -> None:
        self._point, floats = point, structure.present(tensors.floats_of(point))
        shapes = [leaf.shape for leaf in floats]
        if len({shape[:1] for shape in shapes} - {()}) != 1 or not all(shapes):
            raise ValueError(
                f"{estimator.subject} is moved row by row, but gets the shapes {shapes}. Give each "
                "tensor a first axis with one row for each example."
            )
        try:
            steps = [np.broadcast_to(estimator.step, shape[1:]).ravel() for shape in shapes]
        except ValueError:
            raise ValueError(
                f"{estimator.subject} has a `step` of shape {estimator.step.shape}, but its rows "
                f"have the shapes {[shape[1:] for shape in shapes]}. Give a number, or one for "
                "each value of a row."
            ) from None
        self.steps, self._cuts = np.concatenate(steps), np.cumsum([len(s) for s in steps])[:-1]
        pairs = zip(floats, steps, strict=True)
        columns = [leaf.reshape(len(leaf), len(step)).astype("float64") for leaf, step in pairs]
        self.values = np.concatenate(columns, axis=1)

    def nest(self, values: np.ndarray, *, fill: bool = True) -> Nested:
        """`values` in the structure of the point. `fill` keeps its integers, in place of `None`."""
        parts = iter(np.split(values, self._cuts, axis=1))

        def part(leaf: Any) -> Any:
            if tensors.is_float(leaf):
                return next(parts).reshape(leaf.shape)
            return leaf if fill else None

        leaves = list(map(part, keras.tree.flatten(self._point)))
        return keras.tree.pack_sequence_as(self._point, leaves)
