"""Differentiation with `tf.GradientTape`."""

import contextlib
import contextvars
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import keras
import tensorflow as tf

from keras_extgrad.compat import keras as private
from keras_extgrad.compat import patches
from keras_extgrad.compat import tensorflow as private_tf
from keras_extgrad.values import state
from keras_extgrad.values.types import Native, Same, Tensor, Tensors

from .. import interface
from . import cudnn, graph, operations, scopes
from .values import dense, is_differentiable, read

_rehearsing = contextvars.ContextVar("rehearsing", default=False)


class Pullback:
    def __init__(self, tape: tf.GradientTape, targets: Tensors, sources: Tensors) -> None:
        self.tape, self.targets, self.sources = tape, targets, sources
        self._is_shared = False

    def __call__(self, seeds: Tensors, wanted: Sequence[int], keep: bool) -> Tensors:
        pairs = zip(self.targets, seeds, strict=True)
        seeded = [(target, dense(seed)) for target, seed in pairs if seed is not None]
        if not seeded or not wanted:
            return [None] * len(wanted)
        targets, gradients = map(list, zip(*seeded, strict=True))
        self._is_shared |= keep
        with cudnn.keeping_reserve(self._is_shared), graph.keeping_order():
            return self.tape.gradient(targets, [self.sources[i] for i in wanted], gradients)

    def rehearse(self) -> None:
        """Reads every tensor of the forward pass that any backward pass could read."""
        token = _rehearsing.set(True)
        try:
            self([tf.ones_like(target) for target in self.targets], range(len(self.sources)), True)
        finally:
            _rehearsing.reset(token)


class Autodiff(interface.Autodiff):
    replacers = private_tf.replacers
    losses_read_logits = assigns_past_scopes = True
    scope = scopes.ForwardScope
    first_pass = operations.FirstPass

    def vjp(
        self, function: Callable[[Tensors], tuple[Tensors, Tensors]], primals: Tensors
    ) -> tuple[Tensors, Pullback]:
        patches.make("derivative")
        # One tensor given twice has to become two sources, or each would get the sum.
        sources = [p if isinstance(p, tf.Variable) else tf.identity(p) for p in primals]
        with tf.GradientTape(persistent=True, watch_accessed_variables=False) as tape:
            tape.watch(sources)
            # The derivative of a `tf.function` inside is traced now, once for all backward passes.
            with cudnn.keeping_reserve(True):
                targets, results = function(sources)
        return results, Pullback(tape, targets, sources)

    def grad(
        self, function: Callable[[Tensors], tuple[Tensor, Tensors]], primals: Tensors
    ) -> tuple[Tensors, Tensors]:
        sources = list(map(tf.identity, primals))
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(sources)
            target, results = function(sources)
        found = tape.gradient(target, sources, unconnected_gradients="zero")
        return list(map(dense, found)), results

    def identity(
        self,
        values: Tensors,
        extras: Tensors,
        saved: Tensors,
        backward: interface.Backward,
        on_tangent: Callable[[], None],
    ) -> Tensors:
        is_made, count = False, len(extras)

        def either_mode(saved: Tensors, gradients: Tensors) -> Tensors:
            if is_made:
                return backward(saved, gradients)
            # Forward mode transposes the backward function, while the node is still being made.
            on_tangent()
            return [*gradients, *[None] * count]

        results = self.attach([*values, *extras], values, saved, either_mode)
        is_made = True
        return results

    def attach(
        self, inputs: Tensors, outputs: Tensors, saved: Tensors, backward: interface.Backward
    ) -> Tensors:
        converted = {id(value): _in_this_graph(value) for value in [*inputs, *outputs]}
        inputs, outputs = ([converted[id(value)] for value in part] for part in (inputs, outputs))
        saved = list(map(read, saved))
        # The outputs are arguments too, or tf.custom_gradient searches the graph behind them.
        known = set(map(id, inputs))
        extra = [output for output in outputs if id(output) not in known]
        # TensorFlow fills in zeros for an output that no gradient reaches, so arrivals are noted.
        arrived = set(range(len(outputs)))
        several, is_made = len(outputs) > 1, False

        def node_backward(*filled: Tensor) -> Tensors:
            gradients = [
                dense(g) if i in arrived or not several else None for i, g in enumerate(filled)
            ]
            if is_made:
                arrived.clear()
            with graph.keeping_effects():
                results = backward(saved, gradients)
            if _rehearsing.get():
                tf.nest.map_structure(tf.identity, saved, expand_composites=True)
                pairs = zip(results, inputs, strict=True)
                results = [tf.zeros_like(value) if g is None else g for g, value in pairs]
            return [*results, *[None] * len(extra)]

        derivative = _owned_by_graph(node_backward)
        results = tf.custom_gradient(lambda *_: (outputs, derivative))(*inputs, *extra)
        results = [_noting(arrived, *item) for item in enumerate(results)] if several else results
        is_made = True  # Until now, only forward mode can have asked for the derivative.
        arrived.clear()
        return results

    def detach(self, value: Tensor) -> Tensor:
        if isinstance(value, tf.SparseTensor | tf.RaggedTensor):
            return tf.nest.map_structure(self.detach, value, expand_composites=True)
        return tf.stop_gradient(value) if is_differentiable(value) else value

    def may_differentiate(self, training: bool) -> bool:
        # A graph may be traced without a tape, and called under one.
        return private_tf.any_tape_records() or (training and graph.current() is not None)

    def is_taped(self) -> bool:
        return private_tf.any_tape_records()

    def hooked_loop(self) -> AbstractContextManager[Any]:
        return private_tf.late_loop_derivatives()

    def pull_hooked_loop(self, outputs: Tensors, subject: str) -> None:
        if private_tf.any_tape_watches(outputs):
            raise ValueError(
                f"A derivative is taken through {subject} under another tape, but a compiled loop "
                "with hooks in it gives no second derivative on this backend. Give the layer "
                "`unroll=True`, or make that call under `kx.paused()`."
            )

    @contextlib.contextmanager
    def full_precision(self) -> Iterator[None]:
        before = tf.config.experimental.tensor_float_32_execution_enabled()
        tf.config.experimental.enable_tensor_float_32_execution(False)
        try:
            yield
        finally:
            tf.config.experimental.enable_tensor_float_32_execution(before)

    def source(self, variable: keras.Variable) -> Tensor:
        return scopes.source(variable)

    def rewound(self, held: state.Values, direct: Sequence[keras.Variable]) -> state.Scope:
        return scopes.Rewound(held, direct)

    def postponing(self, model: keras.Model) -> AbstractContextManager[state.Updates]:
        return scopes.postponing(model)

    def find_sources(self, function: Callable[[], Same]) -> tuple[Same, Tensors]:
        return operations.find_sources(function)

    def logits_read_by_loss(self, tensor: Native) -> Tensor | None:
        logits = private.get_logits(tensor)
        if logits is None and tf.is_symbolic_tensor(tensor):
            return tensor.op.inputs[0] if tensor.op.type in ("Softmax", "Sigmoid") else None
        return logits


def _in_this_graph(value: Native) -> Tensor:
    """A branch or a loop may get a tensor from outside, which `tf.custom_gradient` refuses."""
    value = tf.convert_to_tensor(value)
    is_outer = tf.is_symbolic_tensor(value) and value.graph is not graph.current()
    return tf.identity(value) if is_outer else value


def _noting(arrived: set[int], index: int, output: Tensor) -> Tensor:
    def note(gradient: Tensor) -> Tensor:
        arrived.add(index)
        return gradient

    return tf.custom_gradient(lambda value: (value, note))(output)


def _owned_by_graph(derivative: Callable[..., Tensors]) -> Callable[..., Tensors]:
    """`derivative` for a registry that never forgets, and would keep a whole model alive."""
    if graph.current() is None:
        return derivative
    for traced in graph.enclosing():
        traced.extgrad_derivatives = getattr(traced, "extgrad_derivatives", [])
        traced.extgrad_derivatives.append(derivative)
    weak: Any = weakref.ref(derivative)
    return lambda *gradients: weak()(*gradients)
