"""The part of a functional model between two cuts."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import keras

from keras_extgrad import backend
from keras_extgrad.compat import keras as private
from keras_extgrad.stages.cuts import Call

# The value of each of a graph's symbolic tensors, by its `id`.
Values = dict[int, Any]


@dataclasses.dataclass
class Wiring:
    """Some calls, the symbolic tensors that they take from outside, and those that they give."""

    nodes: list[Call]
    inputs: list[keras.KerasTensor]
    outputs: list[keras.KerasTensor]


def wire(groups: list[list[Call]], outputs: list[keras.KerasTensor]) -> list[Wiring]:
    """A tensor goes straight from the stage that makes it to each stage that reads it."""
    needed, found = set(map(id, outputs)), []
    for nodes in reversed(groups):
        made = {id(tensor): tensor for node in nodes for tensor in node.outputs}
        read = {id(t): t for node in nodes for t in node.input_tensors if id(t) not in made}
        found.append(
            Wiring(nodes, list(read.values()), [t for t in made.values() if id(t) in needed])
        )
        needed.update(read)
    return found[::-1]


def gather(symbols: list[keras.KerasTensor], values: Values) -> Any:
    """A list of their values, or the value itself if there is one."""
    found = [values[id(symbol)] for symbol in symbols]
    return found[0] if len(found) == 1 else found


def named(symbols: Iterable[keras.KerasTensor], value: Any) -> Values:
    return dict(zip(map(id, symbols), keras.tree.flatten(value), strict=True))


class Section(keras.Layer):
    """Makes the calls of a `Wiring`. The layers stay as they are, so their model still works."""

    in_site_paths = False

    def __init__(self, wiring: Wiring, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.wiring = wiring
        operations = {id(node.operation): node.operation for node in wiring.nodes}
        self.layers = [part for part in operations.values() if isinstance(part, keras.Layer)]
        private.pass_inputs_through(self)
        self.built = True

    @backend.compiler.plain
    def call(self, inputs: Any, training: bool | None = None) -> Any:
        values = named(self.wiring.inputs, inputs)
        for node in self.wiring.nodes:
            args, kwargs = node.arguments.fill_in(values)
            operation = private.as_in_graph(node.operation, training)
            values.update(named(node.outputs, operation(*args, **kwargs)))
        return gather(self.wiring.outputs, values)

    def compute_mask(self, inputs: Any, previous_mask: Any) -> None:
        return None  # The outputs come with their masks.
