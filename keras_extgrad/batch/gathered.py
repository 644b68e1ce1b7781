"""The loss of the whole batch over replicas, for a loss that is no sum over the rows.

Every replica gathers all results and computes the whole loss. Only the first one's counts, and its
gradient reaches the others by the derivative of the gathering.
"""

from keras import ops

from keras_extgrad import autodiff, backend
from keras_extgrad.compat import keras as private
from keras_extgrad.core import loss
from keras_extgrad.core.forward import Forward
from keras_extgrad.core.objective import Objective
from keras_extgrad.core.plan import Plan
from keras_extgrad.protocol import gathering
from keras_extgrad.protocol.part import Part
from keras_extgrad.values import state, tensors
from keras_extgrad.values.types import Nested, Tensor


def whole_of(plan: Plan, part: Part) -> Part:
    """The rows of all replicas, with their inputs only if someone may read those."""
    x = part.x if plan.loss is None and plan.hookset.has_own_loss else None
    return gathering.whole_of(part, *gathering.gathered((x, part.y, part.sample_weight)))


def objective_of(
    forward: Forward, part: Part, whole: Part, output: Nested
) -> tuple[Objective, Exception | None]:
    """`loss.compute` for `part`, given the `output` of the `whole` batch."""
    scope = private.stateless_scope()
    before = dict(scope.updates)
    with private.swapped(forward, part=whole), backend.replicas.as_one():
        found, error = loss.compute(forward, whole, output)
    for key, (variable, value) in scope.updates.items():
        if variable.aggregation == "sum":  # The counters of metrics add up over the replicas.
            old = before[key][1] if key in before else _outside(scope, variable)
            scope.updates[key] = variable, ops.where(whole.counts, value, old)

    def once(value: Tensor) -> Tensor:
        """It shows as this replica's share, and has the whole gradient or none."""
        value = ops.sum(value)
        counts, share = (
            backend.values.here(tensors.cast(factor, tensors.dtype_of(value)), value)
            for factor in (whole.counts, part.share(tensors.floatx_for([value])))
        )
        fixed = autodiff.detach(value)
        return autodiff.attach(value * counts, fixed * share, (), lambda _, gradient: gradient)

    return found.mapped(once), error


def _outside(scope: state.Scope, variable: Nested) -> Tensor:
    with private.in_scope(scope.parent):
        return ops.convert_to_tensor(state.current(variable))
