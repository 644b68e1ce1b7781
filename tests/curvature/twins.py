"""Small networks, each with a function of its weights in float64 PyTorch that gives its logits."""

import keras
import numpy as np
import torch
from keras import layers
from torch.nn import functional

from tests.oracles import array, normal

LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
LABELS = np.array([0, 1, 2, 1, 0, 2, 2, 1])


def mlp():
    stack = [
        layers.Dense(4, "tanh", kernel_regularizer=keras.regularizers.L2(0.5)),
        layers.Dense(3),
    ]
    net = keras.Sequential([keras.Input((3,)), stack[0], layers.Dropout(0.5), stack[1]])
    return net, lambda w, x: (x @ w[0] + w[1]).tanh() @ w[2] + w[3], normal(8, 3)


def convnet():
    stack = [layers.Conv2D(2, 2, activation="tanh"), layers.Flatten(), layers.Dense(3)]

    def twin(w, x):
        maps = functional.conv2d(x.permute(0, 3, 1, 2), w[0].permute(3, 2, 0, 1), w[1])
        return maps.tanh().permute(0, 2, 3, 1).flatten(1) @ w[2] + w[3]

    return keras.Sequential([keras.Input((3, 4, 1)), *stack]), twin, normal(8, 3, 4, 1)


def transformer():
    """Attention with tied embeddings, and a second table that is only looked up."""
    ids, words = keras.Input((3,), dtype="int32"), layers.ReversibleEmbedding(3, 2, name="words")
    tokens = words(ids) + layers.Embedding(3, 2, name="tags")(ids)
    tokens = tokens + layers.MultiHeadAttention(2, 2, name="mix")(tokens, tokens)
    normed = layers.LayerNormalization(epsilon=1.0, name="norm")(tokens)
    net = keras.Model(ids, words(layers.GlobalAveragePooling1D()(normed), reverse=True))

    def twin(w, x):
        tokens = w[0][x] + w[1][x]
        q, k, v = (
            torch.einsum("btd,dhe->bhte", tokens, w[i]) + w[i + 1][:, None] for i in (2, 4, 6)
        )
        mixed = (q @ k.mT / 2**0.5).softmax(-1) @ v
        tokens = tokens + torch.einsum("bhte,hed->btd", mixed, w[8]) + w[9]
        centred = tokens - tokens.mean(-1, keepdim=True)
        normed = centred * (centred.square().mean(-1, keepdim=True) + 1).rsqrt() * w[10] + w[11]
        return normed.mean(1) @ w[0].T

    return net, twin, np.random.default_rng(0).integers(0, 3, (8, 3))


def lstm():
    def twin(w, x):
        h = c = torch.zeros(len(x), 2, dtype=x.dtype)
        for step in x.unbind(1):
            i, f, g, o = (step @ w[0] + h @ w[1] + w[2]).chunk(4, 1)
            c = f.sigmoid() * c + i.sigmoid() * g.tanh()
            h = o.sigmoid() * c.tanh()
        return h @ w[3] + w[4]

    net = keras.Sequential([keras.Input((3, 2)), layers.LSTM(2), layers.Dense(3)])
    return net, twin, normal(8, 3, 2)


def compiled(make):
    """With random weights, so that no bias is zero."""
    net, twin, x = make()
    net.set_weights([normal(*w.shape, seed=seed) / 2 for seed, w in enumerate(net.weights)])
    net.compile(loss=LOSS)
    return net, twin, x


def loss_of(net, twin):
    """The weights as one vector, and the mean loss of some rows as a function of that."""
    shapes = [tuple(w.shape) for w in net.trainable_weights]
    start = torch.cat([torch.tensor(array(w)).double().ravel() for w in net.trainable_weights])

    def loss(vector, x, y):
        parts = vector.split([int(np.prod(shape)) for shape in shapes])
        x = torch.tensor(x.astype("float64") if x.dtype.kind == "f" else x)
        logits = twin([part.reshape(s) for part, s in zip(parts, shapes, strict=True)], x)
        return functional.cross_entropy(logits, torch.tensor(y))

    return start, loss


def gradients(net, twin, x, y):
    """One row for each example."""
    start, loss = loss_of(net, twin)
    rows = (torch.func.grad(loss)(start, x[i : i + 1], y[i : i + 1]) for i in range(len(x)))
    return torch.stack(list(rows)).numpy()


def flat(arrays):
    return np.concatenate([array(one).ravel() for one in arrays])
