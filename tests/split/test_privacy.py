import numpy as np
import pytest
import torch
from torch import nn

from keras_extgrad import split
from keras_extgrad.split.client.client import Rows

from .halves import ask, assert_same, connect, serve, weights

pytestmark = pytest.mark.once


def pairwise_auc(scores, labels):
    differences = scores[labels == 1, None] - scores[labels == 0]
    return np.mean((differences > 0) + (differences == 0) / 2)


def test_the_measures_are_the_auc_of_norms_and_of_cosines():
    rng = np.random.default_rng(0)
    labels, gradients = np.arange(60) % 3 == 0, rng.normal(size=(60, 4))
    gradients[30:] = gradients[1:31]  # Ties, across the classes.
    norms = np.linalg.norm(gradients, axis=1)
    cosines = (gradients * gradients[0]).sum(1) / norms / norms[0]
    assert split.norm_leak(gradients, labels) == pytest.approx(pairwise_auc(norms, labels))
    expected = pairwise_auc(cosines[1:], labels[1:])
    assert split.direction_leak(gradients, labels) == pytest.approx(expected, abs=2e-3)


def test_one_class_gives_nan_and_many_classes_an_error():
    assert np.isnan(split.norm_leak(np.ones((3, 2)), [0, 0, 0]))
    assert np.isnan(split.direction_leak(np.ones((3, 2)), [0, 0, 0]))
    with pytest.raises(ValueError, match="labels == that_class"):
        split.norm_leak(np.ones((3, 2)), [0, 1, 2])


def test_max_norm_noise_is_unbiased_and_levels_the_expected_norms():
    rows = np.float32([[3, 4], [0.1, 0], [-1, 2], [0, 0]])
    noisy = split.max_norm_noise(np.tile(rows, (40_000, 1)), seed=0).reshape(-1, 4, 2)
    np.testing.assert_allclose(noisy.mean(0), rows, atol=0.08)
    np.testing.assert_allclose((noisy**2).sum(2).mean(0), [25, 25, 25, 0], rtol=0.03)


def imbalanced_run(**options):
    module = nn.Linear(6, 1)
    nn.init.constant_(module.weight, 0.1)
    nn.init.constant_(module.bias, -2.2)
    rng = np.random.default_rng(0)
    with serve(module, loss=torch.nn.BCEWithLogitsLoss(), measure_leaks=True, **options) as server:
        client = connect(server.address)
        for step in range(20):
            x, y = rng.normal(size=(256, 6)).astype("float32"), rng.random(256) < 0.1
            answer = ask(client, Rows([x], {"labels": y}), step)
            client.commit(("a", step), [answer.ticket], [1.0])
    return server.leaks, split.norm_leak(answer.tensors[0], y), weights(module)


def test_the_defence_hides_labels_from_the_client_and_leaves_the_servers_own_update_alone():
    open_leaks, seen_by_client, expected = imbalanced_run()
    assert min(open_leaks["norm"], open_leaks["direction"], seen_by_client) > 0.9
    leaks, seen_by_client, actual = imbalanced_run(defense="max_norm", seed=0)
    # Positives that all have one norm are the worst case: P(|z| < 1) = 0.68 for a normal z.
    assert leaks["norm"] < 0.68
    assert seen_by_client < 0.75
    assert_same(actual, expected)
