"""Names the places in a model that a gradient passes, and finds them."""

import contextlib
import contextvars
import difflib
import re
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import keras

from keras_extgrad import private

# ("output" or "input", the id of a layer), ("tap", its name), or MODEL_OUTPUT.
Key = tuple[str, Hashable]
MODEL_OUTPUT: Key = ("model", None)

# The way down to a layer: a name where names are saved, and otherwise a position.
Address = tuple[str | int, ...]


class Site:
    """A site as a user names it. It belongs to no model, so one hook can serve several.

    Attributes:
        target: A layer or a name.
        address: Where the layer was in the model that the site has just been loaded with.
    """

    def __init__(self, target: Any, side: str = "output", address: Any = None) -> None:
        if not isinstance(target, str | keras.Layer):
            raise TypeError(
                "A site is a layer, a layer's name or path, a `tap` name or `input_of(layer)`, "
                f"but got {target!r}. To name a tensor, use `tap(tensor, name)`."
            )
        self.target, self.side = target, side
        self.path: str = target if isinstance(target, str) else target.name
        self.address: Address | None = None if address is None else tuple(address)

    @property
    def name(self) -> str:
        return self.path if self.side == "output" else f"input_of({self.path})"

    def __repr__(self) -> str:
        return repr(self.name)

    def get_config(self) -> dict[str, Any]:
        catalog = _saving.get()
        path, address = (self.path, self.address) if catalog is None else catalog.locate(self)
        return {"path": path, "side": self.side, "address": address}


_saving: contextvars.ContextVar["Catalog | None"] = contextvars.ContextVar("saving", default=None)


@contextlib.contextmanager
def saved_with(model: keras.Model) -> Iterator[None]:
    """Makes the config of each site say where it is in `model`."""
    token = _saving.set(Catalog(model))
    try:
        yield
    finally:
        _saving.reset(token)


def input_of(layer: keras.Layer | str) -> Site:
    """The site at a layer's first argument. It sees the gradient that comes through that layer."""
    return Site(layer, "input")


def parse(at: Any) -> tuple[Site, ...]:
    """The sites that an `at` argument names."""
    if at is None:
        return ()
    if isinstance(at, list | tuple):
        if not at:
            raise ValueError("`at` is empty. Name at least one site, or leave `at` out.")
        return tuple(site for item in at for site in parse(item))
    if isinstance(at, Mapping) and "path" in at:
        return (Site(at["path"], at["side"], at["address"]),)
    return (at if isinstance(at, Site) else Site(at),)


class Catalog:
    """The layers of a model by path, with the names of its taps.

    A layer that only groups others, as a stage does, sets `in_site_paths = False`. It is then
    left out of `paths` and of its sublayers' paths, but can still be named.
    """

    def __init__(self, model: keras.Model, taps: tuple[str, ...] = ()) -> None:
        self.model, self.taps = model, taps
        self.entries = list(_walk(model, "", ()))

    def paths(self) -> dict[int, str]:
        """The first path of each layer, by its `id`."""
        found: dict[int, str] = {}
        for path, _, layer in self.entries:
            if getattr(layer, "in_site_paths", True):
                found.setdefault(id(layer), path)
        return found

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
            raise ValueError(f"{subject} is at {site}, {self._unknown(site)}")
        if len({id(layer) for _, _, layer in matches}) > 1:
            raise ValueError(
                f"{subject} is at {site}, which is ambiguous: it could be any of "
                f"{[path for path, _, _ in matches]}. Give the whole path, or the layer itself."
            )
        path, _, layer = matches[0]
        if not isinstance(site.target, str):
            site.path = path
        elif site.address is not None:
            # A position means nothing in the next model that gets the hook.
            site.target, site.address = path, None
        return (site.side, id(layer)), layer

    def locate(self, site: Site) -> tuple[str, Address | None]:
        """The path and the address to save."""
        if self._is_whole(site):
            return site.path, ()
        matches = self._matches(site)
        if len({id(layer) for _, _, layer in matches}) != 1:
            return site.path, site.address
        return site.path if isinstance(site.target, str) else matches[0][0], matches[0][1]

    def _is_whole(self, site: Site) -> bool:
        whole = (self.model, getattr(self.model, "wrapped", None))
        named = site.address == () or any(site.target is model for model in whole)
        return named and site.side == "output"

    def _matches(self, site: Site) -> list[tuple[str, Address, keras.Layer]]:
        if not isinstance(site.target, str):
            return [entry for entry in self.entries if entry[2] is site.target]
        by_name = [entry for entry in self.entries if entry[0] == site.target] or [
            entry for entry in self.entries if entry[0].endswith(f"/{site.target}")
        ]
        if site.address is None or (len(by_name) == 1 and not self._is_numbered(site.target)):
            return by_name
        return [entry for entry in self.entries if entry[1] == site.address] or by_name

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


def _walk(
    parent: keras.Layer, prefix: str, address: Address
) -> Iterator[tuple[str, Address, keras.Layer]]:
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
