"""The hooks that one `attach` puts on a model: their sites, their passes and their optimizer."""

import contextlib
import itertools
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import keras
import numpy as np

from keras_extgrad import backend, versions
from keras_extgrad.attached import clock, steps
from keras_extgrad.attached.accumulator import Accumulator
from keras_extgrad.attached.backends import framework
from keras_extgrad.attached.logs import RunningLogs
from keras_extgrad.attached.passes import AttachedForward
from keras_extgrad.compat import keras as private
from keras_extgrad.compat import patches
from keras_extgrad.core import building, interception, survey, taps
from keras_extgrad.core.hookset import HookSet
from keras_extgrad.core.placing import sees_gradients
from keras_extgrad.core.plan import Plan
from keras_extgrad.protocol.hook import GradientHook, optimizers_in, overrides
from keras_extgrad.protocol.sites import MODEL_OUTPUT
from keras_extgrad.values import structure, tensors
from keras_extgrad.values.types import Tensor

# The attachments whose hooks take part in updates. A model's layers keep them alive.
live: "weakref.WeakSet[Attachment]" = weakref.WeakSet()
# The removed attachments, whose earlier calls may still get a backward pass.
removed: "weakref.WeakSet[Attachment]" = weakref.WeakSet()
# The functions to call whenever `live` or `removed` has changed.
on_change: list[Callable[[], None]] = []
_serials = itertools.count()

_GIVE_OPTIMIZER = "Pass an optimizer of Keras or of `torch.optim` to `attach` as `optimizer=`."


class Attachment:
    """Runs hooks on a model whose gradients are taken by the user's code.

    A forward pass is the outermost call of any of the model's layers. For a model that is no
    graph, each layer that starts one is surveyed the first time, and the plan grows.

    Args:
        model: The model.
        hooks: The hooks.
        is_own: Whether the hooks are an `ExtGradModel`'s own, which its own passes run too.

    Attributes:
        given: The optimizers that the user has named.
        serial: Its place among all attachments, whose hooks run in that order.
        has_updated: Whether an optimizer has been seen to update the model.
        is_in_own_update: Whether the model's own update is running these hooks.
        accumulator: Keeps the values of the passes for the next update.
        paused_when_made: For each model that has made step functions with these hooks, and each
            phase, whether the hooks were paused then.
    """

    def __init__(
        self, model: keras.Model, hooks: tuple[GradientHook, ...], *, is_own: bool = False
    ) -> None:
        for hook in hooks:
            _check_suits(hook)
        patches.make("model")
        patches.make("hook")
        patches.make("attach")
        self.hooks, self.is_own, self.given = hooks, is_own, list[Any]()
        self.logs = RunningLogs()
        self.hookset = HookSet(model, hooks, self.logs, self._step)
        self.hookset.described = tuple(hook for hook in hooks if not hook.built)
        self.accumulator, self.clock = Accumulator(self), clock.Clock()
        self.has_updated = self._has_trained = self._is_updated_unseen = False
        self._was_called = self._was_called_whole = False
        self._last_weight: Any = None
        self.paused_when_made = weakref.WeakKeyDictionary[keras.Model, dict[str, bool]]()
        self.serial, self.is_in_own_update = next(_serials), False
        self._surveyed: set[tuple[int, bool]] = set()
        self._take(self._whole_survey() or survey.Survey(weakref.ref(model), is_partial=True))

    @property
    def model(self) -> keras.Model:
        return self.hookset.model

    @property
    def plan(self) -> Plan:
        assert self.hookset.plan is not None
        return self.hookset.plan

    def start(self) -> None:
        live.add(self)
        taps.subscribers.add(self)
        versions.start(self)
        for layer in (self.model, *self.plan.layers):
            interception.subscribe(layer, self)
        for hook in self.hooks:
            hook._settings.attachments.add(self)
        changed()

    def stop(self) -> None:
        """Leaves later forward calls alone. The nodes of earlier ones go on acting."""
        for layer in (self.model, *self.plan.layers):
            interception.unsubscribe(layer, self)
        taps.subscribers.discard(self)
        versions.stop(self, for_good=not self.is_own)
        models = list(self.paused_when_made)
        self.paused_when_made.clear()
        if not self.is_own:
            live.discard(self)
            removed.add(self)
            changed()
        for model in models:
            for hook in self.hooks:
                hook._settings.attached.discard(model)
            private.retrace(model)

    def close(self) -> None:
        """Ends the attachment of a model's own hooks, which `stop` only interrupts."""
        self.is_own = False
        self.stop()

    # Sites

    def _whole_survey(self) -> survey.Survey | None:
        """Surveys a functional model before any call, if nothing else can call its layers."""
        model = self.model
        net = getattr(model, "wrapped", None) or model
        graph = private.functional(net)
        if graph is None or type(net).call not in (type(graph).call, keras.Sequential.call):
            return None
        if type(net).train_step is not keras.Model.train_step or (net is not model and self.is_own):
            return None
        try:
            found = self._survey_of(net, (tensors.spec_of(graph.input),), {"training": True})
        except Exception:
            return None  # Some layers need known dimensions. The first batch is surveyed instead.
        has_own_loss = type(net).compute_loss is not keras.Model.compute_loss
        return None if found.is_partial or has_own_loss else found

    def _survey_of(self, layer: keras.Layer, args: Any, kwargs: Any) -> survey.Survey:
        def call(given: Any) -> None:
            output = layer(*given[0], **given[1])
            if self.is_whole(layer):
                interception.at_output(output)

        specs = structure.map_tensors(tensors.spec_of, (args, kwargs))
        found = survey.run(self.model, layer, call, specs, (args, kwargs))
        if self.is_whole(layer) or self.hookset.inputs is None:
            self.hookset.inputs = next(iter([*specs[0], *specs[1].values()]), None)
        return found

    def _take(self, found: survey.Survey) -> None:
        self.hookset.take(found)
        self._optimizers: list[Any] | None = None
        for hook in self.hookset.described:
            self.hookset.describe(hook)
        if not found.is_partial:
            self.build(self.hooks)

    def is_whole(self, layer: keras.Layer) -> bool:
        return layer is self.model or layer is getattr(self.model, "wrapped", None)

    def build(self, hooks: Sequence[GradientHook]) -> None:
        """Builds the unbuilt `hooks`. Callers put it off until most is known of the sites."""
        for hook in hooks:
            if not hook.built:
                building.build(self.plan, hook)

    def check_sites(self) -> None:
        """Raises for a hook that all of a step's forward calls have missed."""
        self.plan.check_matched()
        hooks = (self.plan.activation_hooks | self.plan.gradient_hooks).get(MODEL_OUTPUT)
        if hooks and self._was_called and not self._was_called_whole:
            raise ValueError(
                f"Hook '{hooks[0][0].name}' is at 'output', but model '{self.model.name}' itself "
                "is never called, only its layers. Name a layer in `at`."
            )
        if self._surveyed:
            self.hookset.warn_of_uncalled()

    def check_updated(self) -> None:
        """Raises if the model has trained, and hooks are still waiting for an optimizer."""
        if self._has_trained and not self.has_updated and not self.given:
            for hook in self.hooks:
                _check_needs_no_optimizer(hook)

    # Forward passes

    @property
    def _is_in_own_pass(self) -> bool:
        """Whether a pass of the model's own is running, which has these hooks already."""
        return self.is_own and getattr(interception.current(), "model", None) is self.model

    def enter(self, layer: keras.Layer, args: Any, kwargs: Any) -> AbstractContextManager[Any]:
        if self._is_in_own_pass:
            return contextlib.nullcontext()
        training = kwargs.get("training")
        training = private.call_in_progress()[1] if training is None else training is True
        if self.hookset.is_partial and (id(layer), training) not in self._surveyed:
            mode = {"training": True} if training and private.takes_training(layer) else {}
            self._take(self.hookset.survey() | self._survey_of(layer, args, {**kwargs, **mode}))
            self._surveyed.add((id(layer), training))
            self.start()
        placed = [hook for hooks in self.plan.activation_hooks.values() for hook, _ in hooks]
        self.build([hook for hook in placed if hook.spec and hook.spec.sites])
        self._before_pass(training)
        first = next(iter([*args, *kwargs.values()]), None)
        forward = AttachedForward(self.accumulator, layer, first, training)
        self._was_called |= forward.recording and not interception.state().paused
        self._was_called_whole |= self.is_whole(layer)
        return forward.entered()

    def enter_tap(self, name: str, owner: keras.Layer | None) -> AbstractContextManager[Any]:
        """The context of a tap outside any layer's call, in a method of `owner` or of none."""
        if owner is None:
            is_ours = any(site.target == name for hook in self.hooks for site in hook.at)
        else:
            is_ours = self in interception.subscribers_of(owner)
        if not is_ours or self._is_in_own_pass:
            return contextlib.nullcontext()
        forward = AttachedForward(
            self.accumulator, self.model, None, getattr(steps.current(), "phase", "") == "train"
        )
        forward.has_begun = True
        return forward.entered()

    def note_backward_pass(self, training: bool) -> None:
        self._has_trained |= training
        if self in removed:
            changed()

    # The optimizer

    def optimizers(self) -> list[Any]:
        """The optimizers given to `attach`, or else those of the model and of the running step."""
        if self.given:
            return self.given
        if self._optimizers is None:
            inner = [layer for layer in self.plan.layers if isinstance(layer, keras.Model)]
            models = [self.model, *inner, *(step.model for step in [steps.current()] if step)]
            values = (value for model in models for value in vars(model).values())
            self._optimizers = [
                *optimizers_in(models),
                *filter(framework.is_own_optimizer, values),
            ]
        return self._optimizers

    @property
    def has_optimizer(self) -> bool:
        return bool(self.optimizers()) and not self._is_updated_unseen

    @property
    def expects_updates(self) -> bool:
        """False while the model merely has an optimizer, which may not be what trains it."""
        return self.has_optimizer and bool(self.given or self.has_updated or steps.current())

    def _before_pass(self, training: bool) -> None:
        self._optimizers = None  # Optimizers are looked up once in a pass, and not at each site.
        if not training:
            return
        if self.has_optimizer and not self.expects_updates and not backend.compiler.tracing():
            # An update by hand, or by an unknown optimizer, shows only in the weights.
            weights = [private.stored_value(w) for w in self.model.trainable_weights[-1:]]
            before, self._last_weight = (
                self._last_weight,
                [tensors.to_numpy(w).copy() for w in weights],
            )
            has_moved = before and not np.array_equal(before, self._last_weight, equal_nan=True)
            self._is_updated_unseen = bool(has_moved and self._has_trained)
        for hook in () if self.has_optimizer else self.hooks:
            _check_needs_no_optimizer(hook)

    def own_weights(self, weights: list[Any]) -> dict[int, keras.Variable]:
        """Those of `weights` that are the model's, by their places."""
        layers = [self.model, *self.plan.layers]
        return among(weights, [w for layer in layers for w in private.own_variables(layer)])

    def takes(self, optimizer: Any) -> bool:
        return not self.given or optimizer in self.given

    def note_update(self, optimizer: Any) -> Tensor:
        """Counts a step of `optimizer`, and returns the number of those before it."""
        self.has_updated, self._is_updated_unseen, self._optimizers = True, False, None
        known, is_keras = self.optimizers(), isinstance(optimizer, keras.Optimizer)
        counts_itself = is_keras and (optimizer in known or not known or not clock.can_count())
        step = backend.values.hold(self.clock.now(known + [optimizer] * counts_itself), copy=True)
        if not is_keras or (known and optimizer not in known):
            self.clock.tick(optimizer)
        return step

    def _step(self) -> Tensor:
        if not self.has_optimizer:
            raise ValueError(
                f"A hook on model '{self.model.name}' needs `ctx.step`, as schedules and noise do, "
                f"but no optimizer counts the steps. {_GIVE_OPTIMIZER}"
            )
        return self.clock.read(self.optimizers())


def changed() -> None:
    """Calls `on_change`, since the hooks to run or guard may differ."""
    for function in on_change:
        function()


def all_live() -> list[Attachment]:
    """The attachments in order, less any that has outlasted its model in a compiler's cache."""
    return sorted((one for one in live if one.model is not None), key=lambda one: one.serial)


def among(weights: list[Any], known: list[keras.Variable]) -> dict[int, keras.Variable]:
    """Each of `known` that is in `weights`, itself or as the backend's variable, by its place."""
    by_id = {id(form): v for v in known for form in (v, private.stored_value(v))}
    return {place: by_id[id(w)] for place, w in enumerate(weights) if id(w) in by_id}


def _check_suits(hook: GradientHook) -> None:
    needs = {
        "the labels": hook.needs_labels,
        "one gradient for each loss": overrides(hook, "on_loss_gradients"),
        "each example's gradient": overrides(hook, "on_example_norms"),
        "to change its state in `on_update`, which a pure function cannot": (
            backend.compiler.freezes_variables and overrides(hook, "on_update")
        ),
        "the totals of all processes in `on_update`": (
            framework.averages_gradients() and overrides(hook, "on_update")
        ),
    }
    for what, is_needed in needs.items():
        if is_needed:
            raise ValueError(
                f"Hook '{hook.name}' cannot be attached: it needs {what}, and only the step of an "
                f"`ExtGradModel` has that. {steps.WAY_OUT}"
            )


def _check_needs_no_optimizer(hook: GradientHook) -> None:
    is_for_weights = overrides(hook, "on_weight_gradients") and not sees_gradients(hook)
    if is_for_weights or overrides(hook, "on_update"):
        raise ValueError(
            f"Hook '{hook.name}' acts when the optimizer applies, but the model has no optimizer "
            f"that is seen to train it. {_GIVE_OPTIMIZER}"
        )
