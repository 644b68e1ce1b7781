"""Runs a model on a few rows, made-up or real, and changes nothing."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_extgrad import autodiff, backend
from keras_extgrad.compat import keras as private
from keras_extgrad.core import dry_run, interception
from keras_extgrad.core.forward import Forward
from keras_extgrad.core.plan import Plan
from keras_extgrad.inside import recompute
from keras_extgrad.protocol.hook import Participant
from keras_extgrad.protocol.part import Part
from keras_extgrad.values import state, structure, tensors
from keras_extgrad.values.types import Nested, Tensor, Tensors

# The rows of the two pieces of a trial.
ROWS = 3, 4


class Unsplittable(ValueError):
    """The model gives a result of which no micro-batch or replica can give its part."""


def _in_inference_mode(_: Forward, call: Callable[..., Nested]) -> Callable[..., Nested]:
    """Runs Keras's own layers in the mode in which they draw nothing and keep rows apart."""

    def inferring(layer: keras.Layer, /, *args: Any, **kwargs: Any) -> Nested:
        is_stock = all(map(private.is_stock, (layer, *private.sublayers(layer, recursive=True))))
        is_foreign = isinstance(layer, Participant | keras.layers.TorchModuleWrapper)
        if not ((is_stock or is_foreign) and private.takes_training(layer)):
            return call(layer, *args, **kwargs)
        with private.same_call_context()():  # The layers after it would inherit its mode.
            return call(layer, *args, **{**kwargs, "training": False})

    return inferring


def run(
    plan: Plan, part: Part, values: state.Values | None = None
) -> tuple[Tensors, Tensors, state.Updates]:
    """The output's tensors, the `add_loss` values, and the assignments, which are not made.

    `values` are those of weights that are being differentiated.
    """
    recording = plan.recording and not any(isinstance(p, Participant) for p in plan.layers)
    plan = copy.copy(plan.plain(training=plan.training, recording=recording))
    # A hook that talks to the host would take this for a step.
    hooks = plan.activation_hooks.items()
    plan.activation_hooks = {key: [p for p in own if not p[0].uses_host] for key, own in hooks}
    part = Part(part.x, part.y, part.sample_weight, tensors.batch_size(part.x))
    with (
        interception.changed(repeating=True, paused=True),
        backend.autodiff.scope(values or ()) as scope,
        contextlib.nullcontext() if values else backend.autodiff.unrecorded(),
        Forward(plan, part, around=_in_inference_mode).observing(),
    ):
        output = plan.hookset.call(part.x, plan.training)
    return structure.flatten(output)[0], list(scope.losses), scope.updates


def totals(plan: Plan, part: Part) -> tuple[Tensors, state.Updates]:
    """The results in at least float32, with those that have rows left as they are."""
    outputs, added, updates = run(plan, part)
    added = [ops.sum(tensors.widen(value)) for value in added]
    return autodiff.detach(
        [tensors.widen(backend.values.entries(v)) for v in outputs] + added
    ), updates


def slopes(plan: Plan, part: Part, seeds: dict[int, float]) -> dict[int, np.ndarray]:
    """For the results at some places, a sketch of the weights' gradient from a seed."""
    scope, thread = private.stateless_scope(), private.thread_state()

    def apart() -> dict[int, np.ndarray]:
        with private.in_scope(scope), private.as_in_thread(thread):
            return _slopes(plan, part, seeds)

    # In a thread that has stepped outside a trace, TensorFlow's tapes record nothing.
    return dry_run.in_new_thread(apart)


def _slopes(plan: Plan, part: Part, seeds: dict[int, float]) -> dict[int, np.ndarray]:
    weights = plan.model.trainable_weights

    def function(values: Tensors) -> tuple[Tensors, Nested]:
        outputs, added, _ = run(plan, part, list(zip(weights, values, strict=True)))
        return [ops.sum(tensors.widen((outputs + added)[place])) for place in seeds], ()

    sums, _, pullback = autodiff.vjp(function, list(map(backend.autodiff.source, weights)))
    found = {}
    for place, seed in seeds.items():
        own = [
            ops.full_like(s, seed) if p == place else None for p, s in zip(seeds, sums, strict=True)
        ]
        gradients = [backend.values.dense(g) for g in pullback(own, keep=True) if g is not None]
        sketch = [tensors.to_numpy(rows).ravel() for rows in recompute.sketch(gradients)]
        found[place] = np.concatenate([[0], *sketch]) / seed
    return found


# Made-up rows


def specs(part: Part, rows: int) -> Nested:
    def with_rows(leaf: Tensor) -> keras.KerasTensor:
        spec = tensors.spec_of(leaf)
        return tensors.reshaped(spec, (rows, *spec.shape[1:]) if spec.shape else ())

    return structure.map_tensors(with_rows, (part.x, part.y, part.sample_weight))


@contextlib.contextmanager
def trying(plan: Plan) -> Iterator[None]:
    """The context of a trial on made-up rows, which runs at once and may fail."""
    with backend.compiler.outside_trace(), private.isolated(), backend.compiler.rehearsing():
        try:
            with state.Scope(dry_run.stand_ins(plan.model.variables, for_zeros=True)):
                yield
        except Unsplittable:
            raise
        except Exception:
            return
        finally:
            dry_run.initialize_variables()


def made_up(part: Part, rows: int, scale: float) -> Part:
    """Rows of unequal lengths, padded with zeros. At a `scale` of 1, they lie from 0 to 1."""
    random = np.random.default_rng(rows)

    def made_up(spec: keras.KerasTensor) -> Tensor:
        shape = [size or dry_run.OPEN_SIZE for size in spec.shape]
        values = np.ones(shape)
        if tensors.is_float(spec):
            values = (
                random.uniform(0.05, 0.95, shape) if scale == 1 else random.normal(0, scale, shape)
            )
        if len(shape) > 1 and scale == 1:
            # The pieces differ in their mean length, so that a mean over positions shows.
            longest = shape[1] if rows == ROWS[0] else (shape[1] + 1) // 2
            for row in range(rows):
                values[row, max(longest - row, 1) :] = 0
        return backend.values.from_dense(tensors.cast(values, spec.dtype), spec)

    return Part(*structure.map_tensors(made_up, specs(part, rows)))


def together(*parts: Part) -> Part:
    return Part(*structure.map_tensors(joined, *((p.x, p.y, p.sample_weight) for p in parts)))


def joined(*leaves: Tensor) -> Tensor:
    """The rows of `leaves`, one after another. A value without rows is taken from the first."""
    return backend.values.join_rows(leaves) if len(leaves[0].shape) else leaves[0]


# Real rows


def ends(part: Part, count: int, limit: int | None) -> tuple[Part, Part]:
    """The first and the last of `count` or two pieces, of one size that is at most `limit`."""
    counts = [tensors.rows(leaf) for leaf in structure.flatten(part.x)[0] if len(leaf.shape)]
    minimum: Any = min if all(isinstance(rows, int) for rows in counts) else ops.minimum
    rows = functools.reduce(minimum, counts)
    size = (rows - 1) // max(count, 2) + 1
    size = size if limit is None else minimum(size, limit)
    return Part(**taken(part, 0, size)), Part(**taken(part, rows - size, rows))


def taken(part: Part, start: Any, stop: Any) -> dict[str, Any]:
    def take(leaf: Tensor) -> Tensor:
        return backend.values.take_rows(leaf, start, stop) if len(leaf.shape) else leaf

    return structure.map_tensors(take, {n: getattr(part, n) for n in ("x", "y", "sample_weight")})
