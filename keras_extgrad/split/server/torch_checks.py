"""Refuses values that would fail an assertion inside one of PyTorch's kernels.

On CUDA, such a failure makes the device unusable for the whole process, and so for every client.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from keras_extgrad.split.errors import SplitError
from keras_extgrad.split.server.top import check_classes


class RangeChecks(TorchFunctionMode):
    """A context that checks the arguments of such kernels, whatever function calls them."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (check := _CHECKS.get(func)) is not None:
            check(*args, **kwargs)
        return func(*args, **kwargs)


def _probabilities(input: torch.Tensor, target: torch.Tensor, *_: Any, **__: Any) -> None:
    advice = {
        "The labels": (target, "Send 0 and 1, and not -1 and 1."),
        "The server's outputs": (input, "End its model with a sigmoid, or use BCEWithLogitsLoss."),
    }
    for what, (values, fix) in advice.items():
        low, high = map(float, values.detach().aminmax()) if values.numel() else (0, 0)
        if not 0 <= low <= high <= 1:
            raise SplitError(
                f"{what} range from {low:g} to {high:g}, but binary cross-entropy takes values "
                f"from 0 to 1. {fix}",
                "batch" if low <= high else "not_finite",
            )


def _classes(function: Callable[..., Any], padding: int | None = None) -> Callable[..., None]:
    signature = inspect.signature(function)

    def check(*args: Any, **kwargs: Any) -> None:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        scores, labels = bound.arguments["input"], bound.arguments["target"]
        if not labels.is_floating_point():
            labels = labels.numpy(force=True)
            ignored = bound.arguments.get("ignore_index", padding)
            check_classes(labels[labels != ignored], scores.shape[min(scores.ndim - 1, 1)])

    return check


def _one_hot(tensor: torch.Tensor, num_classes: int = -1) -> None:
    labels = tensor.numpy(force=True)
    check_classes(labels, labels.max(initial=0) + 1 if num_classes < 0 else num_classes)


_CHECKS: dict[Any, Callable[..., None]] = {
    F.binary_cross_entropy: _probabilities,
    F.multilabel_margin_loss: _classes(F.multilabel_margin_loss, padding=-1),
    F.one_hot: _one_hot,
    **{loss: _classes(loss) for loss in (F.cross_entropy, F.nll_loss, F.multi_margin_loss)},
}
