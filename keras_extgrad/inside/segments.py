"""Runs a part of a model as one node of the backward pass: on a device, recomputed, or both."""

import operator
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
from keras import ops

from keras_extgrad import autodiff, backend
from keras_extgrad.compat import keras as private
from keras_extgrad.core import active, interception, logits, pending
from keras_extgrad.core.backward import Backward, token_seeds
from keras_extgrad.core.forward import Forward
from keras_extgrad.inside import recompute
from keras_extgrad.protocol.part import Part
from keras_extgrad.values import state, structure, tensors
from keras_extgrad.values.types import Nested, Same, Tensor, Tensors


@backend.compiler.plain
def run(
    owner: keras.Layer,
    function: Callable[[Any], Nested],
    inputs: Nested,
    *,
    device: str | None,
    recompute: bool,
    training: bool,
) -> Nested:
    """Returns `function(inputs)`, whose backward pass runs on `device` too.

    Args:
        owner: The layer being called.
        function: Its work.
        inputs: Nested tensors.
        device: Where both passes run, or `None` for wherever they would.
        recompute: Whether to keep only `inputs` and the state, and to run `function` again in the
            backward pass. That run changes no state and logs nothing.
        training: The mode of the layers.
    """
    with backend.devices.on(device):
        inputs = moved(inputs)
        is_node = recompute or (device is not None and not backend.devices.derivatives_follow)
        if is_node and _backward_may_follow(training):
            outputs = _as_node(owner, function, inputs, device, recompute)
        else:
            outputs = function(inputs)
    return outputs if device is None else moved(outputs)


def moved(value: Same) -> Same:
    """Nested tensors on the device in force, with their masks and their logits."""
    leaves, skeleton = structure.flatten(value)
    there = list(map(backend.values.here, leaves))
    if all(map(operator.is_, there, leaves)):
        return value
    behind, origins = logits.split(leaves)
    behind = list(map(backend.values.here, behind))
    logits.join(there, behind, origins)
    return structure.unflatten(skeleton, there)


def _as_node(
    owner: keras.Layer,
    function: Callable[[Nested], Nested],
    inputs: Nested,
    device: str | None,
    recompute: bool,
) -> Nested:
    leaves, skeleton = structure.flatten(inputs)
    segment = _Segment(owner, lambda flat: function(structure.unflatten(skeleton, flat)))
    outer = active.all_current()
    if any(one.in_loop for one in outer):
        if recompute:
            raise ValueError(
                f"'{owner.name}' is to be recomputed, which cannot be done in the compiled loop of "
                "a hooked cell. Recompute the recurrent layer instead, or give it `unroll=True`."
            )
        return function(inputs)
    started = (segment.recomputing if recompute else segment.keeping)(leaves, outer)
    if started is None:
        return function(inputs)
    pull = started.pull

    def backward(saved: Nested, gradients: Nested) -> Nested:
        with backend.devices.on(device):
            found = pull(saved, gradients)
        if backend.autodiff.pullbacks_nest:
            return found
        return autodiff.attach((saved, gradients), found, (), refuse)

    def refuse(*_: Any) -> None:
        raise ValueError(
            f"A second derivative was asked of stage '{owner.name}', which gives only the "
            "first on this backend. Recompute nothing under a gradient penalty."
        )

    state.commit(started.updates)
    results = active.attach(started.sources, started.results, started.saved, backward)
    outputs, behind, penalties = results
    logits.join(structure.flatten(outputs)[0], behind, segment.origins)
    for index in segment.unmasked:
        private.set_mask(leaves[index], None)
    for penalty in penalties:
        keras.Layer.add_loss(owner, penalty)  # A functional model refuses its own.
    return outputs


def devices(layers: list[keras.Layer]) -> list[str | None]:
    """The distinct devices of the stages among `layers`. `None` is that of one that names none."""
    return list(dict.fromkeys(layer.stage_device for layer in layers if is_stage(layer)))


def is_stage(layer: keras.Layer) -> bool:
    return hasattr(type(layer), "stage_device")


def _backward_may_follow(training: bool) -> bool:
    if (observer := interception.current()) is not None:
        return observer.recording
    return not private.symbolic() and backend.autodiff.may_differentiate(training)


def _checked(gradients: Same, message: str, fault: Tensor, step: Backward | None) -> Same:
    """`gradients`, after `fault` has been reported to the step or raised, or else made NaN."""
    if step is not None:
        step.ledger.add("fault", message, fault)
        return gradients
    if not backend.compiler.can_raise():  # Someone else's step, which XLA has compiled.
        return pending.scaled(gradients, ops.where(fault > 0, float("nan"), 1.0))
    with backend.compiler.asserting({message: fault}):
        return pending.scaled(gradients, 1.0) if backend.compiler.tracing() else gradients


class _Started(NamedTuple):
    """A segment after its forward pass. `pull(saved, gradients)` gives those of the `sources`."""

    sources: Nested
    results: Any
    updates: state.Updates
    saved: Nested
    pull: Callable[[Nested, Nested], Nested]


class _Segment:
    """One call of a function of flat tensors. It holds no tensor.

    `keeping` and `recomputing` start it. They return `None` if the function turns out to need a
    gradient for something that they cannot give one to, and then leave no trace.

    Attributes:
        origins: What made each output from its logits, if anything.
        unmasked: The inputs whose masks the function took away, as attention does.
    """

    def __init__(self, owner: keras.Layer, function: Callable[[Tensors], Nested]) -> None:
        self.owner, self.function = owner, function
        self.origins: dict[int, logits.Origin] = {}
        self.unmasked: list[int] = []

    def keeping(self, inputs: Tensors, outer: list[Forward]) -> _Started | None:
        weights = [weight for weight in self.owner.weights if weight.trainable]
        sources = inputs, list(map(backend.autodiff.source, weights))
        anchor = None if all(one.anchor is None for one in outer) else tensors.scalar(0.0)

        def forward(primals: Any) -> tuple[Nested, Nested]:
            inputs, values, anchor = primals
            inner = [one.forks()(one.part, anchor) for one in outer]
            targets, updates = self._forward(inputs, zip(weights, values, strict=True), inner)
            return targets, (updates, inner)

        ran, read = backend.autodiff.find_sources(lambda: autodiff.vjp(forward, (*sources, anchor)))
        known = structure.flatten(sources)[0] + list(map(private.stored_value, self.owner.weights))
        if not set(map(id, read)) <= set(map(id, known)):
            warnings.warn(
                f"Stage '{self.owner.name}' reads a tensor or a weight from outside, as through an "
                "attribute or a closure, so its backward pass runs on the default device. To keep "
                "that on the stage's device, pass the value as an argument.",
                stacklevel=2,
            )
            return None
        (results, tokens), (updates, inner), pullback = ran
        count = len(tokens)
        for one, fork in zip(outer, inner, strict=True):
            one.absorb(fork)

        def pull(_: Nested, gradients: Nested) -> Nested:
            return pullback((gradients, token_seeds(count)), keep=True)[:2]

        return _Started(sources, results, updates, (), pull)

    def recomputing(self, inputs: Tensors, outer: list[Forward]) -> _Started | None:
        forks, rows = [one.forks() for one in outer], [one.part for one in outer]
        now = interception.state()
        mode = {"paused": now.paused, "derivatives": now.derivatives, "repeating": True}

        def forked(rows: list[Part], anchor: Tensor | None = None) -> list[Forward]:
            return [fork(part, anchor) for fork, part in zip(forks, rows, strict=True)]

        inner = forked(rows)
        twice = recompute.Recomputation(f"Stage '{self.owner.name}'", self.owner)
        (results, _), updates, held = twice.first(lambda x: self._forward(x, (), inner), inputs)
        if not twice.is_possible:
            return None
        for one, fork in zip(outer, inner, strict=True):
            one.absorb(fork)
        weights = recompute.weights_in(held)
        sources = inputs, list(map(backend.autodiff.source, weights))
        trained = set(map(id, weights))
        steps = [one.root for one in outer if one.owner is None and not one.in_control_flow]

        def pull(saved: Any, gradients: Nested) -> Nested:
            inputs, held, rows, first = saved
            fixed = [pair for pair in held if id(pair[0]) not in trained]
            # Or a compiler would merge the two forward passes, or run this one early.
            inputs, fixed = autodiff.after((inputs, fixed), gradients)

            def forward(primals: Any) -> tuple[Nested, state.Updates]:
                values = zip(weights, primals[1], strict=True)
                return self._forward(primals[0], values, forked(rows, primals[2]))

            with twice.rewound([*held, *fixed]):
                values = list(map(backend.autodiff.source, weights))
                with twice.repeating(), interception.changed(**mode):
                    primals = inputs, values, tensors.scalar(0.0)
                    (again, tokens), _, pullback = autodiff.vjp(forward, primals)
                    fault = twice.differs(first, again)
                step = steps[0].backward if steps else None
                gradients = _checked(gradients, twice.refusal, fault, step)
                return pullback((gradients, token_seeds(len(tokens))))[:2]

        saved = inputs, held, rows, recompute.sketch(results)
        return _Started(sources, results, updates, saved, pull)

    def _forward(
        self, inputs: Tensors, values: Any, inner: list[Forward]
    ) -> tuple[tuple[Nested, Tensors], state.Updates]:
        """Returns the outputs with their logits and penalties, the tokens, and the assignments."""
        masked = [index for index, leaf in enumerate(inputs) if private.get_mask(leaf) is not None]
        with backend.autodiff.scope(values) as scope, active.standing_in(inner):
            outputs = self.function(inputs)
        private.forget_losses(inner[-1].model if inner else self.owner, scope.losses)
        self.unmasked = [index for index in masked if private.get_mask(inputs[index]) is None]
        behind, self.origins = logits.split(structure.flatten(outputs)[0])
        tokens = [token for one in inner for token in one.tokens]
        return ((outputs, behind, scope.losses), tokens), scope.updates
