"""Derivatives, and the passes that they are taken of."""

import abc
import contextlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from types import CodeType
from typing import Any, NoReturn, Protocol

import keras
from keras import ops

from keras_extgrad.compat import keras as private
from keras_extgrad.values import state, tensors
from keras_extgrad.values.types import Same, Tensor, Tensors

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
    """Differentiation of functions of flat lists of dense tensors."""

    # Whether what a pullback returns can be differentiated in its turn.
    pullbacks_nest = True

    # Whether the gradient of a complex tensor is the conjugate of the direction of ascent.
    conjugates = False

    # Whether Keras's cross-entropy finds the logits behind probabilities by itself.
    losses_read_logits = False
    # Whether a layer can assign a variable past every scope, so that a step needs `postponing`.
    assigns_past_scopes = False
    # Whether tensors enter a loop's backward pass, and leave a derivative, only as its arguments
    # and results.
    seals = False

    # The code of the backend's functions that take their derivative from somewhere else than
    # the call which they enclose, and those that keep that derivative but repeat the call.
    replacers: frozenset[CodeType] = frozenset()
    repeaters: frozenset[CodeType] = frozenset()

    scope: type[ForwardScope] = ForwardScope
    first_pass: Callable[[str, keras.Layer], FirstPass]

    @abc.abstractmethod
    def vjp(
        self, function: Callable[[Tensors], tuple[Tensors, Tensors]], primals: Tensors
    ) -> tuple[Tensors, Pullback]:
        """Runs `function`, which returns what to differentiate, and the results to hand back."""

    def twice_differentiable(self) -> AbstractContextManager[Any]:
        """A context without the fused kernels whose derivatives have none of their own."""
        return contextlib.nullcontext()

    def nestable_vjp(
        self, function: Callable[[Tensors], tuple[Tensors, Tensors]], primals: Tensors
    ) -> tuple[Tensors, Pullback]:
        """`vjp`, whose results and gradients can be differentiated unless they are `unrecorded`."""
        return self.vjp(function, primals)

    @abc.abstractmethod
    def grad(
        self, function: Callable[[Tensors], tuple[Tensor, Tensors]], primals: Tensors
    ) -> tuple[Tensors, Tensors]:
        """The gradients of the scalar that `function` returns, and its other results.

        They are dense and never `None`, and can be differentiated in forward mode too.
        """

    @abc.abstractmethod
    def attach(
        self, inputs: Tensors, outputs: Tensors, saved: Tensors, backward: Backward
    ) -> Tensors:
        """Returns `outputs` with `backward(saved, output_gradients)` as their only derivative.

        `backward` is ordinary Python, run by the pullback: the tensors that it makes are valid for
        the pullback's caller. An output that no gradient reaches gives it `None`.
        """

    @abc.abstractmethod
    def identity(
        self,
        values: Tensors,
        extras: Tensors,
        saved: Tensors,
        backward: Backward,
        on_tangent: Callable[[], None],
    ) -> Tensors:
        """`attach` with `values` as the outputs, and `values` and `extras` as the inputs.

        Forward mode goes through it unchanged, and calls `on_tangent` in place of `backward`.
        """

    @abc.abstractmethod
    def detach(self, value: Tensor) -> Tensor:
        """`value` without its history."""

    def release(self, value: Tensor) -> Tensor:
        """A result of `nestable_vjp` as `vjp` would have given it."""
        return value

    def unrecorded(self) -> AbstractContextManager[Any]:
        """A context for work that no backward pass follows. It may take derivatives of its own."""
        return contextlib.nullcontext()

    @abc.abstractmethod
    def may_differentiate(self, training: bool) -> bool:
        """Whether code outside this package may go on to differentiate a call in this mode."""

    def is_taped(self) -> bool:
        """Whether a tape is recording, from which compiled code would hide its derivative."""
        return False

    def hooked_loop(self) -> AbstractContextManager[Any]:
        """The context of a compiled loop whose derivative is to be traced when it is pulled."""
        return contextlib.nullcontext()

    def pull_hooked_loop(self, outputs: Tensors, subject: str) -> None:  # noqa: B027
        """Runs ahead of each backward pass through such a loop."""

    def in_inference_mode(self, model: keras.Model) -> AbstractContextManager[Any]:
        """The context of a forward pass with `training=False` that is to be differentiated."""
        return contextlib.nullcontext()

    @abc.abstractmethod
    def full_precision(self) -> AbstractContextManager[Any]:
        """A context in which no float32 operation rounds its inputs, as TF32 does."""

    # What to differentiate with respect to, for the gradient of a variable.
    source = staticmethod(state.current)

    def sources(self, variables: Sequence[keras.Variable]) -> Tensors:
        return list(map(self.source, variables))

    def rewound(self, held: state.Values, direct: Sequence[keras.Variable]) -> state.Scope:
        """A scope in which variables have their `held` values again.

        Args:
            held: Variables, and values that they had earlier.
            direct: Those whose `source` was the backend's own variable at that time.
        """
        return state.Rewound(held)

    def find_sources(self, function: Callable[[], Same]) -> tuple[Same, Tensors]:
        """The result of `function`, and what it takes from a closure that may need a gradient.

        Those are the backend's own variables, and tensors that are being differentiated.
        """
        return function(), []

    def logits_read_by_loss(self, tensor: Tensor) -> Tensor | None:
        """The tensor that Keras's cross-entropy would read in place of `tensor`, if any."""
        return None

    def random_state(self) -> Callable[[], AbstractContextManager[Any]]:
        """Makes contexts in which the backend's generator draws as from now, and is put back."""
        return contextlib.nullcontext

    def withholding(self, model: keras.Model) -> AbstractContextManager[list[Any]]:
        """A context that undoes changes to the backend's own state, and lists them at its end.

        That is the state of its generators, and of any of its own modules in `model`.
        """
        return contextlib.nullcontext([])

    def commit(self, changes: list[Any]) -> None:  # noqa: B027
        """Makes changes from such lists, as `core/assignments.py` does for Keras's variables."""

    def postponing(self, model: keras.Model) -> AbstractContextManager[state.Updates]:
        """A context that undoes the assignments which no scope could hold back, and lists them."""
        return contextlib.nullcontext({})

    def is_direct(self, variable: keras.Variable) -> bool:
        """Whether no scope stands between `variable` and its gradient."""
        return self.source(variable) is private.stored_value(variable)
