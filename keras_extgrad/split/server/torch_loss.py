"""A PyTorch loss, with the sample weights, masks and label checks that Keras users expect."""

import copy
import inspect
import math
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from keras_extgrad.split.errors import SplitError
from keras_extgrad.split.server.top import Batch, check_classes
from keras_extgrad.split.server.torch_checks import RangeChecks

_BY_CLASS = (nn.CrossEntropyLoss, nn.NLLLoss, F.cross_entropy, F.nll_loss)
_BY_ELEMENT = (
    *(nn.BCELoss, F.binary_cross_entropy),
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
        self._sums = self._options.get("reduction") == "sum"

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
        """Returns these rows' part of the whole batch's loss, reduced as Keras reduces it."""
        mask = batch.mask if batch.mask is not None and output.ndim > batch.mask.ndim else None
        has_classes = self._kind in _BY_CLASS and not labels.is_floating_point()
        with RangeChecks():
            if mask is None and batch.sample_weight is None and not (has_classes and batch.is_part):
                loss = self._loss(output, labels).mean()
                # PyTorch's own mean is NaN if all labels are ignored, or have the weight 0.
                if not (has_classes and loss.isnan()):
                    return loss if self._sums or batch.share == 1 else loss * batch.share
            losses = self._unreduced(output, labels)
        if not losses.ndim:
            raise SplitError(
                "The batch has sample weights or a mask, but the server's loss gives one number "
                "for the whole batch. Make it return one for each example.",
                "batch",
            )
        counted = self._counted(labels, losses) if has_classes else torch.ones_like(losses)
        if is_masked := mask is not None and losses.shape[: mask.ndim] == mask.shape:
            kept = spread(mask, losses, "mask")
            losses, counted = torch.where(kept > 0, losses, 0), counted * kept
        if batch.sample_weight is not None:
            losses = losses * spread(batch.sample_weight, losses, "sample weights")
        if self._sums:
            return losses.sum()
        if self._options.get("reduction") == "batchmean":
            return losses.sum() / len(losses) * batch.share
        if has_classes and batch.all_labels is not None and not is_masked:
            return _mean(losses, self._divisor(batch.all_labels, output))
        return _mean(losses, counted.sum()) * batch.share

    def attempt(self, output: torch.Tensor, labels: torch.Tensor) -> float:
        """The loss of made-up values, or NaN if it does not take them."""
        try:
            with torch.no_grad(), RangeChecks():
                loss = (
                    copy.deepcopy(self._loss) if isinstance(self._loss, nn.Module) else self._loss
                )
                return loss(output, labels).mean().item()
        except Exception:
            return math.nan

    def _divisor(self, classes: np.ndarray, output: torch.Tensor) -> torch.Tensor:
        """What the mean loss of a batch with these labels is divided by."""
        check_classes(classes[classes != self._options.get("ignore_index", -100)], output.shape[1])
        labels = torch.tensor(classes, dtype=torch.int64, device=output.device)
        return self._counted(labels, output).sum()

    def _counted(self, labels: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
        """What each label adds to the divisor of the mean, which PyTorch weights by class."""
        present = labels != self._options.get("ignore_index", -100)
        weight = getattr(self._loss, "weight", self._options.get("weight"))
        return present.to(like.dtype) * (1 if weight is None else weight[labels * present])


def _mean(losses: torch.Tensor, divisor: torch.Tensor) -> torch.Tensor:
    """Zero if nothing counts, as in Keras."""
    return losses.sum() / torch.where(divisor == 0, math.inf, divisor)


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


def spread(factors: np.ndarray, losses: torch.Tensor, what: str) -> torch.Tensor:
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
