"""Where a client stands in its training."""

from typing import Any, NamedTuple


class Position(NamedTuple):
    """It is a part of the client's weights, and of each of the server's checkpoints.

    Attributes:
        client: The client's name.
        step: The number of steps that it has committed.
        history: A random number that the last of those drew, and that tells two runs apart. It is
            0 if unknown, as in the files and the requests of a release that had none.
    """

    client: str
    step: int
    history: int = 0

    def matches(self, other: "Position") -> bool:
        is_unknown = not (self.history and other.history)
        return self[:2] == other[:2] and (is_unknown or self.history == other.history)

    def fields(self) -> dict[str, Any]:
        """As a request has it."""
        return {"client": self.client, "step": self.step, "history": self.history or None}
