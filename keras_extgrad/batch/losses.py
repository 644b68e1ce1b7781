"""Keras's own losses that treat each row apart, and what they divide the rows' sum by.

Such a loss divides by the number of its values, of its unmasked ones or by their sample weights.
Weighted by their shares of that divisor, the parts of a batch add up to the whole batch's loss.
"""

import functools
from collections.abc import Callable
from typing import Any

import keras
from keras import losses, ops, regularizers

from keras_extgrad import backend
from keras_extgrad.compat import keras as private
from keras_extgrad.core import row_losses
from keras_extgrad.core.loss import Divisors, Reweigh
from keras_extgrad.core.plan import Plan
from keras_extgrad.protocol.part import Part
from keras_extgrad.values import structure, tensors
from keras_extgrad.values.types import Nested, Tensor, Tensors

# `Hinge` and `SquaredHinge` are missing: they recode the labels if all in the batch are 0 or 1.
_NAMES = (
    *("BinaryCrossentropy", "BinaryFocalCrossentropy", "CategoricalCrossentropy"),
    *("CategoricalFocalCrossentropy", "CategoricalHinge", "CosineSimilarity", "Huber"),
    *("KLDivergence", "LogCosh", "MeanAbsoluteError", "MeanAbsolutePercentageError"),
    *("MeanSquaredError", "MeanSquaredLogarithmicError", "Poisson"),
    "SparseCategoricalCrossentropy",
)
_CLASSES = [getattr(losses, name) for name in _NAMES]
_FUNCTIONS = [kind().fn for kind in _CLASSES]
_PENALTIES = type(None), regularizers.L1, regularizers.L2, regularizers.L1L2


def are_rowwise(plan: Plan) -> bool:
    """Whether the losses are known to be sums over the rows, given outputs with several axes."""
    if plan.loss is None and plan.hookset.has_own_loss:
        return False
    given = private.given_loss(plan.model) if plan.loss is None else plan.loss
    return all(map(is_rowwise, structure.present(given)))


def are_penalties_rowwise(plan: Plan) -> bool:
    """Whether each activity regularizer is known to be a sum over the rows."""
    layers = plan.model, *plan.layers
    return all(type(layer.activity_regularizer) in _PENALTIES for layer in layers)


def is_rowwise(loss: Any) -> bool:
    """Whether `loss`, as `compile` takes it, is known to treat the rows of a matrix apart."""
    if isinstance(loss, str):
        try:
            loss = losses.get(loss)
        except ValueError:  # Only `compile` knows such a name as "crossentropy".
            return False
    if type(loss) in _CLASSES:
        axis = loss.get_config().get("axis", -1)
        return "call" not in vars(loss) and isinstance(axis, int) and (axis == -1 or axis > 0)
    return any(loss is function for function in _FUNCTIONS)


def divisors(plan: Plan, whole: Part, output: Callable[[Nested], Nested] | None = None) -> Divisors:
    """Measures, once for all parts, what each output's loss is divided by in the whole batch.

    Args:
        plan: The model and its loss.
        whole: This replica's rows.
        output: Gives the masks of the output for those rows, from the output of a part.
    """
    found: list[Tensors] = []

    def measure(loss: Any, of_part: Nested) -> Tensors:
        masked = output(of_part) if output else of_part
        if plan.loss is None:
            return _divisors_of(loss, whole, masked)
        return [divisor(loss, whole.y, masked, whole.sample_weight)]

    def for_part(loss: Any, part: Part, output: Nested) -> Reweigh:
        if not found:
            found.append(backend.replicas.all_sum(measure(loss, output)))
        return functools.partial(_reweighed, found[0], part)

    return for_part


def _reweighed(
    wholes: Tensors, part: Part, index: int, loss: keras.Loss, arguments: Any, value: Tensor
) -> Tensor:
    """One output's loss such that it has its share, once all are weighted by the rows' share."""
    own = _share(loss, arguments, wholes[index])
    ratio = ops.divide_no_nan(own, part.share(tensors.dtype_of(own)))
    return ops.sum(value) * ops.cast(ratio, value.dtype)


def _divisors_of(compiled: Any, part: Part, output: Nested) -> Tensors:
    """`divisor` for each term of a compiled loss."""
    found: Tensors = []

    def measuring(loss: keras.Loss) -> Callable[..., Tensor]:
        def term(*args: Nested) -> Tensor:
            found.append(divisor(loss, *args))
            return ops.zeros(())

        return term

    terms = [measuring(loss) for _, loss, _ in private.loss_terms(compiled)]
    with private.replaced_loss_terms(compiled, terms, metrics=False):
        compiled(part.y, output, part.sample_weight)
    return found


def divisor(loss: keras.Loss, y: Nested, output: Nested, sample_weight: Nested) -> Tensor:
    """What `loss` divides by for these labels. Only a masked `output` needs as many rows."""
    dtype = "float64" if loss.dtype == "float64" else "float32"
    if loss.reduction in row_losses.SUMS:
        return ops.ones((), dtype)
    if private.get_mask(output) is None:
        rows = tensors.rows(y)
        output = structure.map_tensors(lambda o: ops.ones((rows, *ops.shape(o)[1:])), output)
    values, mask = row_losses.unreduced(loss, y, output)
    weights = [] if mask is None else [ops.cast(mask, dtype)]
    if loss.reduction == "mean_with_sample_weight" and sample_weight is not None:
        weights.append(ops.cast(sample_weight, dtype))
    if not weights:
        return ops.cast(ops.size(values), dtype)
    rank = max(len(weight.shape) for weight in weights)
    weights = [w if len(w.shape) == rank else ops.expand_dims(w, -1) for w in weights]
    return ops.sum(weights[0] if len(weights) == 1 else weights[0] * weights[1])


def _share(loss: keras.Loss, arguments: tuple[Nested, ...], whole: Tensor) -> Tensor:
    """The weight of `loss(*arguments)` in the loss of a batch whose divisor is `whole`."""
    if loss.reduction in row_losses.SUMS:
        return ops.ones_like(whole)
    return ops.divide_no_nan(divisor(loss, *arguments), whole)
