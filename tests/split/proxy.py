"""Proxies on loopback that mistreat the traffic between a client and its server."""

import contextlib
import queue
import random
import socket
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import grpc

from keras_extgrad.split import token_files, wire

PATH = f"/{wire.SERVICE}/{wire.METHOD}"


def share_token(target, address):
    """Lets clients of `address` find the token of the server at `target`. Returns the link."""
    link = token_files.path_for(address)
    link.unlink(missing_ok=True)
    link.symlink_to(token_files.path_for(target))
    return link


class MessageProxy:
    """Passes whole messages. `fault(direction, data)` says what befalls each one.

    It returns None, "drop", "delay", "cut", "repeat", or other bytes to pass instead.
    """

    def __init__(self, target, fault, delay=0.0):
        self.faults = Counter()
        self._target, self._fault, self._delay = target, fault, delay
        self._server = grpc.server(ThreadPoolExecutor(16))
        methods = {wire.METHOD: grpc.stream_stream_rpc_method_handler(self._exchange)}
        self._server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(wire.SERVICE, methods)]
        )
        self.address = f"127.0.0.1:{self._server.add_insecure_port('127.0.0.1:0')}"

    def __enter__(self):
        self._link = share_token(self._target, self.address)
        self._server.start()
        return self

    def __exit__(self, *exception):
        self._link.unlink()
        self._server.stop(None).wait()

    def _exchange(self, requests, context):
        with grpc.insecure_channel(self._target) as channel:
            token = [pair for pair in context.invocation_metadata() if pair[0] == "authorization"]
            relayed = self._relay("up", requests, context)
            replies = channel.stream_stream(PATH)(relayed, metadata=token)
            context.add_callback(replies.cancel)
            try:
                yield from self._relay("down", replies, context, quiet=False)
            except grpc.RpcError as error:
                context.abort(error.code(), error.details())

    def _relay(self, direction, messages, context, quiet=True):
        with contextlib.suppress(*([grpc.RpcError] if quiet else [])):
            for data in messages:
                fault = self._fault(direction, data)
                if isinstance(fault, bytes):
                    data = fault
                elif fault:
                    self.faults[direction, fault] += 1
                if fault == "cut":
                    context.cancel()
                    return
                if fault == "delay":
                    time.sleep(self._delay)
                yield from [data] * {"drop": 0, "repeat": 2}.get(fault, 1)


def one_in_ten(seed):
    """A fault for one exchange in ten, which is one message in twenty."""
    generators = {"up": random.Random(seed), "down": random.Random(seed + 1)}

    def fault(direction, data):
        rng = generators[direction]
        return rng.choice(["drop", "delay", "cut", "repeat"]) if rng.random() < 0.05 else None

    return fault


def once(direction, fault, when):
    """A fault for the first message in `direction` whose header satisfies `when`."""
    armed = [True]

    def decide(seen, data):
        if armed and seen == direction and when(wire.unpack(data, 2**30).header):
            armed.clear()
            return fault(data) if callable(fault) else fault
        return None

    return decide


class SocketProxy:
    """Passes bytes, `latency` seconds late each way, and cuts connections after `cut_after`."""

    def __init__(self, target, latency=0.0, cut_after=float("inf")):
        host, port = target.split(":")
        self.connections = 0
        self._target, self._latency, self._cut_after = (host, int(port)), latency, cut_after
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets = [self._listener]
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"

    def __enter__(self):
        self._link = share_token("{}:{}".format(*self._target), self.address)
        _spawn(self._accept)
        return self

    def __exit__(self, *exception):
        self._link.unlink()
        _cut(*self._sockets)
        for sock in self._sockets:
            sock.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                far = socket.create_connection(self._target)
                self._sockets += [near, far]
                self.connections += 1
                for source, sink in ((near, far), (far, near)):
                    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    chunks = queue.SimpleQueue()
                    _spawn(self._read, source, chunks)
                    _spawn(self._write, source, sink, chunks)

    def _read(self, source, chunks):
        with contextlib.suppress(OSError):
            while data := source.recv(2**20):
                chunks.put((time.monotonic() + self._latency, data))
        chunks.put(None)

    def _write(self, source, sink, chunks):
        room = self._cut_after
        with contextlib.suppress(OSError):
            for due, data in iter(chunks.get, None):
                time.sleep(max(due - time.monotonic(), 0))
                sink.sendall(data[: min(room, len(data))])
                if (room := room - len(data)) <= 0:
                    break
        _cut(source, sink)


def _spawn(function, *args):
    threading.Thread(target=function, args=args, daemon=True).start()


def _cut(*sockets):
    for sock in sockets:
        with contextlib.suppress(OSError):
            sock.shutdown(socket.SHUT_RDWR)
