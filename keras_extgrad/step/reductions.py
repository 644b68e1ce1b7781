"""Finds out how the results of a part add up to those of the whole batch.

The *results* of a forward pass are the tensors of its output, and then its `add_loss` values. One
that has rows is joined by rows. Any other is a sum over the rows or a mean, or else it compares
them, and then no part can tell it. Shapes show which have rows. A trial settles "sum or mean", and
each step checks that on some of its own rows:

    f(a and b) = f(a) + f(b)                  a sum
    f(a and b) = (m f(a) + n f(b)) / (m + n)  a mean, for m and n rows
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
from keras import ops, regularizers

from keras_extgrad import backend, private
from keras_extgrad.protocol.context import Part
from keras_extgrad.protocol.ledger import Ledger, Refusal
from keras_extgrad.step import interception, pieces, probe, recompute
from keras_extgrad.step.pieces import Unsplittable
from keras_extgrad.step.plan import Plan
from keras_extgrad.step.pull import Route
from keras_extgrad.values import state, tensors
from keras_extgrad.values.types import Nested

WAYS_OUT = (
    "Return the tensors that it needs as outputs and compute it in the loss, which sees the whole "
    "batch, or give the model `whole_batch=False` to compute it for each part alone."
)

# A number of rows that has no factor in common with that of a trial.
_OTHER_ROWS = 11
# The rows of each piece in the check of a step.
_SAMPLE = 8


@dataclasses.dataclass
class Reduction:
    """How one result adds up.

    Attributes:
        subject: Names it in an error.
        has_rows: Whether its first axis grows with the rows.
        is_plain: Whether it has one row for each of the input's, and further axes.
        is_sum: Whether the parts' values count in full, and not by their shares of the rows.
        is_checked: Whether each step is to check that.
        is_settled: False if the trial could not tell, so that the check takes two whole parts.
    """

    subject: str
    has_rows: bool
    is_plain: bool = False
    is_sum: bool = False
    is_checked: bool = False
    is_settled: bool = True


@dataclasses.dataclass
class Reductions:
    """Those of the tensors of a model's output, and of its `add_loss` values."""

    outputs: list[Reduction]
    added: list[Reduction]

    @property
    def all(self) -> list[Reduction]:
        return self.outputs + self.added


def of(route: Route, part: Part, *, anew: bool = False) -> Reductions | None:
    """The model's, or `None` if it runs only on real rows. Raises if a result compares rows."""
    known, key = route.plan.findings, ("reductions", route.training, route.recording)
    if anew or key not in known:
        known[key] = _found(route, part)
    return known[key]


def _found(route: Route, part: Part) -> Reductions | None:
    try:
        found = _by_shapes(route, part)
    except Unsplittable:
        raise
    except Exception:
        return None
    means = _are_known_means(route.plan)
    for one in [one for one in found.outputs if not one.has_rows] + ([] if means else found.added):
        one.is_checked, one.is_settled = True, False
    # A penalty may be zero until its inputs pass a threshold.
    for scale in (1, 1000):
        if not all(one.is_settled for one in found.all):
            with pieces.trying(route.plan):
                _settle(route, found, *(pieces.made_up(part, rows, scale) for rows in pieces.ROWS))
    return found


def _are_known_means(plan: Plan) -> bool:
    """Whether all `add_loss` values are Keras's own activity penalties."""
    layers = plan.model, *plan.layers
    kinds = regularizers.L1, regularizers.L2, regularizers.L1L2, type(None)
    return (
        plan.runs_only_keras
        and not any(map(interception.guests_of, layers))
        and all(type(layer.activity_regularizer) in kinds for layer in layers)
    )


def _by_shapes(route: Route, part: Part) -> Reductions:
    model, subjects = route.plan.model, list[str]()

    def shapes(rows: int) -> list[list[tuple[Any, ...]]]:
        def traced(data: Nested) -> None:
            outputs, added, _ = pieces.run(route, Part(*data))
            owners = private.owners_of(added, model)
            subjects[:] = [f"The `add_loss` value of '{owner.name}'" for owner in owners]
            found[:] = [[tensors.spec_of(v).shape for v in kind] for kind in (outputs, added)]

        found: list[Any] = []
        probe.output_spec(traced, pieces.specs(part, rows))
        return found

    rows = sum(pieces.ROWS)
    outputs, added = shapes(rows)
    # A size that is a multiple of the rows may follow them. Another number of rows tells.
    is_clear = not any(added) and all(
        len(shape) > 1 and shape[0] in (None, rows) and all(not n or n % rows for n in shape[1:])
        for shape in outputs
    )
    others = [outputs, added] if is_clear else shapes(_OTHER_ROWS)

    def reduction(subject: str, shape: Any, other: Any) -> Reduction:
        has_rows = bool(shape) and (is_clear or shape[0] is None or shape[0] != other[0])
        return Reduction(subject, has_rows, has_rows and len(shape) > 1 and shape[0] == rows)

    for shape, other in zip(outputs, others[0], strict=True):
        if shape[1:] != other[1:]:
            raise Unsplittable(
                f"An output of model '{model.name}' has the shape {shape} for {rows} rows and "
                f"{other} for {_OTHER_ROWS}, so it compares rows, and no micro-batch or replica "
                f"can give its part of it. {WAYS_OUT}"
            )
    subject = f"An output of model '{model.name}' that has no rows"
    return Reductions(
        [reduction(subject, *pair) for pair in zip(outputs, others[0], strict=True)],
        [reduction(*three) for three in zip(subjects, added, others[1], strict=True)],
    )


# The trial


def _settle(route: Route, found: Reductions, a: Part, b: Part) -> None:
    """Fills in what two pieces of a batch can tell about the results that are still open."""
    tolerance, (m, n) = _tolerance(route.plan), (tensors.rows(part.x) for part in (a, b))

    def values(*parts: Part) -> list[np.ndarray]:
        with backend.autodiff.withholding(route.plan.model):
            return list(map(tensors.to_numpy, pieces.totals(route, pieces.together(*parts))[0]))

    with backend.autodiff.withholding(route.plan.model):
        first, moved = pieces.totals(route, pieces.together(a, b))
        with state.Scope(pair for pair in moved.values() if private.is_seed_state(pair[0])):
            redrawn = values(a, b)
    both, of_a, of_b = list(map(tensors.to_numpy, first)), values(a), values(b)
    if not len(both) == len(of_a) == len(of_b) == len(found.all):
        return
    for place, one in enumerate(found.all):
        whole, u, v = both[place], of_a[place], of_b[place]
        if one.is_settled or not np.isfinite(whole).all():
            continue
        if np.array_equal(whole, redrawn[place]):
            fits = [_fits(np, whole, u * p, v * q, tolerance) for p, q in _weights(m, n)]
        else:
            fits = _fits_with_noise(lambda *parts: values(*parts)[place], a, b, tolerance)  # noqa: B023
            one.is_checked = False
        if not any(fits):
            raise Unsplittable(_compares(one))
        one.is_sum, one.is_settled = fits == [False, True], not all(fits)


def _weights(m: Any, n: Any) -> list[tuple[Any, Any]]:
    """Those of two pieces in a mean, and in a sum."""
    return [(m / (m + n), n / (m + n)), (1, 1)]


def _fits(xp: Any, whole: Any, u: Any, v: Any, tolerance: float, floor: float = 0) -> Any:
    """Whether `whole` is `u + v`. `xp` is NumPy or `keras.ops`."""
    size = xp.sum(xp.abs(whole) + xp.abs(u) + xp.abs(v))
    return xp.sum(xp.abs(whole - u - v)) <= tolerance * size + floor


def _fits_with_noise(
    f: Callable[..., np.ndarray], a: Part, b: Part, tolerance: float
) -> list[bool]:
    """Whether a result that depends on a layer's random draws is a mean, and whether a sum.

    Batches of one shape get the same draws. So unless rows are compared, it makes no difference
    which rows stand beside which. And eight copies of a batch have about the same mean.
    """
    middle = dataclasses.replace(b, **pieces.taken(b, 0, tensors.rows(a.x)))
    u, v = f(a, a), f(middle, middle)
    is_repeatable = np.array_equal(u, f(a, a))
    if is_repeatable and not _fits(np, f(a, middle) + f(middle, a), u, v, tolerance):
        return [False, False]
    ratio = np.abs(f(*[a, b] * 8)).sum() / np.abs(f(a, b)).sum()
    return [0.4 < ratio < 2.5, 3.2 < ratio < 20]


def _tolerance(plan: Plan) -> float:
    return max(recompute.rounding_of(plan.model), 1e-3)


def _compares(one: Reduction) -> Refusal:
    return Refusal(
        f"{one.subject} is neither a sum nor a mean over the rows: it compares them, or counts "
        f"some of their positions. No micro-batch or replica can give its part of it. {WAYS_OUT}"
    )


# The check of a step


def check(route: Route, part: Part, found: Reductions | None, count: int = 1) -> Ledger:
    """The faults of results that do not add up as `found` says, in a replica's `count` parts."""
    ledger, model = Ledger(), route.plan.model
    if found is None or not any(one.is_checked for one in found.all):
        return ledger
    limit = _SAMPLE if all(one.is_settled for one in found.all) else None
    a, b = pieces.ends(part, max(count, 2), limit)
    if limit is None and not backend.compiler.tracing() and tensors.rows(a.x):
        _settle(route, found, a, b)
    with backend.autodiff.withholding(model), backend.autodiff.postponing(model):
        results = [pieces.totals(route, piece)[0] for piece in (pieces.together(a, b), a, b)]
    for one, whole, u, v in zip(found.all, *results, strict=False):
        if one.is_checked:
            p, q = _weights(1, 1)[one.is_sum]
            fits = _fits(ops, whole, u * p, v * q, _tolerance(route.plan), floor=1e-6)
            # A value that is not finite is the loss scale's affair, or shows in the loss.
            failed = ops.logical_and(ops.logical_not(fits), ops.all(ops.isfinite(whole)))
            message = _compares(one) if one.is_settled else _unknown(one)
            ledger.add("fault", message, backend.values.scalar(failed))
    return ledger


def _unknown(one: Reduction) -> Refusal:
    return Refusal(
        f"{one.subject} is no mean over the rows, and made-up rows did not show whether it is a "
        f"sum. Make it a mean, or compile with `run_eagerly=True`. Or: {WAYS_OUT}"
    )


def mixes_inputs(route: Route, part: Part) -> bool:
    """False if a trial shows that cutting all inputs gives the output's rows as they were."""
    known, key = route.plan.findings, ("mixes", route.training, route.recording)
    if key not in known:
        known[key] = True
        with pieces.trying(route.plan), backend.autodiff.withholding(route.plan.model):
            a, b = (pieces.made_up(part, rows, 1) for rows in pieces.ROWS)
            both, moved = pieces.totals(route, pieces.together(a, b))
            with state.Scope(moved.values()):
                others = [pieces.totals(route, one)[0] for one in (pieces.together(a, b), a, b)]
            known[key] = any(
                np.array_equal(whole, again)
                and whole.shape != u.shape
                and not _fits(np, whole, np.concatenate([u, v]), 0, _tolerance(route.plan))
                for whole, again, u, v in zip(
                    *(map(tensors.to_numpy, values) for values in (both, *others)), strict=True
                )
            )
    return bool(known[key])
