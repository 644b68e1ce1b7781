"""A step that has been computed and waits to be applied."""

import dataclasses
from typing import Any

import keras
from keras import ops

from keras_extgrad import autodiff, backend
from keras_extgrad.core import assignments as held
from keras_extgrad.protocol.ledger import Ledger
from keras_extgrad.values import state, structure, tensors
from keras_extgrad.values.types import MaybeTensor, Same, Tensor, Tensors


@dataclasses.dataclass(frozen=True)
class Pending:
    """All that the update needs. Those of micro-batches and of replicas add up.

    Attributes:
        weights: The gradients of `variables`, or `None` if they were not asked for.
        variables: The weights that they belong to, or `()` if a user gave a plain list.
        loss: The loss, with the penalties and what hooks reported, or `None`.
        rows: The number of rows that were seen, as a float tensor.
        ledger: What the hooks left.
        updates: Assignments of the forward pass that wait for the step, such as moving means.
        assignments: Those of a pass by hand, which may be out of date by the time of the step.
        by_loss: If a hook combines the losses at the weights, each one's gradients by its name, and
            under `None` the rest.
        is_chosen: Whether a caller has asked for some of the weights, and the rest are to stay.
        combined_by: The name of a hook that has combined them at a site.
        from_outside: Whether a user's code wrote the gradients, so that they need checking.
        is_edited: Whether a user's code has changed them, or added some that missed a hook.
        losses: Each output's weighted loss by name, if a backward pass has started from them.
        idle: The `id` of each hook that has had no part in the step, and gets none in the update.
    """

    weights: Any
    variables: tuple[keras.Variable, ...] = ()
    loss: MaybeTensor = None
    rows: Any = None
    ledger: Ledger = dataclasses.field(default_factory=Ledger)
    updates: state.Updates = dataclasses.field(default_factory=dict)
    by_loss: dict[str | None, Tensors] = dataclasses.field(default_factory=dict)
    from_outside: bool = False
    idle: frozenset[int] = frozenset()
    losses: dict[str, Tensor] | None = None
    combined_by: str | None = None
    assignments: held.Assignments = dataclasses.field(default_factory=dict)
    is_chosen: bool = False
    is_edited: bool = False

    def __add__(self, other: "Pending") -> "Pending":
        variables = self.variables or other.variables
        names = {**self.by_loss, **other.by_loss}
        a, b = (one.by_loss or {None: one.weights} for one in (self, other))
        ours, theirs = self.losses or {}, other.losses or {}
        return Pending(
            add_lists(self.weights, other.weights, variables),
            variables,
            autodiff.add(self.loss, other.loss),
            autodiff.add(self.rows, other.rows),
            self.ledger + other.ledger,
            {**self.updates, **other.updates},
            {n: add_lists(a.get(n), b.get(n), variables) for n in names},
            self.from_outside or other.from_outside,
            self.idle & other.idle,
            {name: autodiff.add(ours.get(name), theirs.get(name)) for name in ours | theirs},
            self.combined_by or other.combined_by,
            held.add(self.assignments, other.assignments),
            self.is_chosen or other.is_chosen,
            self.is_edited or other.is_edited,
        )

    def __mul__(self, factor: Any) -> "Pending":
        weights = self.weights and [
            gradient if is_overwritten(self.variables, index) else scaled(gradient, factor)
            for index, gradient in enumerate(self.weights)
        ]
        loss, by_loss, losses = scaled((self.loss, self.by_loss, self.losses), factor)
        changes: dict[str, Any] = {
            "weights": weights,
            "loss": loss,
            "by_loss": by_loss,
            "losses": losses,
        }
        return dataclasses.replace(self, ledger=self.ledger.scaled(factor), **changes)


def is_overwritten(variables: tuple[keras.Variable, ...], index: int) -> bool:
    """Whether a weight's "gradient" is its next value, as for the statistics of float8 layers.

    Those are maxima over the rows, so they are neither summed nor scaled.
    """
    return index < len(variables) and variables[index].overwrite_with_gradient


def scaled(gradients: Same, factor: Any) -> Same:
    def scale(values: Tensor) -> Tensor:
        return values * backend.values.here(tensors.cast(factor, tensors.dtype_of(values)), values)

    return structure.map_tensors(lambda g: backend.values.map_entries(scale, g), gradients)


def with_reported(loss: Tensor | None, ledger: Ledger) -> Tensor | None:
    """`loss` plus what hooks gave to `ctx.report_loss`."""
    reported = ledger.of("loss").get(None)
    if reported is None:
        return loss
    return autodiff.add(reported, None if loss is None else tensors.cast(loss, "float32"))


def add_lists(a: Tensors | None, b: Tensors | None, variables: tuple[keras.Variable, ...]) -> Any:
    if a is None or b is None:
        return b if a is None else a
    shapes = [[g if g is None else tuple(g.shape) for g in side] for side in (a, b)]
    if len(a) != len(b) or any(map(_differ, *shapes)):
        raise ValueError(
            f"Gradients of different weights cannot be added: their shapes are {shapes[0]} and "
            f"{shapes[1]}. Add only results of one model, with the same trainable weights."
        )
    return [
        ops.maximum(first, second)
        if is_overwritten(variables, index) and first is not None and second is not None
        else autodiff.add(first, second)
        for index, (first, second) in enumerate(zip(a, b, strict=True))
    ]


def _differ(a: tuple[int | None, ...] | None, b: tuple[int | None, ...] | None) -> bool:
    """A trace may leave open even a dimension of a weight's gradient."""
    if a is None or b is None:
        return False
    return len(a) != len(b) or any(None not in p and p[0] != p[1] for p in zip(a, b, strict=True))
