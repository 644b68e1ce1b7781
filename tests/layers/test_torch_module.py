import copy
import sys
import zipfile

import keras
import numpy as np
import pytest
import torch
from keras import layers, ops
from numpy.testing import assert_allclose, assert_array_equal
from torch import nn

import keras_extgrad as kx
from tests.layers.test_custom import X, Y, around, train


def middle():
    return nn.Sequential(nn.ReLU(inplace=True), nn.Linear(3, 3, bias=False), nn.BatchNorm1d(3))


def sgd(module):
    return torch.optim.SGD(module.parameters(), lr=0.1, momentum=0.9, weight_decay=0.1)


def linear(dense):
    twin = nn.Linear(*dense.kernel.shape)
    kernel, bias = dense.get_weights()
    twin.load_state_dict({"weight": torch.tensor(kernel.T), "bias": torch.tensor(bias)})
    return twin


class Twins:
    """Keras, a module and Keras again, beside the same network wholly in PyTorch."""

    def __init__(self, module, optimizer=sgd, calls=1):
        twin = copy.deepcopy(module)
        self.module = module
        self.layer = kx.TorchModule(module, optimizer and optimizer(module), name="middle")
        self.net = around(self.layer, calls)
        self.ends = [self.net.layers[1], self.net.layers[-1]]
        self.twin = nn.Sequential(linear(self.ends[0]), *[twin] * calls, linear(self.ends[1]))
        trained = [self.twin[0], self.twin[-1]]
        self.optimizers = [torch.optim.SGD(nn.ModuleList(trained).parameters(), lr=0.1)]
        self.optimizers += [optimizer(twin)] if optimizer else []

    def step_twin(self, steps):
        for _ in range(steps):
            self.twin.zero_grad()
            nn.functional.mse_loss(self.twin(torch.tensor(X)), torch.tensor(Y)).backward()
            for optimizer in self.optimizers:
                optimizer.step()

    def assert_equal(self, atol=1e-5):
        ours = [linear(self.ends[0]), self.layer.module, linear(self.ends[1])]
        for found, expected in zip(ours, [self.twin[0], self.twin[1], self.twin[-1]], strict=True):
            torch.testing.assert_close(found.state_dict(), expected.state_dict(), atol=atol, rtol=0)

    def assert_three_steps_equal(self, model, optimizer=None, atol=1e-5, **options):
        model.compile(optimizer or keras.optimizers.SGD(0.1), "mse", **options)
        model.fit(X, Y, epochs=3, shuffle=False, verbose=0)
        self.step_twin(3)
        self.assert_equal(atol)


@pytest.mark.parametrize("eager", [False, True], ids=["compiled", "eager"])
def test_three_steps_equal_the_same_network_in_pytorch(eager):
    twins = Twins(middle())
    twins.assert_three_steps_equal(kx.ExtGradModel(twins.net), run_eagerly=eager)


def test_the_users_own_module_is_up_to_date_after_fit():
    twins = Twins(middle())
    train(kx.ExtGradModel(twins.net))
    pairs = zip(twins.module.state_dict().values(), twins.layer.get_weights(), strict=True)
    for found, expected in pairs:
        assert_array_equal(found, expected)


def test_a_shared_module_steps_once_for_all_calls_and_micro_batches():
    twins = Twins(nn.Sequential(nn.Linear(3, 3), nn.Tanh()), calls=2)
    twins.assert_three_steps_equal(kx.ExtGradModel(twins.net, micro_batches=2))


def test_without_an_optimizer_stock_fit_trains_the_layers_around_it():
    twins = Twins(middle(), optimizer=None)
    twins.assert_three_steps_equal(twins.net)


def test_a_parameter_that_gets_no_gradient_is_not_decayed():
    module = nn.Linear(3, 3)
    module.spare = nn.Parameter(torch.ones(2))
    twins = Twins(module)
    twins.assert_three_steps_equal(kx.ExtGradModel(twins.net))


def test_its_gradients_are_free_of_the_loss_scale_and_a_skipped_step_skips_it_too():
    keras.config.set_dtype_policy("mixed_float16")
    twins = Twins(middle())
    model = kx.ExtGradModel(twins.net)
    model.compile(keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.1), 256.0), "mse")
    before = twins.layer.get_weights()[0]
    for y in (Y, np.full_like(Y, 1e4)):
        model.train_on_batch(X, y)
    twins.step_twin(1)
    expected = twins.twin[1][1].weight.detach().numpy()
    assert_allclose(twins.layer.get_weights()[0] - before, expected - before, atol=1e-3)


def test_it_trains_with_no_keras_weight_in_the_model_and_learns_token_ids():
    module = nn.Embedding(4, 2, sparse=True)
    layer = kx.TorchModule(module, torch.optim.SGD(module.parameters(), lr=4.0))
    model = kx.ExtGradModel(keras.Sequential([keras.Input((), dtype="int32"), layer]))
    model.compile("sgd", "mse")
    model.train_on_batch(np.arange(4), Y[:4])
    assert_allclose(module.weight.detach(), Y[:4], atol=1e-6)


def test_gradients_changes_nothing_and_a_frozen_layer_stays_as_it_is():
    twins = Twins(middle())
    model, before = kx.ExtGradModel(twins.net), twins.layer.get_weights()
    model.compile("sgd", "mse")
    model.gradients(X, Y)
    twins.layer.trainable = False
    train(model)
    for found, expected in zip(twins.layer.get_weights(), before, strict=True):
        assert_array_equal(found, expected)


def test_training_switches_the_mode_and_each_call_draws_a_new_mask():
    layer, ones = kx.TorchModule(nn.Dropout(0.5)), np.ones((4, 16), "float32")
    first, second = (ops.convert_to_numpy(layer(ones, training=True)) for _ in range(2))
    assert set(first.ravel()) == {0, 2}
    assert not np.array_equal(first, second)
    assert_array_equal(ops.convert_to_numpy(layer(ones)), ones)


def test_an_in_place_first_operation_leaves_the_input_alone():
    x = ops.convert_to_tensor(X.copy())
    y = kx.TorchModule(nn.ReLU(inplace=True))(x)
    assert_array_equal(ops.convert_to_numpy(x), X)
    assert_array_equal(ops.convert_to_numpy(y), np.maximum(X, 0))


def test_several_inputs_and_outputs_with_open_dimensions_pass_gradcheck():
    module = nn.MultiheadAttention(4, 2, dropout=0.3, batch_first=True)
    layer = kx.TorchModule(module, sgd(module))
    outputs = layer([keras.Input((None, 4)), keras.Input((5, 4)), keras.Input((5, 4))])
    assert [output.shape for output in outputs] == [(None, None, 4), (None, None, 5)]
    assert kx.gradcheck(layer, list(np.random.default_rng(0).standard_normal((3, 2, 5, 4)))).ok


def test_set_weights_rolls_the_module_back():
    twins = Twins(middle())
    model = kx.ExtGradModel(twins.net)
    before = twins.net.get_weights()
    train(model)
    twins.net.set_weights(before)
    expected = twins.twin.eval()(torch.tensor(X)).detach()
    assert_allclose(model.predict(X, verbose=0), expected, atol=1e-6)
    twins.assert_equal()


def test_a_saved_model_holds_no_pickle_and_resumes_with_its_optimizer(tmp_path):
    def adam(module):
        return torch.optim.Adam(module.parameters(), lr=0.05)

    twins, path = Twins(middle(), adam), tmp_path / "model.keras"
    model = kx.ExtGradModel(twins.net)
    twins.assert_three_steps_equal(model, atol=1e-4)
    model.save(path)
    assert set(zipfile.ZipFile(path).namelist()) == {
        "metadata.json",
        "config.json",
        "model.weights.h5",
    }
    with pytest.raises((TypeError, ValueError), match="'middle/module': Sequential"):
        keras.saving.load_model(path)

    fresh = middle()
    given = {"middle/module": fresh, "middle/optimizer": torch.optim.Adam(fresh.parameters())}
    keras.saving.load_model(path, custom_objects=given).train_on_batch(X, Y)
    twins.step_twin(1)
    torch.testing.assert_close(fresh.state_dict(), twins.twin[1].state_dict(), atol=1e-4, rtol=0)


def test_a_module_changed_from_outside_raises_until_it_is_copied_in():
    module = nn.Linear(3, 3, bias=False)
    layer = kx.TorchModule(module)
    module.load_state_dict({"weight": torch.eye(3)})
    with pytest.raises(RuntimeError, match="copy_from_module"):
        layer(X)
    layer.copy_from_module()
    assert_array_equal(ops.convert_to_numpy(layer(X)), X)


def test_an_exception_in_the_backward_pass_changes_no_weight_on_either_side():
    class Failing(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            if y.requires_grad:
                y.register_hook(lambda grad: 1 / 0)
            return y

    twins = Twins(nn.Sequential(Failing(3, 3), nn.BatchNorm1d(3)))
    with pytest.raises(ZeroDivisionError, match="division by zero"):
        train(kx.ExtGradModel(twins.net))
    twins.assert_equal(atol=0)


def test_an_optimizer_under_stock_fit_gets_a_clear_error():
    module = nn.Linear(3, 2)
    model = keras.Sequential([keras.Input((3,)), kx.TorchModule(module, sgd(module))])
    with pytest.raises(ValueError, match="only an `ExtGradModel` steps"):
        train(model)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (lambda: (layers.Dense,), TypeError, "torch.nn.Module"),
        (lambda: (middle(), "adam"), TypeError, "torch.optim.Optimizer"),
        (lambda: (middle(), sgd(middle())), ValueError, "3 parameters that are not its"),
        (lambda: (m := middle(), torch.optim.LBFGS(m.parameters())), TypeError, "no closure"),
        (lambda: (nn.LazyLinear(2),), ValueError, "Call it once"),
    ],
)
def test_bad_arguments_get_a_clear_error(arguments, error, message):
    with pytest.raises(error, match=message):
        kx.TorchModule(*arguments())


def test_without_pytorch_the_error_says_what_to_install(monkeypatch):
    monkeypatch.delitem(sys.modules, "keras_extgrad.layers.torch_bridge", raising=False)
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ImportError, match=r'pip install ".\[torch\]"'):
        kx.TorchModule(None)


@pytest.mark.parametrize("alone", [False, True], ids=["between layers", "alone"])
def test_the_modules_optimizer_accumulates_as_the_models_does(alone, tmp_path):
    def make(**accumulation):
        keras.utils.set_random_seed(0)
        torch.manual_seed(0)
        module = nn.Linear(3, 3)
        net = around(kx.TorchModule(module, sgd(module)), 1)
        net.layers[1].trainable = net.layers[-1].trainable = not alone
        model = kx.ExtGradModel(net)
        model.compile(keras.optimizers.SGD(0.1, **accumulation), "mse")
        return model

    whole, model = make(), make(gradient_accumulation_steps=2)
    halves = list(zip(np.split(X, 2), np.split(Y, 2), strict=True))
    for index in range(4):
        model.train_on_batch(*halves[index % 2])
        if index == 2:  # It resumes in the middle of two batches.
            model.save_weights(tmp_path / "model.weights.h5")
            (model := make(gradient_accumulation_steps=2)).load_weights(
                tmp_path / "model.weights.h5"
            )
    whole.fit(X, Y, epochs=2, shuffle=False, verbose=0)
    for found, expected in zip(model.get_weights(), whole.get_weights(), strict=True):
        assert_allclose(found, expected, atol=1e-6)
