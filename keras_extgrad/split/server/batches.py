"""From requests to one checked batch: finds the labels, and joins the parties' columns."""

import numpy as np

from keras_extgrad.split.errors import SplitError
from keras_extgrad.split.server.top import Batch
from keras_extgrad.split.wire import Message, malformed


def read(requests: list[Message], own_labels: np.ndarray | None, *, scored: bool) -> Batch:
    """Returns the batch that one client, or each party, has sent.

    Args:
        requests: One request, or one for each party in the server's order.
        own_labels: The labels that live on the server, by row number.
        scored: Whether the batch needs labels.
    """
    parts = [request.series("activation") for request in requests]
    for activations in parts:
        _check_activations(activations)
    if len(requests) > 1:
        _check_aligned(requests)
    batch = Batch(
        _join(parts),
        sample_weight=_agreed(requests, "sample_weight"),
        mask=_agreed(requests, "mask"),
        share=requests[0].get("share", float, 1.0),
        training=requests[0].get("training", bool, True),
        seed=requests[0].get("seed", int, None),
    )
    if batch.seed is not None and not 0 <= batch.seed < 2**31:
        raise malformed(f"its field 'seed' should lie in [0, 2**31), not be {batch.seed}")
    if not 0 < batch.share <= 1:
        raise malformed(f"its field 'share' should lie in (0, 1], not be {batch.share}")
    if batch.mask is not None:
        batch.mask = batch.mask.astype(bool, copy=False)
    if scored:
        batch.labels = _labels(requests, own_labels)
        batch.is_part = batch.share < 1 and requests[0].get("whole_batch", bool, True)
        name, senders = ("labels", requests) if own_labels is None else ("rows", requests[:1])
        if batch.is_part and any(f"all_{name}" in request.tensors for request in senders):
            batch.all_labels = _labels(requests, own_labels, "all_")
    count = len(batch.activations[0])
    for name in ("labels", "sample_weight", "mask"):
        if (array := getattr(batch, name)) is not None:
            check_finite(array, name)
            if array.shape[:1] != (count,):
                raise _refusal(f"The batch has {count} rows, but {name} of shape {array.shape}.")
    return batch


def check_finite(array: np.ndarray, what: str) -> None:
    """Raises if the array holds NaN or infinity."""
    if not np.isfinite(array).all():
        raise SplitError(
            f"There is NaN or infinity in the {what} ({np.sum(~np.isfinite(array))} of "
            f"{array.size} values). Check the data and the learning rate.",
            "not_finite",
        )


def _check_activations(activations: list[np.ndarray]) -> None:
    for array in activations:
        if array.dtype.kind != "f":
            raise _refusal(
                f"The activations have dtype {array.dtype}, which has no gradient. Cut the model "
                "at a float tensor."
            )
        if not array.ndim or not array.size or len(array) != len(activations[0]):
            shapes = [array.shape for array in activations]
            raise _refusal(f"Activations need one row for each example, but have shapes {shapes}.")
        check_finite(array, "activations")


def _check_aligned(requests: list[Message]) -> None:
    first = requests[0]
    for request in requests:
        party, rows = request.header["party"], request.tensors.get("rows")
        if rows is None:
            raise SplitError(
                f"Party {party!r} sent no row ids, so its rows cannot be matched with the others'. "
                "Pass `y={'rows': ids}`; for `predict`, add the key 'rows' to a dict `x`.",
                "unaligned",
            )
        count = len(request.tensors["activation.0"])
        if rows.shape[:1] != (count,):
            raise _refusal(f"Party {party!r} sent {count} rows, but row ids of shape {rows.shape}.")
        ours, theirs = first.tensors["rows"].ravel(), rows.ravel()
        if len(ours) != len(theirs):
            detail = f"they sent {len(ours)} and {len(theirs)} rows"
        elif (differ := np.flatnonzero(ours != theirs)).size:
            detail = f"they differ first at position {differ[0]} of the batch"
        elif first.header.get("share") != request.header.get("share"):
            detail = "they divide the batch into different micro-batches"
        else:
            continue
        raise SplitError(
            f"The rows of {first.header['party']!r} and {party!r} are not aligned: {detail}. Give "
            "all parties the same order and batch size, with `shuffle=False`.",
            "unaligned",
        )


def _join(parts: list[list[np.ndarray]]) -> list[np.ndarray]:
    if len(parts) == 1:
        return parts[0]
    leading = {tuple(array.shape[:-1] for array in part) for part in parts}
    if len(leading) > 1 or () in leading.pop():
        shapes = [[array.shape for array in part] for part in parts]
        raise _refusal(
            f"The parties' activations have shapes {shapes}. They are joined along the last axis, "
            "so all other axes must agree."
        )
    return [np.concatenate(arrays, axis=-1) for arrays in zip(*parts, strict=True)]


def _agreed(requests: list[Message], name: str) -> np.ndarray | None:
    """Returns a tensor that any of the parties may send."""
    sent = [request.tensors[name] for request in requests if name in request.tensors]
    if not all(np.array_equal(sent[0], other) for other in sent[1:]):
        raise SplitError(
            f"The parties sent different {name} for the same rows. Let one party send them.",
            "unaligned",
        )
    return sent[0] if sent else None


def _labels(requests: list[Message], own: np.ndarray | None, prefix: str = "") -> np.ndarray:
    sent, rows = _agreed(requests, f"{prefix}labels"), requests[0].tensors.get(f"{prefix}rows")
    if own is None:
        if sent is None:
            raise _refusal(
                "The server's loss needs labels. Pass `y`, or give the server `labels=`."
            )
        return sent
    if sent is not None or rows is None:
        raise _refusal(
            "The labels live on the server, so it takes row numbers in their place. Pass "
            "`y={'rows': row_numbers}`."
        )
    if rows.dtype.kind not in "iu" or not rows.size:
        raise _refusal(f"Row numbers must be integers, but are {rows.dtype} {rows.shape}.")
    if not 0 <= rows.min() <= rows.max() < len(own):
        raise _refusal(
            f"The row numbers range from {rows.min()} to {rows.max()}, but the server has labels "
            f"for rows 0 to {len(own) - 1}."
        )
    return own[rows.ravel()]


def _refusal(message: str) -> SplitError:
    return SplitError(message, "batch")
