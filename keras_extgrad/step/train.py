"""The steps of `fit` and `evaluate`, up to the update."""

import dataclasses
import functools
from collections.abc import Callable

import keras
from keras import ops

from keras_extgrad import autodiff, backend, private
from keras_extgrad.protocol.context import Part
from keras_extgrad.step import backward, forward, objective, parts, segments
from keras_extgrad.step.pending import Pending, with_reported
from keras_extgrad.step.plan import Plan
from keras_extgrad.step.pull import Route
from keras_extgrad.step.recorder import Recorder
from keras_extgrad.values import state, structure, tensors
from keras_extgrad.values.types import Nested, Tensor, Tensors


def step(
    plan: Plan, part: Part, divisors: objective.Divisors | None = None
) -> tuple[Pending, Nested]:
    """Both passes. Returns the step, in which the assignments wait too, and the model's output."""
    pullback, passed = forward.differentiate(Route(plan, training=True), part, divisors)
    pending = backward.run(pullback, passed).pending
    return dataclasses.replace(pending, updates=passed.updates), passed.output


def test_step(plan: Plan, part: Part) -> tuple[Pending, Nested]:
    """The forward pass of `evaluate`, which makes its assignments at once."""
    passed = forward.run(Route(plan, training=False, recording=False), part)
    state.commit(passed.updates)
    loss = with_reported(parts.values_of(part, passed.objective.total), passed.ledger)
    return Pending(None, loss=loss, rows=tensors.rows(part.x), ledger=passed.ledger), passed.output


def in_micro_batches(
    plan: Plan, whole: Part, count: int, compute: Callable[[Part], tuple[Pending, Nested]]
) -> tuple[Pending, Nested]:
    """The sum of the steps that `compute` gives for `count` parts of `whole`."""
    if count == 1:
        return compute(whole)
    for layer in plan.layers if whole.replicas > 1 else ():
        if getattr(layer, "synchronized", False) and layer.trainable:
            raise ValueError(
                f"Layer '{layer.name}' has `synchronized=True`, but with `micro_batches={count}` "
                "the replicas need not run as many micro-batches each. Leave out one of the two."
            )
    overlap, tables = len(segments.devices(plan.layers)) > 1, _tables(plan)

    def with_tables(part: Part) -> tuple[Pending, Nested]:
        with backend.autodiff.rewound(tables, [table for table, _ in tables]):
            return compute(part)

    return parts.over_micro_batches(with_tables, whole, count, plan.layers, overlap=overlap)


def split_step(plan: Plan, whole: Part, count: int, *, masked: bool) -> tuple[Pending, Nested]:
    """`step` in `count` micro-batches. `masked` is whether the model's output has masks."""
    in_parts = functools.partial(in_micro_batches, plan, whole, count)
    if not masked or private.compiled_loss(plan.model) is None:
        blank = functools.partial(_blank, rows=tensors.rows(whole.x))
        return in_parts(functools.partial(step, plan, divisors=parts.divisors(whole, blank)))

    # Each part's loss is divided by what the masks leave of all parts, so those are found first.
    with backend.autodiff.random_state()():
        _, preview = in_parts(functools.partial(_preview, plan))
    divisors = parts.divisors(whole, lambda _: preview)
    pending, output = in_parts(functools.partial(step, plan, divisors=divisors))
    message = (
        f"The masks of model '{plan.model.name}' differ between two runs on the same rows, and "
        f"`micro_batches={count}` needs them ahead to weigh each part's loss. Draw what decides a "
        "mask from a `keras.random.SeedGenerator`, or leave out `micro_batches`."
    )
    if not backend.compiler.is_pure() or any(part.uses_host for part in plan.participants):
        for a, b in zip(_masks(preview), _masks(output), strict=True):
            pending.ledger.add("fault", message, ops.cast(_count(a) != _count(b), "float32"))
    return pending, output


def _tables(plan: Plan) -> state.Values:
    """Reads each embedding once for all parts. A graph copies a whole table at each reading."""
    layers = [layer for layer in plan.layers if isinstance(layer, keras.layers.Embedding)]
    tables = [table for layer in layers for table in layer.trainable_weights]
    direct = filter(backend.autodiff.is_direct, tables if backend.compiler.tracing() else ())
    return [(table, backend.values.hold(state.current(table), copy=False)) for table in direct]


def _preview(plan: Plan, part: Part) -> tuple[Pending, Nested]:
    """The output that a part is going to have. A compiler drops all of it but the masks."""
    recorder = Recorder(Route(plan, training=True, recording=False), part)
    with backend.autodiff.scope() as scope, recorder.observing():
        output = autodiff.detach(plan.network.call(part.x, True))
    return Pending(None, updates=scope.updates), output


def _blank(output: Nested, rows: int | Tensor) -> Nested:
    def ones(leaf: Tensor) -> Tensor:
        return ops.ones((rows, *ops.shape(leaf)[1:]), tensors.dtype_of(leaf))

    return structure.map_tensors(ones, output)


def _masks(output: Nested) -> Tensors:
    return structure.present(structure.map_present(private.get_mask, output))


def _count(mask: Tensor) -> Tensor:
    return ops.sum(ops.cast(mask, "int32"))
