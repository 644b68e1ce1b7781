"""Batches in which each example takes part by its own coin toss (Poisson sampling)."""

import copy
import math
from typing import Any

import keras
import numpy as np

from keras_extgrad.backend.interface import Dealing
from keras_extgrad.batch import replicas
from keras_extgrad.model import tasks
from keras_extgrad.privacy import tickets
from keras_extgrad.privacy.account import Account
from keras_extgrad.privacy.examples import Examples
from keras_extgrad.values import structure
from keras_extgrad.values.types import Nested

# Every batch can be dealt out evenly to 2, 4 or 8 devices.
_MULTIPLE = 8
# A batch outgrows its fixed size with a chance below exp(-_RARITY), which is 1e-20.
_RARITY = 46.1


def steps_in_epoch(examples: int, batch_size: int) -> int:
    return round(examples / batch_size)


class PoissonBatches(keras.utils.PyDataset):
    """Draws a new batch whenever one is asked for, whatever its index.

    Each replica has a share of the examples to itself, so processes need not draw in step. Its
    rows are filled up to one of a few sizes with repeats that have no weight, so that a compiled
    step is traced two or three times and is never empty. For a step of the user's own there is only
    one size: that step may make as many fake examples, whose number must not tell of the real ones.
    It may also treat each row in another way, so the examples lie in random rows among the filling.
    One more example then moves no other.

    Args:
        examples: The inputs, labels and sample weights.
        batch_size: The mean number of examples that are drawn.
        hook: The `DPSGD` that they are for.
    """

    def __init__(self, examples: Examples, batch_size: int, hook: Any) -> None:
        super().__init__()
        if batch_size > examples.count:
            raise ValueError(
                f"`batch_size` is {batch_size}, but there are only {examples.count} examples. Use "
                "at most that many."
            )
        self._examples, self._batch_size, self._hook = examples, int(batch_size), hook
        self._account: Account = hook._account
        self._has_met = self._is_direct = self._scatters = False

    def for_fit(self, hook: Any, model: keras.Model) -> "PoissonBatches | None":
        """If these are of `hook`, the copy whose batches it accounts for. No user may get it."""
        if hook is not self._hook or type(self) is not PoissonBatches:
            return None
        direct = copy.copy(self)
        direct._is_direct, direct._scatters = True, model in hook._settings.steppers
        if (task := getattr(model, "_task", None)) is not None:
            direct._examples = self._examples.preprocessed_by(task)
            tasks.preprocessed.add(direct)
        return direct

    def __len__(self) -> int:
        return steps_in_epoch(self._examples.count, self._batch_size) * self._dealing().stride

    def on_epoch_begin(self) -> None:
        self._hook._expect(self._batch_size)

    def __getitem__(self, index: int) -> Nested:
        if not -(length := len(self)) <= index < length:
            raise IndexError(f"An epoch has {length} batches, so there is no batch {index}.")
        if self.use_multiprocessing:
            raise ValueError(
                "With `use_multiprocessing`, each worker would draw the same batches from its copy "
                "of the secret. Leave it off: `workers` then reads the examples in threads."
            )
        dealing, total = self._dealing(), self._examples.count
        if dealing.processes > 1 and not self._has_met:
            self._meet()
        random = self._account.draw()
        drawn = random.choice(total, random.binomial(total, self._batch_size / total), False)
        shares = [drawn[drawn % dealing.total == replica] for replica in dealing.order]
        room, is_fixed = self._room_for(max(map(len, shares)), dealing.total)
        spare = random.integers(total, size=1)
        rows = [np.resize(share if len(share) else spare, room) for share in shares]
        order = np.arange(room)
        if self._scatters:
            random.shuffle(order[: -tickets.ROWS])
        x, y, weights = self._examples.take(np.concatenate([own[order] for own in rows]))
        for place, replica in enumerate(dealing.order):
            stamp = tickets.stamp(self._account.run, room, replica, dealing.total) + is_fixed
            for array in structure.present(weights):
                own = array[place * room : (place + 1) * room]
                filling = order >= len(shares[place])
                tickets.write(own, filling, stamp, self._is_direct, self._batch_size)
        return x, () if y is None else y, weights  # TensorFlow's datasets cannot carry `None`.

    def _room_for(self, count: int, shares: int) -> tuple[int, bool]:
        """The rows for `count` examples of one replica and a ticket, and whether they are fixed."""
        most, rate = -(-self._examples.count // shares), self._batch_size / self._examples.count
        mean, variance = most * rate, most * rate * (1 - rate)
        if self._hook._settings.steppers:
            # Bernstein's inequality.
            excess = _RARITY / 3 + math.sqrt(_RARITY**2 / 9 + 2 * _RARITY * variance)
            if count <= (bound := min(most, math.ceil(mean + excess))):
                return _rounded_up(bound + tickets.ROWS - 1), True
        # About 1, 3, 5, ... standard deviations above the mean.
        size, stride = _rounded_up(mean + math.sqrt(variance)), _rounded_up(2 * math.sqrt(variance))
        return size + stride * max(0, -((size - count - tickets.ROWS) // stride)), False

    def _model(self) -> keras.Model | None:
        return next(iter(self._hook._settings.models), None)

    def _dealing(self) -> Dealing:
        return replicas.dealing(self._model())

    def _meet(self) -> None:
        """Gives all processes the first one's secret, and checks that they have the same data."""
        data = [self._examples.count, self._batch_size, self._examples.checksum()]
        found = replicas.from_processes(self._model(), [*data, *self._account.identity()])
        if any(numbers[:3] != data for numbers in found):
            raise ValueError(
                "The processes have given `batches` different data: their numbers of examples, "
                f"batch sizes and checksums are {[numbers[:3] for numbers in found]}. Give each "
                "all the examples, in the same order. Each draws from a share of its own."
            )
        self._account.join(found[0][3:])
        self._has_met = True


def _rounded_up(size: float) -> int:
    return _MULTIPLE * (int(size) // _MULTIPLE + 1)
