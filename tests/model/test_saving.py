import subprocess
import sys

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_extgrad as kx
from tests.oracles import assert_close, mlp, normal, state_of

X, Y = normal(8, 3), normal(8, 2, seed=1)


@keras.saving.register_keras_serializable("tests")
class Momentum(kx.GradientHook):
    """Adds a running mean of the gradient to it. It has no `get_config`."""

    def __init__(self, decay, **kwargs):
        super().__init__(**kwargs)
        self.decay = decay

    def build(self, shapes):
        [shape] = shapes.values()
        self.mean = self.add_weight(shape=shape[1:], initializer="zeros")

    def on_gradient(self, grad, ctx):
        ctx.accumulate("sum", ops.sum(grad, axis=0))
        return grad + self.mean

    def on_update(self, totals, ctx):
        self.mean.assign(self.decay * self.mean + totals["sum"])


def hooks_at(layer):
    schedule = keras.optimizers.schedules.ExponentialDecay(1.0, 1, 0.8)
    return [Momentum(0.5, at=layer), kx.Scale(schedule, at=["tap", kx.input_of(layer)])]


def functional_parts():
    x, first = keras.Input((3,)), layers.Dense(4, "tanh")
    hidden = kx.tap(layers.Dropout(0.3, seed=1)(first(x)), "tap")
    return x, layers.Dense(2)(hidden), hooks_at(first)


def wrapper():
    x, y, hooks = functional_parts()
    return kx.ExtGradModel(keras.Model(x, y), hooks=hooks)


def functional():
    x, y, hooks = functional_parts()
    return kx.ExtGradModel(x, y, hooks=hooks)


@keras.saving.register_keras_serializable("tests")
class Subclass(kx.ExtGradModel):
    """Its layers get other automatic names each time that it is made."""

    def __init__(self, units=4):
        super().__init__()
        self.first, self.last = layers.Dense(units, "tanh"), layers.Dense(2)
        self.drop = layers.Dropout(0.3, seed=1)
        self.momentum, scale = hooks_at(self.first)
        self.hooks = [self.momentum, scale]

    def call(self, x, training=None):
        return self.last(kx.tap(self.drop(self.first(x)), "tap"))


def fit(model, epochs=1, **options):
    model.fit(X, Y, batch_size=4, epochs=epochs, shuffle=False, verbose=0, **options)
    return model


def started(make):
    keras.utils.set_random_seed(0)
    model = make()
    model.compile("adam", "mse")
    return model


@pytest.mark.parametrize("make", [wrapper, functional, lambda: Subclass(5)])
def test_training_resumed_from_a_file_equals_training_that_never_stopped(make, tmp_path):
    model = fit(started(make))
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert type(loaded) is type(model)
    assert getattr(loaded, "momentum", loaded.hooks[0]) is loaded.hooks[0]
    assert_close(state_of(fit(loaded)), state_of(fit(model)), 0)


def test_backup_and_restore_resumes_exactly(tmp_path):
    class Crash(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            if epoch == 1:
                raise InterruptedError

    with pytest.raises(InterruptedError):
        fit(started(Subclass), 2, callbacks=[keras.callbacks.BackupAndRestore(tmp_path), Crash()])
    resumed = fit(started(Subclass), 2, callbacks=[keras.callbacks.BackupAndRestore(tmp_path)])
    assert resumed.history.epoch == [1]
    assert_close(state_of(resumed), state_of(fit(started(Subclass), 2)), 0)


def test_weights_files_pass_between_a_network_and_its_wrapper(tmp_path):
    path, source = tmp_path / "net.weights.h5", mlp(4, 2, seed=1)
    source.save_weights(path)
    model = kx.ExtGradModel(mlp(4, 2), hooks=kx.Scale(0.5))
    model.load_weights(path)
    model.save_weights(path)
    (target := mlp(4, 2)).load_weights(path)
    assert_close(target.get_weights(), source.get_weights(), 0)


def test_a_setting_is_saved_with_its_present_value(tmp_path):
    model = kx.ExtGradModel(mlp(4, 2), hooks=kx.Reverse(at="d1", name="flip"), micro_batches=2)
    model.hooks[0].factor = 0.25
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert (loaded.hooks[0].factor, loaded.hooks[0].name, loaded.micro_batches) == (0.25, "flip", 2)


def test_loading_honours_safe_mode(tmp_path):
    model = kx.ExtGradModel(mlp(4, 2), hooks=kx.Lambda(lambda grad, ctx: grad / 4))
    model.compile("sgd", "mse", run_eagerly=True)
    with pytest.warns(UserWarning, match="lambda"):
        model.save(tmp_path / "model.keras")
    with pytest.raises((ValueError, TypeError), match="safe_mode=False"):
        keras.saving.load_model(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras", safe_mode=False)
    assert_close(loaded.gradients(X, Y).weights, model.gradients(X, Y).weights, 0)


def test_a_mixed_precision_model_resumes_with_its_loss_scale(tmp_path):
    keras.config.set_dtype_policy("mixed_float16")
    model = fit(started(Subclass))
    keras.config.set_dtype_policy("float32")
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert loaded.first.compute_dtype == "float16"
    assert_close(state_of(loaded), state_of(model), 0)


SERVE = """
import sys, numpy as np, tensorflow as tf
for folder in sys.argv[1:]:
    loaded = tf.saved_model.load(folder)
    np.save(folder + ".npy", loaded.serve(np.ones((2, 3), "float32")))
assert "keras_extgrad" not in sys.modules
"""


class Double(kx.GradientHook):
    def on_activation(self, activation, ctx):
        return 2 * activation


@pytest.mark.needs("torch-export")
def test_a_pytorch_export_has_the_changed_activations(tmp_path):
    import torch

    model, x = kx.ExtGradModel(mlp(2), hooks=Double(at="d1")), torch.ones(1, 3)
    model.export(path := str(tmp_path / "model.pt2"), format="torch", verbose=False)
    assert_close(torch.export.load(path).module()(x), 2 * model.wrapped(x))


@pytest.mark.needs("saved-model")
def test_an_export_serves_without_the_package(tmp_path):
    models = [wrapper(), fit(started(Subclass)), kx.ExtGradModel(mlp(4, 2), hooks=Double(at="d1"))]
    folders = [str(tmp_path / str(index)) for index in range(3)]
    for model, folder in zip(models, folders, strict=True):
        model.export(folder, verbose=False)
    subprocess.run([sys.executable, "-c", SERVE, *folders], check=True)
    for model, folder in zip(models, folders, strict=True):
        assert_close(np.load(f"{folder}.npy"), model(np.ones((2, 3), "float32")))
