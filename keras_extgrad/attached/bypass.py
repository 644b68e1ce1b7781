"""Stops a step of a subclass's own that would train past the model's hooks."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import keras

from keras_extgrad import backend
from keras_extgrad.attached import steps
from keras_extgrad.attached.attachment import among, changed
from keras_extgrad.compat import keras as private
from keras_extgrad.core import active, interception
from keras_extgrad.core.placing import sees_gradients
from keras_extgrad.core.plan import Plan
from keras_extgrad.protocol.hook import GradientHook, overrides
from keras_extgrad.protocol.sites import MODEL_OUTPUT, Key
from keras_extgrad.values.types import Nested


class _Thread(threading.local):
    guard: "Guard | None" = None


_thread = _Thread()

# The guards of the steps that are running, in any thread.
guards: set["Guard"] = set()
# The models that a user's backward pass has gone through without their hooks, since they last ran.
bypassed_models = weakref.WeakSet[keras.Model]()


class Guard:
    """Notes whether a gradient comes through hooked layers outside the model's own passes.

    Attributes:
        is_bypassed: Whether such a gradient has come.
        has_applied: Whether the model has applied gradients of its own passes.
    """

    is_bypassed = has_applied = False

    def __init__(self, model: keras.Model, hooks: list[GradientHook]) -> None:
        self._model, self.hooks = weakref.ref(model), hooks

    @property
    def model(self) -> Any:
        return self._model()

    def enter(self, layer: keras.Layer, args: Any, kwargs: Any) -> AbstractContextManager[Any]:
        is_own = getattr(interception.current(), "model", None) is self.model
        is_attached = any(
            getattr(g, "is_own", False) for g in interception.subscribers_of(self.model)
        )
        if is_own or is_attached or interception.state().paused:
            return contextlib.nullcontext()
        return interception.observed_by(_BypassObserver(self, layer))

    def refuse(self) -> None:
        raise ValueError(
            f"The step of model '{self.model.name}' takes gradients by itself, and they go past "
            f"its hooks {[hook.name for hook in self.hooks]}. Put the forward calls under "
            "`with kx.attach(self):`. Put those that the hooks are to leave alone under "
            "`with kx.paused():`."
        )


class _BypassObserver(interception.Observer):
    """Puts a node on the output of the outermost call, which tells the guard of a gradient."""

    def __init__(self, guard: Guard, layer: keras.Layer) -> None:
        self.model, self.owner, self._key = guard.model, guard, ("output", id(layer))

    def wants(self, key: Key) -> bool:
        return key == self._key

    def visit(self, key: Key, activation: Nested, inputs: Nested = None) -> Nested:
        guard = self.owner

        def note() -> None:
            guard.is_bypassed = True

        return active.on_backward(activation, note, key)


def guarded(model: keras.Model, plan: Callable[[], Plan | None], step: Any) -> Callable[..., Any]:
    """`step`, which raises if it would apply a gradient that went past the hooks of `model`."""

    @backend.compiler.plain
    def wrapper(*args: Any) -> Any:
        hooks = list(filter(needs_a_step, model.hooks))
        guard, layers = Guard(model, hooks), _around_sites(model, plan()) if hooks else []
        outer, _thread.guard = _thread.guard, guard if hooks else None
        try:
            for layer in layers:
                interception.subscribe(layer, guard)
            _count(guard, bool(hooks))
            result = step(*args)
        finally:
            _thread.guard = outer
            _count(guard, False)
            for layer in layers:
                interception.unsubscribe(layer, guard)
        if guard.is_bypassed and not guard.has_applied:
            guard.refuse()
        return result

    return wrapper


def _count(guard: Guard, is_running: bool) -> None:
    guards.add(guard) if is_running else guards.discard(guard)
    if guard.hooks:
        changed()


def is_inside_another(model: keras.Model) -> bool:
    """Whether `model` is being called by another layer, or in the step of a stock model."""
    step = steps.current()
    in_stock_step = step is not None and not hasattr(step.model, "fit_step")
    return in_stock_step or private.call_in_progress()[0] not in (None, model)


def refusing(model: keras.Model, value: Nested) -> Nested:
    """`value`, with a backward pass that raises. It is for a hooked model inside another one."""

    def refuse() -> None:
        raise ValueError(
            f"Model '{model.name}' is a layer of another model, whose gradient would go past its "
            f"hooks {_waiting(model)}. Call `kx.attach(model)` on it to run them, or take the "
            "gradient under `kx.paused()`."
        )

    return _watched(model, value, refuse)


def noting(model: keras.Model, output: Nested) -> Nested:
    """`output`, with a backward pass that marks `model`, so that no update skips its hooks."""

    def note() -> None:
        bypassed_models.add(model)
        changed()

    return _watched(model, output, note)


def forget(*models: keras.Model) -> None:
    """Unmarks `models`: the gradients that went past their hooks are not going to train them."""
    if any(model in bypassed_models for model in models):
        bypassed_models.difference_update(models)
        changed()


def _watched(model: keras.Model, value: Nested, on_gradient: Callable[[], None]) -> Nested:
    if not _waiting(model) or interception.state().paused or private.symbolic() or is_guarding():
        return value
    return active.on_backward(value, on_gradient)


def _waiting(model: keras.Model) -> list[str]:
    return [hook.name for hook in model.hooks if needs_a_step(hook)]


def needs_a_step(hook: GradientHook) -> bool:
    """Whether `hook` acts in the backward pass or the update, and not only going forward."""
    methods = "on_weight_gradients", "on_update"
    return _needs_a_pass(hook) or any(overrides(hook, method) for method in methods)


def _needs_a_pass(hook: GradientHook) -> bool:
    """Whether `hook` acts during the backward pass, and not only on the weights' gradients."""
    methods = "on_loss_gradients", "on_example_norms"
    return sees_gradients(hook) or any(overrides(hook, method) for method in methods)


def _around_sites(model: keras.Model, plan: Plan | None) -> list[keras.Layer]:
    """The layers that are, or call, a hooked site. Without a plan, any may."""
    if plan is None:
        return [model, *private.sublayers(model, recursive=True)]
    keys = {key for places in plan.places.values() for key in places} - {MODEL_OUTPUT}
    inside = plan.hookset.outline.inside
    whole = [model, model.wrapped] if model.wrapped is not None else [model]

    def reaches(key: int) -> bool:
        return not keys.isdisjoint([("output", key), ("input", key), *inside.get(key, ())])

    return whole + [layer for layer in plan.layers if reaches(id(layer)) and layer not in whole]


def is_guarding() -> bool:
    return _thread.guard is not None


def check(weights: list[Any]) -> None:
    """Raises if `weights` are about to get gradients that went past the hooks."""
    guard = _thread.guard
    if guard is not None and guard.is_bypassed and among(weights, guard.model.weights):
        guard.refuse()
    for model in list(bypassed_models):
        if _waiting(model) and among(weights, model.trainable_weights):
            forget(model)
            raise ValueError(
                f"An optimizer is about to update model '{model.name}' after a backward pass that "
                f"went past its hooks {_waiting(model)}. Make the forward call under "
                "`with kx.attach(model):` to run them, or under `with kx.paused():` if that "
                "gradient is not for them."
            )


@contextlib.contextmanager
def applying(model: keras.Model, *, is_from_pass: bool) -> Iterator[None]:
    """The context of the model's own update, which runs the hooks that see only weights."""
    guard = _thread.guard
    if guard is None or guard.model is not model:
        yield
        return
    if guard.is_bypassed and not is_from_pass and any(map(_needs_a_pass, guard.hooks)):
        guard.refuse()
    guard.has_applied = True
    with private.swapped(guard, is_bypassed=False):
        yield
