import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_extgrad as kx
from tests.oracles import array, assert_close, mlp, normal, stock_gradients
from tests.support import OLD_KERAS, supports

PLACEMENTS = [
    pytest.param({"recompute": True}, id="recomputed"),
    pytest.param({"device": "CPU:1"}, id="placed", marks=pytest.mark.needs("logical-cpus")),
]
placements = pytest.mark.parametrize("options", PLACEMENTS)
NEEDS_3_16 = pytest.mark.skipif(OLD_KERAS, reason="Stock Keras 3.15 cannot do it.")


def unstaged(layer):
    return layer


def staging(**options):
    return lambda layer: kx.Stage(layer, **options)


def noisy(wrap):
    """Dense, Dropout and BatchNormalization in one block, between two plain layers."""
    keras.utils.set_random_seed(0)
    first, last = layers.Dense(4, "tanh", name="first"), layers.Dense(2, name="last")
    block = [layers.Dense(6, name="inner"), layers.Dropout(0.5), layers.BatchNormalization()]
    middle = wrap(keras.Sequential(block, name="block"))
    return keras.Sequential([keras.Input((3,)), first, middle, last])


def trained(model, x, y, steps=3, loss="mse", **mode):
    """The losses of some steps, and the weights and statistics after them."""
    model.compile(keras.optimizers.SGD(0.1), loss, **mode)
    keras.utils.set_random_seed(1)
    return [model.train_on_batch(x, y) for _ in range(steps)], model.get_weights()


X, Y = normal(8, 3), normal(8, 2, seed=1)


def test_recomputation_keeps_dropout_masks_and_updates_statistics_once(mode):
    model = kx.ExtGradModel(noisy(staging(recompute=True)))
    assert_close(trained(model, X, Y, **mode), trained(noisy(unstaged), X, Y, **mode))


@placements
def test_a_stage_trains_in_stock_fit(options):
    assert_close(trained(noisy(staging(**options)), X, Y), trained(noisy(unstaged), X, Y))


def eager(net, hooks=(), loss="mse"):
    model = kx.ExtGradModel(net, hooks=list(hooks))
    model.compile(keras.optimizers.SGD(0.1), loss, run_eagerly=True)
    return model


class Counting(kx.GradientHook):
    """Doubles the activation, halves the gradient, and logs and counts its calls."""

    def build(self, shapes):
        self.calls = self.add_weight(shape=(), initializer="zeros", trainable=False)

    def on_activation(self, activation, ctx):
        ctx.accumulate("calls", ops.ones(()))
        return activation * (2.0 + ctx.call_index)

    def on_gradient(self, grad, ctx):
        ctx.accumulate("calls", 10 * ops.ones(()))
        ctx.log("size", ops.norm(ctx.activation))
        return grad / 2 + 0.01 * ops.mean(ctx.output_gradient)

    def on_update(self, totals, ctx):
        self.calls.assign_add(totals["calls"])


@placements
def test_hooks_inside_a_stage_and_at_its_cuts_run_once(options):
    def results(wrap):
        cuts = [kx.Scale(3.0, at="block"), kx.Scale(-1.0, at=kx.input_of("block"))]
        model = kx.ExtGradModel(noisy(wrap), hooks=[Counting(at="inner", name="counting"), *cuts])
        return trained(model, X, Y, steps=2)

    found = results(staging(**options))
    assert_close(found, results(unstaged))
    assert found[1][-1] == 22


@placements
def test_a_hook_runs_in_a_frozen_first_stage(options):
    keras.utils.set_random_seed(0)
    frozen = kx.Stage(layers.Dense(4, name="frozen"), trainable=False, **options)
    model = eager(keras.Sequential([frozen, layers.Dense(2, use_bias=False)]))
    found = model.gradients(X, Y, at="frozen")
    of_output = 2 * (array(found.output) - Y) / Y.size
    assert len(found.weights) == 1
    assert_close(found.at["frozen"], of_output @ model.get_weights()[-1].T)


@placements
def test_an_open_run_goes_through_a_stage_twice_with_the_same_masks(options):
    results = []
    for wrap in (staging(**options), unstaged):
        model = kx.ExtGradModel(noisy(wrap), hooks=[kx.Scale(0.5, at="inner")])
        first, _ = model.record(X, at="inner"), model.record(X, at="inner")
        found = first.backward(Y, keep=True), first.backward(2 * Y)
        results.append([model.get_weights(), [(g.weights, g.inputs, g.at["inner"]) for g in found]])
    assert_close(*results, 1e-4)


@pytest.mark.needs("stale-runs")
def test_a_run_finished_after_an_update_recomputes_with_the_weights_that_it_saw():
    model = eager(noisy(staging(recompute=True)))
    expected, run = model.gradients(X, Y), model.record(X, Y)
    model.apply_gradients(expected)
    assert_close(run.backward().weights, expected.weights)


class Penalized(keras.Layer):
    def call(self, x):
        self.add_loss(0.3 * ops.mean(x**2))
        return x


@placements
@pytest.mark.parametrize("wrapper", [unstaged, kx.ExtGradModel], ids=["stock", "ours"])
def test_penalties_inside_a_stage_count_once(options, wrapper):
    def make(wrap):
        keras.utils.set_random_seed(0)
        dense = layers.Dense(2, kernel_regularizer="l2", activity_regularizer="l1")
        return keras.Sequential([keras.Input((3,)), wrap(keras.Sequential([dense, Penalized()]))])

    ours = trained(wrapper(make(staging(**options))), X, Y, run_eagerly=True)
    assert_close(ours, trained(make(unstaged), X, Y, run_eagerly=True))


@placements
def test_cross_entropy_still_reads_the_logits_behind_a_stages_softmax(options):
    def make(wrap):
        keras.utils.set_random_seed(0)
        return keras.Sequential([keras.Input((3,)), wrap(layers.Dense(4, "softmax"))])

    x, y, loss = 60 * X, np.arange(8) % 4, "sparse_categorical_crossentropy"
    found = eager(make(staging(**options)), loss=loss).gradients(x, y).weights
    assert_close(found, stock_gradients(make(unstaged), x, y, loss), 1e-4)


@placements
def test_a_stage_takes_its_layers_arguments_and_masks_and_saves_them(options, tmp_path):
    def make(wrap):
        keras.utils.set_random_seed(0)
        words = keras.Input((4,), dtype="int32")
        x = wrap(layers.Embedding(9, 4, mask_zero=True))(words)
        allowed = ops.expand_dims(words != 2, 1)
        attend = wrap(layers.MultiHeadAttention(1, 4))
        x = attend(x, x, attention_mask=allowed, use_causal_mask=True)
        return keras.Model(words, wrap(layers.GlobalAveragePooling1D())(x))

    x = np.array([[1, 2, 3, 0], [3, 4, 0, 0]], "int32")
    make(staging(**options)).save(tmp_path / "net.keras")
    loaded = keras.saving.load_model(tmp_path / "net.keras")
    found = [eager(net).gradients(x, normal(2, 4)) for net in (loaded, make(unstaged))]
    assert_close(*([g.output, g.weights] for g in found), 1e-4)
    assert {(stage.device, stage.recompute) for stage in loaded.layers[1:]} == {
        (options.get("device"), "recompute" in options)
    }


def test_a_compiled_loop_with_dropout_is_recomputed_alike():
    def make(wrap):
        keras.utils.set_random_seed(0)
        recurrent = layers.SimpleRNN(2, dropout=0.5, recurrent_dropout=0.5, seed=1)
        return kx.ExtGradModel(keras.Sequential([keras.Input((3, 3)), wrap(recurrent)]))

    x = normal(8, 3, 3)
    assert_close(*(trained(make(wrap), x, Y, 2) for wrap in (staging(recompute=True), unstaged)))


@NEEDS_3_16
def test_stages_nest_and_a_given_mode_holds_in_the_recomputation():
    def make(wrap):
        keras.utils.set_random_seed(0)
        inputs = keras.Input((3,))
        block = keras.Sequential([wrap(layers.Dense(2)), wrap(layers.Dropout(0.5))])
        return eager(keras.Model(inputs, wrap(block)(inputs, training=True)))

    found = [make(w).gradients(X, Y, training=False) for w in (staging(recompute=True), unstaged)]
    assert (array(found[1].output) == 0).any()
    assert_close(*([g.output, g.weights] for g in found))


def test_a_pytorch_module_with_dropout_and_statistics_is_recomputed_alike():
    import torch

    def make(wrap):
        keras.utils.set_random_seed(0)
        torch.manual_seed(0)
        parts = torch.nn.Linear(3, 2), torch.nn.Dropout(0.5), torch.nn.BatchNorm1d(2)
        module = torch.nn.Sequential(*parts)
        layer = kx.TorchModule(module, torch.optim.SGD(module.parameters(), 0.1))
        return kx.ExtGradModel(keras.Sequential([keras.Input((3,)), layers.Dense(3), wrap(layer)]))

    assert_close(*(trained(make(wrap), X, Y, 2) for wrap in (staging(recompute=True), unstaged)))


@pytest.mark.filterwarnings("ignore:.*keeps its activations")  # It does on TensorFlow.
def test_a_layer_that_reads_the_backends_variable_itself_gets_its_gradient():
    class Direct(layers.Dense):
        def call(self, x):
            return ops.tanh(ops.matmul(x, self.raw[0]())) + self.bias

    def make(wrap):
        keras.utils.set_random_seed(0)
        layer = Direct(2)
        layer.build((None, 3))
        # JAX has no variable of its own.
        value = layer.kernel if keras.config.backend() == "jax" else layer.kernel.value
        layer.raw = [lambda: value]
        return eager(keras.Sequential([wrap(layer)]))

    found = [make(wrap).gradients(X, Y).weights for wrap in (staging(recompute=True), unstaged)]
    assert found[1][0] is not None
    assert_close(*found)


@pytest.mark.needs("graph")
@pytest.mark.parametrize("eagerly", [True, False])
@pytest.mark.parametrize("source", ["op", "generator", "function", "branch"])
def test_stateful_random_numbers_in_a_recomputed_stage_are_refused(source, eagerly):
    import tensorflow as tf

    draw = {
        "op": tf.random.uniform,
        "generator": tf.random.Generator.from_seed(0).uniform,
        "function": tf.function(lambda shape: tf.random.uniform(shape)),
        "branch": lambda s: tf.cond(
            tf.ones([]) > 0, lambda: tf.random.uniform(s), lambda: tf.ones(s)
        ),
    }[source]
    draw((2,))
    block = keras.Sequential([layers.Dense(2), layers.Lambda(lambda x: x * draw((2,)))])
    model = kx.ExtGradModel(keras.Sequential([kx.Stage(block, recompute=True, name="noisy")]))
    model.compile("sgd", "mse", run_eagerly=eagerly)
    with pytest.raises(ValueError, match=r"Stage 'noisy' draws from `tf.random`.*SeedGenerator"):
        model.train_on_batch(X, Y)
    assert model.optimizer.iterations == 0


@NEEDS_3_16
def test_a_gradient_of_a_gradient_is_right_or_refused():
    dense = layers.Dense(2, "tanh")
    dense.build((None, 3))
    stage, x = kx.Stage(dense, recompute=True), ops.convert_to_tensor(X)
    if supports("stage-second-order"):

        def curvature(layer):
            slope = ops.grad(lambda x: ops.sum(layer(x, training=True) ** 2))
            return ops.grad(lambda x: ops.sum(slope(x) ** 2))(x)

        assert np.abs(array(curvature(dense))).max() > 0.1
        assert_close(curvature(stage), curvature(dense), 1e-4)
    else:
        import torch

        [slope] = torch.autograd.grad(stage(x.requires_grad_()).sum(), x, create_graph=True)
        with pytest.raises(ValueError, match="second derivative was asked of stage"):
            (slope.square().sum() + x.sum()).backward()


def test_sites_are_named_as_without_the_stage_and_build_reaches_the_layer():
    stage = kx.Stage(layers.Dense(2), recompute=True)
    stage.build((None, 3))
    assert stage.count_params() == 8
    found = [kx.ExtGradModel(noisy(wrap)).sites() for wrap in (staging(recompute=True), unstaged)]
    assert found[0][:2] == found[1][:2] == ["first", "block/inner"]
    assert len(found[0]) == len(found[1])


def test_bad_arguments_are_refused():
    with pytest.raises(TypeError, match=r"Put several layers in a `keras\.Sequential`"):
        kx.Stage([layers.Dense(1)])
    with pytest.raises(TypeError, match="A device is a name"):
        kx.Stage(layers.Dense(1), 1)
    with pytest.raises(ValueError, match=r"'TPU:7'.*(present are|use TensorFlow or PyTorch)"):
        kx.Stage(layers.Dense(1), "TPU:7")


def test_a_saved_device_that_is_missing_gives_way_with_a_warning():
    stage = kx.Stage(mlp(2), recompute=True)
    with pytest.warns(UserWarning, match="saved with TPU:7, and uses the default device"):
        loaded = kx.Stage.from_config({**stage.get_config(), "device": "TPU:7"})
    assert (loaded.device, loaded.recompute) == (None, True)
