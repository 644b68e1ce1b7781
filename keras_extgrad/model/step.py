"""One step of `fit`, from the batch to the logs. Start reading here."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from keras_extgrad import backend, versions
from keras_extgrad.attached import bypass, optimizers, steps, watches
from keras_extgrad.batch import replicas
from keras_extgrad.batch import steps as split
from keras_extgrad.compat import keras as private
from keras_extgrad.core import backward, combining, forward, interception, loss, update
from keras_extgrad.core.pending import Pending
from keras_extgrad.core.plan import Plan
from keras_extgrad.model import compiled, gradients, slots, submodels
from keras_extgrad.model.gradients import Gradients
from keras_extgrad.model.lists import Lists
from keras_extgrad.per_example import passes as by_example
from keras_extgrad.protocol.hook import GradientHook, Step, overrides
from keras_extgrad.protocol.part import Part
from keras_extgrad.values import tensors
from keras_extgrad.values.types import Nested, Tensor

Logs = dict[str, Tensor]


class Stepping(Lists):
    """The training step, with only the parts that the model's plan asks for."""

    _micro_batches: int
    # The `jit_compile` that the model was compiled with.
    _jit_request: Any = "auto"
    # Whether a subclass has its own `fit_step` or `train_step`.
    _has_own_step: bool

    @backend.compiler.plain
    def fit_step(self, x: Nested, y: Nested, sample_weight: Nested) -> Logs:
        """Trains on one batch and returns the logs. Override it for one step on every backend."""
        return self._around(self._step, self._hookset.hooks, is_own=False)(x, y, sample_weight)

    def _step(self, x: Nested, y: Nested, sample_weight: Nested) -> Logs:
        self._note_trace()
        if bypass.bypassed_models:
            bypass.forget(self)
        plan = self._hookset.plan_for(x, y)
        plan = plan.but(paused=True) if interception.state().paused else plan
        if backend.autodiff.assigns_past_scopes:
            with backend.autodiff.postponing(self) as postponed:
                pending, output = self._passes(plan, x, y, sample_weight)
            pending.updates.update(postponed)
        else:
            pending, output = self._passes(plan, x, y, sample_weight)
        if type(self).apply_gradients is Stepping.apply_gradients:
            self._take_step(pending, is_from_pass=True)
        else:
            self.apply_gradients(gradients.wrap(backward.Result(pending, None, {}), output, self))
        return _logs(self.compute_metrics(x, y, output, sample_weight), pending.loss)

    def _passes(self, plan: Plan, x: Nested, y: Nested, weights: Nested) -> tuple[Pending, Nested]:
        """The step, in which the forward pass's assignments wait too, and the model's output."""
        if plan.example_hooks or self._micro_batches > 1 or backend.replicas.in_use():
            step = by_example.step if plan.example_hooks else split.train
            part = replicas.part_of(x, y, weights)
            return step(plan, part, self._micro_batches, lambda: self._hookset.has_masks(x))
        part = Part(x, y, weights, tensors.batch_size(x), whole_batch=plan.whole_batch)
        pullback, recording = forward.differentiate(forward.Forward(plan, part), loss.of_model)
        pending = (combining if plan.combiners else backward).run(pullback, recording).pending
        pending.updates.update(recording.updates)
        return pending, recording.output

    def _forward(self, x: Nested, training: bool) -> Nested:
        """Calls the model as stock `fit` would, for the observer that is at work."""
        inner = self._wrapped if self._only_wraps else self
        options = {"training": training} if private.takes_training(inner) else {}
        is_pass = isinstance(interception.current(), forward.Forward) and not private.symbolic()
        is_direct = is_pass and self._is_transparent and not backend.training.watches(self)
        return (inner if is_direct else self)(x, **options)

    def compute_loss(
        self,
        x: Nested = None,
        y: Nested = None,
        y_pred: Nested = None,
        sample_weight: Nested = None,
        training: bool = True,
    ) -> Tensor:
        if not self._borrows_loss:
            return super().compute_loss(x, y, y_pred, sample_weight, training)
        with private.borrowed_loss(self._wrapped, self):
            arguments = x, y, y_pred, sample_weight
            return private.compute_loss(self._wrapped, *arguments, training=training)

    # The update

    @backend.compiler.plain
    def apply_gradients(self, grads: Gradients | Sequence[Any]) -> None:
        """Runs `on_weight_gradients`, the optimizer and `on_update`.

        Args:
            grads: `Gradients`, or a list aligned with `trainable_weights`.
        """
        is_from_pass = getattr(grads, "_model", None) is not None
        self._take_step(gradients.unwrap(grads, self), is_from_pass=is_from_pass)
        backend.autodiff.commit(getattr(grads, "_changes", []))

    def _take_step(self, pending: Pending, *, is_from_pass: bool) -> None:
        """`is_from_pass` is whether the gradients have come through the model's own passes."""
        hookset, runtime, has_replicas = self._hookset, self._runtime, backend.replicas.in_use()
        if has_replicas:
            replicas.check_copies(self, self._state_by_owner)
        if bypass.bypassed_models:
            bypass.forget(self)
        self._check_can_apply(pending)
        if hookset.has_new_weights or not self.optimizer.built:
            slots.build_optimizer(self)
        plan, attachment = hookset.current_plan(), runtime.attachment
        with contextlib.ExitStack() as stack:
            if bypass.guards:
                stack.enter_context(bypass.applying(self, is_from_pass=is_from_pass))
            if attachment is not None and hookset.plan is not None:
                # This update runs the hooks, with what they have left under `kx.attach(model)`.
                stack.enter_context(private.swapped(attachment, is_in_own_update=True))
                ledger = pending.ledger + optimizers.take_accumulated(attachment).ledger
                pending = dataclasses.replace(pending, ledger=ledger)
            if plan.weight_hooks:
                stack.enter_context(watches.updating(plan.hooks))
            if has_replicas:
                faults = replicas.apply(plan, pending)
            elif runtime.is_in_step or (attachment is not None and hookset.plan is None):
                faults = update.apply(plan, pending)
            else:
                faults = compiled.call(runtime.traces, update.apply, plan, pending)
        if faults and not backend.compiler.tracing():
            backend.compiler.asserting(faults, hookset.step)
        if runtime.applied is not None:
            runtime.applied.append(pending.loss)

    def _check_can_apply(self, pending: Pending) -> None:
        hookset = self._hookset
        if getattr(self, "optimizer", None) is None:
            raise ValueError(
                f"Model '{self.name}' has no optimizer. Call `compile(optimizer=...)` first."
            )
        if hookset.plan is None and hookset.hooks and self._runtime.attachment is None:
            raise ValueError(
                f"The hooks of model '{self.name}' are not built yet, as it has seen no data. "
                "Call `record`, `gradients` or `fit` first."
            )
        if pending.from_outside and not pending.by_loss and not interception.state().paused:
            combiners = hookset.current_plan().combiners
            for hook in [h for h in combiners if not h.at and id(h) not in pending.idle]:
                raise ValueError(
                    f"Hook '{hook.name}' combines each loss's weight gradients in the update, but "
                    "`apply_gradients` got a list of your own, which does not tell the losses "
                    "apart. Pass the result of `gradients` itself, or apply the list under "
                    "`kx.paused()`."
                )

    # What Keras's functions call

    def _run_function(self, phase: str, function: Callable[..., Any], *args: Any) -> Any:
        runtime = self._runtime
        outer, runtime.logs.phase = (runtime.is_in_step, runtime.applied), phase
        runtime.is_in_step, runtime.applied = True, [] if phase == "train" else None
        try:
            return function(*args)
        finally:
            runtime.is_in_step, runtime.applied = outer

    def _train_on(self, x: Nested, y: Nested, sample_weight: Nested) -> Logs:
        runtime = self._runtime
        if type(self).fit_step is Stepping.fit_step:
            logs = self.fit_step(x, y, sample_weight)
        else:
            step = self._around(self.fit_step, submodels.hooks(self), is_own=True)
            if isinstance(logs := step(x, y, sample_weight), dict) and "loss" in logs:
                is_applied = any(logs["loss"] is loss for loss in runtime.applied or ())
                runtime.logs_own_loss = not is_applied
        if runtime.logs.groups and isinstance(logs, dict):
            return dict(zip(logs, backend.values.fetch(list(logs.values())), strict=True))
        return logs

    def _test_on(self, x: Nested, y: Nested, sample_weight: Nested) -> Logs:
        self._note_trace()
        plan = self._hookset.plan_for(x, y).but(training=False, recording=False)
        loss, output = split.test(plan, replicas.part_of(x, y, sample_weight))
        return _logs(self.compute_metrics(x, y, output, sample_weight), loss)

    def _around(self, step: Step, hooks: Sequence[GradientHook], *, is_own: bool) -> Step:
        """`step` inside the `around_step` of each hook, the first hook's outermost."""
        for hook in reversed(hooks):
            if overrides(hook, "around_step"):
                step = hook.around_step(self, step, is_own=is_own)
        return step

    @property
    def _is_in_step(self) -> bool:
        """Whether one of Keras's functions of this model is running, or is being prepared."""
        return self._runtime.is_in_step or getattr(steps.current(), "model", None) is self

    def _note_trace(self) -> None:
        """Keras's functions are made anew for new hooks. Those of a user have to be told."""
        may_be_nested = self._has_own_step and not backend.compiler.freezes_variables
        if may_be_nested or not self._is_in_step:
            versions.note(self)


def _logs(logs: Logs, loss: Tensor | None) -> Logs:
    """A step that knows of no loss reports none, instead of zero."""
    return logs if loss is not None else {key: v for key, v in logs.items() if key != "loss"}
