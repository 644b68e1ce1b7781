"""Where a `fit_step` of the user's own may take the batch.

The private model's `gradients`, `apply_gradients` and stock `fit_step` are trusted with what they
are given. All around them, the batch may reach only those, the metrics and the logs:

    batch --row by row--> gradients --scaled by free values--> apply_gradients --> weights
      |                       |
      +-----------------------+--any operation--> metrics and logs
"""

import contextlib
import contextvars
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras

from keras_extgrad import backend
from keras_extgrad.compat import keras as private
from keras_extgrad.model.gradients import Gradients
from keras_extgrad.privacy import filling
from keras_extgrad.privacy.flow import labels
from keras_extgrad.privacy.flow.labels import Label
from keras_extgrad.privacy.flow.tracker import Tracker, Value
from keras_extgrad.privacy.tickets import Ticket
from keras_extgrad.protocol.hook import Step
from keras_extgrad.values import structure
from keras_extgrad.values.types import Nested, Same, Tensor

_METRIC = labels.mixed("a metric")
_RESULT = labels.mixed("the loss, the output or the input gradients of the batch")
_ROW_WISE = (
    "Give the private model the batch once, with its `sample_weight`, and change each row only by "
    "itself. Move other work on the batch into a layer or the loss of that model."
)
_ONLY_LOGS = "Besides the private model, only metrics and logs may get values from the batch."


class OwnStep:
    """One run or trace of a user's `fit_step`.

    Args:
        hook: The hook whose batch it gets.
        model: The model whose step it is.
        trained: The models that have the hook.
        ticket: That of the batch.
        refuse: Takes each reason for which the step is not private.
    """

    def __init__(
        self,
        hook: Any,
        model: keras.Model,
        trained: Sequence[keras.Model],
        ticket: Ticket,
        refuse: Callable[[str], None],
    ) -> None:
        self._model, self._trained, self._tracker = model, trained, Tracker(hook)
        self._layers = model, *private.sublayers(model, recursive=True)
        self._reader, self._has_applied, self._ticket = self._tracker.reader, False, ticket
        # The loss that the step has given to `apply_gradients`, and the copy that was applied.
        self._loss: tuple[Tensor, Tensor] | None = None
        self._refuse = lambda why: refuse(f"the `fit_step` of model '{model.name}' {why}")

    def run(self, step: Step, x: Nested, y: Nested, sample_weight: Nested) -> dict[str, Tensor]:
        if self._reader.needs_trace and not (
            backend.compiler.tracing() and self._reader.is_in_step()
        ):
            self._refuse(
                "has run eagerly, where nothing shows what it does with the batch. Leave out "
                "`run_eagerly`, and on JAX `jit_compile=False`."
            )
            return step(x, y, sample_weight)
        x, y = self._copied((x, y), lambda _: labels.ROWS)
        sample_weight = self._copied(sample_weight, lambda _: labels.WEIGHTS)
        self._mark_metrics()
        with contextlib.ExitStack() as stack:
            stack.callback(self._check_end)  # A step that raises may have changed weights before.
            steps = {**_steps.get({}), **dict.fromkeys(map(id, self._trained), self)}
            stack.callback(_steps.reset, _steps.set(steps))
            for model in self._trained:
                stack.enter_context(private.swapped(model, **_methods_of(model)))
            stack.enter_context(self._reader.reading())
            logs = step(x, y, sample_weight)
        # The model knows by identity whether the step logs the loss that it has applied.
        if self._loss and isinstance(logs, dict) and logs.get("loss") is self._loss[0] is not None:
            return {**logs, "loss": self._loss[1]}
        return logs

    # The trusted calls

    def gradients(
        self,
        model: keras.Model,
        call: Callable[..., Any],
        x: Any,
        y: Any = None,
        sample_weight: Any = None,
        **options: Any,
    ) -> Any:
        if not self._is_direct():
            return call(x, y, sample_weight, **options)
        label = self._label_of_sum(x, y, sample_weight)
        data = self._copied((x, y, sample_weight), self._label)
        with self._trusting(model, data) as others:
            found = call(*data, **options)
            if label == labels.CLIPPED and isinstance(found, Gradients):
                filling.correct_by_hand(model, found, data[0], self._ticket)
        if others:
            label = labels.mixed(f"a loss, layer or hook that reads {labels.origin(others[0])}")
        if label is None:
            return found
        for one in found.values() if isinstance(found, dict) else [found]:
            if one.at:
                self._refuse("asks `gradients` of the batch for sites. Leave out `at`.")
            # The update reads more of the loss than this attribute, under the same tensor.
            one.loss = self._copied(one.loss, lambda _: _RESULT)
            logits = [private.get_logits(leaf) for leaf in _leaves(one.output)]
            self._mark((one.output, logits, one.inputs), _RESULT)
            self._mark(one.weights, label)
        return found

    def apply_gradients(self, model: keras.Model, call: Callable[..., None], grads: Any) -> None:
        if not self._is_direct():
            return call(grads)
        is_result = isinstance(grads, Gradients)
        self._check_update(list(map(self._label, _leaves(grads.weights if is_result else grads))))
        # The product has new tensors, so a hook's use of the originals shows.
        given = grads * 1 if is_result else grads
        if is_result:
            self._loss = grads.loss, given.loss
        with self._updating(model, (given.weights, given.loss) if is_result else given):
            return call(given)

    def fit_step(
        self, model: keras.Model, step: Step, x: Nested, y: Nested, sample_weight: Nested
    ) -> Any:
        """The stock step of a model that has the hook."""
        if not self._is_direct():
            return step(x, y, sample_weight)
        self._check_update([label := self._label_of_sum(x, y, sample_weight)])
        data = self._copied((x, y, sample_weight), self._label)
        with self._updating(model, data):
            if label == labels.CLIPPED:  # The step's logs are to have it.
                filling.correct_outputs(model, self._ticket.spare_rows)
            logs = step(*data)
        self._mark(logs, _METRIC)
        return logs

    def _is_direct(self) -> bool:
        """Whether the step itself makes a call, and not a trusted one or a graph inside it."""
        if not self._reader.is_in_step():
            self._refuse(
                "calls the private model's `gradients`, `apply_gradients` or `fit_step` inside a "
                "compiled function, branch or loop. Call them from the step itself."
            )
            return False
        self._reader.catch_up()
        return not self._tracker.is_trusting

    def _label_of_sum(self, x: Nested, y: Nested, sample_weight: Nested) -> Label | None:
        """That of the weight gradients of these arguments."""
        weights = [self._label(leaf) for leaf in structure.present(sample_weight)]
        found = list(filter(None, map(self._label, _leaves((x, y, sample_weight)))))
        for label in found:
            if label.holds not in ("rows", "weights"):
                return labels.mixed(labels.origin(label))
        if not found:
            return None
        if not weights or any(label is None or label.holds != "weights" for label in weights):
            return labels.mixed("rows of the batch without its `sample_weight`")
        if len({label.place for label in found}) > 1:
            return labels.mixed(
                "rows of the batch that are joined in another order than its weights"
            )
        return labels.CLIPPED

    def _check_update(self, found: list[Label | None]) -> None:
        for label in filter(None, found):
            if label != labels.CLIPPED:
                self._refuse(
                    f"trains on a value that comes from {labels.origin(label)}. {_ROW_WISE}"
                )
        if self._has_applied:
            self._refuse(
                "updates the private model twice. Add up the `Gradients`, and apply them once."
            )
        self._has_applied = True

    def _trusting(
        self, model: keras.Model, given: Nested
    ) -> contextlib.AbstractContextManager[list[Label]]:
        """A call of `model` adds to its own metrics, and hides their values from other code."""
        own = [value for v in model.metrics_variables for value in self._reader.values_of(v)]
        return self._tracker.trusting([*map(self._reader.value, _leaves(given)), *own])

    @contextlib.contextmanager
    def _updating(self, model: keras.Model, given: Nested) -> Iterator[None]:
        with self._trusting(model, given) as others:
            yield
        if others:
            self._refuse(
                f"lets the update read a value that comes from {labels.origin(others[0])}, through "
                f"an attribute or a closure. {_ROW_WISE}"
            )
        self._mark_metrics()

    # The end of the step

    def _check_end(self) -> None:
        self._reader.catch_up()
        if escape := self._tracker.escape:
            self._refuse(
                f"hands a value that comes from {labels.origin(escape[1])} to Python, by "
                f"`{escape[0]}`. Keep it a tensor, which the step may return as a log."
            )
        metrics = self._metrics()
        skipped = set(map(id, metrics))
        for variable in (v for v in self._model.variables if id(v) not in skipped):
            self._check_state(f"'{variable.path}'", self._reader.values_of(variable))
        self._check_state("a variable", self._reader.assigned(metrics))

    def _check_state(self, name: str, values: list[Value]) -> None:
        for label in filter(None, map(self._tracker.label, values)):
            self._refuse(
                f"gives {name} a value that comes from {labels.origin(label)}. {_ONLY_LOGS}"
            )

    # Labels

    def _label(self, tensor: Tensor) -> Label | None:
        return self._tracker.label(self._reader.value(tensor))

    def _mark(self, value: Nested, label: Label) -> None:
        for leaf in _leaves(value):
            self._tracker.mark(self._reader.value(leaf), label)

    def _copied(self, value: Same, label_of: Callable[[Tensor], Label | None]) -> Same:
        """Copies the tensors that have a label. A closure's use of the originals then shows."""

        def copied(leaf: Tensor) -> Tensor:
            if (label := label_of(leaf)) is None:
                return leaf
            leaf = self._reader.copy(leaf)
            self._reader.catch_up()
            self._mark(leaf, label)
            return leaf

        return structure.map_tensors(copied, value)

    def _metrics(self) -> list[keras.Variable]:
        """A model may override `metrics` to list only those that it logs."""
        held = (m for layer in self._layers for m in private.own_metrics(layer))
        found = [v for model in (self._model, *self._trained) for v in model.metrics_variables]
        return list({id(v): v for v in found + [v for m in held for v in m.variables]}.values())

    def _mark_metrics(self) -> None:
        """They hold what earlier steps and trusted calls have put there, without noise."""
        for value in (value for v in self._metrics() for value in self._reader.values_of(v)):
            self._tracker.mark(value, _METRIC)


# The step in progress, by the `id` of each model that it trusts.
_steps = contextvars.ContextVar[dict[int, OwnStep]]("own_steps")
_methods = weakref.WeakKeyDictionary[keras.Model, dict[str, Callable[..., Any]]]()


def around(model: keras.Model) -> OwnStep | None:
    """The step of the user's own in which this private model is being trained, if any."""
    return _steps.get({}).get(id(model))


def _methods_of(model: keras.Model) -> dict[str, Callable[..., Any]]:
    """The same functions in each step. New ones on the model would look like a change of it."""
    if model not in _methods:
        _methods[model] = {
            name: _through_step(weakref.ref(model), name)
            for name in ("gradients", "apply_gradients")
        }
    return _methods[model]


def _through_step(reference: Callable[[], Any], name: str) -> Callable[..., Any]:
    @backend.compiler.plain
    def method(*args: Any, **kwargs: Any) -> Any:
        model = reference()
        call, step = functools.partial(getattr(type(model), name), model), around(model)
        call = call if step is None else functools.partial(getattr(step, name), model, call)
        return call(*args, **kwargs)

    return method


def _leaves(value: Nested) -> list[Tensor]:
    """The tensors and masks in `value`, with the entries in place of a sparse one."""
    return [backend.values.entries(leaf) for leaf in structure.flatten(value)[0]]
