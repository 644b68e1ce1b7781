"""The loss of the whole batch over replicas, for a loss that is no sum over the rows.

Every replica gathers all results and computes the whole loss. Only the first one's counts, and its
gradient reaches the others by the derivative of the gathering.
"""

from keras import ops

from keras_extgrad import autodiff, backend
from keras_extgrad.compat import keras as private
from keras_extgrad.core import objective
from keras_extgrad.core.objective import Objective
from keras_extgrad.core.recorder import Recorder
from keras_extgrad.protocol import gathering
from keras_extgrad.protocol.part import Part
from keras_extgrad.values import state, tensors
from keras_extgrad.values.types import Nested, Tensor


def whole_of(recorder: Recorder, part: Part) -> Part:
    """The rows of all replicas, with their inputs only if someone may read those."""
    route = recorder.route
    x = part.x if route.loss is None and route.plan.network.has_own_loss else None
    return part.of_all_replicas(*gathering.gathered((x, part.y, part.sample_weight)))


def objective_of(
    recorder: Recorder, part: Part, whole: Part, output: Nested
) -> tuple[Objective, Exception | None]:
    """`objective.of` for `part`, given the `output` of the `whole` batch."""
    scope = private.stateless_scope()
    before = dict(scope.updates)
    with private.swapped(recorder.phase, part=whole):
        found, error = objective.of(recorder.route, whole, output)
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
