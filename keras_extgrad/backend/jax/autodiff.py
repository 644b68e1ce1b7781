"""Differentiation with `jax.vjp`."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from itertools import compress
from typing import Any

import jax
import jax.extend
import keras
from jax import custom_derivatives
from jax.experimental import sparse
from jax.interpreters import ad, partial_eval

from keras_extgrad.compat import jax as private_jax
from keras_extgrad.compat import keras as private
from keras_extgrad.compat import patches
from keras_extgrad.values.types import Tensor, Tensors

from .. import interface
from . import scan
from .identity import identity

patches.wrapper_for("scan_transpose")(scan.with_zeros_of_one_step)
patches.wrapper_for("tensor_attributes")(private.with_shared_tables)

with jax.ensure_compile_time_eval():
    _EAGER = jax.extend.core.get_opaque_trace_state()


def tracing() -> bool:
    return jax.extend.core.get_opaque_trace_state() != _EAGER


def sharded_over(value: Tensor) -> tuple[Any, ...]:
    """The axes of the `shard_map` around this, along which `value` differs."""
    return tuple(sorted(jax.typeof(value).manual_axis_type.varying))


class Values(interface.Values):
    def is_on_host(self, tensor: Tensor) -> bool:
        return jax.default_backend() == "cpu"

    def is_sparse(self, tensor: Tensor) -> bool:
        return isinstance(tensor, sparse.BCOO)

    def from_dense(self, tensor: Tensor, spec: keras.KerasTensor) -> Tensor:
        is_due = spec.sparse and not self.is_sparse(tensor)
        return sparse.BCOO.fromdense(tensor, nse=1) if is_due else tensor

    def entries(self, tensor: Tensor) -> Tensor:
        return tensor.data if isinstance(tensor, sparse.BCOO) else tensor

    def with_entries(self, like: Tensor, entries: Tensor) -> Tensor:
        if not isinstance(like, sparse.BCOO):
            return entries
        return sparse.BCOO((entries, like.indices), shape=like.shape)

    def join_rows(self, parts: Sequence[Tensor]) -> Tensor:
        if isinstance(parts[0], sparse.BCOO):
            return sparse.bcoo_concatenate(parts, dimension=0)
        return super().join_rows(parts)


def _attach(
    inputs: Tensors, outputs: Tensors, saved: Tensors, backward: interface.Backward
) -> Tensors:
    patches.make("derivative")

    @jax.custom_vjp
    def node(inputs: Tensors, outputs: Tensors, saved: Tensors) -> Tensors:
        return outputs

    def node_forward(inputs: Tensors, outputs: Tensors, saved: Tensors) -> Any:
        values = custom_derivatives.custom_vjp_primal_tree_values((inputs, outputs, saved))
        # Through the node again, or an enclosing derivative would not see `backward`.
        return node(*values), values[2]

    def node_backward(saved: Tensors, gradients: Tensors) -> Any:
        gradients = [
            None if isinstance(g, custom_derivatives.SymbolicZero) else g for g in gradients
        ]
        if all(gradient is None for gradient in gradients):
            return None, None, None
        return backward(saved, gradients), None, None

    node.defvjp(node_forward, node_backward, symbolic_zeros=True)
    return node(inputs, outputs, saved)


@dataclasses.dataclass(eq=False)
class _Collector:
    """Passes gradients around JAX's transposition, which would turn each `None` into zeros.

    Attributes:
        types: Those of the primals.
        gradients: Theirs, during a call of the pullback.
    """

    types: list[Any]
    gradients: Tensors | None = None

    def collect(self, _: Tensors, gradients: Tensors) -> Tensors:
        self.gradients = gradients
        return gradients


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["linear"], meta_fields=["collector"]
)
@dataclasses.dataclass
class Pullback:
    """The linear part of a function, which each call transposes for the targets that it seeds."""

    linear: Callable[[Tensors], Tensors]
    collector: _Collector

    def __call__(self, seeds: Tensors, wanted: Sequence[int], keep: bool) -> Tensors:
        collector = self.collector
        collector.gradients = None
        _transpose(self.linear, collector.types, seeds)
        gradients, collector.gradients = collector.gradients, None
        return [gradients[index] if gradients else None for index in wanted]


def _transpose(linear: Callable[[Tensors], Tensors], types: list[Any], seeds: Tensors) -> None:
    """Goes back through only what leads to a seeded target, as `jax.grad` of a loss does.

    The pullback of `jax.vjp` goes through the rest too. There a `while_loop` raises, and `scan` and
    `custom_vjp` make up zeros, which an infinite derivative turns into NaN. `jax.linear_transpose`
    leaves the rest out, but fails on a Ref.
    """
    traced, is_seeded = jax.make_jaxpr(linear)(types), [seed is not None for seed in seeds]
    needed, _ = partial_eval.dce_jaxpr(traced.jaxpr, is_seeded, instantiate=True)
    unknowns = [ad.UndefinedPrimal(aval.to_ct_aval()) for aval in traced.in_avals]
    private_jax.backward_pass(needed, traced.consts, unknowns, list(compress(seeds, is_seeded)))


class _ForwardScope(interface.ForwardScope):
    """As in stock Keras on JAX, a gradient goes through a non-trainable variable to its value."""

    def add_update(self, update: tuple[keras.Variable, Tensor]) -> None:
        super().add_update(update)
        variable, value = update
        if not variable.trainable:
            self.state_mapping[id(variable)] = value


class _FirstPass(interface.FirstPass):
    def cut(self, value: Tensor) -> Tensor:
        return _attach([value], [value], [], self.refuse)[0]

    def repeating(self) -> AbstractContextManager[None]:
        return explaining_leaks()


@contextlib.contextmanager
def explaining_leaks() -> Iterator[None]:
    """Says what a stale tracer means. Under `jax.jit`, JAX notices one only at the trace's end."""
    try:
        yield
    except jax.errors.UnexpectedTracerError as error:
        raise ValueError(
            "The model uses a tensor whose pass has ended. That happens if a tensor reaches a "
            "recomputed stage by another way than its arguments, such as an attribute. Pass the "
            "tensor as an argument, or leave out `recompute`. It also happens if JAX has kept the "
            "trace of a function that reads weights. Give `scan`, `jit` or `checkpoint` a new "
            "function in each call."
        ) from error


class Autodiff(interface.Autodiff):
    conjugates = seals = True
    replacers = private_jax.replacers
    scope = _ForwardScope
    first_pass = _FirstPass
    identity = staticmethod(identity)

    def vjp(
        self, function: Callable[[Tensors], tuple[Tensors, Tensors]], primals: Tensors
    ) -> tuple[Tensors, Pullback]:
        collector = _Collector(list(map(jax.typeof, primals)))

        def collecting(primals: Tensors) -> tuple[Tensors, Tensors]:
            return function(_attach(primals, primals, [], collector.collect))

        _, linear, results = jax.linearize(collecting, primals, has_aux=True)
        return results, Pullback(linear, collector)

    def grad(
        self, function: Callable[[Tensors], tuple[Tensor, Tensors]], primals: Tensors
    ) -> tuple[Tensors, Tensors]:
        patches.make("derivative")
        return jax.grad(function, has_aux=True)(primals)

    def attach(
        self, inputs: Tensors, outputs: Tensors, saved: Tensors, backward: interface.Backward
    ) -> Tensors:
        return _attach(inputs, outputs, saved, backward)

    def detach(self, value: Tensor) -> Tensor:
        return jax.lax.stop_gradient(value)

    def full_precision(self) -> AbstractContextManager[Any]:
        return jax.default_matmul_precision("highest")

    def may_differentiate(self, training: bool) -> bool:
        return tracing()
