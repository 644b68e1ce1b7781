"""Activations, single weights' gradients, and gradients over a whole dataset."""

import pickle
import tracemalloc

import keras
import numpy as np
import pytest
import torch
from keras import layers, ops

import keras_extgrad as kx
from tests.oracles import array, assert_close, mlp, normal, state_of

X, Y = normal(10, 3), normal(10, 2, seed=1)


def compiled(net, loss="mse", hooks=(), **options):
    model = kx.ExtGradModel(net, hooks=hooks)
    model.compile("sgd", loss, **options)
    return model


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("is_staged", [False, True])
def test_the_activations_are_those_of_the_requested_sites(recompute, is_staged):
    first, last = mlp(4, 2).layers
    hidden = array(first(X))
    stack = [kx.Stage(first, recompute=True) if is_staged else first, last]
    model = compiled(keras.Sequential([keras.Input((3,)), *stack]))
    at = ["d1", kx.input_of("d1")]
    run = model.record(X, Y, at=at, recompute=recompute)
    for found in (run, run.backward() / 2, model.gradients(X, Y, at=at)):
        assert_close([found.activations[site] for site in (first, at[1])], [hidden, X])
    with pytest.raises(KeyError, match=r"'d2' among \['d1', .*`at`"):
        run.activations["d2"]


def test_an_activation_is_kept_from_a_later_change_in_place():
    class Residual(keras.Model):
        def __init__(self):
            super().__init__()
            self.inner = layers.Dense(3, name="inner")

        def call(self, x):
            hidden = self.inner(x)
            hidden += x
            return hidden

    net = Residual()
    grads = compiled(net).gradients(X, X, at="inner")
    assert_close(grads.activations["inner"], net.inner(X))


def test_behind_cross_entropy_the_activation_is_the_logit_whose_gradient_is_reported():
    net = keras.Sequential([mlp(2), layers.Softmax(name="shares")])
    labels, logits = np.eye(2, dtype="float32")[np.arange(10) % 2], net.layers[0](X)
    run = compiled(net, "categorical_crossentropy").record(X, labels, at="shares")
    grads = run.backward()
    assert_close([run.activations["shares"], grads.activations["shares"]], [net(X), logits])
    assert_close(grads.at["shares"], (array(net(X)) - labels) / 10)


@pytest.mark.parametrize("unroll", [False, True])
def test_a_cell_has_an_activation_for_each_time_step(unroll):
    rnn = layers.GRU(2, return_sequences=True, unroll=unroll)
    model, x = compiled(keras.Sequential([keras.Input((3, 1)), rnn])), X[..., None]
    run = model.record(x, at=rnn.cell)
    steps = run.backward(run.output).activations[rnn.cell]
    assert_close([output for output, _ in steps], ops.unstack(rnn(x), axis=1))
    if unroll or keras.config.backend() == "torch":
        assert_close(run.activations[rnn.cell], steps)
    else:
        with pytest.raises(KeyError, match=r"run.backward\(...\).activations"):
            run.activations[rnn.cell]


def test_the_gradient_of_one_weight_is_found_by_that_weight():
    net = mlp(4, 2)
    first, last = net.layers
    first.bias.trainable = False
    model = compiled(net)
    grads = model.gradients(X, Y)
    error = (array(net(X)) - Y) / 10
    assert_close(
        [grads.of(last.kernel), (grads + grads).of(last.bias)],
        [array(first(X)).T @ error, 2 * error.sum(0)],
    )
    with pytest.raises(ValueError, match="d1/bias' is not among the 3 weights"):
        grads.of(first.bias)
    with pytest.raises(TypeError, match=r"layer\.kernel"):
        grads.of(first)
    for blind in (model.gradients(X, Y, weights=False), pickle.loads(pickle.dumps(grads))):
        with pytest.raises(ValueError, match="know no weight"):
            blind.of(last.kernel)


# predict_gradients


class Batches(keras.utils.PyDataset):
    def __len__(self):
        return 3

    def __getitem__(self, index):
        return X[4 * index : 4 * index + 4], Y[4 * index : 4 * index + 4]


def tf_dataset():
    return pytest.importorskip("tensorflow").data.Dataset.from_tensor_slices((X, Y)).batch(4)


def loader():
    rows = torch.utils.data.TensorDataset(torch.tensor(X).double(), torch.tensor(Y))
    return torch.utils.data.DataLoader(rows, batch_size=4)


DATA = {
    "arrays": lambda: (X, Y),
    "float64": lambda: (X.astype("float64"), Y.astype("float64")),
    "pandas": lambda: map(pytest.importorskip("pandas").DataFrame, (X, Y)),
    "PyDataset": lambda: [Batches()],
    "generator": lambda: [(Batches()[index] for index in range(3))],
    "tf.data": lambda: [tf_dataset()],
    "DataLoader": lambda: [loader()],
}


@pytest.fixture(scope="module")
def normalised():
    first, last = mlp(4, 2).layers
    stack = [first, layers.BatchNormalization(epsilon=3.0), layers.Dropout(0.5), last]
    return compiled(keras.Sequential([keras.Input((3,)), *stack]))


@pytest.mark.parametrize("data", DATA)
def test_each_row_of_any_data_gets_the_gradient_of_its_own_loss_in_inference_mode(data, normalised):
    before, (first, *_, last, _) = state_of(normalised), normalised.get_weights()
    found = normalised.predict_gradients(*DATA[data](), at="d1", batch_size=4, verbose=0)
    hidden = np.tanh(X @ first)
    output = hidden / 2 @ last
    at_hidden = (output - Y) @ last.T / 2
    expected = [(at_hidden * (1 - hidden**2)) @ first.T, at_hidden, hidden, output]
    arrays = [found.inputs, found.at["d1"], found.activations["d1"], found.output]
    assert all(isinstance(one, np.ndarray) for one in arrays)
    assert_close(arrays, expected)
    assert_close(state_of(normalised), before, 0)


def one_by_one(model, *data, **options):
    """By `gradients`, whose loss is Keras's own."""
    rows = ([part[index : index + 1] for part in data] for index in range(len(data[0])))
    found = [model.gradients(*row, training=False, **options) for row in rows]
    return np.concatenate([array(grads.at[options["at"]]) for grads in found])


TOKENS = np.array([[3, 1, 0], [2, 4, 4], [4, 0, 0], [0, 0, 0], [1, 2, 0]])
LOSS = keras.losses.SparseCategoricalCrossentropy


@pytest.mark.parametrize(
    ("loss", "is_compiled"),
    [
        (LOSS(True), True),
        (LOSS(True, reduction="sum"), True),
        (LOSS(True, reduction="mean_with_sample_weight", ignore_class=1), True),
        (LOSS(True, ignore_class=1), False),
        (lambda y, output: ops.sum(output**2, axis=-1), False),
    ],
    ids=["mean", "sum", "weighted mean", "given", "function"],
)
def test_masks_and_sample_weights_count_as_in_a_batch_of_one(loss, is_compiled):
    stack = [layers.Embedding(5, 3, mask_zero=True, name="words"), layers.Dense(5)]
    model = compiled(keras.Sequential([keras.Input((3,), dtype="int32"), *stack]), loss)
    options = {"at": "words"} | ({} if is_compiled else {"loss": loss})
    data, weights = (TOKENS, TOKENS[:, ::-1].copy()), 1 + normal(5, 3) ** 2
    found = model.predict_gradients(*data, sample_weight=weights, verbose=0, **options)
    assert found.inputs is None
    assert_close(found.at["words"], one_by_one(model, *data, weights, **options))


def test_a_loss_scale_that_would_overflow_does_not_reach_the_result():
    expected = compiled(mlp(4, 2)).predict_gradients(X, 100 * Y, verbose=0).inputs
    keras.config.set_dtype_policy("mixed_float16")
    found = compiled(mlp(4, 2)).predict_gradients(X, 100 * Y, verbose=0).inputs
    assert np.abs(found - expected).max() < 0.01 * np.abs(expected).max()


def test_the_progress_bar_counts_the_batches_that_are_taken(normalised, capsys):
    found = normalised.predict_gradients((Batches()[0] for _ in range(99)), steps=2)
    assert len(found.inputs) == 8
    assert "2/2" in capsys.readouterr().out


@pytest.mark.skipif(
    np.lib.NumpyVersion(np.__version__) >= "2.5.0",
    reason="This NumPy reports an array that grows in place to `tracemalloc` as two.",
)
def test_no_more_is_held_than_the_result():
    model, x = compiled(mlp(1, inputs=2**15)), np.zeros((128, 2**15), "float32")
    batches = lambda: ((x[:2], x[:2, :1]) for _ in range(64))  # noqa: E731
    model.predict_gradients(batches(), steps=1, verbose=0)
    tracemalloc.start()
    found = model.predict_gradients(batches(), verbose=0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found.inputs.nbytes == x.nbytes < peak < 1.3 * x.nbytes


def test_what_has_no_rows_or_cannot_be_joined_is_refused():
    shift = layers.Lambda(lambda x: x + kx.tap(ops.ones((3,)), "shift"))
    model = compiled(keras.Sequential([keras.Input((None, 3)), shift]))
    with pytest.raises(ValueError, match=r"batch of 1, `\w+\['shift'\]` has shape \(3,\)"):
        model.predict_gradients(normal(2, 4, 3), normal(2, 4, 3), "shift", verbose=0)
    uneven = ((normal(2, length, 3),) * 2 for length in (4, 5))
    with pytest.raises(ValueError, match=r"\(4, 3\) in one batch and \(5, 3\) in another"):
        model.predict_gradients(uneven, verbose=0)
