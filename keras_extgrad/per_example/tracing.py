"""Runs a model on made-up rows, and notes each call of a layer."""

import dataclasses
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_extgrad import backend
from keras_extgrad.batch import passes
from keras_extgrad.compat import keras as private
from keras_extgrad.core import dry_run, interception
from keras_extgrad.core.forward import Forward
from keras_extgrad.core.plan import Plan
from keras_extgrad.per_example import capture
from keras_extgrad.protocol.part import Part
from keras_extgrad.values import structure, tensors
from keras_extgrad.values.types import Nested, Tensor, Tensors


def specs_of(part: Part) -> Nested:
    return structure.map_tensors(tensors.spec_of, (part.x, part.y, part.sample_weight))


def made_up(specs: Nested, rows: list[int]) -> Part:
    """A batch of inputs, labels and weights with these examples, which are numbered from 0.

    All values lie from 0 to 1, so they serve as tokens, classes and probabilities. Each example
    starts with ones, so a mask of its zeros is at the end, where every kernel allows it.
    """

    def example(spec: keras.KerasTensor, place: int, number: int) -> np.ndarray:
        shape = tuple(size or dry_run.OPEN_SIZE for size in spec.shape[1:])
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


@dataclasses.dataclass
class Call:
    """One call of a layer.

    Attributes:
        inputs: The tensors in its arguments. There are none if no tensor can leave that place.
        outputs: Those in its result.
        adds_loss: Whether the layer itself added a penalty.
        by_rows: For each input and output, whether its first axis is the batch.
    """

    layer: keras.Layer
    inputs: Tensors
    outputs: Tensors
    adds_loss: bool
    by_rows: tuple[tuple[bool, ...], tuple[bool, ...]] | None = None

    @property
    def gives_rows(self) -> bool:
        return self.by_rows is not None and bool(self.outputs) and all(self.by_rows[1])


def run(plan: Plan, part: Part) -> list[Call]:
    """The calls of a forward pass, in the order in which they end."""
    noting = _Noting(plan)
    with backend.autodiff.unrecorded(), dry_run.without_effect(plan.model):
        passes.run(capture.of_rows(plan).but(recording=False), part, around=noting.around)
    return noting.calls


def mark_rows(several: list[Call], single: list[Call], size: int) -> None:
    """Sets `by_rows` in the calls of a pass over `size` rows, by comparing one over a single."""

    def flags(many: Tensors, one: Tensors) -> tuple[bool, ...]:
        return tuple(
            tuple(a.shape[:1]) == (size,) and tuple(b.shape) == (1, *a.shape[1:])
            for a, b in zip(many, one, strict=True)
        )

    for call, twin in pairs(several, single):
        call.by_rows = flags(call.inputs, twin.inputs), flags(call.outputs, twin.outputs)


def pairs(first: list[Call], second: list[Call]) -> list[tuple[Call, Call]]:
    """The calls that both passes made alike."""
    twins: dict[int, list[Call]] = {}
    for call in second:
        twins.setdefault(id(call.layer), []).append(call)
    found = [(call, twins[id(call.layer)].pop(0)) for call in first if twins.get(id(call.layer))]
    return [
        (a, b)
        for a, b in found
        if (len(a.inputs), len(a.outputs)) == (len(b.inputs), len(b.outputs))
    ]


class _Noting:
    def __init__(self, plan: Plan) -> None:
        self._enclosed, self._explained = capture.enclosed(plan), set[int]()
        self.calls: list[Call] = []

    def around(self, forward: Forward, call: Callable[..., Nested]) -> Callable[..., Nested]:
        def noted(layer: keras.Layer, /, *args: Any, **kwargs: Any) -> Nested:
            scope, inputs = private.stateless_scope(), structure.flatten((args, kwargs))[0]
            earlier = len(scope.losses)
            output = call(layer, *args, **kwargs)
            outputs, added = structure.flatten(output)[0], set(map(id, scope.losses[earlier:]))
            is_open = forward.is_reachable and ("output", id(layer)) not in self._enclosed
            is_open &= not interception.state().derivatives
            if not (is_open and all(backend.values.entries(t) is t for t in (*inputs, *outputs))):
                inputs, outputs = [], []
            self.calls.append(Call(layer, inputs, outputs, not added <= self._explained))
            self._explained |= added
            return output

        return noted
