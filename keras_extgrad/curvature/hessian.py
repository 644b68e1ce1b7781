"""The product of a loss's Hessian and a vector."""

from typing import Any

import keras
from keras import ops

from keras_extgrad import autodiff, backend
from keras_extgrad.batch import passes, replicas
from keras_extgrad.core import interception
from keras_extgrad.core.plan import Plan
from keras_extgrad.curvature import subject
from keras_extgrad.model import compiled
from keras_extgrad.model.run import Data
from keras_extgrad.per_example.capture import dense_like
from keras_extgrad.values import state, tensors
from keras_extgrad.values.types import Nested, Tensor, Tensors


def hvp(model: keras.Model, x: Any, y: Any, vector: Any, *, sample_weight: Any = None) -> Tensors:
    """The Hessian of the loss that `evaluate` reports, regularisers included, times `vector`.

    It runs in inference mode, on all rows at once and with no gradient hook, and changes nothing.

    Args:
        model: Any compiled Keras model.
        x: The inputs.
        y: The labels.
        vector: One array or tensor for each of `model.trainable_weights`.
        sample_weight: The labels' weights.

    Returns:
        One tensor for each of those weights.
    """
    own = subject.of(model, "hvp")
    plan, data = subject.prepare(own, own._preprocessed((x, y, sample_weight))[0])
    weights = own.trainable_weights
    pairs = zip(tensors.match(vector, weights, "`vector`"), weights, strict=True)
    vector = [backend.values.here(tensors.cast(part, weight.dtype)) for part, weight in pairs]
    with interception.paused(), backend.autodiff.withholding(own):
        return compiled.call(own._runtime.traces, _product, plan, data, vector)


def _product(plan: Plan, data: Data, vector: Tensors) -> Tensors:
    """The derivative of the gradient, pulled back along `vector`."""
    model, weights = plan.model, plan.model.trainable_weights

    def loss(values: Tensors) -> tuple[Tensor, Tensors]:
        with backend.autodiff.scope(zip(weights, values, strict=True)):
            recording = passes.run(plan.but(recording=False), replicas.alone(*data))
        if recording.no_loss is not None:
            raise recording.no_loss
        return ops.sum(recording.objective.total), []

    def gradient(values: Tensors) -> tuple[Nested, Nested]:
        return backend.autodiff.grad(loss, values)[0], ()

    own = backend.autodiff
    with own.in_inference_mode(model), own.twice_differentiable(), own.postponing(model):
        pullback = autodiff.vjp(gradient, list(map(state.current, weights)))[2]
        found = map(dense_like, pullback(vector), weights)
    return [
        ops.zeros_like(v) if part is None else part for part, v in zip(found, vector, strict=True)
    ]
