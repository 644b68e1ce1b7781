"""The backend's differentiation, for nested values.

Here the gradient of a ragged or sparse tensor is that of its entries, a dense tensor.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import keras

from keras_extgrad import backend
from keras_extgrad.backend import interface
from keras_extgrad.values import structure, tensors
from keras_extgrad.values.types import MaybeTensor, Nested, Same, Tensor, Tensors

# By the class and the dtype of a tensor. An eager step asks this of every weight.
_has_gradient: dict[tuple[type, Any], bool] = {}


class Pullback(Protocol):
    def __call__(self, seeds: Nested, keep: bool = False) -> Any:
        """Takes seeds in the structure of the targets, and gives gradients in that of the primals.

        `None` is no seed, or no gradient. It can be called again only after `keep=True`.
        """


class Floats:
    """Where in a nested value the tensors are that have a gradient. It holds no tensor."""

    def __init__(self, leaves: Tensors, skeleton: structure.Skeleton = ()) -> None:
        self.skeleton, self.count = skeleton, len(leaves)
        self.places: list[int] = []
        for place, leaf in enumerate(leaves):
            kind = type(leaf), getattr(leaf, "dtype", None)
            if kind not in _has_gradient:
                _has_gradient[kind] = backend.values.is_differentiable(leaf)
            if _has_gradient[kind]:
                self.places.append(place)

    def pick(self, leaves: Tensors) -> Tensors:
        floats = list(map(leaves.__getitem__, self.places))
        return floats if backend.values.are_all_dense else list(map(backend.values.entries, floats))

    def put(self, floats: Tensors, leaves: Tensors) -> Tensors:
        """The reverse of `pick`: `leaves` with these floats."""
        leaves, values = list(leaves), backend.values
        for place, new in zip(self.places, floats, strict=True):
            leaves[place] = new if values.are_all_dense else values.with_entries(leaves[place], new)
        return leaves

    def spread(self, gradients: Tensors) -> Tensors:
        """One gradient for each leaf, given those of the floats."""
        return self.put(gradients, [None] * self.count)

    def nest(self, gradients: Tensors) -> Any:
        return structure.unflatten(self.skeleton, self.spread(gradients))

    def unnest(self, gradient: Nested) -> Tensors:
        """The reverse of `nest`. A `None` covers a whole branch."""
        return self.pick(structure.flatten_like(self.skeleton, gradient))


class Layout(NamedTuple):
    """How a flat pullback's seeds and gradients nest. It holds no tensor."""

    primals: Floats
    targets: Floats


def pull(
    pullback: interface.Pullback,
    layout: Layout,
    seeds: Nested,
    *,
    keep: bool,
    wanted: Nested = None,
) -> Any:
    """The gradients of the primals, or of those where `wanted` is not `None`."""
    primals, targets = layout
    indices = range(len(primals.places))
    if wanted is None:
        return primals.nest(pullback(targets.unnest(seeds), indices, keep))
    chosen = [i for i, flag in enumerate(primals.unnest(wanted)) if flag is not None]
    found = dict(zip(chosen, pullback(targets.unnest(seeds), chosen, keep), strict=True))
    return primals.nest([found.get(i) for i in indices])


def linearize(
    function: Callable[[Same], tuple[Nested, Nested]], primals: Same, *, nestable: bool = False
) -> tuple[Any, Any, interface.Pullback, Layout]:
    """`vjp` with its pullback in two parts, of which the first can leave a compiled function."""
    leaves, skeleton = structure.flatten(primals)
    sources = Floats(leaves, skeleton)
    shapes: list[Any] = []

    def flat(floats: Tensors) -> tuple[Tensors, Tensors]:
        given = structure.unflatten(skeleton, sources.put(floats, leaves))
        targets, others = map(structure.flatten, function(given))
        shapes[:] = Floats(*targets), others[1]
        return shapes[0].pick(targets[0]), targets[0] + others[0]

    differentiate = backend.autodiff.nestable_vjp if nestable else backend.autodiff.vjp
    values, pullback = differentiate(flat, sources.pick(leaves))
    remaining, results = iter(values), shapes[0]
    targets = structure.unflatten(results.skeleton, remaining)
    return targets, structure.unflatten(shapes[1], remaining), pullback, Layout(sources, results)


def vjp(
    function: Callable[[Same], tuple[Nested, Nested]], primals: Same, *, nestable: bool = False
) -> tuple[Any, Any, Pullback]:
    """Runs `function(primals)`, which returns targets and other results. Adds their pullback.

    With `nestable`, all three can be differentiated again on every backend.
    """
    targets, others, pullback, layout = linearize(function, primals, nestable=nestable)
    return targets, others, lambda seeds, keep=False: pull(pullback, layout, seeds, keep=keep)


def attach(
    inputs: Nested, outputs: Same, saved: Nested, backward: Callable[[Any, Any], Nested]
) -> Same:
    """Returns `outputs` with `backward(saved, output_gradients)` as their only derivative.

    `backward` gets `None` for an output that no gradient reaches, and returns gradients in the
    structure and dtypes of `inputs`. It must take the forward pass's tensors from `saved`, not
    from a closure: it may run in another compiled function.
    """
    (given, before), (leaves, after) = structure.flatten(inputs), structure.flatten(outputs)
    sources, results = Floats(given, before), Floats(leaves, after)
    if not sources.places or not results.places:
        return outputs
    kept, skeleton = structure.flatten(saved)

    def flat(kept: Tensors, gradients: Tensors) -> Tensors:
        found = backward(structure.unflatten(skeleton, kept), results.nest(gradients))
        return sources.unnest(found)

    floats = backend.autodiff.attach(sources.pick(given), results.pick(leaves), kept, flat)
    return structure.unflatten(after, results.put(floats, leaves))


def map_entries(function: Callable[[Tensor], Tensor], gradient: Same) -> Same:
    """Applies an elementwise linear function of dense tensors to each tensor of `gradient`."""
    if not backend.values.are_all_dense:
        function = functools.partial(backend.values.map_entries, function)
    return structure.map_present(function, gradient)


def add(a: Tensor | None, b: Tensor | None) -> MaybeTensor:
    """Adds two gradients, of which either may be `None`."""
    if a is None or b is None:
        return b if a is None else a
    return backend.values.add(a, b)


def detach(value: Same) -> Same:
    """Nested tensors without their history."""
    return structure.map_tensors(backend.autodiff.detach, value)


def constant(function: Callable[..., Same], *args: Nested) -> Same:
    """Runs `function(*args)`, through which no gradient goes. It may take derivatives itself."""
    with backend.autodiff.unrecorded():
        return detach(function(*detach(args)))


def ascent(gradient: Tensor | None) -> MaybeTensor:
    """Turns the backend's gradient of a complex tensor into the direction of ascent, or back."""
    if not backend.autodiff.conjugates or gradient is None or not tensors.is_complex(gradient):
        return gradient
    return backend.values.map_entries(keras.ops.conjugate, gradient)


def laid_out(gradient: Nested, like: Same) -> Same:
    """`gradient` with a ragged or sparse tensor wherever `like` has one, as users get it."""
    values = backend.values
    return structure.map_like(
        lambda leaf, part: None if leaf is None else values.with_entries(part, leaf), gradient, like
    )


def after(values: Same, earlier: Nested) -> Same:
    """Nested `values`, from which nothing is computed until the tensors of `earlier` are ready."""
    leaves, skeleton = structure.flatten(values)
    leaves = backend.compiler.after(leaves, structure.flatten(earlier)[0])
    return structure.unflatten(skeleton, leaves)
