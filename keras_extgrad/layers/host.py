"""A layer that runs NumPy code, with its own derivative, inside a compiled step."""

from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np
from keras import tree

from keras_extgrad import autodiff, backend
from keras_extgrad.core import active
from keras_extgrad.layers import derivative
from keras_extgrad.layers.round_trip import RoundTrip
from keras_extgrad.protocol.hook import Participant
from keras_extgrad.values import state, structure, tensors

_FUNCTIONS = ("forward_pass", "backward_pass", "output_shape")


@keras.saving.register_keras_serializable("keras_extgrad")
class HostLayer(Participant, keras.Layer):
    """Puts a simulator, a solver or any other NumPy code in a model, with its derivative.

    The two functions are those of a `CustomGradientLayer`, on NumPy arrays. To save the layer,
    register them with `keras.saving.register_keras_serializable`.

    ```python
    layer = kx.HostLayer(lambda x: (np.sin(x), x), lambda x, grad: grad * np.cos(x))
    ```

    Args:
        forward_pass: `forward_pass(x, **weights)` returns the output, and any Python object for
            the backward pass. `x` is a batch, or a list or dict of batches.
        backward_pass: `backward_pass(saved, grad)` returns the gradient of `x`, and, if there are
            weights, a dict with theirs.
        output_shape: The shape of one example's output, or a list or dict of shapes. Or a function
            from the whole input shape to the whole output shape. The default is the input's.
        initial_weights: The name and first value of each trainable weight.
        **kwargs: Those of `keras.Layer`. The layer stays in float32 under mixed precision.
    """

    uses_host = True

    def __init__(
        self,
        forward_pass: Callable[..., tuple[Any, Any]],
        backward_pass: Callable[[Any, Any], Any],
        *,
        output_shape: Any = None,
        initial_weights: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{"dtype": keras.config.dtype_policy().variable_dtype, **kwargs})
        arguments = dict(zip(_FUNCTIONS, (forward_pass, backward_pass, output_shape), strict=True))
        for name in _FUNCTIONS[:2]:
            if not callable(arguments[name]):
                raise TypeError(f"`{name}` must be a function, but is {arguments[name]!r}.")
        self.supports_jit = backend.compiler.jit_calls_host
        initial = {name: np.asarray(value) for name, value in (initial_weights or {}).items()}
        for name, value in initial.items():
            self.add_weight(value.shape, keras.initializers.Constant(value), name=name)
        # Keras would wrap the containers in a shape, and try to save what it finds in them.
        self.__dict__.update(_arguments=arguments, _initial=initial)

    def compute_output_shape(self, input_shape: Any) -> Any:
        shape = self._arguments["output_shape"]
        if shape is None or callable(shape):
            return input_shape if shape is None else shape(input_shape)
        shapes: list[Any] = []
        tree.map_shape_structure(shapes.append, input_shape)
        return tree.map_shape_structure(lambda rest: (shapes[0][0], *rest), shape)

    def call(self, inputs: Any) -> Any:
        inputs = tensors.read(inputs)
        shapes = self.compute_output_shape(
            tree.map_structure(lambda x: x.shape, tensors.spec_of(inputs))
        )
        like = tree.map_shape_structure(lambda s: keras.KerasTensor(s, self.compute_dtype), shapes)
        weights = {weight.name: weight for weight in self.weights}
        values = {
            name: backend.values.hold(state.current(w), copy=False) for name, w in weights.items()
        }
        sources = inputs, values
        ctx, coming_backward = active.context(self), active.coming_backward()
        trip = RoundTrip(self.name, self._forward, expected=ctx is not None and ctx.recording)
        output, receipt = trip.forward(sources, like)

        def backward(receipt: Any, grad: Any) -> Any:
            _, sources, output = receipt
            floats = tensors.floats_of(sources)
            grad = derivative.filled(grad, output)
            gradients = trip.backward(self._backward, receipt, grad, floats)
            if (pull := coming_backward()) is not None:
                pull.context(self).check_finite(gradients, "The gradient")
            return structure.map_tensors(autodiff.ascent, gradients)

        receipt = derivative.first_order_only(sources, receipt, self)
        return autodiff.attach(sources, output, receipt, backward)

    def _forward(self, sources: Any, saves: bool) -> tuple[Any, Any]:
        inputs, weights = sources
        like = tensors.spec_of(tensors.floats_of(sources))
        result = self._arguments["forward_pass"](inputs, **weights)
        output, saved = derivative.split_forward(result, self)
        return output, (saved, like)

    def _backward(self, kept: Any, grad: Any) -> Any:
        saved, like = kept
        arrays: list[Any] = structure.flatten(grad)[0]
        if not all(np.isfinite(leaf).all() for leaf in arrays):
            # An overflow is routine under loss scaling, but solvers tend to raise on one.
            return structure.map_present(lambda spec: np.full(spec.shape, np.nan), like)
        weights = {weight.name: weight for weight in self.weights}
        result = self._arguments["backward_pass"](saved, grad)
        gradients = derivative.split_backward(result, like[0], weights, self)
        return structure.map_like(
            lambda g, s: np.zeros(s.shape) if g is None else g, gradients, like
        )

    def get_config(self) -> dict[str, Any]:
        initial = {name: value.tolist() for name, value in self._initial.items()}
        functions = {k: keras.saving.serialize_keras_object(v) for k, v in self._arguments.items()}
        return {**super().get_config(), **functions, "initial_weights": initial}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "HostLayer":
        functions = {
            name: keras.saving.deserialize_keras_object(config[name]) for name in _FUNCTIONS
        }
        return cls(**{**config, **functions})
