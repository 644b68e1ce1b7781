"""A case's model, losses and optimizer in Keras."""

import keras
from keras import layers, ops

from tests.reference.cases import HEADS, MOMENTUM, RATE, WIDTH
from tests.support import BACKEND


class Gate(layers.Layer):
    def __init__(self, adds_loss, **kwargs):
        super().__init__(**kwargs)
        self.adds_loss = adds_loss

    def build(self, shape):
        self.kernel = self.add_weight((WIDTH, WIDTH), name="kernel")
        self.bias = self.add_weight((WIDTH,), name="bias")

    def call(self, x):
        output = x * ops.sigmoid(ops.matmul(x, self.kernel) + self.bias)
        if self.adds_loss:
            self.add_loss(0.2 * ops.mean(ops.square(output)))
        return output

    def compute_output_shape(self, shape):
        return shape


class Averaging(keras.Model):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        return super().compute_loss(x, y, y_pred, sample_weight, training) / len(y_pred)


class WithTerm(keras.Model):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        loss = super().compute_loss(x, y, y_pred, sample_weight, training)
        return loss + 0.3 * ops.mean(ops.square(y_pred["a"]))


def make_layer(case, name):
    match case.layers[name]:
        case "batch_norm":
            return layers.BatchNormalization(momentum=0.75, name=name)
        case "gate":
            return Gate("add_loss" in case.penalties, name=name)
        case "head":
            activation = case.losses[name] if case.losses[name] in ("softmax", "sigmoid") else None
            return layers.Dense(HEADS[name], activation, name=name)
    penalties = {
        f"{kind}_regularizer": keras.regularizers.L2(strength)
        for kind, strength in {"kernel": 0.03, "activity": 0.05}.items()
        if kind in case.penalties
    }
    return layers.Dense(WIDTH, "tanh", name=name, **penalties)


def make_network(case):
    made = {name: make_layer(case, name) for name in case.layers}
    results = [keras.Input((WIDTH,))]
    for name, (first, *others) in case.calls:
        results.append(made[name](sum((results[index] for index in others), results[first])))
    outputs = dict(zip(case.heads, results[-len(case.heads) :], strict=True))
    cls = {None: keras.Model, "average": Averaging, "term": WithTerm}[case.compute_loss]
    net = cls(results[0], outputs)
    initial = case.initial_weights()
    for name, variable in variables_of(net).items():
        variable.assign(initial[name])
    return net


def variables_of(net):
    return {f"{layer.name}/{w.name}": w for layer in net.layers for w in layer.weights}


def cauchy(y, output):
    return ops.sum(ops.log1p(ops.square(output - y)), axis=1)


def make_loss(kind):
    return {
        "mse": "mse",
        "huber": keras.losses.Huber(),
        "softmax": "categorical_crossentropy",
        "sigmoid": keras.losses.BinaryCrossentropy(),
        "logits": keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        "function": cauchy,
        "sum": keras.losses.MeanSquaredError(reduction="sum"),
    }[kind]


def mode_of(case):
    """The case's mode, or the nearest one that the backend has for its hooks."""
    # On TensorFlow, XLA has no host calls, and draws other numbers from the same seed.
    has_xla = {"tensorflow": not case.has("host_lambda", "noise"), "jax": True, "torch": False}
    wants_xla = case.mode == "xla" or (case.mode == "graph" and BACKEND == "jax")
    return {"run_eagerly": case.mode == "eager", "jit_compile": wants_xla and has_xla[BACKEND]}


def compile_for(case, model):
    optimizer = keras.optimizers.SGD(
        RATE,
        MOMENTUM,
        gradient_accumulation_steps=case.accumulation,
        loss_scale_factor=case.loss_scale,
    )
    losses = {head: make_loss(kind) for head, kind in case.losses.items()}
    model.compile(optimizer, losses, loss_weights=case.loss_weights, **mode_of(case))
