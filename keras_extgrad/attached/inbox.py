"""What the passes of attached hooks leave for the next update.

No one says where such a backward pass ends, nor whether an update is going to follow that we get to
see. Logs count at once, and the rest waits. A hook such as `Monitor` reports in `confirm_update`,
so while an update is in doubt it also reports *early*, on each node alone. An update that does come
withdraws those reports.
"""

import dataclasses
import functools
import weakref
from typing import Any

from keras import ops

from keras_extgrad import backend
from keras_extgrad.attached import steps
from keras_extgrad.attached.backends import framework
from keras_extgrad.batch import replicas
from keras_extgrad.core import empty, update
from keras_extgrad.protocol.context import Phase
from keras_extgrad.protocol.hook import overrides
from keras_extgrad.protocol.ledger import Ledger
from keras_extgrad.protocol.part import Part
from keras_extgrad.values import structure


@dataclasses.dataclass(eq=False)
class Left:
    """What the passes in one compiled function, or outside any, have left for an update.

    Attributes:
        graphs: That function, and those that it is traced inside.
        reached: The `id` of each hook that has run.
        rows: The batch size of the last pass.
        early: What tells its early reports from others, if it has made any.
    """

    graphs: list[Any]
    ledger: Ledger = dataclasses.field(default_factory=Ledger)
    reached: set[int] = dataclasses.field(default_factory=set)
    rows: Any = None
    early: object = None

    def add(self, ledger: Ledger, reached: set[int], rows: Any) -> None:
        for (kind, key), value in ledger.entries.items():
            self.ledger.add(kind, key, value)
        self.reached, self.rows = self.reached | reached, rows


class Inbox:
    """Takes what the passes of one attachment leave.

    Attributes:
        scaling: That of the backward pass in progress, if it has come from a scaled loss.
        passes: The number of forward passes since the last update.
        open: Those whose backward pass is still to come.
        is_scaled: Whether a backward pass has come from a scaled loss since the last update.
        is_unscaled: Whether one has been taken for unscaled, for want of a known optimizer.
    """

    def __init__(self, attachment: Any) -> None:
        self.attachment, self.passes = attachment, 0
        self.scaling: dict[str, Any] | None = None
        self.open = weakref.WeakSet[Any]()
        self.is_scaled = self.is_unscaled = False
        self._left: list[Left] = []
        # What compiled loops write to variables, since no tensor can leave them.
        self._stored: list[tuple[Left, structure.Skeleton, list[Any]]] = []

    @property
    def is_sure(self) -> bool:
        """Whether an update is going to take what a pass leaves now."""
        return self.attachment.expects_updates and not _is_nested()

    @property
    def has_faults(self) -> bool:
        """Whether a check waits for the update."""
        return any(left.ledger.of("fault") for left in self._left)

    def deliver(self, phase: Phase, reached: set[int], *, waits: bool = True) -> None:
        """`waits` is whether the tensors of `phase` are still valid when the update comes."""
        if not phase.ledger.entries:
            if reached:
                self._keep(phase, reached)
            return
        attachment, is_alone = self.attachment, not (waits and self.attachment.has_optimizer)
        phase.ledger = _joined(phase.ledger)
        deliver = functools.partial(self._deliver, phase, reached, is_alone=is_alone)
        if not replicas.are_threads():
            with framework.untransformed():
                return deliver()
        if _is_nested():
            raise ValueError(
                f"A hook that is attached to model '{attachment.model.name}' logs, accumulates or "
                "checks inside a nested compiled function or loop, where replicas cannot add that "
                f"up. {steps.WAY_OUT}"
            )
        phase.ledger = replicas.summed_ledger(empty.ledger_of(phase.part, phase.ledger))
        return replicas.once(deliver)

    def _deliver(self, phase: Phase, reached: set[int], *, is_alone: bool) -> None:
        logs, ledger = self.attachment.logs, phase.ledger
        overflow = True if phase.skips_overflow else None
        if (loss := ledger.of("loss").get(None)) is not None:
            ledger.add("log", (0, "reported_loss", True), (loss, ops.ones(())))
        if is_alone:
            ledger += self._confirmed(phase, self.attachment.hooks)
        logs.add(ledger.of("log"), overflow)
        if backend.compiler.can_raise() and (
            is_alone or not (backend.compiler.tracing() and self.is_sure)
        ):
            backend.compiler.asserting(ledger.of("fault"))
        if is_alone:
            return
        left = self._store(phase, reached) if _is_nested() else None
        if not (self.attachment.expects_updates if left else self.is_sure):
            left = left or self._keep(phase, reached)
            left.early = left.early or object()
            # A hook that talks to the host would take this for a step of its own.
            hooks = [hook for hook in self.attachment.hooks if not hook.uses_host]
            logs.add(self._confirmed(phase, hooks).of("log"), overflow, early=left.early)
        elif left is None:
            self._keep(phase, reached)

    def _keep(self, phase: Phase, reached: set[int]) -> Any:
        graphs = backend.compiler.graphs()
        if not self._left or self._left[-1].graphs != graphs:
            self._left = [left for left in self._left if _encloses(left.graphs, graphs)]
            self._left.append(Left(graphs))
        self._left[-1].add(phase.ledger.without("log", "loss"), reached, phase.part.size)
        return self._left[-1]

    def _store(self, phase: Phase, reached: set[int]) -> Left | None:
        """`_keep` inside a compiled loop, if the backend can do that."""
        entries = phase.ledger.without("log", "loss").entries
        leaves, skeleton = structure.flatten(entries)
        joins = [key[0] == "list" for key, v in entries.items() for _ in structure.flatten(v)[0]]
        if not leaves or (takers := framework.gather_from_loop(leaves, joins)) is None:
            return None
        rows = phase.part.size if isinstance(phase.part.size, int) else None
        self._stored.append((Left([], reached=reached, rows=rows), skeleton, takers))
        return self._stored[-1][0]

    def _confirmed(self, phase: Phase, hooks: Any) -> Ledger:
        """What hooks make of the totals of `phase` alone."""
        ledger = phase.ledger
        scaling = {"loss_scale": phase.loss_scale, "skips_overflow": phase.skips_overflow}
        owners = {owner for owner, *_ in ledger.of("total") | ledger.of("list")}
        last = Phase(Part(size=phase.part.size), phase.step, **scaling)
        update.confirm([hook for hook in hooks if id(hook) in owners], last, ledger, None)
        return last.ledger

    def take(self) -> tuple[Left, bool]:
        """All that an update can use now, and whether something was left where it cannot reach."""
        graphs = backend.compiler.graphs()
        usable = [left for left in self._left if _encloses(left.graphs, graphs)]
        lost = [left for left in self._left if left not in usable and left.ledger.entries]
        for left, skeleton, takers in self._stored:
            entries = structure.unflatten(skeleton, [take() for take in takers])
            usable.insert(0, dataclasses.replace(left, ledger=Ledger(entries)))
        found = Left(graphs)
        for left in usable:
            found.add(left.ledger, left.reached, left.rows)
            self.attachment.logs.withdraw(left.early)
        has_state = any(overrides(hook, "on_update") for hook in self.attachment.hooks)
        self._left, self.scaling, self.passes = [], None, 0
        self.is_scaled = self.is_unscaled = False
        return found, not usable and any(has_state or left.early is None for left in lost)


def _joined(ledger: Ledger) -> Ledger:
    """The entries of all that a transformation runs side by side, as those of one pass."""
    join = framework.join_instances
    return Ledger(
        {
            key: structure.map_tensors(functools.partial(join, rows=key[0] == "list"), value)
            for key, value in ledger.entries.items()
        }
    )


def _is_nested() -> bool:
    """Whether this is traced inside a step or a compiled function, as the body of a loop is."""
    step = steps.current()
    return len(backend.compiler.graphs()) > (1 if step is None else step.depth)


def _encloses(outer: list[Any], inner: list[Any]) -> bool:
    """Whether tensors made in the first graphs are good in the second, as more than constants."""
    return inner[-len(outer) :] == outer if outer else not inner
