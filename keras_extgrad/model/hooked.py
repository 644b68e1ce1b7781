"""A model that holds hooks and their state."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import keras

from keras_extgrad import backend, private
from keras_extgrad.model import saving
from keras_extgrad.model.wrapper import Wrapper
from keras_extgrad.protocol.context import Batch, Frame
from keras_extgrad.protocol.hook import GradientHook, overrides
from keras_extgrad.step import interception, passes
from keras_extgrad.step.plan import Plan
from keras_extgrad.values import tensors

# Marks a variable as a hook's, also for a model that holds the hook's model as a layer.
_HOOK_STATE = "_extgrad_hook_state"


class HookedModel(backend.Trainer, Wrapper):
    """Shows its forward passes to the hooks, and counts their state among its weights."""

    _plan: Plan
    _fitting = False
    _next_hooks: Any = None

    def __init__(self, *args: Any, hooks: Any = (), **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Keras saves what it finds in `vars`, but counts as weights only what it sees assigned.
        progress = self.__dict__["extgrad"] = saving.Progress(self)
        self._plan = Plan(self, (), progress.step)
        self.call = self._observed(self.call)  # type: ignore[method-assign]
        self.hooks = hooks

    def __setattr__(self, name: str, value: Any) -> None:
        items = value.values() if isinstance(value, dict) else value
        items = items if isinstance(value, dict | list | tuple) else [value]
        if name == "hooks":
            object.__setattr__(self, name, value)
        elif any(isinstance(item, GradientHook) for item in items):
            self.__dict__[name] = value
        else:
            super().__setattr__(name, value)

    # Hooks

    @property
    def hooks(self) -> tuple[GradientHook, ...]:
        """The hooks, in the order in which they run. New ones take effect at the next `fit`."""
        return self._plan.hooks if self._next_hooks is None else self._next_hooks

    @hooks.setter
    def hooks(self, value: GradientHook | Sequence[GradientHook] | None) -> None:
        hooks = _as_hooks(value)
        if self._fitting:
            self.__dict__["_next_hooks"] = hooks
            return
        before, plan = self._plan, Plan(self, hooks, self._plan.step)
        self._plan = plan
        try:
            self._bind_early(before)
        except Exception:
            self._plan = before
            raise
        for hook in hooks:
            hook._models.add(self)
        self.train_function = self.test_function = self.predict_function = None

    def _bind_early(self, before: Plan) -> None:
        """Reports a wrong site at once, if the model's inputs are known without data."""
        plan = self._plan
        if before.is_bound:
            return plan.bind(before.inputs, before.labels)
        inputs = getattr(self, "input", None) if self._only_wraps else None
        if inputs is None and self._only_wraps and getattr(self, "inputs", None):
            inputs = self.inputs[0] if len(self.inputs) == 1 else self.inputs
        if inputs is None:
            return None
        plan.inputs = tensors.spec_of(inputs)
        try:
            plan.probe if plan.hooks else None  # noqa: B018
        except Exception:
            return None  # Some layers cannot run with open dimensions. The first batch will do.
        return plan.bind(inputs)

    def _observed(self, call: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps `call`, which every way of running the model goes through."""

        @backend.plain
        @functools.wraps(call)
        def observed(*args: Any, **kwargs: Any) -> Any:
            observer, plan = interception.current(), self._plan
            if observer is not None and observer.model is self:
                return interception.at_output(call(*args, **kwargs))
            if plan.hooks and (plan.is_bound or not private.symbolic()):
                self._check_direct_call(observer, bool(kwargs.get("training")))
                x = args[0] if args else next(iter(kwargs.values()))
                if observer is None or isinstance(observer, passes.Pass):
                    plan.bind(x)
                    if plan.forward:
                        batch = Batch(x, size=tensors.batch_size(x))
                        training = bool(kwargs.get("training"))
                        frame = Frame(batch, plan.step, training=training, recording=False)
                        with passes.Pass(plan, frame).running():
                            return observed(*args, **kwargs)
            return call(*args, **kwargs)

        return observed

    def _forward(self, x: Any, *, training: bool) -> Any:
        """Calls the model as stock `fit` would, for the observer that is at work."""
        inner = self.wrapped if self._only_wraps else self
        options = {"training": training} if private.takes_training(inner) else {}
        if private.symbolic() or not self._is_transparent:
            return self(x, **options)
        # One layer call less is a twentieth of a small model's step where nothing is compiled.
        return interception.at_output(inner(x, **options))

    def _check_direct_call(self, observer: interception.Observer | None, training: bool) -> None:
        names = [hook.name for hook in self._plan.hooks]
        if observer is not None and observer.recording:
            raise ValueError(
                f"Model '{self.name}' is a layer of '{observer.model.name}', whose step would skip "
                f"its hooks {names}. Give the hooks to the outer model, or chain the two with "
                "`record` and `backward`."
            )
        if (
            training
            and not private.symbolic()
            and not all(overrides(hook, "on_activation") for hook in self._plan.hooks)
        ):
            warnings.warn(
                f"Model '{self.name}' is called with `training=True` outside its own step, where "
                f"its hooks {names} see no gradient. To train through them, use `fit` or `record`.",
                stacklevel=2,
            )

    # State

    def _hook_state(self, kind: str) -> list[keras.Variable]:
        hooks = self._plan.hooks if "_plan" in self.__dict__ else ()
        found = {id(v): v for hook in hooks for v in getattr(hook, kind)}
        for variable in found.values():
            vars(variable)[_HOOK_STATE] = True
        return list(found.values())

    def _state_by_owner(self) -> dict[str, list[keras.Variable]]:
        """The variables that steps assign. Settings are only read, and may be anywhere."""
        hooks = {f"Hook '{h.name}'": h.weights + private.seed_states(h) for h in self._plan.hooks}
        return {
            **hooks,
            "The model": [*self.weights, *private.seed_states(self), self._plan.step],
            "The optimizer": getattr(getattr(self, "optimizer", None), "variables", []),
            "A metric": [
                v
                for metric in self.metrics
                if metric is not self._plan.logs
                for v in metric.variables
            ],
        }

    def _trained(self, variables: list[keras.Variable]) -> list[keras.Variable]:
        if not self.trainable:
            return []
        return [v for v in variables if v.trainable and _HOOK_STATE not in v.__dict__]

    @property
    def weights(self) -> list[keras.Variable]:
        return super().weights + self._hook_state("weights")

    @property
    def trainable_weights(self) -> list[keras.Variable]:
        return self._trained(super().weights)

    @property
    def non_trainable_weights(self) -> list[keras.Variable]:
        trained = set(map(id, self.trainable_weights))
        return [weight for weight in self.weights if id(weight) not in trained]

    @property
    def variables(self) -> list[keras.Variable]:
        step = [self._plan.step] if "_plan" in self.__dict__ else []
        found = super().variables + self._hook_state("variables") + step
        return list({id(v): v for v in found + self._borrowed_variables()}.values())

    @property
    def trainable_variables(self) -> list[keras.Variable]:
        return self._trained(super().variables)

    @property
    def non_trainable_variables(self) -> list[keras.Variable]:
        trained = set(map(id, self.trainable_variables))
        return [variable for variable in self.variables if id(variable) not in trained]

    @property
    def metrics(self) -> list[keras.Metric]:
        return super().metrics + ([self._plan.logs] if self._plan.logs.groups else [])

    @property
    def losses(self) -> list[Any]:
        active = passes.current()
        if active is None or active.model is not self:
            return super().losses
        if backend.replicas() == 1:
            return active.gate(super().losses)
        # Replicas share their layers, and with them each layer's note of which losses are its own.
        return active.gate([*private.stateless_scope().losses, *private.weight_penalties(self)])


def _as_hooks(value: Any) -> tuple[GradientHook, ...]:
    items = value if isinstance(value, list | tuple) else [] if value is None else [value]
    hooks = tuple(
        keras.saving.deserialize_keras_object(h) if isinstance(h, dict) else h for h in items
    )
    for index, hook in enumerate(hooks):
        if not isinstance(hook, GradientHook):
            raise TypeError(
                f"`hooks` takes GradientHook objects, but got {hook!r}. Make an instance of a hook "
                "class, or wrap a function in `Lambda`."
            )
        if "_sites" not in vars(hook):
            raise TypeError(f"{type(hook).__name__}.__init__ must call `super().__init__(at=...)`.")
        if any(hook is other for other in hooks[:index]):
            raise ValueError(f"Hook '{hook.name}' is listed twice. List its sites in one `at`.")
    return hooks
