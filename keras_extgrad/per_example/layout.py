"""Settles which layer's calls account for the gradient of each weight."""

import collections
import dataclasses

import keras

from keras_extgrad import private
from keras_extgrad.per_example import rules
from keras_extgrad.step.plan import Plan
from keras_extgrad.values.types import Tensors


@dataclasses.dataclass
class Call:
    """What a trial has seen of one call of a layer.

    Attributes:
        outer: The layers whose calls it was made in, the outermost first.
        inputs: The tensors in its arguments, or `None` if no tensor can leave that place.
        outputs: Those in its result.
        assigns: Whether it assigned a variable or drew random numbers.
        adds_loss: Whether the layer itself added a penalty.
        by_rows: For each input and output, whether its first axis is the batch.
    """

    layer: keras.Layer
    outer: tuple[keras.Layer, ...]
    inputs: Tensors | None = None
    outputs: Tensors = dataclasses.field(default_factory=list)
    assigns: bool = False
    adds_loss: bool = False
    by_rows: tuple[tuple[bool, ...], tuple[bool, ...]] | None = None

    @property
    def gives_rows(self) -> bool:
        return self.by_rows is not None and bool(self.outputs) and all(self.by_rows[1])


# A weight, and the layers in whose calls it was read, the outermost first.
Reading = tuple[keras.Variable, tuple[keras.Layer, ...]]


@dataclasses.dataclass
class Unit:
    """A layer whose calls give the examples' gradients of some weights.

    Attributes:
        name: The layer's name.
        rule: Its rule. Without one, it runs again for each row.
        weights: Those weights.
        by_rows: Which tensors of a call's arguments have the batch's rows, by the tensors' ranks.
    """

    name: str
    rule: rules.Rule | None
    weights: list[keras.Variable]
    by_rows: dict[tuple[int, ...], tuple[bool, ...]]


@dataclasses.dataclass
class Layout:
    """How a model's examples get their gradients.

    Attributes:
        units: By the `id` of the layer, or `None` if the whole model has to run for each row.
        reason: Why it has to.
        statistics: The variables that the forward pass assigns, other than seeds and metrics.
        regularized: The factor that the model's loss gives to the weights' regularisers, or `None`
            if it depends on the data.
    """

    units: dict[int, Unit] | None
    reason: str = ""
    statistics: tuple[str, ...] = ()
    regularized: float | None = 1.0


def ranks(leaves: Tensors) -> tuple[int, ...]:
    return tuple(len(leaf.shape) for leaf in leaves)


def propose(plan: Plan, calls: list[Call], readings: list[Reading]) -> Layout:
    """Gives each reading of a weight to the innermost layer around it that can be a unit."""
    by_layer, by_weight = collections.defaultdict(list), collections.defaultdict(list)
    for call in calls:
        by_layer[id(call.layer)].append(call)
    for weight, around in readings:
        by_weight[id(weight)].append(around)
    candidates = {key: unit for key, own in by_layer.items() if (unit := _candidate(plan, own))}
    if plan.network.has_own_loss:  # It may weigh a penalty, which a layer that runs again cannot.
        adding = {id(layer) for c in calls if c.adds_loss for layer in (c.layer, *c.outer)}
        candidates = {k: unit for k, unit in candidates.items() if unit.rule or k not in adding}
    for weight in plan.model.trainable_weights:
        stacks = [
            [layer for layer in around if _serves(plan, by_layer[id(layer)], candidates, weight)]
            for around in by_weight[id(weight)]
        ]
        if (chosen := _one_of_each(stacks)) is None:
            return Layout(
                None,
                f"'{weight.path}' is not used inside a layer whose output has the batch's rows, "
                "which draws no random numbers, has no hook inside, and adds no loss that your "
                "`compute_loss` may weigh. Move that use into one.",
            )
        for key in chosen:
            candidates[key].weights.append(weight)
    return Layout({key: unit for key, unit in candidates.items() if unit.weights})


def _candidate(plan: Plan, calls: list[Call]) -> Unit | None:
    layer = calls[0].layer
    if layer is plan.model or not all(call.gives_rows for call in calls):
        return None
    found = {(ranks(call.inputs or []), call.by_rows[0]) for call in calls if call.by_rows}
    if len(dict(found)) < len(found):
        return None
    has_rule = all(flags[:1] == (True,) for _, flags in found)
    return Unit(layer.name, rules.of(layer) if has_rule else None, [], dict(found))


def _serves(plan: Plan, calls: list[Call], units: dict[int, Unit], weight: keras.Variable) -> bool:
    """Whether the layer of these calls can give the gradient of `weight`."""
    layer = calls[0].layer
    if id(layer) not in units:
        return False
    if units[id(layer)].rule is not None:
        return any(weight is own for own in private.own_variables(layer))
    inside = plan.network.outline.inside.get(id(layer), set())
    return inside.isdisjoint({*plan.forward, *plan.backward}) and not any(c.assigns for c in calls)


def _one_of_each(stacks: list[list[keras.Layer]]) -> set[int] | None:
    """The `id` of one layer from each stack, such that no stack has two of the chosen."""
    while all(stacks):
        chosen = {id(stack[-1]) for stack in stacks}
        nested = {id(s[-1]) for s in stacks if any(id(layer) in chosen for layer in s[:-1])}
        if not nested:
            return chosen
        # A call that is counted as part of an outer one must not be counted again.
        stacks = [[layer for layer in stack if id(layer) not in nested] for stack in stacks]
    return None
