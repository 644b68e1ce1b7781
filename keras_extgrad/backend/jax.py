"""JAX: pure functions, with Keras's variables carried in and out as values."""

import contextlib
import dataclasses
import functools
import itertools
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
import jax.extend
import keras
import numpy as np
from jax import custom_derivatives
from jax.experimental import io_callback

from keras_extgrad import private
from keras_extgrad.values import state, structure

from . import errors, interface
from .interface import *  # noqa: F403
from .interface import Backward, Tensors

with jax.ensure_compile_time_eval():
    _EAGER = jax.extend.core.get_opaque_trace_state()


def attach(inputs: Tensors, outputs: Tensors, saved: Tensors, backward: Backward) -> Tensors:
    @jax.custom_vjp
    def node(inputs: Tensors, outputs: Tensors, saved: Tensors) -> Tensors:
        return outputs

    def node_forward(inputs: Tensors, outputs: Tensors, saved: Tensors) -> Any:
        values = custom_derivatives.custom_vjp_primal_tree_values((inputs, outputs, saved))
        # Through the node again, or an enclosing derivative would not see `backward`.
        return node(*values), values[2]

    def node_backward(saved: Tensors, gradients: Tensors) -> Any:
        gradients = [
            None if isinstance(g, custom_derivatives.SymbolicZero) else g for g in gradients
        ]
        if all(gradient is None for gradient in gradients):
            return None, None, None
        return backward(saved, gradients), None, None

    node.defvjp(node_forward, node_backward, symbolic_zeros=True)
    return node(inputs, outputs, saved)


class _Mailbox:
    """Passes seeds and gradients around `jax.vjp`, which would turn each `None` into zeros."""

    def __init__(self) -> None:
        self.content: Tensors = []

    def take(self) -> Tensors:
        content, self.content = self.content, []
        return content


@functools.partial(jax.tree_util.register_dataclass, data_fields=["run"], meta_fields=["mailbox"])
@dataclasses.dataclass
class _Pullback:
    run: Callable[[Any], Any]
    mailbox: _Mailbox

    def __call__(self, seeds: Tensors, wanted: Sequence[int], keep: bool) -> Tensors:
        self.mailbox.content = seeds
        self.run(np.float32(1))
        gradients = self.mailbox.take()
        return [gradients[index] if gradients else None for index in wanted]


def vjp(
    function: Callable[[Tensors], tuple[Tensors, Tensors]], primals: Tensors
) -> tuple[Tensors, _Pullback]:
    mailbox = _Mailbox()

    def collect(_: Tensors, gradients: Tensors) -> Tensors:
        mailbox.content = gradients
        return gradients

    def scalar(primals: Tensors) -> tuple[Any, Tensors]:
        targets, results = function(attach(primals, primals, [], collect))
        [root] = attach(targets, [np.float32(0)], [], lambda *_: mailbox.take())
        return root, results

    _, run, results = jax.vjp(scalar, primals, has_aux=True)
    return results, _Pullback(run, mailbox)


def constant(function: Callable[[Tensors], Tensors], arguments: Tensors) -> Tensors:
    return jax.lax.stop_gradient(function(jax.lax.stop_gradient(arguments)))


def after(values: Tensors, earlier: Tensors) -> Tensors:
    return jax.lax.optimization_barrier((values, earlier))[0]


def tracing() -> bool:
    return trace_identity() != _EAGER


def trace_identity() -> Any:
    return jax.extend.core.get_opaque_trace_state()


def outside_trace() -> contextlib.AbstractContextManager[Any]:
    return jax.ensure_compile_time_eval()


def can_raise() -> bool:
    return not tracing()


def when(condition: Any, function: Callable[[], None]) -> None:
    if not tracing():
        return interface.when(condition, function)
    scope = state.Scope()

    def branch() -> Tensors:
        with scope:
            function()
        return [value for _, value in scope.updates.values()]

    traced = jax.extend.core.jaxpr_as_fun(jax.make_jaxpr(branch)())
    variables = [variable for variable, _ in scope.updates.values()]
    values = jax.lax.cond(condition, traced, lambda: [state.current(v) for v in variables])
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)


def host_call(
    function: Callable[[Tensors], Tensors], arguments: Tensors, specs: list[keras.KerasTensor]
) -> Tensors:
    arguments = jax.lax.stop_gradient(arguments)
    if not tracing():
        return interface.host_call(function, arguments, specs)
    shapes = [jax.ShapeDtypeStruct(spec.shape, spec.dtype) for spec in specs]
    return io_callback(errors.remembering(function), shapes, arguments)


class _Census(state.Scope):
    """Notes each variable that is read or assigned."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: dict[int, keras.Variable] = {}

    def get_current_value(self, variable: keras.Variable) -> Any:
        self.seen[id(variable)] = variable
        return super().get_current_value(variable)

    def add_update(self, update: tuple[keras.Variable, Any]) -> None:
        self.seen[id(update[0])] = update[0]
        super().add_update(update)


def _variables_used(function: Callable[..., Any], *args: Any) -> list[keras.Variable]:
    """Traces `function` without running it, which also makes the variables that it builds."""
    census = _Census()

    def rehearse(*args: Any) -> None:
        function(*args)

    with census:
        jax.eval_shape(rehearse, *args)
    return list(census.seen.values())


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["pullback", "leaves"], meta_fields=["skeleton"]
)
@dataclasses.dataclass
class _Packed:
    """A nested value as a pytree that keeps masks, the order of dicts, and Python objects."""

    pullback: _Pullback | None
    leaves: Tensors
    skeleton: structure.Skeleton

    @classmethod
    def of(cls, value: Any) -> "_Packed":
        if isinstance(value, tuple) and value and isinstance(value[0], _Pullback):
            return cls(value[0], *structure.flatten(value[1:]))
        return cls(None, *structure.flatten(value))

    def open(self) -> Any:
        value = structure.unflatten(self.skeleton, self.leaves)
        return value if self.pullback is None else (self.pullback, *value)


def compile(function: Callable[..., Any]) -> Callable[..., Any]:
    variables: dict[Hashable, list[keras.Variable]] = {}

    @functools.partial(jax.jit, static_argnums=0)
    def pure(key: Hashable, values: Tensors, arguments: _Packed) -> tuple[_Packed, _Packed]:
        with state.Scope(zip(variables[key], values, strict=True)) as scope:
            result = function(*arguments.open())
        return _Packed.of(result), _Packed.of(scope.updates)

    def compiled(*args: Any) -> Any:
        arguments = _Packed.of(args)
        mailbox = arguments.pullback and arguments.pullback.mailbox
        key = (arguments.skeleton, structure.signature(arguments.leaves), mailbox)
        if key not in variables:
            variables[key] = _variables_used(lambda packed: function(*packed.open()), arguments)
        with errors.as_raised():
            values = [state.current(variable) for variable in variables[key]]
            result, updates = jax.block_until_ready(pure(key, values, arguments))
        state.commit(updates.open())
        return result.open()

    return compiled


def optimize(
    optimizer: keras.Optimizer, gradients: Tensors, weights: list[keras.Variable], *, gaps: bool
) -> None:
    if not gaps:
        pairs = zip(gradients, weights, strict=True)
        gradients = [keras.ops.zeros(w.shape, w.dtype) if g is None else g for g, w in pairs]
    if not isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        return interface.optimize(optimizer, gradients, weights, gaps=gaps)
    # Its `apply` assigns variables inside a conditional, which JAX cannot trace.
    given = dict(zip(map(id, weights), gradients, strict=True))
    weights = private.optimized_variables(optimizer)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Gradients do not exist")
        new_weights, new_slots = optimizer.stateless_apply(
            [state.current(slot) for slot in optimizer.variables],
            [given.get(id(weight)) for weight in weights],
            [state.current(weight) for weight in weights],
        )
    variables, values = [*weights, *optimizer.variables], [*new_weights, *new_slots]
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)


class _Borrowed:
    """The variables that a model's steps use although Keras does not list them for it."""

    def __init__(self) -> None:
        self.variables: list[keras.Variable] = []


class Trainer(interface.Trainer):
    def train_step(self: Any, state: Any, data: Any) -> Any:
        return self._run_stateless(super().train_step, state, data, training=True)

    def test_step(self: Any, state: Any, data: Any) -> Any:
        return self._run_stateless(super().test_step, state, data, training=False)

    def _state_groups(self: Any, training: bool) -> Iterator[list[keras.Variable]]:
        yield self.trainable_variables
        yield self.non_trainable_variables
        if training:
            yield self.optimizer.variables
        yield self.metrics_variables

    def _run_stateless(
        self, step: Callable[[Any], Any], values: Any, data: Any, *, training: bool
    ) -> Any:
        variables = itertools.chain(*self._state_groups(training))
        with state.Scope(zip(variables, itertools.chain(*values), strict=True)) as scope:
            logs = step(data)
        groups = list(self._state_groups(training))
        for variable in itertools.chain(*groups):
            scope.updates.pop(id(variable), None)
        # What is left was assigned in an eager step, or is caught by the rehearsal.
        state.commit(scope.updates)
        return logs, tuple([scope.get_current_value(v) for v in group] for group in groups)

    def _first_batch(self, iterator: Any) -> Any:
        return next(iter(iterator.data_adapter.get_jax_iterator()))

    def _build_steps(
        self: Any, batch: Any, build: Callable[[Any], None], *, training: bool
    ) -> None:
        build(batch)
        if self.run_eagerly or not self.jit_compile:
            return
        # A compiled step sees only the variables that Keras lists before the step is traced.
        name = "train_step" if training else "test_step"
        if getattr(type(self), name) is not getattr(Trainer, name):
            step = getattr(self, name)
            values = [[v.value for v in group] for group in self._state_groups(training)]
            function = functools.partial(step, tuple(values))
        else:
            function = functools.partial(getattr(interface.Trainer, name), self)
        used = _variables_used(function, batch)
        known = set(map(id, itertools.chain(*self._state_groups(training=True))))
        borrowed = vars(self).setdefault("_borrowed", _Borrowed())
        borrowed.variables += [variable for variable in used if id(variable) not in known]
        if keras.distribution.distribution() is not None:
            # Each of Keras's functions holds a sharding for every variable that it knew of.
            for phase in ("train", "test", "predict"):
                if getattr(self, f"{phase}_function") is not None:
                    getattr(self, f"make_{phase}_function")(force=True)

    def _borrowed_variables(self) -> list[keras.Variable]:
        return vars(self)["_borrowed"].variables if "_borrowed" in vars(self) else []

    def _guard(self, function: Callable[..., Any], *, uses_host: bool) -> Callable[..., Any]:
        def guarded(values: Any, iterator: Any) -> Any:
            # A step takes over the buffers that it is given, and one that calls the host can fail.
            given = _copy(values) if uses_host else values
            try:
                with errors.as_raised():
                    result = function(given, iterator)
                    return jax.block_until_ready(result) if uses_host else result
            except StopIteration:
                raise
            except BaseException:
                if not any(value.is_deleted() for value in itertools.chain(*values)):
                    private.hold_state(self, values)
                raise

        return guarded


@jax.jit
def _copy(values: Any) -> Any:
    return jax.tree.map(jax.numpy.copy, values)
