"""The results of a part in a form that adds up: its output, its `add_loss` values, its logits."""

from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from keras_extgrad import backend
from keras_extgrad.batch import analysis, reductions
from keras_extgrad.batch.reductions import Reduction
from keras_extgrad.compat import keras as private
from keras_extgrad.core import logits
from keras_extgrad.core.plan import Plan
from keras_extgrad.protocol.part import Part
from keras_extgrad.values import structure, tensors
from keras_extgrad.values.types import Nested, Tensor, Tensors


class Results:
    """How the results of the forward pass that has just given `output` nest. It holds no tensor.

    Attributes:
        origins: What made each tensor of the output from its logits, if anything.
        has_rows: For each flat result, whether the parts' are joined, and not added.
        added: Where the `add_loss` values are among the flat results.
    """

    def __init__(self, plan: Plan, part: Part, output: Nested) -> None:
        leaves, self._skeleton = structure.flatten(output)
        added = private.stateless_scope().losses
        self._model = plan.model
        self._owners = private.owners_of(added, self._model)
        self._dtypes = list(map(tensors.dtype_of, leaves + added))
        found = _reductions(plan, part, leaves, added)
        self.origins = {p: o for p, o in logits.split(leaves)[1].items() if found[p].has_rows}
        self._reductions = found + [found[place] for place in self.origins]
        self.has_rows = [one.has_rows for one in self._reductions]
        self.added = slice(len(leaves), len(found))

    def flatten(self, output: Nested) -> Tensors:
        """Takes the `add_loss` values from the scope in progress."""
        leaves = structure.flatten(output)[0]
        behind = logits.split([leaves[place] for place in self.origins])[0]
        flat = [*leaves, *private.stateless_scope().losses, *behind]
        pairs = zip(flat, self._reductions, strict=True)
        return [one.by_rows(v) if one.has_rows else tensors.widen(v) for v, one in pairs]

    def weighed(self, flat: Tensors, part: Part) -> Tensors:
        """`flat` with each mean over the rows of `part` as its share of the whole batch's."""
        pairs = zip(flat, self._reductions, strict=True)
        return [v if one.is_sum or one.is_joined else _times(v, part.share) for v, one in pairs]

    def nest(self, flat: Tensors) -> Any:
        """The reverse of `flatten`. It puts the `add_loss` values into the scope in progress."""
        flat = [one.as_given(value) for value, one in zip(flat, self._reductions, strict=True)]
        values = [tensors.cast(*pair) for pair in zip(flat, self._dtypes, strict=False)]
        logits.join(values, flat[self.added.stop :], self.origins)
        self._replace_added(values[self.added])
        return structure.unflatten(self._skeleton, values[: self.added.start])

    def keep_sums_whole(self, part: Part) -> None:
        """Makes up for the share of `part`, by which its whole loss is going to be weighted."""

        def inverse(dtype: str) -> Tensor:
            return ops.divide_no_nan(ops.ones((), dtype), part.share(dtype))

        pairs = zip(private.stateless_scope().losses, self._reductions[self.added], strict=True)
        self._replace_added(
            [_times(tensors.widen(v), inverse) if r.is_sum else v for v, r in pairs]
        )

    def _replace_added(self, values: Tensors) -> None:
        if values:
            private.clear_losses(self._model)
        for owner, value in zip(self._owners, values, strict=True):
            keras.Layer.add_loss(owner, value)


def _times(value: Tensor, factor: Callable[[str], Tensor]) -> Tensor:
    """`factor` takes a dtype. A part without rows has the factor 0, and NaN for each mean."""
    own = backend.values.here(factor(tensors.floatx_for([value])), value)
    product = value * tensors.cast(own, tensors.dtype_of(value))
    return ops.where(ops.equal(own, 0), ops.zeros_like(product), product)


def _reductions(plan: Plan, part: Part, outputs: Tensors, added: Tensors) -> list[Reduction]:
    for anew in (False, True):  # The model may have changed since its reductions were found.
        found = analysis.of(plan, part, anew=anew)
        if found and (len(found.outputs), len(found.added)) == (len(outputs), len(added)):
            return found.all
        if not added and all(len(leaf.shape) for leaf in outputs) and (anew or not found):
            return [Reduction("", has_rows=True)] * len(outputs)
    raise ValueError(
        f"Model '{plan.model.name}' gives values without rows, such as those of `add_loss`, "
        "and it does not run alike on other rows, which would show whether they are sums or "
        f"means. {reductions.WAYS_OUT}"
    )
