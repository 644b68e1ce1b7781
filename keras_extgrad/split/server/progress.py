"""The server's running figures, for its log."""

import logging
import math
import time
from collections import deque

import numpy as np

from keras_extgrad.split.errors import SplitError
from keras_extgrad.split.privacy import direction_leak, norm_leak

logger = logging.getLogger("keras_extgrad.split")

_WINDOW = 100


class Progress:
    """Logs a line every `log_every` steps, and measures label leaks if asked to."""

    def __init__(self, log_every: int, measure_leaks: bool) -> None:
        self._log_every = log_every
        self._measure_leaks = measure_leaks
        self._losses: deque[float] = deque(maxlen=log_every)
        self._leaks: deque[tuple[float, float]] = deque(maxlen=_WINDOW)
        self._since, self._steps = time.monotonic(), 0

    def leaks(self) -> dict[str, float]:
        """The mean AUC of each measure over the latest batches that had both classes."""
        latest = list(self._leaks)
        means = np.mean(latest, axis=0).tolist() if latest else [math.nan] * 2
        return dict(zip(("norm", "direction"), means, strict=True))

    def gradient(self, clean: np.ndarray, sent: np.ndarray, labels: np.ndarray | None) -> None:
        """Notes a gradient on its way to a client, and what it was before any noise."""
        if not self._measure_leaks or labels is None:
            return
        try:
            by_norm = norm_leak(sent, labels)
        except ValueError as error:
            raise SplitError(
                "The server has `measure_leaks=True`, which needs one label, 0 or 1, for each row."
            ) from error
        # The attacker is granted one true positive gradient, whose own row is not scored.
        known = labels.argmax()
        if len(labels) > 2:
            others = np.delete(sent, known, 0), np.delete(labels, known)
            by_direction = direction_leak(*others, reference=clean[known])
            if not math.isnan(by_direction):
                self._leaks.append((by_norm, by_direction))

    def step(self, step: int, losses: list[float | None]) -> None:
        """Notes an applied step."""
        self._losses.extend(loss for loss in losses if loss is not None)
        self._steps += 1
        if step % self._log_every:
            return
        figures = [f"{self._steps / (time.monotonic() - self._since):.1f} steps/s"]
        if self._losses:
            figures.insert(0, f"loss {np.mean(self._losses):.4f}")
        if self._leaks:
            figures += [f"{name} leak {auc:.2f}" for name, auc in self.leaks().items()]
        logger.info("Step %d: %s", step, ", ".join(figures))
        self._since, self._steps = time.monotonic(), 0
