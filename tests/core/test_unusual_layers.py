"""Layers that assign their weights, take derivatives, or pass on what is no dense real tensor."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_extgrad as kx
from tests import unusual
from tests.oracles import ScaleGradient, after_steps, array, assert_close, normal, seeded
from tests.support import OLD_KERAS

X, Y = normal(8, 3), normal(8, 2, seed=1)
EAGER = {"run_eagerly": True}
NEEDS_3_16 = pytest.mark.skipif(OLD_KERAS, reason="Stock Keras 3.15 has no `ops.grad`.")


def between_dense(*middle):
    stack = [layers.Dense(3, name="first"), *middle, layers.Dense(2)]
    return keras.Sequential([keras.Input((3,)), *stack])


WAYS = {
    "plain": lambda layer: ([layer], {}),
    "recomputed": lambda layer: ([kx.Stage(layer, recompute=True)], {}),
    "micro-batches": lambda layer: ([layer], {"micro_batches": 2}),
}


@pytest.mark.parametrize("way", [*WAYS, "record", "snapshot"])
def test_a_weight_that_the_forward_pass_assigns_is_trained_from_its_new_value(way):
    dense = layers.Dense(1, use_bias=False, kernel_initializer=keras.initializers.Constant(2))
    stack, options = WAYS.get(way, WAYS["plain"])(layers.SpectralNormalization(dense))
    model = kx.ExtGradModel(keras.Sequential([keras.Input((1,)), *stack]), **options)
    model.compile(keras.optimizers.SGD(0.1), "mse")
    x, y = np.ones((2, 1), "float32"), np.zeros((2, 1), "float32")
    if way in WAYS:
        model.train_on_batch(x, y)
    else:
        model.apply_gradients(model.record(x, y, snapshot=way == "snapshot").backward())
    assert_close(dense.kernel, np.float32([[0.8]]))


@pytest.mark.parametrize("way", WAYS)
def test_readings_before_and_after_an_assignment_both_reach_the_weight(way):
    stack, options = WAYS[way](layer := unusual.Shrinking())
    model = kx.ExtGradModel(keras.Sequential([keras.Input((3,)), *stack]), **options)
    kernel, y = array(layer.kernel).copy(), normal(8, 3, seed=2)
    after_steps(model, X, y, 1, **EAGER)
    hidden = np.tanh(X @ (0.9 * kernel))
    error = 2 * (hidden + 0.1 * kernel.sum() - y) / y.size
    gradient = X.T @ (error * (1 - hidden**2)) + 0.1 * error.sum()
    assert_close(layer.kernel, 0.9 * kernel - 0.1 * gradient)


@pytest.mark.parametrize("way", ["plain", "recomputed"])
def test_a_statistic_that_is_read_after_its_update_has_the_derivative_of_stock_keras(way):
    ours = kx.ExtGradModel(seeded(lambda: between_dense(*WAYS[way](unusual.Centring())[0])))
    stock = seeded(lambda: between_dense(unusual.Centring()))
    assert_close(after_steps(ours, X, Y, **EAGER), after_steps(stock, X, Y, **EAGER))


@NEEDS_3_16
@pytest.mark.parametrize("eager", [True, pytest.param(False, marks=pytest.mark.needs("xla"))])
@pytest.mark.parametrize("way", ["plain", "recomputed"])
@pytest.mark.parametrize("kind", [unusual.Force, unusual.NativeForce])
def test_the_models_own_derivatives_hold_in_passes_that_are_not_differentiated(kind, way, eager):
    def results(model):
        model.compile(keras.optimizers.SGD(0.1), "mse", run_eagerly=eager)
        history = model.fit(X, Y, validation_data=(X, -Y), shuffle=False, verbose=0).history
        return history, model.get_weights()

    ours = kx.ExtGradModel(seeded(lambda: between_dense(*WAYS[way](kind())[0])))
    assert_close(results(ours), results(seeded(lambda: between_dense(kind()))), 1e-4)


@NEEDS_3_16
def test_they_hold_in_a_recomputed_run_and_in_a_hand_written_forward_pass():
    class Slope(kx.CustomGradientLayer):
        def forward_pass(self, x):
            return ops.grad(lambda x: ops.sum(ops.sin(x)))(x), x

        def backward_pass(self, x, grad):
            return -ops.sin(x) * grad

    assert_close(Slope()(X), np.cos(X))
    net = between_dense(unusual.Force())
    assert_close(kx.ExtGradModel(net).record(X, recompute=True).output, net(X))


def complex_pair(scale=None):
    after = [] if scale is None else [ScaleGradient(scale)]
    return [*after, unusual.ToComplex(name="cut"), unusual.FromComplex()]


def ragged_pair(scale=None):
    after = [] if scale is None else [ScaleGradient(scale)]
    return [*after, unusual.ToRagged(name="cut"), unusual.FromRagged(3)]


pairs = pytest.mark.parametrize(
    "pair", [complex_pair, pytest.param(ragged_pair, marks=pytest.mark.needs("ragged"))]
)


@pairs
@pytest.mark.parametrize("eager", [True, pytest.param(False, marks=pytest.mark.needs("xla"))])
def test_a_complex_or_ragged_tensor_crosses_a_recomputed_cut_and_a_hook(pair, eager):
    staged = kx.partition(seeded(lambda: between_dense(*pair())), at="cut", recompute=True)
    ours = kx.ExtGradModel(staged, hooks=kx.Scale(0.5, at="cut"))
    stock = seeded(lambda: between_dense(*pair(0.5)))
    assert_close(*(after_steps(m, X, Y, run_eagerly=eager) for m in (ours, stock)))


def test_a_complex_gradient_is_the_direction_of_ascent_on_every_backend():
    stack = [unusual.ToComplex(name="cut"), unusual.FromComplex()]
    model = kx.ExtGradModel(keras.Sequential([keras.Input((3,)), *stack]))
    found = model.record(X, at="cut").backward(np.ones_like(X))
    # The output is a**2 - b**2 + 2 * b, for z = a + ib.
    assert_close(found.at["cut"], 2 * X + 1j * (2 - 2 * np.sin(X)))
    model.hooks = kx.Supply(lambda z, ctx: ops.ones_like(z) * 1j, at="cut")
    assert_close(model.gradients(X).inputs, np.cos(X))


@pairs
def test_the_built_in_hooks_measure_and_clip_a_complex_or_ragged_gradient(pair):
    def entries(gradient):
        return array(getattr(gradient, "flat_values", gradient))

    def at_cut(*hooks):
        model = kx.ExtGradModel(seeded(lambda: between_dense(*pair())), hooks=hooks)
        model.compile("sgd", "mse", **EAGER)
        return model, model.gradients(X, Y, at="cut").at["cut"]

    model, plain = at_cut(kx.Monitor(at="cut"))
    norm, values = np.linalg.norm(entries(plain)), entries(plain)
    assert model.train_on_batch(X, Y, return_dict=True)["monitor/cut/norm"] == pytest.approx(norm)
    assert_close(entries(at_cut(kx.Clip(norm / 2, at="cut"))[1]), values / 2)
    clipped = values * np.minimum(1, 0.01 / np.abs(values))
    assert_close(entries(at_cut(kx.Clip(value=0.01, at="cut"))[1]), clipped)
    rows = at_cut(kx.Clip(1e-3, per_example=True, at="cut"))[1]
    rows = array(rows.to_tensor() if hasattr(rows, "to_tensor") else rows)
    assert_close(np.linalg.norm(rows, axis=1).max(), np.float32(1e-3 / 8))
    noise = entries(at_cut(kx.Noise(1.0, seed=0, at="cut"))[1]) - values
    assert noise.real.std() > 0.5 and (noise.imag.std() > 0.5) == np.iscomplexobj(values)
    assert not entries(at_cut(kx.Stop(at="cut"))[1]).any()
    for kind in (kx.DirectFeedback, kx.SyntheticGradient):
        with pytest.raises(ValueError, match=r"dense real tensors, but 'cut' carries a (com|rag)"):
            at_cut(kind(at="cut"))


class Padding(keras.Layer):
    """Keras cannot infer its output's shape."""

    def build(self, shape):
        self.width = 3

    call = unusual.FromRagged.call


class OfRaggedInput(keras.Model):
    def __init__(self, wrap=lambda layer: layer):
        super().__init__()
        self.pad, self.dense = wrap(Padding(name="pad")), layers.Dense(2, name="dense")

    def call(self, x):
        return self.dense(self.pad(x))


@pytest.mark.needs("ragged")
def test_ragged_inputs_are_surveyed_split_differentiated_and_saved(tmp_path):
    import tensorflow as tf

    x = tf.ragged.boolean_mask(X, X > -0.5)

    def fitted(model):
        model.compile(keras.optimizers.SGD(0.1), "mse")
        model.fit(x, Y, batch_size=5, shuffle=False, verbose=0)
        return model.get_weights()

    net = seeded(OfRaggedInput, lambda layer: kx.Stage(layer, recompute=True))
    model = kx.ExtGradModel(net, hooks=kx.Scale(1, at="pad"), micro_batches=4)
    assert_close(fitted(model), fitted(seeded(OfRaggedInput)))
    assert model.sites() == ["pad", "dense"]
    found = model.gradients(x, Y, at="pad")
    expected = tf.ragged.boolean_mask(found.at["pad"][:, :3], tf.sequence_mask(x.row_lengths(), 3))
    assert_close(found.inputs.flat_values, expected.flat_values * (1 + 2 * x.flat_values))
    model.save_weights(tmp_path / "model.weights.h5")
    loaded = kx.ExtGradModel(OfRaggedInput(kx.Stage), hooks=kx.Scale(1, at="pad"))
    loaded.built = True
    loaded.load_weights(tmp_path / "model.weights.h5")
    assert_close(loaded(x), model(x))


@pytest.mark.needs("sparse-inputs")
def test_sparse_inputs_are_split_into_micro_batches():
    import scipy.sparse

    def fitted(wrap):
        keras.utils.set_random_seed(0)
        model = wrap(keras.Sequential([keras.Input((3,), sparse=True), layers.Dense(2)]))
        model.compile(keras.optimizers.SGD(0.1), "mse")
        model.fit(scipy.sparse.csr_matrix(X * (X > 0)), Y, batch_size=5, shuffle=False, verbose=0)
        return model.get_weights()

    ours = fitted(lambda net: kx.ExtGradModel(net, hooks=kx.Scale(1), micro_batches=4))
    assert_close(ours, fitted(lambda net: net))


def test_sites_are_found_over_an_open_time_axis():
    def make():
        stack = [layers.Dense(3, name="first"), layers.TimeDistributed(layers.Dense(2), name="td")]
        return keras.Sequential([keras.Input((None, 3)), *stack])

    x, y = normal(4, 5, 3), normal(4, 5, 2, seed=1)
    assert kx.ExtGradModel(make()).sites() == ["first", "td"]
    model = kx.ExtGradModel(seeded(make), hooks=(hook := kx.Scale(1, at="first")))
    assert hook.spec.sites["first"].shape == (None, None, 3)
    assert_close(after_steps(model, x, y, **EAGER), after_steps(seeded(make), x, y, **EAGER))
    assert model.gradients(x, y, at="td").at["td"].shape == (4, 5, 2)


@pytest.mark.needs("python-branches")
def test_sites_are_found_in_a_model_that_only_runs_eagerly():
    class Branching(unusual.Keeping):
        def call(self, x):
            return 2 * x if float(ops.stop_gradient(ops.sum(x * x))) > 1 else x

    ours = kx.ExtGradModel(
        seeded(lambda: between_dense(Branching())), hooks=kx.Scale(1, at="first")
    )
    stock = seeded(lambda: between_dense(Branching()))
    assert_close(after_steps(ours, X, Y, **EAGER), after_steps(stock, X, Y, **EAGER))


class Snap(kx.CustomGradientLayer):
    def forward_pass(self, x, codebook):
        return ops.matmul(x, codebook), (x, codebook)

    def backward_pass(self, saved, grad):
        x, codebook = saved
        return ops.matmul(grad, ops.transpose(codebook)), ops.matmul(ops.transpose(x), grad)


class PlainSnap(keras.Layer):
    def call(self, x, codebook):
        return ops.matmul(x, codebook)


class Quantizer(keras.Layer):
    def __init__(self, snap, factor=1.0):
        super().__init__()
        self.snap, self.factor, self.codebook = snap, factor, self.add_weight((3, 3))

    def call(self, x):
        codebook = self.codebook
        if self.factor is None:
            codebook = kx.tap(codebook, "codebook")
        elif self.factor != 1:
            frozen = ops.stop_gradient(codebook)
            codebook = frozen + self.factor * (codebook - frozen)
        return self.snap(x, codebook)


@pytest.mark.parametrize("snap", [Snap, lambda: kx.Stage(PlainSnap(), recompute=True)])
def test_a_weight_that_is_passed_as_an_argument_trains(snap):
    ours = kx.ExtGradModel(seeded(lambda: between_dense(Quantizer(snap()))))
    stock = seeded(lambda: between_dense(Quantizer(PlainSnap())))
    assert_close(after_steps(ours, X, Y), after_steps(stock, X, Y, **EAGER))


def test_a_weight_can_be_a_site():
    net = seeded(lambda: between_dense(Quantizer(PlainSnap(), None)))
    ours = kx.ExtGradModel(net, hooks=kx.Scale(0.25, at="codebook"))
    stock = seeded(lambda: between_dense(Quantizer(PlainSnap(), 0.25)))
    assert_close(after_steps(ours, X, Y, **EAGER), after_steps(stock, X, Y, **EAGER))
