"""Keeps the rows that fill up a batch out of the logged losses and metrics."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_extgrad import backend
from keras_extgrad.batch import replicas
from keras_extgrad.compat import keras as private
from keras_extgrad.model.gradients import Gradients
from keras_extgrad.privacy import numerics
from keras_extgrad.privacy.tickets import Ticket
from keras_extgrad.values import state, structure, tensors
from keras_extgrad.values.types import MaybeTensor, Nested, Tensor

_compute = contextvars.ContextVar[Callable[..., Any]]("compute_metrics")


def _compute_metrics(*args: Any, **kwargs: Any) -> Any:
    """The same function in each step. A new one on the model would look like a change of it."""
    return _compute.get()(*args, **kwargs)


@contextlib.contextmanager
def left_out(model: keras.Model, rows: Any, ticket: Ticket, size: int | None) -> Iterator[None]:
    """The context of a step in which some rows are not to count.

    Args:
        model: The model whose step it is.
        rows: The number of this replica's rows.
        ticket: Tells which only fill up the batch. In the stock step, those are the last ones.
        size: What the step divides its loss by, or `None` if it is a step of the user's own.
    """
    compute, compiled = model.compute_metrics, private.compiled_metrics(model)
    flags, filling, before = ticket.filling, ticket.spare_rows, None
    if size is not None:
        before = backend.values.hold(private.loss_tracker(model).total.value, copy=True)

    def compute_metrics(*args: Any, **kwargs: Any) -> Any:
        _correct_losses(model, before, rows, filling, size)
        return compute(*args, **kwargs)

    def update_state(y: Nested, output: Nested, sample_weight: Nested = None) -> None:
        if size is None:
            in_order = functools.partial(_filling_last, flags)
            y, output, sample_weight = structure.map_tensors(in_order, (y, output, sample_weight))
        with contextlib.ExitStack() as stack:
            for group in private.metric_lists(compiled, y, output):
                update = functools.partial(_update, group.metrics, rows, filling)
                stack.enter_context(private.swapped(group, update_state=update))
            type(compiled).update_state(compiled, y, output, sample_weight)

    with contextlib.ExitStack() as stack:
        if size is not None:
            stack.callback(_compute.reset, _compute.set(compute_metrics))
            stack.enter_context(private.swapped(model, compute_metrics=_compute_metrics))
        if compiled is not None:
            stack.enter_context(private.swapped(compiled, update_state=update_state))
        yield


def correct_by_hand(model: keras.Model, grads: Gradients, x: Nested, ticket: Ticket) -> None:
    """Takes the filling out of the losses of a call of `gradients` on a drawn batch.

    The call has divided them by its rows. The total is to be over the size that its gradient is.
    """
    waiting = grads._rest.assignments
    for key in (
        id(mean.count) for mean in private.output_losses(model) if id(mean.count) in waiting
    ):
        after = waiting[key].after
        waiting[key] = waiting[key]._replace(after=after - ops.cast(ticket.spare_rows, after.dtype))
    if grads.loss is None:
        return
    (replica, count), dtype = replicas.place(), tensors.dtype_of(grads.loss)
    rows = ops.cast(tensors.rows(x) * count, "float32")
    factor = ops.cast(ops.where(ticket.is_valid, ops.divide_no_nan(rows, ticket.size), 1), dtype)
    penalties = [ops.sum(w.regularizer(w)) for w in model.trainable_weights if w.regularizer]
    penalty = sum(ops.cast(one, dtype) for one in penalties) * ops.cast(replica == 0, dtype)
    grads.loss = grads.loss * factor + backend.autodiff.detach(penalty) * (1 - factor)


def correct_outputs(model: keras.Model, filling: float | Tensor) -> None:
    """Takes so many rows out of each output's logged loss. They add nothing to its total."""
    for mean in private.output_losses(model):
        mean.update_state(ops.zeros((), mean.dtype), sample_weight=-filling)


def _filling_last(flags: Tensor, leaf: Tensor) -> Tensor:
    """Sorts the rows of a tensor that has as many as the batch."""
    if not len(leaf.shape):
        return leaf
    own, rows = tensors.rows(leaf), tensors.rows(flags)
    places = ops.arange(own)
    is_late = ops.logical_and(ops.take(flags, ops.minimum(places, rows - 1)), ops.equal(own, rows))
    return ops.take(leaf, ops.argsort(places + own * ops.cast(is_late, "int32")), axis=0)


def _correct_losses(
    model: keras.Model, before: MaybeTensor, rows: Any, filling: Tensor, size: Any
) -> None:
    """Makes each logged loss the mean over the examples that were drawn."""
    loss = private.loss_tracker(model)
    xp, before, total = numerics.of(before, loss.total.value)
    rows, weight = (
        (max(rows, 1), -float(filling)) if xp is np else (ops.cast(rows, "float32"), -filling)
    )
    # The step has added its loss, the examples' sum over `size`, once for each row.
    excess = (total - before) * (1 - size / replicas.place()[1] / rows)
    value = xp.where(filling > 0, excess / xp.maximum(filling, 1), 0)
    # A negative weight takes the filling out of a mean.
    loss.update_state(tensors.cast(value, loss.dtype), sample_weight=weight)
    correct_outputs(model, -weight)


def _update(
    metrics: list[keras.Metric],
    rows: Any,
    filling: Tensor,
    y: Nested,
    output: Nested,
    sample_weight: Tensor | None = None,
) -> None:
    own, mask = tensors.rows(output), private.get_mask(output)
    if sample_weight is not None and mask is not None:
        sample_weight = _spread(sample_weight, mask)
    # A step of the user's own may give its metrics other rows than those of its batch.
    if is_traced := backend.compiler.tracing():
        count = own - ops.cast(ops.where(ops.equal(own, rows), filling, 0), "int32")
    else:
        count = own - int(filling) * (own == rows)
    for metric in metrics:
        update = functools.partial(_update_rows, metric, (y, output, sample_weight))
        if not is_traced:
            if count:
                update(lambda leaf: leaf[:count])
        elif (values := private.values_of_mean(metric, y, output)) is None:
            if isinstance(own, int):
                _in_pieces(update, own, count)
            else:
                backend.compiler.when(count > 0, functools.partial(update, lambda x: x[:count]))
        elif len(values.shape):
            counts = ops.cast(ops.arange(own) < count, "float32")
            if sample_weight is None:
                weights = counts if mask is None else _spread(counts, mask)
            else:
                weights = sample_weight  # It is zero for the filling.
            metric.update_state(y, output, sample_weight=weights)
        else:  # One number for a whole batch cannot be put together from pieces.
            update(lambda leaf: leaf)


def _spread(weights: Tensor, mask: Tensor) -> Tensor:
    """A row's weight at each of its positions."""
    if len(weights.shape) != 1:
        return weights
    return ops.broadcast_to(
        ops.reshape(weights, (-1, *[1] * (len(mask.shape) - 1))), ops.shape(mask)
    )


def _update_rows(
    metric: keras.Metric, data: tuple[Nested, Nested, Nested], take: Callable[[Tensor], Tensor]
) -> None:
    def part(leaf: Tensor) -> Tensor:
        taken = take(leaf)
        if (mask := private.get_mask(leaf)) is not None:
            private.set_mask(taken, take(mask))
        return taken

    y, output, weights = structure.map_present(part, data)
    metric.update_state(y, output, sample_weight=weights)


def _in_pieces(update: Callable[..., None], rows: int, count: Tensor) -> None:
    """Updates with the first `count` rows, in a trace whose shapes cannot depend on `count`.

    Metrics differ in the shapes of weights that they take, and some ignore them. So there is one
    piece for each binary digit of `count`, and its update is kept if that digit is 1.
    """
    for digit in reversed(range(rows.bit_length())):
        size = 2**digit
        places = ops.minimum(count - count % (2 * size) + ops.arange(size), rows - 1)
        with state.Scope() as scope:
            update(functools.partial(ops.take, indices=places, axis=0))
        for variable, value in scope.updates.values():
            variable.assign(ops.where(count // size % 2 == 1, value, variable.value))
