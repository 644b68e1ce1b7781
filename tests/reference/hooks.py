"""A case's hooks, as users write them, and the random numbers that the reference cannot guess."""

import keras
import numpy as np
from keras import layers, ops, tree

import keras_extgrad as kx
from tests.oracles import array
from tests.reference.cases import ROWS, WIDTH


class Centre(kx.GradientHook):
    def __init__(self, start, **kwargs):
        super().__init__(**kwargs)
        self.start = keras.initializers.Constant(start)

    def build(self, shapes):
        self.mean = self.add_weight(shape=(WIDTH,), initializer=self.start, name="mean")

    def on_gradient(self, grad, ctx):
        ctx.accumulate("mean", ops.sum(grad, axis=0) / ctx.batch_size)
        return grad - self.mean

    def on_update(self, totals, ctx):
        if totals:
            self.mean.assign(0.5 * self.mean + totals["mean"])


class Penalty(kx.GradientHook):
    def project(self, activation):
        return activation

    def on_activation(self, activation, ctx):
        self.add_loss(0.3 * ops.mean(ops.square(self.project(activation) - 0.5)))


class OwnHead(Penalty):
    def __init__(self, start, **kwargs):
        super().__init__(**kwargs)
        self.head = projection(start)

    def build(self, shapes):
        self.head.build((None, WIDTH))

    def project(self, activation):
        return self.head(activation)


class Taught(Penalty):
    def __init__(self, teacher, **kwargs):
        super().__init__(**kwargs)
        self.teacher = teacher

    def project(self, activation):
        return self.teacher(activation)


class BorrowedHead(Penalty):
    def __init__(self, layer, **kwargs):
        super().__init__(**kwargs)
        self.layer = layer

    def project(self, activation):
        return ops.matmul(activation, self.layer.kernel)


class Shortened(kx.GradientHook):
    def on_weight_gradients(self, grads, weights, ctx):
        norm = ops.sqrt(sum(ops.sum(ops.square(g)) for g in grads))
        return [g / (0.5 + norm) + 0.05 * w for g, w in zip(grads, weights, strict=True)]


class Evened(kx.GradientHook):
    def on_example_norms(self, norms, ctx):
        return 1 / (0.5 + norms)


class UnitLength(kx.CombineLosses):
    def factors(self, gramian, ctx):
        ranks = ops.arange(1, gramian.shape[0] + 1, dtype="float32")
        return 0.2 * ranks * ops.rsqrt(ops.diagonal(gramian) + 0.01)


def projection(kernel):
    initializer = keras.initializers.Constant(kernel)
    return layers.Dense(WIDTH, use_bias=False, kernel_initializer=initializer)


def squash(tanh):
    return lambda grad, ctx: tree.map_structure(lambda g: 0.05 * tanh(20 * g + 0.3), grad)


def cosine(factor):
    return lambda output, ctx: tree.map_structure(lambda h: factor * ops.cos(h), output)


def labelled_cosine(output, ctx):
    return tree.map_structure(lambda h: ops.cos(h) * ctx.y["a"][:, :1], output)


def make_hook(case, index, net):
    kind, sites = case.hooks[index]
    at = [kx.input_of(site[1:]) if site.startswith("<") else site for site in sites] or None
    common = {"at": at, "name": f"hook{index}"}
    initial = case.initial_weights()
    start = initial.get(f"hook{index}/kernel", initial.get(f"hook{index}/mean"))
    return {
        "scale": lambda: kx.Scale(0.4, **common),
        "schedule": lambda: kx.Scale(lambda step: 0.5 + 0.5 * ops.cast(step, "float32"), **common),
        "reverse": lambda: kx.Reverse(0.7, **common),
        "stop": lambda: kx.Stop(**common),
        "lambda": lambda: kx.Lambda(squash(ops.tanh), **common),
        "host_lambda": lambda: kx.Lambda(squash(np.tanh), host=True, **common),
        "monitor": lambda: kx.Monitor(**common),
        "clip_norm": lambda: kx.Clip(norm=0.05, **common),
        "clip_value": lambda: kx.Clip(value=0.01, **common),
        "clip_row_norm": lambda: kx.Clip(norm=0.3, per_example=True, **common),
        "clip_row_value": lambda: kx.Clip(value=0.1, per_example=True, **common),
        "supply": lambda: kx.Supply(cosine(0.05), **common),
        "supply_add": lambda: kx.Supply(cosine(0.05), mode="add", **common),
        "supply_rows": lambda: kx.Supply(cosine(1.0), per_example=True, **common),
        "supply_labels": lambda: kx.Supply(labelled_cosine, mode="add", per_example=True, **common),
        "noise": lambda: kx.Noise(0.03, seed=index, **common),
        "feedback": lambda: kx.DirectFeedback(seed=index, **common),
        "centre": lambda: Centre(start, **common),
        "penalty": lambda: Penalty(**common),
        "own_head": lambda: OwnHead(start, **common),
        "teacher": lambda: Taught(
            keras.Sequential([keras.Input((WIDTH,)), projection(start)]), **common
        ),
        "borrowed_head": lambda: BorrowedHead(net.get_layer("stem"), **common),
        "weight_gradients": lambda: Shortened(**common),
        "example_norms": lambda: Evened(**common),
        "upgrad": lambda: kx.UPGrad(**common),
        "mgda": lambda: kx.MGDA(**common),
        "pcgrad": lambda: kx.PCGrad(**common),
        "unit_length": lambda: UnitLength(**common),
    }[kind]()


def state_of(hooks):
    """The hooks' variables, by the names that the case gives them."""
    found = {}
    for hook in hooks:
        if isinstance(hook, Centre) and hook.built:
            found[f"{hook.name}/mean"] = hook.mean
        elif isinstance(hook, OwnHead) and hook.built:
            found[f"{hook.name}/kernel"] = hook.head.kernel
        elif isinstance(hook, Taught):
            found[f"{hook.name}/kernel"] = hook.teacher.weights[0]
    return found


def draws_of(case, hooks):
    draws = {}
    for index, (kind, sites) in enumerate(case.hooks):
        if kind == "noise":
            draws[index] = noise_of(case, index, *sites)
        if kind == "feedback":
            matrices = iter(hooks[index].matrices)
            draws[index] = {site: [array(next(matrices)) for _ in case.heads] for site in sites}
    return draws


def noise_of(case, seed, site):
    """The noise of each step and call, from a model in which no other gradient flows."""
    inputs = [keras.Input((WIDTH,)) for call in case.calls if call.layer == site]
    layer = layers.Identity(name=site)
    output = layers.Dense(1)(layers.concatenate([layer(x) for x in inputs]))
    model = kx.ExtGradModel(inputs, output, hooks=[kx.Stop(at=site), kx.Noise(1.0, seed, at=site)])
    model.compile("sgd", "mse", run_eagerly=True)
    rows = ROWS // 2 if case.driver.endswith("chunks") else ROWS
    x, y = [np.zeros((rows, WIDTH), "float32") for _ in inputs], np.zeros((rows, 1), "float32")
    steps = []
    for _ in range(case.steps):
        grads = model.gradients(x if len(x) > 1 else x[0], y)
        steps.append([array(g).astype("float64") for g in tree.flatten(grads.inputs)])
        model.apply_gradients(grads)
    return steps
