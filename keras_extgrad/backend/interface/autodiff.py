"""Differentiation of functions of flat lists of dense tensors."""

import abc
import contextlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NoReturn, Protocol

import keras
from keras import ops

from keras_extgrad import private
from keras_extgrad.values import state, tensors
from keras_extgrad.values.types import Tensor, Tensors

Backward = Callable[[Tensors, Tensors], Tensors]


class Pullback(Protocol):
    def __call__(self, seeds: Tensors, wanted: Sequence[int], keep: bool) -> Tensors:
        """The gradients of the `wanted` primals. `None` is no seed, or no gradient."""


class ForwardScope(state.Scope):
    """Holds back a forward pass's assignments, and gives them the derivative of real ones.

    No gradient goes through an assignment to the value that was assigned. Later readings of a
    trainable variable give their gradient to the variable, as earlier ones do.
    """

    def add_update(self, update: tuple[keras.Variable, Tensor]) -> None:
        variable, value = update[0], self.stored(update[1])
        trains = variable.trainable and tensors.is_float(value)
        before = self.get_current_value(variable) if trains else None
        super().add_update((variable, value))
        if before is not None:
            self.state_mapping[id(variable)] = value + (before - ops.stop_gradient(before))

    def stored(self, value: Tensor) -> Tensor:
        """What a variable keeps of a value that it is assigned."""
        return ops.stop_gradient(value)


class FirstPass(abc.ABC):
    """Watches a pass that keeps nothing, since the backward pass is going to repeat it.

    Args:
        subject: Names the pass in an error.
        layer: The layer that the pass runs.
    """

    def __init__(self, subject: str, layer: keras.Layer) -> None:
        self.subject = subject

    def watching(self) -> AbstractContextManager[Any]:
        """The context of the pass. It raises if the pass does what cannot be repeated."""
        return contextlib.nullcontext()

    @abc.abstractmethod
    def cut(self, value: Tensor) -> Tensor:
        """An input or a weight for the pass. A gradient that comes back to it calls `refuse`."""

    def is_closed(self, results: Tensors, weights: Tensors) -> bool:
        """Whether a gradient of `results` could reach nothing but `weights` and what was `cut`."""
        return True

    def undo(self) -> None:  # noqa: B027
        """Puts back the state that the pass changed outside Keras's variables."""

    def repeating(self) -> AbstractContextManager[Any]:
        """A context in which that state is as the pass found it."""
        return contextlib.nullcontext()

    def refuse(self, *_: Any) -> NoReturn:
        raise ValueError(
            f"{self.subject} is recomputed, but the loss uses a tensor that left it by another way "
            "than its output, such as an attribute, and that would get no gradient. Return the "
            "tensor, pass a penalty to `add_loss`, or leave out `recompute`."
        )


class Autodiff(abc.ABC):
    # Whether what a pullback returns can be differentiated in its turn.
    pullbacks_nest = True

    # Whether the gradient of a complex tensor is the conjugate of the direction of ascent.
    conjugates = False

    scope: type[ForwardScope] = ForwardScope
    first_pass: Callable[[str, keras.Layer], FirstPass]

    @abc.abstractmethod
    def vjp(
        self, function: Callable[[Tensors], tuple[Tensors, Tensors]], primals: Tensors
    ) -> tuple[Tensors, Pullback]:
        """Runs `function`, which returns what to differentiate, and the results to hand back."""

    @abc.abstractmethod
    def attach(
        self, inputs: Tensors, outputs: Tensors, saved: Tensors, backward: Backward
    ) -> Tensors:
        """Returns `outputs` with `backward(saved, output_gradients)` as their only derivative.

        `backward` is ordinary Python, run by the pullback: the tensors that it makes are valid for
        the pullback's caller. An output that no gradient reaches gives it `None`.
        """

    @abc.abstractmethod
    def detach(self, value: Tensor) -> Tensor:
        """`value` without its history."""

    def unrecorded(self) -> AbstractContextManager[Any]:
        """A context for work that no backward pass follows. It may take derivatives of its own."""
        return contextlib.nullcontext()

    @abc.abstractmethod
    def may_differentiate(self, training: bool) -> bool:
        """Whether code outside this package may go on to differentiate a call in this mode."""

    def source(self, variable: keras.Variable) -> Tensor:
        """What to differentiate with respect to, for the gradient of `variable`."""
        return state.current(variable)

    def rewound(self, held: state.Values, direct: Sequence[keras.Variable]) -> state.Scope:
        """A scope in which variables have their `held` values again.

        Args:
            held: Variables, and values that they had earlier.
            direct: Those whose `source` was the backend's own variable at that time.
        """
        return state.Rewound(held)

    def find_sources(self, function: Callable[[], Tensors]) -> Tensors:
        """Runs `function`, and lists what it takes from a closure that may need a gradient.

        Those are the backend's own variables, and tensors that are being differentiated.
        """
        function()
        return []

    def as_variable(self, value: Any) -> keras.Variable | None:
        """A Keras variable that shares the value of one of the backend's own, if that is one."""
        return None

    def logits_read_by_loss(self, tensor: Tensor) -> Tensor:
        """The tensor that Keras's cross-entropy would read in place of `tensor`, if any."""
        return None

    def random_state(self) -> Callable[[], AbstractContextManager[Any]]:
        """Makes contexts in which the backend's generator draws as from now, and is put back."""
        return contextlib.nullcontext

    def is_direct(self, variable: keras.Variable) -> bool:
        """Whether no scope stands between `variable` and its gradient."""
        return self.source(variable) is private.stored_value(variable)
