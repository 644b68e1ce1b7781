"""Differentiation with `tf.GradientTape`."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf
from tensorflow.python.eager import record

from keras_extgrad import private
from keras_extgrad.values import state

from ..interface import Backward, Tensors
from .graph import trace_identity

__all__ = [
    "Scope",
    "all_finite",
    "attach",
    "constant",
    "dense",
    "device",
    "hold",
    "is_differentiable",
    "logits_read_by_loss",
    "map_values",
    "vjp",
]

_rehearsing = contextvars.ContextVar("rehearsing", default=False)


class Scope(state.Scope):
    """Lets an assignment inside `tf.cond` or `tf.while_loop` through: its value cannot leave."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.trace = trace_identity()

    def add_update(self, update: tuple[keras.Variable, Any]) -> None:
        variable, value = update
        if trace_identity() is self.trace or private.symbolic():
            return super().add_update(update)
        if self.get_current_value(variable) is not private.stored_value(variable):
            raise ValueError(
                f"Variable '{variable.path}' is assigned inside graph control flow, in a pass that "
                "also assigns it outside or recomputes it. Assign it outside the control flow, "
                "with `keras.ops.where` to choose the value."
            )
        private.stored_value(variable).assign(value)


class Pullback:
    def __init__(self, tape: tf.GradientTape, targets: Tensors, sources: Tensors) -> None:
        self.tape, self.targets, self.sources = tape, targets, sources

    def __call__(self, seeds: Tensors, wanted: Sequence[int], keep: bool) -> Tensors:
        pairs = zip(self.targets, seeds, strict=True)
        seeded = [(target, dense(seed)) for target, seed in pairs if seed is not None]
        if not seeded or not wanted:
            return [None] * len(wanted)
        targets, gradients = map(list, zip(*seeded, strict=True))
        return self.tape.gradient(targets, [self.sources[index] for index in wanted], gradients)

    def rehearse(self) -> None:
        """Reads every tensor of the forward pass that any backward pass could read."""
        token = _rehearsing.set(True)
        try:
            self([tf.ones_like(target) for target in self.targets], range(len(self.sources)), True)
        finally:
            _rehearsing.reset(token)


def vjp(
    function: Callable[[Tensors], tuple[Tensors, Tensors]], primals: Tensors
) -> tuple[Tensors, Pullback]:
    # One tensor given twice has to become two sources, or each would get the sum.
    sources = [p if isinstance(p, tf.Variable) else tf.identity(p) for p in primals]
    with tf.GradientTape(persistent=True, watch_accessed_variables=False) as tape:
        tape.watch(sources)
        targets, results = function(sources)
    return results, Pullback(tape, targets, sources)


def attach(inputs: Tensors, outputs: Tensors, saved: Tensors, backward: Backward) -> Tensors:
    converted = {id(value): tf.convert_to_tensor(value) for value in [*inputs, *outputs]}
    inputs, outputs = ([converted[id(value)] for value in part] for part in (inputs, outputs))
    saved = [hold(value, copy=False) for value in saved]
    # The outputs are arguments too, or tf.custom_gradient searches the graph behind them.
    known = set(map(id, inputs))
    extra = [output for output in outputs if id(output) not in known]
    # TensorFlow fills in zeros for an output that no gradient reaches, so arrivals are noted.
    arrived: set[int] = set()
    several = len(outputs) > 1

    def node_backward(*filled: Any) -> Tensors:
        gradients = [
            dense(g) if i in arrived or not several else None for i, g in enumerate(filled)
        ]
        arrived.clear()
        results = backward(saved, gradients)
        if _rehearsing.get():
            tf.nest.map_structure(tf.identity, saved, expand_composites=True)
            pairs = zip(results, inputs, strict=True)
            results = [tf.zeros_like(value) if g is None else g for g, value in pairs]
        return [*results, *[None] * len(extra)]

    def noting(index: int, output: Any) -> Any:
        def note(gradient: Any) -> Any:
            arrived.add(index)
            return gradient

        return tf.custom_gradient(lambda value: (value, note))(output)

    results = tf.custom_gradient(lambda *_: (outputs, node_backward))(*inputs, *extra)
    return [noting(*item) for item in enumerate(results)] if several else results


def constant(function: Callable[[Tensors], Tensors], arguments: Tensors) -> Tensors:
    with record.stop_recording():
        results = function(arguments)
        return [tf.stop_gradient(r) if is_differentiable(r) else r for r in results]


def is_differentiable(value: Any) -> bool:
    return isinstance(value, tf.Tensor | tf.Variable) and value.dtype.is_floating


def logits_read_by_loss(tensor: Any) -> Any:
    logits = private.get_logits(tensor)
    if logits is None and tf.is_symbolic_tensor(tensor):
        return tensor.op.inputs[0] if tensor.op.type in ("Softmax", "Sigmoid") else None
    return logits


def dense(gradient: Any) -> Any:
    return tf.convert_to_tensor(gradient) if isinstance(gradient, tf.IndexedSlices) else gradient


def map_values(function: Callable[[Any], Any], gradient: Any) -> Any:
    if isinstance(gradient, tf.IndexedSlices):
        return tf.IndexedSlices(function(gradient.values), gradient.indices, gradient.dense_shape)
    return function(gradient)


def all_finite(gradients: Tensors) -> Any:
    values = [g.values if isinstance(g, tf.IndexedSlices) else g for g in gradients]
    finite = [tf.reduce_all(tf.math.is_finite(value)) for value in values]
    return finite[0] if len(finite) == 1 else tf.reduce_all(tf.cast(finite, tf.bool))


def hold(value: Any, *, copy: bool) -> Any:
    # A variable copies its buffer before writing to it while a tensor still refers to it.
    return tf.convert_to_tensor(value) if isinstance(value, tf.Variable) else value


@contextlib.contextmanager
def device(name: str | None) -> Iterator[None]:
    with contextlib.nullcontext() if name is None else tf.device(name):
        yield
