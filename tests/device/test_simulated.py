"""The PyTorch backend on a device with a GPU's habits. `make test-device` runs these."""

import os

import keras
import numpy as np
import pytest
import torch
from keras import layers, ops

import keras_extgrad as kx
from keras_extgrad import split
from tests.core.test_whole_batch import Penalty, info_nce
from tests.core.test_whole_batch import stack as behind_dense
from tests.oracles import (
    ScaleGradient,
    after_steps,
    assert_close,
    mlp,
    normal,
    seeded,
    stock_gradients,
)

if os.environ.get("KERAS_TORCH_DEVICE") != "sim":
    pytest.skip("It needs a process of its own.", allow_module_level=True)

from tests.device.simulator import traffic

X, Y = normal(8, 3), normal(8, 2, seed=1)


def hooked(net, hooks=(), optimizer="sgd", loss="mse", **options):
    model = kx.ExtGradModel(net, hooks=hooks, **options)
    model.compile(optimizer, loss)
    return model


def counted(step):
    """The traffic of a call, once all is built."""
    step()
    traffic.clear()
    step()
    return traffic.copy()


# The backward thread and the generator


class Jitter(keras.Layer):
    def call(self, x):
        return x * keras.random.normal(ops.shape(x))


def random_net(random, recompute):
    keras.backend.clear_session(free_memory=False)
    keras.utils.set_random_seed(0)
    block = keras.Sequential([layers.Dense(4), random(), layers.Dense(4, "tanh")])
    return keras.Sequential([keras.Input((3,)), kx.Stage(block, None, recompute), layers.Dense(2)])


@pytest.mark.parametrize("wrap", [kx.ExtGradModel, lambda net: net], ids=["ours", "stock"])
@pytest.mark.parametrize("random", [Jitter, lambda: layers.Dropout(0.5)], ids=["keras", "torch"])
def test_a_recomputed_stage_draws_the_same_numbers_again(random, wrap):
    found, expected = (after_steps(wrap(random_net(random, r)), X, Y) for r in (True, False))
    assert_close(found, expected)


def test_a_stage_is_kept_if_the_devices_generator_cannot_be_rewound(monkeypatch):
    monkeypatch.delattr(type(torch.sim), "get_rng_state")
    stage = kx.Stage(layers.Dropout(0.5), recompute=True)
    model = kx.ExtGradModel(keras.Sequential([keras.Input((3,)), stage]))
    with pytest.warns(UserWarning, match="keeps its activations"):
        run = model.record(X)
    assert_close(run.backward(X).inputs, run.output)  # Both are X times the mask.


def test_gradients_leave_the_devices_generator_alone():
    model = hooked(random_net(lambda: layers.Dropout(0.5), False))
    assert_close(model.gradients(X, Y).weights, model.gradients(X, Y).weights, 0)


def test_an_attached_hook_knows_the_step_that_pulls_it():
    part, twin = mlp(4, 2), mlp(4, 2)
    schedule = kx.Scale(lambda step: 0.25 + 0 * step, at="d1")  # It needs the outer optimizer.
    kx.attach(part, schedule)
    twin = keras.Sequential([twin.layers[0], ScaleGradient(0.25), twin.layers[1]])
    assert_close(after_steps(keras.Sequential([part]), X, Y), after_steps(twin, X, Y))


def module(*parts):
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(3, 64), *parts, torch.nn.Linear(64, 2)).to("sim")


def test_gradcheck_of_a_module_with_an_optimizer_and_dropout():
    net = module(torch.nn.Dropout(0.5), torch.nn.Tanh())
    kx.gradcheck(kx.TorchModule(net, torch.optim.SGD(net.parameters(), 0.1)), X).assert_ok()


def test_a_client_and_a_server_share_a_process():
    def gradients(last):
        return hooked(keras.Sequential([keras.Input((3,)), mlp(3), last])).gradients(X, Y).weights

    top = module(torch.nn.Tanh())
    with split.Server(top) as server:
        found = gradients(split.RemoteLayer(server.address, (2,), timeout=10, retries=0))
    assert_close(found, gradients(kx.TorchModule(top)))


def test_a_server_draws_from_the_seed_that_it_is_given():
    from keras_extgrad.split.server.top import Batch
    from keras_extgrad.split.server.torch_top import TorchTop

    top = TorchTop(module(torch.nn.Dropout(0.5)), None, None, {}, {}, None)
    before = torch.sim.get_rng_state()
    first, again, other = (top.forward(Batch([X], seed=seed))[0] for seed in (1, 1, 2))
    assert (first == again).all() and (first != other).any()
    assert torch.equal(torch.sim.get_rng_state(), before)


# Tensors from the CPU


def loader():
    rows = torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(Y), torch.ones(8))
    return torch.utils.data.DataLoader(rows, 4)


class OwnStep(kx.ExtGradModel):
    def fit_step(self, x, y, sample_weight):
        run = self.record(x)
        self.apply_gradients(run.backward(run.output - y))
        return {}


MODELS = {
    "Supply": lambda: hooked(mlp(4, 2), kx.Supply(lambda a, ctx: a - ctx.y, per_example=True)),
    "from the CPU": lambda: hooked(mlp(4, 2), kx.Lambda(lambda g, ctx: 2 * g.cpu(), at="d1")),
    "cDNI": lambda: hooked(mlp(4, 2), kx.SyntheticGradient(conditional=True, at="d1")),
    "Clip": lambda: hooked(mlp(4, 2), kx.Clip(norm=0.1, per_example=True), micro_batches=2),
    "fit_step": lambda: OwnStep(mlp(4, 2)),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_data_loader_gives_what_arrays_on_the_cpu_backend_give(name):
    def trained(*data, **options):
        model = seeded(MODELS[name])
        model.compile("sgd", "mse")
        model.fit(*data, epochs=2, shuffle=False, verbose=0, **options)
        return model.get_weights()

    with keras.device("cpu"):
        expected = trained(X, Y, batch_size=4)
    assert_close(trained(loader()), expected, 1e-4)


def test_the_calls_by_hand_take_tensors_from_the_cpu():
    model, expected = hooked(mlp(4, 2)), stock_gradients(mlp(4, 2), X, Y)
    run = model.record(torch.tensor(X))
    grads = run.backward(2 * (run.output.cpu() - torch.tensor(Y)) / Y.size)
    assert_close(grads.weights, expected, 1e-4)
    model.apply_gradients([gradient.cpu() for gradient in grads.weights])
    pairs = zip(mlp(4, 2).get_weights(), expected, strict=True)
    assert_close(model.get_weights(), [w - 0.01 * g for w, g in pairs])
    linearized = kx.vjp(ops.square, torch.tensor(X))
    assert_close(
        [linearized.backward(torch.ones(8, 3))[0][0], kx.grad(lambda x: x * x)(torch.tensor(X))],
        [2 * X] * 2,
    )


# Traffic


def syncs_of(model):
    x, y = ops.convert_to_tensor(X), ops.convert_to_tensor(Y)
    return counted(lambda: model.train_on_batch(x, y))["syncs"]


HOOKS = {
    "Scale": lambda: kx.Scale(lambda step: 1 / (1 + step), at="d1"),
    "Reverse": lambda: kx.Reverse(kx.DANNSchedule(10), at="d1"),
    "Stop": lambda: kx.Stop(at="d1"),
    "Clip": lambda: kx.Clip(norm=0.1, per_example=True, at="d1"),
    "Noise": lambda: kx.Noise(0.1, at="d1"),
    "Monitor": kx.Monitor,
    "SyntheticGradient": lambda: kx.SyntheticGradient(conditional=True, at="d1"),
    "DirectFeedback": lambda: kx.DirectFeedback(at="d1"),
    "Supply": lambda: kx.Supply(lambda a, ctx: a - ctx.y),
    "Monitor, in full": lambda: kx.Monitor(
        every=2, statistics=["dead", "activation_rms", "update_ratio"]
    ),
    "Monitor, stopping": lambda: kx.Monitor(stop_on_nonfinite=True),
}


@pytest.mark.parametrize("is_scaled", [False, True])
@pytest.mark.parametrize("name", HOOKS)
def test_a_hook_makes_the_host_wait_no_more_often_than_stock_fit_but_to_check(name, is_scaled):
    def optimizer():
        adam = keras.optimizers.Adam()
        return keras.optimizers.LossScaleOptimizer(adam) if is_scaled else adam

    stock = mlp(4, 2)
    stock.compile(optimizer(), "mse")
    # To stop ahead of the update, the host has to see the check. A dynamic scale has one anyway.
    checks = name in ("Supply", "Monitor, stopping") and not is_scaled
    assert syncs_of(hooked(mlp(4, 2), HOOKS[name](), optimizer())) == syncs_of(stock) + checks


@pytest.mark.needs("module-on-device")
def test_a_trained_module_stays_on_its_device():
    def trained(device):
        net = module(torch.nn.Tanh()).to(device)
        layer = kx.TorchModule(net, torch.optim.SGD(net.parameters(), 0.1))
        model = hooked(keras.Sequential([keras.Input((3,)), layer]))
        x, y = ops.convert_to_tensor(X), ops.convert_to_tensor(Y)
        return counted(lambda: model.train_on_batch(x, y))["bytes"], model.get_weights()

    moved, weights = trained("sim")
    assert moved < 100  # Its seed, and a few flags. The parameters have 1,544 bytes.
    assert_close(weights, trained("cpu")[1])


def test_a_keras_server_sends_the_host_no_weight_and_no_weights_gradient():
    from keras_extgrad.split.server.accumulation import Turn
    from keras_extgrad.split.server.keras_top import KerasTop
    from keras_extgrad.split.server.top import Batch

    frozen = layers.Dense(256, trainable=False)
    stack = [layers.Dense(256), frozen, layers.BatchNormalization(), layers.Dense(2)]
    top = KerasTop(keras.Sequential([keras.Input((3,)), *stack]), "mse", "sgd", {}, {})
    moved = counted(lambda: top.apply([top.differentiate(Batch([X], Y)).update], [1], Turn("one")))[
        "bytes"
    ]
    assert moved < 2 * (X.nbytes + Y.nbytes)


# A device for each stage

DEVICES = ["CPU:0", "GPU:0", "CPU:0"]
OPTIMIZERS = {
    "AdamW": lambda: keras.optimizers.AdamW(0.1, 0.1, global_clipnorm=0.1, use_ema=True),
    "Nadam": lambda: keras.optimizers.Nadam(0.1),
    "Adafactor": lambda: keras.optimizers.Adafactor(0.1),
    "scaled": lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.1, 0.9)),
    "accumulating": lambda: keras.optimizers.Adam(0.1, gradient_accumulation_steps=2),
}


def homes(variables):
    return [{"cpu": "CPU:0", "sim": "GPU:0"}[v.value.device.type] for v in variables]


@pytest.mark.parametrize("wrap", [kx.ExtGradModel, lambda net: net], ids=["ours", "stock"])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_stages_train_on_their_devices_as_the_whole_model_does_on_one(optimizer, wrap):
    staged = kx.partition(mlp(4, 4, 2), ["d1", "d2"], DEVICES, [True, True, False])
    found, expected = (
        after_steps(model, X, Y, 4, optimizer=OPTIMIZERS[optimizer]())
        for model in (wrap(staged), mlp(4, 4, 2))
    )
    assert_close(found, expected, 1e-4)
    assert homes(staged.weights) == list(np.repeat(DEVICES, 2))


def test_only_activations_and_their_gradients_leave_a_stage():
    model = hooked(kx.partition(mlp(256, 256, 2), ["d1", "d2"], DEVICES), optimizer="adamw")
    moved = counted(lambda: model.train_on_batch(X, Y))["bytes"]
    assert homes(model.optimizer.variables[2::2]) == list(np.repeat(DEVICES, 2))
    assert homes(model.weights) == [
        g.device.type.replace("sim", "GPU").upper() + ":0" for g in model.gradients(X, Y).weights
    ]
    assert 4 <= moved / (8 * 256 * 4) < 4.2


@pytest.mark.parametrize("name", HOOKS)
def test_each_hook_works_at_a_stage_on_another_device(name):
    def trained(devices):
        net = kx.partition(mlp(4, 2), ["d1"], devices)
        hooks = [HOOKS[name](), kx.Clip(0.5, at="d1")]
        model = kx.ExtGradModel(net, hooks=hooks, micro_batches=2, whole_batch=False)
        return after_steps(model, X, Y, optimizer=OPTIMIZERS["scaled"]())[1]

    assert_close(trained(["cpu", "sim"]), trained(None), 1e-4)


@pytest.mark.parametrize("devices", [["cpu", "sim"], ["sim", "cpu"]])
def test_a_loss_that_relates_rows_takes_two_passes_through_such_stages(devices):
    def net():
        penalties = Penalty(lambda h: ops.sum(h**2) / 8), Penalty(ops.mean)
        return seeded(lambda: behind_dense(*penalties, layers.Dense(4)))

    model = kx.ExtGradModel(kx.partition(net(), 2, devices), micro_batches=3)
    assert_close(*(after_steps(m, X, Y, loss=info_nce) for m in (model, net())), 1e-4)


class Towers(kx.ExtGradModel):
    def __init__(self, device):
        super().__init__(hooks=kx.Scale(0.5, at="softmax"))
        embedding = layers.Embedding(4, 3, mask_zero=True, embeddings_regularizer="l2")
        self.embed = kx.Stage(embedding, device)
        self.pool = layers.GlobalAveragePooling1D()
        self.head = kx.Stage(layers.Dense(3, "softmax", name="softmax"), device)

    def call(self, tokens):
        pooled = self.pool(self.embed(tokens))
        return self.head(pooled + ops.ones(3))


def test_masks_and_logits_come_back_from_a_stage_of_ones_own():
    tokens, labels = np.arange(24).reshape(8, 3) % 4, np.arange(8) % 3

    def trained(device):
        model = seeded(Towers, device)
        result = after_steps(model, tokens, labels, loss="sparse_categorical_crossentropy")
        return result, model.gradients(tokens, labels, at="softmax").at["softmax"], model

    *found, model = trained(torch.device("cpu"))
    assert set(homes(model.trainable_weights)) == {"CPU:0"}
    assert_close(found, trained(None)[:2], 1e-4)


def test_a_saved_model_finds_its_devices_and_resumes(tmp_path):
    model = hooked(kx.partition(mlp(4, 4, 2), ["d1", "d2"], DEVICES), optimizer="adam")
    model.train_on_batch(X, Y)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert homes(loaded.weights) == homes(model.weights)
    for each in (model, loaded):
        each.train_on_batch(X, Y)
    assert_close(loaded.get_weights(), model.get_weights(), 0)


def test_an_unknown_device_is_refused_with_those_that_there_are():
    with pytest.raises(ValueError, match=r"no device 'GPU:1'.*\['CPU:0', 'GPU:0'\]"):
        kx.Stage(layers.Dense(2), "GPU:1")
