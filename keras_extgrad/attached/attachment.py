"""Some hooks on one model: where they sit, and what they have left for the next update."""

import contextlib
import functools
import itertools
import warnings
import weakref
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import keras
from keras import ops

from keras_extgrad import backend, private
from keras_extgrad.attached import steps
from keras_extgrad.attached.logs import RunningLogs
from keras_extgrad.attached.passes import Entry, Inbox
from keras_extgrad.protocol.hook import GradientHook, optimizers_in, overrides
from keras_extgrad.protocol.sites import MODEL_OUTPUT
from keras_extgrad.step import interception, survey
from keras_extgrad.step.plan import Network, Plan, sees_gradients
from keras_extgrad.values import structure, tensors
from keras_extgrad.values.types import Nested, Tensor

# Those whose hooks take part in updates. A model's layers keep its attachments alive.
live: "weakref.WeakSet[Attachment]" = weakref.WeakSet()
_serials = itertools.count()


class Attachment:
    """The guest that runs hooks under any autodiff.

    A forward pass is the outermost call of any of the model's layers. For a model that is no
    graph, each layer that starts one is surveyed the first time, and the plan grows.

    Args:
        model: The model.
        hooks: The hooks.
        is_own: Whether they are the model's own, which its own passes run too.

    Attributes:
        given: The optimizers that the user has named.
        serial: Its place among all attachments, whose hooks run in that order.
        is_resting: Whether the model's own update is running these hooks.
        inbox: What the passes have left for the next update.
        served: For each model that has made steps with these hooks, and each phase, whether the
            hooks were paused then.
    """

    def __init__(
        self, model: keras.Model, hooks: tuple[GradientHook, ...], *, is_own: bool = False
    ) -> None:
        for hook in hooks:
            _check_suits(hook)
        self.hooks, self.is_own, self.given = hooks, is_own, list[keras.Optimizer]()
        self.network, self.logs = Network(model, self._step), RunningLogs()
        self.inbox = Inbox(self)
        self.served = weakref.WeakKeyDictionary[keras.Model, dict[str, bool]]()
        self.serial, self.is_resting = next(_serials), False
        self._unbuilt = [hook for hook in hooks if not hook.built]
        self._surveyed: set[tuple[int, bool]] = set()
        self._inputs: Nested = None
        self._take(self._whole_survey() or survey.Survey(weakref.ref(model), is_partial=True))

    @property
    def model(self) -> keras.Model:
        return self.network.model

    def start(self) -> None:
        live.add(self)
        for layer in (self.model, *self.plan.layers):
            interception.mark(layer, self)

    def stop(self) -> None:
        """Leaves later forward calls alone. The nodes of earlier ones go on acting."""
        for layer in (self.model, *self.plan.layers):
            interception.unmark(layer, self)
        served = list(self.served)
        self.served.clear()
        if not self.is_own:
            live.discard(self)
        for model in served:
            for hook in self.hooks:
                hook._settings.attached.discard(model)
            private.retrace(model)

    # Sites

    def _whole_survey(self) -> survey.Survey | None:
        """That of a graph, whose inputs are known and whose layers have no other callers."""
        model = self.model
        net = getattr(model, "wrapped", None) or model
        graph = private.functional(net)
        if graph is None or type(net).call not in (type(graph).call, keras.Sequential.call):
            return None
        if type(net).train_step is not keras.Model.train_step or (net is not model and self.is_own):
            return None
        try:
            return self._survey_of(net, (tensors.spec_of(graph.input),), {"training": True})
        except Exception:
            return None  # Some layers cannot run with open dimensions. A batch will do.

    def _survey_of(self, layer: keras.Layer, args: Any, kwargs: Any) -> survey.Survey:
        def call(given: Nested) -> None:
            output = layer(*given[0], **given[1])
            if self.is_whole(layer):
                interception.at_output(output)

        specs = structure.map_tensors(tensors.spec_of, (args, kwargs))
        found = survey.run(self.model, call, specs)
        if self.is_whole(layer) or self._inputs is None:
            self._inputs = next(iter([*specs[0], *specs[1].values()]), None)
        return found

    def _take(self, found: survey.Survey) -> None:
        self.plan = Plan(self.network, self.hooks, found)
        self.survey, self.network.outline = found, found.outline
        for hook in self._unbuilt:
            self.plan.describe(hook, found, self._inputs, None)
        if not found.is_partial:
            self.build(self.hooks)

    def is_whole(self, layer: keras.Layer) -> bool:
        return layer is self.model or layer is getattr(self.model, "wrapped", None)

    def build(self, hooks: Sequence[GradientHook]) -> None:
        """Builds hooks as late as can be, when most is known of their sites."""
        for hook in hooks:
            if not hook.built:
                self.plan.build(hook)

    def check_sites(self, *, calls: bool) -> None:
        """Raises for a name that has matched nothing. With `calls`, warns of sites never called."""
        if self.plan.unmatched:
            raise ValueError(self.plan.unmatched[0])
        if not calls or not self._surveyed or "calls" in self.network.warned:
            return
        self.network.warned.add("calls")
        for key, hooks in (self.plan.forward | self.plan.backward).items():
            if key not in self.survey.activations:
                hook, name = hooks[0]
                why = "is no output, as the model itself is never called. Name a layer in `at`."
                why = why if key == MODEL_OUTPUT else self.survey.never_calls()
                warnings.warn(
                    f"Hook '{hook.name}' is at '{name}', which so far {why}", stacklevel=2
                )

    # Forward passes

    def enter(self, layer: keras.Layer, args: Any, kwargs: Any) -> AbstractContextManager[Any]:
        if self.is_own and getattr(interception.current(), "model", None) is self.model:
            return contextlib.nullcontext()
        training = kwargs.get("training")
        training = private.call_in_progress()[1] if training is None else training is True
        if self.survey.is_partial and (id(layer), training) not in self._surveyed:
            mode = {"training": True} if training and private.takes_training(layer) else {}
            self._take(self.survey | self._survey_of(layer, args, {**kwargs, **mode}))
            self._surveyed.add((id(layer), training))
            self.start()
        placed = [hook for hooks in self.plan.forward.values() for hook, _ in hooks]
        self.build([hook for hook in placed if hook.spec and hook.spec.sites])
        if training and not self.optimizers():
            for hook in self.hooks:
                _check_needs_no_optimizer(hook)
        first = next(iter([*args, *kwargs.values()]), None)
        return Entry(self.inbox, layer, first, training).running()

    # The optimizer

    def optimizers(self) -> list[keras.Optimizer]:
        """Those given, or else those that the model has, or the one whose step is running."""
        if self.given:
            return self.given
        models = [self.model, *(m for m in self.plan.layers if isinstance(m, keras.Model))]
        return optimizers_in(models + [step.model for step in [steps.current()] if step])

    def own_weights(self, weights: list[Any]) -> dict[int, keras.Variable]:
        """Those of `weights` that are the model's, by their places."""
        layers = [self.model, *self.plan.layers]
        return among(weights, [w for layer in layers for w in private.own_variables(layer)])

    def takes(self, optimizer: keras.Optimizer) -> bool:
        known = self.optimizers()
        return not known or any(optimizer is other for other in known)

    def _step(self) -> Tensor:
        counters = list(map(private.step_counter, self.optimizers()))
        if not counters:
            raise ValueError(
                f"A hook on model '{self.model.name}' needs `ctx.step`, as schedules and noise do, "
                "but no optimizer counts the steps. Pass a Keras `optimizer=` to `attach`."
            )
        with steps.reading(counters[0], "`ctx.step`, as schedules and noise do"):
            return functools.reduce(ops.maximum, [counter.value for counter in counters])


def all_live() -> list[Attachment]:
    """In the order of attaching. One may outlast its model in a compiler's cache."""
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
            backend.replicas.averages_gradients() and overrides(hook, "on_update")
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
            f"Hook '{hook.name}' acts when the optimizer applies, but the model has no optimizer. "
            "Pass a Keras `optimizer=` to `attach`, or compile the model."
        )
