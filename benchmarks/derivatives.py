"""What a hand-written derivative, a PyTorch middle and `gradcheck` cost."""

import statistics
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf
import torch
from keras import layers, ops

import keras_extgrad as kx
from benchmarks.harness import TIME_COLUMNS, compare, print_table, seconds, time_row
from benchmarks.models import LARGE, SMALL, Workload
from keras_extgrad.check.gradcheck import examine
from keras_extgrad.check.subject import Subject

Row = tuple[str, ...]


def tanh_backward(x: Any, w: Any, y: Any, grad: Any) -> tuple[Any, Any, Any]:
    dz = grad * (1 - y * y)
    return dz @ ops.transpose(w), ops.transpose(x) @ dz, ops.sum(dz, axis=0)


class Ours(kx.CustomGradientLayer):
    def build(self, shape: tuple[int, ...]) -> None:
        self.w, self.b = self.add_weight((shape[1],) * 2), self.add_weight(shape[1:], "zeros")

    def forward_pass(self, x: Any) -> Any:
        y = ops.tanh(x @ self.w + self.b)
        return y, (x, y)

    def backward_pass(self, saved: Any, grad: Any) -> Any:
        dx, dw, db = tanh_backward(saved[0], self.w, saved[1], grad)
        return dx, {"w": dw, "b": db}


class Raw(keras.Layer):
    def build(self, shape: tuple[int, ...]) -> None:
        self.w, self.b = self.add_weight((shape[1],) * 2), self.add_weight(shape[1:], "zeros")

    def call(self, x: Any) -> Any:
        @tf.custom_gradient
        def function(x: Any, w: Any, b: Any) -> Any:
            y = ops.tanh(x @ w + b)
            return y, lambda grad: tanh_backward(x, w, y, grad)

        return function(x, tf.convert_to_tensor(self.w), tf.convert_to_tensor(self.b))


def custom_gradients() -> Iterator[Row]:
    def fitting(work: Workload, kind: type, options: dict[str, bool]) -> Any:
        stack = [keras.Input(work.shape), kind(), kind(), kind(), layers.Dense(10)]
        return work.fitting(keras.Sequential(stack), **options)

    few_steps = Workload(LARGE.name, LARGE.width, LARGE.batch, steps=4)
    for work, mode, options in [
        (LARGE, "graph", {"jit_compile": False}),
        (SMALL, "graph", {"jit_compile": False}),
        (SMALL, "XLA", {"jit_compile": True}),
        (few_steps, "eager", {"run_eagerly": True}),
    ]:
        found = compare(fitting(work, Ours, options), fitting(work, Raw, options))
        ours = f"Three `CustomGradientLayer`s, {work.name}, {mode}"
        yield time_row(ours, "`tf.custom_gradient`", found, 1.03, steps=work.steps)


def torch_middle() -> Iterator[Row]:
    module = LARGE.torch_net()[2:4]
    middle = kx.TorchModule(module, torch.optim.Adam(module.parameters(), fused=True))
    first, _, *rest = LARGE.net().layers
    mixed = kx.ExtGradModel(keras.Sequential([keras.Input(LARGE.shape), first, middle, *rest]))
    found = compare(LARGE.fitting(mixed), LARGE.fitting(LARGE.net()))
    ours = f"`TorchModule` as the middle layer, {LARGE.name}"
    yield time_row(ours, "all in Keras", found, 1.25, steps=LARGE.steps)


def checking() -> Iterator[Row]:
    work = Workload("MLP", width=576, batch=256, steps=1)
    net, x = work.net(), tf.constant(work.data()[0])
    forward = tf.function(net, autograph=False)
    subject = Subject(net, [x], weights=None, training=True, run_eagerly=False)

    def check() -> None:
        findings = examine(subject, 0.02, np.random.default_rng())
        assert all(finding.status == "ok" for finding in findings), findings

    found = compare(check, lambda: [forward(x).numpy() for _ in range(200)], rounds=9)
    ours = f"`gradcheck` once traced, {net.count_params():,} weights, batch {work.batch}"
    yield time_row(ours, "200 forward passes", found, 1.0)

    whole = statistics.median(seconds(lambda: kx.gradcheck(net, x).assert_ok()) for _ in range(3))
    yield "The same, tracing included", "", f"{1000 * whole:.0f}", "", "", "", ""


def rows() -> Iterator[Row]:
    yield from custom_gradients()
    yield from torch_middle()
    yield from checking()


if __name__ == "__main__":
    print_table(TIME_COLUMNS, rows())
