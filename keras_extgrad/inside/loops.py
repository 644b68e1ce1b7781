"""Nodes inside a compiled loop, whose body is traced once for all time steps.

Their hooks run in the loop's backward pass, which no tensor leaves but as a gradient. So what the
hooks log or accumulate is made to be one. Each entry of a node's ledger gets a *sink*: zeros that
the loop takes as one more input, and whose gradient at each step is that step's entry. A
*collector* ahead of the loop receives them, and adds them to the ledger of the backward pass.

    [ collector ] --> sinks --+                                      a rehearsal of one step
                              v                                      finds the shapes of the sinks
    sequences --> [ loop: cell --> node ] --> [ gate ] --> outputs
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
from keras import ops

from keras_extgrad import autodiff, backend
from keras_extgrad.compat import keras as private
from keras_extgrad.core import active
from keras_extgrad.core.backward import Backward
from keras_extgrad.core.forward import Call, Forward
from keras_extgrad.core.node import Node
from keras_extgrad.protocol.hook import overrides
from keras_extgrad.protocol.ledger import WATCHED, Ledger
from keras_extgrad.protocol.part import Part
from keras_extgrad.protocol.sites import Key
from keras_extgrad.values import state, structure, tensors
from keras_extgrad.values.types import MaybeTensor, Nested, Tensor, Tensors


@dataclasses.dataclass(frozen=True)
class Stacked:
    """The gradients or the activations of all time steps at one node, along a first axis."""

    values: Nested

    def unstack(self) -> list[Nested]:
        leaves, skeleton = structure.flatten(self.values)
        steps = zip(*map(ops.unstack, leaves), strict=True)
        return [structure.unflatten(skeleton, step) for step in steps]


class _Inputs(NamedTuple):
    """What Keras's loop takes in place of the sequences. It cuts each along the second axis."""

    sequences: Tensor
    time: Tensor
    sinks: list[list[Tensors]]

    @property
    def shape(self) -> Any:
        return self.sequences.shape


class _Entries:
    """How the ledger of one node nests, and the dtypes in it. It holds no tensor."""

    def __init__(self, ledger: Ledger) -> None:
        leaves, self._skeleton = structure.flatten(ledger.entries)
        self._keys, self._dtypes = set(ledger.entries), list(map(tensors.dtype_of, leaves))

    def as_gradients(self, ledger: Ledger, sinks: list[str]) -> Tensors:
        if new := set(ledger.entries) - self._keys:
            raise ValueError(
                f"A hook in a compiled loop has left {sorted(kind for kind, _ in new)} entries "
                "that it did not leave when it was first traced. Log and accumulate under the same "
                "keys in every call, or give the recurrent layer `unroll=True`."
            )
        leaves = structure.flatten_like(self._skeleton, ledger.entries)
        return [
            None if leaf is None else tensors.cast(leaf, dtype)[None, None]
            for leaf, dtype in zip(leaves, sinks, strict=True)
        ]

    def joined(self, gradients: Tensors) -> Ledger:
        """The ledger of all steps, given each leaf's values in the order of the calls."""
        leaves, ledger = map(tensors.cast, gradients, self._dtypes), Ledger()
        for (kind, key), steps in structure.unflatten(self._skeleton, leaves).items():
            join = _rows_from_last_step if kind == "list" else functools.partial(ops.sum, axis=0)
            is_watched = kind in WATCHED
            ledger.add(
                kind, key, Stacked(steps) if is_watched else structure.map_tensors(join, steps)
            )
        return ledger


def _rows_from_last_step(steps: Tensor) -> Tensor:
    return ops.reshape(ops.flip(steps, 0), (-1, *ops.shape(steps)[2:]))


@dataclasses.dataclass
class _Saved:
    """What hooks read besides the gradient, as of the forward pass.

    A loop's backward pass can use no tensor or variable that the loop itself was not given.
    """

    part: Part
    loss_scale: Tensor | None = None
    skips_overflow: bool = False
    step: MaybeTensor = None
    values: state.Values = dataclasses.field(default_factory=list)

    def shown_to(self, backward: Backward) -> state.Scope:
        backward.part, backward.loss_scale, backward.step = (
            self.part,
            self.loss_scale,
            lambda: self.step,
        )
        return state.Scope(self.values)


class _Turn(Forward):
    """Observes one turn of a loop for `outer`.

    Args:
        outer: The pass outside the loop.
        time: The number of turns before this one.
        per_turn: How often each site is called in a turn.
    """

    in_loop = True

    def __init__(self, outer: Forward, time: Tensor, per_turn: dict[Key, int]) -> None:
        super().__init__(outer.plan, outer.part, outer.anchor, root=outer.root, calls=outer.calls)
        self.time, self.per_turn = time, per_turn

    def count(self, key: Key) -> tuple[int, Any]:
        serial, index = super().count(key)
        return serial, index + self.time * self.per_turn.get(key, 1)


class _Rehearsal(_Turn):
    """Runs each node's hooks at once, to see what they leave."""

    def __init__(self, outer: Forward) -> None:
        super().__init__(outer, ops.zeros((), "int32"), {})
        self.ledgers: list[Ledger] = []
        self.saved = _Saved(self.part)

    def place(self, node: Node, activation: Nested, call: Call) -> Nested:
        for hook, name in () if node.is_paused else self.plan.gradient_hooks.get(node.key, ()):
            if hook.uses_host or overrides(hook, "on_loss_gradients"):
                what = "calls Python code" if hook.uses_host else "combines losses"
                raise ValueError(
                    f"Hook '{hook.name}' {what}, which it cannot do at '{name}', inside a compiled "
                    "loop. Give the recurrent layer `unroll=True`, or put the hook on that layer."
                )
        leaves = autodiff.detach(node.take(activation))
        zeros = [ops.zeros_like(leaf) if tensors.is_float(leaf) else None for leaf in leaves]
        backward = (self.root.rehearsal(self.part) or Backward(self.root, self.part)).for_loop()
        scope = private.stateless_scope()
        step = backward.step

        def noting_step() -> Tensor:
            with private.in_scope(scope):
                self.saved.step = backend.values.hold(step(), copy=False)
            return self.saved.step

        backward.step = noting_step
        self.saved.loss_scale, self.saved.skips_overflow = (
            backward.loss_scale,
            backward.skips_overflow,
        )
        with state.Tracking() as tracking:
            backward.pull(node, call, leaves, zeros)
        for variable in tracking.used.values():
            self.saved.values.append(
                (variable, backend.values.hold(state.current(variable), copy=False))
            )
        self.ledgers.append(backward.ledger)
        return activation


class _Body(_Turn):
    """Leaves nodes whose ledgers go to their sinks, in the order of the rehearsal."""

    def __init__(self, lane: "_Lane", time: Tensor, sinks: list[Tensors]) -> None:
        super().__init__(lane.outer, time, lane.per_turn)
        self._waiting, self._saved = list(zip(lane.entries, sinks, strict=True)), lane.saved

    def place(self, node: Node, activation: Nested, call: Call) -> Nested:
        (entries, sinks), pulling = self._waiting.pop(0), self.pulling(node.key)
        dtypes = list(map(tensors.dtype_of, sinks))
        # With the anchor among its inputs, the node is pulled even if all below it is frozen.
        ties = [] if self.anchor is None else [self.anchor]
        untied = [None] * len(ties)

        def pulled(saved: Any, leaves: Tensors, gradients: Tensors) -> tuple[Tensors, Tensors]:
            call, read = saved
            scaling = {"loss_scale": read.loss_scale, "skips_overflow": read.skips_overflow}
            with pulling(read.part, scaling) as backward:
                if backward is None:
                    return gradients, []
                inner = backward.for_loop()
                with read.shown_to(inner):
                    gradients = inner.pull(node, call, leaves, gradients)
            return gradients, entries.as_gradients(inner.ledger, dtypes) + untied

        saved, on_tangent = (call, self._saved), functools.partial(self.root.on_tangent, node.key)
        return node.attach(activation, None, sinks + ties, saved, pulled, on_tangent)[0]


class _Lane:
    """One forward pass's way through a loop."""

    def __init__(self, outer: Forward, rehearsal: _Rehearsal) -> None:
        self.outer, self._ledgers = outer, rehearsal.ledgers
        self.entries = list(map(_Entries, rehearsal.ledgers))
        self.saved = rehearsal.saved
        self.per_turn = {
            key: serial - outer.calls.get(key, (0, 0))[0]
            for key, (serial, _) in rehearsal.calls.items()
        }

    def sinks(
        self, steps: Any, ties: Tensors, in_order: Callable[[Tensor], Tensor]
    ) -> list[Tensors]:
        """For each node, its sinks behind a collector, which is pulled whenever a tie is."""
        leaves = [structure.flatten(ledger.entries)[0] for ledger in self._ledgers]
        zeros, skeleton = structure.flatten(
            [[_sink(leaf, steps) for leaf in own] for own in leaves]
        )
        if not zeros:
            return leaves
        kept, of_part = structure.flatten(self.outer.saved_part)
        ties = ties + ([] if self.outer.anchor is None else [self.outer.anchor])
        entries, pulling, count = self.entries, self.outer.pulling(None), len(zeros)
        nothing: Tensors = [None] * (count + len(ties))

        def collect(saved: Tensors, gradients: Tensors) -> Tensors:
            pairs = zip(gradients, saved, strict=False)
            steps = [in_order(zeros if g is None else g)[0, :, 0] for g, zeros in pairs]
            with pulling(structure.unflatten(of_part, saved[count:])) as backward:
                for own, found in zip(entries, structure.unflatten(skeleton, steps), strict=True):
                    if backward is not None:
                        backward.ledger += own.joined(found)
            return nothing

        sinks = backend.autodiff.identity(zeros, ties, zeros + kept, collect, lambda: None)
        return structure.unflatten(skeleton, sinks)

    def finish(self, steps: Any, outputs: Nested, subject: str) -> Nested:
        """Counts the loop's calls, and puts the gate behind its `outputs`."""
        outer = self.outer
        for key, count in self.per_turn.items():
            serial, index = outer.calls.get(key, (0, 0))
            outer.calls[key] = serial + count, index + steps * count
        if not self.entries:
            return outputs
        pulling = outer.pulling(None)

        def pulled(scale: Tensor, leaves: Tensors, gradients: Tensors) -> tuple[Tensors, Tensors]:
            backend.autodiff.pull_hooked_loop(leaves, subject)
            with pulling(None) as backward:
                if backward is not None:
                    _check_scale(backward, scale, subject)
                    if all(gradient is None for gradient in gradients):  # Only the token has come.
                        gradients[0] = ops.zeros_like(leaves[0])
            return gradients, []

        gate, anchor = Node(("gate", None), 0), outer.anchor if outer.is_reachable else None
        outputs, token = gate.attach(
            outputs, anchor, [], self.saved.loss_scale, pulled, lambda: None
        )
        outer.tokens += [] if token is None else [token]
        return outputs


def _check_scale(backward: Backward, expected: Tensor | None, subject: str) -> None:
    if expected is None and backward.loss_scale is None:
        return
    scales = [1.0 if scale is None else scale for scale in (expected, backward.loss_scale)]
    message = (
        f"The hooks inside {subject} were given the loss scale in the forward pass, and the "
        "backward pass has another. Take it before the next update, with the one optimizer that "
        "the hooks know of, or give the layer `unroll=True`."
    )
    backward.ledger.add("fault", message, ops.cast(ops.not_equal(*scales), "float32"))


def _sink(leaf: Tensor, steps: Any) -> Tensor:
    dtype = tensors.dtype_of(leaf) if tensors.is_float(leaf) else "float32"
    return ops.zeros((1, steps, 1, *ops.shape(leaf)), dtype)


def run(
    layer: keras.layers.RNN,
    outer: list[Forward],
    sequences: Tensor,
    initial_state: Sequence[Nested],
    step: Callable[[Nested, Nested], Nested],
    keras_loop: Callable[..., Nested],
) -> Nested:
    """Runs a recurrent layer's loop, with nodes for the `outer` passes inside.

    Args:
        layer: The layer.
        outer: The passes at work outside the loop.
        sequences: Its inputs.
        initial_state: Its states.
        step: Calls the cell on one step's inputs and states.
        keras_loop: Takes inputs, and what to call in place of the cell: in a turn, and in a trial.
    """
    if any(one.in_loop or one.in_control_flow for one in outer):
        raise ValueError(
            f"A hook is inside the cell of '{layer.name}', which is itself called inside compiled "
            "control flow. Give one of the two loops `unroll=True`, or put the hook outside both."
        )
    rehearsals = list(map(_Rehearsal, outer))
    with state.Scope(), active.standing_in([*rehearsals]):
        step(sequences[:, 0], tuple(initial_state))
    lanes = list(map(_Lane, outer, rehearsals))

    steps = ops.shape(sequences)[1]
    in_order: Any = functools.partial(ops.flip, axis=1) if layer.go_backwards else lambda x: x
    weights = [backend.autodiff.source(weight) for weight in layer.trainable_weights]
    sources = sequences, *keras.tree.flatten(initial_state), *weights
    ties = list(filter(backend.values.is_differentiable, sources))
    time = in_order(ops.reshape(ops.arange(steps, dtype="int32"), (1, -1, 1)))
    inputs = _Inputs(sequences, time, [lane.sinks(steps, ties, in_order) for lane in lanes])

    def turn(inputs: _Inputs, states: Nested) -> Nested:
        time = inputs.time[0, 0]
        bodies = [_Body(lane, time, sinks) for lane, sinks in zip(lanes, inputs.sinks, strict=True)]
        with active.standing_in([*bodies]):
            return step(inputs.sequences, states)

    has_nodes = any(lane.entries for lane in lanes)
    with backend.autodiff.hooked_loop() if has_nodes else contextlib.nullcontext():
        outputs = keras_loop(inputs, turn, lambda inputs, states: step(inputs.sequences, states))
    for lane in lanes:
        outputs = lane.finish(steps, outputs, f"layer '{layer.name}'")
    return outputs
