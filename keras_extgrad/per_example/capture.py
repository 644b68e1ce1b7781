"""Keeps, in one forward and one backward pass, what the examples' gradients are made of.

A layer that has a rule needs only its input and its output's gradient. Where a row runs alone, the
rest comes from the backend. Such a call sees its weights as constants, so the gradient that the
backend finds for a weight is exactly that of its other uses, and `None` if there are none.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any

import keras
from keras import ops

from keras_extgrad import autodiff, backend
from keras_extgrad.compat import keras as private
from keras_extgrad.core import gates, interception
from keras_extgrad.core.forward import Forward
from keras_extgrad.core.node import Node
from keras_extgrad.core.plan import Plan
from keras_extgrad.per_example import rules
from keras_extgrad.per_example.terms import Term
from keras_extgrad.values import state, structure, tensors
from keras_extgrad.values.types import MaybeTensor, Nested, Tensor, Tensors


@dataclasses.dataclass(frozen=True)
class Call:
    """One call of a layer that has a rule, with the gradient ahead of its activation function."""

    layer: keras.Layer
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    gradient: Tensor


def of_rows(plan: Plan) -> Plan:
    """The plan of a pass over the mean of the rows' losses, in which weights have no penalties.

    Its loss scale is the batch size, so each row of the backend's gradients is of one row's loss.
    """
    return plan.but(by_row=True, regularized=False)


class Capture:
    """Leaves a node behind each call that a rule can serve, in a pass over a whole batch.

    Attributes:
        calls: Those that the backward pass has reached.
    """

    def __init__(self) -> None:
        self.calls: list[Call] = []

    def around(self, forward: Forward, call: Callable[..., Nested]) -> Callable[..., Nested]:
        def captured(layer: keras.Layer, /, *args: Any, **kwargs: Any) -> Nested:
            if not (own_weights(layer) and self._can_serve(forward, layer)):
                return call(layer, *args, **kwargs)
            with private.swapped(layer, call=self._with_node(forward, layer)):
                return call(layer, *args, **kwargs)

        return captured

    def _can_serve(self, forward: Forward, layer: keras.Layer) -> bool:
        return True  # `suits_rules` has said so.

    def _linear_part(self, layer: Any, call: Callable[[], Tensor], given: Any) -> Tensor | None:
        """The result of `call`, or `None` if the rule does not hold for these arguments."""
        return call()

    def _with_node(self, forward: Forward, layer: Any) -> Callable[..., Tensor]:
        """The layer's `call`, with the node ahead of its activation function."""
        original, pulling = layer.call, forward.pulling(None)
        on_tangent = functools.partial(forward.root.passed_over, None)

        def pulled(saved: Any, _: Tensors, gradients: Tensors) -> tuple[Tensors, Tensors]:
            with pulling(None) as backward:
                if backward is not None and gradients[0] is not None:
                    given: tuple[Any, ...] = (*saved, gradients[0])
                    args, kwargs, gradient = autodiff.detach(given)
                    self.calls.append(Call(layer, args, kwargs, backend.values.dense(gradient)))
            return gradients, []

        @backend.compiler.plain
        def call(*args: Any, **kwargs: Any) -> Tensor:
            activation = getattr(layer, "activation", None)
            linear = {} if activation is None else {"activation": None}
            with private.swapped(layer, **linear):
                output = self._linear_part(layer, lambda: original(*args, **kwargs), (args, kwargs))
            if output is None:
                return original(*args, **kwargs)
            node, saved = Node(("output", id(layer)), 0), (args, kwargs)
            output, token = node.attach(output, forward.anchor, [], saved, pulled, on_tangent)
            forward.tokens += [] if token is None else [token]
            return output if activation is None else activation(output)

        return call


class RowCapture(Capture):
    """The same for a pass over one row, in which the backend finds the rest of the gradient.

    Args:
        plan: The model and its hooks.
        with_rules: Whether to leave any nodes.

    Attributes:
        factors: What the loss multiplies each regulariser by. No gradient goes on from there.
    """

    def __init__(self, plan: Plan, *, with_rules: bool) -> None:
        super().__init__()
        self._with_rules, self._enclosed = with_rules, enclosed(plan)
        self.factors: Tensor | None = None

    def _can_serve(self, forward: Forward, layer: keras.Layer) -> bool:
        is_open = forward.is_reachable and not interception.state().derivatives
        return self._with_rules and is_open and _has_rule(layer, self._enclosed)

    def _linear_part(self, layer: Any, call: Callable[[], Tensor], given: Any) -> Tensor | None:
        leaves = structure.flatten(given)[0]
        if not leaves or any(backend.values.entries(leaf) is not leaf for leaf in leaves):
            return None
        if type(layer) is keras.layers.BatchNormalization and given[1].get("training"):
            return None
        with state.Scope((w, ops.stop_gradient(state.current(w))) for w in own_weights(layer)):
            output = call()
        return output if rules.suits(layer, leaves[0], output) else None

    def at_gate(self, key: Hashable, gradients: Tensors) -> Tensors:
        if key != gates.REGULARIZERS:
            return gradients
        found = [tensors.scalar(0 if g is None else ops.mean(g)) for g in gradients]
        self.factors = autodiff.add(self.factors, ops.stack(found))
        return [None] * len(gradients)


def own_weights(layer: keras.Layer) -> list[keras.Variable]:
    return [weight for weight in private.own_variables(layer) if weight.trainable]


def enclosed(plan: Plan) -> set[Any]:
    """The sites at which no tensor can be kept for later, or that a gradient may go around."""
    outline = plan.hookset.outline
    found = outline.in_cells | outline.in_remat | outline.in_control_flow
    return found | outline.replaced | outline.repeated


def _has_rule(layer: keras.Layer, closed: set[Any]) -> bool:
    is_open = ("output", id(layer)) not in closed and not private.rematerializes(layer)
    return is_open and rules.of(layer) is not None


def suits_rules(plan: Plan) -> bool:
    """Whether rules give all gradients of a model that `rowwise` knows."""
    closed, served = enclosed(plan), set[int]()
    for layer in plan.layers:
        # It goes to its sublayer's `call` directly, with the time steps in any order.
        if isinstance(layer, keras.layers.TimeDistributed) and layer.trainable_weights:
            return False
        if weights := own_weights(layer):
            if not _has_rule(layer, closed):
                return False
            served.update(map(id, weights))
    return served.issuperset(map(id, plan.model.trainable_weights))


def terms_of(calls: list[Call]) -> dict[int, list[Term]]:
    """By the `id` of each weight, its terms, with one gradient for each entry of a first axis."""
    found = collections.defaultdict(list)
    with interception.changed(muted=True):
        for call in calls:
            args, kwargs = structure.map_tensors(_widen, (call.args, call.kwargs))
            rule: Any = rules.of(call.layer)
            for weight, term in rule(call.layer, _widen(call.gradient), *args, **kwargs):
                found[id(weight)].append(term)
    return found


def _widen(leaf: Tensor) -> Tensor:
    return tensors.widen(leaf) if tensors.is_float(leaf) else leaf


def dense_like(gradient: Tensor | None, weight: keras.Variable) -> MaybeTensor:
    if gradient is None:
        return None
    return tensors.widen(backend.values.shaped_like(backend.values.dense(gradient), weight))
