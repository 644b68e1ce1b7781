"""Carries what hooks log into Keras's logs."""

import abc
import itertools
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_extgrad import backend
from keras_extgrad.compat import keras as private
from keras_extgrad.protocol.ledger import Latest, Refusal
from keras_extgrad.values.types import Tensor

SKIPPED = "skipped_steps"

# Starts the label of a check that has failed where nothing could raise. The rest is its message.
FAILED = "failed: "
_REFUSED = f"{FAILED}refused: "


def failure(message: str) -> str:
    """The label under which a failed check is counted."""
    return (_REFUSED if isinstance(message, Refusal) else FAILED) + message


def warn_of_skips(totals: Iterable[tuple[str, Any]]) -> None:
    """Takes labels with their sums. Names the first fault, which may be the others' cause."""
    for label, total in totals:
        if label.startswith(_REFUSED) and total:
            raise ValueError(label.removeprefix(_REFUSED))
        if label.startswith(FAILED) and total:
            warnings.warn(
                f"{total:.0f} training steps were skipped, since a step that XLA has compiled "
                f"cannot raise this error: {label.removeprefix(FAILED)}",
                stacklevel=2,
            )
            return


def stacked(entries: dict[Any, Any], is_void: Tensor | None) -> Tensor:
    """The sums and the weights of "log" entries. If the step `is_void`, only finite ones count."""
    parts = []
    for is_single, group in itertools.groupby(entries.items(), lambda e: isinstance(e[0][1], str)):
        pairs = [pair for _, pair in group]
        if is_single:
            parts.append(ops.stack([ops.stack(column) for column in zip(*pairs, strict=True)]))
        else:
            parts += [ops.stack([sums, ops.broadcast_to(w, sums.shape)]) for sums, w in pairs]
    both = parts[0] if len(parts) == 1 else ops.concatenate(parts, axis=1)
    if is_void is None:
        return both
    return ops.where(ops.logical_and(is_void, ops.logical_not(ops.isfinite(both[0]))), 0, both)


def labels(keys: Iterable[Any]) -> list[str]:
    """The label of each column that `stacked` gives for entries with these keys."""
    return [one for _, label, _ in keys for one in ([label] if isinstance(label, str) else label)]


def means(columns: list[str], sums: Tensor) -> dict[str, Tensor]:
    """Each label's mean, given the weighted sums of all `columns` and below those their weights."""
    distinct = {label: place for place, label in enumerate(dict.fromkeys(columns))}
    if len(distinct) < len(columns):
        places = ops.convert_to_tensor([distinct[label] for label in columns])
        sums = ops.transpose(ops.segment_sum(ops.transpose(sums), places, len(distinct)))
    totals, weights = ops.unstack(sums)
    found = dict(zip(distinct, ops.unstack(ops.divide_no_nan(totals, weights)), strict=True))
    if SKIPPED in found:
        found[SKIPPED] = totals[distinct[SKIPPED]]
    return {label: mean for label, mean in found.items() if FAILED not in label}


def numbers(columns: list[str], sums: np.ndarray) -> dict[str, float]:
    """`means` outside a step, of the labels that have been logged with any weight."""
    logged = set(itertools.compress(columns, sums[1]))
    found = means(columns, ops.convert_to_tensor(sums, "float32"))
    return {label: float(mean) for label, mean in found.items() if label in logged}


class Logs(abc.ABC):
    """Sums up what some hooks log.

    Attributes:
        phase: That of the step in progress: "train" or "test".
        quiet: The labels that a progress bar is to leave out.
    """

    def __init__(self) -> None:
        self.phase, self.quiet, self._owners = "train", set[str](), dict[str, int]()

    @abc.abstractmethod
    def add(self, entries: dict[Any, Any], is_void: Tensor | None = None) -> None:
        """Takes the "log" entries of a ledger. If the step `is_void`, only finite ones count."""

    def enrol(self, keys: Iterable[Any]) -> None:
        """Notes who logs under each new key, and whether the progress bar is to leave it out."""
        for key in keys:
            owner, _, progress = key
            for label in labels([key]):
                if self._owners.setdefault(label, owner) != owner:
                    raise ValueError(f"Two hooks log '{label}'. Give each its own `name`.")
                if not progress:
                    self.quiet.update((label, f"val_{label}"))


class MetricLogs(Logs):
    """Keeps the sums in a metric, whose variables Keras carries through a compiled step.

    Values that are logged together share a variable, so that hundreds cost about as much as one.
    Only those of the present `phase` are reported: `evaluate` has no gradients to log.

    Attributes:
        metric: What the model lists among its metrics, once there are `groups`.
    """

    def __init__(self) -> None:
        super().__init__()
        self.groups: dict[tuple[str, tuple[Any, ...]], keras.Variable] = {}
        self.metric = _Metric(self)

    def add(self, entries: dict[Any, Any], is_void: Tensor | None = None) -> None:
        for replaces in (False, True):
            if own := {k: v for k, v in entries.items() if isinstance(k[1], Latest) == replaces}:
                key = (self.phase, tuple(own))
                if key not in self.groups:
                    self._add_group(key)
                group = self.groups[key]
                (group.assign if replaces else group.assign_add)(stacked(own, is_void))

    def _add_group(self, key: tuple[str, tuple[Any, ...]]) -> None:
        self.enrol(key[1])
        with backend.compiler.outside_trace(), private.isolated():
            name, shape = f"group_{len(self.groups)}", (2, len(labels(key[1])))
            # Every replica's copy gets the whole batch's values.
            self.groups[key] = self.metric.add_variable(
                shape, "zeros", "float32", aggregation="only_first_replica", name=name
            )

    def means(self, phase: str) -> dict[str, Tensor]:
        groups = [(keys, v.value) for (own, keys), v in self.groups.items() if own == phase]
        if not groups:
            return {}
        sums = [value for _, value in groups]
        sums = sums[0] if len(sums) == 1 else ops.concatenate(sums, axis=1)
        return means(labels(key for keys, _ in groups for key in keys), sums)

    def warn_of_skips(self) -> None:
        for (_, keys), variable in self.groups.items():
            if any(label.startswith(FAILED) for label in labels(keys)):
                warn_of_skips(zip(labels(keys), variable.numpy()[0], strict=True))


class _Metric(keras.metrics.Metric):
    def __init__(self, logs: MetricLogs) -> None:
        super().__init__(name="hook_logs", dtype="float32")
        self._logs = logs

    def update_state(self, *_: Any, **__: Any) -> None:
        """A step of a user's may update all of a model's metrics. The hooks feed this one."""

    def result(self) -> dict[str, Tensor]:
        return self._logs.means(self._logs.phase)


class QuietProgbar(keras.callbacks.ProgbarLogger):
    """Keras's progress bar, less the values that were logged with `progress=False`."""

    async_safe = True

    def __init__(self) -> None:
        super().__init__()
        self.quiet: list[Callable[[str], bool]] = []

    def _shown(self, logs: dict[str, Any] | None) -> dict[str, Any]:
        return {k: v for k, v in (logs or {}).items() if not any(f(k) for f in self.quiet)}

    def on_train_batch_end(self, batch: int, logs: dict[str, Any] | None = None) -> None:
        super().on_train_batch_end(batch, self._shown(logs))

    def on_epoch_end(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        super().on_epoch_end(epoch, self._shown(logs))


def with_callbacks(options: dict[str, Any], own: list[Any], quiet: Callable[[str], bool]) -> None:
    """Adds `own` callbacks to the arguments of `fit`, and keeps `quiet` keys off its bar."""
    given = options.get("callbacks")
    if isinstance(given, keras.callbacks.CallbackList):
        if not own:
            return
        given = given.callbacks
    given = keras.tree.flatten(given) if given else []
    has_bar = any(isinstance(callback, keras.callbacks.ProgbarLogger) for callback in given)
    given += [] if options.get("verbose") == 0 or has_bar else [QuietProgbar()]
    for bar in given:
        if isinstance(bar, QuietProgbar):
            bar.quiet.append(quiet)
    options["callbacks"] = sorted([*own, *given], key=lambda c: getattr(c, "runs_last", False))
