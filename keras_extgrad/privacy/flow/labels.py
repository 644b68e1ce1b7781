"""What a tensor may hold of the batch, and how an operation changes that.

A tensor without a label is free of the batch. No rule looks at a value, so a verdict holds for all
data and tells nothing of them. A free tensor may differ from row to row: the examples lie in random
rows of a batch of fixed size, so one more of them moves no other.
"""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

# `None` stands for a size, or a whole shape, that a trace leaves open.
Shape = tuple[int | None, ...] | None

# What a reader makes of an operation. Any that it does not know is "other".
#   shape      reads only the shapes of its operands
#   reshape    gives its first operand's entries in their order
#   move       copies, casts, picks or reorders its first operand's entries, each within its row
#   multiply   is a product of entries, with broadcasting
#   divide     divides its first operand's entries, with broadcasting
#   entrywise  is any other function of entries, with broadcasting
#   within     works along other axes than the first, as a sum over the features does
#   join       concatenates along the first axis
Kind = Literal[
    "shape", "reshape", "move", "multiply", "divide", "entrywise", "within", "join", "other"
]


class Label(NamedTuple):
    """What a tensor holds of the batch.

    Attributes:
        holds: "rows" if each row depends only on that row of the batch. "weights" if it is also
            zero in the rows that fill up the batch. "clipped" for one sum of clipped gradients,
            scaled by and added to free tensors. "mixed" for anything else.
        place: Where the batch's rows are among the tensor's, if free ones were joined to them.
        cause: For "mixed", where it began, as part of a sentence.
    """

    holds: Literal["rows", "weights", "clipped", "mixed"]
    place: Literal["all", "first", "last"] = "all"
    cause: str = ""


ROWS, WEIGHTS, CLIPPED = Label("rows"), Label("weights"), Label("clipped")


def mixed(cause: str) -> Label:
    return Label("mixed", cause=cause)


def origin(label: Label) -> str:
    """Completes "a value that comes from ..."."""
    return label.cause or ("gradients without noise" if label == CLIPPED else "the batch")


def of_result(
    name: str, kind: Kind, operands: Sequence[tuple[Label | None, Shape]], shape: Shape
) -> Label | None:
    """The label of a result of this `shape`. At least one of the `operands` has a label."""
    used = [(label, own) for label, own in operands if label]
    labels = [label for label, _ in used]
    if kind == "shape":
        # The size of a mixed tensor may depend on the data, unless the trace has fixed it.
        return next((label for label, own in used if label.cause and not _is_fixed(own)), None)
    for label in labels:
        if label.holds == "mixed":
            return label
    if labels == [CLIPPED]:
        return CLIPPED  # Any change but the arithmetic of `Gradients` shows in `ctx.edited`.
    if CLIPPED in labels:
        return mixed(f"`{name}` of the batch's gradients and another value from the batch")
    return _of_rows(kind, operands, shape) or mixed(f"`{name}` on the batch")


def _of_rows(
    kind: Kind, operands: Sequence[tuple[Label | None, Shape]], shape: Shape
) -> Label | None:
    """The label of a result whose rows stay apart, or `None` if they may not."""
    (label, own), *others = [(label, own) for label, own in operands if label]
    if not shape or not own or any(other.place != label.place for other, _ in others):
        return None
    rows, is_first = Label("rows", label.place), operands[0][0] is not None and not others
    if kind in ("multiply", "divide", "entrywise"):
        # Broadcasting to more axes would move the rows off the first.
        if any(len(other or ()) != len(shape) for _, other in [(label, own), *others]):
            return None
        is_scaled = (kind == "multiply" and not others) or (kind == "divide" and is_first)
        return label if is_scaled else rows
    if is_first and (kind == "move" or (kind == "reshape" and _has_same_rows(own, shape))):
        return label
    if kind == "join" and not others:
        if len(operands) == 1:
            return label
        if is_first and label.place != "last":
            return Label(label.holds, "first")
        if operands[-1][0] and label.place != "first":
            return Label(label.holds, "last")
    return rows if kind == "within" else None


def _has_same_rows(before: tuple[int | None, ...], after: tuple[int | None, ...]) -> bool:
    sizes = {math.prod(size or 0 for size in shape[1:]) for shape in (before, after)}
    return (before[0] is not None and before[0] == after[0]) or (len(sizes) == 1 and sizes != {0})


def _is_fixed(shape: Shape) -> bool:
    return shape is not None and None not in shape
