"""How often each checker passes right float32 code, and how often it catches a planted mistake.

Each checker runs on its own framework's Keras backend, in a process of its own.
"""

import warnings
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
from keras import ops, tree

import keras_extgrad as kx
from benchmarks.harness import on_backends, print_table, run
from keras_extgrad import backend
from tests.check import cases

BACKEND = keras.config.backend()
COLUMNS = (
    "Checker",
    "Backend",
    "Stock layers passed",
    "Mistakes caught",
    "Hard right cases rejected",
)

# True is a pass, False an alarm, and None no answer.
Checker = Callable[[Any, list[Any]], bool | None]


def as_function(layer: Any, args: list[Any]) -> tuple[Callable[..., Any], list[np.ndarray]]:
    """The layer as a pure function of its float inputs and weights, with one flat output."""
    layer(*args)
    leaves, same_draws = tree.flatten(args), backend.autodiff.random_state()
    floats = [leaf for leaf in leaves if leaf.dtype == "float32"]

    def function(*values: Any) -> Any:
        rest = iter(values)
        given = [next(rest) if leaf.dtype == "float32" else leaf for leaf in leaves]
        with (
            keras.StatelessScope(list(zip(layer.trainable_weights, rest, strict=True))),
            same_draws(),
        ):
            output = layer(*tree.pack_sequence_as(args, given), training=True)
        return ops.concatenate([ops.ravel(part) for part in tree.flatten(output)])

    return function, floats + [weight.numpy() for weight in layer.trainable_weights]


def ours(layer: Any, args: list[Any]) -> bool | None:
    report = kx.gradcheck(layer, *args)
    return None if report.inconclusive and not report.wrong else report.ok


def by_torch(**options: float) -> Checker:
    import torch

    def check(layer: Any, args: list[Any]) -> bool:
        function, values = as_function(layer, args)
        inputs = [torch.tensor(value, requires_grad=True) for value in values]
        return torch.autograd.gradcheck(function, inputs, raise_exception=False, **options)

    return check


def by_tensorflow(layer: Any, args: list[Any]) -> bool:
    import tensorflow as tf

    function, values = as_function(layer, args)
    exact, numeric = tf.test.compute_gradient(tf.function(function, autograph=False), values)
    return all(np.allclose(a, b, rtol=1e-2, atol=1e-3) for a, b in zip(exact, numeric, strict=True))


def checkers() -> Iterator[tuple[str, Checker]]:
    yield "`kx.gradcheck`", ours
    if BACKEND == "torch":
        yield "`torch.autograd.gradcheck`, defaults", by_torch()
        tuned = by_torch(eps=1e-3, rtol=1e-2, atol=1e-3)
        yield "`torch.autograd.gradcheck`, `eps=1e-3, rtol=1e-2, atol=1e-3`", tuned
    else:
        yield "`tf.test.compute_gradient`, compared at `rtol=1e-2, atol=1e-3`", by_tensorflow


def rows() -> Iterator[tuple[str, ...]]:
    warnings.simplefilter("ignore")
    for name, check in checkers():
        failed = [layer for layer in cases.STOCK if check(*cases.stock(layer)) is not True]
        passed = f"{len(cases.STOCK) - len(failed)} of {len(cases.STOCK)}"
        alarms = sum(check(*cases.planted(mistake)) is False for mistake in cases.MISTAKES)
        caught = f"{alarms} of {len(cases.MISTAKES)}"
        if check(*cases.planted(None)) is not True:
            caught += ", but it rejects the right version too"
        hard = ", ".join(label for label, case in cases.HARD.items() if check(*case()) is not True)
        yield name, BACKEND, passed, caught, hard or "none"


if __name__ == "__main__":
    run(lambda: print_table(COLUMNS, on_backends(rows, ["tensorflow", "torch"])), rows)
