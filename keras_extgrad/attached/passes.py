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

from keras_extgrad import backend
from keras_extgrad.attached import steps
from keras_extgrad.protocol.context import Context, Part, Phase
from keras_extgrad.protocol.hook import GradientHook
from keras_extgrad.protocol.ledger import Ledger
from keras_extgrad.protocol.sites import MODEL_OUTPUT
from keras_extgrad.step import interception, loss_scale, parts, pending, recorder, update
from keras_extgrad.step.node import Node, Shown
from keras_extgrad.step.pull import Pull, Route
from keras_extgrad.step.recorder import Recorder
from keras_extgrad.values import structure
from keras_extgrad.values.types import Nested, Tensor, Tensors


@dataclasses.dataclass
class Left:
    """What the passes in one compiled function, or outside any, have left for an update.

    Attributes:
        graphs: That function, and those that it is traced inside.
        reached: The `id` of each hook that has run.
        rows: The batch size of the last pass.
    """

    graphs: list[Any]
    ledger: Ledger = dataclasses.field(default_factory=Ledger)
    reached: set[int] = dataclasses.field(default_factory=set)
    rows: Any = None


class Inbox:
    """Takes what the passes of one attachment leave.

    Attributes:
        scaling: That of the backward pass in progress, if it has come through `scale_loss`.
        passes: The number of forward passes since the last update.
    """

    def __init__(self, attachment: Any) -> None:
        self.attachment, self.passes = attachment, 0
        self.scaling: dict[str, Any] | None = None
        self._left: list[Left] = []

    def deliver(self, phase: Phase, reached: set[int], *, waits: bool = True) -> None:
        """`waits` is whether the tensors of `phase` are still valid when the update comes."""
        attachment, ledger = self.attachment, phase.ledger
        if ledger.entries and backend.replicas.count() > 1:
            raise ValueError(
                f"A hook that is attached to model '{attachment.model.name}' logs, accumulates or "
                f"checks, which cannot be summed over replicas here. {steps.WAY_OUT}"
            )
        if (loss := ledger.of("loss").get(None)) is not None:
            ledger.add("log", (0, "reported_loss", True), (loss, ops.ones(())))
        is_alone = bool(ledger.entries) and not (waits and attachment.optimizers())
        if is_alone:
            ledger += self._confirmed(phase)
        attachment.logs.add(ledger.of("log"), True if phase.skips_overflow else None)
        if (is_alone or not backend.compiler.tracing()) and backend.compiler.can_raise():
            backend.compiler.asserting(ledger.of("fault"))
        if not is_alone and (reached or ledger.entries):
            graphs = backend.compiler.graphs()
            if not self._left or self._left[-1].graphs != graphs:
                self._left = [left for left in self._left if _encloses(left.graphs, graphs)]
                self._left.append(Left(graphs))
            left = self._left[-1]
            left.ledger += ledger.without("log", "loss")
            left.reached, left.rows = left.reached | reached, phase.part.size

    def _confirmed(self, phase: Phase) -> Ledger:
        """What hooks make of their totals where no update is going to follow."""
        ledger = phase.ledger
        scaling = {"loss_scale": phase.loss_scale, "skips_overflow": phase.skips_overflow}
        owners = {owner for owner, *_ in ledger.of("total") | ledger.of("list")}
        last = Phase(Part(size=phase.part.size), phase.step, **scaling)
        update.confirm([h for h in self.attachment.hooks if id(h) in owners], last, ledger, None)
        return last.ledger

    def take(self) -> tuple[Left, bool]:
        """All that an update can use now, and whether something was left where it cannot reach."""
        graphs, found = backend.compiler.graphs(), Left([])
        usable = [left for left in self._left if _encloses(left.graphs, graphs)]
        is_lost = not usable and any(left.ledger.entries for left in self._left)
        for left in usable:
            ledger, reached = found.ledger + left.ledger, found.reached | left.reached
            found = Left(graphs, ledger, reached, left.rows)
        self._left, self.scaling, self.passes = [], None, 0
        return found, is_lost


def _encloses(outer: list[Any], inner: list[Any]) -> bool:
    """Whether tensors made in the first graphs are good in the second, as more than constants."""
    return inner[-len(outer) :] == outer if outer else not inner


class _Route(Route):
    """Leads every backward pass to the hooks, whoever starts it."""

    saves_part, is_idle = True, False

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

    def passed_over(self, key: Any) -> None:
        """What goes past these hooks does so because the user asked for a true derivative."""

    @contextlib.contextmanager
    def pulling(self, part: Part | None, scaling: dict[str, Any] | None = None) -> Iterator[Pull]:
        is_inner = self._step is not None and self._step.is_idle
        scaling = scaling or (loss_scale.of(None) if is_inner else self._scaling())
        pull = self._new_pull(part or Part(), scaling)
        pull.output_gradient = self.output_gradient
        yield pull
        self.output_gradient = pull.output_gradient
        self.inbox.deliver(pull, pull.reached)

    def rehearsal(self, part: Part) -> Pull:
        return self._new_pull(part, self._scaling())

    def _new_pull(self, part: Part, scaling: dict[str, Any]) -> "_Pull":
        attachment = self.inbox.attachment
        attachment.check_sites(calls=False)
        attachment.build(attachment.hooks)
        return _Pull(self, part, **scaling)

    def _scaling(self) -> dict[str, Any]:
        if self._step is not None:
            return loss_scale.of(self._step.plan.optimizer)
        if self.inbox.scaling is not None:
            return self.inbox.scaling
        optimizers = self.inbox.attachment.optimizers()
        if len(optimizers) != 1 or not loss_scale.scales(optimizers[0]):
            return loss_scale.of(None)
        if not isinstance(optimizers[0], keras.optimizers.LossScaleOptimizer):
            return loss_scale.of(optimizers[0])
        what = "the loss scale, in a recurrent cell or for a loss that skips `optimizer.scale_loss`"
        with steps.reading(optimizers[0].variables[0], what):
            return loss_scale.of(optimizers[0])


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
        if not backend.compiler.can_raise() and not self.route.inbox.attachment.optimizers():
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
        self._has_begun = False

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        is_new = not interception.state().repeating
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

    def add_loss(self, penalty: Tensor) -> None:
        # Keras clears a layer's losses when its call begins.
        super().add_loss(penalty) if self._has_begun else self._early.append(penalty)

    def around(self, call: Callable[..., Nested]) -> Callable[..., Nested]:
        if self._has_begun:
            return call

        def outermost(layer: keras.Layer, /, *args: Any, **kwargs: Any) -> Nested:
            self._has_begun = True
            output = call(layer, *args, **kwargs)
            is_whole = self.owner.is_whole(layer)
            return interception.visit(MODEL_OUTPUT, output, [self]) if is_whole else output

        return outermost
