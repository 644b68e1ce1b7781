"""What synthetic gradients are for: updates that do not wait for the true gradient."""

import keras
import numpy as np
from keras import layers, ops

import keras_extgrad as kx
from tests.hooks.training import FIT, assert_resumes
from tests.oracles import mlp, normal


def test_a_lower_model_learns_from_true_gradients_that_come_late_and_only_now_and_then():
    x = normal(64, 8)
    y = x[:, :2] - x[:, 2:4]
    lower, upper = kx.ExtGradModel(mlp(2, inputs=8)), kx.ExtGradModel(mlp(2, inputs=2))
    upper.set_weights([np.eye(2), np.zeros(2)])
    lower.compile(keras.optimizers.SGD(0.05))
    upper.compile(loss="mse")
    hook, waiting, losses = kx.SyntheticGradient(conditional=True), None, []
    for step in range(80):
        run = lower.record(x)
        lower.apply_gradients(run.backward(hook.predict(run.output, y)))
        if step % 2 == 0:
            waiting = run.output
        else:
            grads = upper.gradients(waiting, y)
            hook.learn(waiting, grads.inputs, y)
            losses.append(float(grads.loss))
    assert losses[-1] < losses[0] / 10


@keras.saving.register_keras_serializable("tests")
class Truncated(kx.ExtGradModel):
    """Recalls the first of its inputs at the end, with gradients cut after every `length` steps."""

    def __init__(self, length, synthetic, **kwargs):
        super().__init__(**kwargs)
        self.length, self.synthetic = length, synthetic
        self.cell, self.head = layers.Dense(8, "tanh"), layers.Dense(1)
        self.boundary = kx.SyntheticGradient(conditional=True)

    def call(self, inputs):
        chunk, state = inputs
        for time in range(self.length):
            state = self.cell(ops.concatenate([chunk[:, time], state], axis=-1))
        return self.head(state), state

    def fit_step(self, x, y, sample_weight):
        sequence, state = x
        first = self.record((sequence[:, : self.length], state))
        boundary = first.output[1]
        future = self.boundary.predict(boundary, y) * self.synthetic
        self.apply_gradients(first.backward((None, future)))

        second = self.record((sequence[:, self.length :], boundary))
        error = second.output[0] - y
        grads = second.backward((2 * error / ops.cast(ops.shape(y)[0], "float32"), None))
        self.apply_gradients(grads)
        self.boundary.learn(boundary, grads.inputs[1], y)
        return {"error": ops.mean(error**2)}


def recall(rows):
    """One channel holds the value to recall, among many that distract, all at the first step."""
    sequence = np.zeros((rows, 4, 32), "float32")
    sequence[:, 0] = normal(rows, 32)
    return (sequence, np.zeros((rows, 8), "float32")), sequence[:, 0, :1].copy()


def truncated(synthetic):
    keras.utils.set_random_seed(0)
    model = Truncated(2, synthetic)
    model.compile(keras.optimizers.Adam(0.01))
    return model


def test_a_synthetic_gradient_carries_a_dependency_across_the_truncation():
    x, y = recall(64 * 120)
    errors = {}
    for synthetic in (0.0, 1.0):
        history = truncated(synthetic).fit(x, y, batch_size=64, **FIT).history
        errors[synthetic] = history["error"][-1]
    assert errors[0.0] > 0.5 and errors[1.0] < 0.2, errors


def test_a_hook_that_is_only_an_attribute_of_its_model_resumes_too(tmp_path):
    x, y = recall(4)
    assert_resumes(truncated(1.0), [(x, y)] * 4, tmp_path)
