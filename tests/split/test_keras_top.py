"""A Keras model on the server, against stock Keras on the unsplit model."""

import keras
import numpy as np
import pytest
from keras import layers

from keras_extgrad import split
from keras_extgrad.split.client.client import Rows

from .clients import bottom, client, dense, fit
from .halves import RATE, ask, assert_same, batch, connect, data, train

X, Y = data(24, 6)
LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def upper():
    first = dense(10, 12, 3, "tanh", kernel_regularizer=keras.regularizers.L2(0.05))
    return keras.Sequential(
        [keras.Input((10,)), first, layers.BatchNormalization(), dense(12, 10, 4)]
    )


def serve(top, **options):
    return split.Server(top, **{"loss": LOSS, "optimizer": keras.optimizers.SGD(RATE), **options})


def stock(*parts, **options):
    model = keras.Sequential(list(parts))
    model.compile(keras.optimizers.SGD(RATE), LOSS, **options)
    return model


@pytest.mark.filterwarnings("error:.*unbuilt state")
def test_both_halves_and_their_logs_equal_stock_keras():
    def metrics():
        return ["accuracy", keras.metrics.SparseTopKCategoricalAccuracy(3, name="top3")]

    top, options = upper(), {"sample_weight": Y / 5, "validation_data": (X, Y)}
    with serve(top, metrics=metrics()) as server:
        history = fit(model := client(split.Remote(server.address)), X, Y, **options)
        model.gradients(X, Y)
        predictions = model.predict(X, verbose=0)
    expected = stock(bottom(), upper(), metrics=metrics())
    for name, values in fit(expected, X, Y, **options).items():
        assert history[name] == pytest.approx(values, rel=1e-5)
    assert_same(model.wrapped.get_weights() + top.get_weights(), expected.get_weights(), 1e-5)
    assert_same([predictions], [expected.predict(X, verbose=0)], 1e-4)


def test_a_keras_middle_shares_its_penalty_among_micro_batches():
    def middle():
        return keras.Sequential([dense(10, 10, 3, kernel_regularizer=keras.regularizers.L2(0.05))])

    with serve(top := middle(), loss=None) as server:
        net = keras.Sequential([lower := bottom(), split.RemoteLayer(server.address, 10)])
        fit(client(net=net, loss=LOSS, micro_batches=2), X, Y)
    fit(expected := stock(bottom(), middle()), X, Y)
    assert_same(lower.get_weights() + top.get_weights(), expected.get_weights(), 1e-5)


def test_a_mask_reaches_the_servers_layers():
    x = data(8, 30)[0].reshape(8, 3, 10)
    mask = np.arange(3) < np.arange(8)[:, None] % 3 + 1
    with serve(keras.Sequential([layers.GlobalAveragePooling1D()])) as server:
        answer = ask(connect(server.address), Rows([x], {"labels": Y[:8], "mask": mask}))
    pooled = (x * mask[..., None]).sum(1) / mask.sum(1, keepdims=True)
    assert answer.loss == pytest.approx(float(LOSS(Y[:8], pooled)), rel=1e-5)
    np.testing.assert_array_equal(answer.tensors[0].any(2), mask)


def test_a_restart_goes_on_with_the_dropout_of_an_unbroken_run(tmp_path):
    def run(*stretches, **options):
        for steps in stretches:
            keras.utils.set_random_seed(0)
            top = keras.Sequential([keras.Input((10,)), layers.Dropout(0.5), dense(10, 10, 4)])
            with serve(top, **options) as server:
                train(connect(server.address), steps)
        return top.get_weights()

    assert_same(run([0], [1], checkpoint_dir=tmp_path), run([0, 1]))


def test_bad_batches_are_refused_and_a_restart_goes_on_exactly(tmp_path):
    def adam(top, **options):
        return serve(top, optimizer=keras.optimizers.Adam(), **options)

    x, y = data()
    with adam(whole := upper()) as server:
        raw = connect(server.address)
        with pytest.raises(split.SplitError, match=r"cannot take .* \(8, 7\)"):
            ask(raw, batch(width=7))
        for labels, message in [(y + 10, "has 10 classes"), (y + 0.5, "fractions")]:
            with pytest.raises(split.SplitError, match=message):
                ask(raw, Rows([x], {"labels": labels}))
        train(raw, range(4))
    for steps in (range(2), range(2, 4)):
        with adam(resumed := upper(), checkpoint_dir=tmp_path) as server:
            train(connect(server.address), steps)
    assert_same(resumed.get_weights(), whole.get_weights(), 1e-7)
