"""A layer that runs NumPy code, with a given or an estimated derivative, inside a compiled step."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np
from keras import tree

from keras_extgrad import autodiff, backend
from keras_extgrad.core import active
from keras_extgrad.differences import Estimator, in_float64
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
            weights, a dict with theirs. With `None`, both are estimated as `BlackBox` does, and
            `forward_pass` may return the output alone. No row may then change another's output.
        output_shape: The shape of one example's output, or a list or dict of shapes. Or a function
            from the whole input shape to the whole output shape. The default is the input's.
        initial_weights: The name and first value of each trainable weight.
        step: For that estimate, how far each value is moved.
        samples: The number of pairs of random moves, or `None` for central differences.
        seed: Makes those moves repeatable.
        **kwargs: Those of `keras.Layer`. The layer stays in float32 under mixed precision.
    """

    uses_host = True

    def __init__(
        self,
        forward_pass: Callable[..., Any],
        backward_pass: Callable[[Any, Any], Any] | None,
        *,
        output_shape: Any = None,
        initial_weights: Mapping[str, Any] | None = None,
        step: Any = 0.01,
        samples: int | None = None,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{"dtype": keras.config.dtype_policy().variable_dtype, **kwargs})
        arguments = dict(zip(_FUNCTIONS, (forward_pass, backward_pass, output_shape), strict=True))
        for name in _FUNCTIONS[: 1 if backward_pass is None else 2]:
            if not callable(arguments[name]):
                raise TypeError(f"`{name}` must be a function, but is {arguments[name]!r}.")
        self._estimator = Estimator(step, samples, f"`forward_pass` of layer '{self.name}'")
        if initial_weights and self._estimator.step.ndim:
            raise ValueError(
                f"Layer '{self.name}' moves its weights too, so its `step` must be one number, but "
                f"has shape {self._estimator.step.shape}. Scale the inputs ahead of the layer."
            )
        is_random = backward_pass is None and samples is not None
        self._seed, self._seeds = seed, keras.random.SeedGenerator(seed) if is_random else None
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
        sources = inputs, values, None if self._seeds is None else self._seeds.next()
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
        like = tensors.spec_of(tensors.floats_of(sources))
        if self._arguments["backward_pass"] is None:
            output = self._output(*structure.map_tensors(np.array, sources[:2]))
            if saves and structure.present(like[0]):
                # Here, and not in the backward pass: stock `fit` has updated some weights by then.
                noise = lambda leaf: np.random.default_rng(0).normal(size=np.shape(leaf))  # noqa: E731
                product = functools.partial(self._product, structure.map_present(noise, output))
                self._estimator.check_apart(lambda moved: product(moved, sources[1]), sources[0])
            return output, (sources, like)
        result = self._arguments["forward_pass"](sources[0], **sources[1])
        output, saved = derivative.split_forward(result, self)
        return output, (saved, like)

    def _backward(self, kept: Any, grad: Any) -> Any:
        saved, like = kept
        arrays: list[Any] = structure.flatten(grad)[0]
        if not all(np.isfinite(leaf).all() for leaf in arrays):
            # An overflow is routine under loss scaling, but solvers tend to raise on one.
            return structure.map_present(lambda spec: np.full(spec.shape, np.nan), like)
        weights = {weight.name: weight for weight in self.weights}
        result = (self._arguments["backward_pass"] or self._estimate)(saved, grad)
        gradients = *derivative.split_backward(result, like[0], weights, self), None
        return structure.map_like(
            lambda g, s: np.zeros(s.shape) if g is None else g, gradients, like
        )

    def _output(self, inputs: Any, weights: dict[str, np.ndarray]) -> Any:
        """That of a `forward_pass` which has nothing to save, with or without a `None` for that."""
        result = self._arguments["forward_pass"](inputs, **weights)
        shapes: list[Any] = []
        output_shape = self.compute_output_shape(tree.map_structure(np.shape, inputs))
        tree.map_shape_structure(shapes.append, output_shape)
        is_pair = isinstance(result, tuple) and len(tree.flatten(result)) != len(shapes)
        return derivative.split_forward(result, self)[0] if is_pair else result

    def _estimate(self, sources: Any, grad: Any) -> tuple[Any, dict[str, Any]]:
        """The gradient of each row's output times `grad`, which is what `backward_pass` gives."""
        inputs, weights, seed = sources
        random = np.random.default_rng(None if seed is None else np.abs(seed, dtype="int64"))

        def product(moved: Any, changed: dict[str, Any]) -> np.ndarray:
            found = self._product(grad, moved, weights | changed)
            if not np.isfinite(found).all():
                raise ValueError(
                    f"{estimator.subject} is not finite within `step={estimator.step}` of its "
                    "inputs and weights, so no gradient can be estimated. Clip them there, or take "
                    "a smaller step."
                )
            return found

        estimator = self._estimator
        found: Any = {}
        if trained := {w.name: weights[w.name] for w in self.trainable_weights}:
            found = estimator.shared(functools.partial(product, inputs), trained, random)
        if not structure.present(tensors.floats_of(inputs)):
            return None, found
        return estimator.by_row(lambda moved: product(moved, {}), inputs, random)[0], found

    def _product(self, grad: Any, inputs: Any, weights: dict[str, Any]) -> np.ndarray:
        output = self._output(*in_float64((inputs, weights)))
        output = tensors.match(output, grad, f"The output of layer '{self.name}'")
        pairs = zip(structure.present(output), structure.present(grad), strict=True)
        return np.sum([(a * b).reshape(len(b), -1).sum(1) for a, b in pairs], axis=0)

    def get_config(self) -> dict[str, Any]:
        initial = {name: value.tolist() for name, value in self._initial.items()}
        functions = {k: keras.saving.serialize_keras_object(v) for k, v in self._arguments.items()}
        config = {**super().get_config(), **functions, "initial_weights": initial}
        step, samples = self._estimator.step.tolist(), self._estimator.samples
        estimate = {"step": step, "samples": samples, "seed": self._seed}
        return config | (estimate if self._arguments["backward_pass"] is None else {})

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "HostLayer":
        functions = {
            name: keras.saving.deserialize_keras_object(config[name]) for name in _FUNCTIONS
        }
        return cls(**{**config, **functions})
