"""A PyTorch loss, with the sample weights, masks and label checks that Keras users expect."""

import copy
import inspect
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from keras_extgrad.split.errors import SplitError
from keras_extgrad.split.server.top import Batch
from keras_extgrad.split.server.torch_checks import RangeChecks

_BY_CLASS = (nn.CrossEntropyLoss, nn.NLLLoss, F.cross_entropy, F.nll_loss)
_OF_PROBABILITY = (nn.BCELoss, F.binary_cross_entropy)
_BY_ELEMENT = (
    *_OF_PROBABILITY,
    *(nn.BCEWithLogitsLoss, F.binary_cross_entropy_with_logits),
    *(nn.MSELoss, F.mse_loss, nn.L1Loss, F.l1_loss),
    *(nn.HuberLoss, F.huber_loss, nn.SmoothL1Loss, F.smooth_l1_loss),
)


class TorchLoss:
    """Wraps `loss(output, labels)`, which gives a mean or one value for each example."""

    def __init__(self, loss: Callable[..., torch.Tensor]) -> None:
        if not callable(loss) or isinstance(loss, type):
            raise TypeError(
                f"A PyTorch model needs a loss such as `torch.nn.CrossEntropyLoss()`, got {loss!r}."
            )
        self._loss = loss
        self._unreduced = _without_reduction(loss)
        self._options = (
            loss.keywords if isinstance(loss, partial) else getattr(loss, "__dict__", {})
        )
        self._kind = loss.func if isinstance(loss, partial) else loss
        if isinstance(loss, nn.Module):
            self._kind = type(loss)
        self.sums = self._options.get("reduction") == "sum"
        self.class_axis = 1 if self._kind in _BY_CLASS else -1
        self.threshold = 0.5 if self._kind in _OF_PROBABILITY else 0.0

    def labels(self, labels: np.ndarray, output: torch.Tensor) -> torch.Tensor:
        """Checks the labels against the output, and returns them as the loss takes them."""
        shape = tuple(output.shape)
        is_float = labels.dtype.kind == "f"
        if self._kind in _BY_ELEMENT:
            labels, is_float = _reshape(labels, shape, shape), True
        elif self._kind in _BY_CLASS and not (is_float and labels.shape == shape):
            if is_float:
                raise SplitError(
                    f"The labels have dtype {labels.dtype}, but the server's loss takes integer "
                    f"classes, or probabilities of shape {shape}. Cast them to an integer dtype.",
                    "batch",
                )
            labels = _reshape(labels, shape[:1] + shape[2:], shape)
        dtype = output.dtype if is_float else torch.int64
        return torch.tensor(labels, dtype=dtype, device=output.device)

    def __call__(self, output: torch.Tensor, labels: torch.Tensor, batch: Batch) -> torch.Tensor:
        """Returns the loss, reduced as Keras reduces it."""
        mask = batch.mask if batch.mask is not None and output.ndim > batch.mask.ndim else None
        with RangeChecks():
            if mask is None and batch.sample_weight is None:
                return self._loss(output, labels).mean()
            losses = self._unreduced(output, labels)
        if not losses.ndim:
            raise SplitError(
                "The batch has sample weights or a mask, but the server's loss gives one number "
                "for the whole batch. Make it return one for each example.",
                "batch",
            )
        counted = self._counted(labels, losses)
        if mask is not None and losses.shape[: mask.ndim] == mask.shape:
            kept = _spread(mask, losses, "mask")
            losses, counted = torch.where(kept > 0, losses, 0), counted * kept
        if batch.sample_weight is not None:
            losses = losses * _spread(batch.sample_weight, losses, "sample weights")
        if self.sums:
            return losses.sum()
        if self._options.get("reduction") == "batchmean":
            return losses.sum() / len(losses)
        return losses.sum() / counted.sum().clamp(min=1e-12)

    def _counted(self, labels: torch.Tensor, losses: torch.Tensor) -> torch.Tensor:
        """What each loss adds to the divisor of the mean, which PyTorch weights by class."""
        if self._kind not in _BY_CLASS or labels.is_floating_point():
            return torch.ones_like(losses)
        present = labels != self._options.get("ignore_index", -100)
        weight = getattr(self._loss, "weight", self._options.get("weight"))
        return present.to(losses.dtype) * (1 if weight is None else weight[labels * present])


def _without_reduction(loss: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    if hasattr(loss, "reduction"):
        unreduced = copy.copy(loss)
        unreduced.reduction = "none"
        return unreduced
    if "reduction" in inspect.signature(loss).parameters:
        return partial(loss, reduction="none")
    return loss


def _reshape(labels: np.ndarray, shape: tuple[int, ...], output: tuple[int, ...]) -> np.ndarray:
    # PyTorch would broadcast (n,) against (n, 1), and silently give another loss.
    if labels.shape not in (shape, (*shape, 1)) and (*labels.shape, 1) != shape:
        raise SplitError(
            f"The labels have shape {labels.shape}, but for its output of shape {output} the "
            f"server's loss takes labels of shape {shape}.",
            "batch",
        )
    return labels.reshape(shape)


def _spread(factors: np.ndarray, losses: torch.Tensor, what: str) -> torch.Tensor:
    if factors.ndim > 1 and factors.shape[-1] == 1:
        factors = factors[..., 0]
    if losses.shape[: factors.ndim] != factors.shape:
        raise SplitError(
            f"The {what} of shape {factors.shape} cannot weigh losses of shape "
            f"{tuple(losses.shape)}. Give one for each row, or for each loss.",
            "batch",
        )
    padded = factors.reshape(factors.shape + (1,) * (losses.ndim - factors.ndim))
    return torch.tensor(padded, dtype=losses.dtype, device=losses.device)
