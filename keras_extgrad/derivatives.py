"""True derivatives, on any backend: no hook acts on them, and they can be differentiated again."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
from keras import ops

from keras_extgrad import autodiff, backend
from keras_extgrad.compat import keras as private
from keras_extgrad.core import interception
from keras_extgrad.values import state, structure, tensors
from keras_extgrad.values.types import Nested, Tensor, Tensors


class _Derivative:
    """Tells the nodes that are made inside a function when it is that function's own pull."""

    is_pulling = False

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with interception.changed(derivatives=(*interception.state().derivatives, self)):
            yield


@backend.compiler.plain
def grad(f: Callable[..., Tensor], argnums: int | Sequence[int] = 0) -> Callable[..., Any]:
    """The gradient of `f`, as `keras.ops.grad` gives it, but differentiable on every backend.

    ```python
    du = kx.grad(net)(x)
    ddu = kx.grad(kx.grad(net))(x)
    ```

    A loss made from the result trains the weights that `f` reads, to any order. No hook acts on
    the result. Assignments that `f` makes, and losses that it adds, stand as in a plain call.

    Args:
        f: A layer, or a function written in `keras.ops`. Its result is summed.
        argnums: The position of the argument to differentiate for, or a tuple of positions.

    Returns:
        A function with the arguments of `f`. It gives a gradient in the structure of that
        argument, or a tuple of them, with zeros for a tensor that the result does not depend on.
    """

    @backend.compiler.plain
    def gradient(*args: Any, **kwargs: Any) -> Nested:
        places = _places(argnums, len(args))
        inputs = _as_tensors([args[place] for place in places], f)
        leaves, skeleton = structure.flatten(inputs)
        floats, derivative = autodiff.Floats(leaves, skeleton), _Derivative()
        if not floats.places:
            raise ValueError(
                f"`grad` is asked for the gradient of {[tensors.dtype_of(x) for x in leaves]} "
                "values, but only floating-point ones have a gradient. Cast the argument."
            )
        effects = _Effects() if backend.autodiff.seals else None

        def scalar(sources: Tensors) -> tuple[Tensor, Tensors]:
            given = structure.unflatten(skeleton, floats.put(sources, leaves))
            arguments = {**dict(enumerate(args)), **dict(zip(places, given, strict=True))}
            with effects or contextlib.nullcontext(), derivative.running():
                total = _total(f(*arguments.values(), **kwargs))
            derivative.is_pulling = True
            return total, effects.tensors() if effects else []

        try:
            found, results = backend.autodiff.grad(scalar, floats.pick(leaves))
        finally:
            derivative.is_pulling = False
        if effects:
            effects.make(results)
        nested = autodiff.laid_out(floats.nest(list(map(autodiff.ascent, found))), inputs)
        return nested[0] if isinstance(argnums, int) else tuple(nested)

    return gradient


class _Effects(backend.autodiff.scope):  # type: ignore[name-defined]
    """Carries assignments and added losses out of a derivative, as results of it."""

    def __init__(self) -> None:
        super().__init__()
        self._owners: dict[int, Any] = {}

    def add_loss(self, loss: Tensor) -> None:
        super().add_loss(loss)
        layer, _ = private.call_in_progress()
        self._owners[id(loss)] = layer or getattr(interception.current(), "model", None)

    def tensors(self) -> Tensors:
        return [*self.losses, *(value for _, value in self.updates.values())]

    def make(self, results: Tensors) -> None:
        for loss, value in zip(self.losses, results, strict=False):
            private.forget_losses(self._owners[id(loss)], [loss])
            self._owners[id(loss)].add_loss(value)
        assigned = results[len(self.losses) :]
        for (variable, _), value in zip(self.updates.values(), assigned, strict=True):
            variable.assign(value)


def _places(argnums: int | Sequence[int], count: int) -> list[int]:
    given = [argnums] if isinstance(argnums, int) else list(argnums)
    places = [place % count for place in given if -count <= place < count]
    if not given or len(set(places)) != len(given):
        raise ValueError(
            f"`argnums` is {argnums!r}, but the function got {count} positional arguments. Name "
            "each position once, and pass those arguments by position."
        )
    return places


def _as_tensors(inputs: Sequence[Nested], function: Any, weights: Sequence[Any] = ()) -> list[Any]:
    # A float64 tensor was asked for, whereas NumPy makes float64 arrays by default.
    inputs = tensors.read(list(inputs))
    precise = [*weights, *filter(ops.is_tensor, structure.flatten(inputs)[0])]
    is_double = getattr(function, "compute_dtype", None) == "float64"
    floatx = "float64" if is_double else tensors.floatx_for(precise)
    converted = [tensors.as_batch(value, floatx=floatx) for value in inputs]
    return structure.map_tensors(backend.values.here, converted)


def _total(result: Any) -> Tensor:
    if not backend.values.is_differentiable(result) or tensors.is_complex(result):
        found = tensors.dtype_of(result) if ops.is_tensor(result) else tensors.describe(result)
        raise TypeError(
            f"`grad` needs a function that returns one real tensor, but got {found}. Pick or add "
            "up the results in the function, or use `kx.vjp`."
        )
    return ops.sum(backend.values.entries(result))


def _as_seed(gradient: Any, like: Tensor) -> Tensor:
    return backend.values.here(tensors.cast(gradient, tensors.dtype_of(like)), like)


@dataclasses.dataclass
class Linearized:
    """What `vjp` gives.

    Attributes:
        output: The function's result.
        updates: The assignments that it would have made, as pairs of a variable and a value.
        backward: Takes d(loss)/d(output), once. Gives the gradients of the inputs, in their
            structure, and those of the weights, as a list. `None` is no gradient.
    """

    output: Any
    updates: list[tuple[keras.Variable, Tensor]]
    backward: Callable[[Nested], tuple[Any, Tensors]]


@backend.compiler.plain
def vjp(
    function: Callable[..., Any], *inputs: Any, weights: Sequence[keras.Variable] = ()
) -> Linearized:
    """Runs `function(*inputs)` ready for a backward pass of its own, and changes no variable.

    It works in a model, in a loss and in any method of a hook. No hook acts on its gradients, and
    a loss that is made from them, or from its output, trains the weights.

    ```python
    run = kx.vjp(self.critic, ctx.activation, weights=self.critic.trainable_weights)
    (of_activation,), of_weights = run.backward(keras.ops.ones_like(run.output))
    ```

    Args:
        function: A layer, or a function written in `keras.ops`.
        *inputs: Nested tensors. Those that need no gradient are cheaper in a closure.
        weights: The variables whose gradients are wanted.
    """

    def run(primals: Any) -> tuple[Nested, Nested]:
        values = zip(weights, primals[1], strict=True)
        with backend.autodiff.scope(values) as scope, derivative.running():
            return function(*primals[0]), list(scope.updates.values())

    inputs, derivative = tuple(_as_tensors(inputs, function, weights)), _Derivative()
    primals = inputs, [state.current(weight) for weight in weights]
    output, updates, pullback = autodiff.vjp(run, primals, nestable=True)

    @backend.compiler.plain
    def backward(gradient: Nested) -> tuple[Nested, Tensors]:
        gradient = tensors.match(gradient, output, "The output gradient", optional=True)
        gradient = structure.map_present(_as_seed, gradient, output)
        with private.swapped(derivative, is_pulling=True):
            of_inputs, of_weights = pullback(structure.map_tensors(autodiff.ascent, gradient))
        found = structure.map_tensors(backend.values.dense, (of_inputs, of_weights))
        of_inputs, of_weights = structure.map_tensors(autodiff.ascent, found)
        return autodiff.laid_out(of_inputs, inputs), of_weights

    return Linearized(output, updates, backward)
