"""One backward pass in progress, which runs the hooks at each site that it reaches."""

import operator
from typing import Any

from keras_extgrad.protocol import copies
from keras_extgrad.protocol.context import Context, Frame
from keras_extgrad.protocol.hook import is_frugal
from keras_extgrad.protocol.sites import MODEL_OUTPUT, Key
from keras_extgrad.step.node import Arrival, Node
from keras_extgrad.step.plan import Plan
from keras_extgrad.values import structure


class Sweep:
    """The options of one backward pass, and what it has seen so far.

    Attributes:
        from_loss: Whether it starts at the loss, and not at a given output gradient.
        regularize: Whether the model's penalties count.
        single: Whether it is that of one loss among several. Hooks that it misses are left out.
        by_loss: What arrived at each hook in the passes of the single losses, if those have run.
        arrived: What arrives in this pass at each hook that combines losses.
        seen: The gradient that leaves each watched site, by name and call.
    """

    def __init__(
        self,
        plan: Plan,
        frame: Frame,
        watched: dict[Key, list[str]],
        *,
        from_loss: bool = True,
        regularize: bool = True,
        single: bool = False,
    ) -> None:
        self._plan, self._frame, self._watched = plan, frame, watched
        self.from_loss, self.regularize, self.single = from_loss, regularize, single
        self.by_loss: dict[str, dict[Any, Any]] | None = None
        self.arrived: dict[Any, Any] = {}
        self.seen: dict[str, dict[int, Any]] = {}

    def through_hooks(
        self, key: Key, index: int, node: Node, leaves: list[Any], gradients: list[Any]
    ) -> list[Any]:
        """The gradients that leave call `index` of a site, given those that arrive."""
        frame, combiners = self._frame, self._plan.having("on_loss_gradients")
        site = Arrival(node, leaves, gradients, frame.loss_scale, from_loss=self.from_loss)
        if frame.skips_overflow:
            frame.check_finite(site.shown, "")
        flat = site.shown
        for hook, name in self._plan.backward.get(key, ()):
            if key == MODEL_OUTPUT:
                frame.output_gradient = site.nest(flat)
            ctx = Context(
                hook,
                frame,
                name,
                site.activation,
                index,
                output=site.output,
                pull_back=site.pull_back,
            )
            ctx.arrived = site.reached or flat is not site.shown
            if hook in combiners and hook.at:
                flat = self._combine_losses(hook, (id(hook), key, index), site, flat, ctx)
            if site.reached or not self.single:
                call = operator.call if is_frugal(hook) else copies.lend
                flat = _replace(site, flat, call(hook.on_gradient, site.nest(flat), ctx), ctx)
        if key == MODEL_OUTPUT:
            frame.output_gradient = site.nest(flat)
        for name in self._watched.get(key, ()):
            self.seen.setdefault(name, {})[index] = site.nest(flat)
        return site.leave(flat)

    def _combine_losses(
        self, hook: Any, place: Any, site: Arrival, flat: list[Any], ctx: Context
    ) -> list[Any]:
        if self.by_loss is None:
            self.arrived[place] = flat
            return flat
        parts = {name: arrived[place] for name, arrived in self.by_loss.items()}
        nested = {name: site.nest(part) for name, part in parts.items()}
        combined = copies.lend(hook.on_loss_gradients, nested, ctx)
        if combined is None:
            return flat
        total = structure.map_present(lambda *values: sum(values), *parts.values())
        combined = _replace(site, total, combined, ctx)
        return structure.map_present(lambda g, t, c: c + (g - t), flat, total, combined)


def _replace(site: Arrival, flat: list[Any], result: Any, ctx: Context) -> list[Any]:
    """`flat` with the tensors that a hook returned, or `flat` itself if it returned no new one."""
    if result is None:
        return flat
    new = site.flatten(ctx.conform(result, site.nest(flat), "The gradient"))
    new = [old if leaf is None else leaf for leaf, old in zip(new, flat, strict=True)]
    return flat if all(map(operator.is_, new, flat)) else new
