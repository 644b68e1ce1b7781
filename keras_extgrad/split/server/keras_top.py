"""A Keras model as the server's half."""

import dataclasses
import sys
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_extgrad import backend, derivatives
from keras_extgrad.compat import keras as private
from keras_extgrad.model.gradients import Gradients
from keras_extgrad.model.model import ExtGradModel
from keras_extgrad.model.run import Run
from keras_extgrad.protocol.hook import Participant, overrides
from keras_extgrad.split.devices import are_distributed
from keras_extgrad.split.errors import SplitError
from keras_extgrad.split.server import parts, randomness
from keras_extgrad.split.server.accumulation import Accumulator, Turn
from keras_extgrad.split.server.tallies import Score, keras_score
from keras_extgrad.split.server.top import Batch, Result, check_classes
from keras_extgrad.values import structure
from keras_extgrad.values.types import Tensors


@dataclasses.dataclass
class _Update:
    gradients: Gradients
    statistics: Tensors


class _Masked(keras.Layer):
    """Gives the first of two inputs, with the second as its mask."""

    def call(self, inputs: list[Any]) -> Any:
        return ops.copy(inputs[0])

    def compute_mask(self, inputs: list[Any], previous_mask: Any = None) -> Any:
        return ops.cast(inputs[1], "bool")


class _Served(ExtGradModel):
    """Runs `top` on a dict with the list `activations`, and perhaps a `mask` for the first."""

    def __init__(self, top: keras.Model) -> None:
        super().__init__(top, name="served")
        self.masked = _Masked(dtype=top.dtype_policy, name="masked")
        self.masked.build(None)  # Keras warns of a layer that stays unbuilt, as without a mask.

    def call(self, inputs: Any, training: bool | None = None) -> Any:  # type: ignore[override]
        first, *others = inputs["activations"]
        if "mask" in inputs:
            first = self.masked([first, inputs["mask"]])
        output = super().call([first, *others] if others else first, training=training)
        if keras.tree.is_nested(output):
            raise SplitError(f"The server's model must return one tensor, not {type(output)}.")
        return output


class KerasTop:
    """Implements `Top` on any backend. Moving statistics wait, with the gradients, for `apply`."""

    tolerance = 1e-4

    def __init__(
        self,
        top: keras.Model,
        loss: Any,
        optimizer: Any,
        metrics: Mapping[str, Any],
        weighted: Collection[str],
    ) -> None:
        if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
            raise ValueError(
                "A server cannot skip a step by itself, as LossScaleOptimizer does. Give its "
                "optimizer a fixed `loss_scale_factor` instead."
            )
        self._top, self._model, self.trains = top, _Served(top), optimizer is not None
        self._loss = None if loss is None else keras.losses.get(loss)
        self._model.compile(optimizer=optimizer, loss=self._loss, auto_scale_loss=False)
        self._metrics = {name: _metric(metric) for name, metric in metrics.items()}
        cut = 0.0 if getattr(self._loss, "from_logits", False) else 0.5
        self._accuracies = {
            "binary": keras.metrics.MeanMetricWrapper(keras.metrics.binary_accuracy, threshold=cut),
            "one_hot": keras.metrics.CategoricalAccuracy(),
            "sparse": keras.metrics.SparseCategoricalAccuracy(),
        }
        used = [metric or self._accuracies["sparse"] for metric in self._metrics.values()]
        self.is_distributed = are_distributed(top, self._model.optimizer, *used)
        self._weighted, self._accumulator = weighted, Accumulator()
        self._classes: dict[Any, int] = {}
        self._shapes: list[tuple[int, ...]] | None = None
        self.metric_names, self.has_loss = list(metrics), loss is not None
        self.generators: dict[str, randomness.Generator] = {}
        # On the PyTorch backend, a `Dropout` without a seed draws from PyTorch's global generator.
        if "torch" in sys.modules and isinstance(top, sys.modules["torch"].nn.Module):
            self.generators = randomness.of_torch([ops.zeros(()).device])

    @property
    def accumulates(self) -> bool:
        """Only gradients can be held back, and not what else a layer does in a step."""
        layers = private.sublayers(self._top, recursive=True)
        return self._accumulates_itself or not (
            any(isinstance(one, Participant) and overrides(one, "on_update") for one in layers)
            or any(weight.overwrite_with_gradient for weight in self._top.trainable_weights)
        )

    @property
    def _accumulates_itself(self) -> bool:
        return not self.trains or bool(self._model.optimizer.gradient_accumulation_steps)

    def infer(self, batch: Batch) -> Result:
        x = self._inputs(batch)
        output = self._model(x, training=False)
        if batch.labels is None:
            return Result(_array(output))
        y, weights = self._targets(batch)
        loss = self._model.compute_loss(x, y, output, weights, training=False)
        return Result(_array(output), float(_array(loss)), self._score(output, batch))

    def differentiate(self, batch: Batch) -> Result:
        run, statistics = self._record(batch, *self._targets(batch))
        gradients = run.backward()
        result = _result(gradients, batch.share, statistics)
        result.loss, result.scores = float(_array(gradients.loss)), self._score(run.output, batch)
        if batch.is_part:
            mask = private.get_mask(run.output)
            output, mask = _array(run.output), None if mask is None else _array(mask)
            result.part = dataclasses.replace(batch, activations=[output], mask=mask)
        return result

    def loss_gradient(self, part: Batch) -> np.ndarray:
        if self._model._borrows_loss:
            raise parts.refusal("its model has a `compute_loss` of its own")
        loss, (y, weights) = self._loss, self._targets(part)
        loss = loss if isinstance(loss, keras.Loss) else private.LossFunctionWrapper(loss)

        def share_of_loss(output: Any) -> Any:
            if part.mask is not None:
                private.set_mask(output, ops.convert_to_tensor(part.mask))
            return loss(y, output, weights) * part.share

        return _array(derivatives.grad(share_of_loss)(_tensor(part.activations[0])))

    def forward(self, batch: Batch) -> tuple[np.ndarray, Callable[[np.ndarray], Result]]:
        if batch.seed is not None:
            self._inputs(batch)
            for index, state in enumerate(self._seed_states()):
                state.assign(np.array([batch.seed, index], state.dtype))
        run, statistics = self._record(batch, snapshot=True)

        def backward(gradient: np.ndarray) -> Result:
            # Divided and multiplied again, so that the parts of a batch share the penalties.
            return _result(run.backward(gradient / batch.share, keep=True), batch.share, statistics)

        return _array(run.output), backward

    def apply(self, updates: list[_Update], weights: list[float], turn: Turn) -> None:
        if not self.trains:
            return
        pairs = zip(updates, weights, strict=True)
        terms = [u.gradients if weight == 1 else u.gradients * weight for u, weight in pairs]
        total = sum(terms[1:], terms[0])
        if turn.batches == 1 or self._accumulates_itself:
            self._accumulator.sums.pop(turn.client, None)
            self._model.apply_gradients(total)
        else:
            self._accumulate(total, turn)
        columns = zip(*(update.statistics for update in updates), strict=True)
        for variable, values in zip(self._statistics(), columns, strict=True):
            is_mean = len(values) > 1 and "float" in variable.dtype
            variable.assign(sum(values) / len(values) if is_mean else values[-1])

    def size(self) -> int:
        return sum(4 * int(np.prod(weight.shape)) for weight in self._top.weights)

    def state(self) -> Any:
        optimizer = self._model.optimizer
        slots = optimizer.variables if self.trains and optimizer.built else []
        return {
            "shapes": self._shapes,
            "variables": [_array(variable) for variable in self._top.variables],
            "optimizer": [_array(slot) for slot in slots],
            "accumulated": _map_sums(_array, self._accumulator.sums),
        }

    def load(self, state: Any) -> None:
        if state["shapes"] is not None:
            self._inputs(Batch([np.zeros(shape, "float32") for shape in state["shapes"]]))
        _assign(self._top.variables, state["variables"])
        self._accumulator.sums = _map_sums(ops.convert_to_tensor, state.get("accumulated", {}))
        if self.trains and state["optimizer"]:
            if not self._model.optimizer.built:
                self._model.optimizer.build(self._model.trainable_variables)
            _assign(self._model.optimizer.variables, state["optimizer"])

    def named(self, state: Any) -> dict[str, np.ndarray]:
        pairs = zip(self._top.variables, state["variables"], strict=True)
        return {variable.path: value for variable, value in pairs}

    def export(self, path: Path) -> None:
        (self._top.save_weights if path.name.endswith(".weights.h5") else self._top.save)(path)

    def _accumulate(self, total: Gradients, turn: Turn) -> None:
        dense = [*map(backend.values.dense, total.weights or ())]
        found = {index: gradient for index, gradient in enumerate(dense) if gradient is not None}
        if (means := self._accumulator.add(turn, found)) is not None:
            self._model.apply_gradients(total.replace(weights=[*map(means.get, range(len(dense)))]))

    def _targets(self, batch: Batch) -> tuple[Any, Any]:
        """The labels and their weights, which undo the scaling of a summed loss by `share`."""
        assert batch.labels is not None
        weights = batch.sample_weight
        if batch.share < 1 and getattr(self._loss, "reduction", "mean") in ("sum", "none", None):
            weights = np.asarray((1.0 if weights is None else weights) / batch.share)
        return _tensor(batch.labels), None if weights is None else _tensor(weights)

    def _inputs(self, batch: Batch) -> dict[str, Any]:
        x: dict[str, Any] = {"activations": [_tensor(array) for array in batch.activations]}
        if batch.mask is not None:
            x["mask"] = ops.convert_to_tensor(batch.mask)
        key = (batch.mask is None, *(array.shape[1:] for array in batch.activations))
        if key not in self._classes:  # This also builds the model.
            specs = keras.tree.map_structure(lambda t: keras.KerasTensor(t.shape, t.dtype), x)
            self._classes = {key: self._model(specs).shape[-1]}
            self._shapes = [(1, *array.shape[1:]) for array in batch.activations]
        name = getattr(getattr(self._loss, "fn", self._loss), "__name__", "")
        if batch.labels is not None and name == "sparse_categorical_crossentropy":
            if (batch.labels % 1).any():
                raise SplitError(
                    f"The labels are {batch.labels.dtype} values with fractions, but the server's "
                    "loss takes whole class numbers.",
                    "batch",
                )
            config = self._loss.get_config() if isinstance(self._loss, keras.Loss) else {}
            ignored = config.get("ignore_class")
            check_classes(batch.labels[batch.labels != ignored], self._classes[key])
        return x

    def _record(
        self, batch: Batch, y: Any = None, weights: Any = None, **options: Any
    ) -> tuple[Run, Tensors]:
        """Records a forward pass, and returns the statistics that it would have left."""
        x, variables = self._inputs(batch), self._statistics()
        before = _values(variables)
        try:
            run = self._model.record(x, y, weights, batch.training, **options)
            return run, _values(variables)
        finally:
            _assign(variables, before)

    def _statistics(self) -> list[keras.Variable]:
        """The weights that were made to be assigned, and not to be trained or frozen."""
        layers = [self._top, *private.sublayers(self._top, recursive=True)]
        parameters = {id(weight) for layer in layers for weight in private.own_parameters(layer)}
        return [w for w in self._top.non_trainable_weights if id(w) not in parameters]

    def _seed_states(self) -> list[keras.Variable]:
        weights = set(map(id, self._top.weights))
        return [v for v in self._top.variables if id(v) not in weights and v.shape == (2,)]

    def _score(self, output: Any, batch: Batch) -> dict[str, Score]:
        assert batch.labels is not None
        output = output if len(output.shape) > 1 else output[:, None]
        scores = {}
        for name, metric in self._metrics.items():
            if metric is None:
                metric = self._accuracy(output, batch.labels)
            weights = batch.sample_weight if name in self._weighted else None
            weights = None if weights is None else _tensor(weights)
            scores[name] = keras_score(metric, _tensor(batch.labels), output, weights)
        return scores

    def _accuracy(self, output: Any, labels: np.ndarray) -> keras.Metric:
        """The one that `compile` would choose for these shapes."""
        if output.shape[-1] == 1:
            return self._accuracies["binary"]
        return self._accuracies["one_hot" if labels.shape == tuple(output.shape) else "sparse"]


def _metric(metric: Any) -> keras.Metric | None:
    """None stands for accuracy, whose kind depends on the shapes."""
    if metric in ("accuracy", "acc"):
        return None
    found = keras.metrics.get(metric)
    return found if isinstance(found, keras.Metric) else keras.metrics.MeanMetricWrapper(found)


def _result(gradients: Gradients, share: float, statistics: Tensors) -> Result:
    gradients = gradients if share == 1 else gradients * share
    if not backend.values.all_finite(structure.present(gradients.weights)):
        raise SplitError(
            "A gradient of the server's weights is not finite. Scale the activations down, or "
            "lower the learning rate.",
            "not_finite",
        )
    below = [_array(gradient) for gradient in gradients.inputs["activations"]]
    gradients.inputs = gradients.output = None
    return Result(gradients=below, update=_Update(gradients, statistics))


def _map_sums(convert: Callable[[Any], Any], sums: dict[str, dict]) -> dict[str, dict]:
    return {client: {k: convert(v) for k, v in own.items()} for client, own in sums.items()}


def _values(variables: list[keras.Variable]) -> Tensors:
    return [backend.values.hold(variable.value, copy=True) for variable in variables]


def _assign(variables: list[keras.Variable], values: list[Any]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)


def _tensor(array: np.ndarray) -> Any:
    return ops.convert_to_tensor(array, keras.config.floatx() if array.dtype.kind == "f" else None)


def _array(value: Any) -> np.ndarray:
    array = ops.convert_to_numpy(value)
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array
