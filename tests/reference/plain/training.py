"""The steps of a case: each batch's gradients, the hooks on the weights, and SGD."""

from collections import Counter

import torch

from tests.reference.cases import MOMENTUM, RATE, ROWS
from tests.reference.plain import hooks
from tests.reference.plain.backward import Backward, gradient
from tests.reference.plain.combiners import combine
from tests.reference.plain.forward import Batch, Forward, regularizers


def as_batch(x, y, sample_weight):
    y = {head: torch.tensor(labels).double() for head, labels in y.items()}
    weights = torch.ones(len(x)) if sample_weight is None else torch.tensor(sample_weight)
    return Batch(torch.tensor(x).double(), y, weights.double(), slice(None), len(x))


def add(total, terms, factor=1.0):
    total.update({key: factor * value for key, value in terms.items()})


class Training:
    """`draws` has, by a hook's index, the random numbers of `Noise` or `DirectFeedback`."""

    def __init__(self, case, draws):
        self.case, self.draws, self.step = case, draws, 0
        self.weights = {k: torch.tensor(v).double() for k, v in case.initial_weights().items()}
        teachers = [f"hook{i}/kernel" for i, h in enumerate(case.hooks) if h.kind == "teacher"]
        self.trainable = {
            name: weight.requires_grad_()
            for name, weight in self.weights.items()
            if not name.endswith(("mean", "variance")) and name not in teachers
        }
        self.combiner = next((hook for hook in case.combiners if not hook.at), None)

    def run(self):
        """Returns every variable as it is after the last step."""
        velocity, waiting = dict.fromkeys(self.trainable, 0.0), Counter()
        every = self.case.accumulation or 1
        for data in self.case.batches():
            self.losses = [Counter() for _ in self.case.heads]
            self.rest, self.totals = Counter(), Counter()
            self.gather(as_batch(*data))
            add(waiting, self.hook_weight_gradients(self.combined()), 1 / every)
            self.step += 1
            if self.step % every == 0:
                for name, weight in self.trainable.items():
                    velocity[name] = MOMENTUM * velocity[name] - RATE * waiting.pop(name)
                    weight.data += velocity[name]
            for name, total in self.totals.items():
                self.weights[name] = 0.5 * self.weights[name] + total
        return {name: weight.detach().numpy() for name, weight in self.weights.items()}

    def gather(self, batch):
        """Fills `losses`, `rest` and `totals` as the driver does, and moves the statistics."""
        driver = self.case.driver
        halves = [
            batch.part(rows)._replace(rows=slice(None), size=ROWS // 2)
            for rows in (slice(ROWS // 2), slice(ROWS // 2, ROWS))
        ]
        if driver == "mean_of_chunks":
            first, second = (self.add_batch(half, 0.5) for half in halves)
            self.weights |= {name: (first[name] + second[name]) / 2 for name in first}
        elif driver == "sum_of_chunks":  # `record` moves the statistics at once.
            for half in halves:
                self.weights |= self.add_batch(half, 1.0)
        elif driver == "list":  # It carries no state.
            self.add_batch(batch, 1.0)
            self.totals.clear()
        else:
            self.weights |= self.add_batch(batch, 1.0)
        penalty = gradient(regularizers(self.case, self.weights), list(self.trainable.values()))
        add(self.rest, dict(zip(self.trainable, penalty, strict=True)))
        if driver == "edited":
            self.rest = {name: 0.5 * g for name, g in self.rest.items()}

    def add_batch(self, batch, factor):
        """Adds `factor` times the gradients of a batch. Returns its new statistics."""
        if self.case.has("example_norms"):
            for row in range(batch.size):
                self.add_example(batch.part(slice(row, row + 1)), factor)
            return {}
        backward = self.backward(batch)
        whole = backward.whole()
        self.accumulate(whole, factor / batch.size)
        if self.combiner:
            for total, each in zip([*self.losses, self.rest], backward.apart(), strict=True):
                add(total, each.weights, factor)
        else:
            add(self.rest, whole.weights, factor)
        return backward.forward.statistics

    def add_example(self, row, factor):
        """Hooks at sites see the row as part of its batch, so its own loss is divided first."""
        share = self.backward(row).whole(1 / row.size)
        self.accumulate(share, factor / row.size)
        norm = row.size * torch.cat([g.ravel() for g in share.weights.values()]).norm()
        for hook in self.case.hooks:
            if hook.kind == "example_norms":
                weight = hooks.on_example_norm(norm)
                factor, norm = factor * weight, norm * weight
        add(self.rest, share.weights, factor)

    def backward(self, batch):
        indices = range(len(self.case.hooks))
        given = [self.weights.get(f"hook{i}/mean", self.draws.get(i)) for i in indices]
        return Backward(Forward(self.case, self.weights, batch), self.step, given)

    def accumulate(self, whole, factor):
        for (index, _), grads in whole.arrived.items():
            if self.case.hooks[index].kind == "centre":
                add(self.totals, {f"hook{index}/mean": grads[0].sum(0)}, factor)

    def combined(self):
        grads = Counter(self.rest)
        if self.combiner:
            shared = [name for name in self.trainable if self.count_losses(name) > 1]
            vectors = [[loss.pop(name) for name in shared] for loss in self.losses]
            add(grads, dict(zip(shared, combine(self.combiner.kind, vectors), strict=True)))
            for own in self.losses:
                add(grads, own)
        return grads

    def count_losses(self, name):
        """How many losses reach a weight through the layers above it."""
        return sum(name.split("/")[0] in self.case.below(head) for head in self.case.heads)

    def hook_weight_gradients(self, grads):
        for hook in self.case.hooks:
            if hook.kind == "weight_gradients":
                names = [name for name in grads if not hook.at or name.split("/")[0] in hook.at]
                weights = [self.weights[name] for name in names]
                changed = hooks.on_weight_gradients([grads[name] for name in names], weights)
                grads = {**grads, **dict(zip(names, changed, strict=True))}
        return grads
