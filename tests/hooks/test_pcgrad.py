import itertools

import keras
import numpy as np
import pytest
from keras import layers

import keras_extgrad as kx
from tests.core.test_per_loss import X, branched, by_hand, of_trunk, sgd_step, targets
from tests.hooks.training import EAGER, FIT, assert_resumes, mirrored
from tests.oracles import array, assert_close, mlp


def surgery(grads, orders):
    """Algorithm 1 of the paper, on flat vectors."""
    total = 0
    for grad, order in zip(grads, orders, strict=True):
        for other in (grads[index] for index in order):
            grad = grad - min(grad @ other, 0) / (other @ other) * other
        total = total + grad
    return total


def expected_step(weights, at):
    grads = [at_trunk for _, at_trunk, _ in by_hand(weights).values()]
    grads = grads if at else [np.vstack(of_trunk(grad)) for grad in grads]
    assert np.sum(grads[0] * grads[1]) < 0
    total = surgery([grad.ravel() for grad in grads], [[1], [0]]).reshape(-1, 2)
    return sgd_step(weights, of_trunk(total) if at else [total[:3], total[3]])


@pytest.mark.parametrize(
    ("at", "policy", "micro_batches", "replicas"),
    [
        ("trunk", "float32", 1, False),
        ("trunk", "mixed_float16", 1, False),
        (None, "float32", 2, False),
        (None, "mixed_float16", 1, False),
        pytest.param(None, "float32", 1, True, marks=pytest.mark.needs("tf-distribute")),
    ],
)
def test_training_follows_the_published_rule(at, policy, micro_batches, replicas):
    keras.config.set_dtype_policy(policy)
    with mirrored(replicas):
        optimizer = keras.optimizers.SGD(0.1)
        if policy != "float32":
            optimizer = keras.optimizers.LossScaleOptimizer(optimizer, 128.0)
        hook = kx.PCGrad(at=at, name="surgery")
        model = branched(hook, optimizer=optimizer, micro_batches=micro_batches)
    weights = model.get_weights()
    history = model.fit(X, targets(), epochs=2, **FIT).history
    weights = expected_step(expected_step(weights, at), at)
    assert_close(model.get_weights(), weights, 1e-5 if policy == "float32" else 1e-2)
    assert history["surgery/conflicts"] == [1, 1]


def test_three_losses_meet_in_an_order_that_changes_from_step_to_step():
    model = branched(kx.PCGrad(at="trunk"), heads="abc", optimizer=keras.optimizers.SGD(0.0))
    grads = [grad.ravel() for _, grad, _ in by_hand(model.get_weights(), "abc").values()]
    choices = [itertools.permutations({0, 1, 2} - {index}) for index in range(3)]
    possible = np.array([surgery(grads, orders) for orders in itertools.product(*choices)])
    seen = set()
    for _ in range(6):
        found = model.gradients(X, targets("abc"), at="trunk")
        distances = np.abs(possible - array(found.at["trunk"]).ravel()).max(axis=1)
        assert distances.min() < 1e-5
        seen.add(distances.argmin())
        model.apply_gradients(found)
    assert len(seen) > 1


@pytest.mark.parametrize("size", [0, -1], ids=["zero", "agreeing"])
def test_gradients_that_do_not_conflict_are_summed(size):
    model = branched(kx.PCGrad(at="trunk"), run_eagerly=EAGER)
    model.get_layer("b").kernel.assign(size * model.get_layer("b").kernel)
    plain = sum(grad for _, grad, _ in by_hand(model.get_weights()).values())
    assert_close(model.gradients(X, targets(), at="trunk").at["trunk"], plain)


def test_a_shared_embedding_with_repeated_indices_gets_the_dense_result():
    x = keras.Input((), dtype="int32")
    table = layers.Embedding(3, 1, embeddings_initializer="zeros")
    rows = table(x)
    model = kx.ExtGradModel(x, [layers.Identity()(rows) for _ in range(2)], hooks=kx.PCGrad())
    model.compile(keras.optimizers.SGD(1.0), ["mse", "mse"])
    model.train_on_batch(
        np.int32([0, 0, 2]), [np.float32([[3], [3], [3]]), np.float32([[-6], [3], [0]])]
    )
    grads = [np.array([-4.0, 0, -2]), np.array([2.0, 0, 0])]
    assert_close(table.embeddings, -surgery(grads, [[1], [0]])[:, None])


def test_training_resumes_exactly(tmp_path):
    model = branched(kx.PCGrad(seed=5), heads="abc", run_eagerly=EAGER)
    assert_resumes(model, [(X, targets("abc"))] * 4, tmp_path)


@pytest.mark.parametrize("at", ["d1", None])
def test_one_loss_gets_a_clear_error_before_any_update(at):
    model = kx.ExtGradModel(mlp(2, 3), hooks=kx.PCGrad(at=at))
    model.compile("sgd", "mse")
    before = model.get_weights()
    with pytest.raises(ValueError, match="needs two or more"):
        model.fit(X, X, **FIT)
    assert_close(model.get_weights(), before, 0)


@pytest.mark.parametrize("edit", [lambda g: g.replace(weights=g.weights), lambda g: g.weights])
def test_weight_gradients_of_ones_own_are_not_left_uncombined_in_silence(edit):
    model = branched(kx.PCGrad(name="surgery"))
    with pytest.raises(ValueError, match=r"each loss's weight gradients.*kx.paused"):
        model.apply_gradients(edit(model.gradients(X, targets())))
