"""Tries a model on a few made-up rows, to learn whether and how its examples can be told apart.

The trial asks three questions, and runs once for each state of a model, mode and kind of data:

1. Does changing one row change another row's activations or gradients? Then it is refused.
2. Is a row's loss the same in a batch as alone?
3. Do the gradients that the layers give for the examples add up to the batch's own?

If either of the last two fails, each row gets a pass of its own through the whole model.
"""

import concurrent.futures
import dataclasses
import warnings
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NoReturn

import keras
import numpy as np
from keras import distribution, ops

from keras_extgrad import backend, private
from keras_extgrad.per_example import layout, tracing
from keras_extgrad.per_example.capture import Capture
from keras_extgrad.per_example.layout import Layout, Unit
from keras_extgrad.per_example.terms import Factors
from keras_extgrad.per_example.tracing import Trace
from keras_extgrad.protocol.context import Part
from keras_extgrad.protocol.hook import overrides
from keras_extgrad.protocol.sites import MODEL_OUTPUT, Key
from keras_extgrad.step import backward, forward, gates
from keras_extgrad.step.objective import Objective
from keras_extgrad.step.plan import Plan
from keras_extgrad.step.pull import Route
from keras_extgrad.values import state, structure, tensors
from keras_extgrad.values.types import Nested, Tensor, Tensors
from keras_extgrad.watch.cache import Cache
from keras_extgrad.watch.walk import parts_of

# The examples of the two batches, which differ in their first row.
_FIRST, _SECOND = [0, 1, 2], [3, 1, 2]

_LAYOUTS = "_extgrad_layouts"


def layout_for(plan: Plan, part: Part, **options: Any) -> Layout:
    """`options` are those of a `Route`. The model has to have been surveyed."""
    leaves, skeleton = structure.flatten((part.x, part.y, part.sample_weight))
    data = skeleton, *((len(leaf.shape), leaf.dtype) for leaf in leaves)
    key = plan, id(plan.network.outline), structure.flatten(options)[1], data
    cache = vars(plan.model).setdefault(_LAYOUTS, Cache())
    entry = cache.find([*parts_of(plan), *filter(callable, [options["loss"]])])
    # Like Keras's own `fit`, ours takes what cannot be watched to stay as it is.
    if key not in entry.results or (options["by_hand"] and not entry.snapshot.is_complete):
        specs = structure.unflatten(skeleton, map(tensors.spec_of, leaves))
        entry.results[key] = _tried(plan, specs, options)
        cache.learn(entry.snapshot)
    return entry.results[key]


def _tried(plan: Plan, specs: Nested, options: dict[str, Any]) -> Layout:
    _check_suits(plan, specs)
    # A new thread is outside whatever trace, tape, scope or replica this one is in.
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        if isinstance(own := distribution.distribution(), distribution.ModelParallel):
            # PyTorch needs one to mix sharded and plain tensors. The layouts suit only real data.
            bare = distribution.ModelParallel(layout_map=distribution.LayoutMap(own.device_mesh))
            pool.submit(distribution.set_distribution, bare)
        outcome = pool.submit(_Trial(plan, specs, options).run)
    if (error := outcome.exception()) is not None:
        error.add_note("This was in a trial of the model on made-up batches of 1 and 3 examples.")
    found = outcome.result()
    if found.units is None:
        warnings.warn(
            f"Model '{plan.model.name}' runs once for each example to find its gradient, which is "
            f"slow and holds all those gradients at once. The reason: {found.reason}",
            stacklevel=2,
        )
    return found


def _check_suits(plan: Plan, specs: Nested) -> None:
    def refuse(reason: str) -> NoReturn:
        raise ValueError(
            f"The examples of model '{plan.model.name}' cannot be told apart: {reason}"
        )

    for spec in structure.flatten(specs)[0]:
        if spec.sparse or spec.ragged or spec.dtype == "string" or not spec.shape:
            refuse(f"its data hold {spec}. Pass dense numbers, with one row for each example.")
    for part in plan.participants:
        if part.uses_host and (part in plan.hooks or overrides(part, "confirm_update")):
            refuse(f"'{part.name}' hands the whole batch to Python code. Leave it out.")
    for hook in plan.combiners:
        refuse(f"hook '{hook.name}' weighs the losses by the whole batch. Use `loss_weights`.")
    for layer in plan.layers:
        if getattr(layer, "stateful", False):
            refuse(f"layer '{layer.name}' keeps the last batch's state. Set `stateful=False`.")
    for weight in plan.model.trainable_weights:
        if weight.overwrite_with_gradient:
            refuse(f"'{weight.path}' keeps a statistic of each batch. Train without float8.")


class _Trial:
    def __init__(self, plan: Plan, specs: Nested, options: dict[str, Any]) -> None:
        self.plan, self.specs, self.options = plan, specs, options | {"by_hand": True}
        self._forward_pass, self._both_passes = _forward_pass, _both_passes
        if backend.compiler.is_pure():  # JAX would compile each operation on its own.
            self._forward_pass = backend.compiler.compile(_forward_pass)
            self._both_passes = backend.compiler.compile(_both_passes)
        is_half = any("float16" in layer.compute_dtype for layer in plan.layers)
        # For two results of the same operations, and for those of different ones.
        self.same, self.close = (1e-2, 1e-1) if is_half else (1e-4, 1e-3)

    def run(self) -> Layout:
        model = self.plan.model
        values = tracing.stand_ins([*model.variables, *model.metrics_variables])
        with state.Scope(values), backend.autodiff.full_precision():
            return self._run()

    def _run(self) -> Layout:
        first, second = self._two_batches()
        self._check_activations(first, second)
        found = layout.propose(self.plan, first.calls, first.readings)
        wrong = self._check_gradients(first, found)
        if found.units is not None and (reason := self._why_not_alone(first) or wrong):
            found = Layout(None, reason)
        statistics = tuple(self._statistics(first))
        return dataclasses.replace(found, statistics=statistics, regularized=self._regularized())

    def _regularized(self) -> float | None:
        """It is taken from made-up rows, since no example's gradient may depend on another."""
        has_own_loss = self.plan.network.has_own_loss and self.options["loss"] is None
        if not (has_own_loss and any(w.regularizer for w in self.plan.model.trainable_weights)):
            return 1.0
        parts = [tracing.made_up(self.specs, rows) for rows in (_FIRST, _SECOND)]
        a, b = (_factor_of_regularizers(self.plan, part, self.options) for part in parts)
        return a if np.isclose(a, b, self.same, 0) else None

    def _trace(self, rows: list[int], **changes: Any) -> Trace:
        part = tracing.made_up(self.specs, rows)
        return self._forward_pass(self.plan, part, self.options | changes)

    def _two_batches(self, **changes: Any) -> tuple[Trace, Trace]:
        first, second, single = (self._trace(r, **changes) for r in (_FIRST, _SECOND, _FIRST[:1]))
        tracing.mark_rows(first, single)
        return first, second

    def _pull(
        self, plan: Plan, watched: list[Key], units: dict[int, Unit] | None
    ) -> list[tuple[backward.Result, Tensors | None]]:
        """`_both_passes` for each of the two batches."""
        batches = [tracing.made_up(self.specs, rows) for rows in (_FIRST, _SECOND)]
        if plan.backward:  # A hook such as `Clip` mixes rows only once the gradient is large.
            batches = [dataclasses.replace(part, rows=part.size, size=2**-20) for part in batches]
        return [self._both_passes(plan, part, self.options, watched, units) for part in batches]

    def _losses(self) -> list[Any]:
        return structure.present(self.options["loss"] or getattr(self.plan.model, "loss", None))

    def _refuse(self, culprit: str, fix: str) -> NoReturn:
        raise ValueError(
            f"The examples of model '{self.plan.model.name}' have no gradients of their own: "
            f"{culprit} mixes the rows of a batch, so that one changes another. {fix}"
        )

    def _differ(self, first: Tensor, second: Tensor) -> bool:
        """Whether two tensors differ in the rows that their batches share."""
        a, b = (_array(tensor)[1:] for tensor in (first, second))
        scale = np.abs(a[np.isfinite(a)]).max(initial=0)
        return a.shape != b.shape or not np.allclose(a, b, 0, self.same * scale, equal_nan=True)

    # Question 1

    def _check_activations(self, first: Trace, second: Trace) -> None:
        for layer, is_ahead in self._mixing(first, second):
            fix = "If it only draws random numbers, draw them from a `SeedGenerator`."
            is_norm = isinstance(layer, keras.layers.BatchNormalization) and not is_ahead
            if self._inference_would_do():
                fix = "It does so only in training mode, so pass `training=False`."
                fix += " GroupNormalization keeps them apart in both modes." if is_norm else ""
            elif is_norm:
                fix = "Use GroupNormalization or LayerNormalization, or freeze the layer."
            self._refuse(f"{'an operation ahead of ' if is_ahead else ''}layer '{layer.name}'", fix)

    def _mixing(self, first: Trace, second: Trace) -> Iterator[tuple[keras.Layer, bool]]:
        """Each layer whose output has mixed rows, and whether its input had them already."""

        def differ(flags: tuple[bool, ...], *leaves: Any) -> bool:
            return any(self._differ(a, b) for f, a, b in zip(flags, *leaves, strict=True) if f)

        for call, twin in tracing.pairs(first, second):
            if call.by_rows and differ(call.by_rows[1], call.outputs, twin.outputs):
                yield call.layer, differ(call.by_rows[0], call.inputs, twin.inputs)

    def _inference_would_do(self) -> bool:
        """A model with a hook such as `DPSGD` has to keep its rows apart in training too."""
        if self.plan.example_hooks or not self.options["training"]:
            return False
        return not any(self._mixing(*self._two_batches(training=False)))

    def _check_gradients(self, trace: Trace, found: Layout) -> str | None:
        """Also answers question 3, with what is wrong if anything is."""
        names: dict[Key, str]
        names = {("output", id(c.layer)): c.layer.name for c in trace.calls if c.gives_rows}
        watched: list[Key] = [*names, MODEL_OUTPUT]
        results, totals = zip(*self._pull(self.plan, watched, found.units), strict=True)
        result = results[0]
        for owner, *_ in {**result.pending.ledger.of("total"), **result.pending.ledger.of("list")}:
            for layer in (layer for layer in self.plan.layers if id(layer) == owner):
                raise ValueError(
                    f"Layer '{layer.name}' trains itself from the whole batch's gradient, which no "
                    "example's gradient would count. Freeze it, or write it in Keras."
                )
        if (site := self._mixed_site(watched, results)) is None:
            return None if found.units is None else self._why_not_summing(result, totals[0])
        has_loss = trace.passed.objective.total is not None
        unhooked = self._pull(self.plan.paused, watched, None) if has_loss else []
        if self.plan.backward and not (
            unhooked and self._mixed_site(watched, [r for r, _ in unhooked])
        ):
            sites = [site] if site in self.plan.backward else self.plan.backward
            hooks = {hook.name: None for key in sites for hook, _ in self.plan.backward[key]}
            fix = "Let it treat each row alone, as `Clip(per_example=True)` does."
            self._refuse(f"hook {_either(hooks)}", fix)
        if site == MODEL_OUTPUT:
            loss = _either(getattr(f, "name", getattr(f, "__name__", f)) for f in self._losses())
            self._refuse(f"the loss {loss or 'in `compute_loss`'}", "Give each row its own loss.")
        if penalised := [call.layer.name for call in trace.calls if call.adds_loss]:
            self._refuse(f"the penalty of {_either(penalised)}", "Give each row its own penalty.")
        self._refuse(f"the derivative behind '{names.get(site, 'the input')}'", "Keep them apart.")

    def _mixed_site(self, watched: list[Key], results: Sequence[backward.Result]) -> Key | None:
        """The last site at which the change of the first row has reached another's gradient."""
        sides = [{**result.at, "inputs": result.inputs} for result in results]
        for name, key in [*reversed(list(enumerate(watched))), ("inputs", ("input", 0))]:
            leaves = [structure.present(side.get(str(name))) for side in sides]
            for a, b in zip(*leaves, strict=False):
                if tuple(a.shape[:1]) == (len(_FIRST),) and self._differ(a, b):
                    return key
        return None

    # Question 2

    def _why_not_alone(self, first: Trace) -> str | None:
        """Compares a row with three copies of it, in inference mode if training is random."""
        changes = {"training": False} if first.is_random else {}
        alone, copies = (self._trace(_FIRST[:1] * count, **changes) for count in (1, 3))
        found = [trace.passed.objective for trace in (alone, copies)]
        compared = [[objective.penalty for objective in found]]
        if not alone.is_random or not self._has_stock_loss():
            compared.append([objective.total for objective in found])
        counts = [sum(call.adds_loss for call in trace.calls) for trace in (first, alone)]
        if counts[0] == counts[1] and all(
            a is None or np.isclose(_array(a), _array(b), self.close, 1e-6) for a, b in compared
        ):
            return None
        return (
            "a batch's loss is not seen to be the mean of its examples' own losses. Let each loss "
            "and penalty be a mean over the rows, not a sum."
        )

    def _has_stock_loss(self) -> bool:
        homes = [getattr(getattr(f, "fn", f), "__module__", "keras.") for f in self._losses()]
        return not self.plan.network.has_own_loss and all(h.startswith("keras.") for h in homes)

    # Question 3

    def _why_not_summing(self, result: backward.Result, totals: Tensors | None) -> str | None:
        if totals is None:
            return "it takes a derivative through its layers. Use `kx.grad` inside a layer."
        ours, theirs = (
            [0 if gradient is None else _array(gradient) for gradient in gradients]
            for gradients in (totals, result.pending.weights)
        )
        floor = self.same * np.linalg.norm([np.linalg.norm(gradient) for gradient in theirs])
        for weight, a, b in zip(result.pending.variables, ours, theirs, strict=True):
            if not np.linalg.norm(a - b) <= self.close * np.linalg.norm(b) + floor:
                return (
                    f"on made-up rows, the gradient of '{weight.path}' is not finite, or does not "
                    "come through the outputs of the layers that use it alone."
                )
        return None

    def _statistics(self, trace: Trace) -> Iterator[str]:
        harmless = list(self.plan.model.metrics_variables)
        for layer in self.plan.layers:
            harmless += layer.weights if type(layer) is keras.layers.SpectralNormalization else []
        for key, (variable, _) in trace.passed.updates.items():
            if key not in map(id, harmless) and not private.is_seed_state(variable):
                yield variable.path


def _forward_pass(plan: Plan, part: Part, options: dict[str, Any]) -> Trace:
    return tracing.run(plan, part, **options)


def _factor_of_regularizers(plan: Plan, part: Part, options: dict[str, Any]) -> float:
    route, factors = Route(plan, **options), list[Tensor]()

    def at_gate(key: Hashable, gradients: Tensors) -> Tensors:
        factors.extend(structure.present(gradients)[:1] if key == gates.REGULARIZERS else ())
        return [None] * len(gradients)

    with backend.autodiff.random_state()():
        pullback, passed = forward.differentiate(route, part)
    if passed.objective.loss is None or passed.layout is None:
        return 1.0
    with route.pulled_by(None, at_gate):
        seeds = None, Objective(ops.ones_like(passed.objective.loss)), None
        passed.layout.pull(pullback, seeds, keep=True)
    return sum(float(_array(factor).mean()) for factor in factors)


def _both_passes(
    plan: Plan,
    part: Part,
    options: dict[str, Any],
    watched: list[Key],
    units: dict[int, Unit] | None,
) -> tuple[backward.Result, Tensors | None]:
    """The ordinary result, and the mean of the examples' gradients as `units` give them.

    That is `None` if the model has itself taken a derivative through one of the units.
    """
    names = {key: (str(place),) for place, key in enumerate(watched)}
    route = Capture(plan, units, watched=names, **options)
    with backend.autodiff.random_state()():
        pullback, passed = forward.differentiate(route, part)
        result = backward.run(pullback, passed, weights=units is not None)
    if units is None or None in route.differentiated:
        return result, None
    factors = Factors(ops.ones((len(_FIRST),)) / part.size)
    return result, [None if s is None else s.total(factors) for s in route.sums(passed.weights)]


def _array(tensor: Tensor) -> np.ndarray:
    values = ops.convert_to_numpy(backend.values.dense(tensor))
    return values if values.dtype.name in tensors.WIDE else values.astype("float32")


def _either(names: Any) -> str:
    return " or ".join(f"'{name}'" for name in dict.fromkeys(names))
