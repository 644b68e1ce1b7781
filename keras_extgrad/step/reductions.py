"""Finds out how the results of a part add up to those of the whole batch.

The *results* of a forward pass are the tensors of its output, and then its `add_loss` values. One
that has rows is joined by rows. Any other is a sum over the rows or a mean, or else it compares
them, and then no part can tell it. Shapes show which have rows. A trial settles "sum or mean", and
each step checks that on some of its own rows:

    f(a and b) = f(a) + f(b)                  a sum
    f(a and b) = (m f(a) + n f(b)) / (m + n)  a mean, for m and n rows
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops, regularizers

from keras_extgrad import autodiff, backend, private
from keras_extgrad.protocol.context import Part
from keras_extgrad.protocol.hook import Participant
from keras_extgrad.protocol.ledger import Ledger, Refusal
from keras_extgrad.step import interception, probe, recompute
from keras_extgrad.step.plan import Plan
from keras_extgrad.step.pull import Route
from keras_extgrad.step.recorder import Recorder
from keras_extgrad.values import state, structure, tensors
from keras_extgrad.values.types import Nested, Tensor, Tensors

WAYS_OUT = (
    "Return the tensors that it needs as outputs and compute it in the loss, which sees the whole "
    "batch, or give the model `whole_batch=False` to compute it for each part alone."
)

# The rows of the two pieces of a trial, and another number with no factor in common with their sum.
_PIECES, _OTHER_ROWS = (3, 4), 11
# The rows of each piece in the check of a step.
_SAMPLE = 8
# What a dimension that the data leave open is tried as.
_OPEN_SIZE = 32


@dataclasses.dataclass
class Reduction:
    """How one result adds up.

    Attributes:
        subject: Names it in an error.
        has_rows: Whether its first axis grows with the rows.
        is_plain: Whether it has one row for each of the input's, and further axes.
        is_sum: Whether the parts' values count in full, and not by their shares of the rows.
        is_checked: Whether each step is to check that.
        is_settled: False if the trial could not tell, so that the check has to take all rows.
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
    found: Reductions | None = known[key]
    is_open = found is not None and not all(one.is_settled for one in found.all)
    if found and is_open and not backend.compiler.tracing() and _fewest_rows(part):
        _settle(route, found, *_samples(part, limit=None))
    return found


def _found(route: Route, part: Part) -> Reductions | None:
    try:
        found = _by_shapes(route, part)
    except _Compares:
        raise
    except Exception:
        return None
    means = _are_known_means(route.plan)
    for one in [one for one in found.outputs if not one.has_rows] + ([] if means else found.added):
        one.is_checked, one.is_settled = True, False
    # A penalty may be zero until its inputs pass a threshold.
    for scale in (1, 1000):
        if not all(one.is_settled for one in found.all):
            with _trying(route.plan):
                pieces = [_made_up(part, rows, scale) for rows in _PIECES]
                _settle(route, found, *pieces)
    return found


class _Compares(ValueError):
    """A result is of a kind that no part can give."""


def _are_known_means(plan: Plan) -> bool:
    """Whether all `add_loss` values are Keras's own activity penalties."""
    layers = plan.model, *plan.layers
    kinds = regularizers.L1, regularizers.L2, regularizers.L1L2, type(None)
    return (
        plan.runs_only_keras
        and not any(map(interception.guests_of, layers))
        and all(type(layer.activity_regularizer) in kinds for layer in layers)
    )


# Running the model


class _Calm(Route):
    """Runs Keras's own layers in inference mode, in which they draw nothing and keep rows apart."""

    def around(self, recorder: Any, call: Callable[..., Nested]) -> Callable[..., Nested]:
        def calm(layer: keras.Layer, /, *args: Any, **kwargs: Any) -> Nested:
            is_stock = all(
                map(private.is_stock, (layer, *private.sublayers(layer, recursive=True)))
            )
            is_foreign = isinstance(layer, Participant | keras.layers.TorchModuleWrapper)
            if (is_stock or is_foreign) and private.takes_training(layer):
                kwargs["training"] = False
            return call(layer, *args, **kwargs)

        return calm


def _run(route: Route, part: Part) -> tuple[Tensors, Tensors, state.Updates]:
    """The output's tensors, the `add_loss` values, and the assignments, which are not made."""
    plan = route.plan
    recording = route.recording and not any(isinstance(p, Participant) for p in plan.layers)
    calm = _Calm(plan, training=route.training, recording=recording)
    part = Part(part.x, part.y, part.sample_weight, tensors.batch_size(part.x))
    with (
        interception.changed(repeating=True),
        backend.autodiff.scope() as scope,
        backend.autodiff.unrecorded(),
        Recorder(calm, part).observing(),
    ):
        output = plan.network.call(part.x, route.training)
    return structure.flatten(output)[0], list(scope.losses), scope.updates


def _totals(route: Route, part: Part) -> tuple[Tensors, state.Updates]:
    """The results in at least float32, with those that have rows left as they are."""
    outputs, added, updates = _run(route, part)
    added = [ops.sum(tensors.widen(value)) for value in added]
    return autodiff.detach(
        [tensors.widen(backend.values.entries(v)) for v in outputs] + added
    ), updates


def _by_shapes(route: Route, part: Part) -> Reductions:
    model, subjects = route.plan.model, list[str]()

    def shapes(rows: int) -> list[list[tuple[Any, ...]]]:
        def run(data: Nested) -> Nested:
            outputs, added, _ = _run(route, Part(*data))
            owners = private.owners_of(added, model)
            subjects[:] = [f"The `add_loss` value of '{owner.name}'" for owner in owners]
            # Without their masks, which are among the outputs already.
            return [[tensors.spec_of(value).shape for value in kind] for kind in (outputs, added)]

        def traced(data: Nested) -> None:
            found[:] = run(data)

        found: list[Any] = []
        probe.output_spec(traced, _specs(part, rows))
        return found

    rows = sum(_PIECES)
    outputs, added = shapes(rows)
    # A size that is a multiple of the rows may follow them. Another number of rows tells.
    is_clear = all(n is None or n % rows for shape in outputs + added for n in shape[1:])
    is_clear &= all(not s or s[0] in (None, rows) or s[0] % rows for s in outputs + added)
    is_clear &= all(len(s) > 1 and s[0] in (None, rows) for s in outputs) and not any(added)
    others = [outputs, added] if is_clear else shapes(_OTHER_ROWS)

    def reduction(subject: str, shape: Any, other: Any) -> Reduction:
        has_rows = bool(shape) and (is_clear or shape[0] is None or shape[0] != other[0])
        return Reduction(subject, has_rows, has_rows and len(shape) > 1 and shape[0] == rows)

    for shape, other in zip(outputs, others[0], strict=True):
        if shape[1:] != other[1:]:
            raise _Compares(
                f"An output of model '{model.name}' has the shape {shape} for {rows} rows and "
                f"{other} for {_OTHER_ROWS}, so it compares rows, and no micro-batch or replica "
                f"can give its part of it. {WAYS_OUT}"
            )
    subject = f"An output of model '{model.name}' that has no rows"
    return Reductions(
        [reduction(subject, *pair) for pair in zip(outputs, others[0], strict=True)],
        [reduction(*three) for three in zip(subjects, added, others[1], strict=True)],
    )


def _specs(part: Part, rows: int) -> Nested:
    def with_rows(leaf: Tensor) -> keras.KerasTensor:
        spec = tensors.spec_of(leaf)
        return tensors.reshaped(spec, (rows, *spec.shape[1:]) if spec.shape else ())

    return structure.map_tensors(with_rows, (part.x, part.y, part.sample_weight))


# The trial


@contextlib.contextmanager
def _trying(plan: Plan) -> Any:
    """The context of a trial on made-up rows, which runs at once and may fail."""
    with backend.compiler.outside_trace(), private.isolated(), backend.compiler.rehearsing():
        try:
            with state.Scope(_stand_ins(plan.model.variables)):
                yield
        except _Compares:
            raise
        except Exception:
            return
        finally:
            probe.initialize_variables()


def _stand_ins(variables: list[keras.Variable]) -> state.Values:
    """Values for the weights that are all zero, and for what a `fit` on JAX has taken over."""
    random = np.random.default_rng(0)

    def is_blank(variable: keras.Variable) -> bool:
        value = private.stored_value(variable)
        return value is None or (variable.trainable and not ops.any(ops.not_equal(value, 0)))

    def value(variable: keras.Variable) -> Tensor:
        values = random.normal(0, 0.1, variable.shape) if variable.trainable else 1
        return tensors.cast(np.full(variable.shape, values), variable.dtype)

    return [(variable, value(variable)) for variable in variables if is_blank(variable)]


def _made_up(part: Part, rows: int, scale: float) -> Part:
    """Rows of unequal lengths, padded with zeros. At a `scale` of 1, they lie from 0 to 1."""
    random = np.random.default_rng(rows)

    def made_up(spec: keras.KerasTensor) -> Tensor:
        shape = [size or _OPEN_SIZE for size in spec.shape]
        values = np.ones(shape)
        if tensors.is_float(spec):
            values = (
                random.uniform(0.05, 0.95, shape) if scale == 1 else random.normal(0, scale, shape)
            )
        if len(shape) > 1 and scale == 1:
            # The pieces differ in their mean length, so that a mean over positions shows.
            longest = shape[1] if rows == _PIECES[0] else (shape[1] + 1) // 2
            for row in range(rows):
                values[row, max(longest - row, 1) :] = 0
        return backend.values.from_dense(tensors.cast(values, spec.dtype), spec)

    return Part(*structure.map_tensors(made_up, _specs(part, rows)))


def _together(*parts: Part) -> Part:
    def join(*leaves: Tensor) -> Tensor:
        return backend.values.join_rows(leaves) if len(leaves[0].shape) else leaves[0]

    return Part(*structure.map_tensors(join, *((p.x, p.y, p.sample_weight) for p in parts)))


def _settle(route: Route, found: Reductions, a: Part, b: Part) -> None:
    """Fills in what two pieces of a batch can tell about the results that are still open."""
    tolerance, (m, n) = _tolerance(route.plan), (tensors.rows(part.x) for part in (a, b))

    def values(*parts: Part) -> list[np.ndarray]:
        with backend.autodiff.withholding(route.plan.model):
            return list(map(tensors.to_numpy, _totals(route, _together(*parts))[0]))

    with backend.autodiff.withholding(route.plan.model):
        first, moved = _totals(route, _together(a, b))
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
            raise _Compares(_compares(one))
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
    middle = dataclasses.replace(b, **_taken(b, 0, tensors.rows(a.x)))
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


def check(route: Route, part: Part, found: Reductions | None) -> Ledger:
    """The faults of the results that do not add up, for this replica's rows, as `found` says."""
    ledger = Ledger()
    if found is None or not any(one.is_checked for one in found.all):
        return ledger
    a, b = _samples(part, _SAMPLE if all(one.is_settled for one in found.all) else None)
    with (
        backend.autodiff.withholding(route.plan.model),
        backend.autodiff.postponing(route.plan.model),
    ):
        results = [_totals(route, piece)[0] for piece in (_together(a, b), a, b)]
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


def _fewest_rows(part: Part) -> Any:
    counts = [tensors.rows(leaf) for leaf in structure.flatten(part.x)[0] if len(leaf.shape)]
    is_known = all(isinstance(count, int) for count in counts)
    return functools.reduce(min if is_known else ops.minimum, counts)


def _samples(part: Part, limit: int | None) -> tuple[Part, Part]:
    """As many of the first rows as of the last."""
    rows = _fewest_rows(part)
    size = (rows + 1) // 2
    if limit is not None:
        size = (min if isinstance(rows, int) else ops.minimum)(size, limit)
    return Part(**_taken(part, 0, size)), Part(**_taken(part, rows - size, rows))


def _taken(part: Part, start: Any, stop: Any) -> dict[str, Nested]:
    def take(leaf: Tensor) -> Tensor:
        return backend.values.take_rows(leaf, start, stop) if len(leaf.shape) else leaf

    return structure.map_tensors(take, {n: getattr(part, n) for n in ("x", "y", "sample_weight")})


def mixes_inputs(route: Route, part: Part) -> bool:
    """False if a trial shows that cutting all inputs gives the output's rows as they were."""
    known, key = route.plan.findings, ("mixes", route.training, route.recording)
    if key not in known:
        known[key] = True
        with _trying(route.plan), backend.autodiff.withholding(route.plan.model):
            a, b = (_made_up(part, rows, 1) for rows in _PIECES)
            both, moved = _totals(route, _together(a, b))
            with state.Scope(moved.values()):
                pieces = [_totals(route, one)[0] for one in (_together(a, b), a, b)]
            known[key] = any(
                np.array_equal(whole, again)
                and whole.shape != u.shape
                and not _fits(np, whole, np.concatenate([u, v]), 0, _tolerance(route.plan))
                for whole, again, u, v in zip(
                    *(map(tensors.to_numpy, values) for values in (both, *pieces)), strict=True
                )
            )
    return bool(known[key])
