"""A refusal names a way out that works."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_extgrad as kx
from tests.oracles import assert_close, normal

X = normal(4, 3)


def normalising(hooks=(), before=lambda x: x):
    inputs = keras.Input((3,))
    model = kx.ExtGradModel(inputs, layers.BatchNormalization()(before(inputs)), hooks=hooks)
    model.compile("sgd", "mse", run_eagerly=True)
    return model


def test_batch_normalization_is_pointed_to_inference_mode():
    model = normalising()
    with pytest.raises(ValueError, match="pass `training=False`"):
        model.gradient_norms(X, 0 * X)
    with pytest.raises(ValueError, match="pass `training=False`"):
        model.gradients(X, 0 * X, per_example=True)
    z = X / np.sqrt(1 + 1e-3)
    expected = 2 / 3 * np.sqrt(np.sum(z**4 + z**2, axis=1))
    assert_close(model.gradient_norms(X, 0 * X, training=False), expected, 1e-4)


def test_private_training_is_pointed_to_another_layer():
    with pytest.raises(ValueError, match="GroupNormalization"):
        normalising(kx.DPSGD()).gradients(X, X)


def test_batch_normalization_is_not_blamed_for_an_operation_ahead_of_it():
    with pytest.raises(ValueError, match="an operation ahead of") as raised:
        normalising(before=lambda x: x - ops.mean(x, axis=0)).gradient_norms(X, X)
    assert "training=False" not in str(raised.value)
    assert "GroupNormalization" not in str(raised.value)
