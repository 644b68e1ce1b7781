"""One pass through a model: hooks see activations on the way up, and gradients on the way down.

A hooked site is an identity whose derivative runs the hooks, so one backward pass serves them
all. Backends skip a derivative that has nothing trainable below it or no gradient above it. To
prevent that, each such node also takes the pass's *anchor*, a scalar that is always
differentiated, and gives a *token*, a scalar that is always seeded.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import keras

from keras_extgrad import autodiff, backend, private
from keras_extgrad.protocol import copies
from keras_extgrad.protocol.context import Context, Frame
from keras_extgrad.protocol.hook import Participant
from keras_extgrad.protocol.sites import MODEL_OUTPUT, Key
from keras_extgrad.step import interception
from keras_extgrad.step.node import Node
from keras_extgrad.step.plan import Plan
from keras_extgrad.step.sweep import Sweep
from keras_extgrad.values import structure


class Pass(interception.Observer):
    def __init__(
        self, plan: Plan, frame: Frame, watched: dict[Key, list[str]] | None = None
    ) -> None:
        super().__init__(plan.model)
        self.plan, self.frame, self.watched = plan, frame, watched or {}
        self.recording = frame.recording
        self.sees_gradients = self.recording and bool(plan.backward or self.watched)
        self.calls: dict[Key, int] = {}
        self.anchor: Any = None
        self.tokens: list[Any] = []
        self.sweep: Sweep | None = None
        self.gates_penalties = False

    @contextlib.contextmanager
    def running(self, anchor: Any = None) -> Iterator[list[Any]]:
        """Observes the calls made inside, and yields the list that their tokens go to."""
        before = self.anchor, self.tokens
        self.anchor, self.tokens = anchor, []
        try:
            with self.observing(layers=self.sees_gradients or bool(self.plan.forward)):
                yield self.tokens
        finally:
            # The nodes refer to this pass, so a reference back would outlive an abandoned run.
            self.anchor, self.tokens = before

    def wants(self, key: Key) -> bool:
        return key in self.plan.forward or self._has_node(key)

    def _has_node(self, key: Key) -> bool:
        if not self.sees_gradients:
            return False
        is_read = key == MODEL_OUTPUT and self.plan.output_is_read
        return is_read or key in self.plan.backward or key in self.watched

    def visit(self, key: Key, activation: Any) -> Any:
        if self.in_control_flow:
            raise ValueError(
                "A hooked site is called inside compiled control flow, such as a loop or a "
                "conditional. Put the hook on the layer that holds the control flow."
            )
        index = self.calls.get(key, 0)
        self.calls[key] = index + 1
        for hook, name in self.plan.forward.get(key, ()):
            ctx = Context(hook, self.frame, name, activation, index)
            result = copies.lend(hook.on_activation, activation, ctx)
            if result is not None:
                activation = _with_masks_of(result, activation)
        if self.anchor is None or not self._has_node(key):
            return activation
        # The model's output takes over the tokens, so that its gradient is known first.
        tokens = self.tokens[:] if key == MODEL_OUTPUT else []
        del self.tokens[: len(tokens)]
        count, leaves, node = len(tokens), *Node.of(activation)

        def backward(saved: list[Any], gradients: list[Any]) -> list[Any]:
            *arriving, of_token = gradients
            if self.sweep is not None:
                arriving = self.sweep.through_hooks(key, index, node, saved, arriving)
            return [*arriving, *[of_token] * count, None]

        floats = [leaves[place] for place in node.places]
        inputs, outputs = [*floats, *tokens, self.anchor], [*floats, self.anchor]
        *floats, token = backend.attach(inputs, outputs, leaves, backward)
        self.tokens.append(token)
        return node.activation(leaves, floats)

    def attach(self, inputs: Any, outputs: Any, saved: Any, backward: Callable[..., Any]) -> Any:
        if self.anchor is None or self.in_control_flow:
            return autodiff.attach(inputs, outputs, saved, backward)
        outputs, token = autodiff.attach(
            (inputs, self.anchor),
            (outputs, self.anchor),
            saved,
            lambda saved, gradients: (backward(saved, gradients[0]), None),
        )
        self.tokens.append(token)
        return outputs

    def new_sweep(self, **options: bool) -> Sweep:
        return Sweep(self.plan, self.frame, self.watched, **options)

    def gate(self, penalties: list[Any]) -> list[Any]:
        """Lets a backward pass leave out the model's penalties, wherever the loss used them."""
        if not self.gates_penalties:
            return penalties
        return autodiff.attach(
            penalties,
            penalties,
            (),
            lambda _, gradients: gradients if self.sweep is None or self.sweep.regularize else None,
        )


def seed_tokens(count: int) -> list[Any]:
    return [backend.scalar(0.0)] * count if count else []


def _with_masks_of(result: Any, activation: Any) -> Any:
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


def current() -> Pass | None:
    observer = interception.current()
    return observer if isinstance(observer, Pass) else None


def context(layer: Participant) -> Context | None:
    """A layer's view of the `ExtGradModel` step that is calling it, if there is one.

    It stays valid in a backward function given to `attach`.
    """
    active = current()
    return None if active is None or active.in_control_flow else Context(layer, active.frame)


def attach(inputs: Any, outputs: Any, saved: Any, backward: Callable[[Any, Any], Any]) -> Any:
    """`autodiff.attach`. In an `ExtGradModel` step, `backward` runs whatever is around it.

    Its gradients are the backend's: they carry `ctx.loss_scale`, and all may be `None`.
    """
    return (current() or autodiff).attach(inputs, outputs, saved, backward)
