"""The result of a backward pass, as users get it."""

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from keras_extgrad import backend
from keras_extgrad.batch import replicas
from keras_extgrad.compat import keras as private
from keras_extgrad.core.backward import Result
from keras_extgrad.core.pending import Pending, scaled
from keras_extgrad.inside.loops import Stacked
from keras_extgrad.protocol import copies, sites
from keras_extgrad.protocol.hook import overrides
from keras_extgrad.values import tensors
from keras_extgrad.values.types import Nested, Tensor, Tensors


class BySite(dict[str, Nested]):
    """Also answers to the layer or the `input_of` that named a site."""

    # What a `KeyError` adds.
    advice = "Name the site in `at`."

    def __missing__(self, key: Any) -> Nested:
        name = sites.parse(key)[0].name
        matches = [known for known in self if known == name or known.endswith(f"/{name}")]
        if len(matches) != 1:
            raise KeyError(f"No one site is {name!r} among {list(self)}. {self.advice}")
        return self[matches[0]]


class Gradients:
    """Gradients of the whole batch's loss, at least float32 and free of any loss scale.

    They can be added, and multiplied or divided by a number: `(a + b) / 2`, `sum(many)`. A sum
    keeps the weight gradients, the loss and what the hooks accumulated. It moves statistics to the
    mean of its terms', and seeds past all of them.

    Attributes:
        weights: Aligned with `model.trainable_weights`, or with the weights that were asked for.
            It has `None` where no gradient arrives.
        inputs: The gradient of the inputs, in their structure, with `None` for integers.
        loss: The loss, with the penalties and what hooks reported, or `None` if there is none.
        output: The model's output.
    """

    inputs: Any = None
    loss: Tensor | None = None
    output: Any = None

    # Makes `numpy_scalar * gradients` come here, instead of building an array.
    __array_ufunc__ = None

    def __init__(
        self,
        weights: Tensors | None,
        inputs: Nested = None,
        at: dict[str, Nested] | None = None,
        loss: Tensor | None = None,
        output: Nested = None,
    ) -> None:
        self.weights, self.inputs, self.loss, self.output = weights, inputs, loss, output
        self._at = at or {}
        self._activations: dict[str, Nested] = {}
        # The rest of the step, and the model that it is of.
        self._rest, self._model = Pending(None, from_outside=True), None
        # What the pass would have changed in the backend's own state.
        self._changes: list[Any] = []
        # Each weight gradient as it was computed, and its version, by which an edit shows.
        self._computed: list[tuple[Tensor, int]] = []

    @property
    def at(self) -> dict[str, Any]:
        """The gradient that leaves each requested site.

        A site that is called several times has a tuple, and so has a cell: one for each time step.
        """
        return BySite({name: _unstacked(value) for name, value in self._at.items()})

    @property
    def activations(self) -> dict[str, Any]:
        """What each gradient in `at` is taken with respect to.

        Where a loss reads the logits behind a softmax or a sigmoid, those are the logits.
        """
        return BySite({name: _unstacked(value) for name, value in self._activations.items()})

    def of(self, weight: keras.Variable) -> Tensor | None:
        """The gradient of a trainable weight, such as `layer.kernel`. `None` if none arrives."""
        if not isinstance(weight, keras.Variable):
            raise TypeError(
                f"`of` takes a weight of the model, such as `layer.kernel`, but got {weight!r}."
            )
        if self.weights is None or not self._rest.variables:
            raise ValueError(
                f"These gradients know no weight, so not '{weight.path}'. Use the result of "
                "`gradients` or `backward` itself, not a copy, and leave out `weights=False`."
            )
        for variable, gradient in zip(self._rest.variables, self.weights, strict=True):
            if variable is weight:
                return gradient
        raise ValueError(
            f"'{weight.path}' is not among the {len(self.weights)} weights that these gradients "
            "are of: it was frozen, or is another model's. Pass one of `model.trainable_weights`."
        )

    @backend.compiler.plain
    def replace(self, *, weights: Tensors) -> "Gradients":
        """A copy with other weight gradients. It keeps the rest of the step."""
        if self._rest.by_loss:
            raise _uncombined()
        pending = dataclasses.replace(self._pending(), weights=list(weights), from_outside=True)
        result = Result(pending, self.inputs, self._at, self._activations)
        return wrap(result, self.output, self._model, self._changes)

    def _pending(self) -> Pending:
        now, computed = list(self.weights or ()), [gradient for gradient, _ in self._computed]
        is_same = len(now) == len(computed) and all(map(operator.is_, now, computed))
        if is_same and self._model is not None:
            is_same = all(backend.values.version(g) == version for g, version in self._computed)
        if self._rest.by_loss and not is_same:
            raise _uncombined()
        is_edited = self._rest.is_edited or not is_same
        return dataclasses.replace(
            self._rest, weights=self.weights, loss=self.loss, is_edited=is_edited
        )

    def __add__(self, other: Any) -> "Gradients":
        if isinstance(other, int) and other == 0:
            return self
        if not isinstance(other, Gradients):
            return NotImplemented
        total = self._pending() + other._pending()
        if _accumulators(self._rest) != _accumulators(other._rest):
            total = dataclasses.replace(total, is_edited=True)
        if self._model is not None:
            _check_places(other._rest.variables, self._rest.variables, self._model)
        model = other._model if self._model is None else self._model
        return wrap(Result(total, None, {}), None, model, self._changes + other._changes)

    __radd__ = __add__

    def __mul__(self, factor: Any) -> "Gradients":
        if isinstance(factor, Gradients) or tuple(getattr(factor, "shape", ())):
            return NotImplemented
        inputs, at = scaled((self.inputs, self._at), factor)
        result = Result(self._pending() * factor, inputs, at, self._activations)
        return wrap(result, self.output, self._model, self._changes)

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> "Gradients":
        if keras.ops.is_tensor(divisor):
            precise = [g for g in (divisor, *(self.weights or ())) if g is not None]
            divisor = tensors.cast(divisor, tensors.floatx_for(precise))
        return self * (1 / divisor)

    def __getstate__(self) -> dict[str, Any]:
        """A copy or a pickle leaves the model behind."""
        return {
            **vars(self),
            "_model": None,
            "_changes": [],
            "_rest": dataclasses.replace(self._rest, variables=(), assignments={}, is_chosen=False),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A pickle may lack these.
        vars(self).update({"_activations": {}, "_changes": [], "_computed": [], **state})

    def __repr__(self) -> str:
        count = "no" if self.weights is None else len(self.weights)
        return f"<Gradients of {count} weights, at={list(self._at)}, loss={self.loss}>"


def _accumulators(pending: Pending) -> set[int]:
    """The `id` of each hook that has accumulated something in the passes."""
    return {owner for owner, *_ in pending.ledger.of("total")}


def _uncombined() -> ValueError:
    return ValueError(
        "A hook is to combine each loss's weight gradients in the update, but these gradients were "
        "edited or written by hand, and no longer say which loss they come from. Edit the combined "
        "ones in a hook with `on_weight_gradients`, or take this step under `kx.paused()`."
    )


def _unstacked(calls: Nested) -> Nested:
    """Only here is it sure to be known how many steps a compiled loop has taken."""
    if not isinstance(calls, tuple) or not any(isinstance(call, Stacked) for call in calls):
        return calls
    return tuple(
        g for call in calls for g in (call.unstack() if isinstance(call, Stacked) else [call])
    )


def wrap(result: Result, output: Nested, model: Any, changes: Sequence[Any] = ()) -> Gradients:
    pending = result.pending
    gradients = Gradients(pending.weights, result.inputs, result.at, pending.loss, output)
    gradients._rest = dataclasses.replace(pending, weights=None, loss=None)
    gradients._model, gradients._activations = model, result.activations
    gradients._changes = list(changes)
    gradients._computed = [(g, backend.values.version(g)) for g in pending.weights or ()]
    return gradients


def choice(weights: Any, model: keras.Model) -> tuple[bool, list[keras.Variable] | None]:
    """Reads a `weights` argument: whether any weight gradient is wanted, and which if not all."""
    if isinstance(weights, bool | np.bool_):
        return bool(weights), None
    chosen = list(weights) if isinstance(weights, list | tuple) else [weights]
    trained = set(map(id, model.trainable_weights))
    for weight in chosen:
        if id(weight) not in trained:
            is_weight = isinstance(weight, keras.Variable)
            raise (ValueError if is_weight else TypeError)(
                f"`weights` must be True, False or a list of trainable weights of model "
                f"'{model.name}', but has {weight.path if is_weight else weight!r}. Pass some of "
                "`model.trainable_weights`, such as `[layer.kernel]`."
            )
    return True, chosen


def only(gradients: Gradients, chosen: list[keras.Variable] | None) -> Gradients:
    """The gradients of the `chosen` weights, in their order, or with `None`, of all."""
    if chosen is None:
        return gradients
    pending = dataclasses.replace(_rearranged(gradients._pending(), chosen), is_chosen=True)
    result = Result(pending, gradients.inputs, gradients._at, gradients._activations)
    return wrap(result, gradients.output, gradients._model, gradients._changes)


def _rearranged(pending: Pending, weights: Sequence[keras.Variable]) -> Pending:
    def arrange(gradients: Tensors) -> Tensors:
        known = dict(zip(map(id, pending.variables), gradients, strict=True))
        return [known.get(id(weight)) for weight in weights]

    by_loss = {name: arrange(found) for name, found in pending.by_loss.items()}
    return dataclasses.replace(
        pending, weights=arrange(pending.weights), variables=tuple(weights), by_loss=by_loss
    )


def without_step(
    inputs: Nested, at: dict[str, Nested], activations: dict[str, Nested], output: Nested
) -> Gradients:
    """Gradients of no weight, and of no step."""
    return wrap(Result(Pending(None), inputs, at, activations), output, None)


def unwrap(given: Any, model: keras.Model) -> Pending:
    """What `apply_gradients` was given, checked, as a step for the weights of `model`."""
    if not isinstance(given, Gradients):
        if replicas.are_processes():
            raise ValueError(
                "`apply_gradients` sums over the processes, and got a plain list, which may be "
                "meant to be averaged. Pass `grads.replace(weights=...)`, or `Gradients(weights)` "
                "with this process's part of the whole batch's gradient."
            )
        pending = Pending(given, from_outside=True)
    elif given.weights is None:
        raise ValueError("These gradients were computed with `weights=False`. Leave that out.")
    else:
        pending = given._pending()
        pending = dataclasses.replace(pending, ledger=copies.own(pending.ledger))
    weights = tuple(model.trainable_weights)
    if pending.is_chosen and set(map(id, pending.variables)) <= set(map(id, weights)):
        # A layer that trains itself has none of the chosen weights.
        layers = private.sublayers(model, recursive=True)
        idle = pending.idle | {id(x) for x in layers if not overrides(x, "confirm_update")}
        pending = dataclasses.replace(_rearranged(pending, weights), idle=idle)
    if not isinstance(pending.weights, list | tuple) or len(pending.weights) != len(weights):
        raise ValueError(
            f"`apply_gradients` got {tensors.describe(pending.weights)}, but needs a list of "
            f"{len(weights)}: one gradient, or None, for each of `model.trainable_weights`."
        )
    _check_places(pending.variables, weights, model)
    gradients = list(map(_converted, pending.weights, weights))
    return dataclasses.replace(pending, weights=gradients, variables=weights)


def _converted(gradient: Any, weight: keras.Variable) -> Tensor:
    if gradient is None or (keras.ops.is_tensor(gradient) and gradient.shape == weight.shape):
        return backend.values.here(gradient, private.stored_value(weight))
    matched = tensors.match(gradient, weight, f"The gradient of '{weight.path}'")
    return backend.values.here(tensors.as_gradient(matched, weight), private.stored_value(weight))


def _check_places(
    given: tuple[keras.Variable, ...], needed: tuple[keras.Variable, ...], model: keras.Model
) -> None:
    """Refuses one weight's gradient in the place of another's. Those of a twin model may pass."""
    misplaced = [pair for pair in zip(given, needed, strict=False) if pair[0] is not pair[1]]
    own = set(map(id, model.weights)) if misplaced else set()
    for found, expected in misplaced:
        if id(found) in own:
            raise ValueError(
                f"The gradient of '{found.path}' stands where that of '{expected.path}' belongs: "
                f"the trainable weights of model '{model.name}' have changed since it was "
                "computed. Change `trainable` only between steps, or compute the gradients again."
            )
