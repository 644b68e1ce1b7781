"""A model around the user's, whose loss is the sum of the scores to explain."""

import contextlib
import warnings
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import keras
from keras import ops

from keras_extgrad.compat import keras as private
from keras_extgrad.core import interception, logits
from keras_extgrad.core.survey import Survey
from keras_extgrad.model.gradients import Gradients
from keras_extgrad.model.model import ExtGradModel
from keras_extgrad.protocol.context import Context
from keras_extgrad.protocol.hook import GradientHook, overrides, read_only
from keras_extgrad.values import structure, tensors
from keras_extgrad.values.types import Nested, Tensor

# Stands among a batch's classes for whichever has the highest score.
PREDICTED = -1

_SCORERS = "_extgrad_scorers"


class _Score(GradientHook):
    """Turns the model's output into each row's score, and into what it takes to check that."""

    function: Callable[[Nested], Tensor] | None = None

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


class Scorer(ExtGradModel):
    """Its hooks all act in the forward pass, so that `kx.paused` silences only the user's."""

    def compute_loss(
        self,
        x: Nested = None,
        y: Nested = None,
        y_pred: Any = None,
        sample_weight: Nested = None,
        training: bool = True,
    ) -> Tensor:
        return ops.sum(y_pred["score"])

    def aim(self, function: Callable[[Nested], Tensor] | None) -> None:
        """Sets the function that gives the score. With `None`, a class in the labels does."""
        self.hooks[-1].function = function

    def as_batch(self, x: Any) -> Nested:
        floatx = tensors.floatx_for(self.weights)
        return tensors.as_batch(x, self._hookset.inputs, floatx=floatx)

    def survey(self, x: Nested) -> Survey:
        with self._alone():
            self._hookset.plan_for(x)
            return self._hookset.survey(x)

    def run(self, x: Nested, labels: Nested, at: Any) -> Gradients:
        with self._alone():
            return self.gradients(x, labels, at=at, training=False, weights=False)

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        with interception.paused(), _without_hooks(self.wrapped):
            yield


def _without_hooks(model: keras.Model) -> contextlib.AbstractContextManager[None]:
    if not isinstance(model, ExtGradModel):
        return contextlib.nullcontext()
    return private.swapped(vars(model)["_hookset"], hooks=())


class _Scorers:
    """Those of one model, with their compiled functions. Keras neither tracks nor saves them."""

    def __init__(self) -> None:
        self.known: dict[Hashable, Scorer] = {}


def of(
    model: keras.Model, key: Hashable = None, hook: Callable[[], GradientHook] | None = None
) -> Scorer:
    """The scorer of `model` that has the hook which `hook` makes. `key` stands for that hook."""
    if not isinstance(model, keras.Model):
        raise TypeError(f"`model` must be a Keras model, but is {model!r}.")
    own = _forward_hooks(model)
    known = vars(model).setdefault(_SCORERS, _Scorers()).known
    if (key := (key, *map(id, own))) not in known:
        hooks = [*own, *([hook()] if hook else []), _Score(name="score")]
        with warnings.catch_warnings(), _without_hooks(model):
            warnings.filterwarnings("ignore", ".* which its wrapper does not run")
            known[key] = Scorer(_network(model), hooks=hooks, name=model.name)
    return known[key]


def _network(model: keras.Model) -> keras.Model:
    is_wrapper = isinstance(model, ExtGradModel) and type(model).call is ExtGradModel.call
    return model.wrapped if is_wrapper else model


def _forward_hooks(model: keras.Model) -> list[GradientHook]:
    """Those of the user's hooks that have a part in the prediction."""
    every = model.hooks if isinstance(model, ExtGradModel) else ()
    hooks = [hook for hook in every if overrides(hook, "on_activation")]
    for hook in hooks:
        if hook.supplies_gradient or hook.needs_labels:
            raise ValueError(
                f"Hook '{hook.name}' has a part in the predictions of model '{model.name}', and "
                "takes its gradient from labels or from elsewhere. Explain a model that has all "
                "its layers in this process, such as `model.wrapped`."
            )
    return hooks
