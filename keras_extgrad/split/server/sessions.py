"""What the server remembers of each connected client: its open steps and unconfirmed replies."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from keras_extgrad.split.errors import SplitError
from keras_extgrad.split.limits import Limits
from keras_extgrad.split.server.tallies import Pass
from keras_extgrad.split.server.top import Batch, Result


@dataclass
class OpenStep:
    """A pass that was computed and not yet applied.

    Attributes:
        update: What `Top.apply` takes, once the backward pass has run.
        backward: The backward pass of a `forward` request.
        output_shape: The shape of the gradient that `backward` takes.
        parent: The ticket of the `forward` request that a `backward` request followed.
        scores: What its commit adds to the client's metrics.
        part: Its `Result.part`.
        call: Which call of the cut in the client's forward pass it is.
    """

    update: Any = None
    loss: float | None = None
    backward: Callable[..., Result] | None = None
    output_shape: tuple[int, ...] = ()
    parent: int | None = None
    scores: Pass | None = None
    part: Batch | None = None
    call: int = 0
    opened: float = field(default_factory=time.monotonic)


class Session:
    """One client's numbered requests, which may arrive over several connections."""

    def __init__(self, limits: Limits) -> None:
        self.lock = threading.Lock()
        self.steps: dict[int, OpenStep] = {}
        self.streams: list[Callable[[], object]] = []  # For each connection, what ends it.
        self.active = time.monotonic()
        self.mid_step = False
        self.is_fitting = False
        self._limits = limits
        self._replies: dict[int, bytes] = {}
        self._next = 0

    def answer_once(self, number: int, oldest: int, answer: Callable[[], bytes]) -> bytes | None:
        """Returns the reply to request `number`, which is computed only the first time.

        Args:
            number: The request's number.
            oldest: The client has its replies to all requests before this one.
            answer: Carries the request out.

        Returns:
            The reply, or None for a stray copy of a request whose reply the client has had.
        """
        with self.lock:
            self._next = max(self._next, oldest)
            self._replies = {n: reply for n, reply in self._replies.items() if n >= oldest}
            if number > self._next:
                raise SplitError(
                    f"Request {number} came before request {self._next}.", "unreachable"
                )
            if number == self._next:
                if len(self._replies) > 2 * self._limits.open_steps:
                    raise SplitError(
                        f"{len(self._replies)} replies are unconfirmed, more than twice "
                        f"Limits.open_steps ({self._limits.open_steps}). Wait for them first.",
                        "limit",
                    )
                self._replies[number] = answer()
                self._next += 1
            self.active = time.monotonic()
            return self._replies.get(number)

    def check_room(self) -> None:
        """Raises if one more open step would be too many."""
        if len(self.steps) >= self._limits.open_steps:
            raise SplitError(
                f"This client has {len(self.steps)} open steps, and Limits.open_steps is "
                f"{self._limits.open_steps}. Commit or discard some, or raise the limit.",
                "limit",
            )

    def step(self, ticket: int) -> OpenStep:
        """Returns an open step."""
        if ticket not in self.steps:
            raise SplitError(
                "The server no longer holds this step. It was applied already, or was open for "
                f"longer than Limits.idle_seconds ({self._limits.idle_seconds:g}), or more than "
                f"Limits.open_steps ({self._limits.open_steps}) were opened since, or the server "
                "restarted.",
                "expired",
            )
        return self.steps[ticket]


class Sessions:
    """The sessions by name, bounded in number and in age."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._lock = threading.Lock()
        self._sessions: dict[str, Session] = {}

    def all(self) -> list[Session]:
        with self._lock:
            return list(self._sessions.values())

    def attach(self, name: str, hang_up: Callable[[], object]) -> Session:
        """Adds a connection to a session, which starts if it is new."""
        with self._lock:
            if name not in self._sessions:
                self._make_room()
                self._sessions[name] = Session(self._limits)
            session = self._sessions[name]
            session.streams.append(hang_up)
            session.active = time.monotonic()
            return session

    def detach(self, session: Session, hang_up: Callable[[], object]) -> None:
        """Removes a connection. The session stays, because its client may be about to retry."""
        with self._lock:
            session.streams.remove(hang_up)

    def expire(self) -> None:
        """Frees the steps and sessions that have been left for too long."""
        limit = time.monotonic() - self._limits.idle_seconds
        with self._lock:
            for name, session in list(self._sessions.items()):
                if not session.lock.acquire(blocking=False):
                    continue
                session.steps = {
                    n: step for n, step in session.steps.items() if step.opened > limit
                }
                if session.active < limit:
                    del self._sessions[name]
                    for hang_up in session.streams:
                        hang_up()
                session.lock.release()

    def _make_room(self) -> None:
        if len(self._sessions) < self._limits.clients:
            return
        gone = [
            (bool(s.steps), s.active, name) for name, s in self._sessions.items() if not s.streams
        ]
        if not gone:
            raise SplitError(
                f"{len(self._sessions)} clients are connected, and Limits.clients is "
                f"{self._limits.clients}. Try later, or raise the limit.",
                "limit",
            )
        del self._sessions[min(gone)[-1]]
