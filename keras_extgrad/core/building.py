"""Builds hooks, and makes other variables, wherever a step happens to ask for them."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras

from keras_extgrad import backend
from keras_extgrad.compat import keras as private
from keras_extgrad.core import dry_run
from keras_extgrad.core.plan import Plan
from keras_extgrad.core.survey import Survey
from keras_extgrad.protocol import learning
from keras_extgrad.protocol.context import Phase
from keras_extgrad.protocol.hook import GradientHook, ModelSpec, on_activation, overrides
from keras_extgrad.protocol.part import Part
from keras_extgrad.protocol.sites import MODEL_OUTPUT
from keras_extgrad.values import structure, tensors
from keras_extgrad.values.types import Nested


@contextlib.contextmanager
def making_variables(model: keras.Model) -> Iterator[None]:
    """A context in which new variables of `model` get real values, even inside a trace."""
    with backend.compiler.outside_trace(), private.isolated(), backend.training.scope_of(model):
        yield


def describe(
    plan: Plan, hook: GradientHook, survey: Survey, inputs: Nested, labels: Nested
) -> None:
    """Gives `hook` its `spec`."""
    places = plan.places[id(hook)]
    known = {p.name: survey.activations[k] for k, p in places.items() if k in survey.activations}
    old = hook.spec if hook.built else None
    known = known if old is None else {**old.sites, **known}  # Hooks go by their order.
    hook.spec = ModelSpec(inputs, labels, survey.activations.get(MODEL_OUTPUT), known)
    hook.spec.late_sites = set() if old is None else old.late_sites | {*known} - {*old.sites}
    hook.spec.output_sites = {p.name for k, p in places.items() if k in survey.outline.at_output}
    own, weights = plan.weights_seen_by(hook), plan.model.trainable_weights
    hook.spec.weights = [
        w for w in weights if (not hook.at or id(w) in own) and not w.overwrite_with_gradient
    ]


def build(plan: Plan, hook: GradientHook) -> None:
    """Builds a hook that has its `spec`."""
    assert hook.spec is not None
    inputs = structure.flatten(hook.spec.inputs)[0]
    rows = inputs[0].shape[0] if inputs and inputs[0].shape else 1

    def shape(spec: Any) -> tuple[int | None, ...] | None:
        found = tuple(spec.shape) if isinstance(spec, keras.KerasTensor) else None
        return (None, *found[1:]) if found and found[0] == rows else found

    shapes = {name: keras.tree.map_structure(shape, s) for name, s in hook.spec.sites.items()}
    with making_variables(plan.model), learning.making(hook):
        hook.build(shapes)
    build_layers(plan, hook)


def build_layers(plan: Plan, hook: GradientHook) -> None:
    """Builds the layers of a built hook that wait for its first `on_activation`."""
    spec: Any = hook.spec

    def call(given: Any) -> None:
        x, y, activations = given
        phase = Phase(Part(x, y, size=tensors.batch_size(x)), plan.hookset.step)
        for name, activation in activations.items():
            on_activation(hook, activation, phase.context(hook, name, activation, 0))

    if overrides(hook, "on_activation") and learning.has_unbuilt_layers(hook):
        # If this fails, the real call raises the error, or says to build the layers.
        with backend.training.scope_of(plan.model), contextlib.suppress(Exception):
            dry_run.output_spec(call, tensors.for_any_batch((spec.inputs, spec.labels, spec.sites)))
    backend.training.start_alike(hook.variables)
