"""Checks every gradient of a layer, a model or a function."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np

from keras_extgrad import backend
from keras_extgrad.check import diagnosis
from keras_extgrad.check.backends import framework
from keras_extgrad.check.probe import Point, flatten
from keras_extgrad.check.report import Finding, GradcheckReport
from keras_extgrad.check.subject import Subject
from keras_extgrad.check.verdict import Verdict, judge
from keras_extgrad.layers import torch_module


def gradcheck(
    target: Callable[..., Any],
    *args: Any,
    weights: Sequence[Any] | None = None,
    training: bool = True,
    rtol: float = 0.02,
    seed: int = 0,
    run_eagerly: bool = False,
) -> GradcheckReport:
    """Compares the gradient of every input and weight with finite differences.

    It works in float32, chooses its own step sizes, and takes about ten forward passes for each
    tensor that is right, whatever its size. No weight, statistic or random state changes.
    TF32 is switched off while it runs.

    ```python
    report = kx.gradcheck(keras.layers.Dense(3, "relu"), keras.random.normal((4, 5)))
    report.assert_ok()
    ```

    Args:
        target: A layer, a model, or a function of tensors. It may have several outputs.
        *args: What to call it with. Floating-point values are checked, and the rest passed on.
        weights: The variables to check, of Keras or of the backend. The default is a layer's
            trainable weights, and every other trainable variable that `target` reads.
        training: The mode of a layer.
        rtol: The largest disagreement that may pass as noise, as a share of a tensor's whole
            gradient. Where the measurement is clean, a far smaller one is reported too.
        seed: Fixes the random projections.
        run_eagerly: Whether to leave `target` uncompiled.

    Returns:
        A report. Print it, test `report.ok`, or call `report.assert_ok()`.
    """
    if not callable(target) or isinstance(target, type):
        raise TypeError(f"`target` must be a layer instance or a function, but is {target!r}.")
    if not 0 < rtol < 1:
        raise ValueError(f"`rtol` must lie between 0 and 1, but is {rtol!r}.")
    weights = weights if weights is None else list(map(_as_variable, weights))
    name = getattr(target, "name", None) or getattr(target, "__name__", type(target).__name__)

    with torch_module.without_updates(), _full_precision():
        subject = Subject(target, args, weights=weights, training=training, run_eagerly=run_eagerly)
        if not subject.names or not subject.output_names:
            missing = "output" if subject.names else "input or trainable weight"
            raise ValueError(
                f"There is nothing to check: '{name}' has no floating-point {missing}. "
                "Integers have no gradient, so write 1.0 for 1."
            )
        findings = examine(subject, rtol, np.random.default_rng(seed))
    note = "only dense real inputs are checked; make it from such tensors inside the target"
    findings += [Finding(*item, "inconclusive", note=note) for item in subject.unchecked.items()]
    return GradcheckReport(name, tuple(findings), tuple(subject.output_names))


@contextlib.contextmanager
def _full_precision() -> Iterator[None]:
    """Recent GPUs round the inputs of a float32 product to ten bits, which hides a small step."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(backend.autodiff.full_precision())
        if "torch" in sys.modules:  # On any backend, the target may hold a `TorchModule`.
            from keras_extgrad import pytorch

            stack.enter_context(pytorch.full_precision())
        yield


def _as_variable(weight: Any) -> keras.Variable:
    found = weight if isinstance(weight, keras.Variable) else framework.as_variable(weight)
    if found is None or "float" not in found.dtype:
        raise TypeError(
            f"`weights` must hold floating-point Keras variables, or the backend's, not {weight!r}."
        )
    return found


# Steps that overflow or leave the domain are expected, and their trials are discarded.
@np.errstate(all="ignore")
def examine(subject: Subject, rtol: float, rng: np.random.Generator) -> list[Finding]:
    """Returns a finding for each tensor of `subject`."""
    point = Point(subject, rng)
    obstacle = ""
    if not np.isfinite(point.output).all():
        obstacle = "the output is not finite at these values"
    elif np.abs(flatten(subject.forward({})) - point.output).max() > (
        100 * subject.eps * np.abs(point.output).max()
    ):
        obstacle = "two calls gave different outputs; draw random numbers from a `SeedGenerator`"
    return [
        Finding(name, value.shape, "inconclusive", note=obstacle)
        if obstacle
        else _finding(name, judge(point, index, rtol))
        for index, (name, value) in enumerate(zip(subject.names, subject.values, strict=True))
    ]


def _finding(name: str, verdict: Verdict) -> Finding:
    probe, trial, notes = verdict.probe, verdict.trial, [verdict.note]
    error = verdict.error if np.isfinite(verdict.error) else None
    worst = None
    if trial and verdict.status != "ok":
        worst = diagnosis.worst_entry(probe, trial)
        notes.insert(0, "" if error is None else diagnosis.slip(probe, trial))
    note = "; ".join(filter(None, notes))
    return Finding(name, probe.value.shape, verdict.status, error, note, worst)
