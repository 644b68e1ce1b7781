"""What `DPSGD.batches` takes, and that its filling counts nowhere."""

import keras
import numpy as np
import pytest
from keras import layers, metrics, ops

import keras_extgrad as kx
from tests.oracles import assert_close, normal, seeded
from tests.privacy.test_dpsgd import X, Y, private, spent, uncompiled
from tests.support import BACKEND

# With a ticket these fill up to 8 rows, as many as there are positions.
TOKENS = np.random.default_rng(0).integers(1, 5, (5, 8))
IMAGES = normal(5, 8, 8, 1)


def language_model(**options):
    stack = [layers.Embedding(5, 3, **options), layers.Dense(5, "softmax")]
    return keras.Sequential([keras.Input((8,), dtype="int32"), *stack])


def autoencoder():
    return keras.Sequential([keras.Input((8, 8, 1)), layers.Conv2D(1, 1)])


def over_pixels(y, output):
    return ops.sum((y - output) ** 2, axis=(1, 2, 3))


@pytest.mark.parametrize(
    ("make", "x", "loss"),
    [
        (lambda: language_model(mask_zero=True), TOKENS * (np.arange(8) < 6), "crossentropy"),
        pytest.param(language_model, TOKENS, "weighted", marks=uncompiled),
        pytest.param(autoencoder, IMAGES, "mse", marks=uncompiled),
        pytest.param(autoencoder, IMAGES, over_pixels, marks=uncompiled),
    ],
)
def test_with_a_label_at_each_position_a_step_on_all_examples_is_that_of_keras(make, x, loss):
    reduction = {"crossentropy": "sum_over_batch_size", "weighted": "mean_with_sample_weight"}
    options = {"loss": loss}
    if loss in reduction:
        loss = keras.losses.SparseCategoricalCrossentropy(reduction=reduction[loss])
        options = {"loss": loss, "metrics": ["accuracy"], "weighted_metrics": ["accuracy"]}
    stock, dp = seeded(make), kx.DPSGD(1e6, 0.0)
    model = kx.ExtGradModel(seeded(make), hooks=dp)
    stock.compile("sgd", **options), model.compile("sgd", **options)
    expected = stock.test_on_batch(x, x, return_dict=True)
    stock.train_on_batch(x, x)
    history = model.fit(dp.batches(x, x, batch_size=5), verbose=0).history
    assert_close(model.get_weights(), stock.get_weights(), 1e-4)
    assert {key: history[key][0] for key in expected} == pytest.approx(expected, 1e-4)


class Counting(keras.Layer):
    def __init__(self):
        super().__init__()
        self.rows = keras.metrics.Sum(name="rows")

    def call(self, h):
        self.rows.update_state(ops.ones_like(h[:, 0]))
        self.add_loss(ops.mean(h**2))
        return h


@pytest.mark.parametrize("has_own_layer", [pytest.param(False, marks=uncompiled), True])
def test_the_filling_counts_in_no_logged_penalty_and_in_no_metric_of_a_layer(has_own_layer):
    stack = [layers.Dense(2, activity_regularizer="l2"), *[Counting()] * has_own_layer]
    net, dp = keras.Sequential([keras.Input((3,)), *stack]), kx.DPSGD(1.0, 0.0)
    model, x, y = kx.ExtGradModel(net, hooks=dp), normal(5, 3), normal(5, 2)
    model.compile(keras.optimizers.SGD(0.0), "mse")
    expected = model.test_on_batch(x, y, return_dict=True)
    history = model.fit(dp.batches(x, y, batch_size=5), verbose=0).history
    assert {key: history[key][0] for key in expected} == pytest.approx(expected, 1e-4)


class Largest(keras.Metric):
    """It ignores its weights."""

    def __init__(self):
        super().__init__(name="largest")
        self.value = self.add_variable((), "zeros")
        self.rows = self.add_variable((), "zeros")

    def update_state(self, y, output, sample_weight=None):
        self.value.assign(ops.maximum(self.value, ops.max(output)))
        self.rows.assign_add(ops.sum(ops.ones_like(output)))

    def result(self):
        return self.value + self.rows


def test_metrics_and_logged_losses_are_those_of_the_examples_that_were_drawn():
    inputs = keras.Input((3,))
    net = keras.Model(inputs, [layers.Dense(1, "sigmoid", name=name)(inputs) for name in "ab"])
    dp, labels = kx.DPSGD(0.0, 0.0, seed=2, accountant="rdp"), (Y[:, :1] > 0, Y[:, 1:] > 0)
    model = kx.ExtGradModel(net, hooks=dp)
    for one in (net, model):
        listed = [["accuracy", metrics.TruePositives(name="hits")], [Largest()]]
        one.compile(
            "sgd", ["binary_crossentropy", "mse"], metrics=listed, jit_compile=BACKEND != "torch"
        )
    x, y, weights = dp.batches(X, labels, batch_size=8)[0]
    drawn = weights > 0
    assert drawn.sum() not in (0, 8)
    expected = net.test_on_batch(x[drawn], [part[drawn] for part in y], return_dict=True)
    net.compile()  # A wrapper lists the metrics of its network too.
    assert model.train_on_batch(x, y, weights, return_dict=True) == pytest.approx(expected, 1e-4)


class OnDisk:
    """Stands for a PyTorch `Dataset` or a Grain source."""

    def __init__(self, item):
        self.item, self.read = item, []

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        self.read.append(index)
        return self.item(index)


@uncompiled
def test_anything_that_an_index_reads_gives_the_batches_of_its_arrays(tmp_path):
    import h5py
    import torch

    def first(*data):
        return kx.DPSGD(seed=0).batches(*data, batch_size=4)[0][:2]

    with h5py.File(tmp_path / "data.h5", "w") as file:
        sources = [
            (torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(Y)),),
            (OnDisk(lambda i: (X[i].tolist(), Y[i])),),
            (OnDisk(lambda i: X[i]), Y),
            (file.create_dataset("x", data=X), Y),
        ]
        for data in sources:
            assert_close(first(*data), first(X, Y), 0)
    source = OnDisk(lambda i: ({"a": X[i]}, i, 2.0))
    x, y, weights = kx.DPSGD(seed=0).batches(source, batch_size=4)[0]
    assert sorted(y[weights == 2]) == source.read and 0 < len(source.read) < 12
    assert_close(x["a"], X[y], 0)


@uncompiled
def test_fit_reads_a_dataset_in_threads():
    model, dp = private()
    data = dp.batches(OnDisk(lambda i: (X[i].astype("float64"), Y[i])), batch_size=10)
    data.workers = 2
    model.fit(data, verbose=0)
    assert dp.epsilon() == spent((0.25, 1.1, 4))


@uncompiled
def test_data_that_no_coin_can_be_tossed_for_is_refused_with_the_reason():
    import torch

    dp, loader = kx.DPSGD(), torch.utils.data.DataLoader(list(X))
    for stream in (iter(X), loader, torch.utils.data.ChainDataset([])):
        with pytest.raises(TypeError, match=f"a {type(stream).__name__} is a stream"):
            dp.batches(stream)
    with pytest.raises(TypeError, match="gives whole batches"):
        dp.batches(dp.batches(X, batch_size=4))
    with pytest.raises(ValueError, match=r"shapes \[\(1,\), \(2,\)\].*Pad"):
        dp.batches(OnDisk(lambda i: X[i, : 1 + i % 2]), batch_size=40)[0]
