"""Sixteen clients at once on one server: does it lose steps, or grow?

Run it as `python -m benchmarks.split_load`. The clients speak the protocol from NumPy, so that the
server is the one under load.
"""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil

from benchmarks import harness
from benchmarks.split_peers import Peers
from keras_extgrad.split.client.client import Client, Rows
from keras_extgrad.split.client.connection import Endpoint

CLIENTS, WIDTH, BATCH = 16, 64, 32
ROUNDS, STEPS = 6, 125  # For each client: a round to warm up, and 10,000 steps in all after it.


def train(client, number, first):
    random = np.random.default_rng([number, first])
    for step in range(first, first + STEPS):
        cut = random.standard_normal((BATCH, WIDTH), dtype="float32")
        rows, position = (
            Rows([cut], {"labels": random.integers(10, size=BATCH)}),
            (str(number), step),
        )
        client.commit(
            position, [client.finish_step(client.start_step(position, rows)).ticket], [1.0]
        )


def rows(peers):
    address = peers.server(WIDTH)
    clients = [Client(Endpoint(address)) for _ in range(CLIENTS)]
    with ThreadPoolExecutor(CLIENTS) as pool:
        for done in range(0, ROUNDS * STEPS, STEPS):
            list(pool.map(train, clients, range(CLIENTS), [done] * CLIENTS))
            memory = psutil.Process(peers.process.pid).memory_info().rss / 2**20
            yield CLIENTS * (done + STEPS), peers.steps(address), f"{memory:.1f}"


if __name__ == "__main__":
    with Peers() as peers:
        columns = f"Steps sent by {CLIENTS} clients", "Steps applied", "Server's memory, MiB"
        harness.print_table(columns, rows(peers))
