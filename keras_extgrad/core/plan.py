"""What a pass is going to do, worked out once for all passes of its kind."""

import copy
import functools
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any, Protocol, TypedDict, Unpack

import keras

from keras_extgrad.compat import keras as private
from keras_extgrad.core import loss_scale, placing
from keras_extgrad.core.logs import Logs
from keras_extgrad.core.placing import Watched
from keras_extgrad.core.survey import Outline, Survey
from keras_extgrad.protocol.hook import (
    GradientHook,
    Participant,
    is_read_only,
    overrides,
    shapes_predictions,
)
from keras_extgrad.protocol.part import Part
from keras_extgrad.protocol.sites import MODEL_OUTPUT, SIDES, Key
from keras_extgrad.values.types import Nested, Tensor

# The hooks at each site in their order, each with its name for the site.
HooksBySite = dict[Key, list[tuple[GradientHook, str]]]


class Source(Protocol):
    """What a plan and its passes need of the `HookSet` that made it."""

    hooks: tuple[GradientHook, ...]
    outline: Outline
    warned: set[str]
    logs: Logs
    version: int
    step: Callable[[], Tensor]
    has_own_call: bool
    has_own_loss: bool

    @property
    def model(self) -> keras.Model: ...

    def call(self, x: Nested, training: bool) -> Nested: ...

    def grow(self, news: Survey) -> "Plan": ...


class Mode(TypedDict, total=False):
    """What sets one kind of pass apart from that of `fit`. `Plan` explains each."""

    training: bool
    recording: bool
    predicting: bool
    paused: bool
    by_hand: bool
    watched: Watched
    loss: Any
    create_graph: bool
    by_row: bool
    regularized: bool


class Plan:
    """Some hooks on one model, for one kind of pass. It never changes, and holds no tensor.

    A new plan is that of `fit`. `but` gives the others.

    Attributes:
        training: The mode of the layers.
        recording: Whether a backward pass may follow.
        predicting: Whether only the output is wanted, and no loss.
        paused: Whether the pass is under `kx.paused`, so that no hook sees a gradient.
        by_hand: Whether the backward pass may start anywhere, and has to reach the inputs.
        watched: The sites whose gradients a caller asks for.
        loss: What takes the place of the model's loss, if anything.
        create_graph: Whether the results of both passes can be differentiated.
        by_row: Whether the loss is the mean of those that the rows would have on their own.
        regularized: Whether the weights' regularisers count in the loss.
        layers: The model's layers, at any depth.
        places: The sites of each hook, by its `id`.
        participants: The hooks and layers that take part in the update.
        confirming: Those with `confirm_update`.
        updating: Those with `on_update`.
        strict: The first hook with `strict_examples`, if any.
        activation_hooks: The hooks that see the activation at each site.
        gradient_hooks: Those that see the gradient.
        call_hooks: Those that run around the call of the site's layer, if a backward pass follows.
        idle: The `id` of each hook that is paused.
        unmatched: The errors to raise if a partial survey has shown all that there is.
        unseen: The `id` of each layer whose output no survey and no pass has reached.
        nodes: The sites that get a node.
        sites: Those, and the sites at which a hook acts in the forward pass.
        keeps_inputs: The sites whose nodes keep their layer's first argument, for `ctx.inputs`.
        surrounded: The `id` of each layer that has `call_hooks`.
        has_preactivations: Whether any site lies ahead of a fused activation function.
        ignored: The `id` of each layer that is known to be no site.
        followed: The layers whose `call` is a site even if other code goes to it directly.
        whole: The wrapped model, if its output is the model's.
        whole_batch: False if each micro-batch and replica is a batch of its own.
        scales_loss: Whether the optimizer has a loss scale.
        has_loss_code: Whether the loss has code of a user's.
        findings: What trials have found out about the model. All modes share them.
    """

    training = recording = regularized = True
    predicting = paused = by_hand = create_graph = by_row = False
    loss: Any = None

    def __init__(self, hookset: Source, survey: Survey | None) -> None:
        self.hookset, self.hooks = hookset, hookset.hooks
        self.layers = private.sublayers(self.model, recursive=True)
        self.participants = [p for p in (*self.hooks, *self.layers) if isinstance(p, Participant)]
        self.confirming = [p for p in self.participants if overrides(p, "confirm_update")]
        self.updating = [p for p in self.participants if overrides(p, "on_update")]
        self.strict = next((hook for hook in self.hooks if hook.strict_examples), None)
        self.unmatched: list[str] = []
        self.places = {
            id(h): placing.places(h, survey, self.unmatched) for h in self.hooks if survey
        }
        self.activation_hooks = self._by_site(self._having("on_activation"))
        self.gradient_hooks = self._by_site(filter(placing.sees_gradients, self.hooks))
        self.call_hooks = self._by_site(self._having("around_call"))
        self.combiners = self._having("on_loss_gradients")
        self.example_hooks = self._having("on_example_norms")
        self.weight_hooks = self._having("on_weight_gradients")
        self.supplied = any(hook.supplies_gradient for hook in self.hooks)
        self.idle, self.watched = frozenset[int](), Watched()
        self.known = {*survey.activations, *survey.outline.in_control_flow} if survey else set()
        self._by_id = {id(layer): layer for layer in self.layers} if survey and self.hooks else {}
        self.unseen = {key for key in self._by_id if ("output", key) not in self.known}
        self._check_no_stored_calls()
        self._start_anew()

    def renewed(self) -> "Plan":
        """The same sites, after the model's loss, its optimizer or another setting has changed."""
        plan = copy.copy(self)
        plan._start_anew()
        return plan

    def _start_anew(self) -> None:
        self.findings: dict[Any, Any] = {}
        self.mode: Mode = {}
        self._base, self._modes = self, dict[Any, Plan]()
        # A loss function may be new in each call, and hold that call's tensors.
        self._with_functions = weakref.WeakValueDictionary[Any, Plan]()
        self._choose_parts()

    def but(self, **changes: Unpack[Mode]) -> "Plan":
        """The plan for another kind of pass. A compiler can tell kinds apart by their plans."""
        given: Any = self.mode | changes
        mode = {name: value for name, value in given.items() if value != getattr(self._base, name)}
        if not mode:
            return self._base
        is_function = callable(loss := mode.get("loss"))
        hashable = {"loss": id(loss) if is_function else loss, "watched": repr(mode.get("watched"))}
        known = self._with_functions if is_function else self._modes
        if (plan := known.get(key := frozenset((mode | hashable).items()))) is None:
            plan = copy.copy(self._base)
            vars(plan).update(mode, mode=mode)
            plan._choose_parts()
            known[key] = plan
        return plan

    def plain(self, **changes: Unpack[Mode]) -> "Plan":
        """`but`, from the plan of `fit` that is paused if this one is."""
        return self._base.but(**{"paused": self.paused, **changes})  # type: ignore[arg-type]

    def _choose_parts(self) -> None:
        model, hookset = self.model, self.hookset
        seeing = list(filter(placing.sees_gradients, self.hooks))
        if self.paused:
            self.idle = frozenset(map(id, (*seeing, *self.example_hooks)))
            self.idle -= set(map(id, self.weight_hooks))
            self.gradient_hooks, self.combiners, self.example_hooks, seeing = {}, [], [], []
            self.supplied = False
        if self.paused or self.predicting:
            self.activation_hooks = self._by_site(filter(shapes_predictions, self.hooks))
        reads_output = any(
            not is_read_only(hook.on_gradient) or overrides(hook, "on_loss_gradients")
            for hook in seeing
        )
        nodes = {*self.gradient_hooks, *self.watched, *[MODEL_OUTPUT] * reads_output}
        self.nodes = nodes if self.recording else set()
        self.call_hooks = self.call_hooks if self.recording else {}
        self.sites = self.nodes | self.activation_hooks.keys() | self.call_hooks.keys()
        self.keeps_inputs = {
            key
            for key, hooks in self.gradient_hooks.items()
            if not all(is_read_only(hook.on_gradient) for hook, _ in hooks)
        }
        self.surrounded: frozenset[Any] = frozenset(number for _, number in self.call_hooks)
        self.has_preactivations = any(side == "preactivation" for side, _ in self.sites)
        self.whole = None if hookset.has_own_call else model.wrapped
        self.followed = [self._by_id[n] for n in {n for _, n in self.sites} if n in self._by_id]
        if MODEL_OUTPUT in self.sites and hookset.has_own_loss and self.whole is not None:
            self.followed.append(self.whole)  # `compute_loss` may call it again.
        needed = self.unseen | {number for _, number in self.sites}
        needed |= {id(self.whole)} if MODEL_OUTPUT in self.sites else set()
        self.ignored = frozenset(map(id, self.layers)) - needed
        self.whole_batch = getattr(model, "whole_batch", True) and not self.by_row
        self.scales_loss = loss_scale.scales(self.optimizer)
        losses = keras.tree.flatten(private.given_loss(model) if self.loss is None else self.loss)
        code = [getattr(loss, "fn", loss) for loss in losses if callable(loss)]
        has_own_loss = self.loss is None and hookset.has_own_loss
        self.has_loss_code = has_own_loss or not all(map(private.is_stock, code))

    @property
    def model(self) -> keras.Model:
        return self.hookset.model

    @property
    def optimizer(self) -> keras.Optimizer | None:
        return getattr(self.model, "optimizer", None)

    @functools.cached_property
    def runs_only_keras(self) -> bool:
        """True if the model has no code of a user's, which might have a derivative of its own."""
        if self.hookset.has_own_call or self.hookset.has_own_loss:
            return False
        if self.activation_hooks or self.call_hooks:
            return False
        code: list[object] = []
        for layer in self.layers:
            graph = private.functional(layer)
            code += [layer, *(() if graph is None else graph.operations)]
            functions = ("activation", "function", "activity_regularizer")
            code += [v for k, v in vars(layer).items() if k.endswith(functions) and v]
        return all(map(private.is_stock, code))

    def checks_loss(self, part: Part) -> bool:
        """True if the loss has code of a user's, and is scaled or split: see `upstream.py`."""
        is_one_row = isinstance(part.size, int) and part.size == 1
        is_weighed = part.is_split or (self.by_row and not is_one_row)
        return self.has_loss_code and bool(is_weighed or self.combiners or self.scales_loss)

    def checks_added(self, part: Part) -> bool:
        """The same for `add_loss` values, whose check goes on through the layers below.

        A layer with a server would take that pass for a step.
        """
        if (part.is_whole and not self.by_row) or self.runs_only_keras:
            return False
        return all(isinstance(one, GradientHook) for one in self.confirming)

    def is_news(self, key: Key) -> bool:
        """Whether a pass has reached a site of the model of which the plan knows nothing."""
        is_ours = key[0] == "tap" or key[1] in self._by_id
        return is_ours and bool(self._by_id) and key not in self.known

    def check_matched(self) -> None:
        """Raises for a name that no call so far has matched."""
        if self.unmatched:
            raise ValueError(self.unmatched[0])

    def weights_seen_by(self, hook: GradientHook) -> set[int]:
        """The `id` of each weight of the layers in the hook's `at`."""
        layers = [place.layer for place in self.places[id(hook)].values()]
        return {id(w) for layer in layers if layer is not None for w in layer.weights}

    def by_name(self, calls: dict[tuple[Key, int], Nested]) -> dict[str, Nested]:
        """Takes a value for each call of watched sites, and gives a tuple for several."""
        found = {}
        for key, names in self.watched.items():
            own = tuple(calls[place] for place in sorted(p for p in calls if p[0] == key))
            is_once = len(own) == 1 and key not in self.hookset.outline.in_cells
            found.update(dict.fromkeys(names, own[0] if is_once else own) if own else {})
        return found

    def _having(self, method: str) -> list[GradientHook]:
        return [hook for hook in self.hooks if overrides(hook, method)]

    def _by_site(self, hooks: Iterable[GradientHook]) -> HooksBySite:
        table = HooksBySite()
        for hook in hooks:
            for key, place in self.places[id(hook)].items():
                table.setdefault(key, []).append((hook, place.name))
        return table

    def _check_no_stored_calls(self) -> None:
        """A method that was looked up before the hooks came leads past them."""
        hooked = self.activation_hooks | self.gradient_hooks | self.call_hooks
        for holder in (self.model, *self.layers) if hooked else ():
            for name, value in vars(holder).items():
                is_call = isinstance(value, types.MethodType) and value.__name__ == "call"
                if not is_call or (layer := value.__self__) is holder:
                    continue
                for hook, site in (h for side in SIDES for h in hooked.get((side, id(layer)), [])):
                    raise ValueError(
                        f"Hook '{hook.name}' is at '{site}', but `{name}` of '{holder.name}' holds "
                        "that layer's `call`, which goes past the hook. Store the layer itself."
                    )
