"""`get_state_tree` and `set_state_tree`, and the Orbax checkpoints that are made of them."""

import keras
import pytest
import torch
from keras import layers

import keras_extgrad as kx
from tests.oracles import assert_close, mlp, normal, state_of

pytestmark = pytest.mark.filterwarnings("ignore:Sharding info not provided")

X, Y = normal(8, 3), normal(8, 1, seed=1)
FIT = {"shuffle": False, "verbose": 0}


@keras.saving.register_keras_serializable("tests")
class AutoNamed(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.d1, self.drop, self.top = layers.Dense(4), layers.Dropout(0.5, seed=1), layers.Dense(1)

    def call(self, x):
        return self.top(self.drop(self.d1(x)))


def hooked(net):
    hooks = [kx.Scale(0.5, at="d1"), kx.Scale(2.0), kx.Noise(0.1), kx.Noise(0.1, at="d1")]
    hooks += [kx.SyntheticGradient(at="d1", mix=1), kx.Monitor(at="d1", every=1)]
    model = kx.ExtGradModel(net, hooks=hooks)
    model.compile("adam", "mse", metrics=["mae"])
    return model


@pytest.mark.parametrize(
    ("make", "whole"), [(lambda: mlp(4, 1), True), (AutoNamed, True), (AutoNamed, False)]
)
def test_training_resumes_from_an_orbax_checkpoint(make, whole, tmp_path):
    model = hooked(make())
    saving = keras.callbacks.OrbaxCheckpoint(str(tmp_path), save_on_background=False)
    model.fit(X, Y, epochs=2, callbacks=[saving], **FIT)
    if whole:
        loaded = keras.saving.load_model(str(tmp_path))
    else:
        (loaded := hooked(make())).evaluate(X, Y, verbose=0)
        loaded.load_weights(str(tmp_path))
    for each in (model, loaded):
        each.fit(X, Y, **FIT)
    assert_close(state_of(loaded), state_of(model), 0)
    assert list(loaded.hooks[-1].steps["step"]) == [0, 1, 2]


def test_a_tree_has_the_state_of_a_pytorch_optimizer():
    def make():
        module = torch.nn.Linear(3, 1)
        layer = kx.TorchModule(module, torch.optim.Adam(module.parameters(), 0.1))
        model = kx.ExtGradModel(keras.Sequential([keras.Input((3,)), layer]))
        model.compile("sgd", "mse", run_eagerly=True)
        return model

    model, other = make(), make()
    model.fit(X, Y, epochs=2, **FIT)
    other.set_state_tree(model.get_state_tree("numpy_array"))
    for each in (model, other):
        each.fit(X, Y, **FIT)
    assert_close(other.weights, model.weights, 0)


def test_a_tree_by_paths_goes_in_and_out_as_in_keras():
    (net := mlp(4, 1, seed=1)).compile("sgd", "mse")
    model = kx.ExtGradModel(mlp(4, 1))
    model.set_state_tree({"trainable_variables": net.get_state_tree()["trainable_variables"]})
    assert_close(model.weights, net.weights, 0)
    assert_close(model.get_state_tree()["trainable_variables"]["net"]["d1"]["bias"], net.weights[1])


def test_the_tree_of_another_model_is_refused_and_changes_nothing():
    model = kx.ExtGradModel(mlp(4, 1))
    with pytest.raises(ValueError, match=r"'net/d2/kernel' of shape \(4, 2\).*\(4, 1\)"):
        model.set_state_tree(kx.ExtGradModel(mlp(4, 2, seed=1)).get_state_tree())
    assert_close(model.weights, mlp(4, 1).weights, 0)


@keras.saving.register_keras_serializable("tests")
class OnLabels(kx.GradientHook):
    def build(self, shapes):
        self.head = layers.Dense(1)

    def on_activation(self, activation, ctx):
        if ctx.y is not None:
            self.add_loss(keras.ops.mean((self.head(activation) - ctx.y) ** 2))


def test_a_checkpoint_has_a_head_that_only_labels_build(tmp_path):
    net = mlp(4, 1)
    model = kx.ExtGradModel(net.inputs[0], net.outputs[0], hooks=OnLabels(at="d1"))
    model.compile("adam", "mse")
    saving = keras.callbacks.OrbaxCheckpoint(str(tmp_path), save_on_background=False)
    model.fit(X, Y, callbacks=[saving], **FIT)
    assert_close(state_of(keras.saving.load_model(str(tmp_path))), state_of(model), 0)
