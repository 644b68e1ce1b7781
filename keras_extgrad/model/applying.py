"""A model's update, in its own step or as a call by hand."""

import contextlib
import dataclasses

from keras_extgrad import backend
from keras_extgrad.attached import bypass, optimizers, watches
from keras_extgrad.compat import keras as private
from keras_extgrad.core import interception, update
from keras_extgrad.core.pending import Pending
from keras_extgrad.model import compiled
from keras_extgrad.model.binding import Binding
from keras_extgrad.model.traces import Traces


def apply(binding: Binding, traces: Traces, pending: Pending, *, is_from_pass: bool) -> None:
    """`is_from_pass` is whether the gradients have come through the model's own passes."""
    model, attachment = binding.model, binding.attachment
    if getattr(model, "optimizer", None) is None:
        raise ValueError(
            f"Model '{model.name}' has no optimizer. Call `compile(optimizer=...)` first."
        )
    if binding.plan is None and binding.hooks and attachment is None:
        raise ValueError(
            f"The hooks of model '{model.name}' are not built yet, as it has seen no data. "
            "Call `record`, `gradients` or `fit` first."
        )
    binding.build_optimizer()
    plan = binding.plan or binding.plan_without_data
    if pending.from_outside and not pending.by_loss and not interception.state().paused:
        for hook in [h for h in plan.combiners if not h.at and id(h) not in pending.idle]:
            raise ValueError(
                f"Hook '{hook.name}' combines each loss's weight gradients in the update, but "
                "`apply_gradients` got a list of your own, which does not tell the losses apart. "
                "Pass the result of `gradients` itself, or apply the list under `kx.paused()`."
            )
    resting: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
    in_place = compiled.in_place(plan) or (attachment is not None and binding.plan is None)
    if attachment is not None and binding.plan is not None:
        # This update runs the hooks, with what they have left under `kx.attach(model)`.
        resting = private.swapped(attachment, is_resting=True)
        ledger = pending.ledger + optimizers.left_for(attachment).ledger
        pending = dataclasses.replace(pending, ledger=ledger)
    with bypass.applying(model, is_from_pass=is_from_pass), resting, watches.updating(plan.hooks):
        if in_place:
            faults = update.apply(plan, binding.logs, pending)
        else:
            faults = compiled.call(plan, traces, update.apply, plan, binding.logs, pending)
    if faults and not backend.compiler.tracing():
        backend.compiler.asserting(faults, plan.network.step)
