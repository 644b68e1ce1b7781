"""Stages that read or give more than their arguments, their weights and their output."""

import concurrent.futures

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_extgrad as kx
from tests import unusual
from tests.oracles import after_steps, array, assert_close, normal, seeded, state_of
from tests.support import BACKEND, OLD_KERAS, supports

X, Y = normal(8, 3), normal(8, 2, seed=1)
EAGER = {"run_eagerly": True}

modes = pytest.mark.parametrize(
    "eager", [True, pytest.param(False, marks=pytest.mark.needs("xla"))], ids=["eager", "compiled"]
)
on_torch = pytest.mark.needs("torch-export")


def recomputed(layer):
    return kx.Stage(layer, recompute=True)


def placed(layer):
    return kx.Stage(layer, "CPU:1")


def unstaged(layer):
    return layer


stagings = pytest.mark.parametrize(
    "wrap", [recomputed, pytest.param(placed, marks=pytest.mark.needs("logical-cpus"))]
)


def around(wrap, middle):
    first = layers.Dense(3, "tanh", name="first")
    block = keras.Sequential([layers.Dense(3), middle(first)])
    return keras.Sequential([keras.Input((3,)), first, wrap(block), layers.Dense(2)])


class Closing(unusual.Square):
    """Reads its kernel from the closure of a `tf.custom_gradient`."""

    def call(self, x):
        import tensorflow as tf

        @tf.custom_gradient
        def product(x):
            def backward(grad, variables=None):
                return grad @ tf.transpose(self.kernel), [2 * tf.transpose(x) @ grad]

            return x @ self.kernel, backward

        return product(x)


MIDDLES = [
    pytest.param(unusual.tied_to, id="tied"),
    pytest.param(lambda _: unusual.Rematerialized(), id="remat"),
    pytest.param(lambda _: unusual.Compiled(), id="function", marks=pytest.mark.needs("graph")),
    pytest.param(lambda _: Closing(), id="custom_gradient", marks=pytest.mark.needs("graph")),
]


@pytest.mark.filterwarnings("ignore:Stage")
@modes
@stagings
@pytest.mark.parametrize("middle", MIDDLES)
def test_a_weight_that_a_stage_reads_by_any_way_trains(middle, wrap, eager):
    ours = kx.ExtGradModel(seeded(around, wrap, middle))
    expected = after_steps(seeded(around, unstaged, middle), X, Y, **EAGER)
    assert_close(after_steps(ours, X, Y, run_eagerly=eager), expected)


@pytest.mark.filterwarnings("ignore:Stage")
@pytest.mark.parametrize("middle", MIDDLES)
def test_it_trains_in_stock_fit_too(middle):
    found = after_steps(seeded(around, recomputed, middle), X, Y)
    assert_close(found, after_steps(seeded(around, unstaged, middle), X, Y, **EAGER))


@pytest.mark.filterwarnings("ignore:Model")
@pytest.mark.parametrize("middle", MIDDLES)
def test_a_snapshot_gives_the_gradient_at_the_weights_that_it_saw(middle):
    model = kx.ExtGradModel(seeded(around, unstaged, middle))
    model.compile(keras.optimizers.SGD(1.0), "mse", **EAGER)
    expected, run = model.gradients(X, Y), model.record(X, Y, snapshot=True)
    model.apply_gradients(expected)
    assert_close(run.backward().weights, expected.weights)


def test_a_stage_that_reads_another_layers_kernel_is_still_recomputed(recwarn):
    calls = []

    def counted(first):
        tied = unusual.tied_to(first)
        return keras.Sequential([tied, layers.Lambda(lambda x: calls.append(1) or x)])

    model = kx.ExtGradModel(around(recomputed, counted))
    model.compile("sgd", "mse", **EAGER)
    model.gradients(X, Y)
    calls.clear()
    model.gradients(X, Y)
    assert len(calls) == 2
    assert not [warning for warning in recwarn if "Stage" in str(warning.message)]


class Passing(keras.Model):
    """Hands a tensor past the edge of its stage, in a dict."""

    def __init__(self, wrap, direction, use=lambda tensor: tensor):
        super().__init__()
        box = {}
        keep = layers.Lambda(lambda x: box.update(tensor=x) or x)
        add = layers.Lambda(lambda x: x + use(box["tensor"]), output_shape=lambda shape: shape)
        lower = keras.Sequential([layers.Dense(3, "tanh"), keep, layers.Dense(3)])
        upper = keras.Sequential([layers.Dense(3), add, layers.Dense(2)])
        for part in (lower, upper):
            part.build((None, 3))
        self.lower = wrap(lower) if direction == "out" else lower
        self.upper = wrap(upper) if direction == "in" else upper

    def call(self, x):
        return self.upper(self.lower(x))


@modes
def test_a_tensor_that_leaves_a_recomputed_stage_by_a_side_door_is_refused(eager):
    model = kx.ExtGradModel(Passing(recomputed, "out"))
    model.compile("sgd", "mse", run_eagerly=eager)
    model(X)
    model.optimizer.build(model.trainable_weights)
    before = state_of(model)
    with pytest.raises(ValueError, match=r"Stage .* left it by another way than its output"):
        model.train_on_batch(X, Y)
    assert_close(state_of(model), before, 0)


def test_one_that_needs_no_gradient_may_leave():
    ours, stock = (seeded(Passing, w, "out", ops.stop_gradient) for w in (recomputed, unstaged))
    found = after_steps(kx.ExtGradModel(ours), X, Y, **EAGER)
    assert_close(found, after_steps(stock, X, Y, **EAGER))


@modes
def test_a_tensor_that_enters_by_a_side_door_gets_its_gradient_or_is_refused(eager):
    model = kx.ExtGradModel(seeded(Passing, recomputed, "in"))
    if supports("stage-closures"):
        with pytest.warns(UserWarning, match="keeps its activations after all"):
            found = after_steps(model, X, Y, run_eagerly=eager)
        assert_close(found, after_steps(seeded(Passing, unstaged, "in"), X, Y, **EAGER))
    else:
        with pytest.raises(ValueError, match="recomputed stage by another way than its arguments"):
            after_steps(model, X, Y, run_eagerly=eager)


@pytest.mark.needs("logical-cpus")
@modes
def test_a_tensor_that_enters_a_placed_stage_by_a_side_door_gets_its_gradient(eager):
    model = kx.ExtGradModel(seeded(Passing, lambda layer: kx.Stage(layer, "CPU:0"), "in"))
    with pytest.warns(UserWarning, match="backward pass runs on the default device"):
        found = after_steps(model, X, Y, run_eagerly=eager)
    assert_close(found, after_steps(seeded(Passing, unstaged, "in"), X, Y, **EAGER))


@stagings
def test_a_layer_that_is_unfrozen_inside_a_frozen_stage_trains(wrap):
    def make(wrap):
        inner = layers.Dense(3)
        base = keras.Sequential([wrap(keras.Sequential([layers.Dense(3), inner]))])
        net = keras.Sequential([keras.Input((3,)), base, layers.Dense(2)])
        base.trainable, inner.trainable = False, True
        return net

    ours = kx.ExtGradModel(seeded(make, wrap))
    assert len(ours.trainable_weights) == 4
    assert_close(*(after_steps(m, X, Y, **EAGER) for m in (ours, seeded(make, unstaged))))


@pytest.mark.needs("graph")
def test_dropout_inside_a_tf_function_moves_on_and_cannot_be_recomputed():
    import tensorflow as tf

    class Noisy(unusual.Keeping):
        def __init__(self):
            super().__init__()
            self.dropout = layers.Dropout(0.5, seed=1)

        @tf.function
        def drop(self, x):
            return self.dropout(x, training=True)

        def call(self, x):
            return self.drop(x)

    ours = kx.ExtGradModel(seeded(around, unstaged, lambda _: Noisy()), hooks=kx.Scale(1))
    stock = seeded(around, unstaged, lambda _: Noisy())
    assert_close(after_steps(ours, X, Y), after_steps(stock, X, Y))
    with pytest.raises(ValueError, match=r"assigns a variable inside a `tf\.function`"):
        after_steps(kx.ExtGradModel(around(recomputed, lambda _: Noisy())), X, Y)


@on_torch
@pytest.mark.parametrize("by_hand", [False, True])
def test_a_wrapped_torch_module_is_recomputed_and_updates_its_buffers_once(by_hand, recwarn):
    import torch

    def results(wrap):
        torch.manual_seed(0)
        parts = torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3), torch.nn.Dropout(0.5)
        module = layers.TorchModuleWrapper(torch.nn.Sequential(*parts))
        net = seeded(around, unstaged if by_hand else wrap, lambda _: module)
        model = kx.ExtGradModel(net)
        model.compile(keras.optimizers.SGD(0.1), "mse")
        keras.utils.set_random_seed(1)
        model.apply_gradients(
            model.record(X, Y, recompute=by_hand and wrap is recomputed).backward()
        )
        return model.get_weights(), parts[1].running_mean

    assert_close(results(recomputed), results(unstaged))
    assert not [warning for warning in recwarn if "keeps its activations" in str(warning.message)]


@modes
@stagings
@pytest.mark.parametrize("options", [{"groups": 2}, {"data_format": "channels_first"}], ids=str)
def test_a_convolution_that_keras_compiles_by_itself_is_no_side_door(options, wrap, eager):
    if BACKEND == "tensorflow" and OLD_KERAS and "data_format" in options:
        pytest.skip("Stock Keras 3.15 cannot put channels first on every CPU.")

    def make(wrap):
        middle = wrap(layers.Conv1D(2, 2, **options))
        stack = [layers.Dense(8), layers.Reshape((2, 4)), middle, layers.Flatten(), layers.Dense(2)]
        return keras.Sequential([keras.Input((3,)), *stack])

    found = after_steps(kx.ExtGradModel(seeded(make, wrap)), X, Y, run_eagerly=eager)  # No warning.
    assert_close(found, after_steps(seeded(make, unstaged), X, Y, **EAGER))


@modes
@pytest.mark.needs("graph")
def test_such_a_convolution_reads_a_kernel_that_the_pass_has_assigned(eager):
    def make():
        middle = layers.SpectralNormalization(layers.Conv1D(2, 1, groups=2))
        stack = [layers.Dense(2), layers.Reshape((1, 2)), middle, layers.Flatten()]
        return keras.Sequential([keras.Input((3,)), *stack])

    found = after_steps(kx.ExtGradModel(seeded(make)), X, Y, 1, run_eagerly=eager)
    assert_close(found, after_steps(seeded(make), X, Y, 1, **EAGER))


@on_torch
def test_dropout_under_remat_in_a_recomputed_stage_keeps_its_masks():
    class Noisy(unusual.Square):
        def call(self, x):
            return keras.remat(lambda x: self.project(keras.random.dropout(x, 0.5)))(x)

    ours, stock = (seeded(around, wrap, lambda _: Noisy()) for wrap in (recomputed, unstaged))
    with pytest.warns(UserWarning, match="keeps its activations after all"):
        assert_close(after_steps(kx.ExtGradModel(ours), X, Y), after_steps(stock, X, Y))


@on_torch
def test_other_threads_that_draw_random_numbers_leave_a_recomputed_mask_alone():
    """The kernel's gradient is the dropped input, which the output shows too."""
    import torch

    def elsewhere(x):
        with concurrent.futures.ThreadPoolExecutor(1) as other:
            other.submit(torch.rand, next(sizes)).result()
        return x

    sizes = iter(range(1, 1000))
    dense = layers.Dense(16, use_bias=False, kernel_initializer="identity")
    block = keras.Sequential([layers.Lambda(elsewhere), layers.Dropout(0.5), dense])
    model = kx.ExtGradModel(keras.Sequential([keras.Input((16,)), recomputed(block)]))
    for recompute in (False, True):
        run = model.record(np.ones((16, 16)), recompute=recompute)
        assert_close(run.backward(np.eye(16)).weights, [array(run.output).T])
