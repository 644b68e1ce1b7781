"""Lets a hook differentiate a function of its own, on any backend."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import keras

from keras_extgrad import autodiff, backend
from keras_extgrad.values import state, structure, tensors
from keras_extgrad.values.types import Nested, Tensor, Tensors


@dataclasses.dataclass
class Linearized:
    """What `vjp` gives.

    Attributes:
        output: The function's result.
        updates: The assignments that it would have made, as pairs of a variable and a value.
        backward: Takes d(loss)/d(output), once. Gives the gradients of the inputs, in their
            structure, and those of the weights, as a list. `None` is no gradient.
    """

    output: Nested
    updates: list[tuple[keras.Variable, Tensor]]
    backward: Callable[[Nested], tuple[Nested, Tensors]]


def vjp(
    function: Callable[..., Any], *inputs: Any, weights: Sequence[keras.Variable] = ()
) -> Linearized:
    """Runs `function(*inputs)` ready for a backward pass of its own, and changes no variable.

    It works inside any method of a hook, and the model's gradients see nothing of it.

    ```python
    run = kx.vjp(self.critic, ctx.activation, weights=self.critic.trainable_weights)
    (of_activation,), of_weights = run.backward(keras.ops.ones_like(run.output))
    ```

    Args:
        function: A layer, or a function written in `keras.ops`.
        *inputs: Nested tensors. Those that need no gradient are cheaper in a closure.
        weights: The variables whose gradients are wanted.
    """

    def run(primals: Nested) -> tuple[Nested, Nested]:
        with backend.autodiff.scope(zip(weights, primals[1], strict=True)) as scope:
            return function(*primals[0]), list(scope.updates.values())

    # A float64 tensor was asked for, whereas NumPy makes float64 arrays by default.
    precise = [*weights, *filter(keras.ops.is_tensor, structure.flatten(inputs)[0])]
    inputs = tensors.as_batch(inputs, floatx=tensors.floatx_for(precise))
    primals = inputs, [state.current(weight) for weight in weights]
    output, updates, pullback = autodiff.vjp(run, primals)

    def backward(gradient: Nested) -> tuple[Nested, Tensors]:
        gradient = tensors.match(gradient, output, "The output gradient", optional=True)
        gradient = structure.map_present(
            lambda leaf, like: tensors.cast(leaf, tensors.dtype_of(like)), gradient, output
        )
        of_inputs, of_weights = pullback(structure.map_tensors(autodiff.ascent, gradient))
        found = structure.map_tensors(backend.values.dense, (of_inputs, of_weights))
        of_inputs, of_weights = structure.map_tensors(autodiff.ascent, found)
        return autodiff.laid_out(of_inputs, inputs), of_weights

    return Linearized(output, updates, backward)
