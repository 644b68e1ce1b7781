"""The speed of split learning: a Keras client, and a PyTorch server in another process.

Run it as `python -m benchmarks.split`, on TensorFlow.
"""

import dataclasses
import pickle
import socket

import keras
import tensorflow as tf

import keras_extgrad as kx
from benchmarks import harness
from benchmarks.models import LARGE, SMALL, fit
from benchmarks.split_peers import Peers, local_step
from keras_extgrad import split


def lower_half(workload):
    return keras.Sequential([keras.Input(workload.shape), *workload.net().layers[:2]])


def client(workload, hook):
    model = kx.ExtGradModel(lower_half(workload), hooks=[hook])
    model.compile("adam")
    return model


def fitting(workload, hook):
    model, (x, y) = client(workload, hook), workload.data()
    return lambda: fit(model, x, y, batch_size=workload.batch)


def in_one_process(workload):
    step = local_step(workload.width)
    return fitting(workload, kx.Supply(lambda cut, ctx: step(cut, ctx.y), host=True))


def pickling(workload, address):
    net, optimizer, batches = lower_half(workload), keras.optimizers.Adam(), workload.batches()
    connection = socket.create_connection(address)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    reader = connection.makefile("rb")

    def run():
        for x, y in batches:
            with tf.GradientTape() as tape:
                cut = net(x, training=True)
            connection.sendall(pickle.dumps((cut.numpy(), y)))
            gradient = tf.constant(pickle.load(reader))
            optimizer.apply(tape.gradient(cut, net.weights, gradient), net.weights)

    return run


def pipelining(workload, address, depth):
    model, (x, y) = client(workload, split.Remote(address)), workload.data()
    options = {"depth": depth, "batch_size": workload.batch, "shuffle": False, "verbose": 0}
    return lambda: split.fit_pipelined(model, x, y, **options)


def large_row(peers, name, target):
    remote = fitting(LARGE, split.Remote(peers.server(LARGE.width)))
    found = harness.compare(remote, in_one_process(LARGE))
    return harness.time_row(name, "both halves in one process", found, target, steps=LARGE.steps)


def rows(peers):
    yield large_row(peers, "`Remote` on loopback, large MLP", 1.3)
    with Peers(spins=True) as spinning:
        yield large_row(spinning, "the same, without `OMP_WAIT_POLICY=PASSIVE`", None)

    small = dataclasses.replace(SMALL, steps=96)
    remote = fitting(small, split.Remote(peers.server(small.width)))
    found = harness.compare(remote, pickling(small, peers.pickle_server(small.width)), rounds=9)
    yield harness.time_row(
        "`Remote` on loopback, small MLP", "eager tape and pickles", found, 1 / 3, steps=small.steps
    )

    short = dataclasses.replace(SMALL, steps=32)
    distant = [peers.server(short.width, round_trip=0.02) for _ in range(2)]
    found = harness.compare(
        pipelining(short, distant[0], 4), fitting(short, split.Remote(distant[1])), rounds=9
    )
    yield harness.time_row(
        "`fit_pipelined`, depth 4, 20 ms round trip", "`fit`", found, 1 / 2, steps=short.steps
    )


if __name__ == "__main__":
    with Peers() as peers:
        harness.print_table(harness.TIME_COLUMNS, rows(peers))
