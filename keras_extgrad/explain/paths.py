"""Integrated gradients: the baselines, the lines from them, and whether the result adds up."""

import functools
import warnings
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_extgrad.explain.inquiry import Inquiry
from keras_extgrad.explain.lines import Line
from keras_extgrad.explain.question import Question, joined, row_sums, take
from keras_extgrad.model import tasks
from keras_extgrad.values import structure, tensors
from keras_extgrad.values.types import Nested

# Of the change in the score. Sundararajan et al. advise more steps beyond the first.
_COMPLETENESS, _OF_BACKGROUND = 0.05, 0.03
# With a background, how often the steps may be doubled until the attributions add up.
_DOUBLINGS = 3


class Integral(NamedTuple):
    """The attributions of some rows, and for each row, its score at both ends of the line."""

    attributions: Any
    start: np.ndarray
    end: np.ndarray

    def excess(self, share: float) -> np.ndarray:
        """By how much each row misses the change in its score, beyond that share of it."""
        change = self.end - self.start
        parts = row_sums(structure.map_present(np.abs, self.attributions))
        # Where the score hardly changes, large parts cancel, whose errors are no cause for alarm.
        tolerance = share * np.abs(change) + 1e-3 * parts + 1e-5 * np.abs(self.end)
        return np.abs(row_sums(self.attributions) - change) - tolerance


def from_baseline(inquiry: Inquiry, baseline: Any, steps: int) -> Nested:
    baseline = _as_inputs(inquiry, baseline) if _is_text(baseline) else baseline

    def of_batch(question: Question) -> tuple[Integral, np.ndarray]:
        found = _integral(question, _conformed(baseline, question, inquiry.count), steps)
        return found, _misses(question, found, _COMPLETENESS)

    return _checked(*inquiry.map(of_batch), steps)


def from_background(inquiry: Inquiry, background: Any, steps: int) -> Nested:
    background = _as_inputs(inquiry, background)
    shapes = [[leaf.shape for leaf in structure.present(x)] for x in (background, inquiry.first.x)]
    counts = {shape[:1] for shape in shapes[0]}
    ranks = [list(map(len, own)) for own in shapes]
    if len(counts) != 1 or counts & {(), (0,)} or ranks[0] != ranks[1]:
        raise ValueError(
            f"`background` must be one or more rows like those of `x`, but has the shapes "
            f"{shapes[0]}, and `x` has {shapes[1]}. Keep the batch axis, as in `x_train[:50]`."
        )
    [(count,)] = counts

    def of_batch(question: Question) -> tuple[Integral, np.ndarray]:
        rows = [take(background, [row]) for row in range(count)]
        starts = [_conformed(row, question, None) for row in rows]
        own = (question.answer_for(_conformed(r, question, None, whole=True)).score for r in rows)
        base = sum(own) / count
        for doubling in range(_DOUBLINGS + 1):
            integrals = (_integral(question, start, steps << doubling) for start in starts)
            total = functools.reduce(functools.partial(structure.map_tensors, np.add), integrals)
            mean = _from_base(
                structure.map_tensors(lambda leaf: leaf / count, total), base, question
            )
            if not (misses := _misses(question, mean, _OF_BACKGROUND)).any():
                break
        return mean, misses

    return _checked(*inquiry.map(of_batch), steps)


def _from_base(found: Integral, base: Any, question: Question) -> Integral:
    """`found` as of the background's own mean score, unless its lines start somewhere else."""
    tolerance = _OF_BACKGROUND / 2 * np.abs(found.end - base) + question.rounding * np.abs(base)
    for row in np.flatnonzero(np.abs(found.start - base) > tolerance + 1e-6):
        raise ValueError(
            f"The mean score of `background` is {base[row]:.4g}, but the lines to row "
            f"{question.rows[row]} start at {found.start[row]:.4g}, so its values would not add "
            "up. A mask, an integer input or an input that `at` leaves out cannot move along a "
            "line. Name a site for each input in `at`, and take background rows with the row's "
            "own padding. Or pass `baseline`, which keeps all that as it is in `x`."
        )
    return found._replace(start=base)


def _integral(question: Question, baseline: Nested, steps: int) -> Integral:
    end = question.answer
    if question.given is not None:  # The line is made of floats, which no preprocessor rounds.
        end = question.answer_for(question.x)
    start = baseline if question.scorer.at is None else _activations(question, baseline)
    change = structure.map_present(
        lambda a, b: a - b if tensors.is_float(a) else None, end.value, start
    )
    nodes, weights = _quadrature(steps)
    line = structure.map_present(_on_device, Line(start, change))
    mean = question.sum_along(line, (nodes + 1) / 2, weights / 2)
    attributions = structure.map_present(np.multiply, mean, change)
    return Integral(attributions, question.answer_at(start).score, end.score)


def _on_device(leaf: np.ndarray) -> Any:
    return tensors.cast(leaf, str(leaf.dtype)) if tensors.is_float(leaf) else leaf


_quadrature = functools.lru_cache(np.polynomial.legendre.leggauss)


def _activations(question: Question, baseline: Nested) -> Nested:
    """Those at the sites. Text goes in one batch with the rows, so that both are padded alike."""
    if _is_text(baseline):
        both = question.answer_for(joined([question.x, baseline])).value
        found = take(both, slice(len(question.rows), None))
    else:
        found = question.answer_for(baseline).value
    shapes = [[leaf.shape for leaf in structure.present(v)] for v in (found, question.answer.value)]
    if shapes[0] != shapes[1]:
        raise ValueError(
            f"The baseline has activations of the shapes {shapes[0]}, but `x` has {shapes[1]}. "
            "Use a shorter text, or let the model pad all texts to one length."
        )
    return found


def _is_text(value: Any) -> bool:
    leaves = structure.present(value)
    return any(isinstance(leaf, str | bytes) or _kind(leaf) in "OSU" for leaf in leaves)


def _kind(leaf: Any) -> str:
    dtype = getattr(leaf, "dtype", None)
    return "O" if dtype is not None and "string" in str(dtype) else getattr(dtype, "kind", "f")


def _as_inputs(inquiry: Inquiry, rows: Any) -> Nested:
    """Rows as the user has them, in the form of a question's `x`."""
    if isinstance(rows, str | bytes):
        return rows if inquiry.task is None else inquiry.as_inputs([rows])[0]
    if inquiry.first.task is not None:
        return structure.map_present(tensors.to_numpy, tasks.as_rows(rows))
    return inquiry.as_inputs(rows)[0]


def _conformed(given: Any, question: Question, count: int | None, *, whole: bool = False) -> Any:
    """A baseline in the structure, shapes and dtypes of the question's `x`, of `count` in all.

    Its integers are those of `x`, unless there are sites or it is to stay `whole`.
    """
    x, moves_integers = question.x, whole or question.scorer.at is not None

    def conform(value: Any, leaf: Any) -> np.ndarray:
        if not moves_integers and not tensors.is_float(leaf):
            return leaf
        value = tensors.to_numpy(("" if _is_text(leaf) else 0) if value is None else value)
        shape = (count or len(leaf), *leaf.shape[1:])
        try:
            rows = np.broadcast_to(value, shape if count else (1, *shape[1:]))
        except ValueError:
            raise ValueError(
                f"`baseline` has shape {value.shape}, which does not fit the inputs' {shape}. Pass "
                "a number, one row, or with arrays for `x`, a row for each of theirs."
            ) from None
        rows = rows[question.rows if count else np.zeros(len(leaf), int)]
        return rows.astype(object if _is_text(leaf) else leaf.dtype)

    if not keras.tree.is_nested(x) or not keras.tree.is_nested(given):
        return structure.map_present(functools.partial(conform, given), x)
    if tensors.describe(given) != tensors.describe(x) and not (
        isinstance(x, list | tuple) and len(x) == len(given)
    ):
        raise ValueError(
            f"`baseline` is {tensors.describe(given)}, but the inputs are {tensors.describe(x)}. "
            "Pass one baseline for each input, in the same structure."
        )
    return structure.map_like(conform, given, x)


def _misses(question: Question, found: Integral, share: float) -> np.ndarray:
    """For each row, whether it fails to add up. Rows that belong together need only their sum."""
    misses, rows = found.excess(share) > 0, np.arange(len(question.rows))
    if not misses.any() or question.keeps_rows_apart or len(rows) == 1:
        return misses
    halves = map(question.of, np.array_split(rows, 2))
    if question.agree(lambda: [half.answer for half in halves], lambda: [question.answer]):
        return misses
    as_one = structure.map_tensors(lambda leaf: leaf[None], found.attributions)
    total = Integral(as_one, found.start.sum(keepdims=True), found.end.sum(keepdims=True))
    return misses & (total.excess(share) > 0)


def _checked(found: Integral, misses: np.ndarray, steps: int) -> Nested:
    if misses.any():
        row = np.where(misses, found.excess(0), -np.inf).argmax()
        warnings.warn(
            f"The attributions of row {row} add up to {row_sums(found.attributions)[row]:.4g}, but "
            f"its score changes by {found.end[row] - found.start[row]:.4g} from the baseline. Take "
            f"more `steps` than {steps}. If that does not help, the model has a step without a "
            "gradient, such as a lookup or rounding: name a site after it in `at`.",
            stacklevel=4,
        )
    return found.attributions
