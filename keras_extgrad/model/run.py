"""Forward pass, backward pass and update, as separate calls."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import keras

from keras_extgrad import autodiff, backend, private
from keras_extgrad.protocol import sites
from keras_extgrad.protocol.context import Batch
from keras_extgrad.step import backprop, segments, update
from keras_extgrad.step.gradients import Gradients, Pending
from keras_extgrad.step.plan import Plan
from keras_extgrad.values import state, structure, tensors

Data = tuple[Any, Any, Any]


def runs_in_place(*models: Any) -> bool:
    """Whether not to compile: in a caller's trace or step, or because the user asked for it."""
    if not backend.COMPILES or any(model.run_eagerly for model in models):
        return True
    return backend.tracing() or backend.distributed() or private.stateless_scope() is not None


def _call(plan: Plan, function: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """Calls `function(plan, *args, **options)`, compiled once for each set of options."""
    bound = functools.partial(function, plan, **options)
    if runs_in_place(plan.model):
        return bound(*args)
    trained = tuple(map(id, plan.model.trainable_weights))
    key = (
        function,
        trained,
        getattr(plan.model, "optimizer", None),
        *((k, id(v) if isinstance(v, dict) else v) for k, v in options.items()),
    )
    if key not in plan.compiled:
        plan.compiled[key] = backend.compile(bound)
    return plan.compiled[key](*args)


def _prepare(plan: Plan, data: Data, at: Any) -> tuple[Data, dict[sites.Key, list[str]]]:
    if backend.outside_replicas():
        raise ValueError(
            f"Model '{plan.model.name}' is asked for gradients inside `strategy.scope()` but in no "
            "replica, where Keras would still divide the loss by the number of replicas. Make "
            "the call inside `strategy.run`, or after leaving the scope."
        )
    x, y, sample_weight = data
    data = tensors.as_batch(x, plan.inputs), tensors.as_batch(y), tensors.as_batch(sample_weight)
    plan.bind(*data[:2])
    empty = isinstance(at, list | tuple) and not at
    return data, plan.watched(() if empty else sites.parse(at))


def _checked(gradients: Gradients) -> Gradients:
    """Raises the first fault now if that is possible. Otherwise `apply_gradients` skips."""
    pending = gradients._pending
    if backend.can_raise():
        backend.asserting(pending.ledger.of("fault"))
    if not backend.tracing():
        pending.ledger = pending.ledger.without("fault")
    return gradients


class Run:
    """A forward pass that waits for its backward pass. `model.record` makes it.

    Attributes:
        output: The model's output.
        batch_size: The rows in the whole batch, over all replicas, as in `ctx.batch_size`.
    """

    def __init__(
        self, plan: Plan, data: Data, *, training: bool, at: Any, recompute: bool, snapshot: bool
    ) -> None:
        self._data, watched = _prepare(plan, data, at)
        self._plan, self._inline = plan, runs_in_place(plan.model)
        self._options = {"training": training, "watched": watched}
        self._weights = plan.model.trainable_weights
        self._recompute = recompute
        self.batch_size = backprop.whole_batch(*self._data).size
        if recompute:
            self._same_randomness = backend.random_state()
            self.output, held = _call(
                plan, _forward_only, self._data, copy=snapshot, **self._options
            )
            self._kept: Any = (held,)
            aliases = [value for _, value in held]
        else:
            pullback, recorded, batch = _call(plan, _record, self._data, **self._options)
            self.output, self._kept = recorded.output, (pullback, recorded, batch)
            aliases = [state.current(weight) for weight in self._weights]
        self._versions = [(value, backend.version(value)) for value in aliases]

    @backend.plain
    def backward(
        self,
        output_gradient: Any = None,
        *,
        keep: bool = False,
        weights: bool = True,
        regularize: bool = True,
    ) -> Gradients:
        """Runs the backward pass through the hooks, and changes no state.

        Args:
            output_gradient: d(loss)/d(output), in the structure of `output`: tensors, NumPy arrays
                or PyTorch tensors, or `None` for an output without one. If it is left out, the
                pass starts from the compiled loss and from hooks that supply gradients.
            keep: Whether to allow another call.
            weights: Whether to compute the weight gradients.
            regularize: Whether the model's own penalties count.
        """
        self._check_open()
        if output_gradient is not None:
            output_gradient = self._convert(output_gradient)
        # The pullback is kept until this call has succeeded, so that a refused one can be retried.
        options = {"keep": True, "weights": weights, "regularize": regularize}
        if self._recompute:
            arguments = (*self._kept, self._data, output_gradient)
            with self._same_randomness():
                result = _call(self._plan, _replay, *arguments, **self._options, **options)
        elif self._inline:
            result = _backward(self._plan, *self._kept, output_gradient, **options)
        else:
            result = _call(self._plan, _backward, *self._kept, output_gradient, **options)
        result.output = self.output
        result = _checked(result)
        if not keep:
            self._kept = self._data = self._versions = None  # type: ignore[assignment]
        return result

    def _check_open(self) -> None:
        if self._kept is None:
            raise RuntimeError(
                "This run's backward pass has already been taken. Call `backward(keep=True)` to "
                "allow another, or record a new run."
            )
        if any(backend.version(value) != version for value, version in self._versions):
            raise RuntimeError(
                "The model's weights have changed since this run was recorded, and this backend "
                "updates them in place. Call `backward` before `apply_gradients`."
            )
        if not self._inline and not self._recompute and runs_in_place(self._plan.model):
            raise RuntimeError(
                "This run was recorded outside the compiled function that calls its `backward`. "
                "Call `record` and `backward` in the same function, or both outside it."
            )
        trained = self._plan.model.trainable_weights if self._recompute else self._weights
        if list(map(id, trained)) != list(map(id, self._weights)):
            raise RuntimeError(
                f"This run was recorded with {len(self._weights)} trainable weights, but the model "
                f"now has {len(trained)}. Change `trainable` only between runs."
            )

    def _convert(self, gradient: Any) -> Any:
        like = structure.map_present(
            lambda leaf: leaf if backend.is_differentiable(leaf) else None, self.output
        )
        gradient = tensors.match(gradient, like, "The output gradient", optional=True)
        return structure.map_tensors(tensors.as_gradient, gradient)


def _record(plan: Plan, data: Data, **options: Any) -> tuple[Any, backprop.Forward, Batch]:
    batch = backprop.whole_batch(*data)
    pullback, recorded = backprop.forward(plan, batch, manual=True, **options)
    state.commit(recorded.updates)
    output = autodiff.constant(lambda output: output, recorded.output)
    return pullback, dataclasses.replace(recorded, output=output, updates={}), batch


def _backward(plan: Plan, *args: Any, **options: Any) -> Gradients:
    return dataclasses.replace(backprop.backward(*args, **options), output=None)


def _forward_only(plan: Plan, data: Data, *, copy: bool, **options: Any) -> tuple[Any, Any]:
    """Runs the model, and returns the state that it started from."""
    batch = backprop.whole_batch(*data)
    passive = {id(v) for hook in plan.hooks for v in hook.variables}
    passive -= {id(v) for hook in plan.having("on_activation") for v in hook.variables}
    variables = [v for v in plan.model.variables if id(v) not in passive]
    with segments.pinned(variables), backend.repeatable(f"Model '{plan.model.name}'"):
        _, recorded = backprop.forward(plan, batch, manual=True, differentiate=False, **options)
        held = segments.snapshot(variables, recorded.updates, copy=copy)
    state.commit(recorded.updates)
    return recorded.output, held


def _replay(
    plan: Plan,
    held: Any,
    data: Data,
    gradient: Any,
    *,
    training: bool,
    watched: Any,
    **options: Any,
) -> Gradients:
    batch = backprop.whole_batch(*data)
    if gradient is not None:
        batch, held = segments.after((batch, held), gradient)
    with state.Scope(held):
        passed = backprop.forward(plan, batch, manual=True, training=training, watched=watched)
    return _backward(plan, *passed, batch, gradient, **options)


def gradients(plan: Plan, data: Data, *, at: Any, training: bool, per_loss: bool) -> Any:
    data, watched = _prepare(plan, data, at)
    options = {"training": training, "watched": watched, "per_loss": per_loss}
    with backend.random_state()():
        result = _call(plan, _both_passes, data, **options)
    return {name: _checked(g) for name, g in result.items()} if per_loss else _checked(result)


def _both_passes(plan: Plan, data: Data, *, per_loss: bool, **options: Any) -> Any:
    batch = backprop.whole_batch(*data)
    backward = backprop.backward_per_loss if per_loss else backprop.backward
    return backward(*backprop.forward(plan, batch, manual=True, **options), batch)


def apply(plan: Plan, given: Any) -> None:
    model = plan.model
    if getattr(model, "optimizer", None) is None:
        raise ValueError(
            f"Model '{model.name}' has no optimizer. Call `compile(optimizer=...)` first."
        )
    if not isinstance(given, Gradients):
        given = Gradients(given, _pending=Pending(from_outside=True))
    if given.weights is None:
        raise ValueError("These gradients were computed with `weights=False`. Leave that out.")
    if not plan.is_bound and plan.hooks:
        raise ValueError(
            f"The hooks of model '{model.name}' are not built yet, as it has seen no data. "
            "Call `record`, `gradients` or `fit` first."
        )
    if backend.distributed():
        model._check_distribution(model._state_by_owner())
    update.build_optimizer(model)
    weights = model.trainable_weights
    faults = _call(
        plan, update.apply, _aligned(given.weights, weights), weights, given.loss, given._pending
    )
    if not backend.tracing():
        backend.asserting(faults)


def _aligned(gradients: Any, weights: list[keras.Variable]) -> list[Any]:
    if not isinstance(gradients, list | tuple) or len(gradients) != len(weights):
        raise ValueError(
            f"`apply_gradients` got {tensors.describe(gradients)}, but needs a list of "
            f"{len(weights)}: one gradient, or None, for each of `model.trainable_weights`."
        )

    def convert(gradient: Any, weight: keras.Variable) -> Any:
        if gradient is None or (keras.ops.is_tensor(gradient) and gradient.shape == weight.shape):
            return gradient
        matched = tensors.match(gradient, weight, f"The gradient of '{weight.path}'")
        return tensors.as_gradient(matched)

    return list(map(convert, gradients, weights))
