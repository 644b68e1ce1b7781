"""A hook's secret, and the list of the steps that it has run."""

import secrets
import threading
import weakref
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
        fits: The number of calls of `fit` on the hook's batches that are running.
        traced: For a model, why a step that it has traced on other data would not be private.
    """

    steps: Any = None

    def __init__(self, secret: int) -> None:
        self._take(secret, 1 + secrets.randbits(48))
        self.examples, self.batches, self.is_shared = 0, 0, False
        self.fits, self.traced = 0, weakref.WeakKeyDictionary[keras.Model, str]()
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

    def draw(self) -> np.random.Generator:
        """The generator of a new batch."""
        with self._lock:
            serial = self.batches = self.batches + 1
        return np.random.default_rng(np.random.SeedSequence(self._secret, spawn_key=[serial]))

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

    @property
    def variables(self) -> list[keras.Variable]:
        return [] if self.steps is None else [self.steps, self._kinds]

    def note(self, use: Tensor, multiplier: Tensor) -> None:
        """Counts a step. It is listed too if it has used one batch once, straight from `fit`.

        Args:
            use: Starts with how often it has used a batch, its `is_direct` and its mean size.
            multiplier: That of its noise.
        """
        xp, use, multiplier, kinds = numerics.of(use, multiplier, self._kinds.value)
        size, multiplier = use[2], xp.abs(multiplier)
        is_listed = (use[0] == 1) & (use[1] == 1) & xp.isfinite(multiplier)

        sizes, levels, least, steps = (kinds[row] for row in range(4))
        level, places = xp.floor(xp.log(multiplier + 1e-30) / _WIDTH), xp.arange(_KINDS)
        fits = ((sizes == size) & (levels == level)) | (steps == 0)
        is_kind = is_listed & (places == xp.min(xp.where(fits, places, _KINDS)))
        least = xp.where((steps > 0) & (least < multiplier), least, multiplier)
        zeros = xp.zeros_like(steps)
        listed = xp.stack([zeros + size, zeros + level, least, steps + 1])
        with backend.devices.for_seeds():
            self._kinds.assign(xp.where(is_kind, listed, kinds))
            self.steps.assign(self.steps.value + 1)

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
                f"{total - listed} of its {total} steps did not use a batch that `fit` drew from "
                "the hook's `batches`, once and as it was clipped. Pass `fit` that very object, "
                "without a wrapper, and take no step by hand."
            )
        return self._doubt or None

    def refuse(self, reason: str) -> None:
        """Makes `doubt` give a reason from now on. The first one stays."""
        self._doubt = self._doubt or reason

    def refuse_step(self, model: keras.Model, reason: str) -> None:
        """Like `refuse`. A trace for other data does no harm until a `fit` may use it again."""
        if self.fits:
            self.refuse(reason)
        else:
            self.traced.setdefault(model, reason)

    def load(self, runs: dict[int, list[Entry]], unlisted: int, batches: int, reason: str) -> None:
        """Adds what a file knows and this account does not. `reason` explains `unlisted`."""
        self.build()
        total, known = self.total(), self.runs()
        for run, entries in runs.items():
            if run != self.run and (news := _steps(entries) - _steps(known.get(run, []))) > 0:
                self._loaded[run], total = entries, total + news
        if unlisted:
            self.refuse(reason or "it has loaded the weights of a run whose privacy was not known.")
        self.steps.assign(max(total, unlisted + sum(map(_steps, runs.values()))))
        self.batches = max(self.batches, batches)


def _steps(entries: Any) -> int:
    return sum(entry.steps for entry in entries)
