"""The ways to drive a step with the package."""

import numpy as np
from keras import ops, tree

import keras_extgrad as kx
from tests import native
from tests.reference.cases import BY_HAND, ROWS
from tests.reference.network import compile_for, mode_of
from tests.support import BACKEND


def train(case, net, hooks):
    if case.driver.startswith("attached"):
        compile_for(case, net)
        with kx.attach(net, hooks):
            (fit if case.driver == "attached_fit" else own_loop)(case, net)
        return

    class Stepping(kx.ExtGradModel):
        def fit_step(self, x, y, sample_weight):
            self.apply_gradients(by_hand(case.driver, self, (x, y, sample_weight)))
            return {}

    cls = Stepping if case.in_fit_step else kx.ExtGradModel
    model = cls(net, hooks=hooks, micro_batches=case.micro_batches)
    compile_for(case, model)
    if case.driver == "micro_batches":
        for batch in case.batches():
            model.train_on_batch(*batch)
    elif case.driver in BY_HAND and not case.in_fit_step:
        for batch in case.batches():
            model.apply_gradients(by_hand(case.driver, model, batch))
    else:
        fit(case, model)


def fit(case, model):
    x, y, weights = tree.map_structure(join, *case.batches())
    model.fit(x, y, sample_weight=weights, batch_size=ROWS, shuffle=False, verbose=0)


def join(*arrays):
    return None if arrays[0] is None else np.concatenate(arrays)


def by_hand(driver, model, batch):
    """What a step gives to `apply_gradients`."""
    match driver:
        case "record" | "recompute":
            return model.record(*batch, recompute=driver == "recompute").backward()
        case "mean_of_chunks":
            return sum(model.gradients(*half) for half in halves(batch)) / 2
        case "sum_of_chunks":
            first, second = (model.record(*half) for half in halves(batch))
            return first.backward(regularize=False) + second.backward()
    grads = model.gradients(*batch)
    if driver == "edited":
        return grads.replace(weights=[0.5 * g for g in grads.weights])
    return list(grads.weights) if driver == "list" else grads


def halves(batch):
    def take(rows):
        return tree.map_structure(lambda x: None if x is None else x[rows], batch)

    return take(slice(ROWS // 2)), take(slice(ROWS // 2, ROWS))


def own_loop(case, net):
    optimizer, weights = net.optimizer, net.trainable_weights
    optimizer.build(weights)

    def step(x, y, sample_weight):
        def loss():
            output = net(x, training=True)
            return optimizer.scale_loss(net.compute_loss(x, y, output, sample_weight))

        optimizer.apply(native.gradients(loss, weights), weights)

    if BACKEND == "tensorflow":  # Under `jax.jit`, the step could not assign its variables.
        step = native.compiled(step, **mode_of(case))
    for batch in case.batches():
        step(*tree.map_structure(lambda x: None if x is None else ops.convert_to_tensor(x), batch))
