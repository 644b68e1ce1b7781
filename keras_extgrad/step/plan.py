"""Settles, before any step runs, which hook sits where in a model."""

import weakref
from collections.abc import Callable
from typing import Any, Final, NamedTuple

import keras

from keras_extgrad import private
from keras_extgrad.protocol import sites
from keras_extgrad.protocol.hook import GradientHook, Participant, only_reads_grad, overrides
from keras_extgrad.protocol.sites import MODEL_OUTPUT, Key
from keras_extgrad.step.probe import Survey
from keras_extgrad.values.types import Nested

# The sites whose gradients a caller asks for, each with the names that it goes by.
Watched = dict[Key, tuple[str, ...]]


class Network:
    """What a step needs of its model, besides the public members of `keras.Model`.

    It does not keep the model alive. Compilers cache a step's derivatives, which lead here, where
    the garbage collector cannot follow.

    Args:
        model: The model.
        call: Its method that runs it on inputs in a mode, as stock `fit` would.
        step: The number of steps applied so far.
        has_own_loss: Whether `compute_loss` is overridden.
    """

    def __init__(
        self,
        model: keras.Model,
        call: Callable[[Nested, bool], Nested],
        step: keras.Variable,
        has_own_loss: bool,
    ) -> None:
        self._model: Any = weakref.ref(model)
        self._call: Any = weakref.WeakMethod(call)
        self.step, self.has_own_loss = step, has_own_loss

    @property
    def model(self) -> keras.Model:
        return self._model()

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
    """

    def __init__(
        self, network: Network, hooks: tuple[GradientHook, ...], survey: Survey | None
    ) -> None:
        self.network: Final = network
        self.hooks: Final = hooks
        self.layers: Final = private.sublayers(self.model, recursive=True)
        self.places: Final = {id(hook): _places(hook, survey) for hook in hooks if survey}
        self.forward: Final = self._by_site(self.having("on_activation"))
        self.backward: Final = self._by_site(list(filter(_sees_gradients, hooks)))
        self.output_is_read: Final = any(
            not only_reads_grad(hook) or overrides(hook, "on_loss_gradients")
            for hook in filter(_sees_gradients, hooks)
        )
        self.combiners: Final = self.having("on_loss_gradients")
        self.weight_hooks: Final = self.having("on_weight_gradients")
        self.supplied: Final = any(hook.supplies_gradient for hook in hooks)
        self.participants: Final = [p for p in (*hooks, *self.layers) if isinstance(p, Participant)]

    @property
    def model(self) -> keras.Model:
        return self.network.model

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
    catalog, found, subject = survey.catalog(), Watched(), "A requested gradient"
    for site in at:
        key, _ = catalog.resolve(site, subject)
        survey.check(key, site.name, subject)
        found[key] = (*found.get(key, ()), site.name)
    return found


def _sees_gradients(hook: GradientHook) -> bool:
    by_loss = overrides(hook, "on_loss_gradients") and bool(hook.at)
    return by_loss or overrides(hook, "on_gradient")


def _places(hook: GradientHook, survey: Survey) -> dict[Key, Place]:
    subject = f"Hook '{hook.name}'"
    is_called = _sees_gradients(hook) or overrides(hook, "on_activation")
    if not hook.at:
        names = survey.names()
        if (chosen := hook.default_sites(list(names))) is not None:
            return _default_places(sites.parse(chosen) if chosen else (), names, survey)
        if is_called:
            survey.check(MODEL_OUTPUT, "output", subject)
        return {MODEL_OUTPUT: Place("output")}
    catalog, found = survey.catalog(), dict[Key, Place]()
    for site in hook.at:
        key, layer = catalog.resolve(site, subject)
        if key in found:
            raise ValueError(f"{subject} names one site twice: '{found[key].name}' and {site}.")
        if is_called:
            survey.check(key, site.name, subject)
        elif layer is None:
            raise ValueError(f"{subject} sees only weights, but {site} is a tap. Name a layer.")
        found[key] = Place(site.name, layer if site.side == "output" else None)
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
