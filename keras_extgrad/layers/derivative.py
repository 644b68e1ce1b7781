"""Checks what a hand-written forward and backward pass return."""

from collections.abc import Mapping
from typing import Any

import keras
from keras import ops

from keras_extgrad import autodiff, backend
from keras_extgrad.layers import weights
from keras_extgrad.values import structure, tensors


def who(layer: keras.Layer) -> str:
    return f"`backward_pass` of layer '{layer.name}'"


def split_forward(result: Any, layer: keras.Layer) -> tuple[Any, Any]:
    """Returns the output, and what was saved."""
    if not isinstance(result, tuple) or len(result) != 2:
        raise ValueError(
            f"`forward_pass` of layer '{layer.name}' returned {tensors.describe(result)}, but must "
            "return the pair `output, saved`. With nothing to save, return `output, None`."
        )
    return result


def split_backward(
    result: Any, inputs: Any, named: Mapping[str, keras.Variable], layer: keras.Layer
) -> tuple[Any, dict[str, Any]]:
    """Returns the gradients of the inputs and of the weights, after checking that they fit."""
    of_inputs = result
    of_weights: Mapping[str, Any] = {}
    if isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping):
        of_inputs, of_weights = result
    elif result is None or any(weight.trainable for weight in named.values()):
        raise ValueError(
            f"{who(layer)} returned {tensors.describe(result)}, but must return a pair: the "
            f"gradient of the input, and a dict with one for each of the weights {list(named)}. "
            "For several inputs, return `(da, db), {...}`."
        )
    what = f"{who(layer)} returned an input gradient that"
    of_inputs = tensors.match(of_inputs, tensors.floats_of(inputs), what, optional=True)
    return of_inputs, weights.match(of_weights, named, who(layer))


def filled(gradient: Any, output: Any) -> Any:
    """The backend's `gradient` as users get it, with zeros for an output that it did not reach."""

    def fill(given: Any, leaf: Any) -> Any:
        if not tensors.is_float(leaf):
            return given
        zeros = given is None
        given = ops.zeros_like(backend.values.entries(leaf)) if zeros else autodiff.ascent(given)
        return backend.values.with_entries(leaf, given)

    return structure.map_like(fill, gradient, output)


def first_order_only(sources: Any, saved: Any, layer: keras.Layer) -> Any:
    """Returns `saved` such that a gradient of a gradient raises, instead of missing terms."""
    message = (
        f"A second derivative was asked of layer '{layer.name}', but its backward pass gives only "
        "the first. Use an ordinary layer under a gradient penalty."
    )

    def refuse(_: Any, gradients: Any) -> Any:
        if not backend.compiler.can_raise():
            raise ValueError(message)
        # TensorFlow also traces this just in case, and then feeds it zeros.
        fault: Any = sum(
            ops.sum(ops.abs(tensors.cast(leaf, "float32")))
            for leaf in structure.flatten(gradients)[0]
        )
        with backend.compiler.asserting({message: fault}):
            return None

    return autodiff.attach(sources, saved, (), refuse)
