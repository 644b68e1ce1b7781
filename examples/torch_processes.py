"""Trains through hooks in two processes, on the PyTorch backend.

    python examples/torch_processes.py

starts both on this machine. With GPUs, or on a cluster, start it with `torchrun` instead.
"""

import os
import socket
from collections.abc import Callable

os.environ["KERAS_BACKEND"] = "torch"


def train() -> None:
    import keras
    import numpy as np
    import torch

    import keras_extgrad as kx

    keras.distribution.initialize()

    # Each process reads its own rows, and has to get as many batches as the others.
    x = torch.randn(1024, 8, generator=torch.Generator().manual_seed(0))
    rows = torch.utils.data.TensorDataset(x, x[:, :1].sin() + x[:, 1:2] * x[:, 2:3])
    sampler = torch.utils.data.DistributedSampler(rows)
    batches = torch.utils.data.DataLoader(rows, batch_size=32, sampler=sampler)

    encoder = keras.layers.Dense(32, "tanh", name="encoder")
    net = keras.Sequential([keras.Input((8,)), encoder, keras.layers.Dense(1)])
    model = kx.ExtGradModel(net, hooks=[kx.Scale(0.5, at="encoder")])
    model.compile(keras.optimizers.Adam(0.02), "mse")
    losses = model.fit(batches, epochs=10, shuffle=False, verbose=0).history["loss"]

    checksum = sum(float(np.abs(weight).sum()) for weight in model.get_weights())
    rank = torch.distributed.get_rank()
    print(f"process {rank}: loss {losses[0]:.3f} -> {losses[-1]:.3f}, weights {checksum:.6f}")
    torch.distributed.destroy_process_group()


def launch(job: Callable[[], None], processes: int = 2) -> None:
    """Runs `job` in each process of a group on loopback, until all end or one fails."""
    import torch

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torch.multiprocessing.spawn(_run, (job, processes, port), processes)


def _run(rank: int, job: Callable[[], None], processes: int, port: int) -> None:
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": processes, "MASTER_PORT": port}
    os.environ.update({key: str(value) for key, value in place.items()}, MASTER_ADDR="127.0.0.1")
    job()


if __name__ == "__main__":
    train() if "RANK" in os.environ else launch(train)
