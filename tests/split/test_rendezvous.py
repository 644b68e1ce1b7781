"""The server's side of a vertical split."""

import numpy as np
import pytest

from keras_extgrad import split
from keras_extgrad.split.client.client import Rows

from .halves import ask, connect, data, serve, together

pytestmark = pytest.mark.once

X, Y = data()
IDS = np.arange(8)
LEFT = Rows([X[:, :4]], {"rows": IDS, "labels": Y})


@pytest.fixture
def parties():
    with serve(parties=["left", "right"]) as server:
        yield server, connect(server.address, "left"), connect(server.address, "right")


@pytest.mark.parametrize(
    ("theirs", "message"),
    [
        (Rows([X[:, 4:]], {"rows": IDS[[0, 1, 3, 2, 4, 5, 6, 7]]}), "not aligned.*position 2"),
        (Rows([X[:5, 4:]], {"rows": IDS[:5]}), "not aligned: they sent 8 and 5 rows"),
        (Rows([X[:, 4:]], {}), "'right' sent no row ids"),
        (Rows([X[:, 4:]], {"rows": IDS, "labels": 9 - Y}), "different labels"),
        (Rows([X[:, 4:].reshape(8, 2, 3)], {"rows": IDS}), "other axes must agree"),
    ],
)
def test_every_party_hears_that_the_rows_do_not_match(parties, theirs, message):
    server, left, right = parties
    for outcome in together(lambda: ask(left, LEFT), lambda: ask(right, theirs), catch=True):
        with pytest.raises(split.SplitError, match=message):
            raise outcome
    assert server.open_steps == 0


def test_parties_must_do_the_same_thing(parties):
    _, left, right = parties
    for outcome in together(lambda: ask(left, LEFT), lambda: right.evaluate(LEFT), catch=True):
        assert "ask for different things" in str(outcome)


def test_a_step_that_one_party_moves_past_is_not_applied(parties):
    server, left, right = parties
    theirs = Rows([X[:, 4:]], {"rows": IDS})
    first, _ = together(lambda: ask(left, LEFT), lambda: ask(right, theirs))
    waiting = right.start_step(("right", 0), theirs)
    with pytest.raises(split.SplitError, match="different things"):
        left.commit(("left", 0), [first.ticket], [1.0])
    assert ask(left, LEFT).loss == right.finish_step(waiting).loss == first.loss
    assert server.step == 0


def test_nobody_waits_for_ever_for_a_missing_party():
    with (
        serve(parties=["left", "right"], limits=split.Limits(join_seconds=0.05)) as server,
        pytest.raises(split.SplitError, match=r"\['right'\] sent nothing"),
    ):
        ask(connect(server.address, "left"), LEFT)


@pytest.mark.parametrize("party", [None, "middle"])
def test_a_client_must_be_one_of_the_parties(parties, party):
    with pytest.raises(split.SplitError, match=r"parties=\['left', 'right'\]"):
        connect(parties[0].address, party).hello()
