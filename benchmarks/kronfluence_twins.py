"""kronfluence's scores for a Sequential classifier of dense and convolutional layers."""

from pathlib import Path
from typing import Any

import keras
import numpy as np
import torch
from kronfluence.analyzer import Analyzer, prepare_model
from kronfluence.arguments import FactorArguments, ScoreArguments
from kronfluence.task import Task
from torch import nn
from torch.nn import functional

Data = tuple[np.ndarray, np.ndarray]


class _Permute(nn.Module):
    def __init__(self, *order: int) -> None:
        super().__init__()
        self.order = order

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x.permute(self.order)


def module_of(net: keras.Sequential) -> nn.Module:
    """The same network with the same weights, ready for kronfluence."""
    modules: list[nn.Module] = [_Permute(0, 3, 1, 2)] * (len(net.input_shape) == 4)
    for layer in net.layers:
        if isinstance(layer, keras.layers.Flatten):
            modules += [_Permute(0, 2, 3, 1), nn.Flatten()]
        elif layer.weights:
            kernel, bias = map(torch.tensor, layer.get_weights())
            if kernel.ndim == 2:
                own, kernel = nn.Linear(*kernel.shape), kernel.T
            else:
                own = nn.Conv2d(*kernel.shape[2:], layer.kernel_size, layer.strides)
                kernel = kernel.permute(3, 2, 0, 1)
            own.weight.data, own.bias.data = kernel.contiguous(), bias
            functions = {"relu": nn.ReLU, "tanh": nn.Tanh, "linear": nn.Identity}
            modules += [own, functions[layer.activation.__name__]()]
    return prepare_model(nn.Sequential(*modules), _Classes())


class _Classes(Task):
    def compute_train_loss(self, batch: Any, model: nn.Module, sample: bool = False) -> Any:
        logits, labels = model(batch[0]), batch[1]
        if sample:
            labels = torch.multinomial(logits.detach().softmax(-1), 1)[:, 0]
        return functional.cross_entropy(logits, labels, reduction="sum")

    def compute_measurement(self, batch: Any, model: nn.Module) -> Any:
        return self.compute_train_loss(batch, model)


def scores(
    module: nn.Module,
    train: Data,
    queries: Data,
    folder: Path,
    size: int,
    *,
    empirical: bool = False,
) -> np.ndarray:
    """EK-FAC with its heuristic damping, in batches of `size`. Its files go into `folder`."""
    train_set, query_set = (
        torch.utils.data.TensorDataset(*map(torch.tensor, data)) for data in (train, queries)
    )
    analyzer = Analyzer(
        "run", module, _Classes(), cpu=True, disable_tqdm=True, output_dir=str(folder)
    )
    anew = {"overwrite_output_dir": True}
    factors = FactorArguments(strategy="ekfac", use_empirical_fisher=empirical)
    analyzer.fit_all_factors("f", train_set, size, factor_args=factors, **anew)
    options = ScoreArguments(damping_factor=None)
    sizes = {"per_device_query_batch_size": len(query_set), "per_device_train_batch_size": size}
    analyzer.compute_pairwise_scores(
        "s", "f", query_set, train_set, score_args=options, **sizes, **anew
    )
    return analyzer.load_pairwise_scores("s")["all_modules"].numpy()
