"""The middle of a U."""

import gc
import weakref

import grpc
import keras
import numpy as np
import pytest
from keras import ops
from torch import nn

from keras_extgrad import split
from keras_extgrad.split import wire

from .clients import as_torch, bottom, client, dense, fit, train_unsplit, twin
from .halves import RATE, assert_same, data, serve, top, weights
from .proxy import MessageProxy

X, Y = data(20, 6)
LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def u_shape(address, output_shape=10, model_options=None, **options):
    middle = split.RemoteLayer(address, output_shape, **options)
    net = keras.Sequential([keras.Input((6,)), *bottom().layers, middle, dense(10, 10, 3)])
    return client(net=net, loss=LOSS, **(model_options or {}))


def unsplit():
    return nn.Sequential(twin(*bottom().layers), top(), twin(dense(10, 10, 3)))


def all_weights(model, module):
    return as_torch(*model.layers[:2]) + weights(module) + as_torch(model.layers[3])


def test_labels_and_loss_never_reach_the_server():
    names = set()

    def note(direction, data):
        names.update(wire.unpack(data, 2**20).tensors if direction == "up" else ())

    with serve(loss=None) as server, MessageProxy(server.address, note) as proxy:
        fit(u_shape(proxy.address), X, Y, validation_data=(X, Y), sample_weight=Y)
    assert names == {"activation.0", "gradient.0"}


def test_the_middle_trains_above_frozen_layers_and_in_micro_batches():
    with serve(module := top(), loss=None) as server:
        model, expected = u_shape(server.address, model_options={"micro_batches": 3}), unsplit()
        model.layers[0].trainable = model.layers[1].trainable = False
        fit(model, X, Y)
        assert (server.step, server.open_steps) == (3, 0)
    expected[0].requires_grad_(False)
    train_unsplit(expected, X, Y)
    assert_same(all_weights(model, module), weights(expected), 1e-5)


def test_a_frozen_middle_passes_gradients_and_stays_as_it_is():
    with serve(module := top(), loss=None) as server:
        fit(model := u_shape(server.address, trainable=False), X, Y)
        assert (server.step, server.open_steps) == (0, 0)
    (expected := unsplit())[1].requires_grad_(False)
    train_unsplit(expected, X, Y)
    assert_same(all_weights(model, module), weights(expected), 1e-5)


def test_the_server_sees_no_loss_scale_and_no_overflow():
    keras.config.set_dtype_policy("mixed_float16")
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(RATE), 2.0**40)
    with serve(module := top(), loss=None) as server:
        model = u_shape(server.address, model_options={"optimizer": optimizer})
        model.train_on_batch(X, Y)
        optimizer.dynamic_scale.assign(256)
        model.train_on_batch(X * 1e5, Y)
        assert server.step == 0
        model.train_on_batch(X, Y)
    train_unsplit(expected := unsplit(), X, Y, batch_size=len(X))
    assert_same(all_weights(model, module), weights(expected), 2e-4)


def test_a_recomputed_pass_meets_the_same_dropout_on_the_server():
    with serve(top(10, nn.Dropout()), loss=None) as server:
        models = [u_shape(server.address, seed=1) for _ in range(2)]
        kept, recomputed = models[0].record(X, Y), models[1].record(X, Y, recompute=True)
        gradients = [ops.convert_to_numpy(run.backward().weights[0]) for run in (kept, recomputed)]
        later = models[0].record(X, Y)
    assert_same(gradients[:1], gradients[1:], 1e-7)
    assert not np.allclose(*(ops.convert_to_numpy(run.output) for run in (kept, later)))


def test_the_defence_levels_the_gradient_that_the_server_sees():
    seen = []

    def note(direction, data):
        tensors = wire.unpack(data, 2**20).tensors
        seen.extend(
            [tensors["gradient.0"]] if direction == "up" and "gradient.0" in tensors else []
        )

    x, y = data(2000, 6)[0], (np.arange(2000) % 10 == 0).astype("int32")
    with serve(loss=None) as server, MessageProxy(server.address, note) as proxy:
        for defense in (None, "max_norm"):
            model = u_shape(proxy.address, defense=defense)
            model.layers[3].bias.assign([5.0] + [0] * 9)
            model.gradients(x, y)
    assert split.norm_leak(seen[0], y) > 0.9
    assert split.norm_leak(seen[1], y) < 0.75


def test_a_wrong_output_shape_is_named():
    with (
        serve(nn.Linear(10, 4), loss=None) as server,
        pytest.raises(ValueError, match=r"Set `output_shape=\(4,\)`"),
    ):
        u_shape(server.address).predict(X, verbose=0)


def test_a_plain_keras_model_predicts_but_refuses_to_train():
    with serve(loss=None) as server:
        net = u_shape(server.address).wrapped
        assert net.predict(X, verbose=0).shape == (20, 10)
        net.compile("sgd", LOSS)
        with pytest.raises(ValueError, match=r"kx\.ExtGradModel\(model\)"):
            fit(net, X, Y)


def test_it_is_saved_without_its_token_and_loads_offline(tmp_path, monkeypatch):
    with serve(loss=None, token="open-sesame") as server:
        model = u_shape(server.address, token="open-sesame")
        model.train_on_batch(X, Y)
        assert "sesame" not in model.to_json()
        model.save(tmp_path / "u.keras")
        with monkeypatch.context() as patch:
            patch.delattr(grpc, "insecure_channel")
            loaded = keras.saving.load_model(tmp_path / "u.keras")
        loaded.layers[2].connect(server.address, token="open-sesame")
        loaded.train_on_batch(X, Y)
        assert server.step == 2


def test_a_connection_keeps_nothing_of_the_step_that_opened_it():
    with serve(loss=None) as server:
        model, x = u_shape(server.address), ops.convert_to_tensor(X)
        model.run_eagerly, batch = True, weakref.ref(x)
        model.gradients(x, Y)
        del x
        gc.collect()
        assert batch() is None
