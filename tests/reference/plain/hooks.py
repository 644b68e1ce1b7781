"""What each kind of hook does to the gradients at one call of a site."""

from typing import NamedTuple

import torch

from tests.reference.plain.forward import Batch, Cut


class Context(NamedTuple):
    """`given` is what the hook holds: its running mean, its feedback matrices or its noise."""

    cut: Cut
    batch: Batch
    step: int
    errors: list
    given: object


def on_gradient(kind, grads, ctx):
    """`grads` has one tensor, or at the model's output one for each head."""
    size = ctx.batch.size
    if kind == "clip_norm":
        norm = torch.cat(grads, 1).norm()
        return [g * (0.05 / norm).clamp(max=1) for g in grads]
    if kind == "clip_row_norm":
        norms = size * torch.cat(grads, 1).norm(dim=1, keepdim=True)
        return [g * (0.3 / norms).clamp(max=1) for g in grads]
    if kind.startswith("supply"):
        parts = zip(grads, ctx.cut.above, ctx.cut.activations, strict=True)
        return [supply(kind, *part, ctx.batch) for part in parts]
    return [on_tensor(kind, g, ctx) for g in grads]


def on_tensor(kind, g, ctx):
    size = ctx.batch.size
    match kind:
        case "scale":
            return 0.4 * g
        case "schedule":
            return (0.5 + 0.5 * ctx.step) * g
        case "reverse":
            return -0.7 * g
        case "stop":
            return 0 * g
        case "lambda" | "host_lambda":
            return 0.05 * (20 * g + 0.3).tanh()
        case "clip_value":
            return g.clamp(-0.01, 0.01)
        case "clip_row_value":
            return (size * g).clamp(-0.1, 0.1) / size
        case "noise":
            return g + 0.03 * torch.as_tensor(ctx.given[ctx.step][ctx.cut.index])[ctx.batch.rows]
        case "feedback":
            pairs = zip(ctx.errors, ctx.given[ctx.cut.site], strict=True)
            return sum(error @ torch.as_tensor(matrix).double() for error, matrix in pairs)
        case "centre":
            return g - ctx.given
    return g


def supply(kind, g, logits, activation, batch):
    """The function gives d(loss)/d(output), whereas the site may be at the logits."""
    output = activation(logits)
    supplied = output.detach().cos()
    if kind == "supply_labels":
        supplied = supplied * batch.y["a"][:, :1]
    if kind in ("supply_rows", "supply_labels"):
        supplied = supplied * batch.sample_weight[:, None] / batch.size
    else:
        supplied = 0.05 * supplied
    [supplied] = torch.autograd.grad(output, logits, supplied)
    return g + supplied if kind in ("supply_add", "supply_labels") else supplied


def on_weight_gradients(grads, weights):
    norm = torch.cat([g.ravel() for g in grads]).norm()
    return [g / (0.5 + norm) + 0.05 * w.detach() for g, w in zip(grads, weights, strict=True)]


def on_example_norm(norm):
    return 1 / (0.5 + norm)
