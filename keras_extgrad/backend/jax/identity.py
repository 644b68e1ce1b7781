"""An identity whose backward pass calls Python, and which every other transformation sees through.

`jax.custom_vjp` would refuse forward mode. So there are two primitives. `_PRIMAL` stands in the
forward pass, and its tangents go through `_TANGENT`, which is linear, and whose transpose is the
call. Both take the values, then the extras, then what is saved, and give the values.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.extend
from jax.interpreters import ad, batching, mlir

from keras_extgrad.compat import patches
from keras_extgrad.values.types import Tensors

from .. import interface


@dataclasses.dataclass(frozen=True, eq=False)
class _Rule:
    """It is callable, since JAX's caches would keep any other parameter alive, with its model."""

    values: int
    extras: int
    backward: interface.Backward
    on_tangent: Callable[[], None]

    def __call__(self, saved: Tensors, gradients: Tensors) -> Tensors:
        return self.backward(saved, gradients)

    @property
    def linear(self) -> int:
        return self.values + self.extras


def identity(
    values: Tensors,
    extras: Tensors,
    saved: Tensors,
    backward: interface.Backward,
    on_tangent: Callable[[], None],
) -> Tensors:
    patches.make("derivative")
    arrays, tree = jax.tree.flatten(saved)

    def of_arrays(arrays: Tensors, gradients: Tensors) -> Tensors:
        return backward(tree.unflatten(arrays), gradients)

    rule = _Rule(len(values), len(extras), of_arrays, on_tangent)
    return _PRIMAL.bind(*map(jax.numpy.asarray, [*values, *extras, *arrays]), rule=rule)


def _values(*args: Any, rule: _Rule) -> Tensors:
    return list(args[: rule.values])


def _batched(
    primitive: Any, axis: Any, args: Tensors, dims: list[int | None], *, rule: _Rule
) -> tuple[Tensors, list[int | None]]:
    if all(dim is None for dim in dims):
        return primitive.bind(*args, rule=rule), [None] * rule.values
    args = [batching.bdim_at_front(*pair, axis.size) for pair in zip(args, dims, strict=True)]
    return primitive.bind(*args, rule=rule), [0] * rule.values


def _primitive(name: str) -> Any:
    primitive = jax.extend.core.Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(_values)
    primitive.def_abstract_eval(_values)
    mlir.register_lowering(primitive, lambda _, *args, rule: _values(*args, rule=rule))
    batching.fancy_primitive_batchers[primitive] = functools.partial(_batched, primitive)
    return primitive


def _primal_jvp(primals: Tensors, tangents: Tensors, *, rule: _Rule) -> tuple[Tensors, Tensors]:
    linear = map(ad.instantiate_zeros, tangents[: rule.linear])
    # Through `_PRIMAL` again, or an enclosing derivative would not see the rule.
    results = _PRIMAL.bind(*primals, rule=rule)
    return results, _TANGENT.bind(*linear, *primals[rule.linear :], rule=rule)


def _tangent_jvp(primals: Tensors, tangents: Tensors, *, rule: _Rule) -> tuple[Tensors, Tensors]:
    rule.on_tangent()
    return _TANGENT.bind(*primals, rule=rule), list(tangents[: rule.values])


def _transpose(arriving: Tensors, *args: Any, rule: _Rule) -> Tensors:
    arriving = [None if isinstance(gradient, ad.Zero) else gradient for gradient in arriving]
    found: Tensors = [None] * len(args)
    if any(gradient is not None for gradient in arriving):
        found[: rule.linear] = rule(list(args[rule.linear :]), arriving)
    return [
        (ad.Zero(arg.aval) if gradient is None else gradient)
        if ad.is_undefined_primal(arg)
        else None
        for gradient, arg in zip(found, args, strict=True)
    ]


_PRIMAL, _TANGENT = _primitive("extgrad_site"), _primitive("extgrad_site_tangent")
ad.primitive_jvps.update({_PRIMAL: _primal_jvp, _TANGENT: _tangent_jvp})
ad.primitive_transposes.update({_PRIMAL: _transpose, _TANGENT: _transpose})
