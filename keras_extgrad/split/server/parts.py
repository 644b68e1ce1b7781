"""Checks that the parts of a batch, which came one by one, add up to the whole batch's step."""

import math
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np

from keras_extgrad.split.errors import SplitError
from keras_extgrad.split.server.top import Batch, Top


def check(top: Top, parts: Iterable[tuple[Hashable, Batch]]) -> None:
    """Raises unless each batch's loss has the gradient that its parts were given.

    Args:
        top: Computes the loss.
        parts: Each a `Result.part`, in the order of their requests, under a key that the parts
            of one batch share. A batch is complete when their shares add up to 1.
    """
    batches: dict[Hashable, list[Batch]] = {}
    for key, part in parts:
        batches.setdefault(key, []).append(part)
        if math.isclose(sum(one.share for one in batches[key]), 1, abs_tol=1e-6):
            _check_batch(top, batches.pop(key))


def _check_batch(top: Top, parts: list[Batch]) -> None:
    outputs = [part.activations[0] for part in parts]
    if len({output.shape[1:] for output in outputs}) > 1:
        raise refusal(f"their outputs have shapes {[output.shape for output in outputs]}")
    joined: dict[str, Any] = {
        name: np.concatenate([getattr(part, name) for part in parts])
        for name in ("labels", "sample_weight", "mask")
        if getattr(parts[0], name) is not None
    }
    whole = Batch([np.concatenate(outputs)], **joined)
    due = top.loss_gradient(whole).astype("float64")
    given = np.concatenate([top.loss_gradient(part) for part in parts])
    error, size = np.linalg.norm(given - due), np.linalg.norm(due)
    if not error <= top.tolerance * size:
        raise refusal(
            f"the gradient at its output would be off by {error:.3g}, where the whole batch's has "
            f"the norm {size:.3g}. The loss compares rows, or masks, ignored labels or weights "
            "make the parts count otherwise than by their rows"
        )


def refusal(reason: str) -> SplitError:
    return SplitError(
        "The server gets the micro-batches or replicas of a batch one by one, and cannot make the "
        f"whole batch's step of them: {reason}. No weight was changed. Send the batch whole, give "
        "the server a loss with `reduction='sum'`, or let each part be a batch of its own with "
        "`ExtGradModel(whole_batch=False)`.",
        "batch",
    )
