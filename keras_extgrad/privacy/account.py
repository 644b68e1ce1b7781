"""A hook's secret, and the list of the steps that it has run."""

import secrets
import threading
from typing import Any

import keras
import numpy as np

from keras_extgrad import backend
from keras_extgrad.compat import keras as private
from keras_extgrad.privacy import numerics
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

    def note(self, use: Tensor, multiplier: Tensor) -> None:
        """Counts a step. It is listed too if it has used one batch once, and that batch is new.

        Args:
            use: Starts with how often it has used a batch, and the batch's serial and mean size.
            multiplier: That of its noise.
        """
        xp, use, multiplier, kinds, used = numerics.of(
            use, multiplier, self._kinds.value, self._used.value
        )
        serial, size, multiplier = use[1], use[2], xp.abs(multiplier)
        is_slot = xp.arange(_WINDOW, dtype="float32") == serial % _WINDOW
        is_new = (use[0] == 1) & xp.isfinite(multiplier) & xp.all(~is_slot | (used < serial))

        sizes, levels, least, steps = (kinds[row] for row in range(4))
        level, places = xp.floor(xp.log(multiplier + 1e-30) / _WIDTH), xp.arange(_KINDS)
        fits = ((sizes == size) & (levels == level)) | (steps == 0)
        is_kind = is_new & (places == xp.min(xp.where(fits, places, _KINDS)))
        least = xp.where((steps > 0) & (least < multiplier), least, multiplier)
        zeros = xp.zeros_like(steps)
        listed = xp.stack([zeros + size, zeros + level, least, steps + 1])
        with backend.devices.for_seeds():
            self._used.assign(xp.where(is_slot & is_new, serial, used))
            self._kinds.assign(xp.where(is_kind, listed, kinds))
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
