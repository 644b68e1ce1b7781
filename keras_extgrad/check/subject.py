"""Turns a layer or a function into a repeatable function of NumPy arrays."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import ml_dtypes
import numpy as np
from keras import ops, tree

from keras_extgrad import autodiff, backend
from keras_extgrad.check.backends import framework
from keras_extgrad.check.probe import Changes
from keras_extgrad.compat import keras as private
from keras_extgrad.layers import weights as weight_names
from keras_extgrad.values import state, structure, tensors
from keras_extgrad.values.types import Tensor, Tensors


class Subject:
    """What is being checked, as a function of its floating-point inputs and of its weights.

    Every call starts from the same state and keeps none, so dropout draws the same mask each time
    and nothing that the caller owns changes.

    Attributes:
        names: A name for each input and weight.
        values: Their values.
        unchecked: The shapes of the inputs that have a gradient and cannot be moved, by name.
        output_names: A name for each floating-point output.
        eps: The rounding step of the coarsest dtype involved.
    """

    def __init__(
        self,
        target: Callable[..., Any],
        args: Sequence[Any],
        *,
        weights: Sequence[keras.Variable] | None,
        training: bool,
        run_eagerly: bool,
    ) -> None:
        is_layer = isinstance(target, keras.Layer)
        layers: list[Any] = [target, *private.sublayers(target, recursive=True)] if is_layer else []
        dtype = layers[0].variable_dtype if layers else keras.config.floatx()
        self._target, self._options = target, {"training": training} if layers else {}
        self._args = tuple(_as_tensors(arg, dtype) for arg in args)
        self._same_draws = backend.autodiff.random_state()
        if not layers or not all(layer.built for layer in layers):
            autodiff.constant(self._call, [])

        given = _named("input", self._args[0] if len(args) == 1 else self._args)
        inputs = {name: leaf for name, leaf in given.items() if _is_checked(leaf)}
        self.unchecked = {name: tuple(x.shape) for name, x in given.items() if name not in inputs}
        self._inputs = [backend.values.hold(tensor, copy=True) for tensor in inputs.values()]
        weights = self._find_weights(layers) if weights is None else weights
        self._weights = [weight for weight in weights if 0 not in weight.shape]
        known = {id(w): name for name, w in weight_names.named(target).items()} if layers else {}
        self.names = _distinct([*inputs, *(known.get(id(w), w.path) for w in self._weights)])
        self._start = [backend.values.hold(state.current(w), copy=True) for w in self._weights]
        self.values = [ops.convert_to_numpy(tensor) for tensor in (*self._inputs, *self._start)]

        compile = (lambda function: function) if run_eagerly else backend.compiler.compile
        self._forward, self._backward = compile(self._run_forward), compile(self._run_backward)
        self._dtypes = [tensors.dtype_of(output) for output in self._forward(self._inputs)]
        dtypes = [*self._dtypes, *map(tensors.dtype_of, (*self._inputs, *self._start))]
        dtypes += [layer.compute_dtype for layer in layers if "float" in layer.compute_dtype]
        self.eps = max((float(ml_dtypes.finfo(dtype).eps) for dtype in dtypes), default=0.0)

    def forward(self, changes: Changes) -> list[np.ndarray]:
        with self._changed(changes) as inputs:
            return [_to_numpy(output) for output in self._forward(inputs)]

    def backward(self, seeds: Sequence[np.ndarray], changes: Changes) -> list[np.ndarray]:
        pairs = zip(seeds, self._dtypes, strict=True)
        seeds = [ops.convert_to_tensor(seed.astype(dtype)) for seed, dtype in pairs]
        with self._changed(changes) as inputs:
            return [_to_numpy(gradient) for gradient in self._backward(inputs, seeds)]

    def _find_weights(self, layers: list[keras.Layer]) -> list[keras.Variable]:
        """The trainable weights, and whatever else the target reads that is there to be trained."""
        with state.Tracking() as scope:
            _, read = backend.autodiff.find_sources(lambda: self._call([]))
        variables = {
            id(v): v for v in (*(layers[0].weights if layers else ()), *scope.used.values())
        }
        wrapped = {id(private.stored_value(variable)) for variable in variables.values()}
        given = set(map(id, tree.flatten(self._args)))
        native = [framework.as_variable(v) for v in read if id(v) not in wrapped | given]
        found = [v for v in (*variables.values(), *native) if v is not None]
        return [variable for variable in found if variable.trainable and "float" in variable.dtype]

    @contextlib.contextmanager
    def _changed(self, changes: Changes) -> Iterator[Tensors]:
        """Yields the inputs. The weights really change, as code may read them past every scope."""
        count = len(self._inputs)
        moved = [index - count for index in changes if index >= count]
        try:
            for index in moved:
                self._weights[index].assign(changes[count + index])
            yield [
                ops.convert_to_tensor(changes[index]) if index in changes else tensor
                for index, tensor in enumerate(self._inputs)
            ]
        finally:
            for index in moved:
                self._weights[index].assign(self._start[index])

    def _call(self, inputs: Tensors, values: Tensors | None = None) -> Tensors:
        """The outputs for these checked `inputs`, or else for the given ones."""
        remaining = iter(inputs)
        leaves = tree.flatten(self._args)
        leaves = [_with_mask(next(remaining, x), x) if _is_checked(x) else x for x in leaves]
        args = tree.pack_sequence_as(self._args, leaves)
        weights = zip(self._weights, values, strict=True) if values else ()
        with backend.autodiff.scope(weights), self._same_draws():
            outputs = _named("output", self._target(*args, **self._options))
        self.output_names = list(outputs)
        return list(map(_dense_and_real, outputs.values()))

    def _run_forward(self, inputs: Tensors) -> Tensors:
        return autodiff.constant(self._call, inputs)

    def _run_backward(self, inputs: Tensors, seeds: Tensors) -> Tensors:
        primals = inputs, list(map(backend.autodiff.source, self._weights))
        _, _, pullback = autodiff.vjp(lambda primals: (self._call(*primals), None), primals)
        pairs = zip(*(itertools.chain(*part) for part in (pullback(seeds), primals)), strict=True)
        return [ops.zeros_like(x) if g is None else backend.values.dense(g) for g, x in pairs]


def _is_checked(leaf: Any) -> bool:
    is_dense = backend.values.is_differentiable(leaf) and backend.values.entries(leaf) is leaf
    return is_dense and not tensors.is_complex(leaf) and 0 not in tuple(leaf.shape)


def _distinct(names: list[str]) -> list[str]:
    return [f"{name}_{i}" if name in names[:i] else name for i, name in enumerate(names)]


def _as_tensors(value: Any, dtype: str) -> Any:
    """Converts arrays and lists of numbers. NumPy's default float64 becomes `dtype`."""
    if isinstance(value, dict):
        return {key: _as_tensors(item, dtype) for key, item in value.items()}
    if isinstance(value, keras.Variable):
        return backend.values.hold(state.current(value), copy=True)
    if isinstance(value, list | tuple) and any(hasattr(x, "shape") for x in tree.flatten(value)):
        items = [_as_tensors(item, dtype) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, list | np.ndarray | np.floating | float):
        array = np.asarray(value)
        return ops.convert_to_tensor(array.astype(dtype) if array.dtype == "float64" else array)
    return structure.map_tensors(backend.values.here, value)


def _named(stem: str, value: Any) -> dict[str, Any]:
    return {
        stem + "".join(f"[{key!r}]" for key in path): leaf
        for path, leaf in tree.flatten_with_path(value)
        if backend.values.is_differentiable(leaf) and 0 not in tuple(leaf.shape)
    }


def _dense_and_real(output: Tensor) -> Tensor:
    output = backend.values.entries(output)
    return ops.stack([ops.real(output), ops.imag(output)]) if tensors.is_complex(output) else output


def _with_mask(tensor: Any, original: Any) -> Any:
    private.set_mask(tensor, private.get_mask(original))
    return tensor


def _to_numpy(tensor: Any) -> np.ndarray:
    """In a dtype that NumPy can compute in. It is a copy, as an output may be a weight itself."""
    return np.array(tensors.to_numpy(tensors.widen(tensor)))
