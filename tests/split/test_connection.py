"""Each step is applied exactly once, whatever the network does."""

import pytest
from torch import nn

from keras_extgrad import split
from keras_extgrad.split.client import connection

from .halves import assert_same, connect, serve, top, train, weights
from .proxy import MessageProxy, SocketProxy, once

pytestmark = pytest.mark.once


def run(proxy, steps=4, **options):
    """Trains a server with dropout, so that a request computed twice would show."""
    module = top(10, nn.Dropout())
    with serve(module) as server, proxy(server.address) as relay:
        client = connect(relay.address, **{"retries": 8, "timeout": 0.3, **options})
        client.wait_for_commits = False
        gradients = train(client, range(steps))
        assert (server.step, server.open_steps) == (steps, 0)
    return gradients + weights(module), relay


@pytest.mark.parametrize("fault", ["drop", "delay", "cut", "repeat"])
@pytest.mark.parametrize("direction", ["up", "down"])
@pytest.mark.parametrize("number", [4, 5], ids=["step", "commit"])
def test_a_fault_changes_no_gradient_and_no_weight(fault, direction, number):
    decide = once(direction, fault, lambda header: header["id"] == number)
    actual, proxy = run(lambda target: MessageProxy(target, decide, delay=0.4))
    assert proxy.faults == {(direction, fault): 1}
    assert_same(actual, run(SocketProxy)[0])


def test_a_truncated_reply_is_asked_for_again():
    decide = once("down", lambda data: data[:-1], lambda header: header["id"] == 4)
    assert_same(run(lambda target: MessageProxy(target, decide))[0], run(SocketProxy)[0])


def test_sockets_that_break_in_mid_message_change_nothing():
    actual, proxy = run(lambda target: SocketProxy(target, cut_after=7001), 30, timeout=30)
    assert proxy.connections > 3
    assert_same(actual, run(SocketProxy, 30)[0])


def test_retries_are_bounded_and_back_off(monkeypatch):
    pauses, pause = [], connection._pause
    monkeypatch.setattr(connection, "_pause", lambda n: pauses.append(pause(n)) or 0)
    with (
        serve() as server,
        MessageProxy(server.address, lambda *_: "drop") as proxy,
        pytest.raises(split.SplitError, match=r"in 5 tries.*no reply in 0.05 s"),
    ):
        connect(proxy.address, timeout=0.05, retries=4).hello()
    assert pauses == sorted(set(pauses))
    assert len(pauses) == 4
