"""Keeps from the update what would tell it of single examples, past a strict hook."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterable, Iterator
from typing import Any, cast

import keras

from keras_extgrad.compat import keras as private
from keras_extgrad.core.logs import MetricLogs
from keras_extgrad.core.pending import Pending
from keras_extgrad.core.plan import Plan
from keras_extgrad.protocol.ledger import Ledger, NotFinite


def sealed(pending: Pending, hook: Any) -> Pending:
    """The step without the number of rows, and without the skip for a gradient that is not finite.

    If a caller has edited the gradients, what `hook` has accumulated about them goes too.
    """
    entries = pending.ledger.without("overflow").entries
    if pending.is_edited or pending.from_outside:
        own = [("total", key) for key in pending.ledger.of("total") if key[0] == id(hook)]
        entries = {key: value for key, value in entries.items() if key not in own}
    ledger = Ledger({key: v for key, v in entries.items() if not isinstance(key[1], NotFinite)})
    rows = pending.rows if hook.expected_batch_size is None else int(hook.expected_batch_size)
    return dataclasses.replace(pending, ledger=ledger, rows=rows)


@contextlib.contextmanager
def without_metrics(plan: Plan, but: Iterable[keras.Metric] = ()) -> Iterator[None]:
    """A context in which reading a metric of the model raises. The plan has to be strict."""
    hook: Any = plan.strict

    def refuse(name: str, *_: Any) -> None:
        raise ValueError(
            f"A hook, a schedule, a regulariser or the optimizer reads the metric '{name}', which "
            f"holds the data. Hook '{hook.name}' lets the examples reach the update only by their "
            "weighed gradients. Go by those or by the step, or leave out that hook."
        )

    logs = cast(MetricLogs, plan.hookset.logs).metric
    # The step itself adds to these.
    skipped = {id(variable) for metric in (logs, *but) for variable in metric.variables}
    with contextlib.ExitStack() as stack:
        stack.enter_context(private.swapped(logs, result=functools.partial(refuse, logs.name)))
        for variable in (v for v in plan.model.metrics_variables if id(v) not in skipped):
            stack.enter_context(private.read_by(variable, functools.partial(refuse, variable.path)))
        yield
