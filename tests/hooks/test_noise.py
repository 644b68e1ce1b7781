import keras
import numpy as np
import pytest
from keras import layers

import keras_extgrad as kx
from tests.hooks.training import EAGER, FIT, assert_resumes, mirrored
from tests.oracles import assert_close, mlp, normal

WIDTH = 400


def drawn(seed, *, micro_batches=1, replicas=False, **options):
    """The noise of two steps at two sites in two rows, read off the weights that it moved."""
    with mirrored(replicas):
        x = keras.Input((2,))
        tables = [layers.Dense(WIDTH, use_bias=False, kernel_initializer="zeros") for _ in range(2)]
        hook = kx.Noise(0.5, seed=seed, at=tables)
        model = kx.ExtGradModel(x, [t(x) for t in tables], hooks=hook, micro_batches=micro_batches)
        model.compile(keras.optimizers.SGD(1.0), [lambda y, output: 0 * output] * 2, **options)
    steps = []
    for _ in range(2):
        model.fit(np.eye(2), [np.zeros((2, WIDTH))] * 2, **FIT)
        steps.append(np.concatenate([table.get_weights()[0] for table in tables]))
    return np.concatenate([steps[0], steps[1] - steps[0]])


@pytest.mark.parametrize(
    "options",
    [
        {"micro_batches": 2},
        pytest.param({"jit_compile": True}, marks=pytest.mark.needs("xla")),
        pytest.param({"replicas": True}, marks=pytest.mark.needs("tf-distribute")),
    ],
    ids=lambda options: next(iter(options)),
)
def test_the_noise_is_gaussian_and_new_for_each_step_site_and_part_of_the_batch(options):
    noise = drawn(1, **options)
    assert abs(noise.mean()) < 0.03 and abs(noise.std() - 0.5) < 0.03
    assert abs(np.mean(np.abs(noise) < 0.5) - 0.683) < 0.03
    assert np.abs(np.corrcoef(noise) - np.eye(8)).max() < 0.2


def test_the_seed_alone_decides_the_noise():
    first, again, other = (drawn(seed, run_eagerly=EAGER) for seed in (1, 1, 2))
    assert_close(again, first, 0)
    assert np.abs(np.corrcoef(first, other) - np.eye(16)).max() < 0.25


def test_noise_is_added_to_a_sparse_gradient_as_to_the_dense_one_and_differs_between_calls():
    class Lookup(keras.Model):
        def __init__(self):
            super().__init__()
            self.table, self.site = self.add_weight(shape=(3, 2)), layers.Identity(name="site")

        def call(self, x):
            return sum(keras.ops.take(self.site(self.table * 2), x, axis=0) for _ in range(2))

    model = kx.ExtGradModel(Lookup(), hooks=kx.Noise(1, at="site"))
    model.compile(run_eagerly=EAGER)
    run = model.record(np.int32([0, 0, 2]), at="site")
    noise = run.backward(np.zeros((3, 2)), keep=True).at["site"]
    found = run.backward(np.ones((3, 2))).at["site"]
    assert_close(
        [a - b for a, b in zip(found, noise, strict=True)], [np.outer([2, 0, 1], [1, 1])] * 2
    )
    assert keras.ops.all(noise[0] != noise[1])


def test_training_resumes_exactly_even_without_a_given_seed(tmp_path):
    model = kx.ExtGradModel(mlp(2), hooks=kx.Noise(keras.optimizers.schedules.CosineDecay(1.0, 9)))
    model.compile("sgd", "mse")
    assert_resumes(model, [(normal(4, 3), normal(4, 2))] * 4, tmp_path)


@pytest.mark.parametrize(("arguments", "message"), [((-1,), "`stddev`"), ((1, 0.5), "`seed`")])
def test_bad_arguments_get_a_clear_error(arguments, message):
    with pytest.raises(ValueError, match=message):
        kx.Noise(*arguments)
