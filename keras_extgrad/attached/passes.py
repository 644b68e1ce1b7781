"""The forward and backward passes of attached hooks.

The backward pass is the user's, so nothing marks its start or its end. Each node therefore has a
`Backward` of its own, which hands its ledger to the attachment's accumulator.
"""

import contextlib
import dataclasses
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import keras
from keras import ops

from keras_extgrad import backend, versions
from keras_extgrad.attached import steps
from keras_extgrad.attached.accumulator import Accumulator
from keras_extgrad.batch import replicas
from keras_extgrad.core import active, dry_run, interception, loss_scale, pending
from keras_extgrad.core.backward import Backward, warn_of_bypass
from keras_extgrad.core.forward import Forward
from keras_extgrad.core.node import Node
from keras_extgrad.protocol.context import Context, Phase
from keras_extgrad.protocol.hook import GradientHook
from keras_extgrad.protocol.part import Part
from keras_extgrad.protocol.sites import MODEL_OUTPUT, Key
from keras_extgrad.values import structure, tensors
from keras_extgrad.values.types import Nested, Tensor, Tensors


class AttachedForward(Forward):
    """Observes the outermost call of one of an attachment's layers.

    It leads every backward pass to the hooks, whoever starts it.

    Args:
        accumulator: Takes the ledgers of this pass and of its backward passes.
        layer: The layer that is called.
        x: Its first argument.
        training: Its mode.

    Attributes:
        has_begun: Whether the call has begun.
        misses_weights: Whether the step has sample weights, which the hooks do not get.
    """

    saves_part = True

    def __init__(
        self, accumulator: Accumulator, layer: keras.Layer, x: Nested, training: bool
    ) -> None:
        if (step := active.current()) is not None:
            recording, part = step.recording, step.part
        else:
            # A function may be traced first, and differentiated later.
            recording = backend.compiler.tracing() or backend.autodiff.may_differentiate(training)
            is_training_step = getattr(steps.current(), "phase", "train") == "train"
            recording &= is_training_step or backend.autodiff.is_taped()
            part = dataclasses.replace(_rows_of(x, recording), index=accumulator.passes)
        is_predicting = not recording and (step is None or step.plan.predicting)
        mode = {"training": training, "recording": recording, "predicting": is_predicting}
        super().__init__(accumulator.attachment.plan.but(**mode), part)
        self.accumulator, self.owner, self.has_begun = accumulator, accumulator.attachment, False
        self.model, self.subject, self._waiting_losses = layer, weakref.ref(layer), list[Tensor]()
        self._step: Forward | None = step and step.root
        self._output_gradient: Nested = None
        self.misses_weights = step is None and getattr(steps.current(), "is_weighted", False)

    # The forward pass

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """The context of the call."""
        is_new = not interception.state().repeating
        versions.note(self.owner)
        if self.recording:
            self.accumulator.open_passes.add(self)
        if is_new:
            self.accumulator.scaling = None
            self.accumulator.passes += self.recording
        try:
            with self.observing():
                yield
            while self._waiting_losses:
                super().add_loss(self._waiting_losses.pop(0))
            if is_new:
                hooks = self.plan.activation_hooks
                ran = {id(hook) for key in self.calls for hook, _ in hooks.get(key, ())}
                waits = self.recording and not backend.autodiff.seals
                self.accumulator.add(self, ran if waits else set(), waits=waits)
        finally:
            self.release()

    def add_loss(self, penalty: Tensor) -> None:
        # Keras clears a layer's losses when its call begins, so earlier ones have to wait.
        super().add_loss(penalty) if self.has_begun else self._waiting_losses.append(penalty)

    def around(self, call: Callable[..., Nested]) -> Callable[..., Nested]:
        return self.once_around(super().around(call))

    def once_around(self, call: Callable[..., Nested]) -> Callable[..., Nested]:
        if self.has_begun:
            return call

        def outermost(layer: keras.Layer, /, *args: Any, **kwargs: Any) -> Nested:
            self.has_begun = True
            output = call(layer, *args, **kwargs)
            if self.owner.is_whole(layer):
                output = interception.visit(MODEL_OUTPUT, output, [self])
            if self.recording and self.plan.unmatched and not interception.state().paused:
                # A later call may still match the name, and make the attachment a new plan.
                attachment = self.owner
                return active.on_backward(output, lambda: attachment.plan.check_matched())
            return output

        return outermost

    # Where the nodes lead

    @property
    def is_idle(self) -> bool:
        return self._step is not None and self._step.is_checking

    def passed_over(self, key: Any) -> None:
        """Does nothing: a derivative past a hook matters only if it is differentiated again."""

    def on_tangent(self, key: Any) -> None:
        if self.recording:
            self.leads_around(key)

    def onward(self, key: Key, gradients: Tensors) -> Tensors:
        def pulled(_: Nested, leaves: Tensors, arriving: Tensors) -> tuple[Tensors, Tensors]:
            self.leads_around(key)
            return arriving, []

        if self.is_idle or key not in self.plan.gradient_hooks:
            return gradients
        return Node(key, 0).attach(gradients, None, [], (), pulled, lambda: None)[0]

    def leads_around(self, key: Key) -> None:
        """Warns that a derivative which skipped the hooks at `key` is differentiated again."""
        attachment = self.accumulator.attachment
        for hook, name in self.plan.gradient_hooks.get(key, ()):
            if name not in self.plan.hookset.warned and _may_change(attachment, hook, key, name):
                warn_of_bypass(self.plan, hook, name)

    @contextlib.contextmanager
    def backward_on(
        self, part: Part | None, scaling: dict[str, Any] | None = None
    ) -> Iterator[Backward]:
        step = None if self._step is None else self._step.backward
        is_inner = self._step is not None and step is None
        scaling = scaling or (loss_scale.of(None) if is_inner else self._scaling())
        backward = self._new_backward(part or Part(), scaling)
        backward.output_gradient = self._output_gradient
        yield backward
        self._output_gradient = backward.output_gradient
        if step is not None:
            step.has_changed |= backward.has_changed
            step.read |= backward.read
        if step is None or step.counts:
            self.accumulator.add(backward, backward.reached)
        if self in self.accumulator.open_passes:
            self.accumulator.open_passes.discard(self)
            self.accumulator.attachment.note_backward_pass(self.training)

    def rehearsal(self, part: Part) -> Backward:
        return self._new_backward(part, self._scaling(guesses=True))

    def _new_backward(self, part: Part, scaling: dict[str, Any]) -> "_NodeBackward":
        attachment = self.accumulator.attachment
        attachment.plan.check_matched()
        attachment.build(attachment.hooks)
        return _NodeBackward(self, part, scaling)

    def _scaling(self, *, guesses: bool = False) -> dict[str, Any]:
        """The loss scale. With `guesses` it may be assumed, since a later pass checks it."""
        if self._step is not None:
            return loss_scale.of(self._step.plan.optimizer)
        if self.accumulator.scaling is not None:
            return self.accumulator.scaling
        attachment = self.accumulator.attachment
        if not (guesses or attachment.given or steps.current()):
            self.accumulator.is_unscaled = (
                True  # The compiled optimizer need not be the one in use.
            )
            return loss_scale.of(None)
        optimizers = attachment.optimizers()
        if len(optimizers) != 1 or not loss_scale.scales(optimizers[0]):
            return loss_scale.of(None)
        if not isinstance(optimizers[0], keras.optimizers.LossScaleOptimizer):
            return loss_scale.of(optimizers[0])
        what = "the loss scale, in a recurrent cell or for a loss that skips `optimizer.scale_loss`"
        with steps.reading(optimizers[0].variables[0], what):
            return loss_scale.of(optimizers[0])


def _may_change(attachment: Any, hook: GradientHook, key: Key, name: str) -> bool:
    """False if the hook returns nothing, which a trial on the shape of the site settles."""
    results: list[Nested] = []

    def trial(activation: Nested) -> None:
        ctx = Phase(replicas.alone(activation), lambda: ops.zeros((), "int32")).context(
            hook, name, activation, 0
        )
        gradient = structure.map_present(tensors.widen, tensors.floats_of(activation))
        results.append(hook.on_gradient(gradient, ctx))
        results[-1] = None if results[-1] is gradient else results[-1]

    with contextlib.suppress(Exception):
        attachment.build([hook])
        dry_run.output_spec(trial, attachment.hookset.survey().activations[key])
    return not results or results[-1] is not None


class _NodeBackward(Backward):
    """One node's part of a backward pass."""

    forward: AttachedForward

    def __init__(self, forward: AttachedForward, part: Part, scaling: dict[str, Any]) -> None:
        super().__init__(forward, part, scaling)
        self.reached: set[int] = set()

    def through_hooks(
        self, node: Node, shown: Tensors, arrived: list[bool], view: dict[str, Any]
    ) -> Tensors:
        flat = super().through_hooks(node, shown, arrived, view)
        # An overflow or a failed check that no update will see makes the gradient NaN, since a hook
        # may have made it finite. An optimizer that scales the loss then skips the step.
        failures = list(self.ledger.of("overflow").values())
        self.ledger = self.ledger.without("overflow")
        if not backend.compiler.can_raise() and not self.forward.accumulator.update_will_follow:
            failures += self.ledger.of("fault").values()
        if not failures or flat is shown:
            return flat
        return pending.scaled(flat, ops.where(sum(failures) > 0, float("nan"), 1.0))

    def through(
        self, hook: GradientHook, node: Node, flat: Tensors, reached: bool, ctx: Context
    ) -> Tensors:
        self.reached.add(id(hook))
        flat = super().through(hook, node, flat, reached, ctx)
        if self.forward.misses_weights and "sample_weight" in self.read:
            self.missed = None  # That is not the cause.
            raise ValueError(
                f"Hook '{hook.name}' reads `ctx.sample_weight`, and this step has weights, but an "
                f"attached hook does not get them. {steps.WAY_OUT}"
            )
        return flat

    def way_out(self, missed: str) -> str | None:
        return super().way_out(missed) or f"under `attach`. {steps.WAY_OUT}"


def _rows_of(x: Nested, recording: bool) -> Part:
    """The rows of `x`. They are a part of a larger batch only under a `tf.distribute` strategy."""
    if not structure.flatten(x)[0]:
        return Part()
    is_part = recording and replicas.are_threads()
    return replicas.part_of(x, None, None) if is_part else replicas.alone(x)
