"""Where the parties of a vertical split wait for each other."""

import threading
from collections.abc import Callable, Sequence
from concurrent import futures
from typing import Any

from keras_extgrad.split.errors import SplitError


class Rendezvous:
    """Collects one request from each party, and answers them together."""

    def __init__(self, parties: Sequence[str], timeout: float) -> None:
        self._parties = parties
        self._timeout = timeout
        self._lock = threading.Lock()
        self._waiting: dict[str, tuple[str, Any, futures.Future]] = {}
        self.closed = False

    def meet(self, party: str, op: str, request: Any, answer: Callable[[list], list]) -> Any:
        """Returns this party's item of `answer(requests)`, both lists in the parties' order."""
        reply: futures.Future = futures.Future()
        with self._lock:
            if party in self._waiting:
                message = f"Another client took the place of party {party!r}. Run each party once."
                self._refuse([party], SplitError(message, "unaligned"))
            self._waiting[party] = (op, request, reply)
            if self.closed:
                self._dismiss()
            elif len(self._waiting) == len(self._parties):
                self._settle(answer)
        if not futures.wait([reply], self._timeout).done:
            with self._lock:
                if not reply.done():
                    self._give_up()
        return reply.result()

    def close(self) -> None:
        """Sends away whoever waits, now or later."""
        with self._lock:
            self.closed = True
            self._dismiss()

    def _settle(self, answer: Callable[[list], list]) -> None:
        ops = {party: self._waiting[party][0] for party in self._parties}
        if len(set(ops.values())) > 1:
            # A commit that meets the next step has been left behind, and that step can wait.
            late = [party for party, op in ops.items() if op == "commit"]
            error = SplitError(
                f"The parties ask for different things: {ops}. All must run the same `fit`, "
                "`evaluate` and `predict` calls, on as many batches.",
                "unaligned",
            )
            self._refuse(late or list(ops), error)
            return
        try:
            replies = answer([self._waiting[party][1] for party in self._parties])
        except Exception as error:
            self._refuse(list(ops), error)
            return
        for party, reply in zip(self._parties, replies, strict=True):
            self._waiting.pop(party)[2].set_result(reply)

    def _give_up(self) -> None:
        missing = [party for party in self._parties if party not in self._waiting]
        message = (
            f"The parties {missing} sent nothing within Limits.join_seconds ({self._timeout:g}). "
            "Run all the parties at the same time. As threads of one TensorFlow process, they need "
            "the environment variable TF_NUM_INTEROP_THREADS to be more than their number."
        )
        self._refuse(list(self._waiting), SplitError(message, "party_missing"))

    def _dismiss(self) -> None:
        self._refuse(list(self._waiting), SplitError("The server is stopping.", "unreachable"))

    def _refuse(self, parties: list[str], error: Exception) -> None:
        for party in parties:
            self._waiting.pop(party)[2].set_exception(error)
