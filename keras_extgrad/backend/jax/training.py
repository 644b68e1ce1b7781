"""Keras's training loop on JAX, whose steps take and return the values of all variables."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import keras

from keras_extgrad.compat import keras as private
from keras_extgrad.values import state as states
from keras_extgrad.values.types import Nested, Tensors

from .. import errors, interface
from .autodiff import explaining_leaks
from .compiler import variables_used


class Replicas(interface.Replicas):
    def processes(self) -> int:
        return jax.process_count()


class Training(interface.Training):
    def optimize(
        self,
        optimizer: keras.Optimizer,
        gradients: Tensors,
        weights: list[keras.Variable],
        *,
        gaps: bool,
        jit: bool,
    ) -> None:
        if not gaps:
            pairs = zip(gradients, weights, strict=True)
            gradients = [keras.ops.zeros(w.shape, w.dtype) if g is None else g for g, w in pairs]
        if not isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
            return super().optimize(optimizer, gradients, weights, gaps=gaps, jit=jit)
        # Its `apply` assigns variables inside a conditional, which JAX cannot trace.
        given = dict(zip(map(id, weights), gradients, strict=True))
        weights = private.optimized_variables(optimizer)
        with private.skipping_gaps(optimizer):
            new_weights, new_slots = optimizer.stateless_apply(
                [states.current(slot) for slot in optimizer.variables],
                [given.get(id(weight)) for weight in weights],
                [states.current(weight) for weight in weights],
            )
        variables, values = [*weights, *optimizer.variables], [*new_weights, *new_slots]
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value)

    def guard(
        self, model: keras.Model, function: Callable[..., Any], *, uses_host: bool
    ) -> Callable[..., Any]:
        def guarded(values: Any, iterator: Any) -> Any:
            # A step takes over the buffers that it is given, and one that calls the host can fail.
            given = _copy(values) if uses_host else values
            try:
                with errors.as_raised(), explaining_leaks():
                    result = function(given, iterator)
                    return jax.block_until_ready(result) if uses_host else result
            except StopIteration:
                raise
            except BaseException:
                if not any(value.is_deleted() for value in itertools.chain(*values)):
                    private.hold_state(model, values)
                raise

        return guarded


def state_groups(model: keras.Model, training: bool) -> Iterator[list[keras.Variable]]:
    yield model.trainable_variables
    yield model.non_trainable_variables
    if training:
        yield model.optimizer.variables
    yield model.metrics_variables


class _Borrowed:
    """The variables that a model's steps use although Keras does not list them for it."""

    def __init__(self) -> None:
        self.variables: list[keras.Variable] = []


class Trainer(interface.Trainer):
    def train_step(self, state: tuple[Tensors, ...], data: Nested) -> Any:
        return self._run_stateless(state, data, training=True)

    def test_step(self, state: tuple[Tensors, ...], data: Nested) -> Any:
        return self._run_stateless(state, data, training=False)

    def _step_on(self, data: Nested, *, training: bool) -> Any:
        step = self._train_on if training else self._test_on
        return step(*keras.utils.unpack_x_y_sample_weight(data))

    def _run_stateless(self, values: tuple[Tensors, ...], data: Nested, *, training: bool) -> Any:
        variables = itertools.chain(*state_groups(self, training))
        with states.Scope(zip(variables, itertools.chain(*values), strict=True)) as scope:
            logs = self._step_on(data, training=training)
        groups = list(state_groups(self, training))
        for variable in itertools.chain(*groups):
            scope.updates.pop(id(variable), None)
        # What is left was assigned in an eager step, or is caught by the rehearsal.
        states.commit(scope.updates)
        return logs, tuple([scope.get_current_value(v) for v in group] for group in groups)

    def _first_batch(self, iterator: Any) -> Nested:
        return next(iter(iterator.data_adapter.get_jax_iterator()))

    def _build_steps(
        self, batch: Nested, build: Callable[[Nested], None], *, training: bool
    ) -> None:
        build(batch)
        is_unbuilt = training and not self.optimizer.built
        if not is_unbuilt and (self.run_eagerly or not self.jit_compile):
            return
        # A compiled step sees only the variables that Keras lists before the step is traced.
        name = "train_step" if training else "test_step"
        if getattr(type(self), name) is not getattr(Trainer, name):
            values = [[v.value for v in group] for group in state_groups(self, training)]
            function = functools.partial(getattr(self, name), tuple(values))
        else:
            function = functools.partial(self._step_on, training=training)
        used = variables_used(function, batch)
        if training and not self.optimizer.built:  # Only that step has built the layers.
            self.optimizer.build(self.trainable_variables)
        known = set(map(id, itertools.chain(*state_groups(self, training=True))))
        borrowed = self.__dict__.setdefault("_borrowed", _Borrowed())
        borrowed.variables += [variable for variable in used if id(variable) not in known]
        if keras.distribution.distribution() is not None:
            # Each of Keras's functions holds a sharding for every variable that it knew of.
            private.retrace(self)

    def _borrowed_variables(self) -> list[keras.Variable]:
        return vars(self)["_borrowed"].variables if "_borrowed" in vars(self) else []


@jax.jit
def _copy(values: Any) -> Any:
    return jax.tree.map(jax.numpy.copy, values)
