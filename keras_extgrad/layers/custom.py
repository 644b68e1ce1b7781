"""A layer whose backward pass is written by hand."""

import inspect
from collections.abc import Callable
from typing import Any

import keras

from keras_extgrad import autodiff, backend
from keras_extgrad.compat import keras as private
from keras_extgrad.core import active
from keras_extgrad.layers import derivative, weights
from keras_extgrad.protocol import copies
from keras_extgrad.protocol.context import conform
from keras_extgrad.protocol.ledger import Ledger
from keras_extgrad.values import state, structure, tensors
from keras_extgrad.values.types import Nested, Tensors

_MARK = "stands_for_forward_pass"


class CustomGradientLayer(keras.Layer):
    """A layer with a hand-written derivative, for any Keras model on any backend.

    Write `forward_pass` and `backward_pass` in `keras.ops`, in place of `call`. Everything else,
    such as `build` and `get_config`, is as for any layer. Test the result with `gradcheck`.

    ```python
    class Gain(kx.CustomGradientLayer):
        def build(self, input_shape):
            self.gain = self.add_weight((), "ones")

        def forward_pass(self, x):
            return self.gain * x, x

        def backward_pass(self, x, grad):
            return self.gain * grad, {"gain": keras.ops.sum(x * grad)}
    ```
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # Keras reads the signature of `call` to decide what to pass to it and to `build`.
        if cls.call is keras.Layer.call or hasattr(cls.call, _MARK):
            cls.call = _call_like(cls.forward_pass)
        elif not any(hasattr(vars(base).get("call"), _MARK) for base in cls.__mro__):
            raise TypeError(
                f"{cls.__name__} defines `call`, which would bypass its `backward_pass`. "
                "Rename it `forward_pass`, and return the pair `output, saved`."
            )

    def forward_pass(self, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        """Computes the output. It takes what `call` would, `training` and `mask` included.

        Returns:
            The output, which may be nested, and whatever `backward_pass` needs. Tensors must
            reach `backward_pass` this way, in tuples, lists, dicts or dataclasses.
        """
        raise NotImplementedError(f"{type(self).__name__} must define `forward_pass`.")

    def backward_pass(self, saved: Any, grad: Nested) -> Any:
        """Computes the gradients. The weights read as they did when `forward_pass` began.

        Args:
            saved: What `forward_pass` returned beside the output.
            grad: The gradient of the output, in its structure and dtype. It is zeros for an
                output that the loss ignores, and `None` for an integer one.

        Returns:
            The gradient of the input, and a dict with that of each trainable weight, by the name
            of its attribute: `"w"` for `self.w`, `"dense/kernel"` for `self.dense.kernel`.
            Several tensor arguments take a tuple of gradients, and `None` stands for zeros.
            A layer without weights may leave out the dict.
        """
        raise NotImplementedError(f"{type(self).__name__} must define `backward_pass`.")

    def _named(self, variables: list[keras.Variable]) -> dict[str, keras.Variable]:
        """`weights.named`, which is too slow to repeat in every eager call."""
        key = tuple(map(id, variables))
        if vars(self).get("_names_key") != key:
            self.__dict__.update(_names_key=key, _names=tuple(weights.named(self)))
        return dict(zip(self._names, variables, strict=True))

    def _differentiable_call(self, inputs: Nested, forward: Callable[[Nested], Any]) -> Nested:
        if private.symbolic():
            return derivative.split_forward(forward(inputs), self)[0]
        variables = self.weights
        # One reading for both passes. The backward pass may come after an update, and in stock
        # `fit` on TensorFlow the update could overtake a reading that only it used.
        values = [
            backend.values.hold(state.current(variable), copy=False) for variable in variables
        ]

        def run(inputs: Nested, values: Tensors) -> tuple[Nested, Any, state.Updates]:
            with backend.autodiff.scope(zip(variables, values, strict=True)) as scope:
                output, saved = derivative.split_forward(forward(inputs), self)
            if scope.losses:
                raise ValueError(
                    f"Layer '{self.name}' adds a loss inside `forward_pass`, where it would get no "
                    "gradient. Return the value as an output, and add the loss outside."
                )
            return output, saved, scope.updates

        output, saved, updates = autodiff.constant(run, inputs, values)
        if len(self.weights) != len(variables):  # The first call has built a sublayer.
            return self._differentiable_call(inputs, forward)
        named, autocast = self._named(variables), private.same_autocast()
        coming_backward = active.coming_backward()

        def backward(kept: Any, grad: Nested) -> Any:
            saved, values, inputs, output = kept
            with backend.autodiff.scope(zip(variables, values, strict=True)), autocast:
                result = self.backward_pass(saved, derivative.filled(copies.own(grad), output))
            of_inputs, of_weights = derivative.split_backward(result, inputs, named, self)
            gradients, like = (of_inputs, list(of_weights.values())), (inputs, values)
            # The update of a step waits for a check that only the running graph can make.
            ledger = Ledger() if (pull := coming_backward()) is None else pull.ledger
            what = f"The gradient from {derivative.who(self)}"
            gradients = conform(gradients, tensors.floats_of(like), what, ledger)
            return structure.map_tensors(autodiff.ascent, gradients)

        saved = derivative.first_order_only((inputs, values), saved, self)
        before = [
            backend.values.hold(v, copy=id(w) in updates)
            for w, v in zip(variables, values, strict=True)
        ]
        output = autodiff.attach(
            (inputs, values), output, (saved, before, inputs, output), backward
        )
        state.commit(updates)
        return output


def _call_like(forward_pass: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(forward_pass)

    def call(self: CustomGradientLayer, *args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(self, *tensors.read(args), **tensors.read(kwargs))
        names = [
            name
            for name, value in bound.arguments.items()
            if name not in ("training", "mask")
            and not (name.endswith("_mask") and name[:-5] in bound.arguments)
            and structure.flatten(value)[0]
        ]

        def forward(inputs: Any) -> Any:
            bound.arguments.update(zip(names, [inputs] if len(names) == 1 else inputs, strict=True))
            return forward_pass(*bound.args, **bound.kwargs)

        inputs = tuple(bound.arguments[name] for name in names)
        return self._differentiable_call(inputs[0] if len(inputs) == 1 else inputs, forward)

    call = backend.compiler.plain(call)
    vars(call).update({"__signature__": signature, _MARK: True})
    return call
