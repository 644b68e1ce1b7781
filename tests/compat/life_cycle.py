"""Uses the package step by step in a new process, and prints what each step has patched."""

import importlib
import json
import os
import sys
import types
import warnings

import keras
import numpy as np
from keras import layers, ops

BACKEND = keras.config.backend()
FRAMEWORKS = ("jax", "keras", "tensorflow", "torch")
# Importing these changes their own framework, which is none of the package's doing.
LAZY = {"jax": ["jax.experimental.sparse"], "torch": ["torch._dynamo", "torch.distributed.tensor"]}
RANDOM = np.random.default_rng(0)
X, Y = RANDOM.normal(size=(4, 3, 4)).astype("float32"), np.eye(2, dtype="float32")[[0, 1, 1, 0]]
X[:2, -1] = 0  # Padding, for a mask.


def is_code(value):
    kinds = classmethod, property, staticmethod, types.ModuleType, types.SimpleNamespace
    return issubclass(type(value), kinds) or callable(value)


def tables():
    """The members of each loaded module and class of the frameworks, and their registries."""
    found = {}
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in FRAMEWORKS and module is not None:
            found[name] = vars(module)
            for key, value in list(vars(module).items()):
                if issubclass(type(value), type) and vars(value).get("__module__") == name:
                    found[f"{name}.{key}"] = vars(value)
                elif issubclass(type(value), dict) and not key.startswith("__"):
                    found[f"{name}.{key}[]"] = value
    if tf_ops := sys.modules.get("tensorflow.python.framework.ops"):
        entries = tf_ops.gradient_registry._registry
        found["gradients[]"] = {kind: entry["type"] for kind, entry in entries.items()}
    return {
        name: {key: value for key, value in list(table.items()) if is_code(value)}
        for name, table in found.items()
    }


def changes(before):
    """What has been replaced, removed or added since `before`.

    A registry may gain entries for new primitives and classes, unless it is one of hooks that all
    code runs. A package gains its modules as they load.
    """
    found, now = [], tables()
    for name, old in before.items():
        new = now.get(name, {})
        found += [f"{name} {key}" for key in old if new.get(key) is not old[key]]
        if not name.endswith("[]") or "hooks" in name:
            added = [key for key in new if key not in old]
            found += [f"{name} {key}" for key in added if type(new[key]) is not types.ModuleType]
    return sorted(found)


class Rematerialized(keras.Layer):
    def build(self, shape):
        self.dense = layers.Dense(4, "tanh")
        self.dense.build(shape)

    def call(self, x):
        return keras.remat(lambda x: self.dense(x))(x)


class Attending(keras.Layer):
    def build(self, shape):
        self.parts = [layers.MultiHeadAttention(2, 2), layers.GroupQueryAttention(2, 2, 1)]
        for part in self.parts:
            part.build(shape, shape)

    def call(self, x):
        return sum(part(x, x) for part in self.parts)


def network(*first):
    keras.utils.set_random_seed(0)
    last = layers.Flatten(), layers.Dense(2, "softmax", name="last")
    return keras.Sequential([keras.Input(X.shape[1:]), *(make() for make in first), *last])


def trained(model, optimizer=None, loss="categorical_crossentropy"):
    model.compile(optimizer or keras.optimizers.Adam(0.1, weight_decay=0.1, clipnorm=1.0), loss)
    history = model.fit(X, Y, batch_size=2, shuffle=False, verbose=0).history
    return [history["loss"], *model.get_weights()]


def tensor_and_variable():
    found = [ops.convert_to_tensor(X) + keras.Variable(X[0]) * ops.convert_to_tensor(0.3)]
    if BACKEND == "torch":  # A number on the CPU goes to the variable's device, and not back.
        number = ops.convert_to_tensor(0.3).cpu()
        with keras.device("meta"):
            found.append((number * keras.Variable(X[0])).is_meta)
    return found


def own_loop():
    """Two steps in the backend's own terms, through what is patched in the backend itself."""
    if BACKEND == "jax":
        import jax

        def loss(x):
            return jax.lax.scan(lambda c, row: (ops.sin(c + row), c), x[0], x)[1].sum()

        return [jax.grad(loss)(X)]
    if BACKEND == "tensorflow":
        import tensorflow as tf

        return [tf.function(lambda x: tf.gradients(tf.sin(x * x), x)[0], autograph=False)(X)]
    import torch

    weight = torch.nn.Parameter(torch.tensor(X))
    optimizer, scaler = torch.optim.Adam([weight]), torch.amp.GradScaler("cpu")
    for _ in range(2):
        torch.autograd.backward(scaler.scale([weight.sin().sum(), weight.square().sum()]))
        scaler.step(optimizer)
        scaler.update()
    return [weight, weight.grad, scaler.get_scale()]


STOCK = {
    "softmax": lambda: trained(network(lambda: layers.Dense(4, "sigmoid"), layers.Softmax)),
    "grouped convolution": lambda: trained(network(lambda: layers.Conv1D(4, 2, groups=2))),
    "recurrent layers with a mask": lambda: trained(
        network(
            layers.Masking,
            lambda: layers.SimpleRNN(2, return_sequences=True),
            lambda: layers.Bidirectional(layers.LSTM(2)),
        )
    ),
    "attention": lambda: trained(network(Attending)),
    "remat": lambda: trained(network(Rematerialized)),
    "loss scaling": lambda: trained(
        network(), keras.optimizers.LossScaleOptimizer(keras.optimizers.Nadam())
    ),
    "tensor + variable": tensor_and_variable,
    "own loop": own_loop,
}


def stock_results():
    def bits(value):
        return np.asarray(ops.convert_to_numpy(value) if ops.is_tensor(value) else value).tobytes()

    return {name: list(map(bits, run())) for name, run in STOCK.items()}


def hooked_weights(kx):
    hooked = kx.ExtGradModel(network(), hooks=kx.Scale(0.0, at="last"))
    return [np.asarray(x).tolist() for x in trained(hooked, keras.optimizers.SGD())[1:]]


def main():
    warnings.simplefilter("ignore")
    for name in LAZY.get(BACKEND, ()):
        importlib.import_module(name)
    stock, report = stock_results(), {}
    before = tables()

    import keras_extgrad as kx

    for module in kx, kx.explain, kx.split:
        for name in module.__all__:
            getattr(module, name)
    kx.Scale(0.5), kx.Clip(norm=1.0), kx.Monitor(), kx.Noise(0.1), kx.PCGrad()
    kx.Stage(layers.Dense(2), recompute=True)
    report["changed by loading"] = changes(before)

    from keras_extgrad.compat import patches

    def note(step):
        report["made"][step] = sorted(set(patches.made()).difference(*report["made"].values()))

    report["made"] = {"loading": patches.made()}
    kx.vjp(ops.sin, X)
    note("derivative")
    kx.ExtGradModel(network())
    note("model")
    first = hooked_weights(kx)
    note("hook")
    other = network()
    handle = kx.attach(other, kx.Clip(norm=1.0, at=None))
    note("attach")
    if BACKEND != "jax":
        kx.Stage(layers.Dense(2), device="CPU:0")
    note("device")
    rectified = [
        keras.Input(X.shape[1:]),
        layers.Dense(8, "relu"),
        layers.Flatten(),
        layers.Dense(2),
    ]
    kx.explain.guided_backprop(keras.Sequential(rectified), X)
    note("guide")
    kx.gradcheck(layers.Dense(1), X[0])
    note("the rest")
    report["changed by use"] = changes(before)
    report["other results"] = [name for name, x in stock_results().items() if x != stock[name]]

    patches.undo()
    report["changed after undo"] = changes(before)
    handle.remove()
    start = [x.tolist() for x in network().get_weights()]
    report["hooks act"] = [found == start for found in (first, hooked_weights(kx))]
    print(json.dumps(report), flush=True)
    os._exit(0)  # Tearing the frameworks down takes seconds.


if __name__ == "__main__":
    main()
