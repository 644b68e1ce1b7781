"""The backend's differentiation, for nested values."""

from collections.abc import Callable
from typing import Any

from keras_extgrad import backend
from keras_extgrad.values import structure


class _Floats:
    """A nested value, seen as the list of its floating-point tensors."""

    def __init__(self, leaves: list[Any], skeleton: structure.Skeleton) -> None:
        self.skeleton, self.count = skeleton, len(leaves)
        self.places = [i for i, leaf in enumerate(leaves) if backend.is_differentiable(leaf)]

    def pick(self, leaves: list[Any]) -> list[Any]:
        return [leaves[place] for place in self.places]

    def of(self, value: Any) -> list[Any]:
        """What `value`, which has the same structure or `None` for a branch, has in their place."""
        return self.pick(structure.flatten_like(self.skeleton, value))

    def build(self, floats: list[Any], leaves: list[Any] | None = None) -> Any:
        """The nested value with these floats, and the other `leaves` or else `None`."""
        merged = [None] * self.count if leaves is None else list(leaves)
        for place, value in zip(self.places, floats, strict=True):
            merged[place] = value
        return structure.unflatten(self.skeleton, merged)


class Layout:
    """How a flat pullback's seeds and gradients nest. It holds no tensor."""

    def __init__(self, primals: _Floats, targets: _Floats) -> None:
        self.primals, self.targets = primals, targets

    def pull(
        self, pullback: backend.Pullback, seeds: Any, *, keep: bool = False, wanted: Any = None
    ) -> Any:
        """The gradients of the primals, or of those where `wanted` is not `None`."""
        indices = range(len(self.primals.places))
        if wanted is None:
            return self.primals.build(pullback(self.targets.of(seeds), indices, keep))
        chosen = [i for i, flag in enumerate(self.primals.of(wanted)) if flag is not None]
        found = dict(zip(chosen, pullback(self.targets.of(seeds), chosen, keep), strict=True))
        return self.primals.build([found.get(i) for i in indices])


def linearize(
    function: Callable[[Any], tuple[Any, Any]], primals: Any
) -> tuple[Any, Any, backend.Pullback, Layout]:
    """`vjp` with its pullback in two parts, of which the first can leave a compiled function."""
    leaves, skeleton = structure.flatten(primals)
    sources = _Floats(leaves, skeleton)
    shapes: list[Any] = []

    def flat(floats: list[Any]) -> tuple[list[Any], list[Any]]:
        targets, others = map(structure.flatten, function(sources.build(floats, leaves)))
        shapes[:] = _Floats(*targets), others[1]
        return shapes[0].pick(targets[0]), targets[0] + others[0]

    values, pullback = backend.vjp(flat, sources.pick(leaves))
    remaining, results = iter(values), shapes[0]
    targets = structure.unflatten(results.skeleton, remaining)
    return targets, structure.unflatten(shapes[1], remaining), pullback, Layout(sources, results)


def vjp(
    function: Callable[[Any], tuple[Any, Any]], primals: Any
) -> tuple[Any, Any, Callable[..., Any]]:
    """Runs `function(primals)`, which returns targets and other results.

    Returns:
        The targets, the other results, and `pullback(seeds, keep=False)`. That takes seeds in the
        structure of the targets and gives gradients in the structure of the primals, with `None`
        for no seed and for no gradient. It can be called again only after `keep=True`.
    """
    targets, others, pullback, layout = linearize(function, primals)
    return targets, others, lambda seeds, keep=False: layout.pull(pullback, seeds, keep=keep)


def attach(inputs: Any, outputs: Any, saved: Any, backward: Callable[[Any, Any], Any]) -> Any:
    """Returns `outputs` with `backward(saved, output_gradients)` as their only derivative.

    `backward` gets `None` for an output that no gradient reaches, and returns gradients in the
    structure and dtypes of `inputs`. It must take the forward pass's tensors from `saved`, not
    from a closure: it may run in another compiled function.
    """
    (given, before), (leaves, after) = structure.flatten(inputs), structure.flatten(outputs)
    sources, results = _Floats(given, before), _Floats(leaves, after)
    if not sources.places or not results.places:
        return outputs
    kept, skeleton = structure.flatten(saved)

    def flat(kept: list[Any], gradients: list[Any]) -> list[Any]:
        return sources.of(backward(structure.unflatten(skeleton, kept), results.build(gradients)))

    floats = backend.attach(sources.pick(given), results.pick(leaves), kept, flat)
    return results.build(floats, leaves)


def constant(function: Callable[..., Any], *args: Any) -> Any:
    """Runs `function(*args)` and keeps nothing for a backward pass."""
    leaves, skeleton = structure.flatten(args)
    skeletons = []

    def flat(leaves: list[Any]) -> list[Any]:
        results, result_skeleton = structure.flatten(
            function(*structure.unflatten(skeleton, leaves))
        )
        skeletons.append(result_skeleton)
        return results

    results = backend.constant(flat, leaves)
    return structure.unflatten(skeletons[0], results)
