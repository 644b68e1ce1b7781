"""The scores of some rows that go through the model together, and their gradients."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_extgrad import backend
from keras_extgrad.explain import lines
from keras_extgrad.explain.scorer import Function, Scorer
from keras_extgrad.inside.recompute import rounding_of
from keras_extgrad.model import tasks
from keras_extgrad.model.gradients import Gradients
from keras_extgrad.values import structure, tensors
from keras_extgrad.values.types import Nested, Same, Tensor

# By how much of the largest a row's results may differ from batch to batch, in float32 on a GPU.
_ROUNDING = 2e-3


class Unanswerable(ValueError):
    """The arguments are wrong, however the rows are put into batches."""


@dataclasses.dataclass(frozen=True)
class Answer:
    """NumPy arrays with one row for each that was asked about.

    Attributes:
        score: The scores.
        gradient: Their gradient at the inputs, or else by the name of each site and by its call.
        value: What that is the gradient of.
        output: What `Scorer` gives besides the score.
    """

    score: np.ndarray
    gradient: Any
    value: Any
    output: dict[str, np.ndarray]


@dataclasses.dataclass(frozen=True, eq=False)
class Question:
    """One batch.

    Attributes:
        scorer: The model, and the sites if there are any.
        x: The inputs, as NumPy arrays.
        rows: The place of each row among all that the user has passed.
        classes: The class of each row, or `PREDICTED`.
        function: What gives the score instead, if anything.
        room: The most rows that a pass may have.
        task: What preprocesses `x` ahead of each pass, if anything.
        given: The integer images that `x` was cast from, if any. Resizing those may round.
    """

    scorer: Scorer
    x: Nested
    rows: np.ndarray
    classes: np.ndarray
    function: Function | None
    room: int
    task: keras.Model | None = None
    given: Nested = None

    def of(self, places: np.ndarray) -> "Question":
        """The same for some of the rows."""
        x, rows, classes, given = take((self.x, self.rows, self.classes, self.given), places)
        return dataclasses.replace(self, x=x, rows=rows, classes=classes, given=given)

    @functools.cached_property
    def answer(self) -> Answer:
        """For the inputs themselves. It settles the predicted classes."""
        if self.scorer.at is None and not any(map(tensors.is_float, structure.present(self.x))):
            raise Unanswerable(
                "The inputs are integers or text, which have no gradient. Convert an image to "
                "floats. For tokens, pass the Embedding layer as `at`."
            )
        return self._ask(self.x, self.classes, given=self.given)

    def answer_for(self, x: Nested) -> Answer:
        """For other inputs, which may be several times as many rows, one batch after the other."""
        return self._ask(x, self._tiled(self._classes, x))

    def answer_at(self, point: Nested) -> Answer:
        """The same for a point in the place of `answer.value`."""
        return self._ask(*self._arguments_at(point))

    def weighted_sum(self, weights: np.ndarray, point: Callable[[int], Nested]) -> Nested:
        """The sum of the gradients at several points, of which `point(index)` gives one.

        Points may be tensors, and the sum stays on the device until it is complete.
        """
        self._check_side_by_side()
        total, count = None, self._points_in_a_pass
        for start in range(0, len(weights), count):
            factors = weights[start : start + count]
            points = joined([point(start + index) for index in range(len(factors))])
            gradient = self._run(*self._arguments_at(points))[1]
            part = structure.map_present(functools.partial(_combined, factors), gradient)
            total = part if total is None else structure.map_present(operator.add, total, part)
        return _arrays(total)

    def sum_along(self, line: lines.Line, shares: np.ndarray, weights: np.ndarray) -> Nested:
        """The `weighted_sum` of points on a line."""
        if not (backend.compiler.loops_are_fast and self.keeps_rows_apart) or (
            self._points_in_a_pass > 1
        ):
            return self.weighted_sum(weights, lambda index: line.point(float(shares[index])))
        self._check_side_by_side()
        nodes, like = np.stack([shares, weights], axis=1), self.answer.gradient
        return _arrays(lines.sum_along(self.scorer, self.x, self._classes, line, nodes, like))

    # Whether rows belong together

    @functools.cached_property
    def keeps_rows_apart(self) -> bool:
        """Whether that is known of all the code, the target's included."""
        return self.function is None and self.task is None and self.scorer.keeps_rows_apart

    @property
    def rounding(self) -> float:
        return max(_ROUNDING, 2 * rounding_of(self.scorer))

    def agree(self, first: Callable[[], list[Answer]], second: Callable[[], list[Answer]]) -> bool:
        """Whether two ways to put the same rows into batches both run, and give the same."""
        try:
            a, b = _summary(first()), _summary(second())
        except Unanswerable:
            raise
        except Exception:
            return False  # An error that is the model's own comes again with all rows.
        tolerance = self.rounding * np.abs(b).max(axis=0)
        return bool(np.all(np.abs(a - b) <= tolerance))

    @functools.cached_property
    def _points_in_a_pass(self) -> int:
        """A few rows fill a batch with several points, unless one would then change another."""
        count, rows = self.room // len(self.rows), np.arange(len(self.rows))
        if count < 2 or self.keeps_rows_apart:
            return max(count, 1)
        value = self.answer.value
        others = structure.map_present(lambda a: a / 2 if tensors.is_float(a) else a, value)
        stacked = joined([others] * (count // 2) + [value] + [others] * ((count - 1) // 2))
        own = rows + count // 2 * len(rows)
        agrees = self.agree(lambda: [take(self.answer_at(stacked), own)], lambda: [self.answer])
        return count if agrees else 1

    def _check_side_by_side(self) -> None:
        """Replacing a site would cut off another that leads to it."""
        found = self.answer
        if self.scorer.at is None or len(structure.present(found.value)) == 1:
            return
        gradients = map(structure.present, (found.gradient, self.answer_at(found.value).gradient))
        tolerance = self.rounding
        if any(
            np.abs(a - b).max() > tolerance * np.abs(a).max()
            for a, b in zip(*gradients, strict=True)
        ):
            raise ValueError(
                f"`at` comes to {list(self.scorer.names)}, but one of those sites or of their "
                "calls leads to another, so they cannot all be moved at once. Explain them one by "
                "one, and name a single call with `tap`."
            )

    # One pass

    @property
    def _classes(self) -> np.ndarray:
        return self.answer.output.get("class", self.classes)

    def _tiled(self, value: Same, like: Nested) -> Same:
        count = len(structure.present(like)[0]) // len(self.rows)
        return value if count == 1 else joined([value] * count)

    def _arguments_at(self, point: Nested) -> tuple[Any, ...]:
        if self.scorer.at is None:
            return point, self._tiled(self._classes, point)
        return *self._tiled((self.x, self._classes), point), point

    def _run(
        self, x: Nested, classes: np.ndarray, point: Nested = None, given: Nested = None
    ) -> tuple[Gradients, Any]:
        """The scorer's result, and from that the gradient of an `Answer`, as tensors."""
        scorer, to_raw = self.scorer, None
        if self.task is not None:
            (x, _, _), to_raw = tasks.differentiate(self.task, (x, None, None))
            x = x if given is None else tasks.preprocess(self.task, given)[0]
        labels = {"class": classes} if point is None else {"class": classes, "point": point}
        grads = scorer.run(x, labels, self.function)
        if scorer.at is not None:
            return grads, scorer.by_call(grads.at)
        return grads, grads.inputs if to_raw is None else to_raw(grads.inputs)

    def _ask(
        self, x: Nested, classes: np.ndarray, point: Nested = None, given: Nested = None
    ) -> Answer:
        scorer, (grads, gradient) = self.scorer, self._run(x, classes, point, given)
        output = _arrays(grads.output)
        if self.function is None:
            _check_table(output.get("logits", output.get("outputs")), classes, scorer.name)
        if scorer.at is not None:
            _check_sites(gradient, len(classes))
            x = _arrays(scorer.by_call(grads.activations))
        elif not structure.present(gradient):
            raise Unanswerable(
                f"No gradient goes back through the preprocessor of model '{scorer.name}'. Name a "
                "site in `at`, or preprocess the inputs yourself and set `preprocessor` to None."
            )
        return Answer(output["score"], _arrays(gradient), x, output)


def _check_table(table: np.ndarray, classes: np.ndarray, name: str) -> None:
    rows, count = table.shape
    if rows != len(classes):
        raise Unanswerable(
            f"Model '{name}' gives {rows} rows of scores for {len(classes)} rows of inputs, so "
            "those are no batch. Give the model and `x` a first axis for the examples."
        )
    if classes.max() >= count:
        known = f"the classes 0 to {count - 1}" if count > 1 else "a single output, class 0"
        raise Unanswerable(
            f"`target` has the class {classes.max()}, but model '{name}' has {known}. "
            "Pass one of its own, or leave `target` out."
        )


def _check_sites(gradients: dict[str, dict[int, Nested]], rows: int) -> None:
    for name, calls in gradients.items():
        for gradient in calls.values() or [None]:
            if not structure.is_tensor(gradient) or tuple(gradient.shape[:1]) != (rows,):
                raise ValueError(
                    f"`at` must be a site that carries one tensor of {rows} rows, but '{name}' has "
                    f"{tensors.describe(gradient)}. Use another, or name a tensor with `tap`."
                )


def _summary(answers: list[Answer]) -> np.ndarray:
    """Each row's score, and the norm of its gradient."""
    squares = [row_sums(structure.map_present(np.square, one.gradient)) for one in answers]
    return np.stack([joined([one.score for one in answers]), np.sqrt(joined(squares))], axis=1)


def row_sums(value: Nested) -> np.ndarray:
    sums = [leaf.reshape(len(leaf), -1).sum(1, "float64") for leaf in structure.present(value)]
    return np.sum(sums, axis=0)


def take(value: Same, rows: Any) -> Same:
    return structure.map_tensors(lambda leaf: leaf[rows], value)


def joined(parts: Iterable[Same]) -> Same:
    """The rows of all `parts`. Zeros fill up those that are shorter along another axis."""

    def join(*arrays: Any) -> Any:
        if len(arrays) == 1 or ops.is_tensor(arrays[0]):
            return arrays[0] if len(arrays) == 1 else ops.concatenate(arrays)
        if len({array.shape[1:] for array in arrays}) > 1:
            most = np.max([array.shape for array in arrays], axis=0)
            arrays = tuple(
                np.pad(a, [(0, 0), *((0, n) for n in (most - a.shape)[1:])]) for a in arrays
            )
        return np.concatenate(arrays)

    return structure.map_tensors(join, *parts)


def _arrays(value: Nested) -> Any:
    return structure.map_present(
        lambda leaf: ops.convert_to_numpy(tensors.widen(leaf) if tensors.is_float(leaf) else leaf),
        value,
    )


def _combined(factors: np.ndarray, gradient: Tensor) -> Tensor:
    gradient = tensors.widen(gradient)
    if len(factors) == 1:
        return gradient * float(factors[0])
    by_point = ops.reshape(gradient, (len(factors), -1, *gradient.shape[1:]))
    return ops.tensordot(tensors.cast(factors, tensors.dtype_of(gradient)), by_point, 1)
