"""Runs a function twice: first keeping nothing, and again, alike, for its backward pass."""

import contextlib
import numbers
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_extgrad import autodiff, backend
from keras_extgrad.backend.interface import FirstPass
from keras_extgrad.compat import keras as private
from keras_extgrad.core import dry_run
from keras_extgrad.protocol.ledger import Refusal
from keras_extgrad.values import state, structure, tensors
from keras_extgrad.values.types import Nested, Same, Tensor, Tensors

# Fixed directions, along which the results of the two passes are compared.
_DIRECTIONS = np.random.default_rng(0).normal(size=(1021, 4)).astype("float32")

# How far rounding may take a result in each dtype, as a share of its norm: about the root of eps.
_ROUNDING = {"bfloat16": 5e-2, "float16": 2e-2}
_FULL_ROUNDING = 2e-4


class Recomputation:
    """One call of a function that is going to be repeated. It holds no tensor of that call.

    Args:
        subject: Names the function in errors.
        layer: The layer or model that the function runs.

    Attributes:
        is_possible: After `first`, whether the repeat can give every gradient. If not, the first
            pass has been undone, and the caller has to run the function in the ordinary way.
    """

    def __init__(self, subject: str, layer: keras.Layer) -> None:
        self._weights, self._pass = layer.weights, backend.autodiff.first_pass(subject, layer)
        self._same_call = private.same_call_context()
        self._direct: list[keras.Variable] = []
        self.is_possible = True
        self._rounding = rounding_of(layer)
        layers = layer, *private.sublayers(layer, recursive=True)
        self._own_layers = [part for part in layers if not private.is_stock(type(part))]
        # The attributes that the first pass may have read, and has not changed itself.
        self._settled: dict[tuple[int, str], Any] = {}

    def first(
        self,
        function: Callable[[Any], tuple[Same, state.Updates]],
        inputs: Nested,
        *,
        copy: bool = False,
    ) -> tuple[Same, state.Updates, state.Values]:
        """Runs `function(inputs)`, which returns results and held-back assignments.

        Args:
            function: It may read any variable.
            inputs: Nested tensors.
            copy: Whether the repeat may follow an update on a backend that writes in place.

        Returns:
            Those two, without their history, and the value of each variable that was used.
        """
        before = self._numbers()
        with _Holding(self._pass) as scope, self._pass.watching():
            # A layer around a module of the backend's own reads these past every scope.
            for weight in filter(_trains, self._weights):
                scope.hold(weight)
            leaves, skeleton = structure.flatten(inputs)
            floats = autodiff.Floats(leaves)
            leaves = floats.put(list(map(self._pass.cut, floats.pick(leaves))), leaves)
            results, updates = function(structure.unflatten(skeleton, leaves))
            for variable, _ in updates.values():
                scope.hold(variable)
        self._settled = dict(before.items() & self._numbers().items())
        held = [
            (variable, backend.values.hold(value, copy=copy or key in updates))
            for key, (variable, value) in scope.held.items()
        ]
        self._direct = [v for v, _ in held if _trains(v) and backend.autodiff.is_direct(v)]
        leaves = structure.flatten(results)[0]
        floats = autodiff.Floats(leaves)
        self.is_possible = self._pass.is_closed(floats.pick(leaves), [value for _, value in held])
        if not self.is_possible:
            self._pass.undo()
            warnings.warn(
                f"{self._pass.subject} keeps its activations after all. It reads a tensor or a "
                "weight that a second run could not be given, as through an attribute, a "
                "`tf.function` or a closure, or it draws random numbers that cannot be repeated. "
                "To save the memory, pass such a tensor as an argument.",
                stacklevel=2,
            )
        return autodiff.detach(results), updates, held

    def rewound(self, held: state.Values) -> state.Scope:
        """The scope of the repeat and of its backward pass, given what `first` returned."""
        return backend.autodiff.rewound(held, self._direct)

    @contextlib.contextmanager
    def repeating(self) -> Iterator[None]:
        """The context of the repeat, with the random numbers and the mode of the first pass."""
        with self._pass.repeating(), self._same_call():
            yield

    def differs(self, first: Tensors, results: Nested) -> Tensor:
        """1 if the repeat's `results` are not those of which `first` is the `sketch`, or else 0."""
        # A changed number may leave the results alone and not their derivative, as in a reversal.
        if not self._settled.items() <= self._numbers().items():
            return tensors.scalar(1)
        return differ(first, sketch(results), self._rounding)

    def _numbers(self) -> dict[tuple[int, str], Any]:
        return {
            (id(layer), name): value
            for layer in self._own_layers
            for name, value in vars(layer).items()
            if isinstance(value, numbers.Real) and not isinstance(value, bool)
        }

    @property
    def refusal(self) -> Refusal:
        return Refusal(
            f"{self._pass.subject} gave another result when it was recomputed, so its gradients "
            "would be wrong. It may read an attribute that has changed since, as a cell's dropout "
            "mask has, or draw from NumPy or a `torch.Generator`. Pass such a value as an "
            "argument, draw with a `keras.random.SeedGenerator`, or recompute the layer around it."
        )


def rounding_of(layer: keras.Layer) -> float:
    dtypes = {part.compute_dtype for part in (layer, *private.sublayers(layer, recursive=True))}
    return max(_ROUNDING.get(dtype, _FULL_ROUNDING) for dtype in dtypes)


def differ(first: Tensors, again: Tensors, rounding: float) -> Tensor:
    """1 if two sketches are further apart than `rounding`, or else 0."""
    if len(first) != len(again) or not all(map(tensors.compatible, first, again)):
        return tensors.scalar(1)
    faults = [
        ops.sum(ops.square(a - b)) > rounding**2 * ops.sum(ops.square(a))
        for a, b in zip(first, again, strict=True)
    ]
    return tensors.scalar(ops.any(ops.stack(faults)) if faults else 0)


def sketch(results: Nested) -> Tensors:
    """Four numbers for each vector of each tensor: enough to tell it again, in little memory."""
    found = []
    for leaf in filter(backend.values.is_differentiable, structure.flatten(results)[0]):
        values = backend.autodiff.detach(backend.values.entries(leaf))
        values = ops.real(values) + ops.imag(values) if tensors.is_complex(values) else values
        values = tensors.cast(values if len(values.shape) > 1 else values[..., None], "float32")
        width = ops.shape(values)[-1]
        if isinstance(width, int):
            directions = ops.convert_to_tensor(np.resize(_DIRECTIONS, (width, 4)))
        else:
            directions = ops.take(_DIRECTIONS, ops.arange(width) % len(_DIRECTIONS), axis=0)
        product = ops.matmul(backend.values.here(values), directions)
        found.append(ops.reshape(tensors.cast(product, "float32"), (-1, 4)))
    return found


def weights_in(held: state.Values) -> Sequence[keras.Variable]:
    return [variable for variable, _ in held if _trains(variable)]


def _trains(variable: keras.Variable) -> bool:
    return variable.trainable and ("float" in variable.dtype or "complex" in variable.dtype)


class _Holding(state.Scope):
    """Reads each variable once, for both passes, and cuts the first pass off from the weights.

    A reading that only the repeat used could be overtaken by the optimizer in stock `fit`.
    """

    def __init__(self, first: FirstPass) -> None:
        super().__init__()
        self.held: dict[int, tuple[keras.Variable, Tensor]] = {}
        self._first, self._here = first, backend.compiler.this_trace()

    def decides(self, variable: keras.Variable) -> bool:
        return True

    def hold(self, variable: keras.Variable) -> Tensor:
        if id(variable) not in self.held:
            with self._here():
                if (value := super().get_current_value(variable)) is None:
                    # It was made in this pass, as the global seed generator is at its first use.
                    dry_run.initialize_variables()
                    value = private.stored_value(variable)
                is_fixed = not _trains(variable) and value is private.stored_value(variable)
                value = backend.values.hold(value, copy=False)
                # TensorFlow's tapes go on watching a weight that Keras has frozen.
                self.held[id(variable)] = variable, autodiff.detach(value) if is_fixed else value
        return self.held[id(variable)][1]

    def get_current_value(self, variable: keras.Variable) -> Tensor:
        value = self.hold(variable)
        if not _trains(variable):
            return value
        with self._here():  # A loop that was given the uncut value would count as reading it.
            return self._first.cut(value)
