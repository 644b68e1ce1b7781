"""Finds, in one model, the sites that a user has named or chosen."""

import difflib
import re
import warnings
from collections.abc import Callable, Iterator
from pathlib import PurePosixPath
from typing import Any

import keras

from keras_extgrad.compat import keras as private
from keras_extgrad.protocol.sites import FUSING, MODEL_OUTPUT, Address, Key, Site

Entry = tuple[str, Address, keras.Layer]


class NoMatch(ValueError):
    """The model has nothing of that name, as far as it is known."""


class Catalog:
    """The layers of a model by path, with the names of its taps.

    A layer that only groups others, as a stage does, sets `in_site_paths = False`. It is then
    left out of `paths` and of its sublayers' paths, but can still be named.

    Args:
        model: The model.
        taps: The names of its taps.
        obstacle: Says why no hook can sit at a site, if that is known.
        fused: The sites that exist only if a hook slows their layer down. No rule chooses them.
    """

    def __init__(
        self,
        model: keras.Model,
        taps: tuple[str, ...] = (),
        obstacle: Callable[[Key], str | None] | None = None,
        fused: frozenset[Key] = frozenset(),
    ) -> None:
        self.model, self.taps, self._obstacle, self._fused = model, taps, obstacle, fused
        self.entries = list(_walk(model, "", ()))

    def paths(self) -> dict[int, str]:
        """The first path of each layer, by its `id`."""
        found: dict[int, str] = {}
        for path, _, layer in self.entries:
            if getattr(layer, "in_site_paths", True):
                found.setdefault(id(layer), path)
        return found

    def in_loops(self) -> set[int]:
        """The `id` of each layer inside a recurrent layer that is not unrolled."""
        looping = [e[2] for e in self.entries if isinstance(e[2], keras.layers.RNN)]
        inside = (private.sublayers(rnn, recursive=True) for rnn in looping if not rnn.unroll)
        return {id(layer) for layers in inside for layer in layers}

    # Globs, classes and predicates

    def is_choice(self, site: Site) -> bool:
        """Whether `site` stands for all that it matches, and not for one thing."""
        if not isinstance(site.target, str):
            return site.is_rule
        is_exact = site.target in self.taps or self._matches(site)
        return bool(re.search(r"[*?\[]", site.target)) and not is_exact

    def choose(self, site: Site, subject: str) -> list[Site]:
        """The single sites that a choice comes to, less those that can have no hook."""
        chosen, passed_over = self._choose(site)
        if not chosen:
            reason = (
                f" '{passed_over[0][0]}' matches, but {passed_over[0][1]}" if passed_over else ""
            )
            raise NoMatch(
                f"{subject} is at {site}, which matches no site of model '{self.model.name}'."
                + (reason or " `model.sites()` lists the names.")
            )
        for path, obstacle in passed_over:
            warnings.warn(
                f"{subject} is at {site}, but not at '{path}', which {obstacle}", stacklevel=2
            )
        return chosen

    def _choose(self, site: Site) -> tuple[list[Site], list[tuple[str, str]]]:
        """The sites, and the layers with weights that were left out, each with the reason."""
        target, paths = site.target, self.paths()
        chosen, passed_over = list[Site](), list[tuple[str, str]]()
        is_glob, taken = isinstance(target, str), set[int]()
        # `"*"` is not to put a hook into every time step of every cell.
        hidden = self.in_loops() if is_glob and "/" not in target else set()
        for path, _, layer in self.entries:
            if paths.get(id(layer)) != path and not is_glob:
                continue
            if id(layer) in hidden or not _is_candidate(layer, site.side):
                continue
            if not _fits(target, path, layer):
                continue
            key = _key(layer, site.side)
            if site.side != "attention" and ("output", key[1]) in self._fused:
                continue
            if obstacle := self._obstacle and self._obstacle(key):
                passed_over += [(path, obstacle)] if layer.weights and site.side != "input" else []
            elif id(layer) not in taken:
                taken.add(id(layer))
                chosen.append(single := Site(layer, site.side))
                single.path = path
        taps = self.taps if is_glob and site.side == "output" else ()
        return chosen + [Site(name) for name in taps if _fits(target, name, None)], passed_over

    # One site

    def resolve(self, site: Site, subject: str) -> tuple[Key, keras.Layer | None]:
        """The site's key and layer."""
        if self._is_whole(site):
            return MODEL_OUTPUT, self.model
        if isinstance(site.target, str) and site.target in self.taps and site.side == "output":
            return ("tap", site.target), None
        matches = self._matches(site)
        if not matches:
            if site.name == "output":
                return MODEL_OUTPUT, self.model
            raise NoMatch(f"{subject} is at {site}, {self._unknown(site)}")
        if len({id(layer) for _, _, layer in matches}) > 1:
            raise ValueError(
                f"{subject} is at {site}, which is ambiguous: it could be any of "
                f"{[path for path, _, _ in matches]}. Give the whole path, or the layer itself."
            )
        path, _, layer = matches[0]
        if site.side == "attention":
            _check_attention(layer, f"{subject} is at {site}")
        if site.side == "preactivation" and not isinstance(layer, FUSING):
            raise ValueError(
                f"{subject} is at {site}, but that layer is a {type(layer).__name__}, and "
                "`preactivation_of` takes a dense or convolutional one. Name the tensor with `tap`."
            )
        if not isinstance(site.target, str):
            site.path = path
        elif site.address is not None:
            # A position means nothing in the next model that gets the hook.
            is_attribute = self._by_attribute(site.target) == matches
            site.target, site.address = site.target if is_attribute else path, None
        return _key(layer, site.side), layer

    def locate(self, site: Site) -> list[tuple[str, Address | None]]:
        """The paths and the addresses to save."""
        if self.is_choice(site):
            if self._obstacle is None and not site.is_rule:
                return [(site.path, None)]  # Until the model has seen data, its taps are unknown.
            return [place for single in self._choose(site)[0] for place in self.locate(single)]
        if self._is_whole(site):
            return [(site.path, ())]
        matches = self._matches(site)
        if len({id(layer) for _, _, layer in matches}) != 1:
            return [(site.path, site.address)]
        return [(site.path if isinstance(site.target, str) else matches[0][0], matches[0][1])]

    def _is_whole(self, site: Site) -> bool:
        whole = (self.model, getattr(self.model, "wrapped", None))
        named = site.address == () or any(site.target is model for model in whole)
        return named and site.side == "output"

    def _matches(self, site: Site) -> list[Entry]:
        if not isinstance(site.target, str):
            return [entry for entry in self.entries if entry[2] is site.target]
        by_name = (
            [entry for entry in self.entries if entry[0] == site.target]
            or [entry for entry in self.entries if entry[0].endswith(f"/{site.target}")]
            or self._by_attribute(site.target)
        )
        if site.address is None or (len(by_name) == 1 and not self._is_numbered(site.target)):
            return by_name
        return [entry for entry in self.entries if entry[1] == site.address] or by_name

    def _by_attribute(self, path: str) -> list[Entry]:
        """The layer at a path such as `"encoder.blocks.0"`, whose steps may also be names."""
        for found in (self.model, getattr(self.model, "wrapped", None)):
            for step in re.split(r"[./\[]", path.replace("]", "")):
                found = _member(found, step)
            if matches := [entry for entry in self.entries if entry[2] is found]:
                return matches
        return []

    def _is_numbered(self, path: str) -> bool:
        """Whether Keras may have made up a name in `path`, and would now make up another."""
        stems = {private.name_stem(layer) for _, _, layer in self.entries}
        return any(re.sub(r"_\d+$", "", name) in stems for name in path.split("/"))

    def _unknown(self, site: Site) -> str:
        if not isinstance(site.target, str):
            return f"but that layer is not part of model '{self.model.name}'. Use one of its own."
        names = {path.rpartition("/")[2]: path for path in reversed(self.paths().values())}
        names.update({name: name for name in (*self.paths().values(), *self.taps)})
        nearest = difflib.get_close_matches(site.target, names, n=3, cutoff=0.4)
        guesses = " or ".join(repr(path) for path in dict.fromkeys(names[n] for n in nearest))
        return (
            f"but model '{self.model.name}' has no such layer or tap. "
            f"{f'Did you mean {guesses}? ' if guesses else ''}`model.sites()` lists the names."
        )


def _key(layer: keras.Layer, side: str) -> Key:
    return ("output", id(private.softmax_of(layer))) if side == "attention" else (side, id(layer))


def _is_candidate(layer: keras.Layer, side: str) -> bool:
    if side in ("attention", "preactivation"):
        return isinstance(layer, private.ATTENTION if side == "attention" else FUSING)
    return getattr(layer, "in_site_paths", True) and not isinstance(layer, keras.layers.InputLayer)


def _fits(target: Any, path: str, layer: keras.Layer | None) -> bool:
    if isinstance(target, str):
        return PurePosixPath(path).match(target)
    return isinstance(layer, target) if isinstance(target, type) else bool(target(layer))


def _check_attention(layer: keras.Layer, where: str) -> None:
    if not isinstance(layer, private.ATTENTION):
        raise ValueError(
            f"{where}, but that layer is a {type(layer).__name__}, and `attention_of` takes a "
            "MultiHeadAttention or a GroupQueryAttention. Name the probabilities with `tap`."
        )
    if private.uses_flash(layer):
        raise ValueError(
            f"{where}, but that layer uses flash attention, which never forms the probabilities. "
            "Make it with `flash_attention=False`."
        )


def _member(holder: Any, name: str) -> Any:
    if isinstance(holder, dict):
        return holder.get(name)
    if isinstance(holder, list | tuple):
        return holder[int(name)] if name.isdigit() and int(name) < len(holder) else None
    if not isinstance(holder, keras.Layer):
        return None
    named = [layer for layer in private.sublayers(holder) if layer.name == name]
    return named[0] if named else getattr(holder, name, None)


def _walk(parent: keras.Layer, prefix: str, address: Address) -> Iterator[Entry]:
    is_model = isinstance(parent, keras.Model)
    # A subclass makes its layers anew when it is loaded, and Keras may then number them otherwise.
    inner = getattr(parent, "wrapped", None) or parent
    keeps_names = isinstance(inner, keras.Sequential | keras.Function)
    for position, layer in enumerate(parent.layers if is_model else private.sublayers(parent)):
        path, below = prefix + layer.name, (*address, layer.name if keeps_names else position)
        yield path, below, layer
        yield from _walk(
            layer, f"{path}/" if getattr(layer, "in_site_paths", True) else prefix, below
        )
