"""Attached hooks in functions that users compile, transform and loop themselves."""

import keras
import numpy as np
import pytest
from keras import ops

import keras_extgrad as kx
from tests import native
from tests.attached.test_attach import X, Y
from tests.oracles import array, assert_close, mlp
from tests.support import BACKEND

on_tensorflow = pytest.mark.skipif(BACKEND != "tensorflow", reason="It is about `tf.function`.")


def first_gradient(net, x=X, y=Y):
    def loss():
        return ops.mean(ops.square(net(x, training=True) - ops.convert_to_tensor(y)))

    return native.gradients(loss, net.trainable_weights)[0]


def test_a_compiled_function_follows_attaching_settings_pausing_and_removing():
    net, hook = mlp(4, 2), kx.Scale(0.5, at="d1")
    function = native.compiled(lambda: first_gradient(net))
    plain = array(function())
    attached = kx.attach(net, hook)
    assert_close(function(), plain / 2)
    hook.factor = 4.0
    assert_close(function(), plain * 4)
    with kx.paused():
        assert_close(function(), plain)
    assert_close(function(), plain * 4)
    attached.remove()
    assert_close(function(), plain)


@on_tensorflow
def test_a_train_step_that_is_a_tf_function_follows_too():
    import tensorflow as tf

    class Own(keras.Model):
        @tf.function
        def train_step(self, data):
            return {"size": ops.norm(first_gradient(self.body))}

    (model := Own()).body = mlp(4, 2)
    model.compile("sgd")
    plain = model.train_on_batch(X, return_dict=True)["size"]
    with kx.attach(model, kx.Scale(0.5, at="d1")):
        assert model.train_on_batch(X, return_dict=True)["size"] == pytest.approx(plain / 2)
    assert model.train_on_batch(X, return_dict=True)["size"] == pytest.approx(plain)


@on_tensorflow
def test_a_monitor_counts_gradients_that_a_compiled_loop_adds_up():
    import tensorflow as tf

    def norm(count):
        net, optimizer = mlp(4, 2), keras.optimizers.SGD(0.0)
        optimizer.build(net.trainable_weights[:1])
        x, y = tf.reshape(X, (2, 4, 3)), tf.reshape(Y, (2, 4, 2))

        @tf.function
        def step():
            total = tf.zeros((3, 4))
            for index in count(2):
                total += first_gradient(net, x[index], y[index])
            optimizer.apply([total])

        with kx.attach(net, kx.Monitor(at="d1"), optimizer=optimizer) as attached:
            step()
            step()
        return attached.logs()["monitor/d1/norm"]

    assert norm(tf.range) == pytest.approx(norm(range))


@pytest.mark.skipif(BACKEND != "jax", reason="It is about `jax.shard_map`.")
def test_a_monitor_is_at_home_in_shard_map():
    import jax

    net, spec = mlp(4, 2), jax.sharding.PartitionSpec("rows")
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), ("rows",))
    slope = jax.grad(lambda x: net(x, training=True).sum())
    with kx.attach(net, kx.Monitor(at="d2")) as attached:
        found = jax.jit(jax.shard_map(slope, mesh=mesh, in_specs=spec, out_specs=spec))(X)
    assert_close(found, slope(X))
    assert attached.logs()["monitor/d2/norm"] == pytest.approx(4)  # That of 8 by 2 ones.


def test_a_schedule_follows_another_optimizer_than_the_compiled_one():
    def trained(is_compiled):
        net, optimizer = mlp(4, 2), keras.optimizers.SGD(0.1)
        if is_compiled:
            net.compile("adam", "mse")
        hook = kx.Scale(keras.optimizers.schedules.PolynomialDecay(1.0, 2, 0.0), at="d1")
        with kx.attach(net, hook, optimizer=None if is_compiled else optimizer):
            for _ in range(3):
                optimizer.apply([first_gradient(net)], net.trainable_weights[:1])
        return net.get_weights()

    assert_close(trained(True), trained(False))


def test_a_derivative_that_leads_around_an_attached_hook_is_pointed_out():
    net = mlp(4, 2)

    def loss():
        return ops.mean(ops.square(kx.grad(lambda x: net(x, training=True))(X)))

    with kx.attach(net, kx.Stop(at="d1")), pytest.warns(UserWarning, match="by way of that"):
        native.gradients(loss, net.trainable_weights[:3])


def test_a_monitor_counts_only_the_combined_pass():
    def norm(is_attached):
        x = keras.Input((3,))
        shared = keras.layers.Dense(4, name="shared", kernel_initializer="ones")(x)
        heads = [keras.layers.Dense(2, kernel_initializer="ones")(shared) for _ in range(2)]
        hooks = [kx.PCGrad(), kx.Monitor(at="shared")]
        model = kx.ExtGradModel(x, heads, hooks=hooks[: 2 - is_attached])
        model.compile("sgd", ["mse", "mse"])
        if is_attached:
            kx.attach(model, hooks[1])
        return model.fit(X, [Y, -Y], verbose=0).history["monitor/shared/norm"][0]

    assert norm(True) == pytest.approx(norm(False), rel=1e-5)
