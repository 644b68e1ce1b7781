"""Keeps, in one forward and one backward pass, what the examples' gradients are made of."""

import collections
import functools
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from keras_extgrad import autodiff, backend, private
from keras_extgrad.per_example import layout
from keras_extgrad.per_example.layout import Unit
from keras_extgrad.per_example.rules import Terms
from keras_extgrad.per_example.terms import Explicit, Sum, Term
from keras_extgrad.protocol.ledger import Ledger, Refusal
from keras_extgrad.protocol.sites import Key
from keras_extgrad.step import interception, logits, recompute
from keras_extgrad.step.node import Node
from keras_extgrad.step.plan import Plan
from keras_extgrad.step.pull import Route
from keras_extgrad.step.recorder import Recorder
from keras_extgrad.values import structure, tensors
from keras_extgrad.values.types import Nested, Tensor, Tensors

# Takes the tensors of a call's arguments, and the gradients of its output.
Finish = Callable[[Tensors, Tensors], Terms]


class OwnLosses(Route):
    """A pass over the mean of the examples' own losses, in which weights have no penalties.

    Its loss scale is the batch size, so each row of the backend's gradients is that of an own loss.
    """

    has_weight_penalties = False

    def __init__(self, plan: Plan, **options: Any) -> None:
        super().__init__(plan, by_row=True, **options)


class Capture(OwnLosses):
    """Leaves a node behind each call of a unit, unless `units` is `None`.

    Attributes:
        checks: The faults that `sums` has found.
    """

    needs_anchor = True

    def __init__(self, plan: Plan, units: dict[int, Unit] | None, **options: Any) -> None:
        super().__init__(plan, **options)
        self._is_idle, self._units, self._called = units is None, units or {}, set[int]()
        known = {id(weight) for unit in self._units.values() for weight in unit.weights}
        self._unknown = set(map(id, plan.model.trainable_weights)) - known
        self._arrivals: list[tuple[Unit, Finish, Tensors, Tensors]] = []
        self.checks = Ledger()

    def around(self, recorder: Recorder, call: Callable[..., Nested]) -> Callable[..., Nested]:
        def captured(layer: keras.Layer, /, *args: Any, **kwargs: Any) -> Nested:
            if (unit := self._units.get(id(layer))) is None:
                own = private.own_parameters(layer) if layer.trainable else ()
                if not self._unknown.isdisjoint(map(id, own)):
                    raise _unlike_trial(layer.name)
                return call(layer, *args, **kwargs)
            self._called.add(id(layer))
            if unit.rule is None:
                return self._whole(recorder, unit, layer, call, (args, kwargs))
            with private.swapped(layer, call=self._by_rule(recorder, unit, layer)):
                return call(layer, *args, **kwargs)

        return call if self._is_idle else captured

    def _by_rule(self, recorder: Recorder, unit: Unit, layer: Any) -> Callable[..., Tensor]:
        """The layer's `call`, with the node ahead of its activation function."""
        original, activation = layer.call, getattr(layer, "activation", None)

        @backend.compiler.plain
        def call(*args: Any, **kwargs: Any) -> Tensor:
            leaves, skeleton = structure.flatten((args, kwargs))
            with private.swapped(layer, activation=None):
                output = original(*args, **kwargs)
            finish = functools.partial(_by_rule, unit, layer, skeleton)
            output = self._place(recorder, unit, finish, leaves, output)
            return output if activation is None else activation(output)

        return call

    def _whole(
        self, recorder: Recorder, unit: Unit, layer: keras.Layer, call: Any, arguments: Nested
    ) -> Nested:
        (leaves, skeleton), scope = structure.flatten(arguments), private.stateless_scope()
        context, before = private.same_call_context(), list(scope.updates.values())
        output = call(layer, *arguments[0], **arguments[1])
        by_rows = unit.by_rows.get(layout.ranks(leaves))
        if by_rows is None or list(map(id, before)) != list(map(id, scope.updates.values())):
            raise _unlike_trial(layer.name)

        def run(leaves: Tensors) -> Nested:
            args, kwargs = structure.unflatten(skeleton, leaves)
            with context():
                return layer(*args, **kwargs)

        finish = functools.partial(_row_by_row, unit, layer, run, by_rows, self.checks)
        return self._place(recorder, unit, finish, leaves + recompute.sketch(output), output)

    def _place(
        self, recorder: Recorder, unit: Unit, finish: Finish, inputs: Tensors, output: Nested
    ) -> Nested:
        pulling = recorder.pulling(None)

        def pulled(saved: Tensors, _: Tensors, gradients: Tensors) -> tuple[Tensors, Tensors]:
            with pulling(None) as pull:
                if pull is not None:
                    self._arrivals.append((unit, finish, saved, gradients))
            return gradients, []

        node = Node(("output", id(unit)), 0)
        on_tangent = functools.partial(self.passed_over, None)
        output, token = node.attach(output, recorder.anchor, [], inputs, pulled, on_tangent)
        recorder.tokens += [] if token is None else [token]
        return output

    def sums(self, weights: tuple[keras.Variable, ...]) -> list[Sum | None]:
        """After the backward pass, each weight's terms, or `None` if no gradient has reached it."""
        for key in self._units.keys() - self._called:
            raise _unlike_trial(self._units[key].name)
        found: dict[int, list[Term]] = collections.defaultdict(list)
        with interception.changed(step=_Blind(self.model), muted=True):
            for unit, finish, saved, gradients in self._arrivals:
                claimed = set(map(id, unit.weights))
                for weight, term in finish(*(list(map(_detach, v)) for v in (saved, gradients))):
                    found[id(weight)] += [term] if id(weight) in claimed else []
        self._arrivals.clear()
        return [Sum(found[id(weight)]) if found[id(weight)] else None for weight in weights]


class _Blind(interception.Observer):
    """Makes layers run as they do in a step, without any hook."""

    recording = True

    def wants(self, key: Key) -> bool:
        return False

    def visit(self, key: Key, activation: Nested) -> Nested:
        return activation


def _detach(value: Tensor) -> Tensor:
    return None if value is None else backend.autodiff.detach(backend.values.dense(value))


def _by_rule(
    unit: Unit, layer: keras.Layer, skeleton: structure.Skeleton, saved: Tensors, gradients: Tensors
) -> Terms:
    if gradients[0] is None or unit.rule is None:
        return iter(())
    saved = [tensors.widen(leaf) if tensors.is_float(leaf) else leaf for leaf in saved]
    args, kwargs = structure.unflatten(skeleton, saved)
    return unit.rule(layer, tensors.widen(gradients[0]), *args, **kwargs)


def _row_by_row(
    unit: Unit,
    layer: keras.Layer,
    run: Callable[[Tensors], Nested],
    by_rows: tuple[bool, ...],
    checks: Ledger,
    saved: Tensors,
    gradients: Tensors,
) -> Terms:
    """Runs the layer again on each row alone, and pulls that row's gradient back to its weights."""
    saved, first = saved[: len(by_rows)], saved[len(by_rows) :]

    def of_row(row: Nested, _: Tensor) -> tuple[Tensors, Tensors]:
        inputs = [whole if own is None else own for own, whole in zip(row[0], saved, strict=True)]

        def forward(values: Tensors) -> tuple[Nested, Nested]:
            with backend.autodiff.scope(zip(unit.weights, values, strict=True)) as scope:
                outputs = structure.flatten(run(inputs))[0]
            private.forget_losses(layer, scope.losses)
            return (outputs + logits.split(outputs)[0], scope.losses), recompute.sketch(outputs)

        sources = list(map(backend.autodiff.source, unit.weights))
        (_, penalties), again, pullback = autodiff.vjp(forward, sources)
        found = pullback((row[1], list(map(backend.values.ones_like, penalties))))
        return list(map(dense_like, found, unit.weights)), again

    rows = [leaf if has_rows else None for leaf, has_rows in zip(saved, by_rows, strict=True)]
    if not structure.present([rows, gradients]):
        return
    found, again = map_rows(of_row, (rows, gradients))
    message = Refusal(
        f"Layer '{layer.name}' gave another result when it ran again on each row alone, so the "
        "examples' gradients would be wrong. It may mix the rows, read an attribute that has "
        "changed since, or draw from NumPy. Pass such a value as an argument."
    )
    # A row alone may go through other kernels than a batch, with TF32 in only one of them.
    rounding = max(recompute.rounding_of(layer), 5e-3)
    again = [ops.reshape(sketch, (-1, sketch.shape[-1])) for sketch in again]
    checks.add("fault", message, recompute.differ(first, again, rounding))
    for weight, values in zip(unit.weights, found, strict=True):
        if values is not None:
            yield weight, Explicit(values)


def dense_like(gradient: Tensor, weight: keras.Variable) -> Tensor:
    if gradient is None:
        return None
    return tensors.widen(backend.values.shaped_like(backend.values.dense(gradient), weight))


def map_rows(function: Callable[[Nested, Tensor], Nested], batch: Nested) -> Nested:
    """Stacks `function(row, index)` over the rows of nested tensors, each as a batch of one."""
    leaves, skeleton = structure.flatten(batch)
    nesting: list[structure.Skeleton] = []

    def flat(row: Tensors, index: Tensor) -> Tensors:
        row = structure.unflatten(skeleton, [leaf[None] for leaf in row])
        results, found = structure.flatten(function(row, index))
        nesting.append(found)
        return results

    results = backend.compiler.map_rows(flat, leaves)
    return structure.unflatten(nesting[0], results)


def _unlike_trial(name: str) -> ValueError:
    return ValueError(
        f"Layer '{name}' does not run as it did when the model was tried on made-up rows, so the "
        "examples' gradients cannot be traced to it. If Python code decides by the data "
        "whether it runs, use `keras.ops.where`."
    )
