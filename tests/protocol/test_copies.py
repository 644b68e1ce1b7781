"""`x *= 2` means the same on every backend, although PyTorch writes in place."""

import keras
import pytest
from keras import layers, ops

import keras_extgrad as kx
from tests.oracles import array, assert_close, mlp, normal, stock_gradients
from tests.support import supports

X, Y = normal(4, 3), normal(4, 2, seed=1)


def branches(last=layers.Identity):
    """The sum hands one and the same gradient tensor to both branches."""
    keras.utils.set_random_seed(0)
    x = keras.Input((3,))
    a, b = layers.Dense(2, name="a")(x), layers.Dense(2, name="b")(x)
    return keras.Model(x, layers.Identity()(a) + last()(b))


def halved(value):
    value *= 0.5
    return value


class Halving(kx.CustomGradientLayer):
    def forward_pass(self, x):
        return x + 0, None

    def backward_pass(self, saved, grad):
        return halved(grad)


@pytest.mark.parametrize(
    "make",
    [
        lambda: kx.ExtGradModel(branches(), hooks=kx.Lambda(lambda g, _: halved(g), at="b")),
        lambda: branches(Halving),
    ],
    ids=["hook", "layer"],
)
def test_a_gradient_changed_in_place_is_changed_for_one_branch_only(make):
    plain = stock_gradients(branches(), X, Y)
    assert_close(stock_gradients(make(), X, Y), [*plain[:2], plain[2] / 2, plain[3] / 2], 1e-4)


def test_a_hook_that_writes_to_all_that_it_is_given_and_returns_nothing_changes_nothing():
    class Scribbler(kx.GradientHook):
        factor = kx.Setting()

        def on_activation(self, activation, ctx):
            halved(activation)

        def on_gradient(self, grad, ctx):
            given = grad, ctx.activation, ctx.output, ctx.output_gradient, ctx.x, ctx.y
            for value in (*given, self.value_of("factor", ctx)):
                halved(value)
            step = ctx.step
            step += 5
            ctx.accumulate(
                "seen", total := self.value_of("factor", ctx) + ops.cast(ctx.step, "float32")
            )
            halved(total)

        def on_weight_gradients(self, grads, weights, ctx):
            list(map(halved, grads))

        def on_update(self, totals, ctx):
            ctx.log("seen", totals["seen"])

    hook = Scribbler(at="d1", name="hook")
    hook.factor = 3
    model, x, y = kx.ExtGradModel(mlp(4, 2), hooks=hook), *map(ops.array, (X.copy(), Y.copy()))
    assert_close(stock_gradients(model, x, y), stock_gradients(mlp(4, 2), X, Y), 0)
    assert_close((x, y), (X, Y), 0)
    model.reset_metrics()
    assert model.train_on_batch(x, y, return_dict=True)["hook/seen"] == 3 + 1


def test_the_callers_output_gradient_stays_as_it_is():
    model = kx.ExtGradModel(mlp(2), hooks=kx.Lambda(lambda grad, _: halved(grad)))
    gradient = ops.array(Y.copy())
    assert_close(model.record(X).backward(gradient).weights[1], Y.sum(0) / 2)
    assert_close(gradient, Y, 0)


class Residual(keras.Model):
    def __init__(self):
        super().__init__()
        self.first, self.head = mlp(3), mlp(2)

    def call(self, x):
        hidden = self.first(x)
        hidden += x
        return self.head(hidden)


def test_a_model_may_add_to_a_hooked_tensor_in_place():
    (net := Residual())(X)
    plain = stock_gradients(net, X, Y)
    model = kx.ExtGradModel(net, hooks=[kx.Scale(0.5, at=net.first), kx.Monitor()])
    assert_close(stock_gradients(model, X, Y), [plain[0] / 2, plain[1] / 2, *plain[2:]], 1e-4)


def test_a_hook_reads_such_a_tensor_as_it_was_or_is_refused():
    net = Residual()
    model = kx.ExtGradModel(net, hooks=kx.Supply(lambda hidden, _: 2 * hidden, at=net.first))
    if supports("overwritten"):
        assert_close(model.gradients(X).weights[1], 2 * array(net.first(X)).sum(0))
    else:
        with pytest.raises(ValueError, match=r"changed in place.*`x = x \+ y`"):
            model.gradients(X)


def test_an_activation_changed_in_place_and_returned_goes_on_where_nothing_counts_writes():
    import torch

    class Half(kx.GradientHook):
        def on_activation(self, activation, ctx):
            return halved(activation)

    model = kx.ExtGradModel(mlp(2), hooks=Half(at="d1"))
    with torch.inference_mode():
        assert_close(model(X), array(model.wrapped(X)) / 2)


def test_a_subclass_of_a_built_in_hook_gets_a_copy_and_the_output_gradient():
    class Adding(kx.Scale):
        def on_gradient(self, grad, ctx):
            grad += ctx.output_gradient
            return super().on_gradient(grad, ctx)

    model = kx.ExtGradModel(branches(), hooks=Adding(2.0, at="b"))
    assert_close(dict(model.record(X, at=["a", "b"]).backward(Y).at), {"a": Y, "b": 4 * Y})
