"""The backward passes of one forward pass, from cut to cut through the hooks."""

from typing import NamedTuple

import torch

from tests.reference.cases import COMBINERS
from tests.reference.plain.combiners import combine
from tests.reference.plain.forward import OUTPUT
from tests.reference.plain.hooks import Context, on_gradient


class Pass(NamedTuple):
    """The weights' gradients by name, and by `(hook's index, cut's position)` what a hook got."""

    weights: dict
    arrived: dict


def gradient(value, tensors):
    if not value.requires_grad:
        return [torch.zeros_like(tensor) for tensor in tensors]
    return list(torch.autograd.grad(value, tensors, retain_graph=True, materialize_grads=True))


class Backward:
    def __init__(self, forward, step, given):
        self.forward, self.step, self.given = forward, step, given
        self.hooks = forward.case.hooks

    def whole(self, scale=1.0):
        """The pass of the whole loss, in which a combiner at a site replaces what arrives."""
        replaced = {}
        for index, hook in enumerate(self.hooks):
            if hook.kind in COMBINERS and hook.at:
                *losses, rest = (each.arrived for each in self.apart())
                calls = [key for key in rest if key[0] == index]
                combined = combine(hook.kind, [[loss[key][0] for key in calls] for loss in losses])
                replaced |= {k: [g + rest[k][0]] for k, g in zip(calls, combined, strict=True)}
        loss = scale * (sum(self.forward.losses) + self.forward.rest)
        return self.run(loss, on_gradient, replaced)

    def apart(self):
        """One pass for each loss, and last one for everything else."""
        losses = [self.run(loss, without_offset, {}) for loss in self.forward.losses]
        return [*losses, self.run(self.forward.rest, on_gradient, {})]

    def run(self, loss, through, replaced):
        arrived, errors = {}, None
        for position, cut in reversed(list(enumerate(self.forward.cuts))):
            grads = gradient(loss, cut.above)
            for index, hook in enumerate(self.hooks):
                if cut.site in (hook.at or [OUTPUT]):
                    arrived[index, position] = grads
                    ctx = Context(cut, self.forward.batch, self.step, errors, self.given[index])
                    grads = replaced.get((index, position)) or through(hook.kind, grads, ctx)
            if cut.site == OUTPUT:
                errors = grads
            # The gradient of this term hands `grads` to the layers below the cut.
            loss = loss + sum((x * g).sum() for x, g in zip(cut.below, grads, strict=True))
        weights = {name: w for name, w in self.forward.weights.items() if w.requires_grad}
        return Pass(
            dict(zip(weights, gradient(loss, list(weights.values())), strict=True)), arrived
        )


def without_offset(kind, grads, ctx):
    """h(g) - h(0): what a hook brings in by itself belongs to none of the losses."""
    silent = ctx._replace(errors=ctx.errors and [0 * error for error in ctx.errors])
    offsets = on_gradient(kind, [0 * g for g in grads], silent)
    return [g - offset for g, offset in zip(on_gradient(kind, grads, ctx), offsets, strict=True)]
