"""Follows a forward pass: runs `on_activation`, and leaves a node at each site that needs one.

Backends skip a derivative that has nothing trainable below it or no gradient above it. A hook has
to run all the same, so each node also takes the pass's *anchor*, a scalar that is always
differentiated, and gives a *token*, a scalar that is always seeded:

    activation --> [ node ] --> activation --> ... --> loss
        anchor --> [      ] --> token
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras

from keras_extgrad import autodiff, backend
from keras_extgrad.compat import keras as private
from keras_extgrad.core import interception, survey
from keras_extgrad.core.node import Node
from keras_extgrad.core.pull import Pull, Route
from keras_extgrad.core.survey import Outline
from keras_extgrad.protocol.context import Context, Phase
from keras_extgrad.protocol.hook import Participant, on_activation
from keras_extgrad.protocol.part import Part
from keras_extgrad.protocol.sites import MODEL_OUTPUT, Key
from keras_extgrad.values import structure, tensors
from keras_extgrad.values.types import Nested, Tensor, Tensors

# For each site, its number of nodes so far, and of calls. A compiled loop has one node for many.
Calls = dict[Key, tuple[int, Any]]


class Recorder(interception.Observer):
    """Observes a model, or a part of it, for as long as it runs.

    Args:
        route: Where the nodes lead.
        part: The rows.
        anchor: The anchor, or `None` if there is none.
        calls: How often each site has been called so far.
        owner: The guest that it works for, if any. Its nodes need no anchor.
    """

    # Whether it is that of the body of a compiled loop.
    in_loop = False

    def __init__(
        self,
        route: Route,
        part: Part,
        anchor: Tensor = None,
        calls: Calls | None = None,
        owner: Any = None,
    ) -> None:
        super().__init__(route.model)
        self.route, self.anchor, self.calls, self.owner = route, anchor, dict(calls or {}), owner
        self.recording, self.whole = route.recording, route.whole
        modes = {"training": route.training, "recording": route.recording}
        self.phase = Phase(part, route.plan.network.step, **modes)
        self.phase.degree = 0
        self.tokens: Tensors = []

    @contextlib.contextmanager
    def observing(self) -> Iterator[None]:
        with super().observing(), self.route.pulled_by(None), self.route.following():
            yield

    def meet(self, key: Key, activation: Nested) -> None:
        plan = self.route.plan
        if plan.is_news(key) and not tensors.is_symbolic(activation):
            news = survey.of_site(plan.model, key, activation, in_control_flow=self.in_control_flow)
            grown = plan.network.grow()(news)
            self.route.adopt(grown.paused if plan.is_paused else grown)

    def around(self, call: Callable[..., Nested]) -> Callable[..., Nested]:
        return self.route.around(self, call)

    def wants(self, key: Key) -> bool:
        return key in self.route.nodes or key in self.route.plan.forward

    def wants_any(self, keys: Iterable[Key]) -> bool:
        return any(map(self.wants, keys))

    @property
    def outline(self) -> Outline:
        return self.route.plan.network.outline

    def wants_node(self, key: Key) -> bool:
        if key not in self.route.nodes or (self.anchor is None and self.owner is None):
            return False
        return key in self.route.watched or not interception.state().paused

    @property
    def is_reachable(self) -> bool:
        """Whether what is added to its ledger or tokens now gets to the end of the pass."""
        return not self.in_loop and not self.is_apart

    def visit(self, key: Key, activation: Nested) -> Nested:
        has_node = self.wants_node(key)
        if self.in_control_flow and (has_node or key in self.route.plan.forward):
            raise ValueError(
                "A hooked site is called inside compiled control flow, such as a loop or a "
                "conditional. Put the hook on the layer that holds the control flow."
            )
        activation, (serial, index) = tensors.read(activation), self.count(key)
        for hook, name in self.route.plan.forward.get(key, ()):
            is_reachable = self.is_reachable
            phase = self.phase if is_reachable else self._phase_apart()
            result, penalties = on_activation(
                hook, activation, phase.context(hook, name, activation, index)
            )
            if not is_reachable and (penalties or phase.ledger.entries):
                raise ValueError(
                    f"Hook '{hook.name}' logs, accumulates or adds a loss in `on_activation` at "
                    f"'{name}', which is called inside a compiled loop or a derivative that no "
                    "such value can leave. Do that in `on_gradient`, which has `ctx.activation`, "
                    "or give a recurrent layer `unroll=True`."
                )
            activation = activation if result is None else _with_masks_of(result, activation)
            for penalty in penalties:
                self.add_loss(penalty)
        if key in self.route.watched and self.is_reachable:
            self.phase.ledger.add("activation", (key, serial), self.route.kept(activation))
        elif key in self.route.watched:
            self.route.out_of_reach.add(key)
        if not has_node:
            return activation
        hooks = self.route.plan.backward.get(key, ()) if backend.values.writes_in_place else ()
        copies = any(hook.keeps_activation for hook, _ in hooks)
        node = Node(key, serial, is_paused=interception.state().paused, copies=copies)
        if key in self.route.done:
            node.hooks = slice(self.route.done[key], None)
        return self.place(node, activation, index)

    def _phase_apart(self) -> Phase:
        modes = {"training": self.phase.training, "recording": self.phase.recording}
        return Phase(self.phase.part, self.phase.step, **modes)

    def count(self, key: Key) -> tuple[int, Any]:
        """The serial number and the index of a call that is made now."""
        serial, index = self.calls.get(key, (0, 0))
        self.calls[key] = serial + 1, index + 1
        order = self.outline.order.get(key, ())
        return (order[serial], order[serial]) if serial < len(order) else (serial, index)

    def add_loss(self, penalty: Tensor) -> None:
        keras.Layer.add_loss(self.model, penalty)  # A functional model refuses its own.

    def place(self, node: Node, activation: Nested, index: Any) -> Nested:
        """Puts `node` behind `activation`."""
        anchor, waiting = self.anchor if self.is_reachable else None, []
        if node.key == MODEL_OUTPUT and anchor is not None:
            # The model's output takes over the tokens, so that its gradient is known first.
            waiting, self.tokens = self.tokens, []
        pulling, route = self.pulling(node.key), self.route

        def pulled(saved: Nested, leaves: Tensors, gradients: Tensors) -> tuple[Tensors, Tensors]:
            with pulling(saved[1]) as pull:
                if pull is None:
                    return route.onward(node.key, gradients), []
                return node.pull(pull, saved[0], leaves, gradients), []

        saved, on_tangent = (index, self.saved_part), self.on_tangent(node.key)
        activation, token = node.attach(activation, anchor, waiting, saved, pulled, on_tangent)
        self.tokens += waiting if token is None else [token]
        return activation

    @property
    def saved_part(self) -> Part | None:
        part = self.phase.part
        return part if self.route.saves_part or part.counts is not None else None

    def pulling(self, key: Key | None) -> Callable[..., Any]:
        """For a node made now: gives the context of the pass whose hooks it runs, or of `None`."""
        return functools.partial(_pulling, self.route, key, interception.state().derivatives)

    def on_tangent(self, key: Key) -> Callable[[], None]:
        return functools.partial(self.route.passed_over, key)

    def forks(self) -> Callable[[Part, Tensor], "Recorder"]:
        """Makes recorders that go on from here, given their rows and anchor. It holds no tensor."""
        route, calls, owner = self.route, dict(self.calls), self.owner
        return lambda part, anchor: Recorder(route, part, None if owner else anchor, calls, owner)

    def absorb(self, fork: "Recorder") -> None:
        """Goes on from where a fork has got to."""
        self.calls = fork.calls
        if self.is_reachable:
            self.phase.ledger += fork.phase.ledger
        else:
            self.route.out_of_reach.update(key for key, _ in fork.phase.ledger.of("activation"))


def on_backward(value: Nested, function: Callable[[], None], key: Key = MODEL_OUTPUT) -> Nested:
    """`value`, whose backward pass calls `function`, unless it is that of `kx.grad` or `kx.vjp`."""
    derivatives = interception.state().derivatives

    def pulled(_: Nested, leaves: Tensors, gradients: Tensors) -> tuple[Tensors, Tensors]:
        if not any(derivative.is_pulling for derivative in derivatives):
            function()
        return gradients, []

    return Node(key, 0).attach(value, None, [], (), pulled, lambda: None)[0]


def _pulling(route: Route, key: Key | None, derivatives: Any, *saved: Any) -> Any:
    if any(derivative.is_pulling for derivative in derivatives) or route.is_idle:
        route.passed_over(key)
        return contextlib.nullcontext()
    return route.pulling(*saved)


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


def all_current() -> list[Recorder]:
    """The step's recorder and those of guests, as far as they are at work."""
    return [observer for observer in interception.observers() if isinstance(observer, Recorder)]


@contextlib.contextmanager
def standing_in(recorders: list[Recorder]) -> Iterator[None]:
    """Lets `recorders` observe in place of all others. With none, nothing changes."""
    with contextlib.ExitStack() as stack:
        for recorder in recorders:
            recorder.begin()
            stack.enter_context(recorder.route.pulled_by(None))
            stack.enter_context(recorder.route.following())
        if recorders:
            stack.enter_context(interception.standing_in(recorders))
        yield


def _reachable() -> Recorder | None:
    """The recorder at work, unless a tensor made now could not reach it."""
    recorder = current()
    return None if recorder is None or not recorder.is_reachable else recorder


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
