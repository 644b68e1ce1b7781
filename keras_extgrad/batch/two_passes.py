"""The whole batch's step in micro-batches, for a loss that is no sum over the rows.

As in Gao et al. (arXiv 2101.06983), only the results of all parts are ever held together:

    1. each part:  rows --> model --> results                 nothing is kept for a backward pass
    2. once:       all results --> loss --> their gradients
    3. each part:  rows --> model --> results <-- their slice of those gradients

The second is an ordinary pass, so hooks at the output, loss scaling and combined losses work in it
as they do on a whole batch. Each of its backward passes goes on with the third.
"""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from keras import ops

from keras_extgrad import autodiff, backend
from keras_extgrad.batch import micro, passes
from keras_extgrad.batch.leftovers import Leftovers
from keras_extgrad.batch.micro import Cuts, Yield
from keras_extgrad.batch.reductions import Reductions
from keras_extgrad.batch.results import Results
from keras_extgrad.core import (
    combining,
    empty,
    forward,
    interception,
    loss,
    upstream,
)
from keras_extgrad.core.backward import Backward, token_seeds
from keras_extgrad.core.forward import AtGate, Calls, Forward
from keras_extgrad.core.node import Node
from keras_extgrad.core.objective import Objective
from keras_extgrad.core.pending import Pending, scaled
from keras_extgrad.core.plan import Plan
from keras_extgrad.inside import recompute
from keras_extgrad.protocol.hook import overrides
from keras_extgrad.protocol.ledger import Ledger, Refusal
from keras_extgrad.protocol.part import Part
from keras_extgrad.protocol.sites import MODEL_OUTPUT, Key
from keras_extgrad.values import state, tensors
from keras_extgrad.values.types import Nested, Tensor, Tensors


def is_asked_for(plan: Plan, found: Reductions | None) -> bool:
    """Whether a hook at the model's output needs the whole batch."""
    hooks = (
        hook for key in _at_output(plan, found) for hook, _ in plan.gradient_hooks.get(key, ())
    )
    return any(hook.needs_whole_batch for hook in hooks)


def _at_output(plan: Plan, found: Reductions | None) -> set[Key]:
    """The sites whose whole gradient is that of the output, as it comes from the loss."""
    keys = plan.hookset.outline.at_output
    is_direct = not (found and found.added) and keys.isdisjoint(plan.activation_hooks)
    return {MODEL_OUTPUT, *(keys if is_direct else ())}


def step(plan: Plan, cuts: Cuts, found: Reductions | None) -> tuple[Pending, Nested]:
    """Returns the step, in which the assignments wait too, and the model's output."""
    for layer in plan.layers:
        if overrides(layer, "confirm_update"):
            raise ValueError(
                f"With `micro_batches={cuts.count}`, this loss needs a second forward pass, in "
                f"which layer '{layer.name}' would send each part again. Use a loss of Keras's "
                "that treats rows apart, or give the model `whole_batch=False`."
            )
    leftovers, parts = Leftovers(plan), _Parts(plan, cuts)
    first = parts.forward()
    ahead = parts.done = _ahead(plan, parts.calls, _at_output(plan, found))
    body = functools.partial(_loss, parts, ahead, leftovers)
    with state.Scope(first.updates.values()):
        pullback, top = forward.differentiate(Forward(parts.plan, cuts.whole), body, parts.flat)
    top = dataclasses.replace(top, ledger=first.ledger + top.ledger, below=parts.backward)
    pending = combining.run(pullback, top).pending
    return dataclasses.replace(pending, updates=first.updates | top.updates), top.output


def _ahead(plan: Plan, calls: Calls, at_output: set[Key]) -> dict[Key, int]:
    """How many hooks of each site see the whole batch: all that run before one that needs it."""
    keys = [key for key, (serial, _) in calls.items() if key in at_output and serial == 1]
    found: dict[Key, int] = {}
    for key in keys:  # From the innermost site to the model's output.
        hooks = [hook for hook, _ in plan.gradient_hooks.get(key, ())]
        needing = [count for count, hook in enumerate(hooks, 1) if hook.needs_whole_batch]
        if found or needing:
            found[key] = len(hooks) if found else needing[-1]
    return found


def _loss(
    parts: "_Parts", ahead: dict[Key, int], leftovers: Leftovers, top: Forward, flat: Tensors
) -> tuple[Nested, Objective, Exception | None]:
    results, top.calls = parts.results, dict(parts.calls)
    output = results.nest(flat)
    for key, count in ahead.items():
        output = top.place(Node(key, 0, hooks=slice(count)), output, (0, None))
    flat = results.flatten(output) if ahead else flat
    return output, *passes.whole_loss(top, top.part, results, flat, leftovers)


class _Parts:
    """The first and the third pass.

    Attributes:
        plan: The plan, with the sites that the parts have reached.
        done: For some sites, how many of their hooks run on the whole batch.
        results: How the results nest.
        calls: How often a part has called each site.
        flat: The weighed results of all parts together.
    """

    results: Results
    calls: Calls
    flat: Tensors

    def __init__(self, plan: Plan, cuts: Cuts) -> None:
        self.plan, self._cuts, self.done = plan, cuts, dict[Key, int]()
        self._rounding = recompute.rounding_of(plan.model)
        # For each part, contexts that give the backend's own state back as the part found it.
        self._as_before: list[tuple[Callable[[], AbstractContextManager[Any]], ...]] = []

    def _body(self, observer: Forward, _: Nested) -> tuple[Nested, Objective, None]:
        observer.done = self.done
        part, output = loss.call_model(observer)
        self.plan = observer.plan
        results = Results(self.plan, part, output)
        if not hasattr(self, "results"):
            self.results, self.calls = results, observer.calls
        if (
            results.has_rows != self.results.has_rows
            or results.origins.keys() != self.results.origins.keys()
        ):
            raise ValueError(self._refusal)
        for place, origin in results.origins.items():
            origin.feeds_cross_entropy = self.results.origins[place].feeds_cross_entropy
        flat = results.weighed(results.flatten(output), part)
        added = [ops.sum(v) for v in flat[results.added] if backend.values.is_differentiable(v)]
        checked = sum(added[1:], added[0]) if added and self.plan.checks_added(part) else None
        return None, Objective(checked, added=checked, results=flat), None

    def forward(self) -> Pending:
        """Finds `flat`. The result has the assignments, and what the hooks have left."""

        def compute(part: Part, _: Tensors | None) -> Yield:
            modules = backend.autodiff.first_pass("A micro-batch", self.plan.model)
            self._as_before.append((modules.repeating, backend.autodiff.random_state()))
            with backend.autodiff.unrecorded():
                recording = forward.run(Forward(self.plan, part), self._body)
            pairs = list(
                zip(
                    autodiff.detach(recording.objective.results), self.results.has_rows, strict=True
                )
            )
            pending = Pending(None, ledger=recording.ledger, updates=recording.updates)
            sums = [value for value, has_rows in pairs if not has_rows]
            return Yield(pending, [value for value, has_rows in pairs if has_rows], sums)

        pending, rows, sums = self._cuts.over(compute)
        found = {True: iter(rows), False: iter(sums or ())}
        self.flat = [next(found[has_rows]) for has_rows in self.results.has_rows]
        return pending

    def backward(self, through: Backward, at_gate: AtGate | None, gradients: Tensors) -> Tensors:
        """The weights' gradients, given those of `flat`. The hooks run as part of `through`."""
        compute = functools.partial(self._pull, through, at_gate, gradients)
        # The passes of single losses keep what hooks have given, which cannot leave a loop.
        may_loop = not self.plan.combiners
        found = self._cuts.over(compute, after=gradients, may_loop=may_loop).pending
        through.ledger += found.ledger
        return found.weights

    def _pull(
        self,
        through: Backward,
        at_gate: AtGate | None,
        gradients: Tensors,
        part: Part,
        starts: Tensors | None,
    ) -> Yield:
        """`starts` are the rows that the parts before this one have given, for each result."""
        # A backend that keeps such state has no loops, and one that has loops keeps none.
        is_listed = isinstance(part.index, int) and part.index < len(self._as_before)
        modules, generators = self._as_before[part.index if is_listed else 0]
        with modules(), generators(), interception.changed(repeating=True):
            pullback, recording = forward.differentiate(Forward(self.plan, part), self._body)
        assert recording.layout is not None
        assert recording.objective.results is not None
        again, has_rows = recording.objective.results, self.results.has_rows
        sizes = [tensors.rows(v) if rows else 0 for v, rows in zip(again, has_rows, strict=True)]

        def own(place: int, whole: Tensor | None) -> Tensor | None:
            if whole is None or not has_rows[place]:
                return whole
            whole = backend.values.with_entries(self.flat[place], backend.values.entries(whole))
            return micro.take_rows(whole, starts[place] if starts else 0, sizes[place])

        seeds = Objective(results=list(itertools.starmap(own, enumerate(gradients))))
        ledger = upstream.check(pullback, recording)
        with _in_part(through, part) as of_hooks, recording.forward.pulled_by(through, at_gate):
            seeded = None, seeds, token_seeds(recording.tokens)
            weights, _, _ = autodiff.pull(pullback, recording.layout, seeded, keep=False)
        plan = self.plan
        if not backend.compiler.is_pure() or any(one.uses_host for one in plan.participants):
            places = [place for place, rows in enumerate(has_rows) if rows]
            runs = [own(p, self.flat[p]) for p in places], [again[p] for p in places]
            fault = recompute.differ(_numbers(runs[0]), _numbers(runs[1]), self._rounding)
            ledger.add("fault", self._refusal, fault)
        ledger = empty.ledger_of(part, ledger + of_hooks)
        pending = Pending(weights, recording.weights, ledger=ledger, updates=recording.updates)
        return Yield(pending, None, sizes)

    @property
    def _refusal(self) -> Refusal:
        return Refusal(
            f"With `micro_batches={self._cuts.count}`, this loss needs each part to run twice, but "
            f"model '{self.plan.model.name}' gave another result the second time, so its "
            "gradients would be wrong. It may count its calls, or draw from NumPy or `tf.random`. "
            "Draw with a `keras.random.SeedGenerator`, or give the model `whole_batch=False`."
        )


@contextlib.contextmanager
def _in_part(backward: Backward, part: Part) -> Iterator[Ledger]:
    """A context in which the hooks of `backward` see a micro-batch, with a ledger of its own."""
    outer, own = (
        (backward.part, backward.ledger, backward.losses, backward.output_gradient),
        Ledger(),
    )
    if backward.losses:
        share = ops.divide_no_nan(*map(tensors.scalar, (part.rows, tensors.rows(backward.part.x))))
        backward.losses = scaled(backward.losses, share)
    backward.part, backward.ledger, backward.output_gradient = part, Ledger(), None
    try:
        yield own
        own.entries = backward.ledger.entries
    finally:
        backward.part, backward.ledger, backward.losses, backward.output_gradient = outer


def _numbers(results: Tensors) -> Tensors:
    found = map(backend.values.entries, filter(backend.values.is_differentiable, results))
    return [ops.abs(v) if tensors.is_complex(v) else tensors.widen(v) for v in found]
