"""A cDNI step against the same method written by hand in eager PyTorch."""

from collections.abc import Callable, Iterator

import torch
from torch import nn
from torch.nn import functional

import keras_extgrad as kx
from benchmarks.harness import TIME_COLUMNS, compare, print_table, time_row
from benchmarks.models import LARGE, SMALL, Workload

SITES, HIDDEN, CLASSES, MOMENTUM = ["d1", "d2", "d3"], 256, 10, 0.99


class TorchSynthesizer(nn.Module):
    """The default synthesizer, with its running means and its scale."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.hidden, self.output = nn.Linear(width + CLASSES, HIDDEN), nn.Linear(HIDDEN, width)
        nn.init.zeros_(self.output.weight)
        nn.init.zeros_(self.output.bias)
        self.means, self.squares = [torch.zeros(width), torch.zeros(CLASSES)], torch.ones(2)
        self.scale = torch.ones(())

    def standardize(self, index: int, x: torch.Tensor, norm: float) -> torch.Tensor:
        mean, square = self.means[index], self.squares[index]
        result = (x - mean) * (norm * (square - mean @ mean).clamp_min(1e-4 * square).rsqrt())
        mean.lerp_(x.mean(0), 1 - MOMENTUM)
        square.lerp_(x.square().sum(1).mean(), 1 - MOMENTUM)
        return result

    def forward(
        self, h: torch.Tensor, labels: torch.Tensor, arriving: torch.Tensor
    ) -> torch.Tensor:
        """Returns the synthetic gradient, and leaves the regression's in the parameters."""
        joined = torch.cat([self.standardize(0, h, 16), self.standardize(1, labels, 4)], 1)
        output = self.output(self.hidden(joined).relu())
        target, guess = arriving * (len(h) / self.scale), output.detach()
        growth = (MOMENTUM + (1 - MOMENTUM) * target.square().mean()).sqrt()
        output.backward((guess - target) / (len(h) * growth.clamp_min(1)))
        synthetic, self.scale = guess * (self.scale / len(h)), self.scale * growth
        return synthetic


def torch_cdni(work: Workload) -> Callable[[], None]:
    net = work.torch_net()
    blocks, synthesizers = [net[i : i + 2] for i in (0, 2, 4)], nn.ModuleList()
    synthesizers.extend(TorchSynthesizer(work.width) for _ in blocks)
    optimizer = torch.optim.Adam(
        [{"params": net.parameters()}, {"params": synthesizers.parameters(), "lr": 3e-3}]
    )
    batches = [tuple(map(torch.from_numpy, batch)) for batch in work.batches()]

    def run() -> None:
        for x, y in batches:
            optimizer.zero_grad()
            cuts, labels = [], functional.one_hot(y, CLASSES).float()
            for block in blocks:
                output = block(x)
                x = output.detach().requires_grad_()
                cuts.append((output, x))
            functional.cross_entropy(net[-1](x), y).backward()
            for (output, cut), synthesizer in zip(cuts[::-1], synthesizers, strict=True):
                output.backward(synthesizer(output.detach(), labels, cut.grad))
            optimizer.step()

    return run


def rows() -> Iterator[tuple[str, ...]]:
    for work, target, options in (
        (SMALL, 0.7, {"steps_per_execution": 32}),
        (SMALL, 0.7, {"steps_per_execution": 32, "jit_compile": True}),
        (LARGE, 1.0, {}),
        (LARGE, 1.0, {"jit_compile": True}),
    ):
        model = kx.ExtGradModel(work.net(), hooks=kx.SyntheticGradient(at=SITES, conditional=True))
        found = compare(work.fitting(model, **options), torch_cdni(work))
        ours = ", ".join([f"cDNI, {work.name}", *(f"`{k}={v}`" for k, v in options.items())])
        yield time_row(ours, "the same in eager PyTorch", found, target, steps=work.steps)


if __name__ == "__main__":
    print_table(TIME_COLUMNS, rows())
