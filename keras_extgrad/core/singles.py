"""Takes the gradient of the whole loss apart, for hooks that combine the outputs' losses.

Each loss has a backward pass of its own, and one more pass brings the rest: penalties, whatever
`compute_loss` adds, and what hooks and layers add by themselves, such as noise. No part is found by
taking the others from the whole. That would be wrong behind any hook that is not linear, and in 16
bits would leave the rounding of the largest loss in the smallest.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from keras import ops

from keras_extgrad import autodiff, backend
from keras_extgrad.core import gates, interception, upstream
from keras_extgrad.core.backward import Backward
from keras_extgrad.core.forward import AtGate, Recording
from keras_extgrad.core.node import Node
from keras_extgrad.core.objective import Objective
from keras_extgrad.protocol import copies
from keras_extgrad.protocol.context import Context
from keras_extgrad.protocol.hook import GradientHook, overrides
from keras_extgrad.protocol.sites import Key
from keras_extgrad.values import structure
from keras_extgrad.values.types import Tensor, Tensors

# One call of a hook's site: the `id` of the hook with the micro-batch, the site, and the call's
# serial number.
Place = tuple[tuple[int, int], Key, int]


def place_of(backward: Backward, hook: GradientHook, node: Node) -> Place:
    return (id(hook), backward.part.index if backward.part.count > 1 else -1), node.key, node.serial


class Gradient(NamedTuple):
    """What one pass brings to the weights, and to each place at which losses are combined."""

    weights: Tensors
    at: dict[Place, Tensors]


# Runs a backward pass from some seeds with a rule for the gates, and gives the weights' gradients.
Sweep = Callable[[Backward, Objective, AtGate], Tensors]


class _Pass(Backward):
    """Notes what arrives at each place, and combines nothing.

    Attributes:
        has_dropped: Whether a hook has given a gradient for a tensor that the loss does not reach.
    """

    has_dropped = False

    counts = False

    def __init__(self, recording: Recording, *, skips_unreached: bool = False) -> None:
        super().__init__(recording.forward, recording.part)
        self.losses, self.single = recording.objective.terms, skips_unreached
        self.at: dict[Place, Tensors] = {}
        self.calls: dict[Place, tuple[Node, Context]] = {}

    def through_hooks(
        self, node: Node, shown: Tensors, arrived: list[bool], view: dict[str, Any]
    ) -> Tensors:
        flat = super().through_hooks(node, shown, arrived, view)
        if not self.single:
            return flat
        # A hook on several outputs answers for each, which must not lead this loss to every head.
        found = zip(flat, shown, arrived, strict=True)
        kept = [new if has_come else old for new, old, has_come in found]
        self.has_dropped |= not all(map(operator.is_, kept, flat))
        return kept

    def through(
        self, hook: GradientHook, node: Node, flat: Tensors, reached: bool, ctx: Context
    ) -> Tensors:
        if hook.at and hook in self.plan.combiners:
            place = place_of(self, hook, node)
            self.at[place], self.calls[place] = flat, (node, ctx)
        new = super().through(hook, node, flat, reached, ctx)
        return new if new is flat or self.single else list(map(_defined_at_zero, new, flat))


class _Offsets(_Pass):
    """Notes what each hook gives when no loss arrives, and hands on zeros in its place."""

    def __init__(self, recording: Recording) -> None:
        super().__init__(recording)
        self.found: dict[Place, Tensors] = {}

    def through(
        self, hook: GradientHook, node: Node, flat: Tensors, reached: bool, ctx: Context
    ) -> Tensors:
        new = super().through(hook, node, flat, reached, ctx)
        if new is flat or self.in_loop:  # What a loop adds is taken off at the end of the pass.
            return new
        self.found[place_of(self, hook, node)] = new
        return structure.map_present(lambda g: backend.values.map_entries(ops.zeros_like, g), new)


class _WithoutOffsets(_Pass):
    """Takes off what each hook adds by itself, before the next hook sees the gradient."""

    def __init__(self, recording: Recording, offsets: _Offsets) -> None:
        super().__init__(recording)
        self._offsets = offsets.found

    def through(
        self, hook: GradientHook, node: Node, flat: Tensors, reached: bool, ctx: Context
    ) -> Tensors:
        new = super().through(hook, node, flat, reached, ctx)
        offset = None if self.in_loop else self._offsets.get(place_of(self, hook, node))
        return new if offset is None else structure.map_present(_minus, new, offset)


def _defined_at_zero(result: Tensor | None, given: Tensor | None) -> Tensor | None:
    """A hook that divides by the gradient's norm makes NaN of zeros, and so has nothing to add."""
    if result is None or given is None:
        return result
    is_given = upstream.has_values(given) > 0
    return backend.values.map_entries(
        lambda x: ops.where(ops.logical_or(is_given, ops.isfinite(x)), x, ops.zeros_like(x)), result
    )


@dataclasses.dataclass(frozen=True)
class Singles:
    """The parts of the whole gradient.

    Attributes:
        terms: Each loss's part, by name.
        rest: The part that belongs to no loss.
        calls: The node at each place, and what a hook sees there.
        fed: The places that a gradient reaches from another place.
    """

    terms: dict[str, Gradient]
    rest: Gradient
    calls: dict[Place, tuple[Node, Context]]
    fed: set[Place]

    def combine(
        self, hook: GradientHook, node: Node, backward: Backward, ctx: Context
    ) -> dict[Place, Tensors]:
        """What leaves each call of a site, where `None` is unchanged. It is empty if all are."""
        site = place_of(backward, hook, node)[:2]
        places = sorted(place for place in self.calls if place[:2] == site)
        nodes = [self.calls[place][0] for place in places]

        def nested(at: dict[Place, Tensors]) -> tuple[object, ...]:
            calls = tuple(node.nest(at[place]) for node, place in zip(nodes, places, strict=True))
            return calls if len(calls) > 1 else calls[0]

        if len(places) > 1:
            ctx = backward.joined([self.calls[place][1] for place in places])
        by_loss = {name: nested(term.at) for name, term in self.terms.items()}
        result = copies.lend(hook.on_loss_gradients, by_loss, ctx)
        if result is None:
            return {}
        result = ctx.conform(result, nested(self.rest.at), "The gradient")
        calls = zip(places, nodes, result if len(places) > 1 else [result], strict=True)
        return {
            place: structure.map_present(_plus, node.unnest(new), self.rest.at[place])
            for place, node, new in calls
        }


def _plus(a: Tensor, b: Tensor) -> Tensor:
    values = backend.values
    return values.map_entries(lambda entries: entries + values.entries(b), a)


def _minus(a: Tensor, b: Tensor) -> Tensor:
    return _plus(a, backend.values.map_entries(ops.negative, b))


def run(recording: Recording, sweep: Sweep, *, regularize: bool) -> Singles:
    """The passes that go before the one from the whole loss."""
    plan, found = recording.forward.plan, recording.objective
    # Hooks and hand-written derivatives may add to a gradient, but only to one that arrives.
    has_hooks = any(overrides(hook, "on_gradient") for hook in plan.hooks)
    has_hooks = has_hooks or any(map(interception.subscribers_of, (plan.model, *plan.layers)))
    with_zeros = has_hooks or not plan.runs_only_keras
    factors: dict[Any, Tensor] = {}
    closed = gates.closing(*[gates.REGULARIZERS] * (not regularize))

    def without_terms(key: Hashable, gradients: Tensors) -> Tensors:
        if key not in found.gated:
            return closed(key, gradients)
        [factors[key]] = gradients
        return [ops.zeros_like(factors[key]) if with_zeros else None]

    def pulled(through: _Pass, seeds: Objective) -> Gradient:
        return Gradient(sweep(through, seeds, without_terms), through.at)

    def seeds(name: str | None, *, zeros: bool) -> Objective:
        """Starts from the loss of that name, and with `zeros`, from 0 times the others."""
        others = {key: ops.zeros_like(factor) for key, factor in factors.items() if zeros}
        return Objective(gated=others | {k: v for k, v in factors.items() if k[0] == name})

    first = _Pass(recording)
    rest = pulled(first, Objective(first.seed(found.loss)))
    passes = {name: _Pass(recording, skips_unreached=True) for name in found.terms}
    terms = {name: pulled(one, seeds(name, zeros=False)) for name, one in passes.items()}
    if first.has_changed or not plan.runs_only_keras:
        is_all_added = found.penalty is None and not plan.hookset.has_own_loss
        # A hook that reads the output's gradient may send it to a site that the loss never reaches.
        may_send = first.has_changed and "output_gradient" in first.read
        may_send |= any(one.has_dropped for one in passes.values())
        if (
            backend.compiler.tracing()
            or recording.part.is_split  # Replicas may meet in a pass, so all have to run the same.
            or may_send
            or _is_anything(
                rest if is_all_added else pulled(_Pass(recording), seeds(None, zeros=True))
            )
        ):
            added = pulled(offsets := _Offsets(recording), seeds(None, zeros=True))
            for name, alone in terms.items():
                both = pulled(_WithoutOffsets(recording, offsets), seeds(name, zeros=True))
                terms[name], rest = _less_added(both, added, alone, rest)
    return Singles(terms, rest, first.calls, _fed(recording, sweep, terms))


def _is_anything(gradient: Gradient) -> bool:
    return any(
        map(upstream.has_values, structure.present([gradient.weights, *gradient.at.values()]))
    )


def _less_added(
    both: Gradient, added: Gradient, alone: Gradient, rest: Gradient
) -> tuple[Gradient, Gradient]:
    """A loss's part without what is `added` in any pass, and the new `rest`.

    Only the pass from that loss `alone` tells which weights it reaches. What a hook has sent to
    others, as direct feedback does, goes to the rest.
    """

    def less(a: Tensor | None, b: Tensor | None) -> Tensor | None:
        return autodiff.add(a, None if b is None else backend.values.map_entries(ops.negative, b))

    at = {
        place: structure.map_present(_minus, flat, added.at[place])
        for place, flat in both.at.items()
    }
    own, others = [], []
    for a, b, reached, old in zip(
        both.weights, added.weights, alone.weights, rest.weights, strict=True
    ):
        own.append(None if reached is None else less(a, b))
        others.append(autodiff.add(old, less(a, b)) if reached is None else old)
    return Gradient(own, at), Gradient(others, rest.at)


def _fed(recording: Recording, sweep: Sweep, terms: dict[str, Gradient]) -> set[Place]:
    """Sends a gradient back from every place, and from nowhere else, to see where one arrives."""
    sent = [term.at for term in terms.values()]
    if len(sent[0]) < 2:
        return set()
    through = _Sending(recording, sent)
    sweep(through, Objective(), gates.closing())
    return through.fed


class _Sending(_Pass):
    """Runs no hook, and sends on the magnitudes of the losses' gradients from each place."""

    runs_hooks = False

    def __init__(self, recording: Recording, sent: list[dict[Place, Tensors]]) -> None:
        super().__init__(recording)
        self._sent, self.fed = sent, set[Place]()

    def through(
        self, hook: GradientHook, node: Node, flat: Tensors, reached: bool, ctx: Context
    ) -> Tensors:
        if (place := place_of(self, hook, node)) not in self._sent[0]:
            return flat
        # PyTorch hands some derivatives zeros where no gradient arrives.
        is_real = backend.compiler.tracing() or _is_anything(Gradient(flat, {}))
        self.fed.update([place] if ctx.arrived and is_real else [])
        return structure.map_present(_magnitude, *(at[place] for at in self._sent))


def _magnitude(*gradients: Tensor) -> Tensor:
    size = functools.reduce(ops.add, [ops.abs(backend.values.entries(g)) for g in gradients])
    return backend.values.with_entries(gradients[0], ops.cast(size, gradients[0].dtype))
