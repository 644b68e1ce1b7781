"""What a model knows of its data and its hooks, from which its plan is made."""

import contextlib
import functools
import weakref
from typing import Any

import keras

from keras_extgrad import backend, versions
from keras_extgrad.attached.attachment import Attachment
from keras_extgrad.compat import keras as private
from keras_extgrad.core import plan as plans
from keras_extgrad.core import survey as surveys
from keras_extgrad.core import update
from keras_extgrad.core.logs import HookLogs
from keras_extgrad.core.plan import Plan, SteppedNetwork
from keras_extgrad.protocol import learning, sites
from keras_extgrad.protocol.catalog import Catalog
from keras_extgrad.protocol.hook import GradientHook, learned_by, overrides
from keras_extgrad.protocol.sites import MODEL_OUTPUT
from keras_extgrad.values import structure, tensors
from keras_extgrad.values.types import Nested


class Binding:
    """Keeps a model's plan up to date with its hooks and layers, and builds the hooks.

    Keras neither tracks nor saves what this holds.

    Attributes:
        inputs: The specification of the model's inputs, once it is known.
        labels: That of its labels.
        plan: The plan, once the inputs have been surveyed.
        logs: The running means of what the hooks log.
        attachment: What runs the hooks under `kx.attach(model)`, once that has been called.
        paused: For each phase, whether its function was made under `kx.paused`.
        prepared: The phases whose steps have all that they need.
        phase: What the loop that is starting is going to do: "train" or "test".
        is_fitting: Whether `fit` is running.
        is_in_step: Whether one of Keras's functions for a step is running.
        has_new_weights: Whether the hooks' part of the trainable weights may have changed since
            the optimizer was built.
    """

    phase, is_fitting, is_in_step = "test", False, False

    def __init__(self, network: SteppedNetwork) -> None:
        self.network, self.model = network, network.model
        self.hooks: tuple[GradientHook, ...] = ()
        self.inputs: Nested = None
        self.labels: Nested = None
        self.plan: Plan | None = None
        self.logs = HookLogs()
        self.attachment: Attachment | None = None
        self.paused: dict[str, bool] = {}
        self.prepared: set[str] = set()
        self.has_new_weights = True
        # The `id` of each weight that earlier hooks have learned.
        self._gone: set[int] = set()
        self._survey: surveys.Survey | None = None

    def set_hooks(self, hooks: tuple[GradientHook, ...], declared: Nested) -> None:
        """Changes the hooks, or raises and changes nothing.

        Args:
            hooks: The new ones.
            declared: The model's symbolic inputs, if any. With those a wrong site shows at once.
        """
        new = Binding(self.network)
        new.hooks, new.labels = hooks, self.labels
        new._gone = self._gone | {id(weight) for hook in self.hooks for weight in learned_by(hook)}
        new.inputs = tensors.spec_of(declared) if self.plan is None else self.inputs
        if new.inputs is not None and (not hooks or new._can_survey()):
            new.bind(new.inputs)
        self.network.grow = weakref.WeakMethod(self._grow)
        versions.renew(self.model)
        if self.attachment is not None:
            self.attachment.close()
        vars(self).update(vars(new))

    def attach(self) -> Attachment:
        if self.attachment is None:
            self.attachment = Attachment(self.model, self.hooks, is_own=True)
            self.attachment.logs.quiet = self.logs.quiet
        return self.attachment

    def epoch_logs(self) -> dict[str, Any]:
        """What the hooks have logged in training, by whichever way they were run."""
        attached = {} if self.attachment is None else self.attachment.logs.read()
        with private.swapped(self.logs, phase="train"):
            return attached | self.logs.result()

    def reset_logs(self) -> None:
        self.logs.reset_state()
        if self.attachment is not None:
            self.attachment.logs.reset()

    def forget_shapes(self) -> None:
        """Makes the next step look at the model anew, as it may have been changed."""
        self._survey = None
        self.prepared.clear()
        if self.plan is not None:
            self.plan.findings.clear()

    def bind(self, x: Nested, y: Nested = None) -> Plan:
        """The plan for these data. It builds the model, and the hooks that have all they need."""
        if has_new_labels := self.labels is None and y is not None:
            self.labels = tensors.spec_of(y)
        # Only with labels can the loss be run, which may reach more sites.
        may_reach_more = has_new_labels and self.network.has_own_loss and self._is_partial
        if may_reach_more or (self.plan is not None and not self._has_layers_of(self.plan)):
            self.plan = self._survey = None
        if self.plan is None:
            if self._survey is None or (self._is_partial and not tensors.is_symbolic(x)):
                self.inputs, self._survey = tensors.spec_of(x), None
            layers = [self.model, *private.sublayers(self.model, recursive=True)]
            is_needed = self.hooks or not all(layer.built for layer in layers)
            self.plan = Plan(self.network, self.hooks, self.survey(x, y) if is_needed else None)
            backend.replicas.align(self.model.variables)
        # The weights of a hook that learns are among those that the others are told of.
        for hook in sorted(self.hooks, key=lambda hook: not overrides(hook, "on_activation")):
            is_due = not hook.built and (self.labels is not None or not hook.needs_labels)
            if is_due or (has_new_labels and hook.built and learning.has_unbuilt_layers(hook)):
                self.plan.describe(hook, self.survey(), self.inputs, self.labels)
                self.plan.build_layers(hook) if hook.built else self.plan.build(hook)
                self.has_new_weights = True
        return self.plan

    def shared_with_hooks(self) -> set[int]:
        """The `id` of each trainable weight that a hook has made or refers to."""
        held = {id(weight) for hook in self.hooks for weight in hook.weights}
        return held.intersection(map(id, self.model.trainable_weights)) if held else held

    def build_optimizer(self) -> None:
        """Builds the optimizer, or gives it slots for the hooks' weights as they are now."""
        optimizer = getattr(self.model, "optimizer", None)
        if optimizer is not None and optimizer.built and self.has_new_weights:
            wanted = set(map(id, private.optimized_variables(optimizer))) | self.shared_with_hooks()
            self.optimize_only(wanted - self._gone.difference(map(id, self.model.weights)))
        update.build_optimizer(self.model)
        self.has_new_weights, self._gone = False, set()

    def optimize_only(self, wanted: set[int]) -> None:
        """Makes the built optimizer that of the model's variables whose `id` is `wanted`."""
        model = self.model
        known, own = private.optimized_variables(model.optimizer), model.trainable_variables
        # Frozen weights keep their slots, and so do those of another model with this optimizer.
        new = wanted.difference(map(id, known))
        weights = [v for v in known if id(v) in wanted] + [v for v in own if id(v) in new]
        if list(map(id, weights)) == list(map(id, known)):
            return
        places = {id(variable): place for place, variable in enumerate(model.variables)}
        weights.sort(key=lambda variable: places.get(id(variable), len(places)))
        with backend.compiler.outside_trace(), private.isolated(), backend.replicas.scope_of(model):
            private.rebuild(model.optimizer, weights)
        self.prepared.clear()
        model._traces.clear()
        private.retrace(model)

    @functools.cached_property
    def plan_without_data(self) -> Plan:
        """All that `apply_gradients` needs if there are no hooks, or they are attached."""
        return Plan(self.network, (), None)

    def survey(self, x: Nested = None, y: Nested = None) -> surveys.Survey:
        """The model's sites. If its inputs leave too much open, they are found for `x`."""
        if self._survey is None:
            with backend.replicas.scope_of(self.model):
                try:
                    self._survey = self._surveyed(x, y)
                except Exception:
                    if x is None or _shapes(x) == _shapes(self.inputs):
                        raise
                    self.inputs = tensors.spec_of(x)
                    self._survey = self._surveyed(x, y)
            self.network.outline = self._survey.outline
        return self._survey

    def _surveyed(self, x: Nested, y: Nested) -> surveys.Survey:
        model, with_loss = self.model, self.network.has_own_loss and bool(self.hooks)
        # No hook runs in a survey, so the loss would not get the output that it expects.
        with_loss &= not any(overrides(h, "on_activation") and not h.at for h in self.hooks)

        def call(given: Nested) -> bool:
            output = self.network.call(given[0], True)
            with contextlib.suppress(Exception), private.without_compiled_loss(model):
                if with_loss:
                    private.compute_loss(model, *given, output, None, training=True)
                return True
            return False

        def with_rows(spec: keras.KerasTensor) -> keras.KerasTensor:
            rows = structure.present(self.inputs)[0].shape[:1]
            return tensors.reshaped(spec, (*rows, *spec.shape[1:]) if spec.shape else ())

        labels = structure.map_present(with_rows, self.labels) if with_loss else None
        return surveys.run(model, model, call, (self.inputs, labels), (x, y if with_loss else None))

    def _grow(self, news: surveys.Survey) -> Plan:
        grown = self.survey() | news
        self.plan = Plan(self.network, self.hooks, grown)
        self._survey, self.network.outline = grown, grown.outline
        for hook in (hook for hook in self.hooks if hook.built):
            self.plan.describe(hook, grown, self.inputs, self.labels)
        return self.plan

    def warn_of_uncalled(self) -> None:
        if self.plan is not None and self._is_partial:
            self.plan.warn_of_uncalled(self.survey())

    @property
    def _is_partial(self) -> bool:
        return self._survey is not None and self._survey.is_partial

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

    def watched(self, at: Any, x: Nested) -> plans.Watched:
        if at is None or (isinstance(at, list | tuple) and not at):
            return {}
        return plans.watched(sites.parse(at), self.survey(x))

    def has_masks(self, x: Nested) -> bool:
        """Whether the model's output has any."""
        output = self.survey(x).activations[MODEL_OUTPUT]
        return any(private.get_mask(leaf) is not None for leaf in structure.present(output))

    def _can_survey(self) -> bool:
        try:
            self.survey()
        except Exception:
            self.inputs = None  # Some layers cannot run with open dimensions. A batch will do.
        # The hooks are built for the sites that are known, and a batch may show more.
        return self.inputs is not None and not self._is_partial

    def _has_layers_of(self, plan: Plan) -> bool:
        return plan.layers == private.sublayers(self.model, recursive=True)


def _shapes(value: Nested) -> list[tuple[int | None, ...]]:
    return [spec.shape for spec in structure.present(tensors.spec_of(value))]
