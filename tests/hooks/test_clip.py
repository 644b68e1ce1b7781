import keras
import numpy as np
import pytest
from keras import layers

import keras_extgrad as kx
from tests.hooks.training import EAGER, assert_resumes, train
from tests.oracles import assert_close, mlp, normal

BATCHES = [(normal(6, 3, seed=step), 3 * normal(6, 2, seed=9 + step)) for step in range(4)]


def lengths(rows):
    return np.linalg.norm(rows, axis=1, keepdims=True)


@pytest.mark.parametrize(
    ("options", "micro_batches", "formula"),
    [
        ({"norm": 1.2}, 1, lambda g: g * min(1, 1.2 / np.linalg.norm(g))),
        ({"value": 0.3}, 1, lambda g: np.clip(g, -0.3, 0.3)),
        ({"norm": 3, "per_example": True}, 2, lambda g: g * np.minimum(1, 3 / lengths(6 * g))),
        ({"value": 2, "per_example": True}, 1, lambda g: np.clip(6 * g, -2, 2) / 6),
    ],
)
def test_training_follows_the_formula(options, micro_batches, formula):
    net = mlp(2)
    kernel, bias = net.get_weights()
    model = kx.ExtGradModel(net, hooks=kx.Clip(**options), micro_batches=micro_batches)
    model.compile(keras.optimizers.SGD(0.1), "mse")
    train(model, BATCHES)
    changed = []
    for x, y in BATCHES:
        plain = (x @ kernel + bias - y) / 6
        grad = formula(plain)
        changed.append(not np.allclose(grad, plain))
        kernel, bias = kernel - 0.1 * x.T @ grad, bias - 0.1 * grad.sum(0)
    assert any(changed)
    assert_close(net.get_weights(), [kernel, bias])


def leaving(hook, gradient):
    """What leaves a site that has the tensors of the list `gradient`."""
    inputs = [keras.Input(part.shape[1:]) for part in gradient]
    model = kx.ExtGradModel(inputs, [layers.Identity()(x) for x in inputs], hooks=hook)
    model.compile(run_eagerly=EAGER)
    return model.record([np.ones_like(part) for part in gradient]).backward(gradient).inputs


PAIR = [np.float32([[3, 0], [0, 0]]), np.float32([[4], [0]])]


@pytest.mark.parametrize(
    ("options", "size", "factor"),
    [
        ({"norm": 1}, 1, 0.2),
        ({"norm": 1}, 0, 0),
        ({"norm": 0}, 0, 0),
        ({"norm": 0}, 1, 0),
        ({"norm": 6}, 1, 1),
        ({"norm": 1}, 1e30, 0.2),
        ({"norm": 1, "per_example": True}, 1, 0.1),
    ],
)
def test_the_norm_spans_the_tensors_of_a_site_from_zero_to_huge(options, size, factor):
    found = leaving(kx.Clip(**options), [np.float32(size) * part for part in PAIR])
    assert_close(found, [factor * part for part in PAIR])


def test_a_sparse_gradient_with_repeated_indices_is_clipped_as_the_dense_one():
    class Lookup(keras.Model):
        def __init__(self):
            super().__init__()
            self.table = self.add_weight(shape=(3, 1), initializer="ones")

        def call(self, x):
            return keras.ops.take(kx.tap(self.table * 2, "table"), x, axis=0)

    model = kx.ExtGradModel(Lookup(), hooks=kx.Clip(norm=1, at="table"))
    grads = model.record(np.int32([0, 0, 0, 2])).backward(np.float32([[1], [1], [1], [4]]))
    assert_close(grads.weights, [2 * np.float32([[0.6], [0], [0.8]])])


def test_training_resumes_exactly_with_a_bound_that_was_assigned(tmp_path):
    model = kx.ExtGradModel(mlp(2), hooks=kx.Clip(norm=100, per_example=True))
    model.compile("sgd", "mse", run_eagerly=EAGER)
    model.hooks[0].norm = 0.5
    assert_resumes(model, BATCHES, tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"norm": -1}, "`norm`.*but is -1"),
        ({"value": -1}, "`value`.*but is -1"),
        ({}, "exactly one"),
        ({"norm": 1, "value": 1}, "exactly one"),
    ],
)
def test_a_bad_bound_gets_a_clear_error(options, message):
    with pytest.raises(ValueError, match=message):
        kx.Clip(**options)
