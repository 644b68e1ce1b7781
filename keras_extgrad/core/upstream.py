"""Refuses a loss whose derivative ignores the gradient that it is given.

A loss is scaled, or weighed against other parts of a batch, through the gradient that its backward
pass starts from. A hand-written derivative that leaves this factor out works in plain `fit`, where
it is 1. One more pass finds that on the real batch: it starts from 0, and must bring only zeros.
"""

from collections.abc import Hashable

from keras import ops

from keras_extgrad import autodiff, backend
from keras_extgrad.backend.interface import Pullback
from keras_extgrad.core import gates
from keras_extgrad.core.forward import Recording
from keras_extgrad.core.objective import Objective
from keras_extgrad.protocol.ledger import Ledger, Refusal
from keras_extgrad.values import structure, tensors
from keras_extgrad.values.types import Tensor, Tensors


def check(pullback: Pullback, recording: Recording) -> Ledger:
    """The fault, if a pass is due. No hook runs in it, and it ends at the model's output."""
    plan, found = recording.forward.plan, recording.objective
    ledger, brought = Ledger(), list[Tensor]()
    with_added = found.added is not None and plan.checks_added(recording.part)
    if found.loss is None or not (with_added or plan.checks_loss(recording.part)):
        return ledger
    assert recording.layout is not None
    closed = gates.closing(gates.OUTPUT, gates.REGULARIZERS, *[gates.ADDED] * (not with_added))

    def at_gate(key: Hashable, gradients: Tensors) -> Tensors:
        brought.extend(gradients if key == gates.OUTPUT else ())
        return closed(key, gradients)

    seeds = None, Objective(ops.zeros_like(found.loss)), None
    wanted = None if with_added else (None, None, True)  # The anchor, which the gate leads to.
    with recording.forward.pulled_by(None, at_gate):
        of_weights, _, _ = autodiff.pull(
            pullback, recording.layout, seeds, keep=True, wanted=wanted
        )
    pairs = zip(of_weights, recording.weights, strict=True)
    brought += [gradient for gradient, weight in pairs if not weight.overwrite_with_gradient]
    message = Refusal(
        f"A loss of model '{plan.model.name}' has a derivative of its own that ignores its "
        "upstream gradient: given 0, it still gives a gradient. This step scales or splits the "
        "loss by that factor. Multiply the derivative by the upstream gradient, or bring the "
        "gradient in with `Supply`."
    )
    for gradient in structure.present(brought):
        ledger.add("fault", message, has_values(gradient))
    return ledger


def has_values(gradient: Tensor) -> Tensor:
    """1 if any entry is a number other than zero, and otherwise 0."""
    values = backend.values.entries(backend.values.dense(gradient))
    return tensors.cast(ops.any(ops.abs(autodiff.detach(values)) > 0), "float32")
