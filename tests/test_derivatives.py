import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_extgrad as kx
from tests.oracles import after_steps, assert_close, mlp, normal, seeded, stock_gradients

X = normal(4, 3)


def test_vjp_gives_the_gradients_of_inputs_and_weights_and_holds_back_assignments():
    dense, calls = layers.Dense(2), keras.Variable(0.0, trainable=False)
    dense.build((None, 3))

    def function(x):
        calls.assign_add(1.0)
        return dense(x)

    run, seed = kx.vjp(function, X, weights=dense.weights), normal(4, 2, seed=1)
    kernel, bias = dense.get_weights()
    assert_close(run.output, X @ kernel + bias)
    assert_close(run.backward(seed), [seed @ kernel.T, X.T @ seed, seed.sum(0)])
    [(variable, value)] = run.updates
    assert variable is calls
    assert_close([calls, value], [np.float32(0), np.float32(1)])


def test_a_hook_can_supply_the_gradient_of_a_loss_that_it_differentiates_itself():
    def of_own_loss(output, ctx):
        run = kx.vjp(lambda output: ops.mean(ops.square(output - ctx.y)), output)
        return run.backward(1.0)[0][0]

    net, y = mlp(4, 2), normal(4, 2, seed=1)
    model = kx.ExtGradModel(net, hooks=kx.Supply(of_own_loss))
    assert_close(stock_gradients(model, X, y, loss=None), stock_gradients(net, X, y), 1e-4)


def test_a_function_that_ignores_its_input_gives_it_no_gradient():
    run = kx.vjp(lambda x: ops.stop_gradient(x) + 1, X)
    assert run.backward(X) == ((None,), [])


def test_grad_has_the_signature_of_keras_and_nests_to_any_order():
    x = np.array([1.0, 2.0])
    assert_close(kx.grad(kx.grad(kx.grad(lambda x: x**4)))(x), 24 * x)

    def f(a, nested, unused, *, power):
        return a**power * nested["b"]

    found = kx.grad(f, (0, 1, -1))(x, {"b": [3.0, 4.0], "n": np.arange(2)}, 1.0, power=2)
    assert_close(found, (2 * x * [3, 4], {"b": x**2, "n": None}, 0.0))
    assert_close(
        ops.jvp(kx.grad(ops.sin), (ops.array(x, "float32"),), (ops.ones(2),))[1], -np.sin(x)
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kx.grad(ops.sin, 1)(1.0), "`argnums` is 1, but the function got 1"),
        (lambda: kx.grad(ops.sin)(np.arange(2)), "only floating-point"),
        (lambda: kx.grad(lambda x: [x, x])(1.0), "one real tensor, but got a list of 2"),
    ],
)
def test_grad_refuses_what_has_no_gradient(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_statistics_and_penalties_inside_grad_count(mode):
    class Slope(kx.ExtGradModel):
        def call(self, x, training=None):
            return 0 * kx.grad(self.wrapped)(x, training=training)

    class Plain(kx.ExtGradModel):
        def call(self, x, training=None):
            return 0 * self.wrapped(x, training=training)

    def make():
        stack = [
            keras.layers.Dense(3, activity_regularizer="l2"),
            keras.layers.BatchNormalization(),
        ]
        return keras.Sequential([keras.Input((3,)), *stack])

    x = normal(4, 3)
    assert_close(*(after_steps(kind(seeded(make)), x, x, **mode) for kind in (Slope, Plain)))
