"""A `torch.nn.Module` as the server's half."""

import contextlib
import dataclasses
import inspect
import math
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from keras_extgrad import pytorch
from keras_extgrad.split.devices import are_distributed
from keras_extgrad.split.errors import SplitError
from keras_extgrad.split.server import randomness
from keras_extgrad.split.server.accumulation import Accumulator, Turn
from keras_extgrad.split.server.top import Batch, Result
from keras_extgrad.split.server.torch_loss import TorchLoss
from keras_extgrad.split.server.torch_metrics import LossCalls, TorchMetrics, is_keras

Tensors = dict[str, torch.Tensor]


@dataclasses.dataclass
class _Update:
    gradients: Tensors
    buffers: Tensors


class TorchTop:
    """Implements `Top`. A training pass works on copies of the buffers, which `apply` adopts."""

    accumulates = True

    def __init__(
        self,
        module: Any,
        loss: Any,
        optimizer: Any,
        metrics: Mapping[str, Any],
        weighted: Collection[str],
        scheduler: Any,
    ) -> None:
        if optimizer is not None:
            _check_optimizer(optimizer, module)
        self._module, self._optimizer, self._scheduler = module, optimizer, scheduler
        self._loss = None if loss is None else TorchLoss(loss)
        self._metrics = self._loss and TorchMetrics(metrics, weighted, module, self._loss)
        self._accumulator = Accumulator()
        devices = {tensor.device for tensor in (*module.parameters(), *module.buffers())}
        self.generators = randomness.of_torch(devices) | randomness.PYTHON_AND_NUMPY
        self.tolerance = max(1e-4, 8 * torch.finfo(self._like().dtype).eps)
        self._takes_mask = "mask" in inspect.signature(module.forward).parameters
        self.metric_names = list(metrics)
        self.is_distributed = are_distributed(*filter(is_keras, metrics.values()))
        self.has_loss, self.trains = loss is not None, optimizer is not None
        # Layers that were put in eval mode inside a training model (frozen statistics) stay so.
        self._frozen = [m for m in module.modules() if module.training and not m.training]

    def infer(self, batch: Batch) -> Result:
        with torch.no_grad():
            output = self._call(self._inputs(batch), batch, {}, training=False)
            result = Result() if batch.labels is None else self._score(output, batch)[1]
        result.output = _array(output)
        return result

    @torch.enable_grad()
    def differentiate(self, batch: Batch) -> Result:
        inputs, buffers = self._inputs(batch), self._buffers()
        output = self._call(inputs, batch, buffers, training=batch.training)
        objective, result = self._score(output, batch)
        result.gradients, gradients = _backward(objective, None, inputs, self._parameters())
        result.update = _Update(gradients, buffers)
        if batch.is_part:
            result.part = dataclasses.replace(batch, activations=[_array(output)])
        return result

    @torch.enable_grad()
    def loss_gradient(self, part: Batch) -> np.ndarray:
        assert self._loss is not None and part.labels is not None
        (output,) = self._inputs(part)
        loss = self._loss(output.clone(), self._loss.labels(part.labels, output), part)
        return _backward(loss, None, [output], {})[0][0]

    @torch.enable_grad()
    def forward(self, batch: Batch) -> tuple[np.ndarray, Callable[[np.ndarray], Result]]:
        inputs, buffers = self._inputs(batch), self._buffers()
        # Another step may change the parameters before this one's backward pass reads them.
        parameters = {name: p.clone() for name, p in self._parameters().items()}
        is_seeded, device = batch.seed is not None, inputs[0].device
        with pytorch.seeded(batch.seed or 0, device) if is_seeded else contextlib.nullcontext():
            output = self._call(inputs, batch, buffers | parameters, training=batch.training)

        def backward(gradient: np.ndarray) -> Result:
            seed = torch.from_numpy(gradient).to(output)
            below, gradients = _backward(output, seed, inputs, parameters)
            return Result(gradients=below, update=_Update(gradients, buffers))

        return _array(output), backward

    @torch.no_grad()
    def apply(self, updates: list[_Update], weights: list[float], turn: Turn) -> None:
        if self._optimizer is None:
            return
        sums: Tensors = {}
        for update, weight in zip(updates, weights, strict=True):
            for name, gradient in update.gradients.items():
                term = gradient if weight == 1 else gradient * weight
                sums[name] = sums[name] + term if name in sums else term
        if (gradients := self._accumulator.add(turn, sums)) is not None:
            for name, parameter in self._module.named_parameters():
                parameter.grad = gradients.get(name)
            self._optimizer.step()
            self._optimizer.zero_grad()
            if self._scheduler is not None:
                self._scheduler.step()
        for name, buffer in self._module.named_buffers():
            values = [update.buffers[name] for update in updates]
            average = len(values) > 1 and buffer.is_floating_point()
            buffer.copy_(torch.stack(values).mean(0) if average else values[-1])

    def size(self) -> int:
        tensors = [*self._module.parameters(), *self._module.buffers()]
        return sum(t.nbytes for t in tensors if not torch.nn.parameter.is_lazy(t))

    def state(self) -> Any:
        state = {name: part.state_dict() for name, part in self._parts().items()}
        return _map({**state, "accumulated": self._accumulator.sums}, torch.Tensor, _array)

    def load(self, state: Any) -> None:
        state = _map(state, np.ndarray, torch.from_numpy)
        for name, part in self._parts().items():
            if name in state:
                part.load_state_dict(state[name])
        parameters = dict(self._module.named_parameters())
        self._accumulator.sums = {
            client: {name: total.to(parameters[name]) for name, total in sums.items()}
            for client, sums in state.get("accumulated", {}).items()
        }

    def named(self, state: Any) -> dict[str, np.ndarray]:
        return {name: v for name, v in state["model"].items() if isinstance(v, np.ndarray)}

    def export(self, path: Path) -> None:
        state = _map(self._module.state_dict(), torch.Tensor, lambda t: t.to("cpu", copy=True))
        if path.suffix == ".safetensors":
            safetensors.torch.save_file({name: t.contiguous() for name, t in state.items()}, path)
        else:
            torch.save(state, path)

    def _parts(self) -> dict[str, Any]:
        parts = {"model": self._module, "optimizer": self._optimizer, "scheduler": self._scheduler}
        return {name: part for name, part in parts.items() if part is not None}

    def _parameters(self) -> Tensors:
        if self._optimizer is None:
            return {}
        return {name: p for name, p in self._module.named_parameters() if p.requires_grad}

    def _buffers(self) -> Tensors:
        return {name: buffer.clone() for name, buffer in self._module.named_buffers()}

    def _like(self) -> torch.Tensor:
        """A tensor with the dtype and the device that the module computes in."""
        return next(self._module.parameters(), torch.empty(0))

    def _inputs(self, batch: Batch) -> list[torch.Tensor]:
        like = self._like()
        return [torch.from_numpy(array).to(like).requires_grad_() for array in batch.activations]

    def _call(
        self, inputs: list[torch.Tensor], batch: Batch, stand_ins: Tensors, *, training: bool
    ) -> torch.Tensor:
        if training != self._module.training:
            self._module.train(training)
            for module in self._frozen:
                module.training = False
        args = tuple(x.clone() for x in inputs)  # The first op may work in place.
        kwargs = {}
        if batch.mask is not None and self._takes_mask:
            kwargs["mask"] = torch.from_numpy(batch.mask).to(inputs[0].device)
        resting = (part for part in self._module.modules() if not part.training)
        with pytorch.differentiable(resting if torch.is_grad_enabled() else ()):
            if stand_ins:
                output = torch.func.functional_call(self._module, stand_ins, args, kwargs)
            else:
                output = self._module(*args, **kwargs)
        if not isinstance(output, torch.Tensor):
            raise SplitError(f"The server's model must return one tensor, not {type(output)}.")
        return output

    def _score(self, output: torch.Tensor, batch: Batch) -> tuple[torch.Tensor, Result]:
        """Returns these rows' part of the whole batch's loss, and the figures to report."""
        assert self._loss and self._metrics and batch.labels is not None
        labels, calls = self._loss.labels(batch.labels, output), LossCalls(output)
        with calls if self.metric_names else contextlib.nullcontext():
            objective = self._loss(output, labels, batch)
        scores = self._metrics.scores(output.detach(), labels, batch, calls)
        return objective, Result(loss=objective.item() / batch.share, scores=scores)


def _backward(
    output: torch.Tensor, seed: torch.Tensor | None, inputs: list[torch.Tensor], parameters: Tensors
) -> tuple[list[np.ndarray], Tensors]:
    """Returns the gradients of the inputs and of the parameters, and leaves `.grad` alone."""
    sources = [*inputs, *parameters.values()]
    found = pytorch.grad(output, sources, seed, retain_graph=seed is not None, allow_unused=True)
    below = [torch.zeros_like(x) if g is None else g for x, g in zip(inputs, found, strict=False)]
    named = zip(parameters, found[len(inputs) :], strict=True)
    gradients = {name: gradient for name, gradient in named if gradient is not None}
    # A sum is the quickest test; only one that overflows needs the exact one.
    total = sum(gradient.sum().to(output.device) for gradient in gradients.values())
    for name, gradient in () if math.isfinite(total) else gradients.items():
        if not gradient.isfinite().all():
            raise SplitError(
                f"The gradient of the server's {name!r} is not finite. Scale the activations "
                "down, or lower the learning rate.",
                "not_finite",
            )
    return [_array(gradient) for gradient in below], gradients


def _check_optimizer(optimizer: Any, module: torch.nn.Module) -> None:
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(
            "A PyTorch model needs an optimizer such as `torch.optim.Adam(top.parameters())`, "
            f"got {optimizer!r}."
        )
    own = set(module.parameters())
    if not all(p in own for group in optimizer.param_groups for p in group["params"]):
        raise ValueError(
            "The optimizer holds parameters that are not the server model's, and would never "
            "train. Build it from `top.parameters()`."
        )


def _array(tensor: torch.Tensor) -> np.ndarray:
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)


def _map(tree: Any, kind: type, convert: Callable[[Any], Any]) -> Any:
    if isinstance(tree, dict):
        return {key: _map(value, kind, convert) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        return type(tree)(_map(value, kind, convert) for value in tree)
    return convert(tree) if isinstance(tree, kind) else tree
