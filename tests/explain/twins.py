"""Keras networks, each with a plain PyTorch network that has its weights and ends at the logits."""

import keras
import numpy as np
import torch
from keras import layers
from torch import nn

from tests.oracles import array, normal

IMAGES = normal(5, 8, 8, 2)


def _copy(layer, module):
    kernel, *bias = map(torch.tensor, layer.get_weights())
    module.weight.data = kernel.permute(3, 2, 0, 1).contiguous() if kernel.ndim == 4 else kernel.T
    module.bias.data = bias[0]
    return module


def dense(layer):
    return _copy(layer, nn.Linear(1, 1))


def convnet(units=3, activation="softmax", ending=()):
    """A nested backbone with a fused ReLU and a ReLU layer, BatchNormalization and Dropout."""
    keras.utils.set_random_seed(0)
    biased = {"bias_initializer": "random_normal"}
    first = layers.Conv2D(4, 3, activation="relu", name="first", **biased)
    second, norm = layers.Conv2D(6, 3, name="second", **biased), layers.BatchNormalization()
    body = [first, second, norm, layers.ReLU(name="rectified")]
    backbone = keras.Sequential([keras.Input(IMAGES.shape[1:]), *body], name="backbone")
    norm.set_weights(
        [1 + normal(6) / 4, normal(6, seed=1) / 4, normal(6, seed=2) / 4, np.full(6, 0.5)]
    )
    head = layers.Dense(units, activation, name="head")
    top = [layers.GlobalAveragePooling2D(name="pooled"), layers.Dropout(0.5), head, *ending]
    net = keras.Sequential([keras.Input(IMAGES.shape[1:]), backbone, *top], name="net")
    # With this head, the images are not all of one class.
    kernel, pooled = normal(6, units, seed=3) + 0.5, array(backbone(IMAGES)).mean((0, 1, 2))
    head.set_weights([kernel, -pooled @ kernel])

    normed = nn.BatchNorm2d(6, eps=norm.epsilon)
    parts = normed.weight, normed.bias, normed.running_mean, normed.running_var
    for part, value in zip(parts, norm.get_weights(), strict=True):
        part.data = torch.tensor(value)
    twin = nn.Sequential(
        *(_copy(first, nn.Conv2d(2, 4, 3)), nn.ReLU(), _copy(second, nn.Conv2d(4, 6, 3)), normed),
        *(nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), dense(head)),
    )
    return net, twin.eval()


def to_torch(images):
    return torch.tensor(images).permute(0, 3, 1, 2).contiguous().requires_grad_()


def from_torch(images):
    return images.detach().permute(0, 2, 3, 1).numpy()


class Reader(nn.Module):
    """The twin of `reader`."""

    def __init__(self, net):
        super().__init__()
        table = torch.tensor(net.get_layer("embedding").get_weights()[0])
        self.embedding = nn.Embedding.from_pretrained(table, freeze=False)
        self.hidden, self.head = (dense(net.get_layer(name)) for name in ("hidden", "head"))

    def forward(self, tokens, features, mask):
        words = self.hidden(self.embedding(tokens)).tanh()
        mean = (words * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        return self.head(torch.cat([mean, features.tanh()], 1))


def reader():
    """Padded tokens and a few features, by name."""
    keras.utils.set_random_seed(0)
    inputs = {
        "tokens": keras.Input((4,), dtype="int32", name="tokens"),
        "features": keras.Input((2,), name="features"),
    }
    embedding = layers.Embedding(9, 3, "random_normal", mask_zero=True, name="embedding")
    words = layers.Dense(4, "tanh", name="hidden")(embedding(inputs["tokens"]))
    embedding.set_weights([normal(9, 3)])
    parts = layers.GlobalAveragePooling1D()(words), keras.ops.tanh(inputs["features"])
    net = keras.Model(inputs, layers.Dense(3, "softmax", name="head")(layers.concatenate(parts)))
    return net, Reader(net)
