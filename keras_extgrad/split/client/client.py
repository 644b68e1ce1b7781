"""The protocol's requests as NumPy calls."""

import collections
import threading
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from keras_extgrad.split.client.connection import Connection, Endpoint, Request
from keras_extgrad.split.client.tally import Tally
from keras_extgrad.split.errors import SplitError
from keras_extgrad.split.position import Position
from keras_extgrad.split.wire import Message


@dataclass
class Rows:
    """What a client sends of one batch.

    Attributes:
        extras: Any of the tensors `labels`, `rows`, `sample_weight`, `mask`, `all_labels` and
            `all_rows`.
        share: The fraction of the whole batch that these rows are.
        training: The mode of the server's layers in a pass that gives gradients.
        fields: More fields of the request.
    """

    activations: list[np.ndarray]
    extras: dict[str, np.ndarray] = field(default_factory=dict)
    share: float = 1.0
    training: bool = True
    fields: dict[str, Any] = field(default_factory=dict)


@dataclass
class Answer:
    """What the server said about one batch.

    Attributes:
        tensors: The gradients, or the output.
        ticket: Names the step that the request opened.
        traffic: The bytes of the request and of the reply.
    """

    tensors: list[np.ndarray]
    loss: float
    metrics: dict[str, float]
    ticket: int
    traffic: tuple[int, int]


class Client:
    """One client's conversation with a server. It connects at the first request.

    Attributes:
        wait_for_commits: If false, `commit` returns once the request is on its way, and the next
            call that waits for a reply checks its outcome. That saves a round trip a step.
        is_fitting: Whether requests tell the server that no copy of this client may move it.
        tallies: Those of `"step"` and `"evaluate"`. Clearing them resets the metrics.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        *,
        party: str | None = None,
        activation_encoding: str | None = None,
        gradient_encoding: str | None = None,
    ) -> None:
        self.wait_for_commits, self.is_fitting = True, False
        self.tallies = collections.defaultdict[str, Tally](Tally)
        self._connection = Connection(endpoint)
        self._party = party
        self._activation_encoding, self._gradient_encoding = activation_encoding, gradient_encoding
        self._lock = threading.RLock()
        self._hello: Message | None = None
        self._open: dict[int, int | None] = {}  # Tickets, each with that of its forward pass.
        self._unconfirmed: list[Request] = []
        self._committed: object = None

    def hello(self) -> Message:
        """Returns what the server says of itself; it is asked once."""
        if self._hello is None:
            self._hello = self._wait(self._send("hello"))
        return self._hello

    def open_limit(self) -> int:
        """Returns how many steps the server lets this client have open."""
        return Message(self.hello().get("limits", dict)).get("open_steps", int)

    def start_step(self, position: Position, rows: Rows, tally: Tally | None = None) -> Request:
        """Asks for the loss and its gradients, which `finish_step` collects."""
        return self._open_step(
            "step", self._message(rows, self._gradient_encoding, tally), position
        )

    def finish_step(self, request: Request, tally: Tally | None = None) -> Answer:
        if tally is not None:
            tally.note_step(request.number, self._wait(request))
        return self._answer(request, "gradient")

    def evaluate(
        self, rows: Rows, position: Position | None = None, tally: Tally | None = None
    ) -> Answer:
        """With a `tally`, the answer has its metrics, or none while replicas are yet to come."""
        with self._lock:
            request = self._send("evaluate", self._message(rows, None, tally), position)
            answer = self._answer(request, None)
            if tally is not None:
                tally.add(1, self._connection.wait(request))
                answer.metrics = tally.values if tally.completes_batch(rows.share) else {}
            return answer

    def predict(
        self, rows: Rows, position: Position | None = None, *, encode_output: bool = False
    ) -> Answer:
        message = self._message(rows, self._activation_encoding if encode_output else None)
        return self._answer(self._send("predict", message, position), "output")

    def forward(self, position: Position, rows: Rows, seed: int | None = None) -> Answer:
        """Returns the output of the middle of a U, whose random layers start from `seed`."""
        message = self._message(rows, self._activation_encoding)
        message.header["seed"] = seed
        return self._answer(self._open_step("forward", message, position), "output")

    def backward(self, ticket: int, gradient: np.ndarray) -> Answer:
        """Returns the gradients below the middle of a U, given the one above."""
        message = Message({"ticket": ticket, "reply_encoding": self._gradient_encoding})
        message.put_series("gradient", [gradient], self._gradient_encoding)
        return self._answer(self._open_step("backward", message, parent=ticket), "gradient")

    def commit(
        self,
        position: Position,
        tickets: Sequence[int],
        weights: Sequence[float],
        *,
        ready: bool = True,
        history: int | None = None,
        accumulation: tuple[int, int] = (0, 1),
        tally: Tally | None = None,
    ) -> bool:
        """Has the server take one optimizer step on the weighted sum of these open steps.

        `history` is that of the position which follows, and `accumulation` is that of `Context`.

        Returns:
            False if this client or another party is not `ready`. The steps are then dropped.
        """
        with self._lock:
            if self._committed == (position, tickets, ready):  # Each replica asks for the step.
                return ready
            fields: dict[str, Any] = {"tickets": tickets, "weights": weights, "ready": ready}
            fields.update(next_history=history, tally=tally and tally.name)
            if accumulation[1] > 1:
                self._check_accumulates(accumulation[1])
                fields.update(accumulation=accumulation)
            request = self._send("commit", None, position, **fields)
            for ticket in tickets:
                self._open.pop(self._open.pop(ticket, None) or 0, None)
            reply, applied = tally and tally.forecast(tickets), ready
            # Another party may skip the step, and the server may refuse the parts of a batch.
            may_fail = self._party is not None or len(tickets) > 1
            if self.wait_for_commits or may_fail or (tally and not reply):
                reply = self._wait(request)
                applied = reply.get("applied", bool)
            else:
                self._unconfirmed.append(request)
            if tally and reply:
                tally.add(len(tickets), reply)
            self._committed = (position, tickets, ready) if tickets and applied == ready else None
            return applied

    def _check_accumulates(self, count: int) -> None:
        if not self.hello().get("accumulates", bool, False):
            raise SplitError(
                f"The client's optimizer has `gradient_accumulation_steps={count}`, which the "
                "server cannot follow: its Keras model has float8 weights or a layer with an "
                "update of its own, or it is of an older release. Give its optimizer that setting "
                "too, or use `micro_batches` and a larger batch.",
                "batch",
            )

    def confirm(self) -> None:
        """Waits until the server has applied every commit."""
        with self._lock:
            while self._unconfirmed:
                self._connection.wait(self._unconfirmed.pop(0))

    def resume(self, position: Position, *, force: bool = False, quiet: bool = False) -> None:
        """Brings the server to the client's step. Unless `quiet`, it warns of what that leaves."""
        self._committed = None
        self._wait(self._send("resume", None, position, force=force), quiet=quiet)

    def end_fit(self) -> None:
        """Tells the server, without waiting for one that may be the reason why `fit` has raised."""
        self.wait_for_commits = True
        if self.is_fitting:
            self.is_fitting = False
            self._send("hello")

    def checkpoint(self) -> None:
        self._wait(self._send("checkpoint"))

    def keep(self, position: Position, file: str) -> None:
        """Has the server keep its half for a file of the client. It waits for no restart."""
        with self._lock:
            self.confirm()
            request = self._send("checkpoint", None, position, file=file)
            self._connection.wait(request, is_patient=False)

    def close(self) -> None:
        """Frees the open steps on the server, and hangs up."""
        with self._lock:
            try:
                if self._open:
                    tickets, self._open = list(self._open), {}
                    self._wait(self._send("hello", discard=tickets))
                self.confirm()
            finally:
                self._connection.close()

    def _message(
        self, rows: Rows, reply_encoding: str | None, tally: Tally | None = None
    ) -> Message:
        header = {"share": rows.share, "training": rows.training, "reply_encoding": reply_encoding}
        message = Message(
            {**header, **rows.fields, "tally": tally and tally.name}, dict(rows.extras)
        )
        message.put_series("activation", rows.activations, self._activation_encoding)
        return message

    def _open_step(
        self,
        op: str,
        message: Message,
        position: Position | None = None,
        parent: int | None = None,
    ) -> Request:
        with self._lock:
            # A step that is never applied (`model.gradients`, an overflow) looks like one that is
            # yet to be, so the oldest make way only when the server would refuse another.
            excess = max(len(self._open) + 1 - self.open_limit(), 0)
            discard = [ticket for ticket in self._open if ticket != parent][:excess]
            request = self._send(op, message, position, discard=discard or None)
            for ticket in discard:
                del self._open[ticket]
            self._open[request.number] = parent
            return request

    def _send(
        self,
        op: str,
        message: Message | None = None,
        position: Position | None = None,
        **fields: Any,
    ) -> Request:
        message = message or Message()
        if position is not None:
            fields.update(Position(*position).fields())
        header = {
            "op": op,
            "party": self._party,
            "fitting": self.is_fitting or None,
            **fields,
            **message.header,
        }
        message.header = {name: value for name, value in header.items() if value is not None}
        with self._lock:
            return self._connection.send(message)

    def _wait(self, request: Request, *, quiet: bool = False) -> Message:
        with self._lock:
            try:
                while self._unconfirmed and self._unconfirmed[0].number < request.number:
                    self._connection.wait(self._unconfirmed.pop(0))
                reply = self._connection.wait(request)
            except SplitError as error:
                if error.code != "unreachable":
                    self._open.pop(request.number, None)
                raise
        if (warning := reply.get("warning", str, None)) and not quiet:
            warnings.warn(warning, stacklevel=2)
        return reply

    def _answer(self, request: Request, series: str | None) -> Answer:
        reply = self._wait(request)
        return Answer(
            tensors=reply.series(series) if series else [],
            loss=reply.get("loss", float, float("nan")),
            metrics=reply.get("metrics", dict, {}),
            ticket=request.number,
            traffic=(request.size, reply.size),
        )


def check_gradients(answer: Answer, shapes: list[tuple[int, ...]]) -> list[np.ndarray]:
    """Returns the answer's gradients, which must have these shapes."""
    found = [gradient.shape for gradient in answer.tensors]
    if found != shapes:
        raise SplitError(f"The server sent gradients of shapes {found} for activations {shapes}.")
    return answer.tensors
