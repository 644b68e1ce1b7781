"""Models with their data, and the examples' gradients from stock Keras, one batch of one each."""

import dataclasses

import keras
import numpy as np
from keras import layers, ops

from tests.oracles import array, normal

ROWS = 5
SPARSE = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


@dataclasses.dataclass
class Case:
    net: keras.Model
    x: object
    y: object
    loss: object = "mse"
    weights: object = None

    @property
    def data(self):
        return self.x, self.y, self.weights

    def one_by_one(self):
        """For each trainable weight, the gradient of each row, from steps of stock Keras."""
        net, found, before = self.net, [], self.net.get_weights()
        net.compile(Recording(), self.loss)
        for row in range(len(keras.tree.flatten(self.x)[0])):
            net.train_on_batch(
                *keras.tree.map_structure(lambda a, i=row: a if a is None else a[[i]], self.data)
            )
            found.append([array(slot).copy() for slot in net.optimizer.slots])
            net.set_weights(before)
        return [np.stack(column) for column in zip(*found, strict=True)]


class Recording(keras.Optimizer):
    """Keeps the last gradients, and changes no weight."""

    def __init__(self):
        super().__init__(0.0)

    def build(self, variables):
        super().build(variables)
        self.slots = [self.add_variable_from_reference(variable) for variable in variables]

    def update_step(self, gradient, variable, learning_rate):
        slot = self.slots[self._get_variable_index(variable)]
        self.assign(slot, ops.zeros(slot.shape))
        self.assign_add(slot, gradient)


def norms_of(gradients):
    return np.sqrt(sum((g.reshape(len(g), -1).astype("float64") ** 2).sum(1) for g in gradients))


def shaken(net):
    """`net` with no weight at 0 or 1, where a mistake could hide."""
    for seed, weight in enumerate(net.trainable_weights):
        weight.assign(weight + 0.2 * normal(*weight.shape, seed=seed))
    return net


def stack(shape, *body, rows=ROWS, lora=False):
    net = keras.Sequential([keras.Input(shape), *body, layers.Flatten(), layers.Dense(2)])
    for layer in body if lora else ():
        layer.enable_lora(2, lora_alpha=3)
    return Case(shaken(net), normal(rows, *shape), normal(rows, 2, seed=1))


def tokens(length=4, vocabulary=40, seed=0):
    """Some repeat, and the rows end in 0, 1 or 2 zeros."""
    found = np.random.default_rng(seed).integers(1, 4, (ROWS, length)) * (vocabulary // 4)
    return np.where(np.arange(length) < length - np.arange(ROWS)[:, None] % 3, found, 0)


def mlp():
    inputs = keras.Input((3,))
    shared, frozen = layers.Dense(6, "tanh"), layers.Dense(6, trainable=False)
    hidden = layers.Dense(6, "relu", activity_regularizer=keras.regularizers.L2(0.1))(inputs)
    outputs = layers.Dense(3, "softmax")(shared(frozen(shared(hidden))))
    x, y, weights = normal(ROWS, 3), np.arange(ROWS) % 3, np.linspace(0, 2, ROWS, dtype="float32")
    net = shaken(keras.Model(inputs, outputs))
    return Case(net, x, y, "sparse_categorical_crossentropy", weights)


def convnet():
    return stack(
        (7, 6, 2),
        layers.Conv2D(4, 3, 2, "same", activation="relu"),
        layers.GroupNormalization(2),
        layers.MaxPooling2D(),
        layers.Conv2D(12, (2, 1)),
    )


class Positions(keras.Layer):
    """Its Embedding gives the same rows for all examples."""

    def __init__(self, length, width):
        super().__init__()
        self.table, self.supports_masking = layers.Embedding(length, width), True

    def build(self, shape):
        self.table.build(())

    def call(self, x):
        return x + self.table(ops.arange(x.shape[1]))


def transformer(lora=False):
    inputs = keras.Input((4,), dtype="int32")
    embedding = layers.ReversibleEmbedding(40, 8, mask_zero=True)
    x = Positions(4, 8)(embedding(inputs))
    x = layers.LayerNormalization()(x + (attention := layers.MultiHeadAttention(2, 4))(x, x))
    x = layers.RMSNormalization()(layers.Add()([x, layers.Dense(8, "gelu")(x)]))
    net = keras.Model(inputs, embedding(x, reverse=True))
    for layer in (embedding, attention.query_dense, attention.output_dense) if lora else ():
        layer.enable_lora(2, lora_alpha=3)
    return Case(shaken(net), tokens(), tokens(seed=1), SPARSE)


def lstm():
    body = [layers.Embedding(40, 4, mask_zero=True), layers.LSTM(3, return_sequences=True)]
    net = keras.Sequential([keras.Input((4,), dtype="int32"), *body, layers.Dense(40)])
    return Case(shaken(net), tokens(), tokens(seed=1), SPARSE)


class Gate(keras.Layer):
    """Has a weight, a sublayer and a penalty of its own."""

    def build(self, shape):
        self.slope, self.inner = self.add_weight(shape[-1:]), layers.Dense(shape[-1])
        self.inner.build(shape)

    def call(self, x):
        gate = ops.sigmoid(x * self.slope)
        self.add_loss(ops.mean(gate))
        return gate * self.inner(x)


class Doubled(layers.Dense):
    def call(self, x):
        return super().call(x) + ops.matmul(x, ops.square(self.kernel))


class TiedHead(keras.Layer):
    def __init__(self, tied):
        super().__init__()
        self.tied = tied

    def call(self, x):
        return ops.softmax(ops.matmul(x, ops.transpose(self.tied.embeddings)))


def custom():
    inputs, embedding = keras.Input((4,), dtype="int32"), layers.Embedding(40, 3)
    outputs = TiedHead(embedding)(Doubled(3)(Gate()(embedding(inputs))))
    net = shaken(keras.Model(inputs, outputs))
    return Case(net, tokens(), tokens(seed=1), "sparse_categorical_crossentropy")
