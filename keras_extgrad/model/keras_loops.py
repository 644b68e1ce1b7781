"""Ties a model's hooks into `compile`, `fit` and `evaluate`."""

import contextlib
import functools
import inspect
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import keras

from keras_extgrad import backend
from keras_extgrad.attached import bypass, fitting, functions, steps
from keras_extgrad.batch import replicas
from keras_extgrad.compat import keras as private
from keras_extgrad.core import interception
from keras_extgrad.core.logs import with_callbacks
from keras_extgrad.inside import segments
from keras_extgrad.model import slots, submodels
from keras_extgrad.model.lists import Lists
from keras_extgrad.model.step import Stepping
from keras_extgrad.model.wrapper import Wrapper, redefines
from keras_extgrad.protocol.hook import GradientHook, Participant, overrides
from keras_extgrad.values import tensors
from keras_extgrad.values.types import Nested


class KerasLoops(Stepping):
    """What has to happen before, between and after the steps."""

    hooks: Any

    @functools.wraps(keras.Model.compile)
    def compile(self, *args: Any, **kwargs: Any) -> None:
        options = inspect.signature(super().compile).bind(*args, **kwargs).arguments
        jit_request = False if options.get("run_eagerly") else options.get("jit_compile", "auto")
        if not may_jit(self, self._hookset.hooks, demanded=jit_request is True):
            options["jit_compile"] = False
        replicas.check_strategy(self, {})
        with backend.training.scope_of(self):
            super().compile(**options)
        self._jit_request = jit_request
        self._meet_hooks()
        self._renew(resurvey=True)

    @functools.wraps(keras.Model.fit)
    def fit(self, *args: Any, **kwargs: Any) -> Any:
        if not self.compiled and getattr(self.wrapped, "compiled", False):
            raise ValueError(
                f"Model '{self.wrapped.name}' was compiled before it was wrapped, and its "
                "optimizer, loss and metrics are not carried over. Call `compile` on the wrapper."
            )
        hookset, runtime = self._hookset, self._runtime
        options = inspect.signature(super().fit).bind(*args, **kwargs).arguments
        found = self._trained_models()
        participants = [*hookset.hooks, *host_users(self, ())]
        if participants or found[1:]:
            own = [submodels.Callbacks(*pair) for pair in found[1:]]
            own += [callback for part in participants for callback in part.callbacks()]
            with_callbacks(options, own, functools.partial(submodels.is_quiet, found))
        self._announce_class_weight(options)
        self._meet_hooks()
        try:
            with contextlib.ExitStack() as stack:
                for part in dict.fromkeys([*self._all_hooks(), *participants]):
                    stack.enter_context(part.around_fit(self, options))
                stack.enter_context(private.swapped(runtime, is_fitting=True, phase="train"))
                history = super().fit(**options)
            if hookset.is_partial:
                hookset.warn_of_uncalled()
            return history
        finally:
            for part in self._host_users():
                part._on_fit_exit()
            if (hooks := runtime.next_hooks) is not None:
                runtime.next_hooks, self.hooks = None, hooks

    def train_on_batch(self, x: Any, y: Any = None, *args: Any, **kwargs: Any) -> Any:
        if len(args) > 1 or "class_weight" in kwargs:
            given = inspect.signature(super().train_on_batch).bind(x, y, *args, **kwargs)
            self._announce_class_weight(given.arguments)
        with private.swapped(self._runtime, phase="train"):
            logs = super().train_on_batch(x, y, *args, **kwargs)
        self._warn_of_skips()
        return logs

    def _announce_class_weight(self, options: dict[str, Any]) -> None:
        for part in self._host_users() if options.get("class_weight") is not None else ():
            part._on_class_weight(options.get("y"))

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        with private.swapped(self._runtime, phase="test"):
            return super().evaluate(*args, **kwargs)

    def _before_steps(self, iterator: Any, batch: Nested, build: Callable[[Any], None]) -> None:
        hookset, runtime = self._hookset, self._runtime
        phase = runtime.logs.phase = runtime.phase
        if runtime.prepared.get(phase) == hookset.version:
            return
        replicas.check_strategy(self, self._state_by_owner())
        self._settle_jit()
        batch = self._first_batch(iterator) if batch is None else batch
        if batch is None:
            return
        x, y, _ = keras.utils.unpack_x_y_sample_weight(batch)
        if self._is_callable and not self._binds(x, y):
            return
        if phase == "train" and (self._is_callable or all(layer.built for layer in self.layers)):
            slots.build_optimizer(self)
        build = build if self._is_callable else lambda _: None
        if any(overrides(hook, "on_example_norms") for hook in hookset.hooks):
            # Their passes take one weight for a row of many positions. Keras's build does not.
            build = private.without_sample_weights(self)(build)
        with backend.training.scope_of(self), steps.running(self, phase):
            self._build_steps(batch, build, training=phase == "train")
        runtime.prepared[phase] = hookset.version

    def _binds(self, x: Nested, y: Nested) -> bool:
        """False if the model needs real values, which only its first eager step is going to get."""
        try:
            self._hookset.plan_for(x, y)
        except Exception:
            if not (self.run_eagerly and tensors.is_symbolic(x)):
                raise
        return self._hookset.plan is not None and all(
            hook.built or hook.needs_labels for hook in self.hooks
        )

    def _settle_jit(self) -> None:
        """Hooks may have come since `compile`, and `predict` needs no `compile` at all."""
        self._meet_hooks()
        demanded = self._jit_request is True
        if not may_jit(self, self._all_hooks(), demanded=demanded):
            self.jit_compile = False

    def _meet_hooks(self) -> None:
        for hook in self._all_hooks() if self._has_own_step else ():
            hook._settings.steppers.add(self)

    def _all_hooks(self) -> list[GradientHook]:
        return submodels.hooks(self)

    def _trained_models(self) -> list[tuple[str, Lists]]:
        """This model and those that its step may train, each with a prefix for its logs."""
        return submodels.with_prefixes(self) if self._has_own_step else [("", self)]

    def _host_users(self) -> list[Participant]:
        return host_users(self, self._all_hooks())

    def make_train_function(self, force: bool = False) -> None:
        self._make("train", force)

    def make_test_function(self, force: bool = False) -> None:
        self._make("test", force)

    def make_predict_function(self, force: bool = False) -> None:
        self._make("predict", force)

    def _make(self, phase: str, force: bool) -> None:
        name, runtime = f"{phase}_function", self._runtime
        now = self._hookset.version, interception.state().paused
        is_stale = runtime.made.get(phase) != now or fitting.is_stale(self, phase)
        if getattr(self, name) is not None and not force and not is_stale:
            return
        runtime.made[phase] = now
        self._settle_jit()
        if force:
            runtime.prepared.pop(phase, None)
        # JAX would find its old trace of a bound method, whatever has changed since.
        step: Any = functools.partial(getattr(self, f"{phase}_step"))
        if phase == "train" and self._has_own_step:
            guarded = bypass.guarded(self, lambda: self._hookset.plan, step)
            step = steps.announced(self, phase, guarded)
        make = functools.partial(getattr(super(), f"make_{name}"), force=True)
        function = functions.remake(self, phase, make, step, self._host_users())
        setattr(self, name, functools.partial(self._run_function, phase, function))

    def _at_epoch_end(self, logs: Any, from_metrics: Any) -> Any:
        if self._runtime.phase != "train":
            return from_metrics
        self._warn_of_skips()
        if not self._has_own_step:
            return from_metrics
        # Keras prefers its own running mean, which knows only the losses that were applied.
        if from_metrics is not logs and "loss" in logs:
            is_own = self._runtime.logs_own_loss or from_metrics["loss"] == 0
            from_metrics = {**from_metrics, "loss": logs["loss"]} if is_own else from_metrics
        return {**from_metrics, **submodels.epoch_logs(self)}

    def _warn_of_skips(self) -> None:
        for _, model in self._trained_models():
            model._runtime.logs.warn_of_skips()

    def reset_metrics(self) -> None:
        super().reset_metrics()
        if self._has_own_step:
            submodels.reset_logs(self)
        for part in self._host_users():
            part._on_reset_metrics()

    @property
    def _is_callable(self) -> bool:
        """A subclass with a step of its own need not be."""
        return self.wrapped is not None or redefines(self, "call", Wrapper)


def host_users(model: keras.Model, hooks: Sequence[GradientHook]) -> list[Participant]:
    parts = (*hooks, *private.sublayers(model, recursive=True))
    return [part for part in parts if isinstance(part, Participant) and part.uses_host]


def may_jit(model: keras.Model, hooks: Sequence[GradientHook], *, demanded: bool) -> bool:
    """Whether XLA can compile the model's step. If not, and it is `demanded`, this raises."""
    unfit = functions.beyond_xla([*hooks, *host_users(model, ())])
    hosts = [part for part in unfit if part.uses_host and not backend.compiler.jit_calls_host]
    if hosts and demanded:
        raise ValueError(
            f"'{hosts[0].name}' calls Python code on the host, which XLA cannot compile, but "
            "the model has `jit_compile=True`. Compile with `jit_compile='auto'` or `False`."
        )
    devices = segments.devices(private.sublayers(model, recursive=True))
    placed = [device for device in devices if device and not backend.devices.derivatives_follow]
    if placed and demanded:
        raise ValueError(
            f"Model '{model.name}' has stages on {', '.join(placed)}, but `jit_compile=True`, "
            "and XLA compiles a step for one device. Compile with `jit_compile='auto'` or "
            "`False`, or leave out the devices."
        )
    if unfit and demanded:
        warnings.warn(
            f"Hook '{unfit[0].name}' holds a layer that has `supports_jit=False`. Proceeding with "
            "`jit_compile=False`.",
            stacklevel=2,
        )
    return not (placed or unfit)
