"""Finds the places in which a pass can keep something of its rows, and puts them back.

A scope holds back assignments to Keras's variables. It does not see the backend's own variables
and buffers, nor Python's attributes and containers.
"""

import contextlib
import dis
import functools
import re
import types
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from keras_extgrad.compat import keras as private
from keras_extgrad.core.plan import Plan
from keras_extgrad.per_example.backends import framework
from keras_extgrad.values import state, structure
from keras_extgrad.watch import kinds
from keras_extgrad.watch.snapshots import Place, Snapshot
from keras_extgrad.watch.walk import snapshot


def statistics(plan: Plan, updates: state.Updates) -> list[str]:
    """The paths of the variables among `updates` whose new values may tell of the data."""
    harmless = {*map(id, plan.model.metrics_variables), *of_weights_alone(plan)} if updates else ()
    assigned = [variable for key, (variable, _) in updates.items() if key not in harmless]
    return [variable.path for variable in assigned if not private.is_seed_state(variable)]


def of_weights_alone(plan: Plan) -> set[int]:
    """The `id` of each variable that a layer of Keras assigns without looking at its input."""
    spectral = [x for x in plan.layers if type(x) is keras.layers.SpectralNormalization and x.built]
    return {id(variable) for layer in spectral for variable in (layer.kernel, layer.vector_u)}


@contextlib.contextmanager
def forgetting(plan: Plan, before: Snapshot) -> Iterator[list[str]]:
    """A context after which the list names the state that the code inside has kept.

    That state is then as it was `before`.
    """
    model, kept = plan.model, list[str]()
    skipped = {*map(id, model.metrics_variables), *map(id, private.seed_states(model))}
    held = [(v.path, private.stored_value(v)) for v in model.variables if id(v) not in skipped]
    for place, value in before.values.items():
        for item in value if isinstance(value, tuple) else [value]:
            if framework.holds_state(item):
                held.append((_name(before, place), item))
    with framework.restoring(model, held) as written, attributes(plan) as assigned:
        yield kept
    kept += written + assigned
    if not before.is_current():
        now = snapshot(before.roots)
        for place in now.read.intersection(before.changes(now)):
            if _has_data(now.values.get(place)):
                kept.append(_name(now, place))
                before.put_back(place)


def _name(found: Snapshot, place: Place) -> str:
    return re.sub("[`']", "", found.describe(place))


@contextlib.contextmanager
def attributes(plan: Plan) -> Iterator[list[str]]:
    """Takes back the data that the user's layers and hooks leave in their attributes.

    Most serve only the same pass, such as an activation for the loss. The list gets the names of
    those that a method reads before it sets them, which are meant to last.
    """
    parts: list[Any] = [plan.model, *plan.layers, *plan.hooks]
    owners = [part for part in parts if not kinds.is_stock_class(type(part))]
    saved, lasting = [(owner, dict(vars(owner))) for owner in owners], list[str]()
    try:
        yield lasting
    finally:
        for owner, old in saved:
            for name, value in list(vars(owner).items()):
                if value is old.get(name) or name in private.BOOKKEEPING or not _has_data(value):
                    continue
                lasting += [f"{owner.name}/{name}"] * (name in _updated(owner.__class__))
                del vars(owner)[name]
                vars(owner).update({name: old[name]} if name in old else {})


def _has_data(value: Any) -> bool:
    """Whole numbers are left out, since they count calls. An array's contents come as bytes."""
    leaves = keras.tree.flatten(value)
    return any(structure.is_tensor(v) or isinstance(v, float | bytes | np.generic) for v in leaves)


@functools.lru_cache(maxsize=256)
def _updated(cls: type) -> set[str]:
    """The attributes that a method of `cls` reads, and sets further down."""
    found, bases = set(), [base for base in cls.__mro__ if not kinds.is_stock_class(base)]
    for method in (value for base in bases for value in vars(base).values()):
        read = set()
        for step in dis.get_instructions(method) if isinstance(method, types.FunctionType) else ():
            if step.opname == "LOAD_ATTR":
                read.add(step.argval)
            elif step.opname == "STORE_ATTR" and step.argval in read:
                found.add(step.argval)
    return found
