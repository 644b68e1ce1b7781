"""The forward and backward passes of attached hooks.

No one says where such a backward pass starts or ends. So each node is a `Pull` of its own, which
hands its ledger to the attachment's inbox: logs count at once, and the rest waits for the update.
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
from keras_extgrad.attached.inbox import Inbox
from keras_extgrad.batch import parts
from keras_extgrad.core import interception, loss_scale, pending, probe, recorder
from keras_extgrad.core.node import Node, Shown
from keras_extgrad.core.pull import Pull, Route, warn_of_bypass
from keras_extgrad.core.recorder import Recorder
from keras_extgrad.protocol.context import Context, Phase
from keras_extgrad.protocol.hook import GradientHook
from keras_extgrad.protocol.part import Part
from keras_extgrad.protocol.sites import MODEL_OUTPUT, Key
from keras_extgrad.values import structure, tensors
from keras_extgrad.values.types import Nested, Tensor, Tensors


class _Route(Route):
    """Leads every backward pass to the hooks, whoever starts it."""

    saves_part, whole = True, None

    def __init__(
        self, inbox: Inbox, layer: keras.Layer, *, training: bool, recording: bool
    ) -> None:
        super().__init__(inbox.attachment.plan, training=training, recording=recording)
        self.inbox, self._layer, self.output_gradient = inbox, weakref.ref(layer), None
        self._step = getattr(recorder.current(), "route", None)
        self.misses_weights = self._step is None and getattr(steps.current(), "is_weighted", False)

    @property
    def model(self) -> keras.Layer:
        return self._layer()

    @property
    def is_idle(self) -> bool:
        return self._step is not None and self._step.is_checking

    def following(self) -> contextlib.AbstractContextManager[Any]:
        # The attachment follows its layers for as long as it lasts.
        return contextlib.nullcontext()

    def passed_over(self, key: Any) -> None:
        """A true derivative alone leads no loss around a hook: see `leads_around`."""

    def onward(self, key: Key, gradients: Tensors) -> Tensors:
        def pulled(_: Nested, leaves: Tensors, arriving: Tensors) -> tuple[Tensors, Tensors]:
            self.leads_around(key)
            return arriving, []

        if self.is_idle or key not in self.plan.backward:
            return gradients
        return Node(key, 0).attach(gradients, None, [], (), pulled, lambda: None)[0]

    def leads_around(self, key: Key) -> None:
        """A derivative that has gone past the hooks at `key` is differentiated in its turn."""
        attachment = self.inbox.attachment
        for hook, name in self.plan.backward.get(key, ()):
            if name not in self.plan.network.warned and _may_change(attachment, hook, key, name):
                warn_of_bypass(self.plan, hook, name)

    @contextlib.contextmanager
    def pulling(self, part: Part | None, scaling: dict[str, Any] | None = None) -> Iterator[Pull]:
        step = self._step and self._step.pull()
        is_inner = self._step is not None and step is None
        scaling = scaling or (loss_scale.of(None) if is_inner else self._scaling())
        pull = self._new_pull(part or Part(), scaling)
        pull.output_gradient = self.output_gradient
        yield pull
        self.output_gradient = pull.output_gradient
        if step is not None:
            step.has_changed |= pull.has_changed
            step.read |= pull.read
        if step is None or step.counts:
            self.inbox.deliver(pull, pull.reached)
        if self in self.inbox.open:
            self.inbox.open.discard(self)
            self.inbox.attachment.note_backward_pass(self.training)

    def rehearsal(self, part: Part) -> Pull:
        return self._new_pull(part, self._scaling(guesses=True))

    def _new_pull(self, part: Part, scaling: dict[str, Any]) -> "_Pull":
        attachment = self.inbox.attachment
        attachment.plan.check_matched()
        attachment.build(attachment.hooks)
        return _Pull(self, part, **scaling)

    def _scaling(self, *, guesses: bool = False) -> dict[str, Any]:
        """With `guesses`, a backward pass is still to come, which checks the result."""
        if self._step is not None:
            return loss_scale.of(self._step.plan.optimizer)
        if self.inbox.scaling is not None:
            return self.inbox.scaling
        attachment = self.inbox.attachment
        if not (guesses or attachment.given or steps.current()):
            self.inbox.is_unscaled = True  # The compiled optimizer need not be the one in use.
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
        ctx = Phase(parts.alone(activation), lambda: ops.zeros((), "int32")).context(
            hook, name, activation, 0
        )
        gradient = structure.map_present(tensors.widen, tensors.floats_of(activation))
        results.append(hook.on_gradient(gradient, ctx))
        results[-1] = None if results[-1] is gradient else results[-1]

    with contextlib.suppress(Exception):
        attachment.build([hook])
        probe.output_spec(trial, attachment.survey.activations[key])
    return not results or results[-1] is not None


class _Pull(Pull):
    """One node's part of a backward pass."""

    route: _Route

    def __init__(self, route: _Route, part: Part, **scaling: Any) -> None:
        super().__init__(route, part, **scaling)
        self.reached: set[int] = set()

    def through_hooks(self, node: Node, shown: Shown) -> Tensors:
        flat = super().through_hooks(node, shown)
        # What no one is going to be told of has to show in the gradient, which a hook may have
        # made finite. An optimizer that scales the loss then skips the step.
        failures = list(self.ledger.of("overflow").values())
        self.ledger = self.ledger.without("overflow")
        if not backend.compiler.can_raise() and not self.route.inbox.is_sure:
            failures += self.ledger.of("fault").values()
        if not failures or flat is shown.gradients:
            return flat
        return pending.scaled(flat, ops.where(sum(failures) > 0, float("nan"), 1.0))

    def _through(
        self, hook: GradientHook, node: Node, flat: Tensors, reached: bool, ctx: Context
    ) -> Tensors:
        self.reached.add(id(hook))
        flat = super()._through(hook, node, flat, reached, ctx)
        if self.route.misses_weights and "sample_weight" in self.read:
            raise ValueError(
                f"Hook '{hook.name}' reads `ctx.sample_weight`, and this step has weights, but an "
                f"attached hook does not get them. {steps.WAY_OUT}"
            )
        return flat

    def _way_out(self, missed: str) -> str | None:
        return super()._way_out(missed) or f"under `attach`. {steps.WAY_OUT}"


def _rows_of(x: Nested, recording: bool) -> Part:
    """A user's loss is a part of the whole batch's only where Keras makes it one."""
    if not structure.flatten(x)[0]:
        return Part()
    is_part = recording and not backend.replicas.are_apart
    return parts.of_batch(x, None, None) if is_part else parts.alone(x)


class Entry(Recorder):
    """Observes the outermost call of one of an attachment's layers.

    Args:
        inbox: The attachment's.
        layer: That layer.
        x: Its first argument.
        training: Its mode.

    Attributes:
        has_begun: Whether that call has.
    """

    def __init__(self, inbox: Inbox, layer: keras.Layer, x: Nested, training: bool) -> None:
        step, compiler = recorder.current(), backend.compiler
        if step is not None:
            recording, part = step.recording, step.phase.part
        else:
            # A function may be traced first, and differentiated later.
            recording = compiler.tracing() or backend.autodiff.may_differentiate(training)
            recording &= (
                getattr(steps.current(), "phase", "train") == "train" or backend.autodiff.is_taped()
            )
            part = dataclasses.replace(_rows_of(x, recording), index=inbox.passes)
        route = _Route(inbox, layer, training=training, recording=recording)
        super().__init__(route, part, owner=inbox.attachment)
        self._inbox, self._early = inbox, list[Tensor]()
        self.has_begun = False

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        is_new = not interception.state().repeating
        versions.note(self.owner)
        if self.recording:
            self._inbox.open.add(self.route)
        if is_new:
            self._inbox.scaling = None
            self._inbox.passes += self.recording
        with self.observing():
            yield
        for penalty in self._early:
            super().add_loss(penalty)
        if is_new:
            ran = {
                id(hook) for key in self.calls for hook, _ in self.route.plan.forward.get(key, ())
            }
            waits = self.recording and not backend.autodiff.seals
            self._inbox.deliver(self.phase, ran if waits else set(), waits=waits)

    def on_tangent(self, key: Key) -> Callable[[], None]:
        route: Any = self.route
        return lambda: route.leads_around(key) if route.recording else None

    def add_loss(self, penalty: Tensor) -> None:
        # Keras clears a layer's losses when its call begins.
        super().add_loss(penalty) if self.has_begun else self._early.append(penalty)

    def around(self, call: Callable[..., Nested]) -> Callable[..., Nested]:
        if self.has_begun:
            return call

        def outermost(layer: keras.Layer, /, *args: Any, **kwargs: Any) -> Nested:
            self.has_begun = True
            output = call(layer, *args, **kwargs)
            if self.owner.is_whole(layer):
                output = interception.visit(MODEL_OUTPUT, output, [self])
            if self.recording and self.route.plan.unmatched and not interception.state().paused:
                # A later call may still match the name, and make the attachment a new plan.
                attachment = self.owner
                return recorder.on_backward(output, lambda: attachment.plan.check_matched())
            return output

        return outermost
