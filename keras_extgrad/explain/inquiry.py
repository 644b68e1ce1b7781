"""Checks the arguments that all methods share, and takes the rows through a method in batches."""

import dataclasses
import itertools
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import keras
import numpy as np
from keras import ops

from keras_extgrad.compat import keras as private
from keras_extgrad.explain import scorer
from keras_extgrad.explain.question import Answer, Question, joined, take
from keras_extgrad.model import reading, tasks
from keras_extgrad.values import structure, tensors
from keras_extgrad.values.arguments import check_counts
from keras_extgrad.values.types import Nested

_Result = TypeVar("_Result")


class Inquiry:
    """One call of a method.

    Attributes:
        first: The first batch of a dataset, or else all rows.
        scorer: What gives the gradients: at the inputs, unless a method has chosen otherwise.
        count: The number of rows, or `None` for a dataset.
        task: The model, if it has a preprocessor.
    """

    def __init__(
        self, model: keras.Model, x: Any, target: Any, batch_size: int, verbose: int | str
    ) -> None:
        check_counts(batch_size=batch_size)
        self._scorers = scorer.of(model)
        self.scorer, self._is_list = self._scorers.plain(), False
        self.task, self._room, self._verbose = tasks.of(self.scorer.wrapped), batch_size, verbose
        self._function = self._scorers.settled(target) if callable(target) else None
        self._target: Any = None if callable(target) else target
        self._is_dataset, self._done = reading.is_dataset(x), 0
        batches = (b[0] for b in reading.batches(x, verbose=verbose)) if self._is_dataset else [x]
        self._questions = map(self._question, batches)
        if (first := next(self._questions, None)) is None:
            raise ValueError("`x` is a dataset without a batch. Pass one or more rows.")
        self.first, self.count = first, None if self._is_dataset else len(first.rows)

    def guide(self) -> None:
        self.scorer = self._scorers.plain(guided=True)

    def turn_to(self, at: Any) -> None:
        """Makes the results be of these sites, or with `None`, of the inputs."""
        if at is not None:
            self.scorer = self._scorers.at(at, self.sample_inputs())
            self._is_list = isinstance(at, list | tuple) or len(self.scorer.names) > 1

    def sample(self) -> Question:
        """The first rows, for the present sites."""
        places = np.arange(len(self.first.rows))[: None if self._is_dataset else self._room]
        return dataclasses.replace(self.first.of(places), scorer=self.scorer)

    def sample_inputs(self) -> Nested:
        """Those rows as the network gets them."""
        x, task = self.sample().x, self.first.task
        return x if task is None else self.scorer.as_batch(tasks.preprocess(task, x)[0])

    def map(self, method: Callable[[Question], _Result]) -> _Result:
        """What `method` gives for all rows, as nested arrays."""
        found: list[_Result] = []
        for whole in itertools.chain([self.first], self._questions):
            whole = dataclasses.replace(whole, scorer=self.scorer)
            for question in [whole] if self._is_dataset else self._counted(_cut(whole)):
                if not found:
                    _warn_of_probabilities(question)
                found.append(method(question))
        if self._is_dataset and np.size(self._target) not in (1, self._done):
            raise _wrong_target(self._target, self._done)
        return joined(found)

    def as_given(self, result: Any) -> Any:
        """A result by site and call, in the structure of `at`."""
        if self.scorer.at is None:
            return result
        sites = [tuple(result[name].values()) for name in self.scorer.names]
        found = [calls[0] if len(calls) == 1 else calls for calls in sites]
        return found if self._is_list else found[0]

    def _counted(self, questions: list[Question]) -> Iterator[Question]:
        bar = keras.utils.Progbar(
            len(questions), verbose=self._verbose if self._verbose != "auto" else 0
        )
        while questions:
            yield questions.pop(0)  # With it go its answer and its rows.
            bar.add(1)

    def as_inputs(self, x: Any) -> tuple[Nested, keras.Model | None, Nested]:
        """The `x`, `task` and `given` of a question.

        Images stay raw, so that a result has their pixels. Text becomes tokens at once.
        """
        if self.task is None:
            return structure.map_present(ops.convert_to_numpy, self.scorer.as_batch(x)), None, None
        raw = structure.map_present(tensors.to_numpy, tasks.as_rows(x))
        if any(map(tensors.is_float, structure.present(raw))):
            return raw, self.task, None
        done = structure.map_present(tensors.to_numpy, tasks.preprocess(self.task, raw)[0])
        if _is_same_in_floats(self.task, raw, done):
            return structure.map_present(_as_floats, raw), self.task, raw
        return done, None, None

    def _question(self, given: Any) -> Question:
        x, task, integers = self.as_inputs(given)
        counts = {leaf.shape[:1] for leaf in structure.present(x)}
        if len(counts) != 1 or counts & {(), (0,)}:
            shapes = [leaf.shape for leaf in structure.present(x)]
            raise ValueError(f"`x` must be a batch of one or more rows, but has shapes {shapes}.")
        rows = self._done + np.arange(counts.pop()[0])
        self._done += len(rows)
        classes = _classes(self._target, rows, is_all=not self._is_dataset)
        return Question(self.scorer, x, rows, classes, self._function, self._room, task, integers)


def _as_floats(leaf: np.ndarray) -> np.ndarray:
    return leaf.astype(keras.config.floatx())


def _is_same_in_floats(task: keras.Model, raw: Nested, done: Nested) -> bool:
    """Whether these integers are values such as pixels, which the preprocessor takes as floats."""
    leaves = structure.present(done)
    if not all(map(tensors.is_float, leaves)) or any(
        leaf.dtype.kind not in "iu" for leaf in structure.present(raw)
    ):
        return False
    again = tasks.preprocess(task, structure.map_present(_as_floats, raw))[0]
    pairs = zip(leaves, map(tensors.to_numpy, structure.present(again)), strict=True)
    # Rounding to whole grey levels is all that may differ.
    return all(np.abs(a - b).max() <= 0.02 * np.abs(a).max() for a, b in pairs)


def _cut(whole: Question) -> list[Question]:
    """The rows in batches, or else all at once, if a row's result depends on its batch."""
    count, size = len(whole.rows), whole.room
    if count <= size:
        return [whole]
    parts = list(map(whole.of, np.split(np.arange(count), range(size, count, size))))
    if whole.keeps_rows_apart:
        return parts
    order, size = np.random.default_rng(0).permutation(count), max(size, 2)

    def shuffled() -> list[Answer]:
        answers = [whole.of(own).answer for own in np.split(order, range(size, count, size))]
        return [take(joined(answers), np.argsort(order))]

    return parts if whole.agree(lambda: [part.answer for part in parts], shuffled) else [whole]


def _classes(target: Any, rows: np.ndarray, *, is_all: bool) -> np.ndarray:
    if target is None:
        return np.full(len(rows), scorer.PREDICTED, "int32")
    classes = tensors.to_numpy(target)
    is_whole = classes.dtype.kind in "biuf" and np.all((classes >= 0) & (classes % 1 == 0))
    count = rows[-1] + 1 if is_all or not classes.ndim else max(rows[-1] + 1, len(classes))
    if not is_whole or classes.shape not in ((), (count,), (count, 1)):
        raise _wrong_target(target, count)
    return np.broadcast_to(classes.reshape(-1), count)[rows].clip(max=2**31 - 1).astype("int32")


def _wrong_target(target: Any, rows: int) -> ValueError:
    shown = repr(target) if np.size(target) <= 8 else f"an array of shape {np.shape(target)}"
    return ValueError(
        f"`target` must be a class from 0, one for each of the {rows} rows, or a function of the "
        f"output, but is {shown}. For one-hot labels, pass their `argmax`."
    )


def _warn_of_probabilities(question: Question) -> None:
    table, model = question.answer.output.get("outputs"), question.scorer
    if table is None or table.min() < 0 or table.max() > 1:
        return
    layers = private.sublayers(model, recursive=True)
    if (table.shape[1] > 1 and np.allclose(table.sum(axis=1), 1, atol=0.01)) or any(
        getattr(layer, "activation", None) is keras.activations.sigmoid for layer in layers
    ):
        warnings.warn(
            f"The outputs of model '{model.name}' look like probabilities, but do not come "
            "straight from a softmax or sigmoid. So they are the scores themselves, and have "
            "almost no gradient near 0 and 1. Make the activation the last step, or explain a "
            "model that ends at the logits.",
            stacklevel=4,
        )
