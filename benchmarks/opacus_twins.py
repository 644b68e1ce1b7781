"""Networks in Keras and in PyTorch that compute the same, and Opacus's step for the latter."""

import dataclasses
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import opacus
import torch
from keras import layers, ops
from torch import nn

from benchmarks.models import CONVNET, LARGE

VOCABULARY, LENGTH, WIDTH, HEADS = 1000, 32, 128, 4


@dataclasses.dataclass(frozen=True)
class Twins:
    """`rows` makes that many inputs. Both networks give ten logits."""

    name: str
    batch: int
    steps: int
    keras: Callable[[], keras.Model]
    torch: Callable[[], nn.Module]
    rows: Callable[[np.random.Generator, int], np.ndarray]

    def data(self, batch: int | None = None) -> tuple[np.ndarray, np.ndarray]:
        random, count = np.random.default_rng(0), self.steps * (batch or self.batch)
        return self.rows(random, count), random.integers(0, 10, count)


class _ChannelsFirst(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x.permute(0, 3, 1, 2)


def _torch_convnet() -> nn.Module:
    body = nn.Conv2d(1, 16, 3, 2), nn.ReLU(), nn.Conv2d(16, 32, 3, 2), nn.ReLU(), nn.Flatten()
    return nn.Sequential(_ChannelsFirst(), *body, nn.Linear(1152, 64), nn.ReLU(), nn.Linear(64, 10))


def _keras_transformer() -> keras.Model:
    inputs = keras.Input((LENGTH,), dtype="int32")
    x = layers.Embedding(VOCABULARY, WIDTH)(inputs)
    for _ in range(2):
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(HEADS, WIDTH // HEADS)(x, x))
        x = layers.LayerNormalization()(x + layers.Dense(WIDTH)(layers.Dense(4 * WIDTH, "relu")(x)))
    return keras.Model(inputs, layers.Dense(10)(layers.GlobalAveragePooling1D()(x)))


class _OwnBlock(keras.Layer):
    """A block of that transformer, as users write it. The package cannot know what it does."""

    def build(self, shape: tuple) -> None:
        self.query, self.key, self.value, self.out = (layers.Dense(WIDTH) for _ in range(4))
        self.first, self.second = layers.LayerNormalization(), layers.LayerNormalization()
        self.up, self.down = layers.Dense(4 * WIDTH, "relu"), layers.Dense(WIDTH)
        for part in (self.query, self.key, self.value, self.out, self.first, self.second, self.up):
            part.build(shape)
        self.down.build((*shape[:-1], 4 * WIDTH))

    def call(self, x: Any) -> Any:
        query, key, value = (
            ops.reshape(f(x), (-1, LENGTH, HEADS, WIDTH // HEADS))
            for f in (self.query, self.key, self.value)
        )
        scores = ops.einsum("bthd,bshd->bhts", query, key) / (WIDTH // HEADS) ** 0.5
        mixed = ops.einsum("bhts,bshd->bthd", ops.softmax(scores), value)
        x = self.first(x + self.out(ops.reshape(mixed, (-1, LENGTH, WIDTH))))
        return self.second(x + self.down(self.up(x)))


def _own_transformer() -> keras.Model:
    inputs = keras.Input((LENGTH,), dtype="int32")
    body = layers.Embedding(VOCABULARY, WIDTH), _OwnBlock(), _OwnBlock()
    return keras.Sequential([inputs, *body, layers.GlobalAveragePooling1D(), layers.Dense(10)])


class _Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.first, self.second = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.mlp = nn.Sequential(
            nn.Linear(WIDTH, 4 * WIDTH), nn.ReLU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        parts = (
            f(x).unflatten(2, (HEADS, -1)).transpose(1, 2)
            for f in (self.query, self.key, self.value)
        )
        mixed = nn.functional.scaled_dot_product_attention(*parts).transpose(1, 2).flatten(2)
        x = self.first(x + self.out(mixed))
        return self.second(x + self.mlp(x))


class _Mean(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x.mean(1)


def _torch_transformer() -> nn.Module:
    body = nn.Embedding(VOCABULARY, WIDTH), _Block(), _Block()
    return nn.Sequential(*body, _Mean(), nn.Linear(WIDTH, 10))


def _normal(*shape: int) -> Callable[[np.random.Generator, int], np.ndarray]:
    return lambda random, count: random.standard_normal((count, *shape), "float32")


MLP = Twins("large MLP", 256, 16, LARGE.net, LARGE.torch_net, _normal(512))
CONV = Twins("convnet", 64, 32, CONVNET.net, _torch_convnet, _normal(28, 28, 1))
TRANSFORMER = Twins(
    "two-block transformer",
    64,
    4,
    _keras_transformer,
    _torch_transformer,
    lambda random, count: random.integers(0, VOCABULARY, (count, LENGTH)),
)
OWN_TRANSFORMER = dataclasses.replace(
    TRANSFORMER, name="the same with layers of its own", keras=_own_transformer
)


def opacus_epoch(
    net: nn.Module, data: Any, batch: int, mode: str, noise: float, rate: float = 0.01
) -> Callable[[], None]:
    """A call that trains `net` for an epoch of Poisson batches, clipped at 1, with plain SGD."""
    x, y = map(torch.tensor, data)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), batch)
    criterion = nn.CrossEntropyLoss()
    module, optimizer, *rest = opacus.PrivacyEngine().make_private(
        module=net,
        optimizer=torch.optim.SGD(net.parameters(), rate),
        criterion=criterion,
        data_loader=loader,
        noise_multiplier=noise,
        max_grad_norm=1.0,
        grad_sample_mode=mode,
    )
    criterion, sampler = rest[0] if mode == "ghost" else criterion, rest[-1].batch_sampler

    def epoch() -> None:
        # Its loader would fetch the rows one at a time, which is no fault of the method.
        for rows in sampler:
            optimizer.zero_grad()
            criterion(module(x[rows]), y[rows]).backward()
            optimizer.step()

    return epoch
