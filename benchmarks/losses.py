"""`UPGrad` against TorchJD, on the large MLP with three heads."""

from collections.abc import Iterator

import keras
import torch
from torch import nn
from torchjd import aggregation, autojac

import keras_extgrad as kx
from benchmarks import harness
from benchmarks.models import LARGE, LOSS, fit

BACKEND = keras.config.backend()


def ours() -> harness.Contender:
    net, (x, y) = LARGE.net(), LARGE.data()
    heads = [keras.layers.Dense(10)(net.get_layer("d3").output) for _ in range(3)]
    model = kx.ExtGradModel(net.inputs[0], heads, hooks=kx.UPGrad())
    model.compile("adam", [LOSS] * 3)
    return lambda: fit(model, x, [(y + shift) % 10 for shift in range(3)], batch_size=LARGE.batch)


def theirs() -> harness.Contender:
    trunk, heads = LARGE.torch_net()[:-1], nn.ModuleList(nn.Linear(512, 10) for _ in range(3))
    optimizer = torch.optim.Adam([*trunk.parameters(), *heads.parameters()])
    batches, upgrad = [tuple(map(torch.tensor, b)) for b in LARGE.batches()], aggregation.UPGrad()

    def run() -> None:
        for x, y in batches:
            optimizer.zero_grad()
            shared = trunk(x)
            pairs = enumerate(heads)
            losses = [
                nn.functional.cross_entropy(h(shared), (y + shift) % 10) for shift, h in pairs
            ]
            autojac.mtl_backward(losses, features=shared)
            autojac.jac_to_grad(list(trunk.parameters()), upgrad)
            optimizer.step()

    return run


def rows() -> Iterator[tuple[str, ...]]:
    found, target = harness.compare(ours(), theirs(), rounds=9), 0.8 if BACKEND == "jax" else None
    name = f"`UPGrad`, three losses, large MLP, {BACKEND}"
    yield harness.time_row(name, "TorchJD", found, target, steps=LARGE.steps)


def main() -> None:
    harness.print_table(harness.TIME_COLUMNS, harness.on_backends(rows))


if __name__ == "__main__":
    harness.run(main, rows)
