"""Finds a model's `Reductions` once, from the shapes of its results and by trials on few rows."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from keras_extgrad import backend
from keras_extgrad.batch import losses, pieces, reductions
from keras_extgrad.batch.pieces import Unsplittable
from keras_extgrad.batch.reductions import Reduction, Reductions
from keras_extgrad.compat import keras as private
from keras_extgrad.core import dry_run, interception
from keras_extgrad.core.plan import Plan
from keras_extgrad.protocol.part import Part
from keras_extgrad.values import state, tensors

# The rows of a trial, and a number that has no factor in common with them.
_ROWS, _OTHER_ROWS = sum(pieces.ROWS), 11

Shape = tuple[int | None, ...]


def of(plan: Plan, part: Part, *, anew: bool = False) -> Reductions | None:
    """The model's, or `None` if it runs only on real rows. Raises if a result compares rows."""
    known, key = plan.findings, ("reductions", plan.training, plan.recording)
    if anew or key not in known:
        known[key] = _found(plan, part)
    return known[key]


def ahead_of_step(plan: Plan, part: Part, count: int = 1) -> Reductions | None:
    """`of`. Real rows, if they are at hand, settle what made-up ones have left open."""
    found = of(plan, part)
    if found and not found.are_settled and not backend.compiler.tracing() and tensors.rows(part.x):
        _settle(plan, found, *pieces.ends(part, count, None))
    return found


def _found(plan: Plan, part: Part) -> Reductions | None:
    try:
        found = _by_shapes(plan, part)
    except Unsplittable:
        raise
    except Exception:
        return None
    # Pieces of unequal scale show a threshold on a mean. A penalty may be zero on small inputs.
    for scales in (1, 1), (0.01, 3), (1000, 1000):
        if not found.are_settled or (scales[0] < 1 and any(one.is_checked for one in found.all)):
            with pieces.trying(plan):
                sizes = zip(pieces.ROWS, scales, strict=True)
                _settle(plan, found, *(pieces.made_up(part, *size) for size in sizes))
    return found


# Shapes


def _by_shapes(plan: Plan, part: Part) -> Reductions:
    outputs, added, owners = _shapes(plan, part, _ROWS)
    # A size that is a multiple of the rows may follow them. Another number of rows tells.
    is_clear = not any(added) and all(
        len(shape) > 1 and shape[0] == _ROWS and all(not n or n % _ROWS for n in shape[1:])
        for shape in outputs
    )
    others = _shapes(plan, part, _OTHER_ROWS) if not is_clear else None
    found = Reductions([], [])
    for place, shape in enumerate(outputs):
        other = others[0][place] if others else (_OTHER_ROWS, *shape[1:])
        found.outputs.append(_of_output(plan, shape, other))
    is_open = not _are_known_means(plan)
    for place, (shape, owner) in enumerate(zip(added, owners, strict=True)):
        has_rows = bool(others and shape and (not shape[0] or shape[0] != others[1][place][0]))
        kind = {"is_output": False, "is_checked": is_open, "is_settled": not is_open}
        found.added.append(Reduction(f"The `add_loss` value of '{owner}'", has_rows, **kind))
    return found


def _shapes(plan: Plan, part: Part, rows: int) -> tuple[list[Shape], list[Shape], list[str]]:
    """Those of the output's tensors and of the `add_loss` values, and who has added each."""
    found: list[Any] = []

    def traced(data: Any) -> None:
        outputs, added, _ = pieces.run(plan, Part(*data))
        owners = [owner.name for owner in private.owners_of(added, plan.model)]
        found[:] = *([tensors.spec_of(v).shape for v in kind] for kind in (outputs, added)), owners

    dry_run.output_spec(traced, pieces.specs(part, rows))
    return found[0], found[1], found[2]


def _of_output(plan: Plan, shape: Shape, other: Shape) -> Reduction:
    subject = f"An output of model '{plan.model.name}'"
    axes = [axis for axis, (m, n) in enumerate(zip(shape, other, strict=True)) if m != n]
    axes = axes or ([0] if shape and shape[0] is None else [])
    if len(axes) > 1:
        raise Unsplittable(
            f"{subject} has the shape {shape} for {_ROWS} rows and {other} for {_OTHER_ROWS}, so "
            f"it compares rows, and no part of the batch can give its own. {reductions.WAYS_OUT}"
        )
    if not axes:
        return Reduction(f"{subject} without rows", False, is_checked=True, is_settled=False)
    is_once = shape[axes[0]] == _ROWS
    kind = {"is_checked": not is_once, "is_settled": is_once}
    return Reduction(
        subject, True, axes[0], is_plain=is_once and axes == [0] and len(shape) > 1, **kind
    )


def _are_known_means(plan: Plan) -> bool:
    """Whether all `add_loss` values are Keras's own activity penalties."""
    layers = plan.model, *plan.layers
    return (
        plan.runs_only_keras
        and not any(map(interception.subscribers_of, layers))
        and losses.are_penalties_rowwise(plan)
    )


# Trials


def _values(plan: Plan, *parts: Part) -> list[np.ndarray]:
    """The results for these rows together. Each call starts from the same random state."""
    with dry_run.without_effect(plan.model):
        return list(map(tensors.to_numpy, pieces.totals(plan, pieces.together(*parts))[0]))


def _twice(plan: Plan, a: Part, b: Part) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """`_values`, and the same with the next random draws."""
    with dry_run.without_effect(plan.model):
        first, moved = pieces.totals(plan, pieces.together(a, b))
        with state.Scope(pair for pair in moved.values() if private.is_seed_state(pair[0])):
            return list(map(tensors.to_numpy, first)), _values(plan, a, b)


def _settle(plan: Plan, found: Reductions, a: Part, b: Part) -> None:
    """Fills in what two pieces of a batch can tell, or raises if they rule out every way."""
    (both, redrawn), of_a, of_b = _twice(plan, a, b), _values(plan, a), _values(plan, b)
    if not len(both) == len(of_a) == len(of_b) == len(found.all):
        return
    tolerance, (m, n) = reductions.tolerance(plan), (tensors.rows(p.x) for p in (a, b))
    due = {
        p: one for p, one in enumerate(found.all) if one.is_checked and np.isfinite(both[p]).all()
    }
    is_fixed = {place: np.array_equal(both[place], redrawn[place]) for place in due}
    slopes = _slopes(plan, a, b, {p: both[p] for p in due if is_fixed[p] and not due[p].is_joined})

    def misfit(way: Reduction, values: list[Any], floor: float = reductions.FLOOR) -> float:
        gap, scale = way.gap(np, values[0], values[1], values[2], m / (m + n))
        return float(gap / scale if gap > floor else 0)

    for place, one in due.items():
        values = [both[place], of_a[place], of_b[place]]
        ways = _ways(one, *values)
        if is_fixed[place]:
            ways = [way for way in ways if misfit(way, values) <= tolerance]
            if place in slopes:
                floor = 10 * reductions.FLOOR
                ways = [way for way in ways if misfit(way, slopes[place], floor) <= tolerance]
        elif one.is_joined:  # The right order is far closer than any other, despite the noise.
            errors = [misfit(way, values) for way in ways]
            ways = [
                way for way, error in zip(ways, errors, strict=True) if error <= 2 * min(errors)
            ]
        else:
            fits = _fits_with_noise(lambda *rows: _values(plan, *rows)[place], a, b, tolerance)  # noqa: B023
            ways = [way for way in ways if fits[way.is_sum]]
        if not ways or (one.is_joined and not is_fixed[place] and len(ways) > 1):
            raise Unsplittable(dataclasses.replace(one, is_settled=True).refusal)
        vars(one).update(vars(ways[0]), is_settled=len(ways) == 1, is_checked=is_fixed[place])


def _ways(one: Reduction, whole: np.ndarray, a: np.ndarray, b: np.ndarray) -> list[Reduction]:
    """The ways in which a result may still add up."""
    if one.is_settled:
        return [one]
    if not one.is_joined:
        return [dataclasses.replace(one, is_sum=is_sum) for is_sum in (False, True)]
    sizes = [value.shape[one.axis] for value in (whole, a, b)]
    common = int(np.gcd.reduce(sizes)) if sizes[0] == sizes[1] + sizes[2] else 0
    return [dataclasses.replace(one, blocks=n) for n in range(1, common + 1) if not common % n]


def _slopes(plan: Plan, a: Part, b: Part, values: dict[int, np.ndarray]) -> dict[int, list[Any]]:
    """Sketches of the gradients of some results, for both pieces together and for each.

    They tell where the values cannot: a loss that balances experts is almost constant.
    """
    # The seeds keep gradients of 16 bits away from zero.
    seeds = {place: 64 / max(float(np.abs(value).sum()), 1e-3) for place, value in values.items()}
    with contextlib.suppress(Exception), dry_run.without_effect(plan.model):
        found = [pieces.slopes(plan, p, seeds) for p in (pieces.together(a, b), a, b) if seeds]
        return {
            place: [one[place] for one in found]
            for place in seeds
            if all(
                np.isfinite(one[place]).all() and len(one[place]) == len(found[0][place])
                for one in found
            )
        }
    return {}


def _fits_with_noise(
    f: Callable[..., np.ndarray], a: Part, b: Part, tolerance: float
) -> list[bool]:
    """Whether a result that depends on a layer's random draws is a mean, and whether a sum.

    Batches of one shape get the same draws. So unless rows are compared, it makes no difference
    which rows stand beside which. And eight copies of a batch have about the same mean.
    """
    b = Part(**pieces.taken(b, 0, tensors.rows(a.x)))
    u, v, mixed = f(a, a), f(b, b), f(a, b)
    gap = np.abs(mixed + f(b, a) - u - v).sum()
    if np.array_equal(u, f(a, a)) and gap > 2 * tolerance * (np.abs(u) + np.abs(v)).sum():
        return [False, False]
    ratio = np.abs(f(*[a, b] * 8)).sum() / np.abs(mixed).sum()
    return [0.4 < ratio < 2.5, 3.2 < ratio < 20]


def mixes_inputs(plan: Plan, part: Part) -> bool:
    """False if a trial shows that cutting all inputs gives the output's rows as they were."""
    known, key = plan.findings, ("mixes", plan.training, plan.recording)
    if key not in known:
        known[key], joined = True, Reduction("", has_rows=True)
        with pieces.trying(plan):
            a, b = (pieces.made_up(part, rows, 1) for rows in pieces.ROWS)
            found = zip(*_twice(plan, a, b), _values(plan, a), _values(plan, b), strict=True)
            gaps = [
                joined.gap(np, whole, u, v, 0)
                for whole, again, u, v in found
                if whole.shape != u.shape and np.array_equal(whole, again)
            ]
            known[key] = any(gap > reductions.tolerance(plan) * scale for gap, scale in gaps)
    return bool(known[key])
