"""Refusals, limits and many clients, over real sockets."""

import contextlib
import dataclasses
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from keras_extgrad import split
from keras_extgrad.split import wire
from keras_extgrad.split.client.client import Rows
from keras_extgrad.split.client.connection import Connection, Endpoint

from .halves import ask, assert_same, batch, connect, data, eventually, serve, top, train, weights
from .proxy import PATH, MessageProxy, once

pytestmark = pytest.mark.once

X, Y = data()


@contextlib.contextmanager
def unharmed(**options):
    """Yields a server, and then checks that it is as it was and still trains."""
    module = top()
    with serve(module, **options) as server:
        yield server
        assert_same(weights(module), weights(top()))
        train(connect(server.address), [0], name="next")
        assert server.step == 1


@pytest.mark.parametrize(
    ("x", "extras", "message"),
    [
        (X[:, :7], {"labels": Y}, r"cannot take .* float32 \(8, 7\).*10x50"),
        (X.astype("int32"), {"labels": Y}, "activations have dtype int32"),
        (X * np.nan, {"labels": Y}, "NaN or infinity in the activations"),
        (X[:0], {"labels": Y[:0]}, "one row for each example"),
        (np.sign(X) * 3e38, {"labels": Y}, "not finite|loss is"),
        (X, {"labels": Y * 0 + 10}, "from 10 to 10, but the server's model has 10 classes"),
        (X, {"labels": Y * 0 - 1}, "Labels must lie in 0 to 9"),
        (X, {"labels": Y + 0.5}, "labels have dtype float64"),
        (X, {"labels": Y[:5]}, r"8 rows, but labels of shape \(5,\)"),
        (X, {"labels": np.stack([Y, Y], 1)}, r"takes labels of shape \(8,\)"),
        (X, {"labels": Y, "sample_weight": X}, r"sample weights of shape \(8, 10\)"),
        (X, {}, "needs labels"),
    ],
)
def test_a_bad_batch_is_refused_with_its_cause(x, extras, message):
    with unharmed() as server, pytest.raises(split.SplitError, match=message):
        ask(connect(server.address), Rows([x], extras))


def test_a_truncated_request_is_refused_with_its_cause():
    truncate = once("up", lambda data: data[:-9], lambda header: header["op"] == "step")
    with (
        unharmed() as server,
        MessageProxy(server.address, truncate) as proxy,
        pytest.raises(split.SplitError, match="truncated"),
    ):
        ask(connect(proxy.address), batch())


def test_a_newer_protocol_version_is_refused_with_both_numbers():
    with unharmed() as server, pytest.raises(split.SplitError, match=r"version 2 .* version 1"):
        connection = Connection(Endpoint(server.address))
        connection.wait(connection.send(wire.Message({"op": "hello", "version": 2})))


@pytest.mark.parametrize("limit", ["message_bytes", "decoded_bytes"])
def test_an_oversized_request_names_the_limit_and_the_client_can_go_on(limit):
    with unharmed(limits=split.Limits(**{limit: 10_000})) as server:
        client = connect(server.address, retries=3)
        with pytest.raises(split.SplitError, match=f"Limits.{limit}.*10000"):
            ask(client, batch(rows=1000))
        assert ask(client, batch()).loss > 0


def test_a_64_mib_activation_is_within_the_default_limits():
    x = np.ones((4, 2**22), "float32")
    module = nn.Sequential(nn.AdaptiveAvgPool1d(1), nn.Linear(1, 10))
    with serve(module) as server:
        (gradient,) = ask(connect(server.address), Rows([x], {"labels": Y[:4]})).tensors
    assert gradient.nbytes == 64 * 2**20
    assert gradient.all()


def test_open_steps_beyond_the_limit_are_refused():
    with unharmed(limits=split.Limits(open_steps=2)) as server:
        connection = Connection(Endpoint(server.address))

        def open_step():
            header = {"op": "step", "client": "a", "step": 0}
            connection.wait(connection.send(wire.Message(header, {"activation.0": X, "labels": Y})))

        open_step()
        open_step()
        with pytest.raises(split.SplitError, match=r"Limits\.open_steps is 2"):
            open_step()


def test_a_client_drops_its_oldest_open_steps_rather_than_be_refused():
    with unharmed(limits=split.Limits(open_steps=2)) as server:
        client = connect(server.address)
        tickets = [ask(client, batch()).ticket for _ in range(5)]
        assert server.open_steps == 2
        with pytest.raises(split.SplitError, match="no longer holds this step"):
            client.commit(("a", 0), [tickets[-1], tickets[0]], [1.0, 1.0])
        client.close()
        assert server.open_steps <= 1


def test_clients_beyond_the_limit_are_refused_until_one_leaves():
    def admitted():
        with contextlib.suppress(split.SplitError):
            return connect(server.address).hello()

    with serve(limits=split.Limits(clients=1)) as server:
        first = connect(server.address)
        first.hello()
        with pytest.raises(split.SplitError, match=r"Limits\.clients is 1"):
            connect(server.address).hello()
        first.close()
        eventually(admitted)


def test_a_client_that_goes_silent_halfway_blocks_no_one_and_is_forgotten():
    with serve(limits=split.Limits(idle_seconds=1.0)) as server:
        silent = connect(server.address, retries=1)
        ticket = silent.forward(("silent", 0), Rows([X])).ticket
        eventually(lambda: server.open_steps == 0)
        train(connect(server.address), range(2))
        with pytest.raises(split.SplitError, match=r"Limits\.idle_seconds"):
            silent.backward(ticket, X)
        train(silent, [0], name="silent")
        assert server.step == 3


def test_sixteen_clients_at_once_lose_no_step():
    class Tally(nn.Module):
        """Its weight falls by the learning rate at each step, whatever the batch."""

        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.zeros(1, dtype=torch.float64))

        def forward(self, x):
            return x * 0 + self.weight

    module = Tally()
    with (
        serve(module, loss=lambda output, y: output.mean()) as server,
        ThreadPoolExecutor(16) as pool,
    ):
        list(pool.map(lambda n: train(connect(server.address), range(10), str(n)), range(16)))
        assert (server.step, server.open_steps) == (160, 0)
    assert module.weight.item() == pytest.approx(-16.0)


def test_labels_on_the_server_are_found_by_row_number_and_never_confused_with_labels():
    order = np.arange(8)[::-1]
    with serve() as plain, serve(labels=Y) as server:
        client = connect(server.address)
        expected = ask(connect(plain.address), Rows([X], {"labels": Y[order]}))
        assert_same(ask(client, Rows([X], {"rows": order})).tensors, expected.tensors)
        with pytest.raises(split.SplitError, match="labels live on the server"):
            ask(client, batch())
        with pytest.raises(split.SplitError, match="range from -1 to 6"):
            ask(client, Rows([X], {"rows": order - 1}))


def test_no_field_of_a_request_can_break_the_server():
    values = st.sampled_from([None, True, -1, 0, 1, 2**70, 0.5, np.nan, "", "a", [], [1], [[]], {}])
    names = "client step party share reply_encoding discard ticket tickets weights seed".split()  # noqa: SIM905
    ops = st.sampled_from(["step", "evaluate", "forward", "backward", "commit", "lock"])
    tensors = dict.fromkeys(["activation.0", "gradient.0"], X) | {"labels": Y}

    @settings(max_examples=200, deadline=None, derandomize=True, database=None)
    @given(ops, st.dictionaries(st.sampled_from(names), values, max_size=3))
    def send(op, fields):
        message = wire.Message({"op": op, "client": "a", "step": 0, **fields}, tensors)
        try:
            connection.wait(connection.send(message))
        except split.SplitError as error:
            assert error.code in ("malformed", "batch", "steps", "expired", "unaligned", "limit")

    with unharmed() as server:
        connection = Connection(Endpoint(server.address, retries=0))
        connection.wait(connection.send(wire.Message({"op": "hello"})))  # Uses up ticket 1.
        send()


def test_a_request_that_arrives_twice_gets_the_same_bytes():
    header = {"op": "step", "session": "s", "id": 1, "oldest": 1, "client": "a", "step": 0}
    request = wire.pack(wire.Message(header, {"activation.0": X, "labels": Y}))
    server = serve(top(10, nn.Dropout()), insecure=True)
    with server, grpc.insecure_channel(server.address) as channel:
        first, second = (next(channel.stream_stream(PATH)(iter([request]))) for _ in range(2))
        assert first == second
        assert server.open_steps == 1


def test_a_busy_port_is_an_error():
    with serve() as first, pytest.raises(OSError, match="port is free"):
        serve(port=int(first.address.split(":")[1])).start()


@pytest.mark.parametrize("field", [field.name for field in dataclasses.fields(split.Limits)])
def test_a_limit_must_be_positive(field):
    with pytest.raises(ValueError, match=field):
        split.Limits(**{field: 0})
