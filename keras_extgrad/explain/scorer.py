"""A model around the user's, whose loss is the sum of the scores to explain."""

import collections
import contextlib
import functools
import types
import warnings
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import keras
from keras import ops

from keras_extgrad.compat import keras as private
from keras_extgrad.core import interception, logits, placing
from keras_extgrad.core.plan import Plan
from keras_extgrad.core.survey import Survey
from keras_extgrad.explain import relus
from keras_extgrad.explain.backends.base import Guide
from keras_extgrad.model.gradients import Gradients
from keras_extgrad.model.model import ExtGradModel
from keras_extgrad.model.run import Data
from keras_extgrad.per_example import rowwise
from keras_extgrad.protocol import sites
from keras_extgrad.protocol.context import Context
from keras_extgrad.protocol.hook import GradientHook, read_only, shapes_predictions
from keras_extgrad.values import structure, tensors
from keras_extgrad.values.types import Nested, Tensor
from keras_extgrad.watch import snapshots
from keras_extgrad.watch.cache import CAPACITY

# Stands among a batch's classes for whichever has the highest score.
PREDICTED = -1

_SCORERS = "_extgrad_scorers"

# Takes the model's output, and gives one score for each row.
Function = Callable[[Nested], Tensor]


class _Score(GradientHook):
    """Turns the model's output into each row's score, and into what it takes to check that."""

    def __init__(self) -> None:
        super().__init__(name="score")
        self.function: Function | None = None

    @read_only  # A copy would not lead to the logits.
    def on_activation(self, output: Nested, ctx: Context) -> dict[str, Any]:
        if self.function is not None:
            return {"score": _one_for_each_row(self.function(output), tensors.rows(ctx.x))}
        table, is_logit = _table(output)
        classes = ops.where(ctx.y["class"] == PREDICTED, ops.argmax(table, axis=1), ctx.y["class"])
        is_chosen = ops.equal(ops.arange(table.shape[1])[None], classes[:, None])
        score = ops.sum(ops.where(is_chosen, table, ops.zeros_like(table)), axis=1)
        return {"score": score, "class": classes, "logits" if is_logit else "outputs": table}


def _table(output: Nested) -> tuple[Tensor, bool]:
    """The score of each class in each row, and whether it was found behind probabilities."""
    leaves = structure.present(output)
    shapes = [(None, *leaf.shape[1:]) for leaf in leaves]
    if len(leaves) != 1 or any(size != 1 for size in shapes[0][1:-1]) or None in shapes[0][1:]:
        raise ValueError(
            f"A class needs one output of shape (batch, classes), but the model gives {shapes}. "
            "Pass as `target` a function of the output that returns one score for each row."
        )
    behind = next(iter(logits.split(leaves)[0]), None)
    table = tensors.widen(leaves[0] if behind is None else behind)
    table = ops.reshape(table, (-1, (1, *shapes[0][1:])[-1]))
    is_binary = behind is not None and table.shape[1] == 1
    return ops.concatenate([-table, table], axis=1) if is_binary else table, behind is not None


def _one_for_each_row(score: Tensor, rows: Any) -> Tensor:
    shape = tuple(score.shape) if ops.is_tensor(score) else None
    fits = shape and all(size == 1 for size in shape[1:])
    if not shape or not fits or (isinstance(rows, int) and shape[0] not in (None, rows)):
        raise ValueError(
            "`target` must return a tensor with one score for each row of the output that it is "
            f"given, but returned {tensors.describe(score)}. Write it in `keras.ops`, as in "
            "`lambda output: output[:, 1] - output[:, 0]`."
        )
    return ops.reshape(tensors.widen(score), (-1,))


class _Replace(GradientHook):
    """Puts the `point` of the labels, if they have one, in the place of the activations.

    Attributes:
        _reversed: The sites and calls in which an embedding has scored words, not looked them up.
    """

    def __init__(self, *, at: Any, embeddings: set[str]) -> None:
        super().__init__(at=at, name="replace")
        self._embeddings, self._reversed = embeddings, set[tuple[Any, Any]]()

    @read_only
    def on_activation(self, activation: Tensor, ctx: Context) -> Tensor | None:
        if ctx.name in self._embeddings and len(activation.shape) == len(ctx.inputs.shape):
            self._reversed.add((ctx.name, ctx.call_index))
        elif "point" in ctx.y and not isinstance(ctx.call_index, int):
            raise ValueError(f"`at` is '{ctx.name}', inside a recurrent cell. Name a site outside.")
        elif "point" in ctx.y:
            return tensors.cast(
                ctx.y["point"][ctx.name][ctx.call_index], tensors.dtype_of(activation)
            )
        return None


class Scorer(ExtGradModel):
    """Its hooks all act in the forward pass, so that `kx.paused` silences only the user's.

    Attributes:
        at: What the user has named the sites by at which it reports, or `None` for the inputs.
        names: The names of those sites.
        guide: What guides its ReLUs, if anything.
    """

    _task = None  # A `Question` does the preprocessing, and keeps its labels out of that.
    at: Any
    names: tuple[str, ...]
    guide: Guide | None

    def compute_loss(
        self,
        x: Nested = None,
        y: Nested = None,
        y_pred: Any = None,
        sample_weight: Nested = None,
        training: bool = True,
    ) -> Tensor:
        return ops.sum(y_pred["score"])

    def as_batch(self, x: Any) -> Nested:
        floatx = tensors.floatx_for(self.weights)
        return tensors.as_batch(x, self._hookset.inputs, floatx=floatx)

    def survey(self, x: Nested) -> Survey:
        with self._alone():
            self._hookset.plan_for(x)
            return self._hookset.survey(x)

    def run(self, x: Nested, labels: Nested, function: Function | None) -> Gradients:
        """`function` gives the score. With `None`, a class in the labels does."""
        self.hooks[-1].function = function
        guided = contextlib.nullcontext() if self.guide is None else relus.guided_by(self.guide)
        with self._alone(), guided:
            return self.gradients(x, labels, at=self.at, training=False, weights=False)

    @contextlib.contextmanager
    def prepared(self, x: Nested, labels: Nested) -> Iterator[tuple[Plan, Data]]:
        """The context, the plan and the data with which `run` would score a class."""
        self.hooks[-1].function = None
        with self._alone():
            yield self._prepare("gradients", (x, labels, None), False, self.at, None)

    def by_call(self, found: dict[str, Any]) -> dict[str, dict[int, Nested]]:
        """What each site has for each of its calls that counts, by the call's index."""
        skipped = self.hooks[-2]._reversed
        return {
            name: {i: value for i, value in enumerate(calls) if (name, i) not in skipped}
            for name in self.names
            for calls in [found[name] if isinstance(found[name], tuple) else (found[name],)]
        }

    @property
    def keeps_rows_apart(self) -> bool:
        """Whether that is known of all of the model's code."""
        has_own_hooks = len(self.hooks) > 1 + (self.at is not None)
        is_attached = any(map(interception.subscribers_of, (self.wrapped, *self.layers)))
        return not (has_own_hooks or is_attached) and rowwise.is_known_graph(self.wrapped, False)

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        with interception.paused(), _without_hooks(self.wrapped):
            yield


def _without_hooks(model: keras.Model) -> contextlib.AbstractContextManager[None]:
    if not isinstance(model, ExtGradModel):
        return contextlib.nullcontext()
    return private.swapped(vars(model)["_hookset"], hooks=())


class Scorers:
    """Those of one model, with their compiled functions. Keras neither tracks nor saves them."""

    def __init__(self, model: keras.Model) -> None:
        self._model, self._known = model, dict[Hashable, Scorer]()
        self._functions = collections.deque[Function](maxlen=CAPACITY)

    def plain(self, *, guided: bool = False) -> Scorer:
        """The one for the inputs."""
        return self._find(guided, lambda: [], at=None, names=(), guide=Guide() if guided else None)

    def at(self, at: Any, x: Nested) -> Scorer:
        """The one for some sites, which are looked up for the inputs `x`."""
        survey = self.plain().survey(x)
        watched = placing.watched(sites.parse(at), survey)
        layers = private.sublayers(survey.model, recursive=True)
        tables = {("output", id(e)) for e in layers if isinstance(e, keras.layers.Embedding)}
        embeddings = {names[0] for key, names in watched.items() if key in tables}
        names = tuple(names[0] for names in watched.values())

        def hooks() -> list[GradientHook]:
            return [_Replace(at=at, embeddings=embeddings)]

        return self._find((*watched, names), hooks, at=at, names=names, guide=None)

    def _find(self, key: Hashable, more: Callable[[], list[GradientHook]], **about: Any) -> Scorer:
        model, own = self._model, _forward_hooks(self._model)
        if (key := (key, *map(id, own))) not in self._known:
            hooks = [*own, *more(), _Score()]
            with warnings.catch_warnings(), _without_hooks(model):
                warnings.filterwarnings("ignore", ".* which its wrapper does not run")
                self._known[key] = Scorer(_network(model), hooks=hooks, name=model.name)
            self._known[key].__dict__.update(about)
        return self._known[key]

    def settled(self, function: Function) -> Function:
        """An earlier function that does the same, if there is one, so that its trace serves.

        A `lambda` in the arguments of a call is a new object each time.
        """
        parts = _parts(function)
        found = next((f for f in self._functions if snapshots.same(_parts(f), parts)), None)
        self._functions.extend([function] if found is None else [])
        return function if found is None else found


def _parts(function: Any) -> tuple[Any, ...]:
    """All that a function is made of at present."""
    if isinstance(function, functools.partial):
        return _parts(function.func), function.args, *function.keywords.items()
    if isinstance(function, types.MethodType):
        return _parts(function.__func__), function.__self__
    if not isinstance(function, types.FunctionType):
        return (function,)
    cells = map(snapshots.contents, function.__closure__ or ())
    return function.__globals__, *snapshots.contents(function), *cells, *vars(function).items()


def of(model: keras.Model) -> Scorers:
    if not isinstance(model, keras.Model):
        raise TypeError(f"`model` must be a Keras model, but is {model!r}.")
    return vars(model).get(_SCORERS) or vars(model).setdefault(_SCORERS, Scorers(model))


def _network(model: keras.Model) -> keras.Model:
    is_wrapper = isinstance(model, ExtGradModel) and type(model).call is ExtGradModel.call
    return model.wrapped if is_wrapper else model


def _forward_hooks(model: keras.Model) -> list[GradientHook]:
    """Those of the user's hooks that have a part in the prediction."""
    every = model.hooks if isinstance(model, ExtGradModel) else ()
    hooks = list(filter(shapes_predictions, every))
    for hook in hooks:
        if hook.supplies_gradient or hook.needs_labels:
            raise ValueError(
                f"Hook '{hook.name}' has a part in the predictions of model '{model.name}', and "
                "takes its gradient from labels or from elsewhere. Explain a model that has all "
                "its layers in this process, such as `model.wrapped`."
            )
    return hooks
