import re
import warnings

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_extgrad as kx
from tests.hooks.training import EAGER, FIT, assert_resumes, mirrored, train
from tests.oracles import array, assert_close, mlp, normal, state_of

CROSS_ENTROPY = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
BATCHES = [(normal(6, 3, seed=step), normal(6, 3, seed=step).argmax(1)) for step in range(5)]
X, Y = BATCHES[0]


def compiled(*hooks, net=None, optimizer=None, loss=CROSS_ENTROPY, micro_batches=1, **options):
    model = kx.ExtGradModel(net or mlp(4, 4, 3), hooks=list(hooks), micro_batches=micro_batches)
    model.compile(optimizer or keras.optimizers.SGD(0.5), loss, **options)
    return model


def fixed_mlp():
    """The same weights on every backend, which no Keras initializer gives."""
    net = mlp(4, 4, 3)
    net.set_weights([normal(*w.shape, seed=i) / 2 for i, w in enumerate(net.weights)])
    return net


class NumPySynthesizer:
    """The default synthesizer and its training, as docs/toolbox.md states them, in float64."""

    def __init__(self, kernel, label_kernel):
        width = kernel.shape[1]
        zeros = [np.zeros(width), np.zeros((width, len(kernel))), np.zeros(len(kernel))]
        self.weights = [kernel.astype(float), label_kernel.astype(float), *zeros]
        self.moments = [[0, 0] for _ in self.weights]
        self.seen, self.squares, self.steps = [[], []], [], 0

    def standardize(self, x, earlier, norm):
        if not earlier:
            return 0 * x
        rows = np.concatenate(earlier)
        floor = np.mean(np.sum(rows**2, 1)) * np.exp(-len(earlier))
        return norm * (x - rows.mean(0)) / np.sqrt(max(rows.var(0).sum(), floor))

    def scale(self):
        return np.sqrt(np.mean(self.squares)) if self.squares else 1.0

    def step(self, activation, labels, arriving):
        """Returns the prediction, and then learns."""
        rows, scale = len(activation), self.scale()
        kernel, label_kernel, bias, output_kernel, output_bias = self.weights
        x = self.standardize(activation, self.seen[0], 16)
        y = self.standardize(labels, self.seen[1], 4)
        hidden = np.maximum(x @ kernel + y @ label_kernel + bias, 0)
        output = hidden @ output_kernel + output_bias

        self.seen[0].append(activation)
        self.seen[1].append(labels)
        self.squares += [np.mean((rows * arriving) ** 2)] if arriving.any() else []
        error = (output - rows * arriving / scale) / rows / max(self.scale() / scale, 1)
        below = error @ output_kernel.T * (hidden > 0)
        grads = [x.T @ below, y.T @ below, below.sum(0), hidden.T @ error, error.sum(0)]
        self.steps += 1
        rate = 3e-3 * np.sqrt(1 - 0.999**self.steps) / (1 - 0.9**self.steps)
        for weight, moments, grad in zip(self.weights, self.moments, grads, strict=True):
            moments[:] = 0.9 * moments[0] + 0.1 * grad, 0.999 * moments[1] + 0.001 * grad**2
            weight -= rate * moments[0] / (np.sqrt(moments[1]) + 1e-7)
        return scale * output / rows


def numpy_steps(weights, synthesizers, mix, at_output=lambda grad: grad):
    """SGD on `mlp(4, 4, 3)`. Returns the weights, and each step's losses and cosines by site."""
    weights, logs = [weight.astype(float) for weight in weights], []
    for x, y in BATCHES:
        one_hot, hidden = np.eye(3)[y], [x]
        for layer in range(2):
            hidden.append(np.tanh(hidden[-1] @ weights[2 * layer] + weights[2 * layer + 1]))
        odds = np.exp(hidden[2] @ weights[4] + weights[5])
        grad = at_output((odds / odds.sum(1, keepdims=True) - one_hot) / len(x))
        logs.append({})
        for layer in (2, 1, 0):
            if layer < 2:
                guess = synthesizers[layer].step(hidden[layer + 1], one_hot, grad)
                lengths = np.linalg.norm(guess) * np.linalg.norm(grad)
                logs[-1][f"d{layer + 1}/loss"] = np.mean((len(x) * (guess - grad)) ** 2)
                logs[-1][f"d{layer + 1}/cosine"] = lengths and np.sum(guess * grad) / lengths
                grad = (mix * grad + (1 - mix) * guess) * (1 - hidden[layer + 1] ** 2)
            below = grad @ weights[2 * layer].T
            weights[2 * layer] -= 0.5 * hidden[layer].T @ grad
            weights[2 * layer + 1] -= 0.5 * grad.sum(0)
            grad = below
    return weights, logs


def oracles():
    kernels = np.random.default_rng(0).normal(0, 1 / 16, (7, 256))
    return [NumPySynthesizer(kernels[:4], kernels[4:]) for _ in range(2)]


def conditional(**options):
    return kx.SyntheticGradient(at=["d1", "d2"], conditional=True, name="sg", **options)


def test_five_steps_with_scale_clip_and_synthetic_gradient_are_the_same_on_every_backend(mode):
    """Each backend is within 5e-6 of one NumPy result, and so within 1e-5 of the others."""
    net, hook = fixed_mlp(), conditional(mix=0.25)
    start = net.get_weights()
    model = compiled(kx.Scale(2.0), kx.Clip(norm=0.5), hook, net=net, **mode)
    synthesizers = oracles()
    logs = train(model, BATCHES)

    def scale_and_clip(grad):
        assert np.linalg.norm(2 * grad) > 0.5
        return grad * 0.5 / np.linalg.norm(grad)

    weights, expected_logs = numpy_steps(start, synthesizers, 0.25, scale_and_clip)
    found = net.get_weights()
    for interface, oracle in zip(hook.interfaces, synthesizers, strict=True):
        found, weights = found + interface.trainable_weights, weights + oracle.weights
    for ours, theirs in zip(found, weights, strict=True):
        np.testing.assert_allclose(array(ours), theirs, rtol=0, atol=5e-6)
    for key, value in expected_logs[-1].items():
        assert logs[-1][f"sg/{key}"] == pytest.approx(value, abs=1e-5)


@pytest.mark.parametrize(
    ("micro_batches", "replicas"),
    [(1, False), (2, False), pytest.param(1, True, marks=pytest.mark.needs("tf-distribute"))],
)
def test_purely_synthetic_sites_bootstrap_however_the_batch_is_split(micro_batches, replicas):
    with mirrored(replicas):
        net, hook = fixed_mlp(), conditional()
        start = net.get_weights()
        model = compiled(hook, net=net, micro_batches=micro_batches)
    x, y = map(np.concatenate, zip(*BATCHES, strict=True))
    history = model.fit(x, y, batch_size=6, **FIT).history
    weights, logs = numpy_steps(start, oracles(), 0)
    assert np.abs(weights[0] - start[0]).max() > 1e-4
    assert_close(net.get_weights(), weights, 2e-5)
    for site in ("d1", "d2"):
        assert_close(history[f"sg/{site}/loss"], [np.mean([s[f"{site}/loss"] for s in logs])], 1e-4)


def test_a_mix_of_one_is_stock_training_and_the_regression_leaks_nothing():
    stock, net, hook = mlp(4, 4, 3), mlp(4, 4, 3), kx.SyntheticGradient(at="d1", mix=1)
    stock.compile(keras.optimizers.SGD(0.5), CROSS_ENTROPY)
    model = compiled(hook, net=net)
    for each in (stock, model):
        train(each, BATCHES)
    assert_close(net.get_weights(), stock.get_weights(), 1e-6)
    assert len(model.trainable_weights) == len(stock.trainable_weights)
    assert array(hook.predict(normal(6, 4))).any()


def test_a_fresh_synthesizer_leaves_the_layers_below_for_one_step_and_mix_can_be_assigned():
    net, hook = mlp(4, 4, 3), kx.SyntheticGradient(at="d2")
    model, start = compiled(hook, net=net), net.get_weights()
    model.train_on_batch(X, Y)
    assert_close(net.get_weights()[:4], start[:4], 0)
    assert (net.get_weights()[4] != start[4]).any()
    hook.mix = 0.5
    before = net.get_weights()
    model.train_on_batch(X, Y)
    assert np.abs(net.get_weights()[0] - before[0]).max() > 1e-3


def test_a_custom_synthesizer_is_trained_by_regression_with_its_own_optimizer_and_penalty():
    dense = layers.Dense(2, kernel_regularizer=keras.regularizers.L2(0.1))
    hook = kx.SyntheticGradient(keras.Sequential([dense]), keras.optimizers.SGD(0.1))
    h, g, weights = normal(4, 2), normal(4, 2, seed=1) / 40, np.float32([1, 0, 2, 1])
    hook.predict(h)
    kernel, bias = dense.get_weights()
    scale, squares = 1.0, []
    for _ in range(2):
        guess = (h @ kernel + bias) * weights[:, None]
        assert_close(hook.predict(h, sample_weight=weights), scale * guess / 4)
        hook.learn(h, g, sample_weight=weights)
        error = (guess - 4 * g / scale) * weights[:, None] / 4
        kernel, bias = kernel - 0.1 * (h.T @ error + 0.2 * kernel), bias - 0.1 * error.sum(0)
        squares.append(np.mean((4 * g) ** 2))
        scale = np.sqrt(np.mean(squares))
    assert_close(dense.get_weights(), [kernel, bias])


def stateful_synthesizer():
    hidden = [layers.Dense(5), layers.BatchNormalization(), layers.Dropout(0.3, seed=1)]
    return keras.Sequential([*hidden, layers.Dense(4)])


@pytest.mark.parametrize("synthesizer", [lambda: None, stateful_synthesizer], ids=["own", "custom"])
def test_training_resumes_exactly_from_a_file(synthesizer, tmp_path):
    hook = kx.SyntheticGradient(synthesizer(), conditional=True, mix=0.2, at="d1")
    assert_resumes(compiled(hook), BATCHES[:4], tmp_path)


def test_each_site_gets_a_copy_of_a_custom_synthesizer_whose_state_moves_only_in_applied_steps():
    hook = kx.SyntheticGradient(stateful_synthesizer(), at=["d1", "d2"])
    model = compiled(hook, run_eagerly=EAGER)
    before = [array(variable).copy() for variable in hook.variables]
    grads = model.gradients(X, Y)
    assert_close(list(hook.variables), before, 0)
    model.apply_gradients(grads)
    first, second = (interface.network for interface in hook.interfaces)
    assert first is hook.synthesizer and first.weights[0] is not second.weights[0]
    for network in (first, second):
        assert array(network.layers[1].moving_mean).any()
        assert array(network.layers[2].seed_generator.state)[1] == 1


def test_a_step_skipped_for_overflow_leaves_the_synthesizer_and_the_next_step_trains_it():
    keras.config.set_dtype_policy("mixed_float16")
    hook = kx.SyntheticGradient(at="d1")
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.1), 1024.0)
    model = compiled(hook, optimizer=optimizer, loss="mse")
    target = normal(6, 3, seed=9)
    model.train_on_batch(X, target)
    before = model.get_weights()
    model.train_on_batch(X, 1e6 * target)
    assert_close(model.get_weights(), before, 0)
    assert array(optimizer.dynamic_scale) == 512
    model.train_on_batch(X, target)
    assert array(hook.optimizer.iterations) == 2
    # The synthesizer has seen no loss scale.
    assert 0.01 < array(hook.interfaces[0].scale) < 10


def cosine(a, b):
    a, b = (np.concatenate([array(x).ravel() for x in keras.tree.flatten(v)]) for v in (a, b))
    return a @ b / np.linalg.norm(a) / np.linalg.norm(b)


@pytest.mark.parametrize(
    ("shape", "size", "steps"),
    [
        ((1, 4), 1e-6, 100),
        ((128, 4), 1e4, 40),
        ((8, 5, 4), 1, 40),
        ((4, 3, 3, 2), 1, 40),
    ],
    ids=["tiny", "huge", "sequence", "image"],
)
def test_the_default_learns_at_any_batch_size_scale_and_rank(shape, size, steps):
    def gradient(h):  # On positions, it takes a neighbour to predict it.
        shifted = np.concatenate([np.full_like(h[:, :1], 5), h[:, :-1]], 1)
        return size * (shifted - 5) / len(h)

    hook = kx.SyntheticGradient()
    assert not array(hook.predict(normal(*shape))).any()
    for step in range(steps):
        h = 5 + normal(*shape, seed=step)
        hook.learn(h, gradient(h))
    fresh = [5 + normal(*shape, seed=1000 + index) for index in range(8)]
    predicted, true = [array(hook.predict(h)) for h in fresh], list(map(gradient, fresh))
    assert cosine(predicted, true) > 0.85
    assert 0.6 < np.linalg.norm(predicted) / np.linalg.norm(true) < 1.4


def test_flatten_trains_an_image_as_the_default_does_the_same_values_in_a_vector(tmp_path):
    def trained(shape, **options):
        keras.utils.set_random_seed(0)
        stack = [layers.Dense(12, "tanh"), layers.Reshape(shape, name="site"), layers.Flatten()]
        net = keras.Sequential([keras.Input((3,)), *stack, layers.Dense(3)])
        optimizer = keras.optimizers.SGD(0.01)  # Adam would hide a wrong scale.
        hook = kx.SyntheticGradient(None, optimizer, conditional=True, at="site", **options)
        model = compiled(hook, net=net)
        train(model, BATCHES)
        return model

    image = trained((2, 3, 2), flatten=True)
    assert_close(image.get_weights(), trained((12,)).get_weights())
    assert_resumes(image, BATCHES[:4], tmp_path)


def fit_noise(hook, y):
    """Six epochs of 50 steps in three calls, on a model that stands still."""
    model = compiled(hook, net=mlp(4, 2), optimizer=keras.optimizers.SGD(0.0), loss="mse")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            model.fit(normal(len(y), 3), y, batch_size=32, epochs=2, **FIT)
    return [str(found.message) for found in caught if "cosine" in str(found.message)]


def test_predictions_that_stay_unaligned_get_one_warning_with_the_remedy():
    unforeseeable = 100 * normal(1600, 2, seed=1)
    [message] = fit_noise(kx.SyntheticGradient(at="d1", name="sg"), unforeseeable)
    assert re.search(r"'sg' at 'd1'.* 200 steps.*learning rate.*`conditional=True`", message)
    assert "flatten" not in message


@pytest.mark.parametrize("options", [{"conditional": True}, {"mix": 1}], ids=["aligned", "unused"])
def test_predictions_that_are_aligned_or_unused_get_no_warning(options):
    assert not fit_noise(kx.SyntheticGradient(at="d1", **options), 100 * normal(1600, 2, seed=1))


CLASSES = np.arange(24) % 3


@pytest.mark.parametrize(
    "y", [40 * CLASSES, np.eye(3)[CLASSES], CLASSES - 0.5], ids=["index", "one-hot", "value"]
)
def test_a_conditional_synthesizer_learns_a_gradient_that_only_the_label_tells(y):
    hook, h, gradient = kx.SyntheticGradient(conditional=True), normal(1, 2), normal(3, 2)[CLASSES]
    h = np.repeat(h, 24, axis=0)
    for _ in range(60):
        logs = hook.learn(h, gradient, y)
    assert cosine(hook.predict(h, y), gradient) > 0.95 and array(logs["cosine"]) > 0.95


def test_a_synthesizer_with_two_inputs_gets_the_labels_as_they_are():
    h, y = keras.Input((2,)), keras.Input((), dtype="int32")
    table = layers.Embedding(3, 2)
    hook = kx.SyntheticGradient(keras.Model([h, y], h * table(y)), conditional=True)
    x, labels = normal(3, 2), np.int32([2, 0, 2])
    before = array(table.embeddings).copy()
    assert_close(hook.predict(x, labels), x * before[labels] / 3)
    hook.learn(x, x, labels)
    assert (array(table.embeddings) != before).any(axis=1).tolist() == [True, False, True]


def test_a_site_with_several_tensors_and_a_mask_gets_no_gradient_in_the_padding():
    tokens = keras.Input((None,), dtype="int32")
    pair = [layers.Embedding(5, 3, mask_zero=masks)(tokens) for masks in (True, False)]
    net = keras.Model(tokens, layers.Dense(3)(layers.Add(name="join")(pair)))
    site = kx.input_of("join")
    model = compiled(kx.SyntheticGradient(at=site, conditional=True), net=net, run_eagerly=EAGER)
    x, y = np.int32([[1, 2, 0], [3, 0, 0]]), np.int32([[0, 1, 2], [2, 1, 0]])
    model.train_on_batch(x, y)
    masked, unmasked = map(array, model.gradients(x, y, at=site).at[site])
    assert (masked.any(axis=-1) == (x > 0)).all() and unmasked.all()


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: kx.SyntheticGradient(mix=1.5), ValueError, "`mix`.* from 0 to 1, but is 1.5"),
        (lambda: kx.SyntheticGradient(mix=-0.1), ValueError, "`mix`"),
        (lambda: kx.SyntheticGradient(mlp(4), flatten=True), ValueError, "`flatten=True`.*'net'"),
        (
            lambda: compiled(
                kx.SyntheticGradient(flatten=True),
                net=keras.Sequential([keras.Input((None, 3)), layers.Dense(2)]),
            ),
            ValueError,
            r"`flatten=True`.*\(None, None, 2\)",
        ),
        (lambda: kx.SyntheticGradient(ops.tanh), TypeError, "must be a Keras model"),
        (
            lambda: compiled(kx.SyntheticGradient(keras.Sequential([layers.Dense(1)]), at="d1")),
            ValueError,
            r"'d1'.*\(None, 1\).*\(None, 4\)",
        ),
        (
            lambda: compiled(kx.SyntheticGradient(mlp(4, inputs=9), at="d1")),
            ValueError,
            r"inputs of shape \(None, 4\)",
        ),
        (lambda: compiled(conditional(), loss=None).fit(X, **FIT), ValueError, "needs labels"),
        (lambda: kx.SyntheticGradient(conditional=True).predict(X), ValueError, "needs labels"),
        (lambda: kx.SyntheticGradient().learn(X, X[:1]), ValueError, r"\(1, 3\).*\(6, 3\)"),
        (
            lambda: compiled(kx.SyntheticGradient(at=["d1", "d2"])).hooks[0].predict(X),
            ValueError,
            "Name one of them",
        ),
    ],
)
def test_bad_input_gets_a_clear_error(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_a_gradient_that_is_not_finite_teaches_nothing():
    hook = kx.SyntheticGradient()
    hook.learn(X, X)
    before = hook.get_weights()
    with pytest.raises(ValueError, match=r"given to `learn`.*not finite"):
        hook.learn(X, X * np.nan)
    keras.config.set_dtype_policy("mixed_float16")
    hook.learn(X, X * np.inf)
    assert_close(hook.get_weights(), before, 0)


def test_a_hook_without_an_arriving_gradient_supplies_its_prediction_and_learns_nothing():
    hook = kx.SyntheticGradient()
    lower = compiled(hook, net=mlp(2), loss=None)
    hook.learn(normal(6, 2), normal(6, 2, seed=1))
    learned, run = hook.get_weights(), lower.record(X)
    grads, predicted = run.backward(), array(hook.predict(run.output))
    assert predicted.any()
    assert_close(grads.weights, [X.T @ predicted, predicted.sum(0)])
    before = state_of(lower)
    lower.apply_gradients(grads)
    assert_close(hook.get_weights(), learned, 0)
    assert (state_of(lower)[0] != before[0]).any()
