"""Shows the gradients of a model while it trains."""

import collections
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_extgrad import backend
from keras_extgrad.hooks.monitor import plot, report, statistics, stopping
from keras_extgrad.hooks.monitor.backends import framework
from keras_extgrad.hooks.monitor.statistics import NONFINITE, NORM, SIZE, Measured
from keras_extgrad.hooks.monitor.steps import Steps
from keras_extgrad.protocol.context import Context
from keras_extgrad.protocol.hook import GradientHook, read_only
from keras_extgrad.protocol.sites import input_of
from keras_extgrad.values import state
from keras_extgrad.values.arguments import check_counts
from keras_extgrad.values.structure import present
from keras_extgrad.values.types import Nested, Tensor, Tensors

ALWAYS = ("norm", "zeros", "nonfinite")
OPTIONAL = ("dead", "activation_rms", "update_ratio")

# Of a gradient's measures, only the norm grows with it.
_DEGREES = (1, 0, 0, 0)


@keras.saving.register_keras_serializable("keras_extgrad")
class Monitor(GradientHook):
    """Logs the gradient at each site and of each weight, and changes neither.

    For the whole batch it logs `"monitor/<site or weight>/norm"`, `/zeros` (their share) and
    `/nonfinite` (their number), each as a mean over the epoch's steps. They reach `History`,
    `CSVLogger` and `TensorBoard`. The progress bar shows only `"monitor/norm"`, the norm of all
    the weights' gradients together.

    Args:
        at: The sites, whose layers' weights are included. The default is every layer and `tap`.
        stop_on_nonfinite: Whether a NaN or infinite gradient stops `fit` before the update, with
            a `ValueError` that names the step and the cause. An overflow under loss scaling does
            not, unless the scale has already fallen below 1.
        name: The prefix of the entries in the logs.
        statistics: What else to log. `"dead"` is the share of a site's units that are zero for
            the whole batch, and `"activation_rms"` the root mean square of its values.
            `"update_ratio"` is the norm of a weight's change, over that of the weight.
        every: With a number n, every nth step's own values are kept in `steps`.
        keep: How many of those steps to keep. Newer ones take the place of the oldest.
        details: Whether the entries of single sites and weights go on to `History` and to the
            other callbacks at the end of an epoch. This hook's `history` always gets them.
    """

    _keeps_rows_apart = True

    def __init__(
        self,
        *,
        at: Any = None,
        stop_on_nonfinite: bool = False,
        name: str | None = "monitor",
        statistics: str | Sequence[str] = (),
        every: int | None = None,
        keep: int = 10_000,
        details: bool = True,
    ) -> None:
        super().__init__(at=at, name=name)
        asked = [statistics] if isinstance(statistics, str) else list(statistics)
        for statistic in asked:
            _check_known(statistic, "`statistics` has")
        check_counts(every=1 if every is None else every, keep=keep)
        self.stop_on_nonfinite, self._details = stop_on_nonfinite, details
        self._record = _Record(asked, None if every is None else Steps(int(every), int(keep)))
        self.keeps_activation = stop_on_nonfinite or bool({"dead", "activation_rms"} & {*asked})
        if "update_ratio" in asked:  # Some ways of training refuse a hook that has `on_update`.
            self.on_update = self._measure_updates  # type: ignore[method-assign]

    @property
    def history(self) -> dict[str, list[float]]:
        """The entries of every epoch so far, by their key less the prefix."""
        return dict(self._record.history)

    @property
    def steps(self) -> dict[str, np.ndarray]:
        """The entries of single steps by the same keys, and under `"step"` their numbers, from 0.

        It is empty without `every`. A step that fails a check is included.
        """
        return {} if self._record.steps is None else self._record.steps.read()

    def default_sites(self, names: list[str]) -> list[Any]:
        # A layer is to blame if the gradient is sound at its output and not at its input.
        inputs = [input_of(name) for name in names] if self.stop_on_nonfinite else []
        self._record.layer_of = {site.name: site.path for site in inputs}
        return [*names, *inputs]

    @read_only
    def on_gradient(self, grad: Nested, ctx: Context) -> None:
        record, name = self._record, str(ctx.name)
        record.arrivals.setdefault(name, len(record.arrivals))
        ctx.collect(f"gradient {name}", framework.measure(present(grad)), degree=_DEGREES)
        if name in record.layer_of or not (self.stop_on_nonfinite or record.asked):
            return
        pairs = zip(*map(keras.tree.flatten, (grad, ctx.output)), strict=True)
        values = [value for leaf, value in pairs if leaf is not None]
        if self.stop_on_nonfinite or "activation_rms" in record.asked:
            ctx.collect(f"activation {name}", framework.measure(values), degree=0)
        for index, value in enumerate(values) if "dead" in record.asked else ():
            if (active := statistics.active_units(value)) is not None:
                ctx.accumulate(f"active {index},{active.shape[0]} {name}", active, degree=0)

    @read_only
    def on_weight_gradients(
        self, grads: Tensors, weights: list[keras.Variable], ctx: Context
    ) -> None:
        self._record.weights = state.by_path(weights)
        if not weights:
            return
        ctx.accumulate("weight gradients", framework.measure(grads))
        if self.stop_on_nonfinite:
            ctx.accumulate("weight values", framework.measure(_values(weights)))
        if "update_ratio" in self._record.asked:
            ctx.accumulate("weight copies", _values(weights))

    def confirm_update(self, totals: dict[str, Any], ready: Tensor, ctx: Context) -> None:
        """Reports here, as `on_update` would miss the steps that are skipped."""
        record, found = self._record, collections.defaultdict[str, dict[str, Any]](dict)
        for key, value in totals.items():
            kind, name = key.split(" ", 1)
            found[kind][name] = value
        sites, activations = map(statistics.joined, (found["gradient"], found["activation"]))
        of_weights = found["weight"].get("gradients")
        weights = Measured([] if of_weights is None else list(record.weights), of_weights)
        shown = sites.without(record.layer_of) + weights
        if not shown.names:
            return
        keys = [f"{name}/{statistic}" for name in shown.names for statistic in ALWAYS]
        logged = [(keys, framework.statistics(shown.rows))]
        if "activation_rms" in record.asked and activations.names:
            rms = ops.divide_no_nan(activations[NORM], ops.sqrt(activations[SIZE]))
            logged.append(([f"{name}/activation_rms" for name in activations.names], rms))
        if dead := statistics.dead_shares(found["active"]):
            logged.append(([f"{name}/dead" for name in dead], ops.stack(list(dead.values()))))
        if weights.names:
            logged.append((["norm"], framework.measure([weights[NORM]])[:, NORM]))

        # The next step has the same number as one that an overflow skips, and is the one to keep.
        is_routine = ctx.loss_scale >= 1 if ctx.skips_overflow else None
        self._log(logged, None if is_routine is None else ops.logical_or(ready, ~is_routine), ctx)
        if self.stop_on_nonfinite:
            failed = ops.any(shown[NONFINITE] > 0)
            failed = failed if is_routine is None else ops.logical_and(failed, ~is_routine)
            values = Measured(weights.names, found["weight"].get("values"))
            suspects = stopping.suspects(values, activations, sites, weights, record.layer_of)
            stopping.stop(self.name, failed, suspects, record.messages, ctx)

    def _measure_updates(self, totals: dict[str, Any], ctx: Context) -> None:
        if before := totals.get("weight copies"):
            pairs = zip(_values(list(self._record.weights.values())), before, strict=True)
            changes = framework.measure([new - backend.values.here(old, new) for new, old in pairs])
            ratios = ops.divide_no_nan(changes[:, NORM], framework.measure(before)[:, NORM])
            self._log(
                [([f"{name}/update_ratio" for name in self._record.weights], ratios)], None, ctx
            )

    def _log(
        self, logged: list[tuple[list[str], Tensor]], is_kept: Tensor | None, ctx: Context
    ) -> None:
        for keys, values in logged:
            ctx.log(keys, values, progress=keys == ["norm"])
        if self._record.steps is not None:
            keys = [key for group, _ in logged for key in group]
            values = ops.concatenate([values for _, values in logged])
            self._record.steps.put(keys, values, ctx.step, is_kept)

    def callbacks(self) -> list[keras.callbacks.Callback]:
        record = self._record
        stop = [stopping.Raise(self.name, record.messages)] if self.stop_on_nonfinite else []
        return [*stop, _Keep(record.history, f"{self.name}/", self._details)]

    def save_own_variables(self, store: Any) -> None:
        super().save_own_variables(store)
        if self._record.steps is not None:
            self._record.steps.save(store)

    def load_own_variables(self, store: Any) -> None:
        values = {key: store[key] for key in store.keys()}  # noqa: SIM118
        saved = {key: values.pop(key) for key in Steps.STORED if key in values}
        if self._record.steps is not None:
            self._record.steps.load(saved)
        super().load_own_variables(values)

    def plot(self, statistic: str = "norm", *, weights: bool = False) -> Any:
        """Draws a statistic by depth and over time: over `steps` if there are any, or the epochs.

        Up to 12 sites or weights get a line each, and more a heatmap. NaN and infinite values are
        marked in red. It needs matplotlib.

        Args:
            statistic: `"norm"`, `"zeros"`, `"nonfinite"`, or one of those in `statistics`.
            weights: Whether to draw the gradients of the weights, and not those at the sites.

        Returns:
            The `matplotlib.figure.Figure`.
        """
        _check_known(statistic, "`statistic` is")
        if statistic in OPTIONAL and statistic not in self._record.asked:
            raise ValueError(
                f"Hook '{self.name}' has not measured {statistic!r}. Make it with "
                f"`statistics=[{statistic!r}]`."
            )
        run = self._runs("plot")[0]
        names = run.weights if weights or statistic == "update_ratio" else run.sites
        if not any(f"{name}/{statistic}" in run.series for name in names):
            raise ValueError(
                f"Hook '{self.name}' has nothing to plot: it has {statistic!r} for no "
                f"{'weight' if names is run.weights else 'site'}. Change `weights=`, or `at`."
            )
        return plot.draw(run, names, statistic)

    def report(self) -> report.Report:
        """Names the layers with vanishing, exploding, dead or non-finite gradients, and remedies.

        Returns:
            A string, which a notebook shows as a table. Its `findings` is a dict from each of
            those four words that applies to the names of the layers, and is empty if none does.
        """
        return report.diagnose(self._runs("report"))

    def _runs(self, purpose: str) -> list[statistics.Timeline]:
        sites = list(self.spec.sites) if self.spec else []
        sites = [name for name in sites if name not in self._record.layer_of]
        if self.at:  # They may be listed in any order.
            sites.sort(key=lambda name: -self._record.arrivals.get(name, 0))
        runs = statistics.timelines(self.steps, self.history, sites)
        if not runs:
            raise ValueError(
                f"Hook '{self.name}' has nothing to {purpose}. Put it in a model's `hooks`, and "
                "let `fit` finish an epoch first, or give it `every=1` to have single steps."
            )
        return runs


def _check_known(statistic: Any, subject: str) -> None:
    if statistic not in ALWAYS + OPTIONAL:
        raise ValueError(f"{subject} {statistic!r}, but must be one of {ALWAYS + OPTIONAL}.")


def _values(weights: list[keras.Variable]) -> Tensors:
    return [backend.values.hold(weight.value, copy=False) for weight in weights]


class _Record:
    """What a monitor keeps in Python, where Keras neither tracks nor saves it.

    Attributes:
        asked: The optional statistics.
        arrivals: The place of each site in a backward pass.
        weights: Those of the step that was traced last, by their names in the logs.
        layer_of: The layer of each site that is there only to find a culprit.
        messages: The error for each culprit, by its key in the logs.
    """

    def __init__(self, asked: list[str], steps: Steps | None) -> None:
        self.asked, self.steps = set(asked) & set(OPTIONAL), steps
        self.history: dict[str, list[float]] = collections.defaultdict(list)
        self.arrivals: dict[str, int] = {}
        self.weights: dict[str, keras.Variable] = {}
        self.layer_of: dict[str, str] = {}
        self.messages: dict[str, str] = {}


class _Keep(keras.callbacks.Callback):
    def __init__(self, history: dict[str, list[float]], prefix: str, details: bool) -> None:
        super().__init__()
        self.history, self.prefix, self.details = history, prefix, details

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        for key in [key for key in logs if key.startswith(self.prefix)]:
            name = key.removeprefix(self.prefix)
            self.history[name].append(float(logs[key]))
            if not self.details and "/" in name:
                del logs[key]
