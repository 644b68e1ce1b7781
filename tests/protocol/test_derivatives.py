import keras
import numpy as np
from keras import layers, ops

import keras_extgrad as kx
from tests.oracles import assert_close, mlp, normal, stock_gradients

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
