"""Settles, before any step runs, which hook sits where in a model."""

import contextlib
import copy
import dataclasses
import functools
import types
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import keras

from keras_extgrad import backend
from keras_extgrad.compat import keras as private
from keras_extgrad.core import probe
from keras_extgrad.core.survey import Outline, Survey
from keras_extgrad.protocol import learning, sites
from keras_extgrad.protocol.catalog import NoMatch
from keras_extgrad.protocol.context import Phase
from keras_extgrad.protocol.hook import (
    GradientHook,
    ModelSpec,
    Participant,
    is_read_only,
    on_activation,
    overrides,
)
from keras_extgrad.protocol.part import Part
from keras_extgrad.protocol.sites import MODEL_OUTPUT, Key
from keras_extgrad.values import structure, tensors
from keras_extgrad.values.types import Nested, Tensor

# The sites whose gradients a caller asks for, each with the names that it goes by.
Watched = dict[Key, tuple[str, ...]]


class Network:
    """What hooks need of a model, besides the public members of `keras.Model`.

    It does not keep the model alive. Compilers cache a step's derivatives, which lead here, where
    the garbage collector cannot follow.

    Args:
        model: The model.
        step: Gives the number of steps applied so far.

    Attributes:
        grow: A weak reference to the method that takes news of a site, and gives the new plan.
        outline: Where its sites lie, as of the last survey.
        warned: What its user has been warned of.
    """

    grow: Any = None

    def __init__(self, model: keras.Model, step: Callable[[], Tensor]) -> None:
        self._model: Any = weakref.ref(model)
        self.step, self.outline, self.warned = step, Outline(), set[str]()

    @property
    def model(self) -> keras.Model:
        return self._model()


class SteppedNetwork(Network):
    """A model whose steps this package runs.

    Args:
        model: The model.
        call: Its method that runs it on inputs in a mode, as stock `fit` would.
        counter: The number of steps applied so far.
        has_own_call: Whether it does more than call a model that it wraps.
        has_own_loss: Whether `compute_loss` is overridden.

    Attributes:
        jit_request: The `jit_compile` that the model was compiled with.
        whole_batch: False if each micro-batch and replica is a batch of its own.
    """

    jit_request: Any = "auto"
    whole_batch = True

    def __init__(
        self,
        model: keras.Model,
        call: Callable[[Nested, bool], Nested],
        counter: keras.Variable,
        *,
        has_own_call: bool,
        has_own_loss: bool,
    ) -> None:
        super().__init__(model, lambda: counter.value)
        self._call: Any = weakref.WeakMethod(call)
        self.counter, self.has_own_call, self.has_own_loss = counter, has_own_call, has_own_loss

    def call(self, x: Nested, training: bool) -> Nested:
        return self._call()(x, training)


class Place(NamedTuple):
    """One site of a hook: its name there, and the layer whose weights go with it, if any."""

    name: str
    layer: keras.Layer | None = None


class Plan:
    """One list of hooks on one model. It never changes: other hooks or layers get a new plan.

    Attributes:
        layers: The model's layers, at any depth.
        places: The sites of each hook, by its `id`.
        forward: The hooks that see activations at each site, each with its name for the site.
        backward: Those that see gradients.
        output_is_read: Whether one of those may read `ctx.output_gradient`.
        participants: The hooks and layers that take part in the update.
        unmatched: What is wrong if a partial survey has shown all that there is.
        known: The sites that a survey or a pass has reached.
        idle: The `id` of each hook that is paused.
        findings: What trials have found out about the model, which `compile` forgets.
    """

    def __init__(
        self, network: Any, hooks: tuple[GradientHook, ...], survey: Survey | None
    ) -> None:
        self.network, self.hooks = network, hooks
        self.layers = private.sublayers(self.model, recursive=True)
        self.unmatched: list[str] = []
        self.findings: dict[Any, Any] = {}
        self.places = {id(hook): _places(hook, survey, self.unmatched) for hook in hooks if survey}
        self.forward = self._by_site(self.having("on_activation"))
        self.backward = self._by_site(list(filter(sees_gradients, hooks)))
        self.output_is_read = any(
            not is_read_only(hook.on_gradient) or overrides(hook, "on_loss_gradients")
            for hook in filter(sees_gradients, hooks)
        )
        self.combiners = self.having("on_loss_gradients")
        self.example_hooks = self.having("on_example_norms")
        self.weight_hooks = self.having("on_weight_gradients")
        self.supplied = any(hook.supplies_gradient for hook in hooks)
        self.participants = [p for p in (*hooks, *self.layers) if isinstance(p, Participant)]
        self.idle, self.is_paused = frozenset[int](), False
        self.known = {*survey.activations, *survey.outline.in_control_flow} if survey else set()
        self._by_id = {id(layer): layer for layer in self.layers} if survey and hooks else {}
        self._check_no_stored_calls()

    def _check_no_stored_calls(self) -> None:
        """A method that was looked up before the hooks came leads past them."""
        hooked = self.forward | self.backward
        for holder in (self.model, *self.layers) if hooked else ():
            for name, value in vars(holder).items():
                is_call = isinstance(value, types.MethodType) and value.__name__ == "call"
                if not is_call or (layer := value.__self__) is holder:
                    continue
                found = [hooked.get((side, id(layer)), []) for side in ("output", "input")]
                for hook, site in found[0] + found[1]:
                    raise ValueError(
                        f"Hook '{hook.name}' is at '{site}', but `{name}` of '{holder.name}' holds "
                        "that layer's `call`, which goes past the hook. Store the layer itself."
                    )

    @functools.cached_property
    def paused(self) -> "Plan":
        """The plan of a forward pass under `kx.paused`."""
        plan = copy.copy(self)
        plan.is_paused = True
        plan.backward, plan.combiners, plan.output_is_read, plan.supplied = {}, [], False, False
        plan.example_hooks, resting = [], (*filter(sees_gradients, self.hooks), *self.example_hooks)
        plan.idle = frozenset(map(id, resting))
        plan.idle -= set(map(id, self.weight_hooks))
        return plan

    @functools.cached_property
    def runs_only_keras(self) -> bool:
        """True if the model has no code of a user's, which might have a derivative of its own."""
        if self.network.has_own_call or self.network.has_own_loss or self.forward:
            return False
        code: list[object] = []
        for layer in self.layers:
            graph = private.functional(layer)
            code += [layer, *(() if graph is None else graph.operations)]
            functions = ("activation", "function", "activity_regularizer")
            code += [v for k, v in vars(layer).items() if k.endswith(functions) and v]
        return all(map(private.is_stock, code))

    @property
    def model(self) -> keras.Model:
        return self.network.model

    @property
    def optimizer(self) -> keras.Optimizer | None:
        return getattr(self.model, "optimizer", None)

    def is_news(self, key: Key) -> bool:
        """Whether a pass has reached a site of the model of which the plan knows nothing."""
        return (
            key not in self.known
            and bool(self._by_id)
            and (key[0] == "tap" or key[1] in self._by_id)
        )

    def layers_at(self, keys: Iterable[Key]) -> list[keras.Layer]:
        return [self._by_id[key] for key in {key[1] for key in keys} if key in self._by_id]

    def check_matched(self) -> None:
        """Raises for a name that no call so far has matched."""
        if self.unmatched:
            raise ValueError(self.unmatched[0])

    def warn_of_uncalled(self, survey: Survey) -> None:
        """Once, for the sites that a user has named and that no pass has reached."""
        if "calls" in self.network.warned:
            return
        self.network.warned.add("calls")
        for key, hooks in (self.forward | self.backward).items():
            for hook, name in hooks if key not in self.known and key != MODEL_OUTPUT else ():
                if any(site.name == name for site in hook.at):
                    why = survey.never_calls()
                    warnings.warn(
                        f"Hook '{hook.name}' is at '{name}', which so far {why}", stacklevel=2
                    )

    def describe(self, hook: GradientHook, survey: Survey, inputs: Nested, labels: Nested) -> None:
        """Gives `hook` its `spec`."""
        places = self.places[id(hook)]
        known = {
            p.name: survey.activations[k] for k, p in places.items() if k in survey.activations
        }
        old = hook.spec if hook.built else None
        known = known if old is None else {**old.sites, **known}  # Hooks go by their order.
        hook.spec = ModelSpec(inputs, labels, survey.activations.get(MODEL_OUTPUT), known)
        hook.spec.late_sites = set() if old is None else old.late_sites | {*known} - {*old.sites}
        hook.spec.output_sites = {
            p.name for k, p in places.items() if k in survey.outline.at_output
        }
        own, weights = self.weights_seen_by(hook), self.model.trainable_weights
        hook.spec.weights = [
            w for w in weights if (not hook.at or id(w) in own) and not w.overwrite_with_gradient
        ]

    def build(self, hook: GradientHook) -> None:
        """Builds a hook that has its `spec`."""
        assert hook.spec is not None
        inputs = structure.flatten(hook.spec.inputs)[0]
        rows = inputs[0].shape[0] if inputs and inputs[0].shape else 1

        def shape(spec: Any) -> tuple[int | None, ...] | None:
            found = tuple(spec.shape) if isinstance(spec, keras.KerasTensor) else None
            return (None, *found[1:]) if found and found[0] == rows else found

        shapes = {name: keras.tree.map_structure(shape, s) for name, s in hook.spec.sites.items()}
        scope = backend.replicas.scope_of(self.model)
        with backend.compiler.outside_trace(), private.isolated(), scope, learning.making(hook):
            hook.build(shapes)
        self.build_layers(hook)

    def build_layers(self, hook: GradientHook) -> None:
        """Builds the layers of a built hook that wait for its first `on_activation`."""
        spec: Any = hook.spec

        def call(given: Nested) -> None:
            x, y, activations = given
            phase = Phase(Part(x, y, size=tensors.batch_size(x)), self.network.step)
            for name, activation in activations.items():
                on_activation(hook, activation, phase.context(hook, name, activation, 0))

        if overrides(hook, "on_activation") and learning.has_unbuilt_layers(hook):
            # If this fails, the real call raises the error, or says to build the layers.
            with backend.replicas.scope_of(self.model), contextlib.suppress(Exception):
                probe.output_spec(
                    call, tensors.for_any_batch((spec.inputs, spec.labels, spec.sites))
                )
        backend.replicas.align(hook.variables)

    def having(self, method: str) -> list[GradientHook]:
        return [hook for hook in self.hooks if overrides(hook, method)]

    def weights_seen_by(self, hook: GradientHook) -> set[int]:
        """The `id` of each weight of the layers in the hook's `at`."""
        layers = [place.layer for place in self.places[id(hook)].values()]
        return {id(w) for layer in layers if layer is not None for w in layer.weights}

    def _by_site(self, hooks: list[GradientHook]) -> dict[Key, list[tuple[GradientHook, str]]]:
        table: dict[Key, list[tuple[GradientHook, str]]] = {}
        for hook in hooks:
            for key, place in self.places[id(hook)].items():
                table.setdefault(key, []).append((hook, place.name))
        return table


def watched(at: tuple[sites.Site, ...], survey: Survey) -> Watched:
    found, subject = Watched(), "A requested gradient"
    survey = dataclasses.replace(survey, is_partial=False)
    for site, key, _, _ in _resolved(at, survey, subject, []):
        survey.check(key, site.name, subject)
        found[key] = (*found.get(key, ()), site.name)
    return found


def sees_gradients(hook: GradientHook) -> bool:
    by_loss = overrides(hook, "on_loss_gradients") and bool(hook.at)
    return by_loss or overrides(hook, "on_gradient")


def _resolved(
    at: tuple[sites.Site, ...], survey: Survey, subject: str, unmatched: list[str]
) -> Iterator[tuple[sites.Site, Key, keras.Layer | None, bool]]:
    """Each single site, its key and layer, and whether it was one of a choice."""
    catalog = survey.catalog()
    for given in at:
        is_choice = catalog.is_choice(given)
        try:
            for site in catalog.choose(given, subject) if is_choice else [given]:
                yield site, *catalog.resolve(site, subject), is_choice
        except NoMatch as error:
            # A call that is still to come may have such a tap, or build such a layer.
            is_built = all(layer.built for _, _, layer in catalog.entries)
            if not survey.is_partial or (is_built and not isinstance(given.target, str)):
                raise ValueError(*error.args) from None
            unmatched.append(str(error))


def _places(hook: GradientHook, survey: Survey, unmatched: list[str]) -> dict[Key, Place]:
    subject, sees_activations = f"Hook '{hook.name}'", overrides(hook, "on_activation")
    is_called = sees_gradients(hook) or sees_activations
    if not hook.at:
        names = survey.names()
        if (chosen := hook.default_sites(list(names))) is not None:
            return _default_places(sites.parse(chosen) if chosen else (), names, survey)
        if is_called:
            survey.check(MODEL_OUTPUT, "output", subject)
        return {MODEL_OUTPUT: Place("output")}
    found, named = dict[Key, Place](), set[Key]()
    for site, key, layer, is_choice in _resolved(hook.at, survey, subject, unmatched):
        if key in named and not is_choice:
            raise ValueError(f"{subject} names one site twice: '{found[key].name}' and {site}.")
        named.update(() if is_choice else [key])
        if is_called:
            survey.check(key, site.name, subject, sees_activations=sees_activations)
        elif layer is None and not is_choice:
            raise ValueError(f"{subject} sees only weights, but {site} is a tap. Name a layer.")
        found.setdefault(key, Place(site.name, layer if site.side == "output" else None))
    return found


def _default_places(
    chosen: tuple[sites.Site, ...], names: dict[str, Key], survey: Survey
) -> dict[Key, Place]:
    """A hook's own choice of sites, less the inputs that have no gradient."""
    found = {}
    for site in chosen:
        key = names[site.path] if site.side == "output" else ("input", names[site.path][1])
        if not survey.obstacle(key):
            found[key] = Place(site.name)
    return found
