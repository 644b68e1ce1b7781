import keras
import numpy as np
import pytest
from keras import layers

import keras_extgrad as kx
from tests.hooks.training import EAGER, FIT, assert_resumes, mirrored
from tests.oracles import array, assert_close, mlp, normal

X, Y = normal(18, 3), normal(18, 3).argmax(1)


def classifier(hook, **options):
    hidden = [layers.Dense(4, "tanh", name="d1"), layers.Dense(5, "tanh", name="d2")]
    net = keras.Sequential([keras.Input((3,)), *hidden, layers.Dense(3, "softmax")])
    return kx.ExtGradModel(net, hooks=hook, **options)


@pytest.mark.parametrize(
    ("policy", "micro_batches", "replicas", "tolerance"),
    [
        ("float32", 2, False, 1e-5),
        ("mixed_float16", 1, False, 3e-2),
        pytest.param("float32", 1, True, 1e-5, marks=pytest.mark.needs("tf-distribute")),
    ],
)
def test_training_follows_the_published_rule(policy, micro_batches, replicas, tolerance):
    keras.config.set_dtype_policy(policy)
    with mirrored(replicas):
        hook = kx.DirectFeedback(seed=3, at=["d1", "d2"])
        model = classifier(hook, micro_batches=micro_batches)
        model.compile(keras.optimizers.SGD(0.5), "sparse_categorical_crossentropy")
    weights, random = model.get_weights()[:6], np.random.default_rng(3)
    feedback = [random.normal(0, width**-0.5, (3, width)) for width in (4, 5)]
    model.fit(X, Y, batch_size=6, **FIT)
    for x, y in zip(np.split(X, 3), np.split(Y, 3), strict=True):
        first = np.tanh(x @ weights[0] + weights[1])
        second = np.tanh(first @ weights[2] + weights[3])
        odds = np.exp(second @ weights[4] + weights[5])
        error = (odds / odds.sum(1, keepdims=True) - np.eye(3)[y]) / 6
        deltas = error @ feedback[0] * (1 - first**2), error @ feedback[1] * (1 - second**2), error
        for layer, (below, delta) in enumerate(zip((x, first, second), deltas, strict=True)):
            weights[2 * layer] -= 0.5 * below.T @ delta
            weights[2 * layer + 1] -= 0.5 * delta.sum(0)
    assert_close(model.get_weights(), weights + feedback, tolerance)


def test_a_sequence_gets_the_error_of_each_step_and_of_a_pooled_output_but_not_in_its_padding():
    tokens = keras.Input((None,), dtype="int32")
    steps = layers.Embedding(5, 4, mask_zero=True, name="steps")(tokens)
    pooled = layers.GlobalAveragePooling1D(name="pooled")(steps)
    hook = kx.DirectFeedback(at=["steps", "pooled"])
    model = kx.ExtGradModel(tokens, [layers.Dense(2)(steps), layers.Dense(3)(pooled)], hooks=hook)
    x, errors = np.int32([[1, 2, 0], [3, 4, 1]]), [normal(2, 3, 2), normal(2, 3, seed=1)]
    found = model.record(x, at=["steps", "pooled"]).backward(errors).at
    b = list(map(array, hook.matrices))
    assert_close(
        found["steps"], (errors[0] @ b[0] + (errors[1] @ b[1])[:, None]) * (x > 0)[..., None]
    )
    assert_close(found["pooled"], errors[0].sum(1) @ b[2] + errors[1] @ b[3])


def test_each_value_of_a_feature_map_has_its_own_feedback():
    stack = [layers.Conv2D(2, 2, name="map"), layers.Flatten(), layers.Dense(3)]
    hook = kx.DirectFeedback(at="map")
    model = kx.ExtGradModel(keras.Sequential([keras.Input((3, 4, 1)), *stack]), hooks=hook)
    found = model.record(normal(5, 3, 4, 1), at="map").backward(normal(5, 3)).at["map"]
    assert_close(found, (normal(5, 3) @ array(hook.matrices[0])).reshape(5, 2, 3, 2))


def test_training_resumes_exactly_even_without_a_given_seed(tmp_path):
    model = kx.ExtGradModel(mlp(4, 3), hooks=kx.DirectFeedback(at="d1"))
    model.compile("sgd", "mse", run_eagerly=EAGER)
    assert_resumes(model, [(X, X)] * 3, tmp_path)


def test_no_sites_get_a_clear_error():
    with pytest.raises(ValueError, match="needs `at`"):
        classifier(kx.DirectFeedback())
