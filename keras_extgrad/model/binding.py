"""What a model knows of its data and its hooks, from which its plan is made."""

import functools
from typing import Any

import keras

from keras_extgrad import backend, private
from keras_extgrad.attached.attachment import Attachment, live
from keras_extgrad.protocol import sites
from keras_extgrad.protocol.catalog import Catalog
from keras_extgrad.protocol.hook import GradientHook
from keras_extgrad.protocol.sites import MODEL_OUTPUT
from keras_extgrad.step import plan as plans
from keras_extgrad.step import survey as surveys
from keras_extgrad.step.logs import HookLogs
from keras_extgrad.step.plan import Plan, SteppedNetwork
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
    """

    phase, is_fitting = "test", False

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
        self._survey: surveys.Survey | None = None

    def set_hooks(self, hooks: tuple[GradientHook, ...], declared: Nested) -> None:
        """Changes the hooks, or raises and changes nothing.

        Args:
            hooks: The new ones.
            declared: The model's symbolic inputs, if any. With those a wrong site shows at once.
        """
        new = Binding(self.network)
        new.hooks, new.labels = hooks, self.labels
        new.inputs = tensors.spec_of(declared) if self.plan is None else self.inputs
        if new.inputs is not None and (not hooks or new._can_survey()):
            new.bind(new.inputs)
        if self.attachment is not None:
            self.attachment.stop()
            live.discard(self.attachment)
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

    def bind(self, x: Nested, y: Nested = None) -> Plan:
        """The plan for these data. It builds the model, and the hooks that have all they need."""
        if self.labels is None and y is not None:
            self.labels = tensors.spec_of(y)
        if self.plan is not None and not self._has_layers_of(self.plan):
            self.plan = self._survey = None
        if self.plan is None:
            if self._survey is None:
                self.inputs = tensors.spec_of(x)
            layers = [self.model, *private.sublayers(self.model, recursive=True)]
            is_needed = self.hooks or not all(layer.built for layer in layers)
            self.plan = Plan(self.network, self.hooks, self.survey(x) if is_needed else None)
            backend.replicas.align(self.model.variables)
        for hook in self.hooks:
            if not hook.built and (self.labels is not None or not hook.needs_labels):
                self.plan.describe(hook, self.survey(), self.inputs, self.labels)
                self.plan.build(hook)
        return self.plan

    @functools.cached_property
    def plan_without_data(self) -> Plan:
        """All that `apply_gradients` needs if there are no hooks, or they are attached."""
        return Plan(self.network, (), None)

    def survey(self, x: Nested = None) -> surveys.Survey:
        """The model's sites. If its inputs leave too much open, they are found for `x`."""
        if self._survey is None:
            call = functools.partial(self.network.call, training=True)
            with backend.replicas.scope_of(self.model):
                try:
                    self._survey = surveys.run(self.model, call, self.inputs)
                except Exception:
                    if x is None or _shapes(x) == _shapes(self.inputs):
                        raise
                    self.inputs = tensors.spec_of(x)
                    self._survey = surveys.run(self.model, call, self.inputs)
            self.network.outline = self._survey.outline
        return self._survey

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
        return self.inputs is not None

    def _has_layers_of(self, plan: Plan) -> bool:
        return plan.layers == private.sublayers(self.model, recursive=True)


def _shapes(value: Nested) -> list[tuple[int | None, ...]]:
    return [spec.shape for spec in structure.present(tensors.spec_of(value))]
