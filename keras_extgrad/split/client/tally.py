"""The client's view of the metrics that a server adds up for it."""

import math
import secrets
import warnings
from collections.abc import Sequence

from keras_extgrad.split.wire import Message


class Tally:
    """Stands for the passes of training, or of evaluation, since the metrics were reset.

    Attributes:
        name: What requests call it.
        values: The metrics over those passes, as the server has last given them.
    """

    def __init__(self) -> None:
        self.name = secrets.token_hex(4)
        self.values: dict[str, float] = {}
        self._passes, self._share = 0, 0.0
        self._forecast: tuple[int, Message] | None = None

    def note_step(self, ticket: int, reply: Message) -> None:
        """Keeps what a step's reply says that the metrics will be once the step is committed."""
        self._forecast = ticket, Message(reply.header)

    def forecast(self, tickets: Sequence[int]) -> Message | None:
        """The reply that has foretold the metrics after this commit, which then need not wait."""
        if self._forecast is None or list(tickets) != [self._forecast[0]]:
            return None
        reply = self._forecast[1]
        return reply if reply.get("passes", int, 0) == self._passes + 1 else None

    def add(self, passes: int, reply: Message) -> None:
        """Takes the reply that covers so many more passes."""
        self._passes += passes
        self.values = reply.get("metrics", dict, {})
        if reply.get("passes", int, 0) < self._passes:
            self.values = dict.fromkeys(self.values, math.nan)
            warnings.warn(
                "The server's metrics lack earlier batches, so they are NaN until they are reset. "
                "A server keeps them through a restart if it has a `checkpoint_dir` and is not "
                "killed. Both sides need the same release of keras_extgrad.",
                stacklevel=2,
            )

    def completes_batch(self, share: float) -> bool:
        """Whether a pass with this share of its batch is the last of the replicas'."""
        self._share += share
        if is_last := self._share > 1 - 1e-6:
            self._share = 0.0
        return is_last
