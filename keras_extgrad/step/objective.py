"""The loss of some rows, as their part of the loss of the whole batch.

Keras averages a loss over the rows that it is given: over their number, their unmasked entries
or their sample weights. The parts of a split batch add up to the whole batch's loss only if
each is weighted by its share of that divisor, which differs from one output's loss to the next.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from keras_extgrad import autodiff, backend, private
from keras_extgrad.protocol.context import Part
from keras_extgrad.step import gates, logits
from keras_extgrad.step.pull import Route
from keras_extgrad.values import state, structure, tensors
from keras_extgrad.values.types import Nested, Tensor, Tensors

# Gives each loss's divisor in the whole batch, from what measures those of any rows, and an output.
Measure = Callable[[Part, Nested], Tensors]
Divisors = Callable[[Measure, Nested], Tensors]

_SUMS = (None, "none", "sum")


@dataclasses.dataclass(frozen=True)
class Objective:
    """What a backward pass can start from.

    Attributes:
        loss: What `compute_loss` gives, or `None` if there is nothing for it to compute.
        penalty: The sum of the model's penalties, or `None`.
        terms: Each output's weighted loss, by name.
        added: The part of `penalty` that was given to `add_loss`, or `None`.
        gated: If a hook combines the losses, the value ahead of each one's gate, by the gate's
            key: the loss's name, and a number in case `compute_loss` asks for it again.
    """

    loss: Tensor = None
    penalty: Tensor = None
    terms: dict[str, Tensor] = dataclasses.field(default_factory=dict)
    added: Tensor = None
    gated: dict[Any, Tensor] = dataclasses.field(default_factory=dict)

    @property
    def total(self) -> Tensor:
        return self.penalty if self.loss is None else self.loss

    @property
    def unregularized(self) -> Tensor:
        """`total` without the weights' regularisers."""
        if self.loss is None or self.penalty is None:
            return self.added if self.loss is None else self.loss
        regularizers = self.penalty if self.added is None else self.penalty - self.added
        return self.loss - ops.cast(regularizers, self.loss.dtype)


def evaluate(
    route: Route,
    part: Part,
    output: Nested,
    divisors: Divisors | None,
    *,
    with_loss: bool,
    with_penalty: bool,
) -> Objective:
    """Computes what was asked for, inside the scope of the forward pass that gave `output`."""
    found = Objective()
    if with_loss:
        with backend.replicas.taking_turns():
            loss = ops.convert_to_tensor(_compute_loss(route, part, output, divisors, found))
        found = dataclasses.replace(found, loss=loss)
    return _share(_with_penalties(found, route.plan.model, whole=with_penalty), part)


def given(route: Route, part: Part, output: Nested, divisors: Divisors | None) -> Objective:
    """`evaluate` with a caller's loss in place of the model's. The penalties still count."""
    loss, by_row = route.loss, route.by_row
    loss = keras.losses.get(loss) if isinstance(loss, str) else loss
    dtype = tensors.floatx_for(structure.present(output))
    if getattr(keras.losses, getattr(loss, "__name__", ""), None) is loss:
        loss = private.LossFunctionWrapper(loss, dtype=dtype)
    if isinstance(loss, keras.Loss):
        if part.y is None:
            raise ValueError(f"The loss '{loss.name}' needs labels, but `y` is None. Pass `y`.")
        logits.note_loss(loss, output)
        value = (_of_rows(loss) if by_row else loss)(part.y, output, part.sample_weight)
    else:
        value = _reduced(loss(part.y, output), output, part.sample_weight, dtype, by_row)
    if divisors is not None:
        divisor, kind = _divisor_of_given(loss, part, output)
        [whole] = divisors(lambda *rows: [_divisor_of_given(loss, *rows)[0]], output)
        value = _reweigh(value, divisor, kind, whole, part)
    elif not part.is_whole:
        value = _reweigh(value, backend.values.scalar(part.rows), "own", None, part)
    found = _with_penalties(Objective(), route.plan.model, whole=True)
    value = value if found.penalty is None else value + ops.cast(found.penalty, value.dtype)
    return _share(dataclasses.replace(found, loss=value), part)


def _reduced(
    values: Tensor, output: Nested, sample_weight: Tensor, dtype: str, by_row: bool
) -> Tensor:
    """The mean of a function's values, with weights and a mask as Keras takes a loss function's."""
    if not ops.is_tensor(values):
        raise TypeError(
            f"`loss` must return a tensor computed from the output, but returned {values!r}. "
            "Write it in `keras.ops`."
        )
    mask = _mask_of(values, output)
    if not by_row:
        return private.reduce_loss(values, sample_weight, mask, dtype=dtype)
    weighted = private.reduce_loss(
        values, _at_each_position(sample_weight, values), mask, "none", dtype
    )
    if mask is None:
        return ops.mean(weighted)
    return _mean_of_rows(weighted, _counted(values, None, mask))


def _mask_of(values: Tensor, output: Nested) -> Tensor:
    mask = private.get_mask(output) if structure.is_tensor(output) else None
    return mask if mask is not None and len(values.shape) >= len(mask.shape) else None


def _divisor_of_given(loss: Any, part: Part, output: Nested) -> tuple[Tensor, str]:
    """`_divisor`, where a plain function's values are reduced by `_reduced`."""
    if isinstance(loss, keras.Loss):
        return _divisor(loss, part.y, output, part.sample_weight)
    values = loss(part.y, output)
    if not len(values.shape):
        return ops.cast(part.rows, "float32"), "own" if part.sample_weight is None else "mean"
    mask = _mask_of(values, output)
    count = ops.size(values) if mask is None else ops.count_nonzero(mask)
    return ops.cast(count, "float32"), "mean"


def _of_rows(loss: Any) -> Callable[..., Tensor]:
    """Turns `loss` into the mean of what it would give for each row in a batch of its own."""

    def of_rows(y: Nested, output: Nested, sample_weight: Tensor) -> Tensor:
        values, mask = _unreduced(loss, y, output)
        sample_weight = _at_each_position(sample_weight, values)
        with private.swapped(loss, reduction="none"):
            weighted = loss(y, output, sample_weight)
        if not len(weighted.shape):
            return weighted
        if loss.reduction in _SUMS:
            return ops.mean(_row_sums(weighted))
        if loss.reduction != "mean_with_sample_weight" or (mask is None and sample_weight is None):
            return _mean_of_rows(weighted, _counted(values, None, mask))
        like = ops.cast(sample_weight if mask is None else mask, weighted.dtype)
        return _mean_of_rows(weighted, _counted(like, sample_weight, mask))

    return of_rows if isinstance(loss, keras.Loss) else loss


def _at_each_position(sample_weight: Tensor, values: Tensor) -> Tensor:
    """Spreads each row's weight over its positions. Keras would lay them along the last axis."""
    if sample_weight is None or len(sample_weight.shape) != 1 or len(values.shape) < 2:
        return sample_weight
    column = ops.reshape(sample_weight, (-1, *[1] * (len(values.shape) - 1)))
    return ops.broadcast_to(column, ops.shape(values))


def _counted(values: Tensor, sample_weight: Tensor, mask: Tensor) -> Tensor:
    """How much each of `values` adds to the divisor of their mean."""
    return private.reduce_loss(ops.ones_like(values), sample_weight, mask, "none")


def _mean_of_rows(weighted: Tensor, counted: Tensor) -> Tensor:
    divisors = ops.cast(_row_sums(counted), weighted.dtype)
    return ops.mean(ops.divide_no_nan(_row_sums(weighted), divisors))


def _row_sums(values: Tensor) -> Tensor:
    return ops.sum(ops.reshape(values, (ops.shape(values)[0], -1)), axis=1)


def _with_penalties(found: Objective, model: keras.Model, *, whole: bool) -> Objective:
    """`found` with what was added, and if `whole`, with the sum of all penalties."""

    def total(losses: Tensors) -> Tensor:
        values = [private.reduce_penalty(model, value) for value in losses]
        return ops.sum(values) if len(values) > 1 else next(iter(values), None)

    added = total(private.stateless_scope().losses)
    return dataclasses.replace(found, penalty=total(model.losses) if whole else None, added=added)


def _share(objective: Objective, part: Part) -> Objective:
    if part.is_whole:
        return objective

    # Where Keras divides by the number of replicas, it takes all to have as many rows.
    def weighted(value: Tensor) -> Tensor:
        weight = part.share(tensors.floatx_for([value])) * part.divisor
        return ops.sum(value) * ops.cast(weight, value.dtype)

    shared = structure.map_tensors(weighted, dataclasses.replace(objective, gated={}))
    return dataclasses.replace(shared, gated=objective.gated)


def _divisors_of(compiled: Any, part: Part, output: Nested) -> Tensors:
    """What each loss divides by for these rows. Only the shapes and masks of `output` matter."""
    found: Tensors = []

    def measuring(loss: Any) -> Callable[..., Tensor]:
        def term(*args: Nested) -> Tensor:
            found.append(_divisor(loss, *args)[0])
            return ops.zeros(())

        return term

    terms = [measuring(loss) for _, loss, _ in private.loss_terms(compiled)]
    with private.replaced_loss_terms(compiled, terms, metrics=False):
        compiled(part.y, output, part.sample_weight)
    return found


def _unreduced(loss: keras.Loss, y: Nested, output: Nested) -> tuple[Tensor, Tensor]:
    """The values that `loss` reduces, and their mask or `None`."""
    convert = functools.partial(ops.convert_to_tensor, dtype=loss.dtype)
    values = loss.call(*keras.tree.map_structure(convert, (y, output)))
    masks = [mask for mask in map(private.get_mask, (output, values)) if mask is not None]
    return values, ops.logical_and(masks[0], masks[-1]) if masks else None


def _divisor(loss: Any, y: Nested, output: Nested, sample_weight: Tensor) -> tuple[Tensor, str]:
    """What `loss` divides by, and whether it takes a "sum", Keras's "mean", or its "own" mean."""
    dtype = "float64" if getattr(loss, "dtype", None) == "float64" else "float32"
    if not isinstance(loss, keras.losses.Loss):
        return ops.cast(tensors.rows(output), dtype), "own"
    values, mask = _unreduced(loss, y, output)
    if not len(values.shape):  # Keras reduces a scalar only where weights or a mask give it rows.
        if sample_weight is None:
            return ops.cast(tensors.rows(output), dtype), "own" if mask is None else "mean"
        values = sample_weight
    if loss.reduction in _SUMS:
        return ops.ones((), dtype), "sum"
    weights = [] if mask is None else [ops.cast(mask, dtype)]
    if loss.reduction == "mean_with_sample_weight" and sample_weight is not None:
        weights.append(ops.cast(sample_weight, dtype))
    if not weights:
        return ops.cast(ops.size(values), dtype), "mean"
    rank = max(len(weight.shape) for weight in weights)
    weights = [w if len(w.shape) == rank else ops.expand_dims(w, -1) for w in weights]
    return ops.sum(weights[0] if len(weights) == 1 else weights[0] * weights[1]), "mean"


def _compute_loss(
    route: Route, part: Part, output: Nested, divisors: Divisors | None, found: Objective
) -> Tensor:
    """The model's loss. Its `terms`, and those that are `gated`, go into `found`."""
    network, by_row = route.plan.network, route.by_row

    def compute() -> Tensor:
        arguments = part.x, part.y, output, part.sample_weight
        return private.compute_loss(network.model, *arguments, training=route.training)

    compiled = private.compiled_loss(network.model)
    if compiled is None:
        return compute()
    if not compiled.built:
        scope = state.Scope()
        scope.losses = list(private.stateless_scope().losses)
        with scope, private.without_sample_weights(network.model):
            # An override may hand the compiled loss other tensors than the model's own.
            compute() if network.has_own_loss else compiled(part.y, output, part.sample_weight)
        if not compiled.built:
            return compute()
    listed, trackers = private.loss_terms(compiled), compiled.metrics
    names = [name for name, _, _ in listed]
    wholes = None
    if divisors is not None:
        try:
            wholes = divisors(functools.partial(_divisors_of, compiled), output)
        except Exception:
            # An override's own tensors cannot be measured ahead: its losses go by rows.
            if not network.has_own_loss:
                raise

    def wrap(index: int, name: str, loss: Any, loss_weight: float | None) -> Callable[..., Tensor]:
        name = name if names.count(name) == 1 else f"{name}_{index}"

        def term(y: Nested, output: Nested, sample_weight: Tensor) -> Tensor:
            logits.note_loss(loss, output)
            value = (_of_rows(loss) if by_row else loss)(y, output, sample_weight)
            if not part.is_whole:
                whole = None if wholes is None else wholes[index]
                own = backend.values.scalar(part.rows), "own"
                divisor = own if by_row else _divisor(loss, y, output, sample_weight)
                value = _reweigh(value, *divisor, whole, part)
                if trackers:
                    trackers[index].update_state(value * part.divisor, tensors.rows(output))
            weighted = value if loss_weight is None else value * loss_weight
            found.terms[name] = autodiff.add(found.terms.get(name), weighted)
            if not (route.plan.combiners and route.recording):
                return value
            key = name, len(found.gated)
            found.gated[key] = value
            return gates.gate(route, key, value)

        return term

    functions = [wrap(index, *parts) for index, parts in enumerate(listed)]
    with private.replaced_loss_terms(compiled, functions, metrics=part.is_whole):
        return compute()


def _reweigh(value: Tensor, divisor: Tensor, kind: str, whole: Tensor, part: Part) -> Tensor:
    """Corrects one output's loss for the weight that `evaluate` gives the whole loss."""
    share = part.share(tensors.dtype_of(divisor))
    if kind == "sum":
        due = divisor
    else:
        due = share if whole is None else ops.divide_no_nan(divisor, whole)
    ratio = ops.divide_no_nan(due, share * (1 if kind == "mean" else part.divisor))
    return ops.sum(value) * ops.cast(ratio, value.dtype)
