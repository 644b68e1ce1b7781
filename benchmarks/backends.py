"""What hooks cost on each backend, in `fit` and by hand."""

from collections.abc import Iterator, Sequence

import keras
import torch

import keras_extgrad as kx
from benchmarks.harness import TIME_COLUMNS, compare, on_backends, print_table, run, time_row
from benchmarks.models import CONVNET, LARGE, SMALL, Workload

BACKEND = keras.config.backend()
Row = tuple[str, ...]


def in_fit(work: Workload, target: float | None, sites: Sequence[str] = ("d1", "d2", "d3")) -> Row:
    hooks = [kx.Scale(0.5, at=site) for site in sites]
    ours = work.fitting(kx.ExtGradModel(work.net(), hooks=hooks))
    found = compare(ours, work.fitting(work.net()))
    name = f"`fit`, {'three hooks' if sites else 'no hook'}, {work.name}"
    return time_row(f"{name}, {BACKEND}", "stock `fit`", found, target, steps=work.steps)


def by_hand(work: Workload, target: float | None, jit_compile: bool | str = "auto") -> Row:
    batches = [(x, x[:, :10] / 1000) for x, _ in work.batches()[: LARGE.steps]]
    ours = keras.tree.map_structure(keras.ops.convert_to_tensor, batches)
    net, theirs = work.torch_net(), keras.tree.map_structure(torch.tensor, batches)
    model, optimizer = kx.ExtGradModel(work.net()), torch.optim.Adam(net.parameters())
    model.compile("adam", jit_compile=jit_compile)

    def in_keras() -> None:
        for x, gradient in ours:
            model.apply_gradients(model.record(x).backward(gradient, inputs=False))
        model.weights[0].numpy()

    def in_pytorch() -> None:
        for x, gradient in theirs:
            optimizer.zero_grad()
            net(x).backward(gradient)
            optimizer.step()

    name = f"`record`, `backward`, `apply_gradients`, {work.name}, {BACKEND}"
    name += ", `jit_compile=True`" * (jit_compile is True)
    found = compare(in_keras, in_pytorch)
    return time_row(name, "PyTorch's `backward` and `step`", found, target, steps=len(batches))


def rows() -> Iterator[Row]:
    small, convnet = (1.2, 1.1) if BACKEND == "torch" else (1.1, None)
    for work, target in ((SMALL, small), (LARGE, 1.05), (CONVNET, convnet)):
        yield in_fit(work, target)
    if BACKEND == "torch":
        yield in_fit(SMALL, 1.05, sites=())
    target = {"tensorflow": 1.25, "jax": 1.0}.get(BACKEND)
    yield by_hand(SMALL, 1.5 if BACKEND == "jax" else None)
    yield by_hand(LARGE, target)
    if BACKEND != "jax":
        yield by_hand(LARGE, target, jit_compile=True)


if __name__ == "__main__":
    run(lambda: print_table(TIME_COLUMNS, on_backends(rows)), rows)
