"""What the package asks of a backend, as one base class for each subject.

A method with a body does what suits a backend with one device that never compiles, or raises.
"""

import abc
import contextlib
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from types import CodeType
from typing import Any, NamedTuple, NoReturn, Protocol, TypeVar

import keras
import numpy as np
from keras import ops

from keras_extgrad.compat import keras as private
from keras_extgrad.values import state, tensors
from keras_extgrad.values.types import Nested, Tensor, Tensors

from . import errors

Backward = Callable[[Tensors, Tensors], Tensors]
_Function = TypeVar("_Function", bound=Callable[..., Any])
_Result = TypeVar("_Result")


class Values(abc.ABC):
    """What `keras.ops` cannot do with a backend's tensors."""

    # Whether `x *= 2` changes the tensor that `x` names.
    writes_in_place = False

    # Whether the backend has neither ragged nor sparse tensors.
    are_all_dense = False

    is_differentiable = staticmethod(tensors.is_differentiable)

    def all_finite(self, gradients: Tensors) -> Tensor:
        finite = [ops.all(ops.isfinite(self.entries(gradient))) for gradient in gradients]
        return ops.all(ops.stack(finite)) if finite else ops.convert_to_tensor(True)

    def here(self, value: Any, like: Tensor = None) -> Any:
        """`value` on the device of `like`, or on that in force, if it would not go by itself."""
        return value

    @abc.abstractmethod
    def is_on_host(self, tensor: Tensor) -> bool:
        """Whether `tensor` is sure to be in the CPU's memory."""

    def fetch(self, scalars: Tensors) -> Tensors:
        """Scalars that Python is going to read, after one wait for the device instead of many."""
        return scalars

    @abc.abstractmethod
    def with_noise(
        self, values: Tensors, stddev: Tensor, key: np.ndarray, count: Tensor
    ) -> Tensors:
        """Adds normal noise, which four 32-bit words and an integer decide, to dense tensors.

        A seed of `keras.random` has 32 bits, which anyone could try out one by one.
        """

    # Ragged and sparse tensors

    def is_sparse(self, tensor: Tensor) -> bool:
        return False

    def entries(self, tensor: Tensor) -> Tensor:
        """The dense tensor of the numbers that a ragged or sparse tensor holds, or `tensor`."""
        return tensor

    def with_entries(self, like: Tensor, entries: Tensor) -> Tensor:
        """The reverse of `entries`: these numbers in the layout of `like`."""
        return entries

    def map_entries(self, function: Callable[[Tensor], Tensor], gradient: Tensor) -> Tensor:
        """Applies an elementwise linear function to a gradient, which stays sparse if it is."""
        return self.with_entries(gradient, function(self.entries(gradient)))

    def from_dense(self, tensor: Tensor, spec: keras.KerasTensor) -> Tensor:
        """`tensor` as a ragged or sparse one, if `spec` is and it is not."""
        return tensor

    def dense(self, gradient: Tensor) -> Tensor:
        """A gradient that lists only some rows, as an Embedding's may, with all its rows."""
        return gradient

    def lists_rows(self, gradient: Tensor) -> bool:
        """Whether it is such a gradient."""
        return False

    def shaped_like(self, gradient: Tensor, weight: keras.Variable) -> Tensor:
        """`gradient`, with the sizes of `weight` for those that a trace has left open."""
        return gradient

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        """The sum of two gradients, which is sparse if both are."""
        return a + b

    def take_rows(self, tensor: Tensor, start: Any, stop: Any) -> Tensor:
        return tensor[start:stop]

    def join_rows(self, parts: Sequence[Tensor]) -> Tensor:
        return ops.concatenate(parts)

    # Writes in place

    def hold(self, value: Tensor, *, copy: bool) -> Tensor:
        """A variable's value as of now. Without `copy`, it lasts only until `version` changes."""
        return value

    def copy(self, value: Any) -> Any:
        """A tensor `here`, with the value and history of `value`, that shares no memory."""
        return value

    def version(self, value: Any) -> int:
        """How often `value` has been written to, or -1 if no one counts."""
        return 0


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

    def find_sources(self, function: Callable[[], Nested]) -> tuple[Nested, Tensors]:
        """The result of `function`, and what it takes from a closure that may need a gradient.

        Those are the backend's own variables, and tensors that are being differentiated.
        """
        return function(), []

    def logits_read_by_loss(self, tensor: Tensor) -> Tensor:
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
        """Makes changes from such lists, as `step/assignments.py` does for Keras's variables."""

    def postponing(self, model: keras.Model) -> AbstractContextManager[state.Updates]:
        """A context that undoes the assignments which no scope could hold back, and lists them."""
        return contextlib.nullcontext({})

    def is_direct(self, variable: keras.Variable) -> bool:
        """Whether no scope stands between `variable` and its gradient."""
        return self.source(variable) is private.stored_value(variable)


class Compiler:
    """Compilation, and the control flow, checks and host calls that have to survive it."""

    # Whether `compile` does anything.
    compiles = False

    # Whether a trace takes a variable for a constant, unless a stateless scope gives its value.
    freezes_variables = False

    # Whether a recurrent layer calls its cell once ahead of its loop, to learn the shapes.
    tries_cells = True

    # Whether a step compiled with `jit_compile=True` can call back into Python.
    jit_calls_host = True

    def compile(self, function: Callable[..., Nested]) -> Callable[..., Nested]:
        """Compiles a function of nested tensors, which may read and assign Keras variables.

        A pullback may be the first of its results, and be passed once or more as the first
        argument of another compiled function.
        """
        return function

    def opaque(self, function: _Function) -> _Function:
        """Hides `function` from a compiler that interprets its Python, and may get it wrong."""
        return function

    def plain(self, function: _Function) -> _Function:
        """Protects `function`, and what it calls, from having its source rewritten by a tracer."""
        return function

    def tracing(self) -> bool:
        """Whether operations are being recorded for later, instead of run."""
        return False

    def is_pure(self) -> bool:
        """Whether what is being traced depends on nothing but tensors, variables and host calls."""
        return False

    def trace_identity(self) -> Any:
        """A value that compares unequal inside and outside a place that no tensor can leave.

        Those are compiled functions and control flow, and some backends' derivatives.
        """
        return None

    # Gives the compiled functions and control flow that are being traced, the innermost first.
    graphs: Callable[[], list[Any]] = staticmethod(list)

    def traces_loops(self) -> bool:
        """Whether the body of a loop that starts now is traced once, instead of run each time."""
        return self.tracing()

    def set_version(self, version: Hashable) -> None:
        """Makes every compiled function keep a trace for each version. The first is `None`."""

    def in_variant(self, variant: Hashable) -> AbstractContextManager[Any]:
        """A context in which compiled functions have other traces of the present version."""
        return contextlib.nullcontext()

    def rehearsing(self) -> AbstractContextManager[Any]:
        """The context of a trace that is thrown away, and that no later one may reuse."""
        return contextlib.nullcontext()

    def this_trace(self) -> Callable[[], AbstractContextManager[Any]]:
        """Makes contexts that lead back from compiled control flow to the code running now."""
        return contextlib.nullcontext

    def outside_trace(self) -> AbstractContextManager[Any]:
        """A context in which variables can be made while a step is being traced."""
        return contextlib.nullcontext()

    def after(self, values: Tensors, earlier: Tensors) -> Tensors:
        """Returns `values` such that nothing is computed from them before `earlier` is ready."""
        return values

    def when(self, condition: Tensor, function: Callable[[], None]) -> None:
        """Runs `function`, with its assignments and host calls, only if `condition` holds."""
        if condition:
            function()

    def or_zeros(self, condition: Tensor, function: Callable[[], Nested]) -> Nested:
        """The result of `function`, or zeros like it. Only shapes that a trace leaves open ask."""
        raise NotImplementedError

    def fold(
        self,
        function: Callable[[Tensor, Tensors], tuple[Tensors, Tensors]],
        span: tuple[Any, Any],
        carried: Tensors,
        like: Tensors,
    ) -> tuple[Tensors, Tensors]:
        """A loop over the indices in `span` whose body is traced once. It is not differentiated.

        `function(index, carried)` gives what is carried next, and tensors `like` these but for
        their rows. The result is what was carried last, and the rows of all turns.
        """
        raise NotImplementedError

    def can_fold(self, *, equal_rows: bool) -> bool:
        """Whether `fold` works here, if its turns give as many rows each, or if they need not."""
        return False

    def can_raise(self) -> bool:
        """Whether the code being run or traced can stop with an error."""
        return not self.tracing()

    def asserting(
        self, faults: dict[str, Tensor], step: Callable[[], Tensor] | None = None
    ) -> AbstractContextManager[Any]:
        """Raises the message of the first fault that is not zero, ahead of all that it encloses.

        If `step` is given, the error ends with the number that it returns.
        """
        for message, fault in faults.items():
            if fault:
                number = None if step is None else int(ops.add(step(), 0))  # It reads a variable.
                raise ValueError(message if number is None else errors.at_step(message, number))
        return contextlib.nullcontext()

    def match_shape(self, value: Tensor, like: Tensor, message: str) -> tuple[Tensor, Tensor]:
        """Checks the sizes that a trace leaves open. Returns `value`, and a fault or `None`."""
        return value, None

    def host_call(
        self,
        function: Callable[[Tensors], Tensors],
        arguments: Tensors,
        specs: list[keras.KerasTensor],
    ) -> Tensors:
        """Calls `function` on NumPy arrays each time that the surrounding code runs.

        A replica that has no rows gets zeros instead.
        """
        results = function([keras.ops.convert_to_numpy(argument) for argument in arguments])
        pairs = zip(results, specs, strict=True)
        return [keras.ops.convert_to_tensor(result, spec.dtype) for result, spec in pairs]


class Devices:
    """Where operations run."""

    # Whether the derivative of an operation runs on that operation's device by itself.
    derivatives_follow = False

    def on(self, name: str | None) -> AbstractContextManager[Any]:
        """A context in which operations run on this device, unless it is `None`."""
        return contextlib.nullcontext() if name is None else keras.device(name)

    def for_seeds(self) -> AbstractContextManager[Any]:
        """The context of the counters from which seeds are made, if the host has to read those."""
        return contextlib.nullcontext()


class Dealing(NamedTuple):
    """How `fit` deals out the batches of a `keras.utils.PyDataset`.

    Attributes:
        replicas: The number of replicas in all processes.
        processes: The number of processes.
        order: The replica that gets each of the equal slices of a batch of this process.
        stride: This process takes only one in so many of the dataset's batches.
    """

    replicas: int = 1
    processes: int = 1
    order: tuple[int, ...] = (0,)
    stride: int = 1


class Replicas:
    """Replicas that each run the step on their own part of a batch."""

    # Whether each has a process and a model of its own, so that Keras knows nothing of the others.
    are_apart = False

    def distributed(self) -> bool:
        """Whether the running code is under a strategy that keeps copies of the variables."""
        return False

    def in_use(self) -> bool:
        """Whether a step that starts now may have other replicas, or copies of its variables."""
        return self.distributed() or self.count() > 1

    def in_none(self) -> bool:
        """Whether it is under such a strategy, but in none of its replicas."""
        return False

    def count(self) -> int:
        return 1

    def processes(self) -> int:
        """The number of processes that train the model together."""
        return 1

    def index(self) -> int | Tensor:
        return 0

    def all_sum(self, values: Tensors) -> Tensors:
        return values

    def all_gather(self, value: Tensor) -> Tensor:
        return value

    def dealing(self, model: keras.Model | None) -> Dealing:
        """How the batches of `model` reach its replicas. It is for use outside a step."""
        return Dealing()

    def from_processes(self, model: keras.Model | None, numbers: list[int]) -> list[list[int]]:
        """The 64-bit integers that each process gives, outside a step. All have to call it."""
        return [numbers]

    def check_alike(self, description: Any) -> None:
        """Raises in all replicas unless all give the same nested numbers and strings."""

    def aggregated(self, variable: keras.Variable, value: Tensor) -> Tensor:
        """What assigning `value` in each replica is to store, given the `aggregation`."""
        if variable.aggregation == "none" or variable.synchronization == "on_read":
            return value
        if variable.aggregation == "only_first_replica":
            value = ops.where(ops.equal(self.index(), 0), value, ops.zeros_like(value))
        [total] = self.all_sum([value])
        return total / self.count() if variable.aggregation == "mean" else total

    def as_one(self) -> AbstractContextManager[Any]:
        """The context of a loss: no one divides it by the number of replicas, as Keras would.

        The attributes that a replica has `private.swapped` in it are hidden from the others.
        """
        return contextlib.nullcontext()

    def with_all_rows(self) -> AbstractContextManager[Any]:
        """`as_one`, for a loss that has the rows of all replicas and must not gather them again."""
        return contextlib.nullcontext()

    def once(
        self, function: Callable[[Callable[[], None]], _Result], updates: state.Updates
    ) -> _Result:
        """Runs `function(commit)` once in each process, for all its replicas.

        The replicas must agree on the tensors that it reads. Its assignments reach them all, while
        `commit()` applies each replica's own `updates`.
        """
        return function(lambda: state.commit(updates))

    def check(self, model: keras.Model, variables: dict[str, list[keras.Variable]]) -> None:
        """Raises if the replicas of `model` cannot use these variables, listed by their owner."""


class Training:
    """Optimizers and metrics."""

    def scope_of(self, model: keras.Model) -> AbstractContextManager[Any]:
        """The context in which the variables of `model` are made."""
        return contextlib.nullcontext()

    def start_alike(self, variables: list[keras.Variable]) -> None:
        """Gives new variables the same values wherever the model has a copy."""

    def apply(
        self,
        optimizer: keras.Optimizer,
        gradients: Tensors,
        weights: list[keras.Variable],
        finite: Tensor,
        **options: bool,
    ) -> None:
        """`optimize`, in `updating`. Under a dynamic scale, `finite` says if the gradients are."""
        with self.updating(optimizer, weights):
            self.optimize(optimizer, gradients, weights, **options)

    def optimize(
        self,
        optimizer: keras.Optimizer,
        gradients: Tensors,
        weights: list[keras.Variable],
        *,
        gaps: bool,
        jit: bool,
    ) -> None:
        """Applies gradients as stock `fit` does.

        Args:
            optimizer: The optimizer.
            gradients: With the loss scale in them.
            weights: Their weights.
            gaps: Whether a `None` is no surprise.
            jit: Whether the model has `jit_compile=True`.
        """
        with private.skipping_gaps(optimizer) if gaps else contextlib.nullcontext():
            optimizer.apply(gradients, weights)

    def updating(
        self, optimizer: keras.Optimizer, weights: list[keras.Variable]
    ) -> AbstractContextManager[Any]:
        """A context in which `optimizer` updates each weight after its readings, on its device."""
        return contextlib.nullcontext()

    def guard(
        self, model: keras.Model, function: Callable[..., Any], *, uses_host: bool
    ) -> Callable[..., Any]:
        """Wraps a step function, so that an error reaches the user and leaves the model whole."""
        return function

    def watches(self, layer: keras.Layer) -> bool:
        """Whether the backend's own hooks would run around a call of `layer`."""
        return False

    def count(self, variable: keras.Variable) -> None:  # TEMP
        variable.assign_add(1)

    def add_to_mean(self, mean: keras.metrics.Mean, value: Tensor, weight: Any) -> None:
        mean.update_state(value, sample_weight=weight)


class Trainer(private.Model):
    """Leads the backend's `train_step` and `test_step` to two steps that suit every backend."""

    def _train_on(self, x: Nested, y: Nested, sample_weight: Nested) -> dict[str, Tensor]:
        raise NotImplementedError

    def _test_on(self, x: Nested, y: Nested, sample_weight: Nested) -> dict[str, Tensor]:
        raise NotImplementedError

    def _first_batch(self, iterator: Any) -> Nested:
        """A batch, or its specification, taken from an epoch iterator as stock Keras takes it."""
        return next(iter(iterator))[-1][0]

    def _build_steps(
        self, batch: Nested, build: Callable[[Nested], None], *, training: bool
    ) -> None:
        """Makes what has to exist before the first step. `build` is Keras's part of that."""
        build(batch)

    def _borrowed_variables(self) -> list[keras.Variable]:
        """Variables from outside the model that Keras has to carry from step to step."""
        return []


class StatefulTrainer(Trainer):
    """For a backend whose steps take only the data."""

    def train_step(self, data: Nested) -> dict[str, Tensor]:
        return self._train_on(*keras.utils.unpack_x_y_sample_weight(data))

    def test_step(self, data: Nested) -> dict[str, Tensor]:
        return self._test_on(*keras.utils.unpack_x_y_sample_weight(data))
