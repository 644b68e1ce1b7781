import gc
import weakref

import keras
import numpy as np
import pytest
import torch
from keras import layers, ops

import keras_extgrad as kx
from tests.oracles import array, assert_close, mlp, normal, state_of, stock_gradients
from tests.protocol.test_hook import Totals
from tests.support import supports

X, Y = normal(8, 3), normal(8, 2, seed=1)
WIDE, ZEROS = normal(4, 10), np.zeros((4, 1), "float32")


def compiled(net, loss=None, *, hooks=(), eager=False, optimizer=None):
    model = kx.ExtGradModel(net, hooks=hooks)
    model.compile(optimizer or keras.optimizers.SGD(1.0), loss, run_eagerly=eager)
    return model


eager_or_not = pytest.mark.parametrize("eager", [True, False], ids=["eager", "compiled"])


@eager_or_not
def test_gradients_at_sites_equal_the_closed_form(eager):
    net = mlp(5, 2, 1, inputs=10, activation=None)
    w1, _, w2, _, w3, _ = net.get_weights()
    output = WIDE @ w1 @ w2 @ w3
    model = compiled(net, "mse", eager=eager)
    found = model.gradients(WIDE, ZEROS, at=["d1", "d2", kx.input_of("d3")])
    at_second = 2 * output / 4 @ w3.T
    assert_close([found.at["d2"], found.at[kx.input_of("d3")]], [at_second, at_second])
    assert_close([found.at["d1"], found.inputs], [at_second @ w2.T, at_second @ w2.T @ w1.T])
    assert_close([found.output, found.loss], [output, np.mean(output**2)])


@pytest.mark.parametrize(
    "how", ["eager", "compiled", pytest.param("tf.function", marks=pytest.mark.needs("graph"))]
)
def test_chained_models_give_the_end_to_end_gradients(how):
    net = mlp(5, 2, 1, inputs=10, activation=None)
    expected = stock_gradients(net, WIDE, ZEROS)
    parts = [compiled(keras.Sequential([layer]), eager=how == "eager") for layer in net.layers]

    def chain(x):
        runs = []
        for part in parts:
            runs.append(part.record(x))
            x = runs[-1].output
        gradient, found = 2 * x / 4, []
        for run in reversed(runs):
            grads = run.backward(gradient)
            gradient, found = grads.inputs, grads.weights + found
        return found

    if how == "tf.function":
        import tensorflow as tf

        chain = tf.function(chain)
    assert_close(chain(ops.convert_to_tensor(WIDE)), expected, 1e-4)


def test_a_keras_client_and_a_torch_head_equal_one_torch_network():
    class Client(kx.ExtGradModel):
        def __init__(self):
            super().__init__()
            self.first, self.second = layers.Dense(16, "relu"), layers.Dense(10)

        def call(self, x):
            return self.second(self.first(x))

    def head():
        torch.manual_seed(0)
        return [torch.nn.Linear(10, 50), torch.nn.ReLU(), torch.nn.Linear(50, 10)]

    client, top = Client(), torch.nn.Sequential(*head())
    client.compile(keras.optimizers.Adam(1e-4, epsilon=1e-12))
    client(X)
    bottom = [torch.nn.Linear(3, 16), torch.nn.ReLU(), torch.nn.Linear(16, 10)]
    whole = torch.nn.Sequential(*bottom, *head())
    mirrored = list(whole.parameters())[:4]
    for parameter, weight in zip(mirrored, client.get_weights(), strict=True):
        parameter.data = torch.tensor(weight.T)
    optimizers = [torch.optim.Adam(net.parameters(), 1e-4, eps=1e-12) for net in (top, whole)]
    labels = torch.arange(8)

    for _ in range(3):
        run = client.record(X)
        cut = torch.tensor(array(run.output), requires_grad=True)
        torch.nn.functional.cross_entropy(top(cut), labels).backward()
        torch.nn.functional.cross_entropy(whole(torch.tensor(X)), labels).backward()
        grads = run.backward(cut.grad)
        assert_close(grads.weights, [parameter.grad.numpy().T for parameter in mirrored], 1e-4)
        client.apply_gradients(grads)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_close(client.get_weights(), [parameter.detach().numpy().T for parameter in mirrored])


class InFitStep(kx.ExtGradModel):
    def fit_step(self, x, y, sample_weight):
        run = self.record(x)
        self.apply_gradients(run.backward((run.output - y) / 4))
        return self.compute_metrics(x, y, run.output, sample_weight)


class InTrainStep(kx.ExtGradModel):
    def train_step(self, data):
        x, y = data
        run = self.record(x)
        self.apply_gradients(run.backward((run.output - y) / 4))
        return self.compute_metrics(x, y, run.output)


@pytest.mark.parametrize(
    "cls", [InFitStep, pytest.param(InTrainStep, marks=pytest.mark.needs("train-step"))]
)
def test_a_subclass_sets_the_output_gradient(cls, mode):
    def train(model, loss):
        model.compile("adam", loss, metrics=["mae"], **mode)
        history = model.fit(X, Y, batch_size=4, epochs=2, shuffle=False, verbose=0).history
        return model.get_weights(), history["mae"]

    assert_close(train(cls(mlp(4, 2)), None), train(mlp(4, 2), "mse"))


def torch_copy(net):
    modules = []
    for layer in net.layers:
        kernel, bias = layer.get_weights()
        linear = torch.nn.Linear(*kernel.shape)
        linear.weight.data, linear.bias.data = torch.tensor(kernel.T), torch.tensor(bias)
        modules += [linear, torch.nn.Tanh()]
    return torch.nn.Sequential(*modules[:-1])


def test_a_gan_with_two_optimizers_equals_the_usual_two_backward_passes():
    class GAN(kx.ExtGradModel):
        def __init__(self):
            super().__init__()
            self.generator = compiled(mlp(4, 2), optimizer=keras.optimizers.SGD(0.1, 0.9))
            critic = mlp(4, 1, inputs=2, seed=1)
            self.critic = compiled(critic, optimizer=keras.optimizers.SGD(0.2, 0.5))

        def call(self, noise):
            return self.generator(noise)

        def fit_step(self, noise, real, sample_weight):
            fake = self.generator.record(noise)
            on_real, on_fake = self.critic.record(real), self.critic.record(fake.output)
            p_real, p_fake = ops.sigmoid(on_real.output), ops.sigmoid(on_fake.output)
            fooling = on_fake.backward((p_fake - 1) / 4, keep=True, weights=False)
            judging = on_real.backward((p_real - 1) / 4) + on_fake.backward(p_fake / 4)
            self.generator.apply_gradients(fake.backward(fooling.inputs))
            self.critic.apply_gradients(judging)
            return {}

    gan = GAN()
    generator, critic = torch_copy(gan.generator), torch_copy(gan.critic)
    gan.compile()
    gan.fit(X, Y, batch_size=4, epochs=2, shuffle=False, verbose=0)

    steps = [torch.optim.SGD(generator.parameters(), 0.1, 0.9)]
    steps.append(torch.optim.SGD(critic.parameters(), 0.2, 0.5))
    softplus = torch.nn.functional.softplus
    for rows in [slice(4), slice(4, 8)] * 2:
        on_fake, on_real = critic(generator(torch.tensor(X[rows]))), critic(torch.tensor(Y[rows]))
        softplus(-on_fake).mean().backward(inputs=list(generator.parameters()), retain_graph=True)
        (softplus(-on_real) + softplus(on_fake)).mean().backward(inputs=list(critic.parameters()))
        for optimizer in steps:
            optimizer.step()
            optimizer.zero_grad()
    expected = [p.detach().numpy().T for net in (generator, critic) for p in net.parameters()]
    assert_close(gan.get_weights(), expected, 1e-4)


@eager_or_not
def test_the_three_calls_equal_a_step_of_fit(eager):
    def build():
        keras.utils.set_random_seed(0)
        stack = [layers.Embedding(5, 3, mask_zero=True), layers.LSTM(3, name="lstm")]
        stack += [layers.Dropout(0.5, seed=1), layers.BatchNormalization()]
        head = layers.Dense(3, "softmax", kernel_regularizer="l2")
        net = keras.Sequential([keras.Input((4,), dtype="int32"), *stack, head])
        hooks = [kx.Scale(0.5, at="lstm"), Totals(at="lstm")]
        return compiled(net, "sparse_categorical_crossentropy", hooks=hooks, eager=eager)

    tokens = np.array([[1, 2, 2, 0], [3, 1, 0, 0], [4, 4, 4, 1], [2, 0, 0, 0]], "int32")
    labels, weights = np.array([0, 1, 2, 0]), np.array([1, 2, 0.5, 1], "float32")
    manual, fitted = build(), build()
    for _ in range(2):
        grads = manual.record(tokens, labels, weights).backward()
        manual.apply_gradients(grads)
        assert_close(grads.loss, fitted.train_on_batch(tokens, labels, weights), 1e-4)
    assert grads.inputs is None
    assert_close(manual.get_weights(), fitted.get_weights(), 1e-3)


@eager_or_not
def test_gradients_changes_no_state(eager):
    net = keras.Sequential([mlp(4, 2), layers.Dropout(0.5), layers.BatchNormalization()])
    net(X)
    model = compiled(net, "mse", hooks=Totals(), eager=eager)
    before = [array(variable).copy() for variable in model.variables]
    first, second = model.gradients(X, Y), model.gradients(X, Y)
    assert_close(model.variables, before, 0)
    assert_close(first.weights, second.weights, 0)


@eager_or_not
def test_backward_options(eager):
    dense = layers.Dense(2, use_bias=False, kernel_regularizer=keras.regularizers.L2(0.5))
    model = compiled(keras.Sequential([keras.Input((3,)), dense]), "mse", eager=eager)
    [kernel] = model.get_weights()
    run, of_loss = model.record(X, Y), X.T @ (X @ kernel - Y) / 8
    assert_close(run.backward(Y, keep=True).weights, [X.T @ Y + kernel])
    assert_close(run.backward(Y, keep=True, regularize=False).weights, [X.T @ Y])
    assert_close(run.backward(keep=True).weights, [of_loss + kernel])
    assert_close(run.backward(keep=True, regularize=False).weights, [of_loss])
    only_inputs = run.backward(Y, weights=False)
    assert only_inputs.weights is None
    assert_close(only_inputs.inputs, Y @ kernel.T)
    with pytest.raises(RuntimeError, match="keep=True"):
        run.backward(Y)


@eager_or_not
def test_an_output_without_a_gradient_leaves_its_weights_at_none(eager):
    x = keras.Input((3,))
    net = keras.Model({"x": x}, {"a": layers.Dense(2, name="a")(x), "b": layers.Dense(1)(x)})
    model = compiled(net, hooks=kx.Scale(2, at="a"), eager=eager)
    for rows in (8, 5):
        grads = model.record({"x": X[:rows]}).backward({"a": Y[:rows], "b": None})
        assert_close(grads.weights, [2 * X[:rows].T @ Y[:rows], 2 * Y[:rows].sum(0), None, None])
        assert list(grads.inputs) == ["x"]


def test_open_runs_finish_in_any_order_and_their_gradients_add_up():
    net, hook = mlp(4, 2), Totals()
    before, expected = net.get_weights(), stock_gradients(net, X, Y)
    model = compiled(net, "mse", hooks=hook)
    runs = [model.record(X[:4], Y[:4]), model.record(X[4:], Y[4:])]
    second, first = runs[1].backward(), runs[0].backward()
    mean = sum([first, second]) / 2
    assert_close([mean.weights, mean.loss], [expected, np.mean((array(net(X)) - Y) ** 2)], 1e-4)
    model.apply_gradients(mean.replace(weights=[2 * gradient for gradient in mean.weights]))
    assert_close(
        net.get_weights(), [w - 2 * g for w, g in zip(before, expected, strict=True)], 1e-4
    )
    assert_close(hook.total, expected[3], 1e-4)


@eager_or_not
def test_a_run_finished_after_an_update_sees_its_own_weights_or_raises(eager):
    model = compiled(mlp(4, 2), "mse", eager=eager)
    expected, run = model.gradients(X, Y), model.record(X, Y)
    model.apply_gradients(expected)
    if supports("stale-runs"):
        assert_close(run.backward().weights, expected.weights)
    else:
        with pytest.raises(RuntimeError, match="weights have changed"):
            run.backward()


@eager_or_not
def test_the_inputs_gradient_can_be_left_out(eager):
    model = compiled(mlp(4, 2), "mse", eager=eager)
    found = model.record(X, Y).backward(inputs=False)
    assert found.inputs is None
    assert_close(found.weights, model.record(X, Y).backward().weights, 0)


def test_freezing_a_layer_between_runs_is_noticed():
    model = compiled(mlp(4, 2), "mse")
    whole = model.gradients(X, Y)
    model.get_layer("d1").trainable = False
    assert_close(model.gradients(X, Y).weights, whole.weights[2:])
    with pytest.raises(ValueError, match=r"a list of 4, but needs a list of 2"):
        model.apply_gradients(whole)


@pytest.mark.parametrize(
    "convert", [np.float64, np.ndarray.tolist, torch.tensor, ops.convert_to_tensor]
)
def test_arrays_of_every_kind_work(convert):
    model = compiled(mlp(2), eager=True)
    kernel, bias = model.get_weights()
    grads = model.record(convert(X)).backward(convert(Y))
    assert_close(grads.weights, [X.T @ Y, Y.sum(0)])
    model.apply_gradients((convert(kernel), convert(bias + 1)))
    assert_close(model.get_weights(), [0 * kernel, bias - 1])


@eager_or_not
@pytest.mark.parametrize(
    ("gradient", "message"),
    [
        (Y[:1], r"has shape \(1, 2\), but needs shape \(8, 2\)"),
        ([Y, Y], r"is a list of 2, but needs to be one tensor of shape \(8, 2\)"),
        ({"a": Y}, "is a dict"),
        (Y * np.nan, "is not finite"),
    ],
)
def test_a_bad_output_gradient_is_refused_and_the_run_stays_open(gradient, message, eager):
    run = compiled(mlp(2), eager=eager).record(X)
    with pytest.raises(ValueError, match=f"output gradient {message}"):
        run.backward(gradient)
    assert_close(run.backward(Y).weights[1], Y.sum(0))


@pytest.mark.parametrize(
    ("gradients", "message"),
    [
        ([np.ones((3, 2))], "a list of 1, but needs a list of 2"),
        ([np.ones((3, 2)), np.ones(1)], r"bias' has shape \(1,\), but needs shape \(2,\)"),
        ([np.ones((3, 2)), np.array([1, np.inf])], "not finite"),
        (kx.Gradients([np.ones((3, 2)), np.array([1, np.nan])]), "not finite"),
    ],
)
def test_bad_weight_gradients_change_nothing(gradients, message):
    model = compiled(mlp(2), optimizer="adam")
    model.apply_gradients([np.ones((3, 2)), np.ones(2)])
    before = state_of(model)
    with pytest.raises(ValueError, match=message):
        model.apply_gradients(gradients)
    assert_close(state_of(model), before, 0)


def test_backward_without_a_source_says_what_is_missing():
    with pytest.raises(ValueError, match="`y` is None"):
        compiled(mlp(2), "mse").record(X).backward()
    with pytest.raises(ValueError, match="no optimizer"):
        kx.ExtGradModel(mlp(2)).apply_gradients([None, None])


@pytest.mark.needs("graph")
@pytest.mark.needs("open-shapes")
def test_changing_batch_sizes_do_not_retrace_without_end():
    traces = []
    model = compiled(mlp(2), hooks=kx.Lambda(lambda grad, ctx: traces.append(grad.shape[0])))
    for rows in range(1, 9):
        grads = model.record(X[:rows]).backward(Y[:rows])
        model.apply_gradients(grads)
        assert_close(grads.weights[1], Y[:rows].sum(0))
    assert traces == [1, 2, None]


@eager_or_not
def test_an_abandoned_run_frees_its_tensors(eager):
    model = compiled(mlp(4, 2), hooks=kx.Scale(0.5, at="d1"), eager=eager)
    model.record(X)
    x = ops.convert_to_tensor(X) + 1
    run = model.record(x)
    references = [weakref.ref(run.output), weakref.ref(x)]
    del run, x
    gc.collect()
    assert [reference() for reference in references] == [None, None]


@pytest.mark.needs("strings")
def test_a_list_of_strings_is_a_batch():
    words = keras.layers.TextVectorization(output_sequence_length=1, vocabulary=["a", "b"])
    stack = [keras.Input((), dtype="string"), words, keras.layers.Embedding(4, 1)]
    run = kx.ExtGradModel(keras.Sequential(stack)).record(["a", "b", "b"])
    assert_close(run.backward(np.ones((3, 1, 1))).weights, [np.float32([[0], [0], [1], [2]])])
