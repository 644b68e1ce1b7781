"""What hooks cost on each backend, and which backend is fastest for each job."""

import json
import statistics
import sys
from collections.abc import Iterator

from benchmarks.harness import TIME_COLUMNS, compare, print_table, rows_from, seconds, time_row

BACKENDS = ("tensorflow", "jax", "torch")


def measure() -> None:
    """Prints the results for the backend of this process as JSON."""
    import keras

    import keras_extgrad as kx
    from benchmarks.models import CONVNET, LARGE, SMALL

    rows, milliseconds = [], {}
    for work, target in ((SMALL, 1.10), (LARGE, 1.05), (CONVNET, None)):
        hooks = [kx.Scale(0.5, at=site) for site in ("d1", "d2", "d3")]
        ours = work.fitting(kx.ExtGradModel(work.net(), hooks=hooks))
        found = compare(ours, work.fitting(work.net()))
        name = f"`fit`, three hooks, {work.name}, {keras.config.backend()}"
        rows.append(time_row(name, "stock `fit`", found, target, steps=work.steps))
        milliseconds[f"`fit`, three hooks, {work.name}"] = 1000 * found.ours / work.steps

    for work in (SMALL, LARGE):
        model, x = kx.ExtGradModel(work.net()), keras.ops.convert_to_tensor(work.batches()[0][0])
        model.compile("adam")

        def steps(model: kx.ExtGradModel = model, x: object = x) -> None:
            for _ in range(16):
                run = model.record(x)
                model.apply_gradients(run.backward(run.output / 1000, inputs=False))
            model.weights[0].numpy()

        name = f"`record`, `backward`, `apply_gradients`, {work.name}"
        milliseconds[name] = 1000 * statistics.median(seconds(steps) for _ in range(21)) / 16
    print(json.dumps([[*rows, *by_hand_rows()], milliseconds]))


def by_hand_rows() -> Iterator[tuple[str, ...]]:
    import keras
    import torch

    import keras_extgrad as kx
    from benchmarks.models import LARGE

    batches = [(x, x[:, :10] / 1000) for x, _ in LARGE.batches()]
    net, theirs = LARGE.torch_net(), keras.tree.map_structure(torch.tensor, batches)
    optimizer = torch.optim.Adam(net.parameters())
    ours = keras.tree.map_structure(keras.ops.convert_to_tensor, batches)

    def in_pytorch() -> None:
        for x, gradient in theirs:
            optimizer.zero_grad()
            net(x).backward(gradient)
            optimizer.step()

    backend = keras.config.backend()
    target = {"tensorflow": 1.25, "jax": 1.0}.get(backend)
    for jit in ["auto"] if backend == "jax" else ["auto", True]:
        model = kx.ExtGradModel(LARGE.net())
        model.compile("adam", jit_compile=jit)

        def by_hand(model: kx.ExtGradModel = model) -> None:
            for x, gradient in ours:
                model.apply_gradients(model.record(x).backward(gradient, inputs=False))
            model.weights[0].numpy()

        name = f"`record`, `backward`, `apply_gradients`, large MLP, {backend}"
        name += ", `jit_compile=True`" * (jit is True)
        found = compare(by_hand, in_pytorch)
        yield time_row(name, "PyTorch's `backward` and `step`", found, target, steps=LARGE.steps)


def main() -> None:
    results = {b: rows_from("benchmarks.backends", "measure", KERAS_BACKEND=b) for b in BACKENDS}
    print_table(TIME_COLUMNS, [row for rows, _ in results.values() for row in rows])
    times = {job: {b: results[b][1][job] for b in BACKENDS} for job in results[BACKENDS[0]][1]}
    print_table(
        ("Milliseconds for each step", *BACKENDS, "Fastest"),
        [
            (job, *(f"{t:.3g}" for t in by.values()), min(by, key=by.get))
            for job, by in times.items()
        ],
    )


if __name__ == "__main__":
    measure() if sys.argv[1:] == ["measure"] else main()
