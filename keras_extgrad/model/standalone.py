"""Runs a hook outside any model's step."""

import dataclasses
import functools
import json
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_extgrad import backend
from keras_extgrad.batch import replicas
from keras_extgrad.compat import keras as private
from keras_extgrad.core import logs, update
from keras_extgrad.model import saving
from keras_extgrad.model.traces import Traces, runs_in_place
from keras_extgrad.protocol import copies
from keras_extgrad.protocol.context import Phase
from keras_extgrad.protocol.hook import GradientHook, ModelSpec, optimizers_of
from keras_extgrad.values import structure, tensors
from keras_extgrad.values.types import Nested, Tensor


class StandaloneHook(GradientHook):
    """A hook that offers methods to call by hand, whether or not it is in a model's `hooks`.

    If no model has built it, its first `run_alone` does, for one site named `"output"`, and with
    `None` for the inputs and outputs in `spec`.
    """

    def __init__(self, *, at: Any = None, name: str | None = None) -> None:
        super().__init__(at=at, name=name)
        self._traces = Traces()

    def run_alone(
        self,
        method: Callable[..., Any],
        activation: Any,
        *args: Any,
        y: Any = None,
        sample_weight: Any = None,
        at: Any = None,
    ) -> tuple[Any, dict[str, Any]]:
        """Runs `method(*args, ctx)` as a compiled step, then `on_update` if it accumulated.

        Args:
            method: One of the hook's methods. Its `ctx` has no `step` and no `output_gradient`.
            activation: `ctx.activation`.
            *args: Nested tensors, or arrays of any framework.
            y: `ctx.y`.
            sample_weight: `ctx.sample_weight`.
            at: The name of the site, if the hook has several.

        Returns:
            The result of `method`, and what it logged, by key.
        """
        if self.needs_labels and y is None:
            raise ValueError(f"Hook '{self.name}' needs labels, but `y` is None. Pass `y`.")
        data = [tensors.as_batch(value) for value in (activation, y, sample_weight, *args)]
        data = structure.map_tensors(backend.values.here, data)
        if not self.built:
            self._build_alone(*tensors.for_any_batch(tensors.spec_of(data[:2])))
        arguments: Any = method.__name__, self._site(at), self._skips_overflow(), *data
        if runs_in_place(*self._settings.models):
            result, means, faults = self._step(*arguments)
        else:
            objects = [self, *private.sublayers(self, recursive=True)]
            objects += [*self.weights, *optimizers_of(self), getattr(method, "__func__", method)]
            result, means, faults = self._traces.call(objects, self._step, *arguments)
        if backend.compiler.can_raise():
            backend.compiler.asserting(faults)
        return result, means

    def _step(self, *arguments: Any) -> tuple[Nested, dict[str, Tensor], dict[str, Tensor]]:
        """A method, so that the hook is no argument, which a compiler's cache would keep alive."""
        return _step(self, *arguments)

    def _site(self, at: Any) -> str:
        assert self.spec is not None
        names, name = list(self.spec.sites), getattr(at, "name", at)
        matches = [known for known in names if name in (None, known)]
        matches = matches or [known for known in names if known.endswith(f"/{name}")]
        if len(matches) != 1:
            raise ValueError(
                f"Hook '{self.name}' has the sites {names}, but `at` is {name!r}. Name one of them."
            )
        return matches[0]

    def _skips_overflow(self) -> bool:
        optimizers = [getattr(model, "optimizer", None) for model in self._settings.models]
        return keras.config.dtype_policy().compute_dtype == "float16" or any(
            isinstance(optimizer, keras.optimizers.LossScaleOptimizer) for optimizer in optimizers
        )

    def _build_alone(self, activation: Any, labels: Any) -> None:
        if self._settings.models and len(self.at) > 1:
            raise ValueError(
                f"Hook '{self.name}' has several sites, and its model has not built it yet. "
                "Call the model's `record`, `gradients` or `fit` first."
            )
        name = self.at[0].name if self.at else "output"
        self.spec = ModelSpec(None, labels, None, {name: activation})
        with backend.compiler.outside_trace(), private.isolated():
            self.build({name: structure.map_present(lambda spec: tuple(spec.shape), activation)})

    def save_own_variables(self, store: Any) -> None:
        """Adds what it takes to build the hook again, if no model will."""
        super().save_own_variables(store)
        if self.spec is not None and self.spec.inputs is None:
            specs = saving.store_specs([*self.spec.sites.values(), self.spec.labels])
            store["specs"] = np.frombuffer(json.dumps(specs).encode(), np.uint8)

    def load_own_variables(self, store: Any) -> None:
        values = {key: store[key] for key in store.keys()}  # noqa: SIM118
        if (specs := values.pop("specs", None)) is not None and not self.built:
            self._build_alone(*saving.restore_specs(json.loads(np.asarray(specs).tobytes())))
        super().load_own_variables(values)


def _no_step() -> Tensor:
    raise ValueError("A hook that runs by hand, outside any model's step, has no `ctx.step`.")


def _step(
    hook: GradientHook, method: str, site: str, skips_overflow: bool, activation: Nested, *data: Any
) -> tuple[Nested, dict[str, Tensor], dict[str, Tensor]]:
    y, sample_weight, *args = data
    part = dataclasses.replace(replicas.part_of(activation, y, sample_weight), x=None)
    new_phase = functools.partial(Phase, part, _no_step, skips_overflow=skips_overflow)
    phase = new_phase()
    ctx = phase.context(hook, site, activation, 0)
    ctx.arrived = True
    result = getattr(hook, method)(*copies.own(args), ctx)

    ledger = replicas.summed_ledger(phase.ledger)
    failures = [*ledger.of("fault").values(), *ledger.of("overflow").values()]
    if ledger.of("total") or ledger.of("list"):
        sound = ops.equal(sum(failures, ops.zeros(())), 0)
        on_update = functools.partial(update.tell, hook, ledger, new_phase())
        replicas.once(lambda: backend.compiler.when(sound, on_update))
    means: dict[str, Tensor] = {}
    if logged := ledger.of("log"):
        keys = [label.removeprefix(f"{hook.name}/") for label in logs.labels(logged)]
        means = logs.means(keys, logs.stacked(logged, None))
    return result, means, ledger.of("fault")
