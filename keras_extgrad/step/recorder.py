"""Follows a forward pass: runs `on_activation`, and leaves a node at each site that needs one.

Backends skip a derivative that has nothing trainable below it or no gradient above it. A hook has
to run all the same, so each node also takes the pass's *anchor*, a scalar that is always
differentiated, and gives a *token*, a scalar that is always seeded:

    activation --> [ node ] --> activation --> ... --> loss
        anchor --> [      ] --> token
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Protocol

import keras

from keras_extgrad import autodiff, backend, private
from keras_extgrad.protocol.context import Context, Part, Phase
from keras_extgrad.protocol.hook import Participant, on_activation
from keras_extgrad.protocol.ledger import Ledger
from keras_extgrad.protocol.sites import MODEL_OUTPUT, Key
from keras_extgrad.step import interception
from keras_extgrad.step.node import Listener, Node
from keras_extgrad.step.plan import Plan, Watched
from keras_extgrad.values import structure, tensors
from keras_extgrad.values.types import Nested, Tensor, Tensors


class Pull(Listener, Protocol):
    """A backward pass, as the derivatives of its forward pass see it."""

    regularize: bool
    ledger: Ledger

    def context(self, owner: Participant) -> Context: ...


class Route:
    """What a forward pass's derivatives refer to. It holds no tensor of that pass.

    Attributes:
        watched: The sites whose gradients a caller asks for.
        by_hand: Whether the backward pass may start anywhere, and has to reach the inputs.
        nodes: The sites that get a node.
    """

    def __init__(
        self,
        plan: Plan,
        *,
        training: bool,
        recording: bool = True,
        by_hand: bool = False,
        watched: Watched | None = None,
    ) -> None:
        self.plan, self.training, self.recording = plan, training, recording
        self.by_hand, self.watched = by_hand, watched or {}
        at_output = [MODEL_OUTPUT] if plan.output_is_read else []
        self.nodes = {*plan.backward, *self.watched, *at_output} if recording else set()
        self._pull: Pull | None = None

    def pull(self) -> Pull | None:
        """The step's backward pass. It is `None` in a derivative that the model takes itself."""
        return self._pull

    @contextlib.contextmanager
    def pulled_by(self, pull: Pull) -> Iterator[None]:
        outer, self._pull = self._pull, pull
        try:
            yield
        finally:
            self._pull = outer


class Recorder(interception.Observer):
    """Observes a model, or one stage of it, for as long as it runs.

    Args:
        route: Where the nodes lead.
        part: The rows.
        anchor: The anchor, or `None` if nothing differentiates this run.
        calls: How often each site has been called so far.
    """

    def __init__(
        self, route: Route, part: Part, anchor: Tensor = None, calls: dict[Key, int] | None = None
    ) -> None:
        super().__init__(route.plan.model)
        self.route, self.anchor, self.calls = route, anchor, dict(calls or {})
        self.recording = route.recording
        modes = {"training": route.training, "recording": route.recording}
        self.phase = Phase(part, route.plan.network.step, **modes)
        self.tokens: Tensors = []

    def wants(self, key: Key) -> bool:
        return key in self.route.nodes or key in self.route.plan.forward

    def visit(self, key: Key, activation: Nested) -> Nested:
        if self.in_control_flow:
            raise ValueError(
                "A hooked site is called inside compiled control flow, such as a loop or a "
                "conditional. Put the hook on the layer that holds the control flow."
            )
        activation, index = tensors.read(activation), self.calls.get(key, 0)
        self.calls[key] = index + 1
        for hook, name in self.route.plan.forward.get(key, ()):
            ctx = self.phase.context(hook, name, activation, index)
            result, penalties = on_activation(hook, activation, ctx)
            activation = activation if result is None else _with_masks_of(result, activation)
            for penalty in penalties:
                self.model.add_loss(penalty)
        if self.anchor is None or key not in self.route.nodes:
            return activation
        # The model's output takes over the tokens, so that its gradient is known first.
        waiting, self.tokens = (self.tokens, []) if key == MODEL_OUTPUT else ([], self.tokens)
        node = Node(key, index, self.route.pull)
        activation, token = node.attach(activation, self.anchor, waiting)
        self.tokens.append(token)
        return activation

    def absorb(self, stage: "Recorder") -> None:
        """Goes on from where the recorder of a stage has got to."""
        self.calls = stage.calls
        self.phase.ledger += stage.phase.ledger

    def gate(self, penalties: Tensors) -> Tensors:
        """Lets a backward pass leave out the model's penalties, wherever the loss used them."""
        route = self.route

        def backward(_: Nested, gradients: Tensors) -> Tensors | None:
            pull = route.pull()
            return gradients if pull is None or pull.regularize else None

        return autodiff.attach(penalties, penalties, (), backward) if route.by_hand else penalties


def _with_masks_of(result: Nested, activation: Nested) -> Nested:
    """Keeps each mask on the tensor that replaces its own, if the shapes agree."""
    old, new = keras.tree.flatten(activation), keras.tree.flatten(result)
    for before, after in zip(old, new, strict=False) if len(old) == len(new) else ():
        if structure.is_tensor(before) and structure.is_tensor(after):
            mask = private.get_mask(before)
            rank = 0 if mask is None else len(mask.shape)
            if (
                rank
                and private.get_mask(after) is None
                and after.shape[1:rank] == before.shape[1:rank]
            ):
                private.set_mask(after, mask)
    return result


def seeds(tokens: int) -> Tensors:
    """The seeds of that many tokens."""
    return [backend.values.scalar(0.0)] * tokens if tokens else []


# For layers that have a derivative of their own


def current() -> Recorder | None:
    observer = interception.current()
    return observer if isinstance(observer, Recorder) else None


def _reachable() -> Recorder | None:
    """The recorder at work, unless a tensor made now could not reach it."""
    recorder = current()
    return None if recorder is None or recorder.in_control_flow else recorder


def context(layer: Participant) -> Context | None:
    """A layer's view of the forward pass of the `ExtGradModel` that is calling it, if one is."""
    recorder = _reachable()
    return None if recorder is None else recorder.phase.context(layer)


def coming_pull() -> Callable[[], Pull | None]:
    """For a layer's derivative: a call that will give the step's backward pass, if that runs it."""
    recorder = _reachable()
    return (lambda: None) if recorder is None else recorder.route.pull


def attach(
    inputs: Nested, outputs: Nested, saved: Nested, backward: Callable[[Nested, Nested], Nested]
) -> Nested:
    """`autodiff.attach`. In an `ExtGradModel` step, `backward` runs whatever is around it.

    Its gradients are the backend's: they carry `ctx.loss_scale`, and all may be `None`.
    """
    recorder = _reachable()
    if recorder is None or recorder.anchor is None:
        return autodiff.attach(inputs, outputs, saved, backward)
    outputs, token = autodiff.attach(
        (inputs, recorder.anchor),
        (outputs, recorder.anchor),
        saved,
        lambda saved, gradients: (backward(saved, gradients[0]), None),
    )
    recorder.tokens.append(token)
    return outputs
