"""Follows a client whose optimizer has `gradient_accumulation_steps`."""

from typing import Any, NamedTuple


class Turn(NamedTuple):
    """A batch's place, from 0, among the `batches` whose mean gradient makes one step."""

    client: str
    place: int = 0
    batches: int = 1


class Accumulator:
    """Holds gradients back until their client's optimizer steps.

    Attributes:
        sums: For each client that is between two steps, the sum so far of each weight's gradients.
    """

    def __init__(self) -> None:
        self.sums: dict[str, dict[Any, Any]] = {}

    def add(self, turn: Turn, gradients: dict[Any, Any]) -> dict[Any, Any] | None:
        """Returns the gradients to apply now, if any."""
        held = self.sums.pop(turn.client, {})
        if turn.batches == 1:
            return gradients
        held = held if turn.place else {}  # The client may have got a new optimizer.
        sums = held | {key: held[key] + g if key in held else g for key, g in gradients.items()}
        if turn.place == turn.batches - 1:
            return {key: total / turn.batches for key, total in sums.items()}
        self.sums[turn.client] = sums
        return None
