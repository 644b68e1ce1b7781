"""A model whose stages each take their backward pass at once.

    stage 1:  x --> layers --> h1                 h1 <-- hook's own gradient    (done, and freed)
    stage 2:  h1 --> layers --> h2     hook <-- h1,  h2 <-- hook's own gradient
    last:     h2 --> layers --> loss   hook <-- h2        an ordinary step, which adds the others'

Each stage but the last is a forward and a backward pass of its own. A hook at a cut runs below it
to supply the gradient, and above it to see the one that arrives, as a synthesizer has to.
"""

import contextvars
import dataclasses
import functools
from typing import Any

import keras
from keras import ops

from keras_extgrad import autodiff
from keras_extgrad.batch import analysis, replicas
from keras_extgrad.compat import keras as private
from keras_extgrad.core import active, backward, forward, interception
from keras_extgrad.core.forward import Calls, Forward
from keras_extgrad.core.node import Node
from keras_extgrad.core.objective import Objective
from keras_extgrad.core.pending import Pending, with_reported
from keras_extgrad.core.plan import Plan
from keras_extgrad.model.model import ExtGradModel
from keras_extgrad.protocol.context import Context, Phase
from keras_extgrad.protocol.hook import GradientHook, overrides
from keras_extgrad.protocol.part import Part
from keras_extgrad.stages import decoupling, section
from keras_extgrad.stages.decoupling import Stage
from keras_extgrad.values import state
from keras_extgrad.values.types import Nested, Tensors


@dataclasses.dataclass
class _Progress:
    """What the stages so far hand on.

    Attributes:
        model: Their model.
        left: The stages that are still to run.
        values: The tensors that those read.
        calls: How often each site has been called.
        penalties: The values that were given to `add_loss`, whose gradients have been taken.
    """

    model: keras.Model
    left: list[Stage]
    values: section.Values
    calls: Calls = dataclasses.field(default_factory=dict)
    penalties: Tensors = dataclasses.field(default_factory=list)

    def run_next(self, observer: Forward) -> section.Values:
        """The values after the next stage, with a node at each cut that it starts from."""
        stage, values, observer.calls = self.left[0], dict(self.values), dict(self.calls)
        for cut in (cut for cut in stage.starts if cut.above.stop):
            node = Node(cut.key, 0, hooks=cut.above)
            placed = observer.place(node, section.gather(cut.symbols, values), (0, None))
            values.update(section.named(cut.symbols, placed))
        wiring = stage.layers.wiring
        outputs = stage.layers(section.gather(wiring.inputs, values), training=True)
        self.calls = observer.calls
        return values | section.named(wiring.outputs, outputs)


_progress = contextvars.ContextVar[_Progress | None]("progress", default=None)


@keras.saving.register_keras_serializable("keras_extgrad")
class DecoupledModel(ExtGradModel):
    """An `ExtGradModel` that finishes each stage's backward pass before the next stage starts.

    It cuts a Sequential or functional network at the sites of its `SyntheticGradient` and
    `LocalLoss` hooks, so `fit` holds the activations of one stage at a time. The weights are those
    of an `ExtGradModel` with the same hooks, whose arguments it takes, less `micro_batches`.

    ```python
    model = kx.DecoupledModel(net, hooks=kx.SyntheticGradient(at=["block1", "block2"]))
    ```
    """

    def _passes(self, plan: Plan, x: Nested, y: Nested, weights: Nested) -> tuple[Pending, Nested]:
        if plan.paused:
            return super()._passes(plan, x, y, weights)
        if self.micro_batches > 1:
            raise ValueError(
                f"Model '{self.name}' has `micro_batches={self.micro_batches}`, which a "
                "DecoupledModel does not take. Cut it at more sites, or use an ExtGradModel."
            )
        part = dataclasses.replace(replicas.part_of(x, y, weights), whole_batch=plan.whole_batch)
        phase = Phase(part, plan.hookset.step)
        for hook in filter(lambda hook: overrides(hook, "decouple"), plan.hooks):
            hook.decouple(phase.context(hook))
        if Stage not in plan.findings:
            plan.findings[Stage] = decoupling.stages(plan)
        _check_penalties(plan, part)

        graph = decoupling.graph_of(plan)
        inputs = section.named(graph.inputs, private.standardize_inputs(graph, x))
        progress = _Progress(self, list(plan.findings[Stage]), inputs)
        done = Pending(None, ledger=phase.ledger)
        while progress.left[1:]:
            with state.Scope(done.updates.values()):
                done += _early_stage(plan, part, progress, graph.outputs)
        token = _progress.set(progress)
        try:
            with state.Scope(done.updates.values()):
                last, output = super()._passes(plan, x, y, weights)
        finally:
            _progress.reset(token)
        return done + last, output

    def _forward(self, x: Nested, training: bool) -> Nested:
        """In the step's own pass, only the last stage is left. A trial has no anchor."""
        progress, observer = _progress.get(), active.current()
        if (
            progress is None
            or progress.model is not self
            or getattr(observer, "anchor", None) is None
        ):
            return super()._forward(x, training)
        assert observer is not None
        private.clear_losses(self)
        for penalty in progress.penalties:
            observer.add_loss(penalty)
        values, graph = progress.run_next(observer), decoupling.graph_of(observer.plan)
        output = keras.tree.map_structure(lambda symbol: values[id(symbol)], graph.output)
        is_single = isinstance(output, list | tuple) and len(output) == 1
        return interception.at_output(output[0] if is_single else output)


def _early_stage(plan: Plan, part: Part, progress: _Progress, outputs: list[Any]) -> Pending:
    """Both passes of the next stage."""
    model, cut = plan.model, progress.left[0].end
    read = [symbol for stage in progress.left[1:] for symbol in stage.layers.wiring.inputs]
    needed = set(map(id, read + outputs))
    assert cut is not None

    def body(observer: Forward, _: Nested) -> tuple[Nested, Objective, None]:
        observer.done = {cut.key: cut.first_below}
        private.clear_losses(model)
        values = {key: v for key, v in progress.run_next(observer).items() if key in needed}
        added = list(private.stateless_scope().losses)
        with replicas.as_one():
            sums = [private.reduce_penalty(model, penalty) for penalty in added]
        total = functools.reduce(autodiff.add, sums, None)
        if total is not None and not part.is_whole:
            total *= ops.cast(part.share(), total.dtype)
        return autodiff.detach((values, added)), Objective(penalty=total), None

    pullback, recording = forward.differentiate(Forward(plan, part), body)
    through = _EarlyBackward(recording.forward, part)
    pending = backward.run(pullback, recording, through=through).pending
    handed: Any = recording.output
    values, added = handed
    # Or a compiler would start the next stage at once, and hold the activations of both.
    results = pending.weights, pending.ledger.entries
    progress.values = autodiff.after(autodiff.detach(values), results)
    progress.left, progress.penalties = (
        progress.left[1:],
        progress.penalties + autodiff.detach(added),
    )
    reported = with_reported(None, through.ledger)
    return dataclasses.replace(pending, loss=reported, rows=None, updates=recording.updates)


class _EarlyBackward(backward.Backward):
    """Refuses a hook that asks for what only the last stage has."""

    def through(
        self, hook: GradientHook, node: Node, flat: Tensors, reached: bool, ctx: Context
    ) -> Tensors:
        found = super().through(hook, node, flat, reached, ctx)
        if self.missed and self.way_out(self.missed):
            raise ValueError("The hook needs the gradient from above.")
        return found

    def way_out(self, missed: str) -> str | None:
        if missed in ("output_gradient", "losses"):
            return "in a stage of a DecoupledModel that runs before the loss. Use an ExtGradModel."
        return None


def _check_penalties(plan: Plan, part: Part) -> None:
    """An early stage weighs its `add_loss` values as means over the rows."""
    found = None if part.is_whole or not part.whole_batch else analysis.ahead_of_step(plan, part)
    for penalty in (one for one in (found.added if found else ()) if one.is_sum):
        raise ValueError(
            f"{penalty.subject} is a sum over the rows, but over replicas a DecoupledModel takes "
            "only means. Divide it by the number of rows, or use an ExtGradModel."
        )
