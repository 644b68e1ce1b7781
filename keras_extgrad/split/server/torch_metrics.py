"""The metrics of a PyTorch server, which read the output and the labels as its loss does."""

import functools
import math
import sys
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from keras_extgrad.split.errors import SplitError
from keras_extgrad.split.server.tallies import Score, keras_score, mean_score
from keras_extgrad.split.server.top import Batch
from keras_extgrad.split.server.torch_checks import RangeChecks
from keras_extgrad.split.server.torch_loss import TorchLoss, spread


class LossCalls(TorchFunctionMode):
    """A context that notes what a loss hands to PyTorch's own, however it wraps them.

    Attributes:
        ignored: The labels that count for nothing.
        has_classes_first: Whether `output` has its classes on axis 1, for certain.
        is_binary: Whether each value of the output answers a question of its own.
    """

    def __init__(self, output: torch.Tensor) -> None:
        super().__init__()
        self._output = output
        self.ignored: set[int] = set()
        self.has_classes_first = self.is_binary = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (F.cross_entropy, F.nll_loss):
            self.ignored.add(kwargs["ignore_index"])
            self.has_classes_first |= args[0] is self._output
        self.is_binary |= func in (F.binary_cross_entropy, F.binary_cross_entropy_with_logits)
        return func(*args, **kwargs)


class TorchMetrics:
    """Turns a batch into a `Score` for each metric. Those named in `weighted` take its weights."""

    def __init__(
        self, metrics: Mapping[str, Any], weighted: Collection[str], module: Any, loss: TorchLoss
    ) -> None:
        for name, metric in metrics.items():
            _check_metric(name, metric)
        self._metrics, self._weighted, self._loss = metrics, weighted, loss
        while isinstance(module, nn.Sequential) and len(module):
            module = module[-1]
        self._ends_in_sigmoid = isinstance(module, nn.Sigmoid)
        self._curves: dict[int, list[float]] = {}
        self._has_signed_labels = False

    def scores(
        self, output: torch.Tensor, labels: torch.Tensor, batch: Batch, calls: LossCalls
    ) -> dict[str, Score]:
        mask = batch.mask if batch.mask is not None and output.ndim > batch.mask.ndim else None
        scores = {}
        for name, metric in self._metrics.items():
            weights = batch.sample_weight if name in self._weighted else None
            if metric == "accuracy":
                scores[name] = _mean(*self._right(output, labels, calls), mask, weights)
            elif is_keras(metric):
                scores[name] = _of_keras(metric, output, labels, calls, mask, weights)
            else:
                scores[name] = _of_function(name, metric, output, labels, mask, weights)
        return scores

    def _right(
        self, output: torch.Tensor, labels: torch.Tensor, calls: LossCalls
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Whether each answer is right, and whether it counts."""
        moved, classes = _classes_last(output, labels, calls)
        has_all_columns = labels.numel() == output.numel()
        if moved.ndim == 1 or moved.shape[-1] == 1 or (has_all_columns and calls.is_binary):
            return self._right_of_two(output, labels)
        classes = classes.argmax(-1) if has_all_columns else classes.reshape(moved.shape[:-1])
        exists = (classes >= 0) & (classes < moved.shape[-1])
        return moved.argmax(-1) == classes, exists & _counts(classes, calls)

    def _right_of_two(
        self, output: torch.Tensor, labels: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        curve = functools.partial(self._curve, output, labels)
        labels = labels.reshape(output.shape)
        if not self._has_signed_labels and (labels == -1).any():
            self._has_signed_labels = _rises(curve(-1))  # Otherwise the loss ignores that label.
        counts = (labels >= (-1 if self._has_signed_labels else 0)) & (labels <= 1)
        return (output > self._threshold(curve)) == (labels > 0.5), counts

    def _threshold(self, curve: Callable[[int], list[float]]) -> float:
        """0.5 for probabilities, and 0 for logits and margins."""
        if self._ends_in_sigmoid:
            return 0.5
        if self._has_signed_labels:
            return 0.0
        if _rises(losses := curve(0)):
            # Only a loss of logits goes on falling below 0, and rising above 1, as a loss should.
            return 0.0 if losses[0] >= 0 and all(np.diff([*losses, math.inf]) > 0) else 0.5
        if _rises(curve(-1)):
            return 0.0
        raise SplitError(
            "The server cannot tell from its loss whether its output is a probability or a logit, "
            "which 'accuracy' needs. Give it the metric as a function, such as "
            "`lambda output, labels: (output.flatten() > 0.5) == labels.flatten()`."
        )

    def _curve(self, output: torch.Tensor, labels: torch.Tensor, label: int) -> list[float]:
        """The loss for this label at each of `_OUTPUTS`, which is tried once."""
        if label not in self._curves:
            same = torch.full_like(labels, label)
            self._curves[label] = [
                self._loss.attempt(torch.full_like(output, value), same) for value in _OUTPUTS
            ]
        return self._curves[label]


_OUTPUTS = (-0.9, -0.1, 0.25, 0.75, 2.0)


def _rises(curve: list[float]) -> bool:
    """Whether the loss rises between the two of `_OUTPUTS` that every binary loss takes."""
    return curve[2] < curve[3]


def _classes_last(
    output: torch.Tensor, labels: torch.Tensor, calls: LossCalls
) -> tuple[torch.Tensor, torch.Tensor]:
    fits_first = labels.shape == output.shape[:1] + output.shape[2:] != output.shape[:-1]
    if output.ndim < 3 or not (calls.has_classes_first or fits_first):
        return output, labels
    return output.movedim(1, -1), labels.movedim(1, -1) if labels.shape == output.shape else labels


def _counts(labels: torch.Tensor, calls: LossCalls) -> torch.Tensor:
    return ~torch.isin(labels, torch.tensor([*calls.ignored]).to(labels))


def _factors(
    counts: torch.Tensor, mask: np.ndarray | None, weights: np.ndarray | None
) -> torch.Tensor:
    factors = counts.to("cpu", torch.float64)
    if mask is not None and factors.shape[: mask.ndim] == mask.shape:
        factors = factors * spread(mask, factors, "mask")
    return factors if weights is None else factors * spread(weights, factors, "sample weights")


def _mean(
    values: torch.Tensor, counts: torch.Tensor, mask: np.ndarray | None, weights: np.ndarray | None
) -> Score:
    factors = _factors(counts, mask, weights)
    total = torch.where(factors != 0, values.cpu() * factors, 0).sum()
    return mean_score(total.item(), factors.sum().item())


def _of_function(
    name: str, function: Any, output: torch.Tensor, labels: torch.Tensor, mask: Any, weights: Any
) -> Score:
    with RangeChecks():
        values = torch.as_tensor(function(output, labels)).detach().float()
    if values.shape[:1] == output.shape[:1]:
        return _mean(values, torch.ones_like(values), mask, weights)
    if weights is not None:
        raise SplitError(
            f"The batch has sample weights, but the weighted metric {name!r} gives shape "
            f"{tuple(values.shape)} for {len(output)} rows. Make it return one value for each row.",
            "batch",
        )
    return mean_score(values.mean().item() * len(output), len(output))


def _of_keras(
    metric: Any, output: torch.Tensor, labels: Any, calls: LossCalls, mask: Any, weights: Any
) -> Score:
    output, labels = _classes_last(output, labels, calls)
    if labels.shape != output.shape and calls.ignored:
        counts = _counts(labels, calls)
        labels, weights = labels * counts, _factors(counts, mask, weights).float().numpy()
    elif mask is not None:
        weights = _factors(torch.ones(mask.shape), mask, weights).float().numpy()
    labels, values = (tensor.float().numpy(force=True) for tensor in (labels, output))
    return keras_score(metric, labels, values, weights)


def is_keras(metric: Any) -> bool:
    return "keras" in sys.modules and isinstance(metric, sys.modules["keras"].Metric)


def _check_metric(name: str, metric: Any) -> None:
    # Calling an object that has `compute` gives one batch's value, whose mean is not the metric.
    is_function = callable(metric) and not hasattr(metric, "compute")
    if metric != "accuracy" and not is_function and not is_keras(metric):
        raise ValueError(
            "A PyTorch model's metric is 'accuracy' or a function of (output, labels), whose mean "
            f"is taken, or a Keras metric such as `keras.metrics.AUC()`; got {metric!r} for "
            f"{name!r}."
        )
