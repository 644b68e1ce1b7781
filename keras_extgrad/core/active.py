"""The forward passes at work, for layers that have a derivative of their own."""

import contextlib
from collections.abc import Callable, Iterator

from keras_extgrad import autodiff
from keras_extgrad.core import interception
from keras_extgrad.core.backward import Backward
from keras_extgrad.core.forward import Forward
from keras_extgrad.core.node import Node
from keras_extgrad.protocol.context import Context
from keras_extgrad.protocol.hook import Participant
from keras_extgrad.protocol.sites import MODEL_OUTPUT, Key
from keras_extgrad.values.types import Nested, Same, Tensors


def current() -> Forward | None:
    """The forward pass of the step in progress, if there is one."""
    observer = interception.current()
    return observer if isinstance(observer, Forward) else None


def all_current() -> list[Forward]:
    """That one and those of attached hooks, as far as they are at work."""
    return [observer for observer in interception.observers() if isinstance(observer, Forward)]


@contextlib.contextmanager
def standing_in(forks: list[Forward]) -> Iterator[None]:
    """Lets `forks` observe in place of all others. With none, nothing changes."""
    with contextlib.ExitStack() as stack:
        for fork in forks:
            stack.enter_context(fork.running())
        if forks:
            stack.enter_context(interception.standing_in(forks))
        yield


def _reachable() -> Forward | None:
    """The step's forward pass, unless a tensor made now could not reach it."""
    forward = current()
    return None if forward is None or not forward.is_reachable else forward


def context(layer: Participant) -> Context | None:
    """A layer's view of the forward pass of the `ExtGradModel` that is calling it, if one is."""
    forward = _reachable()
    return None if forward is None else forward.context(layer)


def coming_backward() -> Callable[[], Backward | None]:
    """For a layer's derivative: a call that will give the step's backward pass, if that runs it."""
    root = getattr(_reachable(), "root", None)
    return lambda: root and root.backward


def attach(
    inputs: Nested, outputs: Same, saved: Nested, backward: Callable[[Nested, Nested], Nested]
) -> Same:
    """`autodiff.attach`. In an `ExtGradModel` step, `backward` runs whatever is around it.

    Its gradients are the backend's: they carry `ctx.loss_scale`, and all may be `None`.
    """
    forward = _reachable()
    if forward is None or forward.anchor is None:
        return autodiff.attach(inputs, outputs, saved, backward)
    outputs, token = autodiff.attach(
        (inputs, forward.anchor),
        (outputs, forward.anchor),
        saved,
        lambda saved, gradients: (backward(saved, gradients[0]), None),
    )
    forward.tokens.append(token)
    return outputs


def on_backward(value: Nested, function: Callable[[], None], key: Key = MODEL_OUTPUT) -> Nested:
    """`value`, whose backward pass calls `function`, unless it is that of `kx.grad` or `kx.vjp`."""
    derivatives = interception.state().derivatives

    def pulled(_: Nested, leaves: Tensors, gradients: Tensors) -> tuple[Tensors, Tensors]:
        if not any(derivative.is_pulling for derivative in derivatives):
            function()
        return gradients, []

    return Node(key, 0).attach(value, None, [], (), pulled, lambda: None)[0]
