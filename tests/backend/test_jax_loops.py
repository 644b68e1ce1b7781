"""Results of JAX's control flow that no gradient reaches, against stock Keras and closed forms."""

import keras
import numpy as np
import pytest
from keras import ops

import keras_extgrad as kx
from tests import native
from tests.oracles import assert_close
from tests.support import BACKEND

pytestmark = pytest.mark.skipif(BACKEND != "jax", reason="It is about JAX's transposition.")

X = np.array([[0, 0], [1, 2]], "float32")


def size(x):
    """Its derivative in the first row of `X` is not finite."""
    return ops.sqrt(ops.square(x))


def stacked(x, rates):
    state, sizes = ops.scan(lambda state, rate: (state * rate, size(state * rate)), x, rates)
    return state, sizes[-1]


def carried(x, rates):
    def step(carry, rate):
        return (carry[0] * rate, carry[1] + size(carry[0] * rate)), None

    return native.jax.lax.scan(step, (x, x), rates)[0]


def whole_loop(x, rates):
    return x * rates[0], native.jax.lax.scan(lambda s, rate: (size(s * rate), None), x, rates)[0]


def nested(x, rates):
    state, sizes = native.jax.lax.scan(lambda state, rate: stacked(state, rate * rates), x, rates)
    return state, sizes[-1]


def in_cond(x, rates):
    return ops.cond(rates[0] > 0, lambda: stacked(x, rates), lambda: (x, x))


def in_remat(x, rates):
    return native.jax.checkpoint(lambda *args: stacked(*args))(x, rates)


def counted(x, rates):
    return ops.fori_loop(0, 3, lambda i, s: (s[0] * rates[i], size(s[0] * rates[i])), (x, x))


def in_while_loop(x, rates):
    """A `while_loop` has no reverse-mode derivative, and needs none here."""
    _, last = ops.while_loop(lambda i, s: i < 3, lambda i, s: (i + 1, s * rates[i]), (0, x))
    return x * rates[0], last


def own_derivative(x, rates):
    @ops.custom_gradient
    def root(x):
        return ops.sqrt(x), lambda *args, upstream=None: args[-1] / (2 * ops.sqrt(x))

    return x * rates[0], root(x * rates[1])


def with_ref(x, rates):
    total = native.jax.new_ref(ops.zeros_like(x))

    def add(carry, rate):
        total[...] += x * rate**2
        return carry, size(x * rate)

    sizes = native.jax.lax.scan(add, None, rates)[1]
    return total[...], sizes[-1]


class Rates(keras.Layer):
    def __init__(self, function):
        super().__init__()
        self.function, self.rates = function, self.add_weight((3,), "ones")

    def call(self, x):
        return self.function(x, ops.convert_to_tensor(self.rates))

    def compute_output_shape(self, shape):
        return shape, shape


@pytest.mark.parametrize(
    "function",
    [
        *(stacked, carried, whole_loop, nested, in_cond, in_remat, counted, in_while_loop),
        *(own_derivative, with_ref),
    ],
)
def test_an_output_without_a_loss_leaves_the_step_as_in_stock_keras(function):
    def trained(make):
        inputs = keras.Input((2,))
        model = make(inputs, dict(zip("ab", Rates(function)(inputs), strict=True)))
        model.compile("sgd", {"a": "mse", "b": None})
        model.train_on_batch(X, {"a": 2 * X, "b": X})
        return model.get_weights()

    assert_close(trained(kx.ExtGradModel), trained(keras.Model))


def test_a_loop_that_only_writes_to_a_ref_keeps_its_gradient_in_plain_jax():
    assert kx.ExtGradModel  # The package loads on first use.
    rates = np.array([1, 2, 3], "float32")

    def sum_of_squares(rates):
        total = native.jax.new_ref(ops.zeros(()))

        def add(carry, rate):
            total[...] += rate**2
            return carry, None

        native.jax.lax.scan(add, None, rates)
        return total[...]

    assert_close(native.jax.grad(sum_of_squares)(rates), 2 * rates)
