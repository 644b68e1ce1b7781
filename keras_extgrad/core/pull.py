"""Where the nodes of a forward pass lead, and what runs the hooks when they are pulled."""

import contextlib
import copy
import operator
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import keras

from keras_extgrad import autodiff, backend
from keras_extgrad.backend import errors
from keras_extgrad.compat import keras as private
from keras_extgrad.core import interception, loss_scale
from keras_extgrad.core.node import Node, Shown
from keras_extgrad.core.plan import Plan, Watched
from keras_extgrad.protocol import copies
from keras_extgrad.protocol.context import Context, Phase
from keras_extgrad.protocol.hook import GradientHook, lend, overrides
from keras_extgrad.protocol.ledger import Ledger, only_if
from keras_extgrad.protocol.part import Part
from keras_extgrad.protocol.sites import MODEL_OUTPUT, Key
from keras_extgrad.values.types import Nested, Tensor, Tensors

# Takes the key of a gate and the gradients that arrive there, and gives those that go on.
AtGate = Callable[[Hashable, Tensors], Tensors]


class Route:
    """What a forward pass's derivatives refer to. It holds no tensor of that pass.

    Attributes:
        watched: The sites whose gradients a caller asks for.
        by_hand: Whether the backward pass may start anywhere, and has to reach the inputs.
        loss: What takes the place of the model's loss, if anything.
        create_graph: Whether the results of both passes can be differentiated.
        by_row: Whether the loss is the mean of those that the rows would have on their own.
        nodes: The sites that get a node.
        out_of_reach: The watched ones whose activations only the backward pass can bring out.
        differentiated: Those that a derivative has passed which the model took itself.
        done: For some sites, how many of their hooks have run on the whole batch already.
    """

    # Whether nodes keep the rows, as no one else does until they are pulled.
    saves_part = False

    # Whether the weights' regularisers count in the loss.
    has_weight_penalties = True

    # Whether `around` leaves nodes of its own.
    needs_anchor = False

    def __init__(
        self,
        plan: Plan,
        *,
        training: bool,
        recording: bool = True,
        by_hand: bool = False,
        watched: Watched | None = None,
        loss: Any = None,
        create_graph: bool = False,
        by_row: bool = False,
    ) -> None:
        self.training, self.recording = training, recording
        self.by_hand, self.watched = by_hand, watched or {}
        self.loss, self.create_graph, self.by_row = loss, create_graph, by_row
        self.adopt(plan)
        self.differentiated: set[Key | None] = set()
        self.out_of_reach: set[Key] = set()
        self.done: dict[Key, int] = {}
        self._pull: Pull | None = None
        self._at_gate: AtGate | None = None
        self._is_running = False

    def adopt(self, plan: Plan) -> None:
        """Goes on with `plan`, which may know of more sites than the last one."""
        at_output = [MODEL_OUTPUT] if plan.output_is_read else []
        self.plan = plan
        self.nodes = {*plan.backward, *self.watched, *at_output} if self.recording else set()

    @property
    def whole(self) -> keras.Layer | None:
        """The wrapped model, if its output is the model's."""
        return None if self.plan.network.has_own_call else self.plan.model.wrapped

    def following(self) -> AbstractContextManager[Any]:
        """A context in which the sites are reached by direct calls of `call` too."""
        keys = self.nodes | self.plan.forward.keys()
        is_called_again = MODEL_OUTPUT in keys and self.plan.network.has_own_loss
        whole = [self.whole] if is_called_again and self.whole is not None else []
        return interception.followed(self.plan.layers_at(keys) + whole)

    @property
    def model(self) -> keras.Layer:
        """What the forward pass is a call of."""
        return self.plan.model

    def around(self, recorder: Any, call: Callable[..., Nested]) -> Callable[..., Nested]:
        """What `recorder` runs in place of `call(layer, *args, **kwargs)`."""
        return call

    def pull(self) -> "Pull | None":
        """The step's backward pass. It is `None` in any other derivative."""
        return self._pull

    @property
    def is_idle(self) -> bool:
        """Whether a derivative that comes through a node now is to leave its hooks alone."""
        return self._pull is None

    def pulling(
        self, part: Part | None, scaling: dict[str, Any] | None = None
    ) -> "AbstractContextManager[Pull | None]":
        """The context in which a node runs its hooks, given what it has saved for that."""
        if part is None or self._pull is None:
            return contextlib.nullcontext(self._pull)
        return self._pull.on(part)

    def rehearsal(self, part: Part) -> "Pull":
        """A backward pass like those to come, whose results go nowhere."""
        return Pull(self, part, **self.scaling(part))

    def scaling(self, part: Part) -> dict[str, Any]:
        """What a backward pass over these rows has to know of the loss scale."""
        if self.by_row:  # No step is going to follow that could lower a scale which overflows.
            return {"loss_scale": backend.values.scalar(part.size)}
        return loss_scale.of(self.plan.optimizer)

    def checks_loss(self, part: Part) -> bool:
        """True if the loss has code of a user's, and is scaled or split: see `upstream.py`."""
        is_one_row = isinstance(part.size, int) and part.size == 1
        plan, is_weighed = self.plan, part.is_split or (self.by_row and not is_one_row)
        if not (is_weighed or plan.combiners or loss_scale.scales(plan.optimizer)):
            return False
        if self.loss is None and plan.network.has_own_loss:
            return True
        losses = getattr(plan.model, "loss", None) if self.loss is None else self.loss
        code = [getattr(loss, "fn", loss) for loss in keras.tree.flatten(losses) if callable(loss)]
        return not all(map(private.is_stock, code))

    def checks_added(self, part: Part) -> bool:
        """The same for `add_loss` values, whose check goes on through the layers below.

        A layer with a server would take that pass for a step.
        """
        if (part.is_whole and not self.by_row) or self.plan.runs_only_keras:
            return False
        return not any(overrides(layer, "confirm_update") for layer in self.plan.layers)

    @property
    def is_checking(self) -> bool:
        """Whether a pass is running in which no hook is to run, not even an attached one."""
        return self._at_gate is not None and (self._pull is None or not self._pull.runs_hooks)

    def at_gate(self, key: Hashable, gradients: Tensors) -> Tensors:
        return gradients if self._at_gate is None else self._at_gate(key, gradients)

    def kept(self, activation: Nested) -> Nested:
        """A watched site's activation, as the caller is to get it."""
        return copies.own(activation if self.create_graph else autodiff.detach(activation))

    def by_name(self, calls: dict[tuple[Key, int], Nested]) -> dict[str, Nested]:
        """Takes a value for each call of watched sites, and gives a tuple for several."""
        found = {}
        for key, names in self.watched.items():
            own = tuple(calls[place] for place in sorted(p for p in calls if p[0] == key))
            is_once = len(own) == 1 and key not in self.plan.network.outline.in_cells
            found.update(dict.fromkeys(names, own[0] if is_once else own) if own else {})
        return found

    def passed_over(self, key: Key | None) -> None:
        """Notes that a derivative has gone through a node without its hooks."""
        if self._is_running:
            self.differentiated.add(key)

    def onward(self, key: Key, gradients: Tensors) -> Tensors:
        """What such a derivative goes on with, below the node at `key`."""
        return gradients

    @contextlib.contextmanager
    def pulled_by(self, pull: "Pull | None", at_gate: AtGate | None = None) -> Iterator[None]:
        """The context of a backward pass, or with neither, of the forward pass or its repeat."""
        outer = self._pull, self._at_gate, self._is_running
        self._pull, self._at_gate, self._is_running = pull, at_gate, at_gate is None
        try:
            yield
        finally:
            self._pull, self._at_gate, self._is_running = outer


class Pull(Phase):
    """One backward pass, as hooks and nodes see it.

    Attributes:
        from_loss: Whether it starts at the loss, and not at a given output gradient.
        single: Whether it is that of one loss among several. Hooks that it misses are left out.
        in_loop: Whether it is the part of one that runs inside a compiled loop.
        counts: Whether its logs and totals are those of the step.
        runs_hooks: Whether any hook runs in it.
        has_changed: Whether a hook may have changed a gradient so far.
    """

    from_loss = counts = runs_hooks = True
    single = in_loop = has_changed = False

    def __init__(self, route: Route, part: Part, **scaling: Any) -> None:
        super().__init__(part, route.plan.network.step, training=route.training, **scaling)
        self.route = route

    def seed(self, loss: Tensor) -> Tensor:
        """The backend's gradient of `loss` with respect to itself."""
        return loss_scale.rescale(backend.values.ones_like(loss), self.loss_scale, loss)

    @contextlib.contextmanager
    def on(self, part: Part) -> Iterator["Pull"]:
        """A context in which its hooks see other rows than the pass started from."""
        outer, self.part = self.part, part
        try:
            yield self
        finally:
            self.part = outer

    def for_loop(self) -> "Pull":
        """This pass inside a compiled loop, from which its ledger has to be carried out."""
        self.has_changed = True
        inner = copy.copy(self)
        inner.ledger, inner.output_gradient, inner.in_loop = Ledger(), None, True
        inner.losses = None
        return inner

    def through_hooks(self, node: Node, shown: Shown) -> Tensors:
        """What the hooks make of `shown.gradients`."""
        route, flat = self.route, shown.gradients
        if self.skips_overflow:
            self.check_finite(flat, "")
        for hook, name in (
            () if node.is_paused else route.plan.backward.get(node.key, [])[node.hooks]
        ):
            if node.key == MODEL_OUTPUT:
                self.output_gradient = node.nest(flat)
            views = {"output": shown.output, "pull_back": shown.pull_back}
            ctx = self.context(hook, name, shown.activation, shown.call_index, **views)
            ctx.arrived = shown.reached or flat is not shown.gradients
            before, self.missed = flat, None
            try:
                flat = self._through(hook, node, flat, shown.reached, ctx)
            except Exception as error:
                if isinstance(error, errors.Overwritten):
                    raise ValueError(f"Hook '{hook.name}' failed at '{name}'. {error}") from error
                if hook.spec is not None and name in hook.spec.late_sites:
                    raise ValueError(
                        f"Hook '{hook.name}' failed at '{name}', which no pass had reached when "
                        "the hook was built. Start with a batch that reaches all of its sites."
                    ) from error
                if self.missed and (way_out := self._way_out(self.missed)):
                    raise ValueError(
                        f"Hook '{hook.name}' failed at '{name}' after it read `ctx.{self.missed}`, "
                        f"which is None {way_out}"
                    ) from error
                raise
            if flat is not before:
                self.has_changed = True
                if self.part.counts is not None:
                    flat = only_if(self.part.counts, "total", flat)
                if node.key in route.differentiated:
                    warn_of_bypass(route.plan, hook, name)
        if node.key == MODEL_OUTPUT:
            self.output_gradient = node.nest(flat)
        if node.key in route.watched:
            self.ledger.add("gradient", (node.key, node.serial), node.nest(flat))
            if (
                self.in_loop
                or node.key in route.out_of_reach
                or shown.activation is not shown.output
            ):
                self.ledger.add("activation", (node.key, node.serial), route.kept(shown.activation))
        return flat

    def _through(
        self, hook: GradientHook, node: Node, flat: Tensors, reached: bool, ctx: Context
    ) -> Tensors:
        if self.single and not reached:
            return flat
        return replace(node, flat, lend(hook.on_gradient, node.nest(flat), ctx), ctx)

    def _way_out(self, missed: str) -> str | None:
        if self.in_loop and missed in ("output_gradient", "losses"):
            return "inside a compiled loop. Give the recurrent layer `unroll=True`."
        return None


def warn_of_bypass(plan: Plan, hook: GradientHook, name: str) -> None:
    if name not in plan.network.warned:
        plan.network.warned.add(name)
        warnings.warn(
            f"Hook '{hook.name}' changes the gradient at '{name}', and the model or its loss "
            "also takes a derivative through that site. The loss reaches the layers below by "
            "way of that derivative too, as by a skip connection, where no hook acts. To "
            "freeze those layers, set `trainable=False`.",
            stacklevel=2,
        )


def replace(node: Node, flat: Tensors, result: Nested, ctx: Context) -> Tensors:
    """`flat` with the tensors that a hook returned, or `flat` itself if it returned no new one."""
    if result is None:
        return flat
    new = node.unnest(ctx.conform(result, node.nest(flat), "The gradient"))
    new = [old if leaf is None else leaf for leaf, old in zip(new, flat, strict=True)]
    return flat if all(map(operator.is_, new, flat)) else new
