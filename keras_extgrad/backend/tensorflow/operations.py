"""Watches the operations of a pass: what they read, and whether a second run would repeat them."""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import tensorflow as tf

from keras_extgrad.compat import keras as private
from keras_extgrad.compat import tensorflow as private_tf
from keras_extgrad.values.types import Native, Same, Tensor, Tensors

from .. import interface
from . import graph
from .values import is_differentiable

_STATEFUL_DRAWS = {
    "FixedUnigramCandidateSampler",
    "LearnedUnigramCandidateSampler",
    "LogUniformCandidateSampler",
    "Multinomial",
    "ParameterizedTruncatedNormal",
    "RandomGamma",
    "RandomPoissonV2",
    "RandomShuffle",
    "RandomStandardNormal",
    "RandomUniform",
    "RandomUniformInt",
    "RngReadAndSkip",
    "SampleDistortedBoundingBoxV2",
    "TruncatedNormal",
    "UniformCandidateSampler",
}
_ASSIGNMENTS = {"AssignAddVariableOp", "AssignSubVariableOp", "AssignVariableOp"}
_STATEFUL_CALLS = {"Case", "If", "StatefulPartitionedCall", "While"}

# Takes an operation's kind, the kinds of those that it calls, its inputs and its outputs.
_Note = Callable[[str, Iterable[str], Tensors, Tensors], None]


class FirstPass(interface.FirstPass):
    """Keeps the pass off the tapes around it, which would otherwise hold on to its tensors."""

    def __init__(self, subject: str, layer: keras.Layer) -> None:
        super().__init__(subject, layer)
        self._sources: Tensors = []
        self._derived: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        own: set[str] = set()
        called: set[str] = set()

        def note(
            kind: str, calls: Iterable[str], inputs: list[Native], outputs: list[Native]
        ) -> None:
            own.add(kind)
            called.update(calls)
            if kind != "StopGradient" and any(id(value) in self._derived for value in inputs):
                self._derived.update({id(v): v for v in outputs if is_differentiable(v)})

        with _each_operation(note):
            yield
        if draws := sorted((own | called) & _STATEFUL_DRAWS):
            raise ValueError(
                f"{self.subject} draws from `tf.random` ({', '.join(draws)}), which would give "
                "other numbers when it is recomputed, and so wrong gradients. Use `keras.random` "
                "with a `keras.random.SeedGenerator` as the seed, or leave out `recompute`."
            )
        if called & _ASSIGNMENTS:
            raise ValueError(
                f"{self.subject} assigns a variable inside a `tf.function`, as a Dropout does to "
                "its seed, and recomputing it would assign the variable again. Leave out "
                "`tf.function` there, or `recompute`."
            )

    def cut(self, value: Tensor) -> Tensor:
        result = tf.stop_gradient(value)
        self._derived[id(result)] = result
        self._sources.append(value)
        return result

    def is_closed(self, results: Tensors, weights: Tensors) -> bool:
        sources, self._sources = self._sources, []
        if private_tf.any_tape_watches(results):
            return False
        # Of the tensors that were derived from the sources, those that are left may have escaped.
        here = [v for v in self._derived.values() if _graph_of(v) is graph.current()]
        private_tf.record_operation("Escaped", here, sources, self.refuse)
        self._derived.clear()
        return True


def _graph_of(tensor: Native) -> tf.Graph | None:
    return tensor.graph if tf.is_symbolic_tensor(tensor) else None


def find_sources(function: Callable[[], Same]) -> tuple[Same, Tensors]:
    made: set[Any] = set()
    found: dict[Any, Tensor] = {}

    def note(kind: str, calls: Iterable[str], inputs: list[Native], outputs: list[Native]) -> None:
        found.update({v.ref(): v for v in filter(is_differentiable, inputs) if v.ref() not in made})
        made.update(value.ref() for value in outputs)

    with private_tf.VariableWatcher() as watcher, _each_operation(note):
        result = function()
    tensors = [value for value in found.values() if private_tf.any_tape_watches([value])]
    return result, [*watcher.watched_variables(), *tensors]


@contextlib.contextmanager
def _each_operation(note: _Note) -> Iterator[None]:
    """Reports, in order, the operations that run inside or are added to the graph there."""
    if (traced := graph.current()) is not None:
        before = traced.num_operations()
        yield
        for op in traced.get_operations()[before:]:
            calls = _called_by(op.node_def) if op.type in _STATEFUL_CALLS else ()
            note(op.type, calls, list(op.inputs), op.outputs)
        return

    def report(kind: str, inputs: Any, outputs: Any) -> None:
        # Outside the pass's scope, a layer is being built.
        if graph.current() is None and private.stateless_scope() is not None:
            note(kind, _in_function(kind), tf.nest.flatten(inputs), list(outputs))

    with private_tf.reporting_operations(report):
        yield


def _called_by(node: Any) -> Iterator[str]:
    for attribute in node.attr.values():
        for called in (attribute.func, *attribute.list.func):
            yield from _in_function(called.name)


def _in_function(name: str) -> Iterator[str]:
    for node in private_tf.function_nodes(name):
        yield node.op
        yield from _called_by(node) if node.op in _STATEFUL_CALLS else ()
