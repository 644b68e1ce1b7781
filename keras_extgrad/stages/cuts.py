"""Decides which of a model's layer calls go to which stage."""

import difflib
import itertools
import math
import numbers
from typing import Any

import keras
import numpy as np

from keras_extgrad.compat import keras as private
from keras_extgrad.core.taps import Tap
from keras_extgrad.protocol.catalog import Catalog

# One call of a layer or an operation in a functional model.
Call = Any

# Stands for a dimension that the model leaves open, such as the length of a sequence.
_OPEN_SIZE = 32


def parse(at: Any, graph: keras.Model) -> int | list[str]:
    """A number of stages, or the names of the layers to cut after."""
    if isinstance(at, numbers.Integral) and not isinstance(at, bool):
        return int(at)
    items = list(at) if isinstance(at, list | tuple) else [at]
    if not items or not all(isinstance(item, str | keras.Layer) for item in items):
        raise TypeError(f"`at` is a number of stages, or the layers to cut after, but is {at!r}.")
    for item in items:
        if not isinstance(item, str) and not any(item is layer for layer in graph.layers):
            raise ValueError(_unknown(item.name, graph))
    return [item if isinstance(item, str) else item.name for item in items]


def assign(graph: keras.Model, at: int | list[str]) -> list[list[Call]]:
    """The calls of each stage, in the order in which they run."""
    nodes = private.nodes(graph)
    if isinstance(at, int):
        if not 1 <= at <= len(nodes):
            raise ValueError(
                f"`at={at}` is a number of stages, but model '{graph.name}' can have from 1 to "
                f"{len(nodes)}: a stage needs a layer, and a nested model counts as one."
            )
        bounds = _balance([_cost(node) for node in nodes], at)
        return [nodes[start:stop] for start, stop in itertools.pairwise(bounds)]

    needs = _needs(nodes)
    stage_of: dict[Call, int] = {}
    for index, name in enumerate(at):
        waiting = [_find(name, nodes, graph)]
        if waiting[0] in stage_of:
            raise ValueError(
                f"The cuts cannot be ordered: '{name}' is listed after '{at[stage_of[waiting[0]]]}'"
                ", but has already run by then. List each cut once, from the inputs to the outputs."
            )
        while waiting:
            if (node := waiting.pop()) not in stage_of:
                stage_of[node] = index
                waiting += needs[node]
    if len(stage_of) == len(nodes):
        raise ValueError(
            f"A cut after '{at[-1]}' leaves no layer for the last stage. Leave that cut out: "
            "the last stage ends at the outputs."
        )
    return [[n for n in nodes if stage_of.get(n, len(at)) == i] for i in range(len(at) + 1)]


def _needs(nodes: list[Call]) -> dict[Call, list[Call]]:
    """What has to run before each call. A layer's calls keep their order, for its state's sake."""
    makers = {id(output): node for node in nodes for output in node.outputs}
    needs: dict[Call, list[Call]] = {}
    latest: dict[int, Call] = {}
    for node in nodes:
        needs[node] = [makers[id(tensor)] for tensor in node.input_tensors if id(tensor) in makers]
        if id(node.operation) in latest:
            needs[node].append(latest[id(node.operation)])
        latest[id(node.operation)] = node
    return needs


def _find(name: str, nodes: list[Call], graph: keras.Model) -> Call:
    found = [
        node
        for node in nodes
        if node.operation.name == name
        or (isinstance(node.operation, Tap) and node.operation.site == name)
    ]
    if not found:
        raise ValueError(_unknown(name, graph))
    if len(found) > 1:
        raise ValueError(
            f"The cut after '{name}' cannot be ordered: model '{graph.name}' calls that layer "
            f"{len(found)} times. Cut after another layer, or name one of its outputs with `tap`."
        )
    return found[0]


def _unknown(name: str, graph: keras.Model) -> str:
    start = f"Model '{graph.name}' has no layer '{name}' to cut after."
    for path, _, _ in Catalog(graph).entries:
        if "/" in path and (path == name or path.endswith(f"/{name}")):
            outer = path.partition("/")[0]
            return (
                f"{start} It is inside '{outer}', which stays whole. Cut after '{outer}', or "
                "partition that model itself and use the result in its place."
            )
    names = [node.operation.name for node in private.nodes(graph)]
    nearest = difflib.get_close_matches(name, names, n=3, cutoff=0.4) or names[:3]
    return f"{start} Use one of its own layers, such as {' or '.join(map(repr, nearest))}."


def _cost(node: Call) -> float:
    """Roughly the arithmetic for one example: each weight at each position, and each output."""
    layer = node.operation
    if (inner := private.functional(layer)) is not None:
        return sum(map(_cost, private.nodes(inner)))
    written = sum(_size(output.shape[1:]) for output in node.outputs)
    if not isinstance(layer, keras.Layer) or isinstance(layer, keras.layers.Embedding):
        return written
    recurrent = isinstance(layer, keras.layers.RNN | keras.layers.Bidirectional)
    shape = (node.input_tensors if recurrent else node.outputs)[0].shape
    channels_first = getattr(layer, "data_format", None) == "channels_first"
    positions = _size(shape[2:] if channels_first else shape[1:-1])
    return written + positions * sum(_size(weight.shape) for weight in layer.weights)


def _size(shape: Any) -> int:
    return math.prod(_OPEN_SIZE if size is None else size for size in shape)


def _balance(costs: list[float], count: int) -> list[int]:
    """The bounds of `count` runs, none empty, whose costs have the least sum of squares."""
    sums = np.cumsum([0, *costs], dtype="float64")
    squares = (sums[None, :] - sums[:, None]) ** 2
    squares[np.tril_indices(len(sums))] = np.inf
    best, starts = squares[0], []
    for _ in range(count - 1):
        totals = best[:, None] + squares
        starts.append(totals.argmin(axis=0))
        best = totals.min(axis=0)
    bounds = [len(costs)]
    for start in reversed(starts):
        bounds.append(int(start[bounds[-1]]))
    return [0, *reversed(bounds)]
