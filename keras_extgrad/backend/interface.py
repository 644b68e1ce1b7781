"""What the package asks of a backend. The bodies are those of a backend that never compiles."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

import keras

from keras_extgrad.values import state

Tensors = list[Any]
Backward = Callable[[Tensors, Tensors], Tensors]
_Function = TypeVar("_Function", bound=Callable[..., Any])

# Whether `compile` does anything.
COMPILES = True

# Whether a step compiled with `jit_compile=True` can call back into Python.
JIT_CALLS_HOST = True

# Whether what a pullback returns can be differentiated in its turn.
PULLBACKS_NEST = True

# Whether `x *= 2` changes the tensor that `x` names.
WRITES_IN_PLACE = False

# The scope that a forward pass runs in.
Scope = state.Scope


# Differentiation


class Pullback(Protocol):
    def __call__(self, seeds: Tensors, wanted: Sequence[int], keep: bool) -> Tensors:
        """The gradients of the `wanted` primals. `None` is no seed, or no gradient."""


def vjp(
    function: Callable[[Tensors], tuple[Tensors, Tensors]], primals: Tensors
) -> tuple[Tensors, Pullback]:
    """Runs `function`, which returns what to differentiate, and the results to hand back."""
    raise NotImplementedError


def attach(inputs: Tensors, outputs: Tensors, saved: Tensors, backward: Backward) -> Tensors:
    """Returns `outputs` with `backward(saved, output_gradients)` as their only derivative.

    `backward` is ordinary Python, run by the pullback: the tensors that it makes are valid for
    the pullback's caller. An output that no gradient reaches gives it `None`.
    """
    raise NotImplementedError


def constant(function: Callable[[Tensors], Tensors], arguments: Tensors) -> Tensors:
    """Runs `function` and keeps nothing for a backward pass."""
    raise NotImplementedError


def is_differentiable(value: Any) -> bool:
    """Whether `value` is a dense floating-point tensor."""
    return keras.ops.is_tensor(value) and keras.backend.is_float_dtype(value.dtype)


def logits_read_by_loss(tensor: Any) -> Any:
    """The tensor that Keras's cross-entropy would read in place of `tensor`, if any."""
    return None


def scalar(value: Any) -> Any:
    """A number, or a tensor that holds one, as a float32 tensor."""
    return keras.ops.cast(value, "float32")


def ones_like(tensor: Any) -> Any:
    return keras.ops.ones_like(tensor)


def dense(gradient: Any) -> Any:
    return gradient


def map_values(function: Callable[[Any], Any], gradient: Any) -> Any:
    """Applies an elementwise linear function to a gradient, which stays sparse if it is."""
    return function(gradient)


def all_finite(gradients: Tensors) -> Any:
    finite = [keras.ops.all(keras.ops.isfinite(gradient)) for gradient in gradients]
    return keras.ops.all(keras.ops.stack(finite)) if finite else keras.ops.convert_to_tensor(True)


def hold(value: Any, *, copy: bool) -> Any:
    """A variable's value as of now. Without `copy`, it may last only until `version` changes."""
    return value


def copy(value: Any) -> Any:
    """A tensor with the value and the history of `value`, to which a write changes nothing else."""
    return value


def version(value: Any) -> int:
    """How often `value` has been written to, or -1 if no one counts."""
    return 0


def random_state() -> Callable[[], contextlib.AbstractContextManager[Any]]:
    """Makes contexts in which the backend's own generator draws as from now, and is put back."""
    return contextlib.nullcontext


def after(values: Tensors, earlier: Tensors) -> Tensors:
    """Returns `values` such that nothing is computed from them before `earlier` is ready."""
    return values


def repeatable(subject: str) -> contextlib.AbstractContextManager[Any]:
    """Raises if the code inside draws random numbers that `random_state` cannot give again."""
    return contextlib.nullcontext()


def may_differentiate() -> bool:
    """Whether something outside this package may be recording for a backward pass."""
    return True


# Devices


def find_device(name: str) -> str:
    """The backend's own name for a device that a stage can have. Raises if there is none."""
    raise ValueError(
        f"A stage cannot have a device ({name!r}) on the {keras.config.backend()} backend. Leave "
        "out the device, or use the TensorFlow backend. `recompute` works on every backend."
    )


def check_placeable(subject: str) -> None:
    """Raises if the code being run or traced could not keep to a device."""


def device_of(variable: keras.Variable) -> str | None:
    """As `find_device` would name it, or `None` if the variable has no value yet."""
    raise NotImplementedError


def move(variable: keras.Variable, device: str | None) -> None:
    """Makes `variable` anew on `device`. Nothing may have been traced with it."""
    raise NotImplementedError


def beside(tensor: Any) -> contextlib.AbstractContextManager[Any]:
    """A context in which operations run on the device of `tensor`."""
    return contextlib.nullcontext()


def updating_in_place(
    optimizer: keras.Optimizer, weights: list[keras.Variable]
) -> contextlib.AbstractContextManager[Any]:
    """A context in which `optimizer` computes each weight's update on that weight's device."""
    return contextlib.nullcontext()


def device(name: str | None) -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext() if name is None else keras.device(name)


# Compilation


def compile(function: _Function) -> _Function:
    """Compiles a function of nested tensors, which may read and assign Keras variables.

    A pullback may be the first of its results, and be passed once or more as the first argument
    of another compiled function.
    """
    return function


def plain(function: _Function) -> _Function:
    """Protects `function`, and what it calls, from having its source rewritten by a tracer."""
    return function


def tracing() -> bool:
    """Whether operations are being recorded for later, instead of run."""
    return False


def trace_identity() -> Any:
    """A value that compares unequal inside compiled control flow and outside it."""
    return None


def outside_trace() -> contextlib.AbstractContextManager[Any]:
    """A context in which variables can be made while a step is being traced."""
    return contextlib.nullcontext()


def when(condition: Any, function: Callable[[], None]) -> None:
    """Runs `function`, with its assignments and host calls, only if `condition` holds."""
    if condition:
        function()


def or_zeros(condition: Any, function: Callable[[], Any]) -> Any:
    """The result of `function`, or zeros like it. Only shapes unknown in a trace call for it."""
    raise NotImplementedError


def can_raise() -> bool:
    """Whether the code being run or traced can stop with an error."""
    return not tracing()


def asserting(faults: dict[str, Any]) -> contextlib.AbstractContextManager[Any]:
    """Raises the message of the first fault that is not zero, ahead of all that it encloses."""
    for message, fault in faults.items():
        if fault:
            raise ValueError(message)
    return contextlib.nullcontext()


def match_shape(value: Any, like: Any, message: str) -> tuple[Any, Any]:
    """Checks the dimensions that a trace leaves open. Returns `value`, and a fault or `None`."""
    return value, None


def host_call(
    function: Callable[[Tensors], Tensors], arguments: Tensors, specs: list[keras.KerasTensor]
) -> Tensors:
    """Calls `function` on NumPy arrays each time that the surrounding code runs."""
    results = function([keras.ops.convert_to_numpy(argument) for argument in arguments])
    pairs = zip(results, specs, strict=True)
    return [keras.ops.convert_to_tensor(result, spec.dtype) for result, spec in pairs]


# Replicas that each run the step on their own part of a batch


def distributed() -> bool:
    """Whether the running code is under a strategy that keeps copies of the variables."""
    return False


def outside_replicas() -> bool:
    """Whether it is under such a strategy, but in none of its replicas."""
    return False


def replicas() -> int:
    return 1


def replica_index() -> Any:
    return 0


def all_sum(values: Tensors) -> Tensors:
    return values


def all_gather(value: Any) -> Any:
    return value


def taking_turns() -> contextlib.AbstractContextManager[Any]:
    """A context in which a replica's `private.swapped` attributes are hidden from the others."""
    return contextlib.nullcontext()


def once(function: Callable[[Callable[[], None]], Any], updates: state.Updates) -> Any:
    """Runs `function(commit)` once in each process, for all its replicas.

    The replicas must agree on the tensors that it reads. Its assignments reach them all, while
    `commit()` applies each replica's own `updates`.
    """
    return function(lambda: state.commit(updates))


# Keras's training loop


def optimize(
    optimizer: keras.Optimizer, gradients: Tensors, weights: list[keras.Variable], *, gaps: bool
) -> None:
    """Applies gradients as stock `fit` does. With `gaps`, a `None` among them is no surprise."""
    if gaps:
        weights = [w for w, g in zip(weights, gradients, strict=True) if g is not None]
        gradients = [g for g in gradients if g is not None]
    optimizer.apply(gradients, weights)


def watches(layer: keras.Layer) -> bool:
    """Whether the backend's own hooks would run around a call of `layer`."""
    return False


def count(variable: keras.Variable) -> None:
    """Adds one."""
    variable.assign_add(1)


def add_to_mean(mean: keras.metrics.Mean, value: Any, weight: Any) -> None:
    mean.update_state(value, sample_weight=weight)


class Trainer:
    """Leads the backend's `train_step` and `test_step` to the model's backend-free steps."""

    fit_step: Any
    _evaluate_step: Any

    def train_step(self, data: Any) -> Any:
        return self.fit_step(*keras.utils.unpack_x_y_sample_weight(data))

    def test_step(self, data: Any) -> Any:
        return self._evaluate_step(*keras.utils.unpack_x_y_sample_weight(data))

    def _first_batch(self, iterator: Any) -> Any:
        """A batch, or its specification, taken from an epoch iterator as stock Keras takes it."""
        return next(iter(iterator))[-1][0]

    def _state_scope(self) -> contextlib.AbstractContextManager[Any]:
        """The context in which the model's variables are made."""
        return contextlib.nullcontext()

    def _check_distribution(self, state: dict[str, list[keras.Variable]]) -> None:
        """Raises if these variables, by their owner, cannot be used by the model's replicas."""

    def _build_steps(self, batch: Any, build: Callable[[Any], None], *, training: bool) -> None:
        """Makes what has to exist before the first step. `build` is Keras's part of that."""
        build(batch)

    def _guard(self, function: Callable[..., Any], *, uses_host: bool) -> Callable[..., Any]:
        """Wraps a step function, so that an error reaches the user and leaves the model whole."""
        return function

    def _borrowed_variables(self) -> list[keras.Variable]:
        """Variables from outside the model that Keras has to carry from step to step."""
        return []
