"""Some hooks on one model, and all that is known of where they sit."""

import contextlib
import itertools
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import keras

from keras_extgrad import backend
from keras_extgrad.compat import keras as private
from keras_extgrad.core import building, placing, survey
from keras_extgrad.core.logs import Logs
from keras_extgrad.core.plan import Plan
from keras_extgrad.core.survey import Outline, Survey
from keras_extgrad.protocol import learning, sites
from keras_extgrad.protocol.catalog import Catalog
from keras_extgrad.protocol.hook import GradientHook, overrides
from keras_extgrad.protocol.sites import MODEL_OUTPUT
from keras_extgrad.values import structure, tensors
from keras_extgrad.values.types import Nested, Tensor

_versions = itertools.count()


class HookSet:
    """Keeps a model's plan up to date with its layers, and builds the hooks.

    It does not keep the model alive. Compilers cache a step's derivatives, which lead here, where
    the garbage collector cannot follow. Keras neither tracks nor saves what it holds.

    Args:
        model: The model.
        hooks: Its hooks. Other hooks get a new set.
        logs: The means of what they log.
        step: Gives the number of steps applied so far.
        call: The model's method that runs it on inputs in a mode, if this package runs its steps.
        has_own_call: Whether it does more than call a model that it wraps.
        has_own_loss: Whether `compute_loss` is overridden.

    Attributes:
        version: A number that no other set has, and that changes with all that a trace depends on.
        plan: That of `fit`, once the model has been surveyed.
        inputs: The specification of the model's inputs, once it is known.
        labels: That of its labels.
        outline: Where its sites lie, as of the last survey.
        learners: The hooks that take part in the forward pass, and so may have weights to train.
        described: The hooks whose `spec` follows the sites as they become known.
        has_new_weights: Whether a hook has been built since the optimizer was.
        warned: What the user has been warned of.
    """

    def __init__(
        self,
        model: keras.Model,
        hooks: tuple[GradientHook, ...],
        logs: Logs,
        step: Callable[[], Tensor],
        call: Callable[[Nested, bool], Nested] | None = None,
        *,
        has_own_call: bool = True,
        has_own_loss: bool = False,
    ) -> None:
        self._model: Any = weakref.ref(model)
        self._call: Any = call and weakref.WeakMethod(call)
        self.hooks, self.described, self.logs, self.step = hooks, hooks, logs, step
        self.learners = [hook for hook in hooks if overrides(hook, "on_activation")]
        self.has_own_call, self.has_own_loss = has_own_call, has_own_loss
        self.version, self.outline, self.warned = next(_versions), Outline(), set[str]()
        self.plan: Plan | None = None
        self.inputs: Nested = None
        self.labels: Nested = None
        self.has_new_weights = self._is_building = True
        self._survey: Survey | None = None
        self._bare: Plan | None = None
        self._scaler = self._scaler_now()

    @property
    def model(self) -> keras.Model:
        return self._model()

    def call(self, x: Nested, training: bool) -> Nested:
        return self._call()(x, training)

    def renew(self, *, resurvey: bool = False) -> None:
        """Ends all traces and findings, after a change to the model or to how it trains."""
        self.version = next(_versions)
        self.plan, self._bare = self.plan and self.plan.renewed(), None
        self._survey, self._scaler = None if resurvey else self._survey, self._scaler_now()

    def _scaler_now(self) -> tuple[Any, bool]:
        """What decides whether the loss is scaled."""
        optimizer = getattr(self._model(), "optimizer", None)
        return optimizer, getattr(optimizer, "loss_scale_factor", None) is None

    # The plan

    def take(self, found: Survey | None) -> Plan:
        """Makes the plan for these sites, or raises and changes nothing."""
        self.plan, self._survey = Plan(self, found), found or self._survey
        self.outline = found.outline if found else self.outline
        return self.plan

    def grow(self, news: Survey) -> Plan:
        """The plan with a site that a real pass has reached, and no survey had."""
        plan = self.take(self.survey() | news)
        for hook in self.described:
            if hook.spec is not None:
                self.describe(hook)
        return plan

    def describe(self, hook: GradientHook) -> None:
        assert self.plan is not None
        building.describe(self.plan, hook, self.survey(), self.inputs, self.labels)

    def plan_for(self, x: Nested, y: Nested = None) -> Plan:
        """The plan for these data. It builds the model, and the hooks that have all they need."""
        if has_new_labels := self.labels is None and y is not None:
            self.labels, self._is_building = tensors.spec_of(y), True
        layers = private.sublayers(self._model(), recursive=True)
        # Only with labels can the loss be run, which may reach more sites.
        may_reach_more = has_new_labels and self.has_own_loss and self.is_partial
        if may_reach_more or (self.plan is not None and self.plan.layers != layers):
            self.plan = self._survey = None
        if self.plan is None:
            if self._survey is None or (self.is_partial and not tensors.is_symbolic(x)):
                self.inputs, self._survey = tensors.spec_of(x), None
            self.take(self.survey(x, y) if self._needs_survey else None)
            backend.training.start_alike(self.model.variables)
        if self._is_building:
            self._build_hooks(has_new_labels=has_new_labels)
        return self.current_plan()

    def current_plan(self) -> Plan:
        """The plan for the model's present optimizer. Before any data, it is one without hooks."""
        if self._scaler_now() != self._scaler:
            self.renew()
        if self.plan is not None:
            return self.plan
        self._bare = self._bare or HookSet(self.model, (), self.logs, self.step).take(None)
        return self._bare

    def _build_hooks(self, *, has_new_labels: bool) -> None:
        assert self.plan is not None
        # The weights of a hook that learns are among those that the others are told of.
        for hook in sorted(self.hooks, key=lambda hook: not overrides(hook, "on_activation")):
            is_due = not hook.built and (self.labels is not None or not hook.needs_labels)
            if is_due or (has_new_labels and hook.built and learning.has_unbuilt_layers(hook)):
                self.describe(hook)
                (building.build_layers if hook.built else building.build)(self.plan, hook)
                self.has_new_weights = True
        self._is_building = not all(hook.built for hook in self.hooks)

    # The sites

    @property
    def _needs_survey(self) -> bool:
        """To find the sites, or to build the layers."""
        layers = self.model, *private.sublayers(self.model, recursive=True)
        return bool(self.hooks) or not all(layer.built for layer in layers)

    @property
    def is_partial(self) -> bool:
        """Whether the model may call its layers in ways that the last survey has not seen."""
        return self._survey is not None and self._survey.is_partial

    def survey(self, x: Nested = None, y: Nested = None) -> Survey:
        """The model's sites. If its inputs leave too much open, they are found for `x`."""
        if self._survey is None:
            with backend.training.scope_of(self.model):
                try:
                    self._survey = self._surveyed(x, y)
                except Exception:
                    if x is None or _shapes(x) == _shapes(self.inputs):
                        raise
                    self.inputs = tensors.spec_of(x)
                    self._survey = self._surveyed(x, y)
            self.outline = self._survey.outline
        return self._survey

    def _surveyed(self, x: Nested, y: Nested) -> Survey:
        model, with_loss = self.model, self.has_own_loss and bool(self.hooks)
        # No hook runs in a survey, so the loss would not get the output that it expects.
        with_loss &= not any(overrides(h, "on_activation") and not h.at for h in self.hooks)

        def call(given: Any) -> bool:
            output = self.call(given[0], True)
            with contextlib.suppress(Exception), private.without_compiled_loss(model):
                if with_loss:
                    private.compute_loss(model, *given, output, None, training=True)
                return True
            return False

        def with_rows(spec: keras.KerasTensor) -> keras.KerasTensor:
            rows = structure.present(self.inputs)[0].shape[:1]
            return tensors.reshaped(spec, (*rows, *spec.shape[1:]) if spec.shape else ())

        labels = structure.map_present(with_rows, self.labels) if with_loss else None
        return survey.run(model, model, call, (self.inputs, labels), (x, y if with_loss else None))

    def plan_ahead(self, inputs: Nested) -> None:
        """Plans for the specification `inputs` if that can be done, so that a wrong site shows."""
        self.inputs = inputs
        if inputs is not None and self._needs_survey:
            try:
                self.survey()
            except Exception:
                self.inputs = None  # Some layers cannot run with open dimensions. A batch will do.
        # The hooks are built for the sites that are known, and a batch may show more.
        if self.inputs is not None and not self.is_partial:
            self.plan_for(self.inputs)

    def warn_of_uncalled(self) -> None:
        """Once, for the sites that a user has named and that no pass has reached."""
        if (plan := self.plan) is None or "calls" in self.warned:
            return
        self.warned.add("calls")
        for key, hooks in (plan.activation_hooks | plan.gradient_hooks | plan.call_hooks).items():
            for hook, name in hooks if key not in plan.known and key != MODEL_OUTPUT else ():
                if any(site.name == name for site in hook.at):
                    why = self.survey().never_calls()
                    warnings.warn(
                        f"Hook '{hook.name}' is at '{name}', which so far {why}", stacklevel=2
                    )

    def catalog(self) -> Catalog:
        """What is known of the model's sites, as far as its hooks need that."""
        has_choice = any(map(Catalog(self.model).is_choice, (s for h in self.hooks for s in h.at)))
        return self.survey().catalog() if has_choice and self.plan else Catalog(self.model)

    def site_names(self) -> list[str]:
        if self.inputs is not None:
            return list(self.survey().names())
        catalog = Catalog(self.model)
        inputs = {id(e[2]) for e in catalog.entries if isinstance(e[2], keras.layers.InputLayer)}
        return [path for key, path in catalog.paths().items() if key not in inputs]

    def watched(self, at: Any, x: Nested) -> placing.Watched:
        if at is None or (isinstance(at, list | tuple) and not at):
            return {}
        return placing.watched(sites.parse(at), self.survey(x))

    def has_masks(self, x: Nested) -> bool:
        """Whether the model's output has any."""
        output = self.survey(x).activations[MODEL_OUTPUT]
        return any(private.get_mask(leaf) is not None for leaf in structure.present(output))


def _shapes(value: Nested) -> list[tuple[int | None, ...]]:
    return [spec.shape for spec in structure.present(tensors.spec_of(value))]
