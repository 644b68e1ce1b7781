"""Runs a part of a model as one node of the backward pass."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import keras

from keras_extgrad import autodiff, backend, private
from keras_extgrad.protocol.ledger import Ledger
from keras_extgrad.step import interception, logits, passes
from keras_extgrad.step.gradients import add
from keras_extgrad.values import state, structure

Values = list[tuple[keras.Variable, Any]]
_Started = tuple[Any, Any, state.Updates, Any, Callable[..., Any]]


@backend.plain
def run(
    owner: keras.Layer,
    function: Callable[[Any], Any],
    inputs: Any,
    *,
    device: str | None,
    recompute: bool,
    training: bool,
) -> Any:
    """Returns `function(inputs)`, whose backward pass runs on `device` too.

    Args:
        owner: The layer being called. It holds every variable that `function` uses.
        function: Must not take tensors from a closure.
        inputs: Nested tensors.
        device: Where both passes run, or `None` for wherever they would.
        recompute: Whether to keep only `inputs` and the random state, and to run `function`
            again in the backward pass. That run changes no state and logs nothing.
        training: The mode of the layers.
    """
    with backend.device(device):
        if (device is None and not recompute) or not _backward_may_follow(training):
            return function(inputs)
        leaves, skeleton = structure.flatten(inputs)
        segment = _Segment(owner, lambda flat: function(structure.unflatten(skeleton, flat)))
        start = segment.recomputing if recompute else segment.keeping
        sources, results, updates, saved, pull = start(leaves)

        def backward(saved: Any, gradients: Any) -> Any:
            with backend.device(device):
                found = pull(saved, gradients)
            if backend.PULLBACKS_NEST:
                return found
            return autodiff.attach((saved, gradients), found, (), refuse)

        def refuse(*_: Any) -> None:
            raise ValueError(
                f"A second derivative was asked of stage '{owner.name}', which gives only the "
                "first on this backend. Leave out `recompute` under a gradient penalty."
            )

        state.commit(updates)
        outputs, behind, penalties = passes.attach(sources, results, saved, backward)
    logits.join(outputs, behind, segment.squashes)
    for index in segment.unmasked:
        private.set_mask(leaves[index], None)
    for penalty in penalties:
        owner.add_loss(penalty)
    return outputs


def _backward_may_follow(training: bool) -> bool:
    if (observer := interception.current()) is not None:
        return observer.recording
    return not private.symbolic() and (training or backend.may_differentiate())


class _Segment:
    """One call of a function of flat tensors. It holds no tensor.

    `keeping` and `recomputing` run it, and return its sources, its results, its assignments, the
    tensors to save, and the function that makes the gradients of the sources from those.

    Attributes:
        squashes: What made each output from its logits, if anything.
        unmasked: The inputs whose masks the function took away, as attention does.
    """

    def __init__(self, owner: keras.Layer, function: Callable[[list[Any]], Any]) -> None:
        self.owner, self.function, self.active = owner, function, passes.current()
        self.weights = owner.trainable_weights
        self.squashes: list[Any] = []
        self.unmasked: list[int] = []

    def _forward(self, primals: Any, fixed: Values) -> tuple[Any, Any]:
        active, (inputs, values, anchor) = self.active, primals
        running: Any = contextlib.nullcontext([]) if active is None else active.running(anchor)
        masked = [index for index, leaf in enumerate(inputs) if private.get_mask(leaf) is not None]
        scope = backend.Scope([*fixed, *zip(self.weights, values, strict=True)])
        with scope, running as tokens:
            outputs = self.function(inputs)
        private.forget_losses(self.owner, scope.losses)
        self.unmasked = [index for index in masked if private.get_mask(inputs[index]) is None]
        behind, self.squashes = logits.split(outputs)
        return ((outputs, behind, scope.losses), tokens), (scope.updates, len(tokens))

    def keeping(self, inputs: list[Any]) -> _Started:
        sources = inputs, [state.current(weight) for weight in self.weights]
        anchor = None if self.active is None or self.active.anchor is None else backend.scalar(0.0)
        (results, _), (updates, tokens), pullback = autodiff.vjp(
            lambda primals: self._forward(primals, []), (*sources, anchor)
        )

        def pull(_: Any, gradients: Any) -> Any:
            return pullback((gradients, passes.seed_tokens(tokens)), keep=True)[:2]

        return sources, results, updates, (), pull

    def recomputing(self, inputs: list[Any]) -> _Started:
        active, variables = self.active, self._other_variables()
        calls = None if active is None else active.calls.copy()
        same_randomness, same_context = backend.random_state(), private.same_call_context()
        # A layer around a module of the backend's own reads these past every scope.
        stored = [private.stored_value(weight) for weight in self.weights]
        stored = [
            v if v is state.current(w) else None for v, w in zip(stored, self.weights, strict=True)
        ]
        sources = inputs, [value for _, value in snapshot(self.weights, {})]
        with pinned(variables), backend.repeatable(f"Stage '{self.owner.name}'"):
            (results, _), (updates, _) = autodiff.constant(
                lambda *sources: self._forward((*sources, None), []), *sources
            )
            held = snapshot(variables, updates)

        def pull(saved: Any, gradients: Any) -> Any:
            # Or a compiler would merge the two forward passes, or run this one early.
            values, (inputs, fixed) = saved[0], after(saved[1:], gradients)
            direct = [None if v is value else v for v, value in zip(stored, values, strict=True)]
            with _repeating(active, calls), same_randomness(), same_context():
                _, (_, tokens), pullback = autodiff.vjp(
                    lambda primals: self._forward(primals[:3], fixed),
                    (inputs, values, backend.scalar(0.0), direct),
                )
            of_inputs, of_values, _, of_direct = pullback((gradients, passes.seed_tokens(tokens)))
            return of_inputs, list(map(add, of_values, of_direct))

        return sources, results, updates, (sources[1], inputs, held), pull

    def _other_variables(self) -> list[keras.Variable]:
        """What the function may read besides the weights that train."""
        trained = set(map(id, self.weights))
        hooks = [] if self.active is None else self.active.plan.having("on_activation")
        return [v for part in (self.owner, *hooks) for v in part.variables if id(v) not in trained]


def after(values: Any, earlier: Any) -> Any:
    """Nested `values`, from which nothing is computed until the tensors of `earlier` are ready."""
    leaves, skeleton = structure.flatten(values)
    return structure.unflatten(skeleton, backend.after(leaves, structure.flatten(earlier)[0]))


def devices(model: keras.Layer) -> list[str | None]:
    """The distinct devices of a model's stages. `None` is that of a stage that names none."""
    stages = [part for part in private.sublayers(model, recursive=True) if _is_stage(part)]
    return list(dict.fromkeys(stage.stage_device for stage in stages))


def _is_stage(layer: keras.Layer) -> bool:
    return hasattr(type(layer), "stage_device")


def pinned(variables: list[keras.Variable]) -> state.Scope:
    """A scope in which a forward pass and its `snapshot` share one reading of each variable.

    A reading that only the recomputation used would race with the optimizer: TensorFlow's graph
    optimiser can lose the edge that puts it before the update.
    """
    return state.Scope(snapshot(variables, {}))


def snapshot(
    variables: list[keras.Variable], updates: state.Updates, *, copy: bool = False
) -> Values:
    """The values that a forward pass saw, before its `updates` are committed.

    Those may also name a variable of no layer, such as Keras's global random state.
    """
    found = {id(variable): variable for variable in variables}
    found.update({key: variable for key, (variable, _) in updates.items()})
    values = {key: state.current(variable) for key, variable in found.items()}
    copied = found if copy else updates
    return [
        (v, backend.hold(v.value if values[key] is None else values[key], copy=key in copied))
        for key, v in found.items()
    ]


@contextlib.contextmanager
def _repeating(active: passes.Pass | None, calls: Any) -> Iterator[None]:
    """Winds the pass back to where the segment began, and drops what hooks log a second time."""
    if active is None:
        yield
        return
    before = active.calls, active.frame.ledger
    active.calls, active.frame.ledger = calls.copy(), Ledger()
    try:
        yield
    finally:
        active.calls, active.frame.ledger = before
