"""Names the places in a model that a gradient passes."""

import contextlib
import contextvars
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import keras
from keras import layers

# (one of SIDES, the id of a layer), ("tap", its name), or MODEL_OUTPUT.
Key = tuple[str, Hashable]
MODEL_OUTPUT: Key = ("model", None)
SIDES = "input", "preactivation", "output"

# The layers whose last step is their `activation`.
FUSING = (
    *(layers.Activation, layers.Dense, layers.EinsumDense),
    *(layers.Conv1D, layers.Conv2D, layers.Conv3D),
    *(layers.Conv1DTranspose, layers.Conv2DTranspose, layers.Conv3DTranspose),
    *(layers.DepthwiseConv1D, layers.DepthwiseConv2D),
    *(layers.SeparableConv1D, layers.SeparableConv2D),
)

# The way down to a layer: a name where names are saved, and otherwise a position.
Address = tuple[str | int, ...]


class Site:
    """A site, or a choice of sites, as a user names it. One hook can serve several models.

    Attributes:
        target: A layer, a name, a glob, a class of layers or a predicate on a layer.
        side: One of `SIDES`, or "attention".
        address: Where the layer was in the model that the site has just been loaded with.
    """

    def __init__(self, target: Any, side: str = "output", address: Any = None) -> None:
        is_other_class = isinstance(target, type) and not issubclass(target, keras.Layer)
        if is_other_class or not (isinstance(target, str) or callable(target)):
            raise TypeError(
                "A site is a layer, a layer's name or path, a `tap` name, a glob, a layer class, a "
                f"predicate on a layer, or `input_of` and its like, but got {target!r}. To name "
                "a tensor, use `tap(tensor, name)`."
            )
        self.target, self.side = target, side
        self.path: str = target if isinstance(target, str) else _name_of(target)
        self.address: Address | None = None if address is None else tuple(address)

    @property
    def name(self) -> str:
        return self.path if self.side == "output" else f"{self.side}_of({self.path})"

    @property
    def is_rule(self) -> bool:
        """Whether the target is a class or a predicate."""
        return not isinstance(self.target, str | keras.Layer)

    def __repr__(self) -> str:
        return repr(self.name)


def _name_of(target: Any) -> str:
    is_layer = isinstance(target, keras.Layer)
    return target.name if is_layer else getattr(target, "__name__", repr(target))


def input_of(layer: Any) -> Site:
    """The site at a layer's first argument. It sees the gradient that comes through that layer.

    Args:
        layer: A layer, or a name, glob, class or predicate as in `at`.
    """
    return Site(layer, "input")


def preactivation_of(layer: Any) -> Site:
    """The site ahead of a layer's own activation function, as in `Dense(units, "relu")`.

    Args:
        layer: A dense or convolutional layer, or a name, glob, class or predicate as in `at`.
    """
    return Site(layer, "preactivation")


def attention_of(layer: Any) -> Site:
    """The site at an attention layer's probabilities, `(batch, heads, query, key)`, before dropout.

    Args:
        layer: A `MultiHeadAttention` or a `GroupQueryAttention`, or a name, glob, class or
            predicate as in `at`.
    """
    return Site(layer, "attention")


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


# Gives the path and the address of each site that a choice comes to in a model.
Locator = Callable[[Site], list[tuple[str, Address | None]]]


def _as_given(site: Site) -> list[tuple[str, Address | None]]:
    if site.is_rule:
        raise ValueError(
            f"The sites that {site} chooses depend on the model, so a hook that is at them has no "
            "config of its own. Save the `ExtGradModel` that has the hook, or list names in `at`."
        )
    return [(site.path, site.address)]


_locator = contextvars.ContextVar[Locator]("locator", default=_as_given)


@contextlib.contextmanager
def saved_with(locator: Locator) -> Iterator[None]:
    """Makes `configs` say where sites are in one model."""
    token = _locator.set(locator)
    try:
        yield
    finally:
        _locator.reset(token)


def configs(at: tuple[Site, ...]) -> list[dict[str, Any]]:
    found = {
        (address or path, s.side): (path, address)
        for s in at
        for path, address in _locator.get()(s)
    }
    return [{"path": p, "side": side, "address": a} for (_, side), (p, a) in found.items()]
