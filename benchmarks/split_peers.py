"""The other process of the split-learning benchmarks: PyTorch servers, and a slow network."""

import contextlib
import multiprocessing
import os
import pickle
import socket
import threading
from unittest import mock

import torch
from torch import nn

from keras_extgrad import split
from tests.split.proxy import SocketProxy


def upper_half(width):
    """The last two layers of an MLP, with their loss and optimizer."""
    torch.manual_seed(0)
    top = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 10))
    return {
        "top": top,
        "loss": nn.CrossEntropyLoss(),
        "optimizer": torch.optim.Adam(top.parameters()),
    }


def local_step(width):
    """Returns a function that trains the upper half on a batch, and gives the cut's gradient."""
    top, loss, optimizer = upper_half(width).values()

    def step(activation, labels):
        activation = torch.from_numpy(activation).requires_grad_()
        optimizer.zero_grad()
        loss(top(activation), torch.from_numpy(labels).long()).backward()
        optimizer.step()
        return activation.grad.numpy()

    return step


class Peers:
    """Starts servers in a child process. Each method returns a loopback address.

    Unless it `spins`, its idle threads sleep, as those of `keras-extgrad serve` do.
    """

    def __init__(self, spins=False):
        self._environment = {} if spins else {"OMP_WAIT_POLICY": "PASSIVE"}
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self.process = context.Process(target=_obey, args=(theirs,), daemon=True)

    def __enter__(self):
        with mock.patch.dict(os.environ, self._environment):
            self.process.start()
        return self

    def __exit__(self, *exception):
        self.process.kill()

    def server(self, width, round_trip=0.0):
        return self._ask("server", width, round_trip)

    def pickle_server(self, width):
        return self._ask("pickles", width)

    def steps(self, address):
        """The steps that a server has applied."""
        return self._ask("steps", address)

    def _ask(self, *request):
        self._pipe.send(request)
        return self._pipe.recv()


def _obey(pipe):
    servers = {}
    with contextlib.ExitStack() as stack, contextlib.suppress(EOFError):
        while True:
            match pipe.recv():
                case "server", width, round_trip:
                    server = stack.enter_context(split.Server(**upper_half(width)))
                    servers[server.address] = server
                    if round_trip:
                        server = stack.enter_context(SocketProxy(server.address, round_trip / 2))
                    pipe.send(server.address)
                case "pickles", width:
                    listener = socket.create_server(("127.0.0.1", 0))
                    threading.Thread(target=_unpickle, args=(listener, width), daemon=True).start()
                    pipe.send(listener.getsockname())
                case "steps", address:
                    pipe.send(servers[address].step)


def _unpickle(listener, width):
    """The do-it-yourself server. It takes one connection, from the benchmark that started it."""
    step = local_step(width)
    with listener, listener.accept()[0] as connection, contextlib.suppress(EOFError, OSError):
        listener.close()
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        reader = connection.makefile("rb")
        while True:
            connection.sendall(pickle.dumps(step(*pickle.load(reader))))
