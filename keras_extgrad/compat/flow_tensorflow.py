"""Reports the operations of the graph being traced. `privacy/flow/tracker.py` has the interface."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from keras_extgrad.compat import keras as private

_KINDS = {
    **dict.fromkeys(("OnesLike", "Shape", "ShapeN", "Size", "ZerosLike"), "shape"),
    **dict.fromkeys(("Reshape", "Squeeze"), "reshape"),
    **dict.fromkeys(("Cast", "EnsureShape", "Identity", "StopGradient"), "move"),
    "Mul": "multiply",
    "RealDiv": "divide",
    **dict.fromkeys(
        (
            *("Abs", "AddV2", "Ceil", "Cos", "DivNoNan", "Equal", "Erf", "Exp", "Expm1", "Floor"),
            *(
                "FloorDiv",
                "FloorMod",
                "Greater",
                "GreaterEqual",
                "IsFinite",
                "IsInf",
                "IsNan",
                "Less",
            ),
            *("LessEqual", "Log", "Log1p", "LogicalAnd", "LogicalNot", "LogicalOr", "Maximum"),
            *("Minimum", "Neg", "NotEqual", "Pow", "Relu", "Round", "Rsqrt", "SelectV2"),
            *("Sigmoid", "Sign", "Sin", "Sqrt", "Square", "Sub", "Tanh", "BroadcastTo"),
        ),
        "entrywise",
    ),
}
_REDUCTIONS = {"ArgMax", "ArgMin", "Max", "Mean", "Min", "Prod", "Sum"}
# Operations with state that keep nothing of their operands. Any other may hand them to anyone.
_HARMLESS = (
    *("Assert", "Collective", "Nccl", "PrintV2", "Random", "ReadVariableOp", "ResourceGather"),
    *("VarIsInitializedOp", "VariableShape"),
)
_WRITES = "Assign", "ResourceApply", "ResourceScatter", "ResourceSparseApply", "ResourceStrided"


class Reader:
    needs_trace = True

    def __init__(self, tracker: Any) -> None:
        self._tracker, self._graph = tracker, tf.compat.v1.get_default_graph()
        self._seen = len(self._graph.get_operations())
        self._outputs: dict[tf.Operation, int] = {}
        self._handles: dict[tf.Operation, Any] = {}
        self._written: list[Any] = []

    def reading(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def is_in_step(self) -> bool:
        return not tf.executing_eagerly() and tf.compat.v1.get_default_graph() is self._graph

    def catch_up(self) -> None:
        new = self._graph.get_operations()[self._seen :]
        self._seen += len(new)
        for op in new:
            if not self._tracker.follows(operands := list(map(self.value, op.inputs))):
                continue
            effects = [
                name for name in self._effects(op.node_def) if not name.startswith(_HARMLESS)
            ]
            handles = [self.value(tensor) for tensor in op.inputs if tensor.dtype == tf.resource]
            written = handles if effects else []
            self._written += written
            self._outputs[op] = len(op.outputs)
            if op.type == "ConcatV2" and tf.get_static_value(op.inputs[-1]) is not None:
                operands.pop()  # The axis.
            results = [*map(self.value, op.outputs), ((op, None), None, None)]
            escapes = not all(name.startswith(_WRITES) for name in effects)
            self._tracker.report(
                op.type, _kind(op), operands, results, written=written, escapes=escapes
            )

    def value(self, tensor: Any) -> Any:
        if not tf.is_symbolic_tensor(tensor):
            return None, None, None
        op, index, shape = tensor.op, tensor.value_index, tensor.shape
        if tensor.dtype == tf.resource and op.type == "Placeholder":
            if op not in self._handles:
                self._handles[op] = _outermost(tensor)
            return id(self._handles[op]), None, None
        # Taking a gradient gives a function, a branch or a loop more outputs than it was read with.
        index = index if index < self._outputs.get(op, index + 1) else None
        return (op, index), None, None if shape.rank is None else tuple(shape)

    def copy(self, tensor: Any) -> Any:
        return tf.identity(tensor)

    def values_of(self, variable: keras.Variable) -> list[Any]:
        stored = private.stored_value(variable)
        copies = () if stored is None else getattr(stored, "values", [stored])
        return [(id(copy.handle), None, None) for copy in copies]

    def assigned(self, but: list[keras.Variable]) -> list[Any]:
        skipped = {value for variable in but for value in self.values_of(variable)}
        return [value for value in self._written if value not in skipped]

    def _effects(self, node: Any) -> Iterator[str]:
        """The types of the operations with state: that of `node`, or those of its functions."""
        given = [f for attr in node.attr.values() for f in (attr.func, *attr.list.func) if f.name]
        for name in (one.name for one in given):
            if (function := self._graph._get_function(name)) is None:
                yield name
                continue
            for inner in function.cached_definition.node_def:
                yield from self._effects(inner)
        if not given and ("PyFunc" in node.op or self._graph.op_def_for_type(node.op).is_stateful):
            yield node.op


def _outermost(handle: Any) -> Any:
    """The variable's own handle, for one that graphs have captured."""
    for outer, inner in getattr(handle.graph, "captures", ()):
        if inner is handle:
            return _outermost(outer) if tf.is_symbolic_tensor(outer) else outer
    return handle


def _kind(op: tf.Operation) -> str:
    if op.type in _KINDS:
        return _KINDS[op.type]
    rank = op.inputs[op.type == "Split"].shape.rank
    if not rank:
        return "other"

    def spares_rows(axes: Any, rank: int) -> bool:
        found = tf.get_static_value(axes)
        return found is not None and bool((found % rank != 0).all())

    if op.type == "ConcatV2" and tf.get_static_value(op.inputs[-1]) is not None:
        return "within" if spares_rows(op.inputs[-1], rank) else "join"
    if op.type in _REDUCTIONS:
        return "within" if spares_rows(op.inputs[1], rank) else "other"
    if op.type == "Pack":
        return "within" if op.get_attr("axis") % (rank + 1) else "other"
    if op.type in ("Split", "SplitV"):
        return "within" if spares_rows(op.inputs[2 * (op.type == "SplitV")], rank) else "other"
    if op.type == "Transpose":
        order = tf.get_static_value(op.inputs[1])
        is_move = order is not None and order[0] == 0
    elif op.type in ("ExpandDims", "ReverseV2"):
        is_move = spares_rows(op.inputs[1], rank + (op.type == "ExpandDims"))
    elif op.type == "Unpack":
        is_move = op.get_attr("axis") % rank != 0
    elif op.type == "Slice":
        is_move = op.outputs[0].shape[0] == op.inputs[0].shape[0] is not None
    else:
        is_move = op.type == "StridedSlice" and _takes_all_rows(op, rank)
    return "move" if is_move else "other"


def _takes_all_rows(op: tf.Operation, rank: int) -> bool:
    names = "begin", "end", "ellipsis", "new_axis", "shrink_axis"
    begin, end, ellipsis, new, shrink = (op.get_attr(f"{name}_mask") for name in names)
    if (strides := tf.get_static_value(op.inputs[3])) is None:
        return False
    if ellipsis & 1:
        return bool(len(strides) - 1 - new.bit_count() < rank)
    return bool(begin & end & ~new & ~shrink & 1 and strides[0] == 1)
