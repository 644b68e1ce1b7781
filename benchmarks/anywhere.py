"""What hooks cost under a loop of one's own and in a cell, and how fast `kx.grad` is."""

import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
from keras import layers, ops

import keras_extgrad as kx
from benchmarks import models
from benchmarks.harness import (
    TIME_COLUMNS,
    Seconds,
    compare,
    on_backends,
    print_table,
    run,
    time_row,
)
from benchmarks.models import LARGE, LOSS

BACKEND = keras.config.backend()
POINTS, WIDTH, DEPTH, STEPS = 1024, 64, 4, 16


def tape_step(net: keras.Model, optimizer: keras.Optimizer) -> Callable[..., Any]:
    import tensorflow as tf

    @tf.function
    def step(x: Any, y: Any) -> Any:
        with tf.GradientTape() as tape:
            loss = LOSS(y, net(x, training=True))
        optimizer.apply(tape.gradient(loss, net.trainable_weights), net.trainable_weights)
        return loss

    return step


def jax_step(net: keras.Model, optimizer: keras.Optimizer) -> Callable[..., Any]:
    import jax

    def loss(weights: Any, x: Any, y: Any) -> Any:
        return LOSS(y, net.stateless_call(weights, [], x, training=True)[0])

    @jax.jit
    def pure(weights: Any, slots: Any, x: Any, y: Any) -> Any:
        return optimizer.stateless_apply(slots, jax.grad(loss)(weights, x, y), weights)

    state = [[v.value for v in group] for group in (net.trainable_variables, optimizer.variables)]

    def step(x: Any, y: Any) -> Any:
        state[:] = pure(*state, x, y)
        return state[0][-1]

    return step


def own_loop(sites: tuple[str, ...]) -> Callable[[], object]:
    net, optimizer = LARGE.net(), keras.optimizers.Adam()
    optimizer.build(net.trainable_variables)
    if sites:
        kx.attach(net, [kx.Scale(0.5, at=site) for site in sites], optimizer=optimizer)
    step = (jax_step if BACKEND == "jax" else tape_step)(net, optimizer)
    batches = keras.tree.map_structure(ops.convert_to_tensor, LARGE.batches())
    return lambda: ops.convert_to_numpy([step(*batch) for batch in batches][-1])


def lstm(length: int, *, hooked: bool) -> tuple[keras.Model, np.ndarray, np.ndarray]:
    keras.utils.set_random_seed(0)
    layer = layers.LSTM(64, use_cudnn=False)
    model = keras.Sequential([keras.Input((length, 32)), layer, layers.Dense(1)])
    if hooked:
        model = kx.ExtGradModel(model, hooks=kx.Clip(norm=1.0, at=layer.cell))
    model.compile("adam", "mse")
    x = np.random.default_rng(0).standard_normal((4 * 32, length, 32), dtype="float32")
    return model, x, x[:, 0, :1]


def lstm_fitting(*, hooked: bool) -> Callable[[], object]:
    model, x, y = lstm(200, hooked=hooked)
    return lambda: models.fit(model, x, y, batch_size=32)


def first_step(length: int) -> Seconds:
    model, x, y = lstm(length, hooked=True)
    start = time.perf_counter()
    model.train_on_batch(x[:1], y[:1])
    return Seconds(time.perf_counter() - start)


def points() -> np.ndarray:
    return np.random.default_rng(0).random((STEPS * POINTS, 1), dtype="float32")


class Oscillator(kx.ExtGradModel):
    """Learns a solution of u'' + u = 0."""

    def __init__(self) -> None:
        super().__init__()
        hidden = [layers.Dense(WIDTH, "tanh") for _ in range(DEPTH)]
        self.net = keras.Sequential([keras.Input((1,)), *hidden, layers.Dense(1)])

    def call(self, t: Any) -> Any:
        return self.net(t) + kx.grad(kx.grad(self.net))(t)


def physics() -> Callable[[], object]:
    model, t = Oscillator(), points()
    model.compile("adam", "mse")
    return lambda: models.fit(model, t, np.zeros_like(t), batch_size=POINTS)


def torch_physics() -> Callable[[], object]:
    import torch
    from torch import nn

    sizes = [1, *[WIDTH] * (DEPTH - 1)]
    hidden = [part for size in sizes for part in (nn.Linear(size, WIDTH), nn.Tanh())]
    net = nn.Sequential(*hidden, nn.Linear(WIDTH, 1))
    optimizer, batches = torch.optim.Adam(net.parameters()), torch.tensor(points()).split(POINTS)

    def epoch() -> None:
        for batch in batches:
            t = batch.detach().requires_grad_()
            u = net(t)
            [du] = torch.autograd.grad(u.sum(), t, create_graph=True)
            [ddu] = torch.autograd.grad(du.sum(), t, create_graph=True)
            optimizer.zero_grad()
            (ddu + u).square().mean().backward()
            optimizer.step()

    return epoch


def rows() -> Iterator[tuple[str, ...]]:
    found = compare(own_loop(("d1", "d2", "d3")), own_loop(()))
    name = f"Three attached hooks, a compiled loop, large MLP, {BACKEND}"
    yield time_row(name, "the same loop", found, 1.03, steps=LARGE.steps)

    found = compare(lstm_fitting(hooked=True), lstm_fitting(hooked=False))
    name = f"`Clip` in an LSTM's cell, 200 time steps, {BACKEND}"
    yield time_row(name, "stock `fit`, no cuDNN", found, 1.3, steps=4)

    found = compare(lambda: first_step(200), lambda: first_step(10), rounds=5)
    yield time_row(f"Its first step, tracing included, {BACKEND}", "10 time steps", found, None)

    found, target = compare(physics(), torch_physics()), 1.0 if BACKEND == "jax" else None
    name = f"A physics-informed step through `kx.grad`, {BACKEND}"
    yield time_row(name, "PyTorch with `create_graph`", found, target, steps=STEPS)


def globbed(depth: int) -> Callable[[], object]:
    stack = [layers.Dense(2, name=f"d{index}") for index in range(depth)]
    net, x = keras.Sequential([keras.Input((2,)), *stack]), np.ones((2, 2), "float32")
    net.compile("sgd", "mse")
    kx.attach(net, kx.Scale(1.0, at="d*"))
    return lambda: net.train_on_batch(x, x)


def depth_rows() -> Iterator[tuple[str, ...]]:
    sys.setrecursionlimit(10_000)  # Keras walks a graph by recursion.
    found = compare(globbed(1000), globbed(100), rounds=9)
    yield time_row(f"An attached glob, 1,000 layers, {BACKEND}", "100 layers", found, None)


def main() -> None:
    found = *on_backends(rows, ["tensorflow", "jax"]), *on_backends(depth_rows, ["torch"])
    print_table(TIME_COLUMNS, found)


if __name__ == "__main__":
    run(main, rows, depth_rows)
