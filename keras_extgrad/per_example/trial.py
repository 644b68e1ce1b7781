"""Refuses a model whose examples have no gradients of their own.

Code that `rowwise` does not know gets one row at a time, so no row can change another. But a layer
that is meant to compare rows would then silently compute something else. So such code is first
tried on two made-up batches that differ in one row, and is refused by name if another row changes.
No result rests on a trial that finds nothing, or that cannot run.
"""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import keras
import numpy as np
from keras import ops

from keras_extgrad import backend
from keras_extgrad.batch import passes
from keras_extgrad.compat import keras as private
from keras_extgrad.core import backward, dry_run
from keras_extgrad.core.plan import Plan
from keras_extgrad.per_example import capture, memory, rowwise, tracing
from keras_extgrad.per_example.tracing import Call
from keras_extgrad.protocol.hook import overrides
from keras_extgrad.protocol.part import Part
from keras_extgrad.protocol.sites import MODEL_OUTPUT, Key
from keras_extgrad.values import state, structure, tensors
from keras_extgrad.values.types import Nested, Tensor
from keras_extgrad.watch import undo
from keras_extgrad.watch.snapshots import Snapshot

# The examples of the two batches, which differ in their first row.
_FIRST, _SECOND = [0, 1, 2], [3, 1, 2]


def check_suits(plan: Plan, part: Part) -> None:
    """Refuses what can be told without running the model."""

    def refuse(reason: str) -> NoReturn:
        raise ValueError(
            f"The examples of model '{plan.model.name}' cannot be told apart: {reason}"
        )

    leaves = structure.flatten((part.x, part.y, part.sample_weight))[0]
    for spec in map(tensors.spec_of, leaves):
        if spec.sparse or spec.ragged or spec.dtype == "string" or not spec.shape:
            refuse(f"its data hold {spec}. Pass dense numbers, with one row for each example.")
    if len(sizes := {leaf.shape[0] for leaf in leaves} - {None}) > 1:
        refuse(f"its data have {sorted(sizes)} rows. Give each array one row for each example.")
    for one in plan.participants:
        if one.uses_host and (one in plan.hooks or overrides(one, "confirm_update")):
            refuse(f"'{one.name}' hands the whole batch to Python code. Leave it out.")
    for hook in plan.combiners:
        refuse(f"hook '{hook.name}' weighs the losses by the whole batch. Use `loss_weights`.")
    for layer in plan.layers:
        if getattr(layer, "stateful", False):
            refuse(f"layer '{layer.name}' keeps the last batch's state. Set `stateful=False`.")
        if plan.training and isinstance(layer, rowwise.MIXERS):
            refuse(f"layer '{layer.name}' mixes the rows of a batch in training. Leave it out.")
    for weight in plan.model.trainable_weights:
        if weight.overwrite_with_gradient:
            refuse(f"'{weight.path}' keeps a statistic of each batch. Train without float8.")


def run(plan: Plan, part: Part, before: Snapshot) -> None:
    """Raises if made-up rows change one another.

    Args:
        plan: The model and its hooks.
        part: Rows whose shapes the made-up ones get.
        before: The model's Python state.
    """
    specs = tracing.specs_of(part)
    found = dry_run.in_new_thread(_Trial(plan, specs, before).run)
    if found is not None:
        raise ValueError(
            f"The examples of model '{plan.model.name}' have no gradients of their own: "
            f"{found[0]} mixes the rows of a batch, so that one changes another. {found[1]}"
        )


class _Trial:
    """Its methods give what mixes rows and the way out, or `None`."""

    def __init__(self, plan: Plan, specs: Nested, before: Snapshot) -> None:
        self.before = before
        self.plan, self.specs = plan.but(by_hand=True, watched={}), specs
        self._forward_pass, self._both_passes = tracing.run, _both_passes
        if backend.compiler.is_pure():  # JAX would compile each operation on its own.
            self._forward_pass = backend.compiler.compile(tracing.run)
            self._both_passes = backend.compiler.compile(_both_passes)
        self.rounding = 1e-2 if any("float16" in x.compute_dtype for x in plan.layers) else 1e-4

    def run(self) -> tuple[str, str] | None:
        model = self.plan.model
        values = dry_run.stand_ins([*model.variables, *model.metrics_variables])
        # The real rows may be valid where made-up ones are not. If they are not, they will raise.
        with (
            contextlib.suppress(Exception),
            state.Scope(values),
            undo.undoing(model),
            backend.autodiff.full_precision(),
        ):
            first, second = self._two_batches()
            return self._in_activations(first, second) or self._in_gradients(first)
        return None

    def _isolated(self, function: Any, plan: Plan, *args: Any) -> Any:
        with memory.forgetting(self.plan, self.before):
            return function(plan, *args)

    def _trace(self, rows: list[int], **changes: Any) -> list[Call]:
        part = tracing.made_up(self.specs, rows)
        return self._isolated(self._forward_pass, self.plan.but(**changes), part)

    def _two_batches(self, **changes: Any) -> tuple[list[Call], list[Call]]:
        first, second, single = (self._trace(r, **changes) for r in (_FIRST, _SECOND, _FIRST[:1]))
        tracing.mark_rows(first, single, len(_FIRST))
        return first, second

    def _differ(self, first: Tensor, second: Tensor, *, up_to_factor: bool = False) -> bool:
        """Whether two tensors differ in the rows that their batches share."""
        a, b = (_array(tensor)[1:] for tensor in (first, second))
        if up_to_factor:
            a, b = (values / (np.linalg.norm(values) or 1) for values in (a, b))
        scale = np.abs(a[np.isfinite(a)]).max(initial=0)
        return a.shape != b.shape or not np.allclose(a, b, 0, self.rounding * scale, equal_nan=True)

    # The forward pass

    def _in_activations(self, first: list[Call], second: list[Call]) -> tuple[str, str] | None:
        for layer, is_ahead in self._mixing(first, second):
            if any(self._mixing(first, self._trace(_FIRST))):
                return None  # It draws from a generator that does not repeat.
            fix = "Let it treat each row alone."
            is_norm = isinstance(layer, keras.layers.BatchNormalization) and not is_ahead
            if self._inference_would_do():
                fix = "It does so only in training mode, so pass `training=False`."
                fix += " GroupNormalization keeps them apart in both modes." if is_norm else ""
            elif is_norm:
                fix = "Use GroupNormalization or LayerNormalization, or freeze the layer."
            return f"{'an operation ahead of ' if is_ahead else ''}layer '{layer.name}'", fix
        return None

    def _mixing(self, first: list[Call], second: list[Call]) -> Iterator[tuple[keras.Layer, bool]]:
        """Each layer whose output has mixed rows, and whether its input had them already."""

        def differ(flags: tuple[bool, ...], *leaves: Any) -> bool:
            return any(self._differ(a, b) for f, a, b in zip(flags, *leaves, strict=True) if f)

        for call, twin in tracing.pairs(first, second):
            if call.by_rows and differ(call.by_rows[1], call.outputs, twin.outputs):
                yield call.layer, differ(call.by_rows[0], call.inputs, twin.inputs)

    def _inference_would_do(self) -> bool:
        """A model with a hook such as `DPSGD` has to keep its rows apart in training too."""
        if self.plan.example_hooks or not self.plan.training:
            return False
        return not any(self._mixing(*self._two_batches(training=False)))

    # The backward pass

    def _pull(self, plan: Plan, watched: list[Key], *rows: list[int]) -> list[backward.Result]:
        batches = [tracing.made_up(self.specs, batch) for batch in rows]
        if plan.gradient_hooks:  # A hook such as `Clip` mixes rows only once the gradient is large.
            batches = [dataclasses.replace(part, rows=part.size, size=2**-20) for part in batches]
        return [self._isolated(self._both_passes, plan, b, watched) for b in batches]

    def _in_gradients(self, calls: list[Call]) -> tuple[str, str] | None:
        plan, names = self.plan, dict[Key, str]()
        names.update({("output", id(c.layer)): c.layer.name for c in calls if c.gives_rows})
        watched: list[Key] = [*names, MODEL_OUTPUT]
        results = self._pull(plan, watched, _FIRST, _SECOND)
        if (site := self._mixed_site(watched, results)) is None:
            return None
        if self._mixed_site(watched, [results[0], *self._pull(plan, watched, _FIRST)]):
            return None  # It draws from a generator that does not repeat.
        if plan.gradient_hooks:
            has_loss = results[0].pending.loss is not None
            results = (
                self._pull(plan.but(paused=True), watched, _FIRST, _SECOND) if has_loss else []
            )
            if not results or (unhooked := self._mixed_site(watched, results)) is None:
                sites = [site] if site in plan.gradient_hooks else plan.gradient_hooks
                hooks = _either(hook.name for key in sites for hook, _ in plan.gradient_hooks[key])
                fix = "Let it treat each row alone, as `Clip(per_example=True)` does."
                return f"hook {hooks}", fix
            site = unhooked
        if site == MODEL_OUTPUT:
            # A loss that only divides by a count, such as of its labels, is still each row's own.
            if self._mixed_site(watched, results, up_to_factor=True) != MODEL_OUTPUT:
                return None
            losses = structure.present(plan.loss or private.given_loss(plan.model))
            loss = _either(getattr(f, "name", getattr(f, "__name__", f)) for f in losses)
            return f"the loss {loss or 'in `compute_loss`'}", "Give each row its own loss."
        if penalised := [call.layer.name for call in calls if call.adds_loss]:
            return f"the penalty of {_either(penalised)}", "Give each row its own penalty."
        return f"the derivative behind '{names.get(site, 'the input')}'", "Keep them apart."

    def _mixed_site(
        self, watched: list[Key], results: Sequence[backward.Result], **options: bool
    ) -> Key | None:
        """The last site at which the change of the first row has reached another's gradient."""
        sides = [{**result.at, "inputs": result.inputs} for result in results]
        for name, key in [*reversed(list(enumerate(watched))), ("inputs", ("input", 0))]:
            leaves = [structure.present(side.get(str(name))) for side in sides]
            for a, b in zip(*leaves, strict=False):
                if tuple(a.shape[:1]) == (len(_FIRST),) and self._differ(a, b, **options):
                    return key
        return None


def _both_passes(plan: Plan, part: Part, watched: list[Key]) -> backward.Result:
    plan = capture.of_rows(plan).but(watched={key: (str(at),) for at, key in enumerate(watched)})
    with dry_run.without_effect(plan.model):
        return backward.run(*passes.differentiate(plan, part), weights=False)


def _array(tensor: Tensor) -> np.ndarray:
    values = ops.convert_to_numpy(backend.values.dense(tensor))
    return values if values.dtype.name in tensors.WIDE else values.astype("float32")


def _either(names: Any) -> str:
    return " or ".join(f"'{name}'" for name in dict.fromkeys(names))
