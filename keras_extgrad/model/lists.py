"""What Keras reads off a model with hooks: its weights, variables, metrics and losses."""

import dataclasses
from typing import Any

import keras

from keras_extgrad.attached.attachment import Attachment
from keras_extgrad.batch import replicas
from keras_extgrad.compat import keras as private
from keras_extgrad.core import gates, interception
from keras_extgrad.core.forward import Forward
from keras_extgrad.core.hookset import HookSet
from keras_extgrad.core.logs import MetricLogs
from keras_extgrad.model.preprocessing import Preprocessing
from keras_extgrad.model.traces import Traces
from keras_extgrad.protocol.hook import GradientHook, learned_by
from keras_extgrad.values.types import Tensors


@dataclasses.dataclass(eq=False)
class Runtime:
    """What a model keeps from call to call besides its hooks. Keras neither tracks nor saves it.

    Attributes:
        logs: The means of what the hooks log.
        traces: The compiled calls by hand.
        attachment: What runs the hooks under `kx.attach(model)`, once that has been called.
        dropped: The `id` of each weight that earlier hooks have learned.
        prepared: For each phase, the version of the hooks for which its step has all it needs.
        made: For each phase, the version for which its function was made, and whether paused.
        phase: What the loop that is starting is going to do: "train" or "test".
        is_fitting: Whether `fit` is running.
        is_in_step: Whether one of Keras's functions for a step is running.
        next_hooks: Hooks that were set during `fit`, and wait for its end.
        applied: The losses that the training step in progress has applied, or `None` outside one.
        logs_own_loss: Whether that step logs a `loss` other than the one that it applied.
    """

    logs: MetricLogs = dataclasses.field(default_factory=MetricLogs)
    traces: Traces = dataclasses.field(default_factory=Traces)
    attachment: Attachment | None = None
    dropped: set[int] = dataclasses.field(default_factory=set)
    prepared: dict[str, int] = dataclasses.field(default_factory=dict)
    made: dict[str, tuple[int, bool]] = dataclasses.field(default_factory=dict)
    phase: str = "test"
    is_fitting: bool = False
    is_in_step: bool = False
    next_hooks: tuple[GradientHook, ...] | None = None
    applied: Tensors | None = None
    logs_own_loss: bool = False


class Lists(Preprocessing):
    """Adds what belongs to the hooks, and to the wrapped model, to Keras's lists."""

    _hookset: HookSet
    _runtime: Runtime
    _step_counter: keras.Variable

    @property
    def _hooks_now(self) -> tuple[GradientHook, ...]:
        """Keras asks for some of the lists before the constructor has made the `HookSet`."""
        return self._hookset.hooks if "_hookset" in vars(self) else ()

    def _renew(self, *, resurvey: bool = False) -> None:
        """Ends all traces of the model, also those of a loop that is running."""
        self._hookset.renew(resurvey=resurvey)
        private.retrace(self)

    @property
    def weights(self) -> list[keras.Variable]:
        return _distinct(super().weights + [w for hook in self._hooks_now for w in hook.weights])

    @property
    def trainable_weights(self) -> list[keras.Variable]:
        return self._trained(super().weights)

    @property
    def non_trainable_weights(self) -> list[keras.Variable]:
        trained = set(map(id, self.trainable_weights))
        return [weight for weight in self.weights if id(weight) not in trained]

    @property
    def variables(self) -> list[keras.Variable]:
        step = [self._step_counter] if "_hookset" in vars(self) else []
        of_hooks = [variable for hook in self._hooks_now for variable in hook.variables]
        return _distinct(super().variables + of_hooks + step + self._borrowed_variables())

    @property
    def trainable_variables(self) -> list[keras.Variable]:
        return self._trained(super().variables)

    @property
    def non_trainable_variables(self) -> list[keras.Variable]:
        trained = set(map(id, self.trainable_variables))
        return [variable for variable in self.variables if id(variable) not in trained]

    def _learned(self) -> list[keras.Variable]:
        hooks = self._hookset.learners if "_hookset" in vars(self) else []
        return [weight for hook in hooks for weight in learned_by(hook)] if hooks else []

    def _trained(self, variables: list[keras.Variable]) -> list[keras.Variable]:
        """The trainable ones among Keras's list of the layers' `variables`, and the hooks' own."""
        if not self.trainable:
            return []
        layers = private.sublayers(self, recursive=True)
        if inner := [layer for layer in layers if isinstance(layer, Lists) and layer._hooks_now]:
            # Those list the state of their hooks, which is no layer's.
            own = [v for layer in (self, *layers) for v in private.own_variables(layer)]
            known = set(map(id, own + [weight for model in inner for weight in model._learned()]))
            variables = [variable for variable in variables if id(variable) in known]
        return _distinct([v for v in variables if v.trainable] + self._learned())

    def _state_by_owner(self) -> dict[str, list[keras.Variable]]:
        """The variables that steps assign. Settings are only read, and may be anywhere."""
        metrics = [metric for metric in self.metrics if metric is not self._runtime.logs.metric]
        return {
            **{f"Hook '{h.name}'": h.weights + private.seed_states(h) for h in self._hooks_now},
            "The model": [*self.weights, *private.seed_states(self), self._step_counter],
            "The optimizer": getattr(getattr(self, "optimizer", None), "variables", []),
            "A metric": [variable for metric in metrics for variable in metric.variables],
        }

    @property
    def metrics(self) -> list[keras.Metric]:
        logs, wrapped = self._runtime.logs, self._wrapped
        inner = [] if wrapped is None else private.own_metrics(wrapped)
        return super().metrics + inner + ([logs.metric] if logs.groups else [])

    @property
    def _is_transparent(self) -> bool:
        """Whether Keras has nothing to run and no loss to list for it, but the wrapped model's."""
        # A frozen model lists no regularizer, not even that of a layer which has been unfrozen.
        if not self._only_wraps or not self._wrapped.trainable:
            return False
        is_penalised = self._hookset.learners and any(w.regularizer for w in self._learned())
        return private.adds_nothing(self) and not is_penalised

    def _all_losses(self) -> list[Any]:
        # Keras would list them in another order, and their sum would round otherwise.
        return self._wrapped.losses if self._is_transparent else super().losses

    @property
    def losses(self) -> Tensors:
        forward = interception.current()
        if not isinstance(forward, Forward) or forward.model is not self:
            return self._all_losses()
        part, added = forward.part, private.stateless_scope().losses
        if not forward.plan.regularized:
            losses = list(added)
        elif (part.rows is not None or part.counts is not None) and replicas.share_layers(part):
            # They also share each layer's note of which losses are its own.
            losses = [*added, *private.weight_penalties(self)]
        else:
            losses = self._all_losses()
        return gates.of_penalties(forward, losses, added) if losses else losses


def _distinct(variables: list[keras.Variable]) -> list[keras.Variable]:
    return list(dict(zip(map(id, variables), variables, strict=True)).values())
