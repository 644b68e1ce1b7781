"""Splits a batch over replicas, and sums what they give."""

import contextvars
import dataclasses
import functools
import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import keras
from keras import ops

from keras_extgrad import backend
from keras_extgrad.backend.interface import Dealing
from keras_extgrad.core import update
from keras_extgrad.core.pending import Pending, is_overwritten
from keras_extgrad.core.plan import Plan
from keras_extgrad.protocol.ledger import Ledger
from keras_extgrad.protocol.part import Part
from keras_extgrad.values import structure, tensors
from keras_extgrad.values.types import Nested, Tensor


def as_one() -> AbstractContextManager[Any]:
    """The context of a loss of these rows, which Keras is not to divide among the replicas."""
    return backend.replicas.as_one()


def part_of(x: Nested, y: Nested, sample_weight: Nested) -> Part:
    """This replica's rows, and their place in the whole batch."""
    part = alone(x, y, sample_weight)
    if part.replicas == 1:
        return part
    rows = ops.cast(tensors.rows(x), "float32")
    return dataclasses.replace(part, size=backend.replicas.all_sum([rows])[0], rows=rows)


def alone(x: Nested, y: Nested = None, sample_weight: Nested = None) -> Part:
    """This replica's rows as a batch of their own, for a call in which replicas need not meet."""
    replica, count = place()
    size = tensors.batch_size(x)
    return Part(x, y, sample_weight, size, replica=replica, replicas=count, may_be_empty=count > 1)


def apply(plan: Plan, pending: Pending) -> dict[str, Tensor]:
    """`update.apply` for the sum of all replicas' steps."""
    whole = _summed(pending)
    step = functools.partial(update.run, update.of_model(plan, pending), whole)
    faults = backend.replicas.once(step, update.due(pending))
    update.track(plan, whole.loss, pending.rows)
    return faults


def report(plan: Plan, pending: Pending) -> None:
    """Adds the loss and the hooks' logs of a step of `evaluate` to the model's metrics."""
    whole = _summed(pending)
    update.track(plan, whole.loss, pending.rows)
    if logged := whole.ledger.of("log"):
        once(lambda: plan.hookset.logs.add(logged))


def once(function: Callable[[], None]) -> None:
    """Runs `function` for all replicas of a process, with the tensors and context of the first."""
    context = contextvars.copy_context()
    backend.replicas.once(lambda _: context.run(function), {})


def _summed(pending: Pending) -> Pending:
    """The sum of all replicas' steps, less their own assignments."""
    if backend.replicas.count() == 1:
        return pending
    summed = pending.weights, pending.loss, pending.rows, pending.by_loss, pending.losses
    backend.replicas.check_alike(_layout(pending))
    leaves, skeleton = structure.flatten(summed)
    leaves = backend.replicas.all_sum(leaves)
    weights, loss, rows, by_loss, losses = structure.unflatten(skeleton, leaves)
    for index, value in enumerate(pending.weights or ()):
        if value is not None and is_overwritten(pending.variables, index):
            weights[index] = ops.max(backend.replicas.all_gather(value[None]), axis=0)
    ledger = summed_ledger(pending.ledger)
    sums = {"weights": weights, "loss": loss, "rows": rows, "by_loss": by_loss, "losses": losses}
    return dataclasses.replace(pending, ledger=ledger, updates={}, **sums)


def _layout(pending: Pending) -> dict[str, Any]:
    """What has to be the same in all replicas. Each process has other `id`s for the same hooks."""

    def label(key: Any) -> Any:
        # The numbers in automatic names depend on what else a process has made.
        return re.sub(r"_\d+", "", str(key[1] if isinstance(key, tuple) else key))

    return {
        "no gradient for the weights": [
            i for i, g in enumerate(pending.weights or ()) if g is None
        ],
        "entries": [(kind, label(key)) for kind, key in pending.ledger.entries],
        "tensors in those": len(structure.flatten(pending.ledger)[0]),
        "assigned variables": [tuple(v.shape) for v, _ in pending.updates.values()],
    }


def summed_ledger(ledger: Ledger) -> Ledger:
    if backend.replicas.count() == 1:
        return ledger
    leaves, skeleton = structure.flatten(ledger.without("list"))
    result = structure.unflatten(skeleton, backend.replicas.all_sum(leaves))
    for key, value in ledger.of("list").items():
        result.add("list", key, structure.map_present(backend.replicas.all_gather, value))
    return result


# Where code runs


def place() -> tuple[Any, int]:
    """Which replica the running code is, as a number or a tensor, and how many there are."""
    return backend.replicas.index(), backend.replicas.count()


def are_threads() -> bool:
    """Whether the running code is one of several replicas that share a process and its objects."""
    return backend.replicas.count() > 1 and not backend.replicas.are_apart


def are_processes() -> bool:
    """Whether it is one of several replicas that each have a process and a model of their own."""
    return backend.replicas.count() > 1 and backend.replicas.are_apart


def processes() -> int:
    """The number of processes that train the model together."""
    return backend.replicas.processes()


def dealing(model: keras.Model | None) -> Dealing:
    """How `fit` deals out the batches of a dataset to the replicas of `model`."""
    return backend.replicas.dealing(model)


def from_processes(model: keras.Model | None, numbers: list[int]) -> list[list[int]]:
    """The 64-bit integers that each process gives, outside a step. All have to call it."""
    return backend.replicas.from_processes(model, numbers)


def separate_models() -> int:
    """The number of processes that train together, unless Keras takes them for one model."""
    return processes() if backend.replicas.are_apart else 1


def share_layers(part: Part) -> bool:
    """Whether other replicas may call the same layer objects during a pass over `part`."""
    return part.replicas > 1 or part.counts is not None


def have_copies() -> bool:
    """Whether the running code is under a strategy that keeps copies of the variables."""
    return backend.replicas.distributed()


def check_strategy(model: keras.Model, variables: dict[str, list[Any]]) -> None:
    """Raises if the replicas of `model` cannot use these variables, listed by their owner."""
    backend.replicas.check(model, variables)


def check_copies(model: keras.Model, variables: Callable[[], dict[str, list[Any]]]) -> None:
    """The same in a step, where only a strategy in force can be the wrong one."""
    if have_copies():
        check_strategy(model, variables())


def check_inside(model: keras.Model) -> None:
    if backend.replicas.in_none():
        raise ValueError(
            f"Model '{model.name}' is asked for gradients inside `strategy.scope()` but in no "
            "replica, where Keras would still divide the loss by the number of replicas. Make "
            "the call inside `strategy.run`, or after leaving the scope."
        )
