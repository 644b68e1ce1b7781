"""Which clients are inside `fit`, so that no copy of one takes the server away from it."""

import time
import weakref

from keras_extgrad.split.errors import SplitError
from keras_extgrad.split.server.sessions import Session

# A `fit` that has raised, or was killed, does not wait for the server to hear of it.
_NOTICE_SECONDS = 1.0


class Fits:
    """A `fit` is live while its session is connected, and its last request had `fitting`."""

    def __init__(self) -> None:
        self._sessions = weakref.WeakValueDictionary[str, Session]()

    def note(self, client: str, session: Session) -> None:
        self._sessions[client], session.is_fitting = session, True

    def wait(self, client: str, session: Session) -> None:
        """Gives the end of another session's `fit` a moment to arrive."""
        deadline = time.monotonic() + _NOTICE_SECONDS
        while self._is_taken(client, session) and time.monotonic() < deadline:
            time.sleep(0.01)

    def check(self, client: str, session: Session) -> None:
        if self._is_taken(client, session):
            raise SplitError(
                f"Another copy of client {client!r} is in the middle of `fit`, so the server stays "
                "where it is. Wait for that to end, or stop it. To look at this copy meanwhile, "
                "start a second server on a copy of the `checkpoint_dir`.",
                "steps",
            )

    def _is_taken(self, client: str, session: Session) -> bool:
        other = self._sessions.get(client)
        return (
            other is not None and other is not session and other.is_fitting and bool(other.streams)
        )
