"""Runs a model on made-up rows, and notes each call of a layer and each reading of a weight."""

import dataclasses
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_extgrad import backend, private
from keras_extgrad.per_example.capture import OwnLosses
from keras_extgrad.per_example.layout import Call, Reading
from keras_extgrad.protocol.context import Part
from keras_extgrad.step import forward, interception
from keras_extgrad.step.plan import Plan
from keras_extgrad.step.recorder import Recorder
from keras_extgrad.values import state, structure, tensors
from keras_extgrad.values.types import Nested, Tensor, Tensors

# What a dimension that the data leave open is tried as.
_OPEN_SIZE = 32


def made_up(specs: Nested, rows: list[int]) -> Part:
    """A batch of inputs, labels and weights with these examples, which are numbered from 0.

    All values lie from 0 to 1, so they serve as tokens, classes and probabilities. Each example
    starts with ones, so a mask of its zeros is at the end, where every kernel allows it.
    """

    def example(spec: keras.KerasTensor, place: int, number: int) -> np.ndarray:
        shape = tuple(size or _OPEN_SIZE for size in spec.shape[1:])
        length = shape[0] if shape else 1
        ones = np.arange(length) < ((length + 2) // 4 if number % 2 else length // 2 + 1)
        rest = np.random.default_rng([place, number]).uniform(0.05, 0.95, shape)
        ones = ones.reshape(shape[:1] + (1,) * len(shape[1:]))
        return np.where(ones, 1, rest * tensors.is_float(spec))

    def batch(place: int, spec: keras.KerasTensor) -> Tensor:
        values = np.stack([example(spec, place, number) for number in rows])
        return ops.convert_to_tensor(values.astype(spec.dtype))

    leaves, skeleton = structure.flatten(specs)
    x, y, weights = structure.unflatten(skeleton, [batch(*pair) for pair in enumerate(leaves)])
    return Part(x, y, weights, size=len(rows))


def stand_ins(variables: list[keras.Variable]) -> state.Values:
    """Values for those variables that have handed theirs over to a `fit` on JAX."""
    random = np.random.default_rng(0)

    def value(variable: keras.Variable) -> Tensor:
        values = random.normal(0, 0.1, variable.shape) if variable.trainable else 1
        return ops.convert_to_tensor(np.full(variable.shape, values, variable.dtype))

    return [(v, value(v)) for v in variables if private.stored_value(v) is None]


@dataclasses.dataclass
class Trace:
    """A forward pass, with its calls in the order in which they ended."""

    passed: forward.Forward
    calls: list[Call]
    readings: list[Reading]
    is_random: bool


def run(plan: Plan, part: Part, **options: Any) -> Trace:
    """`options` are those of a `Route`."""
    route = _Noting(plan, recording=False, **options)
    noting = private.noting_reads(plan.model.trainable_weights, route.note)
    with noting, backend.autodiff.unrecorded(), backend.autodiff.random_state()():
        start, passed = backend.autodiff.generator_position(), forward.run(route, part)
        has_drawn = backend.autodiff.generator_position() != start
    has_drawn |= any(private.is_seed_state(variable) for variable, _ in passed.updates.values())
    return Trace(passed, route.calls, route.readings, has_drawn)


def mark_rows(several: Trace, single: Trace) -> None:
    """Sets `by_rows` in the calls of a pass over several rows, by comparing one over a single."""
    size = several.passed.part.size

    def flags(many: Tensors, one: Tensors) -> tuple[bool, ...]:
        return tuple(
            tuple(a.shape[:1]) == (size,) and tuple(b.shape) == (1, *a.shape[1:])
            for a, b in zip(many, one, strict=True)
        )

    for call, twin in pairs(several, single):
        call.by_rows = (
            flags(call.inputs or [], twin.inputs or []),
            flags(call.outputs, twin.outputs),
        )


def pairs(first: Trace, second: Trace) -> list[tuple[Call, Call]]:
    """The calls that both passes made alike, and whose tensors are known."""
    twins: dict[int, list[Call]] = {}
    for call in second.calls:
        twins.setdefault(id(call.layer), []).append(call)
    found = []
    for call in first.calls:
        twin = twins[id(call.layer)].pop(0) if twins.get(id(call.layer)) else None
        if twin is None or call.inputs is None or twin.inputs is None:
            continue
        if (len(call.inputs), len(call.outputs)) == (len(twin.inputs), len(twin.outputs)):
            found.append((call, twin))
    return found


class _Noting(OwnLosses):
    def __init__(self, plan: Plan, **options: Any) -> None:
        super().__init__(plan, **options)
        outline = plan.network.outline
        self._enclosed = outline.in_cells | outline.in_remat | outline.in_control_flow
        self._enclosed |= outline.replaced | outline.repeated
        self._around: tuple[keras.Layer, ...] = ()
        self._explained = set[int]()
        self.calls: list[Call] = []
        self.readings: list[Reading] = []

    def note(self, weight: keras.Variable) -> None:
        self.readings.append((weight, self._around))

    def around(self, recorder: Recorder, call: Callable[..., Nested]) -> Callable[..., Nested]:
        def noted(layer: keras.Layer, /, *args: Any, **kwargs: Any) -> Nested:
            entry, scope = Call(layer, self._around), private.stateless_scope()
            inputs, updates = structure.flatten((args, kwargs))[0], list(scope.updates.values())
            losses, position = len(scope.losses), backend.autodiff.generator_position()
            with private.swapped(self, _around=(*self._around, layer)):
                # A wrapped PyTorch module reads its weights behind Keras's back.
                for weight in private.own_parameters(layer):
                    self.note(weight)
                output = call(layer, *args, **kwargs)
            outputs = structure.flatten(output)[0]
            is_open = recorder.is_reachable and ("output", id(layer)) not in self._enclosed
            is_open &= not interception.state().derivatives
            if is_open and all(backend.values.entries(t) is t for t in (*inputs, *outputs)):
                entry.inputs, entry.outputs = inputs, outputs
            entry.assigns = list(map(id, updates)) != list(map(id, scope.updates.values()))
            entry.assigns |= backend.autodiff.generator_position() != position
            added = set(map(id, scope.losses[losses:]))
            entry.adds_loss = not added <= self._explained
            self._explained |= added
            self.calls.append(entry)
            return output

        return noted
