"""A forward pass: it runs `on_activation`, and leaves a node at each site that needs one.

Backends skip a derivative that has nothing trainable below it or no gradient above it. A hook has
to run all the same, so each node also takes the pass's *anchor*, a scalar that is always
differentiated, and gives a *token*, a scalar that is always seeded:

    activation --> [ node ] --> activation --> ... --> loss
        anchor --> [      ] --> token
"""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import keras
from keras import ops

from keras_extgrad import autodiff, backend
from keras_extgrad.backend.interface import Pullback
from keras_extgrad.compat import keras as private
from keras_extgrad.core import empty, interception, loss_scale, survey
from keras_extgrad.core.node import Node
from keras_extgrad.core.objective import Objective
from keras_extgrad.core.plan import Plan
from keras_extgrad.protocol import copies
from keras_extgrad.protocol.context import Phase
from keras_extgrad.protocol.hook import on_activation
from keras_extgrad.protocol.ledger import Ledger
from keras_extgrad.protocol.part import Part
from keras_extgrad.protocol.sites import MODEL_OUTPUT, Key
from keras_extgrad.values import state, structure, tensors
from keras_extgrad.values.types import Nested, Same, Tensor, Tensors

# For each site, its number of nodes so far, and of calls. A compiled loop has one node for many.
Calls = dict[Key, tuple[int, Any]]
# The index of one call of a site, and the first argument of its layer, if a hook may read that.
Call = tuple[Any, Nested]
# Takes the key of a gate and the gradients that arrive there, and gives those that go on.
AtGate = Callable[[Hashable, Tensors], Tensors]
# Takes a pass and `call(layer, *args, **kwargs)`, and gives what to run in place of that.
Around = Callable[["Forward", Callable[..., Nested]], Callable[..., Nested]]
# What a pass runs. It takes the pass and the inputs that are differentiated, if any. It gives the
# output, the objective, and why no backward pass can start from the loss.
Body = Callable[["Forward", Nested], tuple[Nested, Objective, Exception | None]]


class Forward(Phase, interception.Observer):
    """Observes a model for as long as it runs, and later leads its nodes to a backward pass.

    A stage or the body of a loop is observed by a *fork*, which has tokens and a ledger of its own.
    All nodes refer to the `root`, which lets go of its tensors when it ends: a compiled `record`
    and its `backward` are two graphs, and a tensor that held its own node would never be freed.

    Args:
        plan: The hooks and the mode.
        part: The rows.
        anchor: The anchor, or `None` if there is none.
        around: What to run in place of each call of a layer, if anything.
        root: The pass that this one is a fork of.
        calls: How often each site has been called so far.

    Attributes:
        backward: The `Backward` that is going through the nodes, or `None` in any other derivative.
        differentiated: The sites that a derivative has passed which the model took itself.
        out_of_reach: The watched sites whose activations only the backward pass can bring out.
        done: For some sites, how many of their hooks have run on the whole batch already.
    """

    degree = 0
    # Whether it is that of the body of a compiled loop.
    in_loop = False
    # Whether nodes keep the rows, as no one else does until the backward pass.
    saves_part = False
    backward: Any = None
    _around: Around | None
    _at_gate: AtGate | None = None
    _is_running = False

    def __init__(
        self,
        plan: Plan,
        part: Part,
        anchor: Tensor | None = None,
        *,
        around: Around | None = None,
        root: "Forward | None" = None,
        calls: Calls | None = None,
    ) -> None:
        super().__init__(part, plan.hookset.step, training=plan.training, recording=plan.recording)
        self.plan, self.anchor, self.calls, self._root = plan, anchor, dict(calls or {}), root
        self.tokens: Tensors = []
        if root is None:
            self.subject: Callable[[], Any] = weakref.ref(plan.hookset.model)
            self.differentiated: set[Key | None] = set()
            self.out_of_reach: set[Key] = set()
            self.done: dict[Key, int] = {}
        else:
            self.subject, self.owner, around = root.subject, root.owner, root._around
        self.model, self._around = self.subject(), around
        self.whole, self.surrounded = plan.whole, plan.surrounded
        self.ignored = plan.ignored if around is None else frozenset()

    @property
    def root(self) -> "Forward":
        return self._root or self

    @property
    def compiled_loss(self) -> Any:
        return private.given_loss(self.plan.model)

    def release(self) -> None:
        """Lets go of the tensors and the model."""
        self.part, self.ledger, self.tokens, self.calls = Part(), Ledger(), [], {}
        self.anchor = self.model = None

    # Observing

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """The context of this pass or its repeat, in which no derivative is the backward pass."""
        root = self.root
        outer = root.backward, root._at_gate, root._is_running
        root.backward, root._at_gate, root._is_running = None, None, True
        try:
            # An attachment follows its layers for as long as it lasts.
            with interception.followed(self.plan.followed if self.owner is None else ()):
                yield
        finally:
            root.backward, root._at_gate, root._is_running = outer

    @contextlib.contextmanager
    def observing(self) -> Iterator[None]:
        """`running`, as the observer of this thread's layers."""
        with interception.observed_by(self), self.running():
            yield

    def around(self, call: Callable[..., Nested]) -> Callable[..., Nested]:
        call = call if self._around is None else self._around(self, call)
        return interception.before_activation(call, self) if self.plan.has_preactivations else call

    def around_call(self, layer: keras.Layer, call: Callable[..., Nested]) -> Callable[..., Nested]:
        for hook, name in reversed(self.plan.call_hooks.get(("output", id(layer)), ())):
            call = hook.around_call(layer, call, self.context(hook, name))
        return call

    def wants(self, key: Key) -> bool:
        return key in self.plan.sites

    def meet(self, key: Key, activation: Nested) -> None:
        plan = self.plan
        is_open = key[1] in plan.unseen or key[0] == "tap"
        if is_open and plan.is_news(key) and not tensors.is_symbolic(activation):
            news = survey.of_site(plan.model, key, activation, in_control_flow=self.in_control_flow)
            self.plan = self.root.plan = plan.hookset.grow(news).but(**plan.mode)

    def visit(self, key: Key, activation: Nested, inputs: Nested = None) -> Nested:
        plan, paused = self.plan, interception.state().paused
        has_node = key in plan.nodes and (self.anchor is not None or self.owner is not None)
        has_node &= key in plan.watched or not paused
        is_reachable, root = self.is_reachable, self.root
        if not is_reachable and self.in_control_flow and (has_node or key in plan.activation_hooks):
            raise ValueError(
                "A hooked site is called inside compiled control flow, such as a loop or a "
                "conditional. Put the hook on the layer that holds the control flow."
            )
        activation, (serial, index) = tensors.read(activation), self.count(key)
        for hook, name in plan.activation_hooks.get(key, ()):
            activation = self._through(hook, name, activation, (index, inputs))
        if key in plan.watched and is_reachable:
            self.ledger.add("activation", (key, serial), self.kept(activation))
        elif key in plan.watched:
            root.out_of_reach.add(key)
        if not has_node:
            return activation
        node = Node(key, serial, is_paused=paused, hooks=slice(root.done.get(key), None))
        for hook, _ in plan.gradient_hooks.get(key, ()) if backend.values.writes_in_place else ():
            node.copies |= hook.keeps_activation
        return self.place(node, activation, (index, inputs if key in plan.keeps_inputs else None))

    def _through(self, hook: Any, name: str, activation: Nested, call: Call) -> Nested:
        """What the hook's `on_activation` makes of `activation`."""
        phase: Phase = self
        if not self.is_reachable:
            phase = Phase(self.part, self.step, training=self.training, recording=self.recording)
        ctx = phase.context(hook, name, activation, call[0], inputs=call[1])
        result, penalties = on_activation(hook, activation, ctx)
        if phase is not self and (penalties or phase.ledger.entries):
            raise ValueError(
                f"Hook '{hook.name}' logs, accumulates or adds a loss in `on_activation` at "
                f"'{name}', which is called inside a compiled loop or a derivative that no such "
                "value can leave. Do that in `on_gradient`, which has `ctx.activation`, or give a "
                "recurrent layer `unroll=True`."
            )
        for penalty in penalties:
            self.add_loss(penalty)
        return activation if result is None else structure.with_masks_of(result, activation)

    @property
    def is_reachable(self) -> bool:
        """Whether what is added to its ledger or tokens now gets to the end of the pass."""
        return not self.in_loop and backend.compiler.trace_identity() == self.trace

    def count(self, key: Key) -> tuple[int, Any]:
        """The serial number and the index of a call that is made now."""
        serial, index = self.calls.get(key, (0, 0))
        self.calls[key] = serial + 1, index + 1
        order = self.plan.hookset.outline.order.get(key, ())
        return (order[serial], order[serial]) if serial < len(order) else (serial, index)

    def add_loss(self, penalty: Tensor) -> None:
        keras.Layer.add_loss(self.model, penalty)  # A functional model refuses its own.

    def kept(self, activation: Same) -> Same:
        """A watched site's activation, as the caller is to get it."""
        return copies.own(activation if self.plan.create_graph else autodiff.detach(activation))

    def place(self, node: Node, activation: Nested, call: Call) -> Nested:
        """Puts `node` behind `activation`."""
        anchor, waiting = self.anchor if self.is_reachable else None, []
        if node.key == MODEL_OUTPUT and anchor is not None:
            # The model's output takes over the tokens, so that its gradient is known first.
            waiting, self.tokens = self.tokens, []
        root, derivatives = self.root, interception.state().derivatives

        def pulled(saved: Any, leaves: Tensors, gradients: Tensors) -> tuple[Tensors, Tensors]:
            with root._pulling(node.key, derivatives, saved[1]) as backward:
                if backward is None:
                    return root.onward(node.key, gradients), []
                return backward.pull(node, saved[0], leaves, gradients), []

        saved, on_tangent = (call, self.saved_part), functools.partial(root.on_tangent, node.key)
        activation, token = node.attach(activation, anchor, waiting, saved, pulled, on_tangent)
        self.tokens += waiting if token is None else [token]
        return activation

    @property
    def saved_part(self) -> Part | None:
        """The rows, if a node has to keep them for its hooks."""
        return self.part if self.root.saves_part or self.part.counts is not None else None

    # Forks

    def forks(self) -> Callable[[Part, Tensor | None], "Forward"]:
        """Makes passes that go on from here, given their rows and anchor. It holds no tensor."""
        root, calls = self.root, dict(self.calls)
        return lambda part, anchor: Forward(
            root.plan, part, None if root.owner else anchor, root=root, calls=calls
        )

    def absorb(self, fork: "Forward") -> None:
        """Goes on from where a fork has got to."""
        self.calls, self.plan = fork.calls, self.root.plan
        if self.is_reachable:
            self.ledger += fork.ledger
        else:
            self.root.out_of_reach.update(key for key, _ in fork.ledger.of("activation"))

    # Where the nodes lead. Only the root is asked, and attached hooks have their own answers.

    @contextlib.contextmanager
    def pulled_by(self, backward: Any, at_gate: AtGate | None) -> Iterator[None]:
        """The context of a backward pass. With `None` for that, no hook runs in it."""
        outer = self.backward, self._at_gate, self._is_running
        self.backward, self._at_gate, self._is_running = backward, at_gate, False
        try:
            yield
        finally:
            self.backward, self._at_gate, self._is_running = outer

    def pulling(self, key: Key | None) -> Callable[..., AbstractContextManager[Any]]:
        """For a node made now: gives the context of the pass whose hooks it runs, or of `None`."""
        return functools.partial(self.root._pulling, key, interception.state().derivatives)

    def _pulling(self, key: Key | None, derivatives: Any, *saved: Any) -> Any:
        if self.is_idle or (derivatives and any(one.is_pulling for one in derivatives)):
            self.passed_over(key)
            return contextlib.nullcontext()
        return self.backward_on(*saved)

    def backward_on(
        self, part: Part | None, scaling: dict[str, Any] | None = None
    ) -> AbstractContextManager[Any]:
        """The context in which a node runs its hooks, given what it has saved for that."""
        return contextlib.nullcontext(self.backward) if part is None else self.backward.on(part)

    @property
    def is_idle(self) -> bool:
        """Whether a derivative that comes through a node now is to leave its hooks alone."""
        return self.backward is None

    @property
    def is_checking(self) -> bool:
        """Whether a backward pass is running in which no hook runs, not even an attached one."""
        return self._at_gate is not None and (self.backward is None or not self.backward.runs_hooks)

    def at_gate(self, key: Hashable, gradients: Tensors) -> Tensors:
        return gradients if self._at_gate is None else self._at_gate(key, gradients)

    def passed_over(self, key: Key | None) -> None:
        """Notes that a derivative has gone through a node without its hooks."""
        if self._is_running:
            self.differentiated.add(key)

    on_tangent = passed_over

    def onward(self, key: Key, gradients: Tensors) -> Tensors:
        """What such a derivative goes on with, below the node at `key`."""
        return gradients

    def scaling(self, part: Part) -> dict[str, Any]:
        """What a backward pass over these rows has to know of the loss scale."""
        if self.plan.by_row:  # No step is going to follow that could lower a scale which overflows.
            return {"loss_scale": tensors.scalar(part.size)}
        return loss_scale.of(self.plan.optimizer) if self.plan.scales_loss else {}

    def rehearsal(self, part: Part) -> Any:
        """A backward pass like those to come, or `None` if that is an ordinary one."""


@dataclasses.dataclass(frozen=True)
class Recording:
    """The results of a forward pass. They can leave a compiled function.

    Attributes:
        forward: The pass, to which its nodes refer.
        part: Its rows.
        output: The model's output.
        objective: The loss and its terms.
        ledger: What the hooks left.
        updates: The assignments to variables, which are still to be made.
        no_loss: Why a backward pass cannot start from the loss, if it cannot.
        tokens: The number of tokens to seed.
        weights: The weights that it was differentiated for.
        layout: How the pullback's arguments and results nest.
        below: If the pass started from the results of micro-batches, what takes the gradients of
            those on through the model, and gives the weights' gradients.
    """

    forward: Forward
    part: Part
    output: Nested
    objective: Objective
    ledger: Ledger
    updates: state.Updates
    no_loss: Exception | None
    tokens: int = 0
    weights: tuple[keras.Variable, ...] = ()
    layout: autodiff.Layout | None = None
    below: Callable[[Any, AtGate | None, Tensors], Tensors] | None = None

    @property
    def activations(self) -> dict[str, Nested]:
        """Those of the watched sites, as far as they can leave the forward pass."""
        calls, missed = self.ledger.of("activation").items(), self.forward.out_of_reach
        return self.forward.plan.by_name({at: value for at, value in calls if at[0] not in missed})


def run(forward: Forward, body: Body) -> Recording:
    """Runs `body`, with nothing kept for a backward pass, and no variable changed."""
    part = forward.part
    (output, objective, _), held_back = _run(forward, body, (), ([], None, None))
    return Recording(forward, part, output, objective, *held_back)


def differentiate(
    forward: Forward, body: Body, inputs: Nested = None
) -> tuple[Pullback, Recording]:
    """`run`, ready for a backward pass to the weights and to `inputs`."""
    plan, part, model = forward.plan, forward.part, forward.model
    weights = tuple(model.trainable_weights)
    has_gate = plan.has_loss_code and plan.checks_loss(part)
    needs_anchor = plan.nodes or plan.participants or forward._around or has_gate
    anchor = ops.zeros((), "float32") if needs_anchor else None
    primals = backend.autodiff.sources(weights), inputs, anchor
    function = functools.partial(_run, forward, body, weights)
    with contextlib.nullcontext() if plan.training else backend.autodiff.in_inference_mode(model):
        linearized = autodiff.linearize(function, primals, nestable=plan.create_graph)
    (output, objective, tokens), held_back, pullback, layout = linearized
    ledger, updates, no_loss = held_back
    ends = len(tokens), weights, layout
    return pullback, Recording(forward, part, output, objective, ledger, updates, no_loss, *ends)


def _run(
    forward: Forward,
    body: Body,
    weights: tuple[keras.Variable, ...],
    primals: tuple[Tensors, Nested, Tensor | None],
) -> tuple[tuple[Nested, Objective, Tensors], tuple[Ledger, state.Updates, Any]]:
    (values, inputs, forward.anchor), plan, part = primals, forward.plan, forward.part
    for hook in plan.hooks if plan.recording and part.y is None else ():
        if hook.needs_labels and id(hook) not in plan.idle:
            raise ValueError(f"Hook '{hook.name}' needs labels, but `y` is None. Pass `y`.")
    try:
        with (
            backend.autodiff.scope(zip(weights, values, strict=True)) as scope,
            interception.observed_by(forward),
            forward.running(),
        ):
            output, objective, error = body(forward, inputs)
        ledger, updates, tokens = forward.ledger, scope.updates, forward.tokens
    finally:
        forward.release()
    if part.may_be_empty:
        ledger, updates = empty.ledger_of(part, ledger), empty.updates_of(part, updates)
    return (output, objective, tokens), (ledger, updates, error)
