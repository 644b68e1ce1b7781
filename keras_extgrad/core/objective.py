"""The loss of some rows, as their part of the loss of the whole batch."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from keras_extgrad import autodiff, backend
from keras_extgrad.batch import losses
from keras_extgrad.batch.losses import Divisors
from keras_extgrad.compat import keras as private
from keras_extgrad.core import gates, logits, row_losses
from keras_extgrad.core.pull import Route
from keras_extgrad.protocol.part import Part
from keras_extgrad.values import state, structure, tensors
from keras_extgrad.values.types import Nested, Tensor, Tensors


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
        results: For a part whose loss is computed elsewhere, what that loss takes from it.
    """

    loss: Tensor = None
    penalty: Tensor = None
    terms: dict[str, Tensor] = dataclasses.field(default_factory=dict)
    added: Tensor = None
    gated: dict[Any, Tensor] = dataclasses.field(default_factory=dict)
    results: Tensors | None = None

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

    def mapped(self, function: Callable[[Tensor], Tensor]) -> "Objective":
        """Applies `function` to the loss, the penalties and the terms."""
        found = structure.map_tensors(function, dataclasses.replace(self, gated={}))
        return dataclasses.replace(found, gated=self.gated)


def of(
    route: Route, part: Part, output: Nested, divisors: Divisors | None = None
) -> tuple[Objective, Exception | None]:
    """Computes the loss, inside the scope of the forward pass that gave `output`.

    A part's loss is weighted by its share of the rows, or with `divisors`, by its share of those.
    The second result is what an overridden loss has raised for want of labels.
    """
    network, error = route.plan.network, None
    with backend.replicas.as_one():
        evaluate = functools.partial(_evaluate, route, part, output, divisors)
        if route.loss is not None:
            found = _given(route, part, output, divisors)
        elif not route.by_hand or part.y is not None:
            with_loss = network.has_own_loss or private.compiled_loss(network.model) is not None
            with_penalty = route.by_hand or not with_loss or bool(route.plan.combiners)
            found = evaluate(with_loss=with_loss, with_penalty=with_penalty)
        else:
            try:
                found = evaluate(with_loss=network.has_own_loss, with_penalty=True)
            except Exception as raised:  # A run that is given a gradient needs no loss.
                found = evaluate(with_loss=False, with_penalty=True)
                error = raised.with_traceback(None)
    return (found if part.is_whole else found.mapped(functools.partial(_shared, part))), error


def _shared(part: Part, value: Tensor) -> Tensor:
    return ops.sum(value) * ops.cast(part.share(tensors.floatx_for([value])), value.dtype)


def _evaluate(
    route: Route,
    part: Part,
    output: Nested,
    divisors: Divisors | None,
    *,
    with_loss: bool,
    with_penalty: bool,
) -> Objective:
    found = Objective()
    if with_loss:
        loss = ops.convert_to_tensor(_compute_loss(route, part, output, divisors, found))
        found = dataclasses.replace(found, loss=loss)
    return _with_penalties(found, route.plan.model, whole=with_penalty)


def _given(route: Route, part: Part, output: Nested, divisors: Divisors | None) -> Objective:
    """With a caller's loss in place of the model's. The penalties still count."""
    loss, by_row = route.loss, route.by_row
    loss = keras.losses.get(loss) if isinstance(loss, str) else loss
    dtype = tensors.floatx_for(structure.present(output))
    if getattr(keras.losses, getattr(loss, "__name__", ""), None) is loss:
        loss = private.LossFunctionWrapper(loss, dtype=dtype)
    arguments = part.y, output, part.sample_weight
    if isinstance(loss, keras.Loss):
        if part.y is None:
            raise ValueError(f"The loss '{loss.name}' needs labels, but `y` is None. Pass `y`.")
        logits.note_loss(loss, output)
        value = (row_losses.of_rows(loss) if by_row else loss)(*arguments)
    else:
        value = row_losses.reduced(loss(part.y, output), output, part.sample_weight, dtype, by_row)
    if divisors is not None:
        [whole] = divisors(lambda p, out: [losses.divisor(loss, p.y, out, p.sample_weight)], output)
        value = _reweighed(value, losses.share(loss, arguments, whole), part)
    found = _with_penalties(Objective(), route.plan.model, whole=True)
    value = value if found.penalty is None else value + ops.cast(found.penalty, value.dtype)
    return dataclasses.replace(found, loss=value)


def _with_penalties(found: Objective, model: keras.Model, *, whole: bool) -> Objective:
    """`found` with what was added, and if `whole`, with the sum of all penalties."""

    def total(penalties: Tensors) -> Tensor:
        values = [private.reduce_penalty(model, value) for value in penalties]
        return ops.sum(values) if len(values) > 1 else next(iter(values), None)

    added = total(private.stateless_scope().losses)
    return dataclasses.replace(found, penalty=total(model.losses) if whole else None, added=added)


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
        # The rows' own losses take one weight for a row of many positions. Keras's do not.
        unweighted = private.without_sample_weights(network.model)
        with scope, unweighted if by_row else contextlib.nullcontext():
            # An override may hand the compiled loss other tensors than the model's own.
            compute() if network.has_own_loss else compiled(part.y, output, part.sample_weight)
        if not compiled.built:
            return compute()
    listed, trackers = private.loss_terms(compiled), compiled.metrics
    names = [name for name, _, _ in listed]
    wholes = divisors and divisors(functools.partial(losses.divisors_of, compiled), output)

    def wrap(index: int, name: str, loss: Any, loss_weight: float | None) -> Callable[..., Tensor]:
        name = name if names.count(name) == 1 else f"{name}_{index}"

        def term(y: Nested, output: Nested, sample_weight: Tensor) -> Tensor:
            logits.note_loss(loss, output)
            value = (row_losses.of_rows(loss) if by_row else loss)(y, output, sample_weight)
            if wholes:
                share = losses.share(loss, (y, output, sample_weight), wholes[index])
                value = _reweighed(value, share, part)
            if trackers and part.is_split:
                trackers[index].update_state(
                    ops.sum(value), part.size if part.is_whole else part.rows
                )
            weighted = value if loss_weight is None else value * loss_weight
            found.terms[name] = autodiff.add(found.terms.get(name), weighted)
            if not (route.plan.combiners and route.recording):
                return value
            key = name, len(found.gated)
            found.gated[key] = value
            return gates.gate(route, key, value)

        return term

    functions = [wrap(index, *parts) for index, parts in enumerate(listed)]
    with private.replaced_loss_terms(compiled, functions, metrics=not part.is_split):
        return compute()


def _reweighed(value: Tensor, share: Tensor, part: Part) -> Tensor:
    """One output's loss such that it has this `share`, once all are weighted by the rows' share."""
    ratio = ops.divide_no_nan(share, part.share(tensors.dtype_of(share)))
    return ops.sum(value) * ops.cast(ratio, value.dtype)
