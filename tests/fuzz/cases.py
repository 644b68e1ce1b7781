"""Draws a model, its hooks and a way to train it from a seed, and builds it twice.

In the twin for stock Keras, each hook that scales a gradient is an ordinary layer.
"""

import dataclasses
import random

import keras
import numpy as np
from keras import layers, losses, ops, optimizers

import keras_extgrad as kx
from tests import unusual
from tests.oracles import ScaleGradient
from tests.support import BACKEND, OLD_KERAS, supports

WIDTH, CLASSES, WORDS = 4, 3, 7

register = keras.saving.register_keras_serializable("fuzz")
register(ScaleGradient)


@register
class Penalized(unusual.Keeping):
    def call(self, x):
        self.add_loss(0.1 * ops.mean(ops.square(x)))
        return x * 1


@register
class Gain(kx.CustomGradientLayer):
    """Takes its factor as an argument."""

    def forward_pass(self, x, factor):
        return factor * x, (x, factor)

    def backward_pass(self, saved, grad):
        x, factor = saved
        return factor * grad, ops.sum(ops.reshape(x * grad, (-1, WIDTH)), 0)


@register
class Gained(unusual.Keeping):
    def __init__(self, by_hand, **kwargs):
        super().__init__(**kwargs)
        self.by_hand, self.factor = by_hand, self.add_weight((WIDTH,), "ones")
        self.gain = Gain()
        self.gain.supports_masking = self.gain.built = True

    def call(self, x):
        return self.gain(x, self.factor) if self.by_hand else self.factor * x


@register
class Unchanged(kx.GradientHook):
    def on_activation(self, activation, ctx):
        return activation * 1

    def on_gradient(self, grad, ctx):
        return grad * 1

    def on_weight_gradients(self, grads, weights, ctx):
        return [grad * 1 for grad in grads]


@register
def one(step):
    return 1 + 0 * ops.cast(step, "float32")


@register
def cubic(y, output):
    return ops.mean(ops.abs(y - output) ** 3, -1)


def dense(*args, **kwargs):
    return layers.Dense(WIDTH, *args, **kwargs)


@dataclasses.dataclass
class Spot:
    """What a block is built from."""

    x: object
    earlier: object
    seed: int
    shared: keras.Layer
    is_stock: bool


def with_lora(spot):
    layer = dense("tanh")
    layer.build(spot.x.shape)
    layer.enable_lora(2, b_initializer="glorot_normal")
    return layer(spot.x)


def in_float8(spot):
    layer = dense("tanh")
    layer.build(spot.x.shape)
    layer.quantize("float8")
    return layer(spot.x)


def partly_unfrozen(spot):
    block = keras.Sequential([dense("tanh"), dense()])
    staged = block if spot.is_stock else kx.Stage(block, recompute=True)
    output = staged(spot.x)
    block.layers[0].trainable = False
    if not spot.is_stock:
        staged.trainable, block.layers[1].trainable = False, True
    return output


BLOCKS = {
    "dense": lambda s: dense("tanh", kernel_regularizer="l2", kernel_constraint="max_norm")(s.x),
    "shared": lambda s: s.shared(s.shared(s.x)),
    "layer norm": lambda s: layers.LayerNormalization(epsilon=0.1)(s.x),
    "add": lambda s: layers.Add()([s.x, s.earlier]),
    "multiply": lambda s: layers.Multiply()([s.x, s.earlier]),
    "penalty": lambda s: Penalized()(s.x),
    "activity": lambda s: dense(activity_regularizer=keras.regularizers.L2(0.05))(s.x),
    "nested": lambda s: keras.Sequential([dense("tanh"), Penalized(), dense()])(s.x),
    "softmax": lambda s: dense("softmax")(s.x),
    "sigmoid": lambda s: layers.Activation("sigmoid")(s.x),
    "by hand": lambda s: Gained(not s.is_stock)(s.x),
    "frozen": lambda s: dense("tanh", trainable=False)(s.x),
    "unfrozen": partly_unfrozen,
    "lora": with_lora,
    "float8": in_float8,
    "spectral": lambda s: layers.SpectralNormalization(dense("tanh"))(s.x),
    "shrinking": lambda s: unusual.Shrinking()(s.x),
    "force": lambda s: unusual.Force()(s.x),
    "native force": lambda s: unusual.NativeForce()(s.x),
    "remat": lambda s: unusual.Rematerialized()(s.x),
    "function": lambda s: unusual.Compiled()(s.x),
    "tied": lambda s: unusual.tied_to(s.shared)(s.shared(s.x)),
    "complex": lambda s: unusual.FromComplex()(unusual.ToComplex()(ops.tanh(s.x))),
    "ragged": lambda s: unusual.FromRagged(WIDTH)(unusual.ToRagged()(s.x)),
    "centring": lambda s: unusual.Centring()(s.x),
    "batch norm": lambda s: layers.BatchNormalization(momentum=0.5, epsilon=0.1)(s.x),
    "dropout": lambda s: layers.Dropout(0.3, seed=s.seed)(s.x),
    "noise": lambda s: layers.GaussianNoise(0.3, seed=s.seed)(s.x),
    "gru": lambda s: layers.GRU(WIDTH, return_sequences=True)(s.x),
    "attention": lambda s: layers.MultiHeadAttention(1, 2)(s.x, s.earlier),
    "distributed": lambda s: layers.TimeDistributed(dense())(s.x),
    "lstm": lambda s: layers.Bidirectional(layers.LSTM(WIDTH // 2, return_sequences=True))(s.x),
}

# The activation of each kind of head, and its loss.
HEADS = {
    "mse": (None, losses.MeanSquaredError),
    "huber": (None, losses.Huber),
    "function": (None, lambda reduction: cubic),
    "sparse": ("softmax", losses.SparseCategoricalCrossentropy),
    "sparse logits": (None, lambda **kw: losses.SparseCategoricalCrossentropy(True, **kw)),
    "sparse ignore": ("softmax", lambda **kw: losses.SparseCategoricalCrossentropy(False, 0, **kw)),
    "categorical": ("softmax", losses.CategoricalCrossentropy),
    "binary": ("sigmoid", losses.BinaryCrossentropy),
    "focal": ("sigmoid", losses.BinaryFocalCrossentropy),
}
REDUCTIONS = ["sum_over_batch_size"] * 2 + ["sum", "mean", "mean_with_sample_weight"]

OPTIMIZERS = {
    "sgd": optimizers.SGD,
    "momentum": lambda rate: optimizers.SGD(rate, 0.9, True),
    "clip": lambda rate: optimizers.SGD(rate, global_clipnorm=0.3),
    "accumulate": lambda rate: optimizers.SGD(rate, gradient_accumulation_steps=2),
    "ema": lambda rate: optimizers.SGD(rate, use_ema=True, ema_momentum=0.5),
    "dynamic scale": lambda rate: optimizers.LossScaleOptimizer(optimizers.SGD(rate), 8.0, 2),
    "fixed scale": lambda rate: optimizers.SGD(rate, loss_scale_factor=16.0),
    "adam": lambda rate: optimizers.Adam(rate, epsilon=0.1),
    "decay": lambda rate: optimizers.SGD(rate, weight_decay=0.1),
}

# Hooks that change nothing.
EXTRAS = {
    "monitor": lambda net: kx.Monitor(at="head0"),
    "unchanged": lambda net: Unchanged(at="head0"),
    "output": lambda net: kx.Scale(1.0),
    "schedule": lambda net: kx.Scale(one, at=kx.input_of("head0")),
    "no noise": lambda net: kx.Noise(0.0, at=kx.input_of("head0")),
    "wide clip": lambda net: kx.Clip(value=1e9, at="head0"),
    "gather": lambda net: kx.Lambda(reading(net.get_layer("head0").kernel), at="start"),
}


def reading(kernel):
    """A hook that gathers from a later layer's kernel, whose update must wait for it."""
    return lambda grad, ctx: grad + 0 * ops.sum(ops.cast(ops.take(kernel, [0], 0), grad.dtype))


class Case:
    """Everything about one comparison, drawn from `seed`."""

    def __init__(self, seed):
        draw = random.Random(seed)

        def chance(share):
            return draw.random() < share

        self.seed, self.parts = seed, draw.choice([1, 1, 2, 3])
        self.sequence = chance(0.5)
        self.masked, self.words = self.sequence and chance(0.7), self.sequence and chance(0.5)
        self.drops_words = self.masked and self.words and chance(0.5)
        self.open_length = self.sequence and chance(0.3)
        by_hand = ["record", "recompute", "snapshot"] if self.parts == 1 else []
        self.way = draw.choice(["fit"] * 4 + ["batches", "resume", *by_hand])
        self.policy = draw.choice(["float32"] * 5 + ["float64", "mixed_float16", "mixed_bfloat16"])
        modes = {"tensorflow": ["graph"] * 4 + ["xla", "eager"], "jax": ["xla"], "torch": ["eager"]}
        self.mode = draw.choice(modes[BACKEND])
        if self.way in by_hand and BACKEND == "tensorflow" and self.mode == "xla":
            self.mode = "graph"  # As `record` runs. XLA draws other random numbers.
        kinds = [kind for kind in BLOCKS if self._allows(kind)]
        factors, sides = [None, None, 1.0, 0.5, -1.0, 0.0], ["output", "input"]
        self.blocks = [
            (draw.choice(kinds), draw.randrange(99), draw.choice(factors), draw.choice(sides))
            for _ in range(draw.randint(2, 4))
        ]
        self.heads = [
            (draw.choice(list(HEADS)), draw.choice(REDUCTIONS), self.sequence and chance(0.35))
            for _ in range(draw.choice([1, 1, 2]))
        ]
        self.weighted, self.optimizer = chance(0.5), draw.choice(list(OPTIMIZERS))
        if self.words and self.optimizer == "fixed scale" and supports("sparse"):
            self.optimizer = "sgd"  # Keras cannot take that scale out of a sparse gradient.
        if (self.way, self.policy, self.optimizer) == ("resume", "mixed_float16", "fixed scale"):
            self.way = "fit"  # Keras does not store `auto_scale_loss=False`.
        self.recompute = [chance(0.75) for _ in range(draw.randrange(4))]
        extras = [name for name in EXTRAS if name != "gather" or self.way != "resume"]
        self.extras = draw.sample(extras, draw.randint(0, 2))
        self.steps_per_execution = 1 if self.open_length else draw.choice([1, 1, 1, 2])
        self.last_rows = draw.choice([6, 6, 6, 1] if BACKEND == "jax" else [6, 6, 1, 4])

    def __repr__(self):
        return f"Case({vars(self)})"

    def _allows(self, kind):
        """Whether stock Keras trains such a block here, to a result that ours has to equal."""
        is_plain = self.policy == "float32"
        if kind in ("batch norm", "centring", "dropout", "noise"):
            return self.parts == 1
        if kind in ("attention", "distributed", "gru", "lstm"):
            return self.sequence and not (kind == "distributed" and self.open_length)
        if kind in ("shrinking", "spectral"):  # On JAX, stock `fit` loses the assignment.
            return BACKEND != "jax" and is_plain
        if kind in ("force", "native force"):
            return not OLD_KERAS
        if kind == "ragged":
            return supports("ragged") and not self.sequence and self.mode != "xla"
        if kind in ("lora", "tied", "unfrozen"):  # Keras does not load them as they were.
            return self.way != "resume"
        # On TensorFlow, Keras cannot add a penalty to a loss of another dtype.
        if kind in ("activity", "nested", "penalty") and BACKEND == "tensorflow":
            return is_plain
        if kind == "dense" and BACKEND == "tensorflow":
            return self.policy != "float64"
        if kind == "float8":
            return is_plain and self.way != "resume"
        return is_plain or kind not in ("function", "remat")

    def build(self, *, is_stock):
        """The network and its hooks."""
        keras.utils.set_random_seed(self.seed)
        length = (None if self.open_length else 3,) if self.sequence else ()
        if self.words:
            x = inputs = keras.Input(length, dtype="int32")
            x = unusual.DropTokens()(x) if self.drops_words else x
            x = layers.Embedding(
                WORDS, WIDTH, "glorot_normal", None, None, self.masked, name="start"
            )(x)
        else:
            inputs = keras.Input((*length, WIDTH))
            x = dense(name="start")(layers.Masking()(inputs) if self.masked else inputs)
        shared, seen, hooks = dense("tanh"), [x], []
        for index, (kind, seed, factor, side) in enumerate(self.blocks):
            x = BLOCKS[kind](Spot(x, seen[seed % len(seen)], seed, shared, is_stock))
            if factor is not None:
                name = f"site{index}"
                x = ScaleGradient(factor if is_stock else 1.0, name=name)(x)
                hooks.append(_scaling(factor, name if side == "output" else kx.input_of(name)))
            seen.append(x)
        outputs = []
        for index, (kind, _, pooled) in enumerate(self.heads):
            x = layers.GlobalAveragePooling1D()(seen[-1 - index]) if pooled else seen[-1 - index]
            outputs.append(layers.Dense(CLASSES, HEADS[kind][0], name=f"head{index}")(x))
        net = keras.Model(inputs, _one_or_all(outputs))
        return net, hooks + [EXTRAS[name](net) for name in self.extras]

    def compile(self, model):
        functions = [HEADS[kind][1](reduction=reduction) for kind, reduction, _ in self.heads]
        sums = any(reduction == "sum" for _, reduction, _ in self.heads)
        optimizer = OPTIMIZERS[self.optimizer](0.01 if sums else 0.05)
        if self.policy == "mixed_float16" and "scale" not in self.optimizer:
            optimizer = optimizers.LossScaleOptimizer(optimizer, 32.0)
        model.compile(
            optimizer,
            functions if len(functions) > 1 else functions[0],
            loss_weights=[1.0, 0.3] if len(functions) > 1 else None,
            run_eagerly=self.mode == "eager" and BACKEND != "torch",
            jit_compile=self.mode == "xla",
            steps_per_execution=self.steps_per_execution,
            auto_scale_loss=False,
        )

    def batches(self):
        draw = np.random.default_rng(self.seed)
        return [self._batch(draw, 6, 3), self._batch(draw, self.last_rows, 3 + self.open_length)]

    def _batch(self, draw, rows, length):
        kept = np.arange(length) < draw.integers(1, length + 1, (rows, 1))
        if self.words:
            x = (draw.integers(1, WORDS, (rows, length)) * kept).astype("int32")
            x[:, 0] = 2  # Something is left of each row when its odd words are dropped.
        elif self.sequence:
            x = (draw.normal(size=(rows, length, WIDTH)) * kept[..., None]).astype("float32")
        else:
            x = draw.normal(size=(rows, WIDTH)).astype("float32")
        labels, weights = [], []
        for kind, _, pooled in self.heads:
            shape = (rows, length) if self.sequence and not pooled else (rows,)
            classes = draw.integers(0, CLASSES, shape).astype("int32")
            labels.append(classes if "sparse" in kind else np.eye(CLASSES, dtype="f")[classes])
            weights.append((2 * draw.random(shape) * (draw.random(shape) > 0.2)).astype("float32"))
        return (x, _one_or_all(labels), _one_or_all(weights))[: 2 + self.weighted]


def _scaling(factor, at):
    if factor in (0, -1):
        return kx.Stop(at=at) if factor == 0 else kx.Reverse(at=at)
    return kx.Scale(factor, at=at)


def _one_or_all(values):
    return tuple(values) if len(values) > 1 else values[0]
