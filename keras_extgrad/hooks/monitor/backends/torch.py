"""Measures on PyTorch, where a tensor on the CPU is measured in Python numbers."""

import keras
import numpy as np
import torch
from torch.distributed.tensor import DTensor

from keras_extgrad import backend
from keras_extgrad.backend.torch import transforms
from keras_extgrad.values.types import Native, Tensor, Tensors

from . import base


def _ordinary_measures(value: Native) -> tuple[float, ...] | None:
    """`measures_of` in a few microseconds, for a finite tensor that the host can read at once."""
    if not value.is_cpu or value.dtype != torch.float32:
        return None
    flat = value if value.ndim == 1 else value.flatten()
    square, size = flat.dot(flat).item(), flat.numel()
    # PyTorch's own count is over ten times slower where zeros come at random, as behind a ReLU.
    nonzero = np.count_nonzero(flat.numpy(force=True) != 0)
    is_ordinary = base.SQUARES[0] < square < base.SQUARES[1] or not nonzero
    return (square**0.5, size - nonzero, 0, size) if is_ordinary else None


def _measures(value: Native) -> Tensor:
    with keras.device(str(value.device)):
        return base.measures_of(value, may_branch=value.is_cpu)


class _StepTable(base.StepTable):
    def _set_row(self, variable: torch.Tensor, row: Native, value: Native) -> None:
        # With a tensor as an index, the host would wait for the device to read it.
        variable.index_copy_(0, row[None].to(variable.device).long(), value[None].to(variable))


class Measuring(base.Measuring):
    step_table = _StepTable

    def measure(self, values: list[Native]) -> Tensor:
        if any(isinstance(x, DTensor) for x in values):  # Only one is gathered at a time.
            whole = (x.full_tensor() if isinstance(x, DTensor) else x for x in values)
            return torch.cat([self.measure([x]) for x in whole])
        values = [transforms.unwrapped(x) if transforms.is_wrapped(x) else x for x in values]
        with transforms.outside():
            values = [x.detach() if x.requires_grad else x for x in values]
            rows = list(map(_ordinary_measures, values))
            if all(rows):
                return backend.values.here(torch.from_numpy(np.array(rows, np.float32)))
            return torch.stack([backend.values.here(_measures(x.detach())) for x in values])

    # Each step pays for these two, and `keras.ops` takes longer to check dtypes than they take.

    def join(self, blocks: Tensors) -> Tensor:
        return torch.cat(blocks)

    def statistics(self, rows: Native) -> Tensor:
        norm, zeros, nonfinite, size = rows.unbind(1)
        share = (zeros / size).masked_fill_(size.logical_not(), 0)
        return torch.stack([norm.abs(), share, nonfinite], 1).flatten()
