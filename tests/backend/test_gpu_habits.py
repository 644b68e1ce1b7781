"""What a GPU changes on any backend, with faked device lists and stand-ins for its kernels."""

import warnings

import keras
import numpy as np
import pytest
import torch
from keras import layers, ops

import keras_extgrad as kx
from keras_extgrad import split
from tests.oracles import assert_close, mlp, normal
from tests.support import BACKEND

X, Y = normal(8, 3), normal(8, 2, seed=1)


@pytest.fixture
def tf():
    return pytest.importorskip("tensorflow")


@pytest.fixture
def listed_gpu(tf, monkeypatch):
    """With it, `jit_compile="auto"` means XLA."""
    present = [*tf.config.list_physical_devices(), tf.config.PhysicalDevice("GPU:0", "GPU")]
    monkeypatch.setattr(
        tf.config,
        "list_physical_devices",
        lambda kind=None: [device for device in present if kind in (None, device.device_type)],
    )
    assert mlp(2).jit_compile


@pytest.mark.needs("graph")
@pytest.mark.parametrize("is_compiled", [False, True])
def test_predict_reaches_a_server_whenever_the_hook_came(listed_gpu, is_compiled):
    top, model = torch.nn.Linear(2, 1), kx.ExtGradModel(mlp(2))
    if is_compiled:
        model.compile("sgd")
    expected = top(torch.tensor(model.predict(X, verbose=0))).detach().numpy()
    with split.Server(top) as server:
        model.hooks = split.Remote(server.address)
        assert_close(model.predict(X, verbose=0), expected)


class Unfit(layers.Dense):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.supports_jit = False

    def call(self, x):
        import tensorflow as tf

        zero = tf.numpy_function(lambda: np.float32(0), [], "float32")
        return super().call(x) + tf.reshape(zero, ())


@pytest.mark.needs("graph")
def test_a_synthesizer_that_xla_cannot_compile_turns_it_off(listed_gpu):
    def trained(**mode):
        net, synthesizer = mlp(4, 2), keras.Sequential([keras.Input((4,)), Unfit(4)])
        model = kx.ExtGradModel(net, hooks=kx.SyntheticGradient(synthesizer, at="d1"))
        model.compile("sgd", "mse", **mode)
        model.train_on_batch(X, Y)
        return model.get_weights()

    expected = trained(jit_compile=False)
    assert_close(trained(), expected)
    with pytest.warns(UserWarning, match="supports_jit=False"):
        assert_close(trained(jit_compile=True), expected)


@pytest.mark.needs("graph")
def test_an_attached_host_function_turns_xla_off_until_it_is_removed(listed_gpu):
    net = mlp(2)
    net.compile(keras.optimizers.SGD(1.0), "mse")
    before = net.get_weights()[1]
    hook = kx.Supply(lambda output, ctx: np.ones_like(output), host=True)
    with kx.attach(net, hook), pytest.warns(UserWarning, match="runs with `jit_compile=False`"):
        net.train_on_batch(X, Y)
    assert_close(net.get_weights()[1], before - len(X))
    assert net.jit_compile


@pytest.mark.needs("xla")
@pytest.mark.parametrize("way", ["fit", "train_on_batch", "attached"])
def test_a_step_that_xla_has_to_skip_warns_with_the_reason(way):
    hook, model = kx.Supply(lambda output, ctx: output * ctx.x[:, :1], name="mine"), mlp(2)
    model = (
        model
        if way == "attached" and kx.attach(model, hook)
        else kx.ExtGradModel(model, hooks=hook)
    )
    model.compile("sgd", "mse", jit_compile=True)

    def train(x):
        return model.train_on_batch(x, Y) if way == "train_on_batch" else model.fit(x, Y, verbose=0)

    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*skipped")
        train(X)
    with pytest.warns(UserWarning, match="1 training steps were skipped.*'mine'.*not finite"):
        train(X * np.nan)
    assert np.isfinite(model.get_weights()[0]).all()


# cuDNN


@pytest.mark.needs("graph")
@pytest.mark.parametrize("kind", [layers.LSTM, layers.GRU])
def test_each_backward_pass_through_cudnn_has_its_own_reserve_space(tf, monkeypatch, kind):
    def reserves(step):
        """What makes the reserve space of each backward kernel. No kernel runs."""
        with monkeypatch.context() as patch:
            patch.setattr(tf.config, "list_logical_devices", lambda kind=None: ["GPU:0"])
            graph = tf.function(step, autograph=False).get_concrete_function().graph
        kernels = [op for op in graph.get_operations() if op.type == "CudnnRNNBackpropV3"]
        return [kernel.inputs[11].op for kernel in kernels]

    inputs = keras.Input((5, 3))
    hidden = kind(4)(inputs)
    model = kx.ExtGradModel(inputs, [layers.Dense(2)(hidden) for _ in range(2)])
    model.compile("sgd", ["mse", "mse"])
    x, y = tf.constant(normal(8, 5, 3)), [tf.constant(Y)] * 2
    model.train_on_batch(x, y)

    def twice():
        run = model.record(x, y)
        return run.backward(keep=True).weights, run.backward().weights

    assert [op.type for op in reserves(lambda: model.train_step((x, y)))] == ["CudnnRNNV3"]
    for step in (twice, lambda: [g.weights for g in model.gradients(x, y, per_loss=True).values()]):
        assert [op.type for op in set(reserves(step))] == ["DeepCopy"] * 2
    model.hooks = kx.PCGrad()
    assert [op.type for op in set(reserves(lambda: model.train_step((x, y))))] == ["DeepCopy"] * 3


class Cudnn(torch.nn.GRU):
    """Like cuDNN's kernel, it has no backward pass in eval mode."""

    def forward(self, x):
        output = super().forward(x)[0][:, -1]
        if output.requires_grad and torch.backends.cudnn.enabled and not self.training:
            raise RuntimeError("cudnn RNN backward can only be called in training mode")
        return output


@pytest.mark.parametrize("way", ["TorchModule", "RemoteLayer", *["wrapper"] * (BACKEND == "torch")])
def test_a_recurrent_module_in_eval_mode_has_a_backward_pass(way):
    module, x = Cudnn(3, 2, batch_first=True), torch.tensor(normal(4, 5, 3), requires_grad=True)
    [expected] = torch.autograd.grad(module(x).sum(), x)
    with split.Server(module) as server:
        layer = {
            "TorchModule": lambda: kx.TorchModule(module),
            "RemoteLayer": lambda: split.RemoteLayer(server.address, (2,), trainable=False),
            "wrapper": lambda: layers.TorchModuleWrapper(module),
        }[way]()
        run = kx.ExtGradModel(keras.Sequential([keras.Input((5, 3)), layer])).record(
            x.detach().numpy(), training=False
        )
        assert_close(run.backward(np.ones((4, 2))).inputs, expected.numpy())
    assert torch.backends.cudnn.enabled


# TF32


def cudnn_rounds():
    return torch.backends.cudnn.enabled and torch.backends.cudnn.conv.fp32_precision == "tf32"


def rounds_to_tf32():
    if BACKEND == "tensorflow":
        import tensorflow as tf

        return tf.config.experimental.tensor_float_32_execution_enabled()
    if BACKEND == "jax":
        import jax

        return jax.config.jax_default_matmul_precision != "highest"
    return cudnn_rounds()


class Coarse(layers.Dense):
    """Keeps ten bits of its inputs while the backend's setting would let a GPU do so."""

    def call(self, x):
        rounded = ops.cast(ops.cast(x, "float16"), "float32") if rounds_to_tf32() else x
        return super().call(x + ops.stop_gradient(rounded - x))


class CoarseModule(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x + (x.half().float() - x).detach() * cudnn_rounds())


@pytest.mark.parametrize("make", [lambda: Coarse(4), lambda: kx.TorchModule(CoarseModule(3, 4))])
def test_gradcheck_switches_tf32_off_and_on_again(make):
    kx.gradcheck(make(), 100 + X, rtol=1e-3).assert_ok()
    assert rounds_to_tf32() and cudnn_rounds()


# NCCL


@pytest.mark.needs("tf-distribute")
def test_replicas_hand_the_collective_no_dtype_that_nccl_lacks(tf):
    class Nccl(tf.distribute.ReductionToOneDevice):
        def reduce_implementation(self, kind, per_replica, *args, **kwargs):
            assert per_replica.values[0].dtype in (
                "float16",
                "float32",
                "float64",
                "int32",
                "int64",
            )
            return super().reduce_implementation(kind, per_replica, *args, **kwargs)

    class Total(kx.GradientHook):
        def build(self, shapes):
            self.total = self.add_weight(shape=(), initializer="zeros")

        def on_gradient(self, grad, ctx):
            ctx.accumulate("rows", ops.sum(ops.ones_like(grad[:, 0], "bfloat16")))

        def on_update(self, totals, ctx):
            assert totals["rows"].dtype == "bfloat16"
            self.total.assign(ops.cast(totals["rows"], "float32"))

    with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"], Nccl()).scope():
        model = kx.ExtGradModel(mlp(2), hooks=(hook := Total()))
        model.compile("sgd", "mse")
    model.train_on_batch(X, Y)
    assert hook.total.numpy() == len(X)
