"""Which scores of which rows are to be explained, and their gradients batch by batch."""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_extgrad.compat import keras as private
from keras_extgrad.explain.scorer import PREDICTED, Scorer
from keras_extgrad.values import structure, tensors
from keras_extgrad.values.arguments import check_counts
from keras_extgrad.values.types import Nested, Same


@dataclasses.dataclass(frozen=True)
class Answer:
    """NumPy arrays with one row for each that was asked about.

    Attributes:
        score: The scores.
        gradient: Their gradient at the site, or else at the inputs.
        value: The activation at that site, or else the inputs.
    """

    score: np.ndarray
    gradient: Any
    value: Any


class Question:
    """The arguments that all methods share, checked.

    Attributes:
        x: The inputs, as NumPy arrays.
        site: The name of the site, once an answer has been given.
    """

    site: str | None = None
    _is_checked = False

    def __init__(
        self, scorer: Scorer, x: Any, target: Any, batch_size: int, at: Any = None
    ) -> None:
        check_counts(batch_size=batch_size)
        self.batch_size, self.at = batch_size, at
        self.x = structure.map_present(ops.convert_to_numpy, scorer.as_batch(x))
        rows = {leaf.shape[:1] for leaf in structure.present(self.x)}
        if len(rows) != 1 or rows & {(), (0,)}:
            shapes = [leaf.shape for leaf in structure.present(self.x)]
            raise ValueError(f"`x` must be a batch of one or more rows, but has shapes {shapes}.")
        [(self.rows,)] = rows
        self._function = target if callable(target) else None
        self._classes = _classes(None if self._function else target, self.rows)
        self.use(scorer)

    def use(self, scorer: Scorer) -> None:
        self._scorer = scorer
        scorer.aim(self._function)

    def answer(self, x: Nested = None) -> Answer:
        """For `x`, or for the inputs themselves, which settles the predicted classes."""
        if self.at is None and not any(map(tensors.is_float, structure.present(self.x))):
            raise ValueError(
                "The inputs are integers, which have no gradient. Convert an image to floats. For "
                "tokens, call `integrated_gradients` with the Embedding layer as `at`."
            )
        x = self.x if x is None else x
        return _joined([self._ask(take(x, rows), rows) for rows in self._batches()])

    def answer_at(self, point: Nested) -> Answer:
        """With `point` in the place of the activation at the site, or else of the inputs."""
        return _joined([self._ask_at(take(point, rows), rows) for rows in self._batches()])

    def weighted_sum(
        self, weights: np.ndarray, point: Callable[[int, np.ndarray], Nested]
    ) -> Nested:
        """The sum of the gradients at several points, of which `point(index, rows)` gives one."""
        sums = []
        for rows in self._batches():
            # A few rows fill a batch with several points, unless a function may know the rows.
            together, total = 1 if self._function else self.batch_size // len(rows), None
            for start in range(0, len(weights), together):
                factors = weights[start : start + together]
                points = _joined([point(start + index, rows) for index in range(len(factors))])
                gradient = self._ask_at(points, np.tile(rows, len(factors))).gradient
                part = structure.map_present(functools.partial(_combined, factors), gradient)
                total = part if total is None else structure.map_present(np.add, total, part)
            sums.append(total)
        return _joined(sums)

    def _batches(self) -> list[np.ndarray]:
        return np.split(np.arange(self.rows), range(self.batch_size, self.rows, self.batch_size))

    def _ask_at(self, point: Nested, rows: np.ndarray) -> Answer:
        if self.at is None:
            return self._ask(point, rows)
        return self._ask(take(self.x, rows), rows, point=point)

    def _ask(self, x: Nested, rows: np.ndarray, **labels: Nested) -> Answer:
        grads = self._scorer.run(x, {"class": self._classes[rows], **labels}, self.at)
        output = _arrays(grads.output)
        if self._function is None:
            self._check_table(output.get("logits", output.get("outputs")), "logits" in output)
            self._classes[rows] = output["class"]
        if self.at is None:
            return Answer(output["score"], _arrays(grads.inputs), x)
        self.site = _single_site(grads.at, len(rows))
        return Answer(
            output["score"], *_arrays((grads.at[self.site], grads.activations[self.site]))
        )

    def _check_table(self, table: np.ndarray, is_logit: bool) -> None:
        if self._is_checked:
            return
        self._is_checked, name, count = True, self._scorer.name, table.shape[1]
        if self._classes.max() >= count:
            known = f"the classes 0 to {count - 1}" if count > 1 else "a single output, class 0"
            raise ValueError(
                f"`target` has the class {self._classes.max()}, but model '{name}' has {known}. "
                "Pass one of its own, or leave `target` out."
            )
        if not is_logit and _are_probabilities(table, self._scorer):
            warnings.warn(
                f"The outputs of model '{name}' look like probabilities, but do not come straight "
                "from a softmax or sigmoid. So they are the scores themselves, and have almost no "
                "gradient near 0 and 1. Make the activation the last step, or explain a model that "
                "ends at the logits.",
                stacklevel=2,
            )


def _are_probabilities(table: np.ndarray, model: keras.Model) -> bool:
    if table.min() < 0 or table.max() > 1:
        return False
    if table.shape[1] > 1 and np.allclose(table.sum(axis=1), 1, atol=0.01):
        return True
    layers = private.sublayers(model, recursive=True)
    return any(getattr(layer, "activation", None) is keras.activations.sigmoid for layer in layers)


def _classes(target: Any, rows: int) -> np.ndarray:
    if target is None:
        return np.full(rows, PREDICTED, "int32")
    classes = tensors.to_numpy(target)
    is_whole = classes.dtype.kind in "biuf" and np.all((classes >= 0) & (classes % 1 == 0))
    if not is_whole or classes.shape not in ((), (rows,), (rows, 1)):
        shown = repr(target) if classes.size <= 8 else f"an array of shape {classes.shape}"
        raise ValueError(
            f"`target` must be a class from 0, one for each of the {rows} rows, or a function of "
            f"the output, but is {shown}. For one-hot labels, pass their `argmax`."
        )
    return np.broadcast_to(classes.reshape(-1), rows).clip(max=2**31 - 1).astype("int32")


def _single_site(at: dict[str, Nested], rows: int) -> str:
    if len(at) != 1:
        raise ValueError(f"`at` must be one site, but comes to {list(at)}. Name one of them.")
    [(name, gradient)] = at.items()
    if not structure.is_tensor(gradient) or tuple(gradient.shape[:1]) != (rows,):
        raise ValueError(
            f"`at` must be a site that is called once and carries one tensor of {rows} rows, but "
            f"'{name}' has {tensors.describe(gradient)}. Use another, or name a tensor with `tap`."
        )
    return name


def take(value: Same, rows: np.ndarray) -> Same:
    return structure.map_present(lambda leaf: leaf[rows], value)


def _arrays(value: Nested) -> Any:
    return structure.map_present(
        lambda leaf: ops.convert_to_numpy(tensors.widen(leaf) if tensors.is_float(leaf) else leaf),
        value,
    )


def _joined(parts: list[Same]) -> Same:
    return structure.map_tensors(lambda *arrays: np.concatenate(arrays), *parts)


def _combined(factors: np.ndarray, gradient: np.ndarray) -> np.ndarray:
    by_point = gradient.reshape(len(factors), -1, *gradient.shape[1:])
    return np.einsum("i,i...->...", factors.astype(gradient.dtype), by_point)
