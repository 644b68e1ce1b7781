"""Finds where a network's hooks let it be cut into stages that do not wait for each other."""

import dataclasses
from typing import Any

import keras

from keras_extgrad.compat import keras as private
from keras_extgrad.core.plan import Plan
from keras_extgrad.core.taps import Tap
from keras_extgrad.protocol.hook import overrides
from keras_extgrad.protocol.sites import MODEL_OUTPUT, Key
from keras_extgrad.stages import cuts, section
from keras_extgrad.values import tensors


@dataclasses.dataclass(frozen=True)
class Cut:
    """A site between two stages. The hook that cuts runs on both sides of it.

    Attributes:
        key: The site.
        name: Its name in errors.
        symbols: Its tensors in the graph.
        above: Which of its gradient hooks see the gradient of the stage above.
        first_below: The place of the first of those whose result goes on into the stage below.
    """

    key: Key
    name: str
    symbols: list[keras.KerasTensor]
    above: slice
    first_below: int


@dataclasses.dataclass(frozen=True)
class Stage:
    """Its layers, the cuts whose activations it reads, and the one that it ends at, if any."""

    layers: section.Section
    starts: list[Cut]
    end: Cut | None


def graph_of(plan: Plan) -> keras.Model:
    model, net = plan.model, plan.model.wrapped
    graph = private.functional(net)
    is_own = plan.hookset.has_own_call or plan.hookset.has_own_loss
    if (
        graph is None
        or is_own
        or net.activity_regularizer
        or not type(net).call.__module__.startswith("keras.")
    ):
        raise ValueError(
            f"Model '{model.name}' has a `call`, a `compute_loss` or an activity regulariser of "
            "its own, so a DecoupledModel cannot cut it. Use a Sequential or functional network."
        )
    return graph


def stages(plan: Plan) -> list[Stage]:
    """In the order in which they run."""
    for hook in (*plan.combiners, *plan.example_hooks):
        raise ValueError(
            f"Hook '{hook.name}' needs one backward pass through the whole network, which a "
            "DecoupledModel does not take. Use an ExtGradModel."
        )
    graph = graph_of(plan)
    found = _cuts(plan, graph)
    groups = cuts.assign(graph, list(found))
    wirings = section.wire(groups, graph.outputs)
    reads = [set(map(id, wiring.inputs)) for wiring in wirings]
    reads[-1].update(map(id, graph.outputs))
    _check_crossings(wirings, reads, list(found.values()))
    return [
        Stage(
            section.Section(wiring),
            [cut for cut in found.values() if read.intersection(map(id, cut.symbols))],
            end,
        )
        for wiring, read, end in zip(wirings, reads, [*found.values(), None], strict=True)
    ]


def _cuts(plan: Plan, graph: keras.Model) -> dict[str, Cut]:
    """By the name of the layer to cut after, from the inputs to the outputs."""
    cutters = [hook for hook in plan.hooks if overrides(hook, "decouple")]
    sites = {
        key: (hook, place.name) for hook in cutters for key, place in plan.places[id(hook)].items()
    }
    sites.pop(MODEL_OUTPUT, None)
    found, nodes = {}, private.nodes(graph)
    for node in nodes:
        layer = node.operation
        key: Key = ("tap", layer.site) if isinstance(layer, Tap) else ("output", id(layer))
        if key in sites and (site := sites.pop(key)) and not _ends_graph(node, graph):
            hooks = [hook for hook, _ in plan.gradient_hooks.get(key, ())]
            place = hooks.index(site[0]) if site[0] in hooks else len(hooks)
            found[layer.name] = Cut(
                key, site[1], node.outputs, slice(min(place + 1, len(hooks))), place
            )
    for hook, name in sites.values():
        raise ValueError(
            f"Hook '{hook.name}' is at '{name}', but a DecoupledModel can cut only after a layer "
            f"or a tap of model '{graph.name}' itself. Name one of those, such as a whole block."
        )
    if not found:
        raise ValueError(
            f"None of the hooks {[hook.name for hook in plan.hooks]} lets model "
            f"'{plan.model.name}' be cut. Give it a `SyntheticGradient` or a `LocalLoss` at inner "
            "layers, or use an ExtGradModel."
        )
    return found


def _ends_graph(node: Any, graph: keras.Model) -> bool:
    return set(map(id, graph.outputs)) <= set(map(id, node.outputs))


def _check_crossings(
    wirings: list[section.Wiring], reads: list[set[int]], found: list[Cut]
) -> None:
    """A gradient may come back into a stage only at its cut, and there only from one stage."""
    trained: set[int] = set()  # The tensors whose gradient matters to a weight or to a hook.
    for wiring, cut in zip(wirings, found, strict=False):
        for node in wiring.nodes:
            has_weights = bool(getattr(node.operation, "trainable_weights", None))
            if has_weights or trained.intersection(map(id, node.input_tensors)):
                trained.update(id(tensor) for tensor in node.outputs if tensors.is_float(tensor))
        own = set(map(id, cut.symbols))
        trained |= own
        for node in wiring.nodes:
            if (trained - own).intersection(map(id, node.outputs), map(id, wiring.outputs)):
                raise ValueError(
                    f"The output of '{node.operation.name}' goes past the cut at '{cut.name}', so "
                    "its stage would have to wait for a gradient from above. Cut where all paths "
                    "meet, such as after the sum of a residual block."
                )
        if cut.above.stop and sum(bool(own & read) for read in reads) > 1:
            raise ValueError(
                f"Several stages read the cut at '{cut.name}', and its hooks need the sum of their "
                "gradients. Cut where all paths meet, or use an ExtGradModel."
            )
