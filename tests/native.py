"""Training loops in each backend's own autodiff, as users write them."""

import keras
from keras import ops

from tests.support import BACKEND

if BACKEND == "tensorflow":
    import tensorflow as tf
elif BACKEND == "jax":
    import jax
else:
    import torch


def compiled(function, run_eagerly=False, jit_compile=False):
    """`function` in one of the suite's modes."""
    if run_eagerly or BACKEND == "torch":
        return function
    return jax.jit(function) if BACKEND == "jax" else tf.function(function, jit_compile=jit_compile)


def replicas():
    """The scope of two replicas in this process."""
    if BACKEND == "jax":
        return keras.distribution.DataParallel(
            devices=keras.distribution.list_devices()[:2]
        ).scope()
    # The default, collectives, allows only one strategy in a process.
    reduction = tf.distribute.ReductionToOneDevice()
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"], reduction).scope()


def gradients(loss, weights):
    """Those of `loss()`, by a tape, `backward` or `jax.grad`."""
    if BACKEND == "tensorflow":
        with tf.GradientTape() as tape:
            value = loss()
        return tape.gradient(value, weights, unconnected_gradients="zero")
    if BACKEND == "torch":
        for weight in weights:
            weight.value.grad = None
        loss().backward()
        return [ops.zeros(w.shape) if w.value.grad is None else w.value.grad for w in weights]

    def pure(values):
        with keras.StatelessScope(zip(weights, values, strict=True), collect_losses=True):
            return loss()

    return jax.grad(pure)([weight.value for weight in weights])


def slope(function, x):
    """The gradient of `function`'s sum at each row of `x`, which a loss can train through."""
    if BACKEND == "tensorflow":
        with tf.GradientTape() as tape:
            tape.watch(x)
            output = function(x)
        return tape.gradient(output, x)
    if BACKEND == "jax":
        return jax.vmap(jax.grad(lambda row: function(row[None]).sum()))(x)
    with torch.enable_grad():
        x = x.clone().requires_grad_()
        total = function(x).sum()
        return torch.autograd.grad(total, x, create_graph=True, materialize_grads=True)[0]


def loop(net, optimizer, loss, steps=2, **mode):
    """Trains `net` on `loss(forward)`, where `forward` stands for `net` in training mode."""
    optimizer.build(net.trainable_variables)
    if BACKEND == "jax":
        return _stateless_loop(net, optimizer, loss, steps, mode)

    def step():
        def scaled():
            return optimizer.scale_loss(loss(lambda x: net(x, training=True)))

        found = gradients(scaled, net.trainable_weights)
        optimizer.apply(found, net.trainable_weights)

    step = compiled(step, **mode)
    for _ in range(steps):
        step()


def _stateless_loop(net, optimizer, loss, steps, mode):
    def step(weights, fixed, slots):
        def scaled(weights):
            value = loss(lambda x: net.stateless_call(weights, fixed, x, training=True)[0])
            with keras.StatelessScope(zip(optimizer.variables, slots, strict=True)):
                return optimizer.scale_loss(value)

        return optimizer.stateless_apply(slots, jax.grad(scaled)(weights), weights)

    step, groups = compiled(step, **mode), (net.trainable_variables, optimizer.variables)
    fixed = [variable.value for variable in net.non_trainable_variables]
    for _ in range(steps):
        weights, slots = ([variable.value for variable in group] for group in groups)
        for group, values in zip(groups, step(weights, fixed, slots), strict=True):
            list(map(keras.Variable.assign, group, values))


class OwnStep(keras.Model):
    """A model whose `train_step` takes the gradient of each of its `losses_of(x)` by itself.

    That yields `(loss function, weights, optimizer)`. The last loss is logged.
    """

    if BACKEND != "jax":

        def train_step(self, data):
            for loss, weights, optimizer in self.losses_of(data):
                optimizer.apply(gradients(loss, weights), weights)
            return {"size": ops.sum(ops.abs(weights[0]))}

    else:

        def train_step(self, state, data):
            groups = (
                *(self.trainable_variables, self.non_trainable_variables),
                *(self.optimizer.variables, self.metrics_variables),
            )
            pairs = (zip(*pair, strict=True) for pair in zip(groups, state, strict=True))
            now = {id(v): (v, value) for pair in pairs for v, value in pair}
            for loss, weights, optimizer in self.losses_of(data):

                def pure(values, loss=loss, weights=weights):
                    with keras.StatelessScope([*now.values(), *zip(weights, values, strict=True)]):
                        return loss()

                values, slots = ([now[id(v)][1] for v in g] for g in (weights, optimizer.variables))
                values, slots = optimizer.stateless_apply(slots, jax.grad(pure)(values), values)
                changed = zip([*weights, *optimizer.variables], [*values, *slots], strict=True)
                now.update({id(v): (v, value) for v, value in changed})
            state = tuple([now[id(v)][1] for v in group] for group in groups)
            return {"size": ops.sum(ops.abs(values[0]))}, state
