"""Keeps what attached hooks accumulate, collect and check in their passes, until the next update.

The backward pass is the user's, so nothing marks its end, and the update may be one that this
package never sees. Logs are therefore added at once, and only the rest waits. A hook such as
`Monitor` logs in `confirm_update`, and would log nothing without an update. So while an update is
uncertain, that method also runs on each node's values alone. Those logs are *provisional*: an
update that does come withdraws them.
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
class Accumulated:
    """The values of the passes in one compiled function, or outside any, that wait for an update.

    Attributes:
        graphs: That compiled function, and those that it is traced inside.
        reached: The `id` of each hook that has run.
        rows: The batch size of the last pass.
        provisional: The mark on the provisional logs of these passes, if there are any.
    """

    graphs: list[Any]
    ledger: Ledger = dataclasses.field(default_factory=Ledger)
    reached: set[int] = dataclasses.field(default_factory=set)
    rows: Any = None
    provisional: object = None

    def add(self, ledger: Ledger, reached: set[int], rows: Any) -> None:
        for (kind, key), value in ledger.entries.items():
            self.ledger.add(kind, key, value)
        self.reached, self.rows = self.reached | reached, rows


class Accumulator:
    """Adds up the ledgers of one attachment's passes, for the next update to take.

    Attributes:
        scaling: The loss scale of the backward pass in progress, if it started from a scaled loss.
        passes: The number of forward passes since the last update.
        open_passes: The forward passes whose backward pass is still to come.
        is_scaled: Whether a backward pass has come from a scaled loss since the last update.
        is_unscaled: Whether a backward pass was assumed to have no loss scale, since no optimizer
            was known.
    """

    def __init__(self, attachment: Any) -> None:
        self.attachment, self.passes = attachment, 0
        self.scaling: dict[str, Any] | None = None
        self.open_passes = weakref.WeakSet[Any]()
        self.is_scaled = self.is_unscaled = False
        self._groups: list[Accumulated] = []
        # The values of passes in compiled loops. No tensor can leave one, so they are in variables.
        self._stored: list[tuple[Accumulated, structure.Skeleton, list[Any]]] = []

    @property
    def update_will_follow(self) -> bool:
        """Whether an update is certain to take the values that a pass adds now."""
        return self.attachment.expects_updates and not _is_nested()

    @property
    def has_faults(self) -> bool:
        """Whether a check waits for the update."""
        return any(group.ledger.of("fault") for group in self._groups)

    def add(self, phase: Phase, reached: set[int], *, waits: bool = True) -> None:
        """Takes the ledger of a pass.

        Args:
            phase: The pass.
            reached: The `id` of each hook that has run in it.
            waits: Whether its tensors are still valid when the update comes.
        """
        if not phase.ledger.entries:
            if reached:
                self._keep(phase, reached)
            return
        attachment, without_update = self.attachment, not (waits and self.attachment.has_optimizer)
        phase.ledger = _joined(phase.ledger)
        add = functools.partial(self._add, phase, reached, without_update=without_update)
        if not replicas.are_threads():
            with framework.untransformed():
                return add()
        if _is_nested():
            raise ValueError(
                f"A hook that is attached to model '{attachment.model.name}' logs, accumulates or "
                "checks inside a nested compiled function or loop, where replicas cannot add that "
                f"up. {steps.WAY_OUT}"
            )
        phase.ledger = replicas.summed_ledger(empty.ledger_of(phase.part, phase.ledger))
        return replicas.once(add)

    def _add(self, phase: Phase, reached: set[int], *, without_update: bool) -> None:
        logs, ledger = self.attachment.logs, phase.ledger
        overflow = True if phase.skips_overflow else None
        if (loss := ledger.of("loss").get(None)) is not None:
            ledger.add("log", (0, "reported_loss", True), (loss, ops.ones(())))
        if without_update:
            ledger += self._confirmed(phase, self.attachment.hooks)
        logs.add(ledger.of("log"), overflow)
        if backend.compiler.can_raise() and (
            without_update or not (backend.compiler.tracing() and self.update_will_follow)
        ):
            backend.compiler.asserting(ledger.of("fault"), waits=without_update)
        if without_update:
            return
        group = self._store(phase, reached) if _is_nested() else None
        if not (self.attachment.expects_updates if group else self.update_will_follow):
            group = group or self._keep(phase, reached)
            group.provisional = group.provisional or object()
            # A hook with host calls is skipped: it would count this extra call as a step.
            hooks = [hook for hook in self.attachment.hooks if not hook.uses_host]
            logs.add(
                self._confirmed(phase, hooks).of("log"), overflow, provisional=group.provisional
            )
        elif group is None:
            self._keep(phase, reached)

    def _keep(self, phase: Phase, reached: set[int]) -> Any:
        graphs = backend.compiler.graphs()
        if not self._groups or self._groups[-1].graphs != graphs:
            self._groups = [group for group in self._groups if _encloses(group.graphs, graphs)]
            self._groups.append(Accumulated(graphs))
        self._groups[-1].add(phase.ledger.without("log", "loss"), reached, phase.part.size)
        return self._groups[-1]

    def _store(self, phase: Phase, reached: set[int]) -> Accumulated | None:
        """`_keep` inside a compiled loop, if the backend can do that."""
        entries = phase.ledger.without("log", "loss").entries
        leaves, skeleton = structure.flatten(entries)
        joins = [key[0] == "list" for key, v in entries.items() for _ in structure.flatten(v)[0]]
        if not leaves or (takers := framework.gather_from_loop(leaves, joins)) is None:
            return None
        rows = phase.part.size if isinstance(phase.part.size, int) else None
        self._stored.append((Accumulated([], reached=reached, rows=rows), skeleton, takers))
        return self._stored[-1][0]

    def _confirmed(self, phase: Phase, hooks: Any) -> Ledger:
        """The ledger that `confirm_update` fills, given the totals of `phase` alone."""
        ledger = phase.ledger
        scaling: dict[str, Any] = {
            "loss_scale": phase.loss_scale,
            "skips_overflow": phase.skips_overflow,
        }
        owners = {owner for owner, *_ in ledger.of("total") | ledger.of("list")}
        last = Phase(Part(size=phase.part.size), phase.step, **scaling)
        update.confirm([hook for hook in hooks if id(hook) in owners], last, ledger, None)
        return last.ledger

    def take(self) -> tuple[Accumulated, bool]:
        """Removes the values for an update. Also tells if any were lost in a compiled function."""
        graphs = backend.compiler.graphs()
        usable = [group for group in self._groups if _encloses(group.graphs, graphs)]
        lost = [group for group in self._groups if group not in usable and group.ledger.entries]
        for group, skeleton, takers in self._stored:
            entries = structure.unflatten(skeleton, [take() for take in takers])
            usable.insert(0, dataclasses.replace(group, ledger=Ledger(entries)))
        found = Accumulated(graphs)
        for group in usable:
            found.add(group.ledger, group.reached, group.rows)
            self.attachment.logs.withdraw(group.provisional)
        has_state = any(overrides(hook, "on_update") for hook in self.attachment.hooks)
        self._groups, self.scaling, self.passes = [], None, 0
        self.is_scaled = self.is_unscaled = False
        return found, not usable and any(has_state or group.provisional is None for group in lost)


def _joined(ledger: Ledger) -> Ledger:
    """Joins the entries of the instances that `vmap` or `shard_map` runs into those of one pass."""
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
    """Whether the graphs `inner` can use tensors made in `outer`, other than as constants."""
    return inner[-len(outer) :] == outer if outer else not inner
