"""A loss whose derivative ignores the gradient that it is given."""

import keras
import pytest
from keras import layers, ops

import keras_extgrad as kx
from tests.oracles import after_steps, assert_close, mlp, normal, seeded

X, Y = normal(8, 3), normal(8, 1, seed=1)


def squared_error(ignores):
    def loss(y, output):
        @ops.custom_gradient
        def of(error):
            def derivative(*args, upstream=None):
                upstream = args[0] if upstream is None else upstream
                return (
                    2
                    * error
                    / ops.cast(ops.size(error), error.dtype)
                    * (1 if ignores else upstream)
                )

            return ops.mean(error**2), derivative

        return of(output - y)

    return loss


class Penalized(layers.Layer):
    def __init__(self, ignores):
        super().__init__()
        self.ignores = ignores

    def call(self, x):
        self.add_loss(squared_error(self.ignores)(0, x))
        return x


def in_parts(loss, **mode):
    return after_steps(kx.ExtGradModel(mlp(4, 1), micro_batches=2), X, Y, loss=loss, **mode)


def scaled(loss):
    optimizer = keras.optimizers.SGD(0.1, loss_scale_factor=8.0)
    return after_steps(kx.ExtGradModel(mlp(4, 1)), X, Y, loss=loss, optimizer=optimizer)


def whole(loss):
    return after_steps(kx.ExtGradModel(mlp(4, 1)), X, Y, loss=loss)


@pytest.mark.parametrize(("train", "ignores"), [(in_parts, True), (scaled, False), (whole, True)])
def test_a_derivative_of_ones_own_trains_where_it_is_right(train, ignores):
    assert_close(train(squared_error(ignores)), after_steps(mlp(4, 1), X, Y))


def test_it_is_refused_in_plain_accumulation_before_any_update(mode):
    model = kx.ExtGradModel(mlp(4, 1), micro_batches=2, whole_batch=False)
    model.compile("sgd", squared_error(True), **mode)
    with pytest.raises(ValueError, match="ignores its upstream gradient"):
        model.fit(X, Y, verbose=0)
    assert_close(model.weights, mlp(4, 1).weights, 0)


def combined(loss):
    net = mlp(4, 1)
    model = kx.ExtGradModel(net.inputs, net.outputs * 2, hooks=kx.UPGrad())
    return after_steps(model, [X], [Y, Y], loss=["mse", loss])


@pytest.mark.parametrize(
    "use",
    [scaled, combined, lambda loss: kx.ExtGradModel(mlp(4, 1)).gradient_norms(X, Y, loss=loss)],
)
def test_it_is_refused_wherever_else_the_loss_is_scaled_or_split(use):
    with pytest.raises(ValueError, match="ignores its upstream gradient"):
        use(squared_error(True))


def test_the_same_holds_for_a_loss_that_a_layer_adds():
    def net(ignores):
        return keras.Sequential(
            [keras.Input((3,)), layers.Dense(4), Penalized(ignores), layers.Dense(1)]
        )

    found = after_steps(kx.ExtGradModel(seeded(net, False), micro_batches=2), X, Y)
    assert_close(found, after_steps(seeded(net, False), X, Y))
    with pytest.raises(ValueError, match="ignores its upstream gradient"):
        after_steps(kx.ExtGradModel(net(True), micro_batches=2), X, Y)
