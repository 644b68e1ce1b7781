"""Runs a model and its loss in a forward pass."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Protocol

import keras
from keras import ops

from keras_extgrad import autodiff
from keras_extgrad.compat import keras as private
from keras_extgrad.core import gates, interception, logits, row_losses
from keras_extgrad.core.forward import Forward
from keras_extgrad.core.objective import Objective
from keras_extgrad.core.plan import Plan
from keras_extgrad.protocol.part import Part
from keras_extgrad.values import state, structure, tensors
from keras_extgrad.values.types import Nested, Tensor, Tensors

# The loss, and why no backward pass can start from it.
Outcome = tuple[Objective, Exception | None]
# Takes the place of a loss among the model's, the loss, its arguments and its value.
Reweigh = Callable[[int, keras.Loss, tuple[Nested, ...], Tensor], Tensor]


class Divisors(Protocol):
    """Weighs each loss of a part by its share of what the whole batch's loss is divided by."""

    def __call__(self, loss: Any, part: Part, output: Nested) -> Reweigh:
        """Takes the compiled loss or a caller's."""


def of_model(forward: Forward, inputs: Nested) -> tuple[Nested, Objective, Exception | None]:
    """The body of an ordinary pass over a batch of its own."""
    part, output = call_model(forward, inputs)
    return output, *checked(forward, part, output, functools.partial(compute, forward, part))


def call_model(forward: Forward, inputs: Nested = None) -> tuple[Part, Nested]:
    """The rows with the `inputs` that are differentiated, and the model's output for them."""
    part = forward.part
    if inputs is not None:
        x = keras.tree.map_structure(lambda old, new: old if new is None else new, part.x, inputs)
        part = dataclasses.replace(part, x=x)
    output = forward.plan.hookset.call(part.x, forward.training)
    if not forward.saw_layers:
        interception.raise_for_lost_wrapper(forward.model)
    return part, output


def checked(
    forward: Forward, part: Part, output: Nested, function: Callable[[Nested], Outcome]
) -> Outcome:
    """`function(output)`, behind the gate that `upstream.py` needs, and checked for a loss."""
    plan, adds_loss = forward.plan, bool(private.stateless_scope().losses)
    if plan.recording and (plan.has_loss_code or adds_loss):
        output = gates.of_output(forward, part, output, adds_loss=adds_loss)
    found, error = function(output)
    if forward.plan.unmatched and (found.loss is not None or not plan.hookset.has_own_loss):
        forward.plan.check_matched()
    if error is None and found.loss is None and not plan.supplied:
        error = _why_no_loss(plan.model, adds_loss=adds_loss)
    return found, error


def _why_no_loss(model: keras.Model, *, adds_loss: bool) -> ValueError | None:
    if private.compiled_loss(model) is not None:
        return ValueError(
            f"Model '{model.name}' has a compiled loss, but `y` is None. Pass `y`, or give "
            "`backward` the gradient of the output."
        )
    if not adds_loss:
        return ValueError(
            f"Model '{model.name}' has no loss and no other source of gradients. Compile it with "
            "a `loss`, add a `Supply` hook, or give `backward` the gradient of the output."
        )
    return None


def compute(
    forward: Forward, part: Part, output: Nested, divisors: Divisors | None = None
) -> Outcome:
    """The loss of `part`, weighted by its share of the rows, or with `divisors`, of those.

    The second result is what an overridden loss has raised for want of labels.
    """
    plan, model, found, error = forward.plan, forward.model, Objective(), None
    has_own_loss, is_unlabelled = plan.hookset.has_own_loss, plan.by_hand and part.y is None
    if plan.loss is not None:
        found = _given(plan, part, output, divisors)
    elif has_own_loss or (private.compiled_loss(model) is not None and not is_unlabelled):
        try:
            found = _models_own(forward, part, output, divisors)
        except Exception as raised:
            if not is_unlabelled:
                raise
            error = raised.with_traceback(None)  # A run that is given a gradient needs no loss.
    if added := private.stateless_scope().losses:
        found = dataclasses.replace(found, added=_total(model, added))
    if plan.by_hand or plan.combiners or plan.loss is not None or found.loss is None:
        found = dataclasses.replace(found, penalty=_total(model, model.losses))
    if plan.loss is not None and found.penalty is not None:
        loss = found.loss + ops.cast(found.penalty, found.loss.dtype)
        found = dataclasses.replace(found, loss=loss)
    return (found if part.rows is None else found.mapped(functools.partial(_shared, part))), error


def _shared(part: Part, value: Tensor) -> Tensor:
    return ops.sum(value) * ops.cast(part.share(tensors.floatx_for([value])), value.dtype)


def _total(model: keras.Model, penalties: Tensors) -> Tensor | None:
    values = [private.reduce_penalty(model, value) for value in penalties]
    # In mixed precision an activity penalty has another dtype than a weight's. `add` promotes them.
    return functools.reduce(ops.add, values) if values else None


def _given(plan: Plan, part: Part, output: Nested, divisors: Divisors | None) -> Objective:
    """A caller's loss, without the penalties."""
    loss = keras.losses.get(plan.loss) if isinstance(plan.loss, str) else plan.loss
    dtype = tensors.floatx_for(structure.present(output))
    if getattr(keras.losses, getattr(loss, "__name__", ""), None) is loss:
        loss = private.LossFunctionWrapper(loss, dtype=dtype)
    arguments = part.y, output, part.sample_weight
    if isinstance(loss, keras.Loss):
        if part.y is None:
            raise ValueError(f"The loss '{loss.name}' needs labels, but `y` is None. Pass `y`.")
        logits.note_loss(loss, output)
        value = (row_losses.of_rows(loss) if plan.by_row else loss)(*arguments)
    else:
        values = loss(part.y, output)
        value = row_losses.reduced(values, output, part.sample_weight, dtype, plan.by_row)
    if divisors is not None:
        value = divisors(loss, part, output)(0, loss, arguments, value)
    return Objective(value)


def _models_own(
    forward: Forward, part: Part, output: Nested, divisors: Divisors | None
) -> Objective:
    """What `compute_loss` gives, with each output's term."""
    plan, model, compiled = forward.plan, forward.model, private.compiled_loss(forward.model)
    arguments = part.x, part.y, output, part.sample_weight
    compute_loss = functools.partial(
        private.compute_loss, model, *arguments, training=plan.training
    )
    if compiled is not None and not compiled.built:
        scope = state.Scope()
        scope.losses = list(private.stateless_scope().losses)
        # The rows' own losses take one weight for a row of many positions. Keras's do not.
        unweighted = private.without_sample_weights(model)
        with scope, unweighted if plan.by_row else contextlib.nullcontext():
            # An override may hand the compiled loss other tensors than the model's own.
            compute_loss() if plan.hookset.has_own_loss else compiled(*arguments[1:])
    if compiled is None or not compiled.built:
        return Objective(ops.convert_to_tensor(compute_loss()))

    listed = private.loss_terms(compiled)
    terms: dict[str, Tensor] = {}
    gated: dict[Any, Tensor] = {}
    names = [name for name, _, _ in listed]
    reweigh = divisors and divisors(compiled, part, output)
    is_split = part.rows is not None or part.counts is not None
    trackers = compiled.metrics if is_split else []

    def term(index: int, *arguments: Nested) -> Tensor:
        name, loss, loss_weight = listed[index]
        name = name if names.count(name) == 1 else f"{name}_{index}"
        if getattr(loss, "fn", None) in logits.CROSS_ENTROPIES:
            logits.note_loss(loss, arguments[1])
        value = (row_losses.of_rows(loss) if plan.by_row else loss)(*arguments)
        value = reweigh(index, loss, arguments, value) if reweigh else value
        if trackers:
            trackers[index].update_state(ops.sum(value), part.size if part.is_whole else part.rows)
        weighted = value if loss_weight is None else value * loss_weight
        terms[name] = autodiff.add(terms.get(name), weighted)
        if not (plan.combiners and plan.recording):
            return value
        gated[key := (name, len(gated))] = value
        return gates.gate(forward, key, value)

    functions: list[Any] = [functools.partial(term, index) for index in range(len(listed))]
    with private.replaced_loss_terms(compiled, functions, metrics=not is_split):
        return Objective(ops.convert_to_tensor(compute_loss()), terms=terms, gated=gated)
