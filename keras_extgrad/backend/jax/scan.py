"""Mends the derivative of `scan` in JAX 0.10, for an output that no gradient reaches.

Such an output gets a symbolic zero with the shape of all steps. JAX 0.10 hands that to the loop's
body, which needs the shape of one step. This is the correction that JAX 0.11 makes itself. The zero
has to stay symbolic: a real one would turn an infinite derivative in its path into NaN.
"""

from collections.abc import Callable
from typing import Any

from jax.interpreters import ad

from keras_extgrad.compat import jax as private_jax
from keras_extgrad.values.types import Tensor, Tensors


def with_zeros_of_one_step(transpose: Callable[..., None]) -> Callable[..., None]:
    """Wraps the transpose rule of `scan`."""

    def wrapper(gradients: Tensors, *args: Any, **params: Any) -> None:
        def of_one_step(gradient: Tensor) -> Tensor:
            if not isinstance(gradient, ad.Zero):
                return gradient
            return ad.Zero(private_jax.type_of_one_step(params["length"], gradient.aval))

        carried, stacked = gradients[: params["num_carry"]], gradients[params["num_carry"] :]
        transpose([*carried, *map(of_one_step, stacked)], *args, **params)

    return wrapper
