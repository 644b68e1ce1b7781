"""Keeps results for as long as the Python state from which they came stays the same."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

from keras_extgrad.values import structure
from keras_extgrad.watch.snapshots import Place, Snapshot
from keras_extgrad.watch.walk import snapshot

# Enough for a loop that freezes one network and then the other.
CAPACITY = 8


@dataclasses.dataclass(eq=False)
class Entry:
    """One state, the results that hold for it, and the number of times that it was looked up."""

    snapshot: Snapshot
    results: dict[Any, Any] = dataclasses.field(default_factory=dict)
    uses: int = 0


class Cache:
    """The states that one model or hook has lately been in. Keras neither tracks nor saves it."""

    def __init__(self) -> None:
        self._entries: list[Entry] = []  # The latest first.
        # The places that the code changes itself, and what it has last left in each.
        self._own: dict[Place, Any] = {}

    def clear(self) -> None:
        self._entries = []

    def find(self, objects: list[Any]) -> Entry:
        """The entry for the present state of `objects`, which may be a new one."""
        known = [entry for entry in self._entries if entry.snapshot.has_roots(objects)]
        found = next((entry for entry in known if entry.snapshot.is_current()), None)
        if found is None:
            now = snapshot(objects)
            found = next((e for e in known if self._agree(e.snapshot, now)), Entry(now))
            found.snapshot = now
        self._entries = [found, *(e for e in self._entries if e is not found)][:CAPACITY]
        found.uses += 1
        return found

    def snapshot(self, objects: list[Any]) -> Snapshot:
        """The present state of `objects`. That is quick if it is a known one."""
        return self.find(objects).snapshot

    @contextlib.contextmanager
    def running(self, objects: list[Any]) -> Iterator[None]:
        """Learns which places the code inside changes itself, as a counter of calls does."""
        before = self.snapshot(objects)
        yield
        self.learn(before)

    def learn(self, before: Snapshot) -> Snapshot:
        """Takes all changes since `before` for the code's own, and returns the present state."""
        if before.is_current():
            return before
        now = snapshot(before.roots)
        self._own.update({place: now.values.get(place) for place in before.changes(now)})
        return now

    def change(self, then: Snapshot, now: Snapshot) -> str | None:
        """Names something that differs between two snapshots, and that the code never changes."""
        if not then.has_roots(now.roots):
            return "the set of layers, weights and hooks"
        places = (place for place in then.changes(now) if place not in self._own)
        return min(map(then.describe, places), default=None)

    def _agree(self, then: Snapshot, now: Snapshot) -> bool:
        return all(self._is_harmless(place, then, now) for place in then.changes(now))

    def _is_harmless(self, place: Place, then: Snapshot, now: Snapshot) -> bool:
        """Whether the code has made this change itself, and its next run does not depend on it."""
        if place not in self._own:
            return False
        if place not in then.read and place not in now.read:
            return True
        # A layer may leave a tensor in an attribute, for the loss of the same pass.
        old, new = then.values.get(place), now.values.get(place)
        is_left = new is self._own[place] and structure.is_tensor(new)
        return is_left and (old is None or structure.is_tensor(old))
