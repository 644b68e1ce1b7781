"""Shows the gradients of a model while it trains."""

import collections
from typing import Any

import keras
from keras import ops

from keras_extgrad import backend
from keras_extgrad.hooks import entries, flow_plot, norms
from keras_extgrad.protocol.context import Context
from keras_extgrad.protocol.hook import GradientHook, reads_grad_only
from keras_extgrad.protocol.sites import input_of
from keras_extgrad.values.structure import present

STATISTICS = ("norm", "zeros", "nonfinite")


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
            a `ValueError` that names the layer where it arose. An overflow under loss scaling
            does not, unless the scale has already fallen below 1.
        name: The prefix of the entries in the logs.

    Attributes:
        history: The entries of every epoch so far, by their key less the prefix.
    """

    def __init__(
        self, *, at: Any = None, stop_on_nonfinite: bool = False, name: str | None = "monitor"
    ) -> None:
        super().__init__(at=at, name=name)
        self.stop_on_nonfinite = stop_on_nonfinite
        self._record = _Record()

    @property
    def history(self) -> dict[str, list[float]]:
        return dict(self._record.history)

    def default_sites(self, names: list[str]) -> list[Any]:
        # A layer is to blame if the gradient is sound at its output and not at its input.
        inputs = [input_of(name) for name in names] if self.stop_on_nonfinite else []
        self._record.layer_of = {site.name: site.path for site in inputs}
        return [*names, *inputs]

    @reads_grad_only
    def on_gradient(self, grad: Any, ctx: Context) -> None:
        for leaf in present(grad):
            ctx.collect(f"gradient {ctx.name}", ops.expand_dims(_measure(leaf), 0))
        if self.stop_on_nonfinite and ctx.name not in self._record.layer_of:
            pairs = zip(*map(keras.tree.flatten, (grad, ctx.output)), strict=True)
            counts = [_count_nonfinite(value) for leaf, value in pairs if leaf is not None]
            ctx.accumulate(f"activation {ctx.name}", sum(counts))

    def on_weight_gradients(
        self, grads: list[Any], weights: list[keras.Variable], ctx: Context
    ) -> None:
        seen: collections.Counter[str] = collections.Counter()
        for grad, weight in zip(grads, weights, strict=True):
            name = f"{weight.path}_{seen[weight.path]}" if seen[weight.path] else weight.path
            seen[weight.path] += 1
            ctx.accumulate(f"weight {name}", _measure(grad))

    def confirm_update(self, totals: dict[str, Any], ready: Any, ctx: Context) -> None:
        """Reports here, as `on_update` would miss the steps that are skipped."""
        found: dict[str, dict[str, Any]] = collections.defaultdict(dict)
        for key, value in totals.items():
            kind, name = key.split(" ", 1)
            found[kind][name] = _join(value) if kind == "gradient" else value
        measured = {**found["gradient"], **found["weight"]}
        measured = {name: ops.unstack(values) for name, values in measured.items()}
        shown = {name: v for name, v in measured.items() if name not in self._record.layer_of}
        for name, (norm, zeros, nonfinite, size) in shown.items():
            values = norm, ops.divide_no_nan(zeros, size), nonfinite
            for statistic, value in zip(STATISTICS, values, strict=True):
                ctx.log(f"{name}/{statistic}", value, progress=False)
        if found["weight"]:
            ctx.log("norm", norms.norm([ops.stack([shown[name][0] for name in found["weight"]])]))
        self._record.weights = list(found["weight"])

        if self.stop_on_nonfinite and shown:
            failed = ops.any(ops.stack([values[2] for values in shown.values()]) > 0)
            if ctx.skips_overflow:
                failed = ops.logical_and(failed, ctx.loss_scale < 1)
            for key, count, message in self._suspects(found):
                guilty = ops.logical_and(failed, count > 0)
                message = f"Hook '{self.name}' found a non-finite gradient. {message}"
                self._record.messages[f"{self.name}/{key}"] = message + " No weight was changed."
                ctx.check(ops.logical_not(guilty), self._record.messages[f"{self.name}/{key}"])
                ctx.log(key, guilty, progress=False)

    def _suspects(self, found: dict[str, dict[str, Any]]) -> list[tuple[str, Any, str]]:
        """Where a non-finite value can arise, in the order in which a step gets there."""
        assert self.spec is not None
        suspects = [
            (
                f"stopped/forward/{name}",
                found["activation"][name],
                f"It arose in the forward pass: '{name}' is the first site whose output is NaN or "
                "infinite. Check that layer and its inputs.",
            )
            for name in self.spec.sites
            if name in found["activation"]
        ]
        for name, values in found["gradient"].items():
            if name in self._record.layer_of:
                place = f"the backward pass of layer '{self._record.layer_of[name]}'"
            else:
                place = f"the loss, hook or operation that reads the output of '{name}'"
            suspects.append((f"stopped/backward/{name}", values[2], f"It arose in {place}."))
        for name, values in found["weight"].items():
            message = f"It arose at weight '{name}', in its layer or in its regularizer."
            suspects.append((f"stopped/weight/{name}", values[2], message))
        return suspects

    def callbacks(self) -> list[keras.callbacks.Callback]:
        stop = [_Stop(self._record.messages)] if self.stop_on_nonfinite else []
        return [*stop, _Keep(self._record.history, f"{self.name}/")]

    def plot(self, statistic: str = "norm", *, weights: bool = False) -> Any:
        """Draws the gradient's flow by depth and over the epochs. It needs matplotlib.

        Args:
            statistic: `"norm"`, `"zeros"` or `"nonfinite"`.
            weights: Whether to draw the gradients of the weights, and not those at the sites.

        Returns:
            The `matplotlib.figure.Figure`.
        """
        if statistic not in STATISTICS:
            raise ValueError(f"`statistic` is {statistic!r}, but must be one of {STATISTICS}.")
        names = self._record.weights if weights or self.spec is None else self.spec.sites
        history = self.history
        series = {n: history[key] for n in names if (key := f"{n}/{statistic}") in history}
        if not series:
            raise ValueError(
                f"Hook '{self.name}' has nothing to plot. Put it in a model's `hooks`, and let "
                "`fit` finish an epoch first."
            )
        return flow_plot.draw(series, statistic)


def _count_nonfinite(values: Any) -> Any:
    values = entries.magnitudes(values)
    return ops.sum(ops.cast(ops.logical_not(ops.isfinite(values)), "float32"))


def _measure(gradient: Any) -> Any:
    """The norm, and the numbers of zeros, of non-finite values and of all values."""
    gradient = entries.magnitudes(gradient)
    flat, size = ops.reshape(gradient, (-1,)), ops.cast(ops.size(gradient), "float32")
    square = ops.cast(ops.sum(ops.square(flat)), "float32")

    def quickly() -> list[Any]:
        # Without a compiler to fuse them, a comparison and a cast cost more than this division.
        nonzero = ops.cast(ops.sum(ops.divide_no_nan(flat, flat)), "float32")
        return [ops.sqrt(square), ops.relu(size - nonzero), ops.zeros((), "float32")]

    def carefully() -> list[Any]:
        zeros = ops.sum(ops.cast(ops.equal(flat, 0), "float32"))
        return [ops.cast(norms.norm([flat]), "float32"), zeros, _count_nonfinite(flat)]

    if not backend.values.is_on_host(flat):  # To choose, the host would wait for the device.
        return ops.stack([*carefully(), size])
    # A sum of squares in the middle of the range proves that every value is finite.
    ordinary = ops.logical_and(square > 1e-24, square < 1e36)
    return ops.stack([*ops.cond(ordinary, quickly, carefully), size])


def _join(rows: Any) -> Any:
    """The measures of a site's tensors, calls, micro-batches and replicas, as those of one."""
    if rows.shape[0] == 1:
        return rows[0]
    return ops.concatenate([norms.norm([rows[:, 0]])[None], ops.sum(rows[:, 1:], axis=0)])


class _Record:
    """What a monitor keeps in Python, where Keras neither tracks nor saves it."""

    def __init__(self) -> None:
        self.history: dict[str, list[float]] = collections.defaultdict(list)
        self.weights: list[str] = []
        self.layer_of: dict[str, str] = {}
        self.messages: dict[str, str] = {}


class _Keep(keras.callbacks.Callback):
    def __init__(self, history: dict[str, list[float]], prefix: str) -> None:
        super().__init__()
        self.history, self.prefix = history, prefix

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        for key, value in logs.items():
            if key.startswith(self.prefix):
                self.history[key.removeprefix(self.prefix)].append(float(value))


class _Stop(keras.callbacks.Callback):
    """Raises for compiled code that cannot, and has skipped the step instead."""

    def __init__(self, messages: dict[str, str]) -> None:
        super().__init__()
        self.messages = messages

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        for key, message in self.messages.items():
            if logs.get(key, 0) > 0:
                raise ValueError(message)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.on_train_batch_end(0, logs)  # A step of the user's own may leave the keys out.
        for key in self.messages:
            logs.pop(key, None)
