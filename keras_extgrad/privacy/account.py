"""A hook's secret, and the list of the steps that it has run."""

import secrets
import threading
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_extgrad import backend, private
from keras_extgrad.privacy.accounting import Entry
from keras_extgrad.values.types import Tensor

# The kinds of step that one hook can tell apart.
_KINDS = 4096
# Multipliers within this fraction of each other are of one kind, and count as the least of them.
_WIDTH = 0.002
# How far out of their order batches may be used.
_WINDOW = 1024


class Account:
    """What DP-SGD has run, as the steps themselves have noted it. Keras does not track it.

    Its variables are no weights, since putting earlier weights back returns no privacy. Each hook
    object is a run with a random number. A file has the entries of each run that led to it, so
    loading adds the runs that are new, and counts none twice.

    Attributes:
        run: The number of this run.
        key: Decides the noise, together with `steps`.
        steps: Counts every step that has drawn noise, in this run and in the loaded ones.
        examples: The size of the dataset, or 0 while it is not known.
        batches: The number of batches that were drawn.
        is_shared: Whether several processes have agreed on the secret.
    """

    steps: Any = None

    def __init__(self, secret: int) -> None:
        self._take(secret, 1 + secrets.randbits(48))
        self.examples, self.batches, self.is_shared = 0, 0, False
        self._loaded: dict[int, list[Entry]] = {}
        self._most_steps, self._doubt = 0, ""
        self._lock = threading.Lock()

    def _take(self, secret: int, run: int) -> None:
        self._secret, self.run = secret, run
        self.key = np.random.SeedSequence(secret, spawn_key=[0]).generate_state(4)

    def identity(self) -> list[int]:
        """What another process needs to `join` this run."""
        return [self.run, *(self._secret >> shift & 0xFFFFFFFF for shift in range(0, 128, 32))]

    def join(self, identity: list[int]) -> None:
        run, *words = identity
        self._take(sum(word << 32 * place for place, word in enumerate(words)), run)
        self.is_shared = True

    def draw(self) -> tuple[int, np.random.Generator]:
        """The serial of a new batch, and its generator."""
        with self._lock:
            serial = self.batches = self.batches + 1
        return serial, np.random.default_rng(
            np.random.SeedSequence(self._secret, spawn_key=[serial])
        )

    # In a step

    def build(self) -> None:
        if self.steps is not None:
            return
        options = {"trainable": False, "autocast": False, "aggregation": "only_first_replica"}
        with private.isolated(), backend.devices.for_seeds():
            # "int" is int64 on TensorFlow, which keeps an int32 variable off the GPU.
            self.steps = keras.Variable("zeros", (), "int", name="steps", **options)
            # A column for each kind: batch size, level of noise, least multiplier and steps.
            self._kinds = keras.Variable("zeros", (4, _KINDS), "float32", name="kinds", **options)
            # The highest serial that has been used, for each remainder of a serial.
            self._used = keras.Variable("zeros", (_WINDOW,), "float32", name="serials", **options)

    @property
    def variables(self) -> list[keras.Variable]:
        return [] if self.steps is None else [self.steps, self._kinds, self._used]

    def note(self, is_sound: Tensor, serial: Tensor, size: Tensor, multiplier: Tensor) -> None:
        """Counts a step. It is also listed if it `is_sound` and its batch has not been used."""
        with backend.devices.for_seeds():
            is_sound, serial, size, multiplier = map(
                backend.values.here, (is_sound, serial, size, multiplier)
            )
            kinds, used = self._kinds.value, self._used.value
            slot = ops.cast(ops.where(is_sound, serial, 0), "int32") % _WINDOW
            last = ops.take(used, slot)
            is_new = is_sound & (serial > last)
            self._used.assign(ops.slice_update(used, [slot], ops.where(is_new, serial, last)[None]))

            level = ops.floor(ops.log(multiplier + 1e-30) / _WIDTH)
            fits = ((kinds[0] == size) & (kinds[1] == level)) | (kinds[3] == 0)
            place = ops.argmax(ops.cast(fits, "int32"))
            old = ops.take(kinds, place, axis=1)
            least = ops.where((old[3] > 0) & (old[2] < multiplier), old[2], multiplier)
            new = ops.where(
                is_new & ops.any(fits), ops.stack([size, level, least, old[3] + 1]), old
            )
            self._kinds.assign(
                ops.slice_update(kinds, [ops.zeros_like(place), place], new[:, None])
            )
            backend.training.count(self.steps)

    # On the host

    def runs(self) -> dict[int, list[Entry]]:
        """The steps that are listed, by the run that took them."""
        columns = [] if self.steps is None else self._kinds.numpy().T
        # The shortest decimal of a float32 is the number that the user has written.
        own = [
            Entry(int(size) / self.examples, float(str(least)), int(steps))
            for size, _, least, steps in (column for column in columns if column[3])
        ]
        return {**self._loaded, self.run: own}

    def entries(self) -> tuple[Entry, ...]:
        return tuple(entry for entries in self.runs().values() for entry in entries)

    def total(self) -> int:
        """The number of steps, listed or not."""
        total = 0 if self.steps is None else int(self.steps.numpy())
        if total < self._most_steps:
            self._doubt = f"its variables were put back from step {self._most_steps} to {total}."
            self.steps.assign(self._most_steps)  # The noise of those steps must not come again.
        self._most_steps = max(total, self._most_steps)
        return self._most_steps

    def doubt(self) -> str | None:
        """Why the list may not be all that was run."""
        total, listed = self.total(), _steps(self.entries())
        if total != listed and not self._doubt:
            return (
                f"{total - listed} of its {total} steps did not use a new batch of its own "
                "`batches`, whole and once."
            )
        return self._doubt or None

    def load(self, runs: dict[int, list[Entry]], unlisted: int, batches: int) -> None:
        """Adds what a file knows and this account does not."""
        self.build()
        total, known = self.total(), self.runs()
        for run, entries in runs.items():
            if run != self.run and (news := _steps(entries) - _steps(known.get(run, []))) > 0:
                self._loaded[run], total = entries, total + news
        if unlisted:
            self._doubt = "it has loaded the weights of a run whose privacy was not known."
        self.steps.assign(max(total, unlisted + sum(map(_steps, runs.values()))))
        self.batches = max(self.batches, batches)


def _steps(entries: Any) -> int:
    return sum(entry.steps for entry in entries)
