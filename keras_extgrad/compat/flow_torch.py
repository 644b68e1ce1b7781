"""Reports PyTorch's operations as they run. `privacy/flow/tracker.py` has the interface."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import keras
import torch
from torch._C import _functorch
from torch.utils._python_dispatch import TorchDispatchMode

from keras_extgrad.compat import keras as private

_KINDS = {
    **{f"{how}_like": "shape" for how in ("empty", "full", "ones", "rand", "randn", "zeros")},
    **{f"new_{how}": "shape" for how in ("empty", "full", "ones", "zeros")},
    **dict.fromkeys(("_unsafe_view", "squeeze", "unsqueeze", "view"), "reshape"),
    **dict.fromkeys(("_to_copy", "alias", "clone", "detach"), "move"),
    "mul": "multiply",
    "div": "divide",
    "floor_divide": "entrywise",
}
_REDUCTIONS = {"amax", "amin", "argmax", "argmin", "max", "mean", "min", "prod", "sum"}
_PICKS = {"flip", "select", "slice", "split", "split_with_sizes", "transpose", "unbind"}
# These show a tensor's values to Python without an operation that the dispatcher sees.
_EXPORTS = {
    *("__array__", "__bool__", "__complex__", "__dlpack__", "__float__", "__index__", "__int__"),
    *("__reduce_ex__", "_pack_padded_sequence", "apply_", "data_ptr", "item", "map_", "numpy"),
    "tolist",
}
_FROM_LISTS = {"as_tensor", "asarray", "new_tensor", "tensor"}


class Reader:
    needs_trace = False

    def __init__(self, tracker: Any) -> None:
        self._tracker = tracker
        self._made = weakref.WeakSet[Any]()
        self._written: list[Any] = []

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        with _Functions(self), _Operations(self):
            yield

    def is_in_step(self) -> bool:
        return _functorch.peek_interpreter_stack() is None

    def catch_up(self) -> None:
        """Each operation was reported when it ran."""

    def value(self, tensor: Any) -> Any:
        if not isinstance(tensor, torch.Tensor):
            return None, None, None
        with torch._C.DisableTorchFunction():
            while _functorch.is_functorch_wrapped_tensor(tensor):
                tensor = _functorch.get_unwrapped(tensor)
            if tensor.layout != torch.strided or tensor.is_nested:
                return None, None, None
            shape = tuple(tensor.shape)
            view = tensor.storage_offset(), shape, tensor.stride(), tensor.dtype
            return tensor.untyped_storage(), view, shape

    def copy(self, tensor: Any) -> Any:
        copy = tensor.clone()
        self._made.add(self.value(copy)[0])
        return copy

    def values_of(self, variable: keras.Variable) -> list[Any]:
        return [self.value(private.stored_value(variable))]

    def assigned(self, but: list[keras.Variable]) -> list[Any]:
        skipped = {value[0] for variable in but for value in self.values_of(variable)}
        return [value for value in self._written if value[0] not in skipped]

    def read_function(self, name: str, args: Any) -> None:
        if name in _FROM_LISTS:
            args = [given for given in args if isinstance(given, list | tuple)]
        elif name == "tensor_split":
            args = args[1:]
        elif name not in _EXPORTS:
            return
        if self._tracker.follows(operands := list(map(self.value, _tensors(args)))):
            self._tracker.report(name, "other", operands, escapes=True)

    def run_operation(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        operands = list(map(self.value, _tensors((args, kwargs))))
        is_followed, result = self._tracker.follows(operands), op(*args, **kwargs)
        if self._tracker.is_trusting:
            return result
        results = list(map(self.value, _tensors(result)))
        self._made.update({value[0] for value in results} - {None, *(v[0] for v in operands)})
        if not is_followed:
            return result
        if not hasattr(op, "_schema"):  # It runs functions, whose operations are not seen.
            self._tracker.report(op.__name__, "other", operands, results, escapes=True)
            return result
        name, declared = op.overloadpacket.__name__, op._schema.arguments
        named = dict(zip((argument.name for argument in declared), args, strict=False)) | kwargs
        changed = [named.get(a.name) for a in declared if a.alias_info and a.alias_info.is_write]
        if name.endswith("batch_norm") and named.get("training"):  # Its schema does not say so.
            changed += named.get("running_mean"), named.get("running_var")
        written = list(map(self.value, _tensors(changed)))
        self._written += [value for value in written if value[0] not in self._made]
        # A tensor without memory of the usual kind, such as a sparse one, cannot hold a label.
        is_lost = any(value[0] is None for value in (*results, *written))
        escapes = is_lost or _shows_values(op, name, named, result)
        kind = _kind(op, name.removesuffix("_"), named, operands[0][2], results and results[0][2])
        self._tracker.report(name, kind, operands, results, written=written, escapes=escapes)
        return result


class _Functions(torch.overrides.TorchFunctionMode):
    def __init__(self, reader: Reader) -> None:
        super().__init__()
        self._reader = reader

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._reader.read_function(getattr(func, "__name__", ""), (*args, *(kwargs or {}).values()))
        return func(*args, **(kwargs or {}))


class _Operations(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, reader: Reader) -> None:
        super().__init__()
        self._reader = reader

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():
            return self._reader.run_operation(func, args, kwargs or {})


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors(item)


def _shows_values(op: Any, name: str, named: dict[str, Any], result: Any) -> bool:
    """Whether Python gets a number from the operands' values, if only as the result's size."""
    if name == "index":
        return any(index.dtype in (torch.bool, torch.uint8) for index in _tensors(named["indices"]))
    is_number = isinstance(result, int | float | complex) and name != "is_same_size"
    return is_number or torch.Tag.dynamic_output_shape in op.tags


def _kind(op: Any, name: str, named: dict[str, Any], before: Any, after: Any) -> str:
    if op.namespace != "aten" or not before or not after:
        return "shape" if _KINDS.get(name) == "shape" else "other"
    if name in _KINDS:
        return _KINDS[name]
    if torch.Tag.pointwise in op.tags:
        return "entrywise"
    if name == "stack":
        return "within" if named.get("dim", 0) % len(after) else "other"
    given = [named[key] for key in ("dim", "dims", "dim0", "dim1") if named.get(key) is not None]
    axes = [axis % len(before) for axis in keras.tree.flatten(given)]
    spares_rows = bool(axes) and 0 not in axes
    if name == "cat":
        return "within" if spares_rows else "join"
    if (
        (name in _PICKS and spares_rows)
        or (name in ("expand", "slice") and len(before) == len(after) and before[0] == after[0])
        or (name == "permute" and axes[0] == 0)
    ):
        return "move"
    return "within" if name in _REDUCTIONS and spares_rows else "other"
