"""The forward pass and the loss. The graph is cut at each site, for the hooks to bridge."""

from typing import NamedTuple

import torch
from torch.nn import functional

from tests.reference.cases import LEARNERS

OUTPUT = "output"


class Batch(NamedTuple):
    """Some `rows` of a batch of `size` rows."""

    x: torch.Tensor
    y: dict
    sample_weight: torch.Tensor
    rows: slice
    size: int

    def part(self, rows):
        y = {head: labels[rows] for head, labels in self.y.items()}
        return Batch(self.x[rows], y, self.sample_weight[rows], rows, self.size)


class Cut(NamedTuple):
    """One call of a site. The layers above read `above`, which are detached copies of `below`.

    Behind a softmax or a sigmoid these are the logits, and `activations` finish the layer's work.
    """

    site: str
    index: int
    below: list
    above: list
    activations: list


def unchanged(x):
    return x


ACTIVATIONS = {"softmax": lambda x: x.softmax(-1), "sigmoid": torch.sigmoid}


def row_losses(kind, y, output):
    if kind == "softmax":
        return -(y * output.log()).sum(1)
    if kind == "sigmoid":
        return -(y * output.log() + (1 - y) * (1 - output).log()).mean(1)
    if kind == "logits":
        return functional.cross_entropy(output, y[:, 0].long(), reduction="none")
    if kind == "huber":
        return functional.huber_loss(output, y, reduction="none").mean(1)
    if kind == "function":
        return (1 + (output - y) ** 2).log().sum(1)
    return ((output - y) ** 2).mean(1)


class Forward:
    """The whole loss is the sum of `losses`, one for each head, and of `rest`.

    The weights' regularisers are left to `regularizers`, since they pass no site.
    """

    def __init__(self, case, weights, batch):
        self.case, self.weights, self.batch = case, weights, batch
        self.cuts, self.statistics = [], {}
        self.penalties = torch.zeros((), dtype=torch.float64)

        results = [batch.x]
        for name, inputs in case.calls:
            x = self.site(f"<{name}", sum(results[index] for index in inputs))
            results.append(self.site(name, self.layer(name, x)))
        activations = [self.activation(head) for head in case.heads]
        logits = self.cut(OUTPUT, results[-len(case.heads) :], activations)
        outputs = [finish(x) for finish, x in zip(activations, logits, strict=True)]

        factor = loss_factor(case)
        self.losses = [factor * self.loss(*pair) for pair in zip(case.heads, outputs, strict=True)]
        self.rest = factor * self.penalties
        if case.compute_loss == "term":
            self.rest = self.rest + 0.3 * (outputs[0] ** 2).mean()

    def activation(self, layer):
        return ACTIVATIONS.get(self.case.losses.get(layer), unchanged)

    def layer(self, name, x):
        kind = self.case.layers[name]
        if kind == "batch_norm":
            return self.batch_norm(name, x)
        output = x @ self.weights[f"{name}/kernel"] + self.weights[f"{name}/bias"]
        if kind == "dense":
            output = output.tanh()
            if "activity" in self.case.penalties:
                self.penalties = self.penalties + 0.05 * (output**2).sum(1).mean()
        if kind == "gate":
            output = x * output.sigmoid()
            if "add_loss" in self.case.penalties:
                self.penalties = self.penalties + 0.2 * (output**2).mean()
        return output

    def batch_norm(self, name, x):
        mean, variance = x.mean(0), x.var(0, correction=0)
        for key, value in {"moving_mean": mean, "moving_variance": variance}.items():
            path = f"{name}/{key}"
            self.statistics[path] = 0.75 * self.weights[path] + 0.25 * value.detach()
        normal = (x - mean) / (variance + 1e-3).sqrt()
        return normal * self.weights[f"{name}/gamma"] + self.weights[f"{name}/beta"]

    def site(self, name, x):
        # What `on_activation` adds bypasses the gradient hooks of its site, as an activity
        # penalty does.
        for index, hook in enumerate(self.case.hooks):
            if name in hook.at and hook.kind in ("penalty", *LEARNERS):
                self.penalties = self.penalties + self.hook_penalty(index, hook.kind, x)
        return self.cut(name, [x], [self.activation(name)])[0]

    def hook_penalty(self, index, kind, x):
        if kind != "penalty":
            owner = "stem" if kind == "borrowed_head" else f"hook{index}"
            x = x @ self.weights[f"{owner}/kernel"]
        return 0.3 * ((x - 0.5) ** 2).mean()

    def cut(self, site, below, activations):
        above = [x.detach().requires_grad_() for x in below]
        index = sum(cut.site == site for cut in self.cuts)
        self.cuts.append(Cut(site, index, below, above, activations))
        return above

    def loss(self, head, output):
        kind = self.case.losses[head]
        rows = row_losses(kind, self.batch.y[head], output) * self.batch.sample_weight
        # An example's loss is its part in that of the batch, times the batch size.
        total = rows.sum() * (self.batch.size if self.case.has("example_norms") else 1)
        return self.case.loss_weights[head] * (total if kind == "sum" else rows.mean())


def loss_factor(case):
    """What `compute_loss` multiplies the stock loss by, penalties included."""
    return 1 / len(case.heads) if case.compute_loss == "average" else 1.0


def regularizers(case, weights):
    kernels = [weights[f"{name}/kernel"] for name, kind in case.layers.items() if kind == "dense"]
    strength = 0.03 if "kernel" in case.penalties else 0.0
    return loss_factor(case) * strength * sum((kernel**2).sum() for kernel in kernels)
