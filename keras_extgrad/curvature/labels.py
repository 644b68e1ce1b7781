"""Draws labels from the distribution that a model predicts, for the Fisher matrix."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import numpy as np
from keras import losses

from keras_extgrad import backend
from keras_extgrad.batch import passes, replicas
from keras_extgrad.compat import keras as private
from keras_extgrad.core.plan import Plan
from keras_extgrad.curvature import subject
from keras_extgrad.model import compiled
from keras_extgrad.model.model import ExtGradModel
from keras_extgrad.model.run import Data
from keras_extgrad.values import tensors
from keras_extgrad.values.types import Nested

Random = np.random.Generator


def _classes(options: Any, output: np.ndarray, random: Random) -> np.ndarray:
    scores = np.moveaxis(output, options.get("axis", -1), -1)
    if options.get("from_logits"):
        scores = np.exp(scores - scores.max(-1, keepdims=True))
    sums = scores.cumsum(-1, "float64")
    return (sums[..., :-1] <= random.random((*sums.shape[:-1], 1)) * sums[..., -1:]).sum(-1)


def _one_hot(options: Any, output: np.ndarray, random: Random) -> np.ndarray:
    axis = options.get("axis", -1)
    is_drawn = _classes(options, output, random)[..., None] == np.arange(output.shape[axis])
    return np.moveaxis(is_drawn, -1, axis)


def _bernoulli(options: Any, output: np.ndarray, random: Random) -> np.ndarray:
    is_logit = options.get("from_logits")
    return (
        random.logistic(size=output.shape) if is_logit else random.random(output.shape)
    ) < output


def _normal(options: Any, output: np.ndarray, random: Random) -> np.ndarray:
    """A mean of `n` squares is the negative log-likelihood of noise with a variance of `n / 2`."""
    return random.normal(output, np.sqrt((1, *output.shape[1:])[-1] / 2))


# Each takes the loss's options, the output and a generator.
_DRAWS: dict[Any, Callable[[Any, np.ndarray, Random], np.ndarray]] = {
    losses.sparse_categorical_crossentropy: _classes,
    losses.categorical_crossentropy: _one_hot,
    losses.binary_crossentropy: _bernoulli,
    losses.mean_squared_error: _normal,
    losses.poisson: lambda options, output, random: random.poisson(output),
}


def drawn(model: ExtGradModel, batches: Iterable[Data], seed: int | list[int]) -> Iterator[Data]:
    """`batches` with such labels, which do not depend on how the rows are batched."""
    compiled_loss, generators = private.compiled_loss(model), None
    if model._hookset.has_own_loss or compiled_loss is None:
        raise _refusal(model, "its own `compute_loss`, or no compiled loss")
    for x, y, sample_weight in batches:
        plan, data = subject.prepare(model, (x, None, None))
        with backend.autodiff.withholding(model):
            output = compiled.call(model._runtime.traces, _predict, plan, data[0])
        if not compiled_loss.built:
            compiled_loss.build(output, output)
        found = (loss for _, loss, _ in private.loss_terms(compiled_loss))
        by_path = dict(zip(private.loss_paths(compiled_loss), found, strict=True))
        leaves = keras.tree.flatten_with_path(output)
        generators = generators or np.random.default_rng(seed).spawn(len(leaves))
        labels = [
            _labels(
                model, by_path.get(path), tensors.to_numpy(tensors.widen(leaf)), _at(y, path), own
            )
            for (path, leaf), own in zip(leaves, generators, strict=True)
        ]
        if unknown := by_path.keys() - {path for path, _ in leaves}:
            raise _refusal(model, f"a loss over the several outputs at {unknown.pop()}")
        yield x, keras.tree.pack_sequence_as(output, labels), sample_weight


def _predict(plan: Plan, x: Nested) -> Nested:
    return passes.run(plan.but(recording=False), replicas.alone(x)).output


def _at(labels: Nested, path: tuple[Any, ...]) -> Any:
    """The given labels of an output, or `None` if their structure does not tell."""
    found = dict(keras.tree.flatten_with_path(labels))
    return found.get(path, next(iter(found.values())) if len(found) == 1 else None)


def _labels(model: keras.Model, loss: Any, output: np.ndarray, given: Any, random: Random) -> Any:
    if loss is None:
        return output
    function, options = getattr(loss, "fn", None), private.loss_options(loss)
    is_stock = type(loss).call is private.LossFunctionWrapper.call
    if not is_stock or function not in _DRAWS:
        raise _refusal(model, f"the loss '{loss.name}'")
    labels = _DRAWS[function](options, output, random).astype(output.dtype)
    if smoothing := options.get("label_smoothing"):  # The loss is to end up with the drawn ones.
        count = 2 if function is losses.binary_crossentropy else output.shape[options["axis"]]
        labels = (labels - smoothing / count) / (1 - smoothing)
    if (ignored := options.get("ignore_class")) is None:
        return labels
    if given is None:
        raise _refusal(model, "a loss with `ignore_class`, and no labels that say where")
    return np.where(tensors.to_numpy(given).reshape(labels.shape) == ignored, ignored, labels)


def _refusal(model: keras.Model, what: str) -> ValueError:
    return ValueError(
        f"No labels can be drawn from model '{model.name}', which has {what}. That takes one of "
        "Keras's cross-entropies, squared error or Poisson loss. Pass `empirical=True` to use the "
        "given labels."
    )
