"""Finds the sites of a model that a hook, or a caller's `at`, comes to."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import keras

from keras_extgrad.core.survey import Survey
from keras_extgrad.protocol import sites
from keras_extgrad.protocol.catalog import NoMatch
from keras_extgrad.protocol.hook import GradientHook, overrides
from keras_extgrad.protocol.sites import MODEL_OUTPUT, Key

# The sites whose gradients a caller asks for, each with the names that it goes by.
Watched = dict[Key, tuple[str, ...]]


class Place(NamedTuple):
    """One site of a hook: its name there, and the layer whose weights go with it, if any."""

    name: str
    layer: keras.Layer | None = None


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


def places(hook: GradientHook, survey: Survey, unmatched: list[str]) -> dict[Key, Place]:
    """The sites of `hook`. `unmatched` gets the errors that a later call may still make void."""
    found = _places(hook, survey, unmatched)
    for key, place in found.items() if overrides(hook, "around_call") else ():
        if key[0] != "output":
            raise ValueError(
                f"Hook '{hook.name}' runs around the call of a layer, but is at '{place.name}'. "
                "Name some of the model's layers in `at`, such as its blocks."
            )
    return found


def _places(hook: GradientHook, survey: Survey, unmatched: list[str]) -> dict[Key, Place]:
    subject, sees_activations = f"Hook '{hook.name}'", overrides(hook, "on_activation")
    is_called = sees_gradients(hook) or sees_activations or overrides(hook, "around_call")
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
        has_weights = site.side in ("output", "preactivation")
        found.setdefault(key, Place(site.name, layer if has_weights else None))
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
