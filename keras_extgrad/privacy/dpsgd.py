"""Training with differential privacy."""

import contextlib
import contextvars
import functools
import math
import numbers
import secrets
import weakref
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_extgrad import backend
from keras_extgrad.attached import watches
from keras_extgrad.batch import replicas
from keras_extgrad.compat import keras as private
from keras_extgrad.hooks.seeds import checked_seed
from keras_extgrad.privacy import (
    accounting,
    filling,
    numerics,
    overrides,
    sampling,
    tickets,
    vetting,
)
from keras_extgrad.privacy.account import Account
from keras_extgrad.privacy.backends import framework
from keras_extgrad.privacy.examples import Examples
from keras_extgrad.privacy.flow import step as own_steps
from keras_extgrad.protocol.context import Context
from keras_extgrad.protocol.hook import GradientHook, Step, read_only
from keras_extgrad.protocol.settings import NeededSetting, Setting
from keras_extgrad.values import tensors
from keras_extgrad.values.arguments import check_counts
from keras_extgrad.values.types import Nested, Tensor, Tensors

# A pass accumulates how often it has used a drawn batch, the batch's `is_direct` and mean size,
# and the most that one example adds to the gradient. Only the last changes if a caller scales it.
_DEGREES = 0, 0, 0, 1
# By the `id` of a hook, the ticket of the step in progress, and whether that is the stock step.
_tickets = contextvars.ContextVar[dict[int, tuple[tickets.Ticket, bool]]]("tickets")
# For a model with a step of its own, the hook whose batches it got last. It may hold other ones.
_drawers = weakref.WeakKeyDictionary[keras.Model, weakref.ref["DPSGD"]]()


@keras.saving.register_keras_serializable("keras_extgrad")
class DPSGD(GradientHook):
    """Trains with differential privacy (Abadi et al., 2016, arXiv 1607.00133).

    It clips each example's gradient, adds Gaussian noise to their sum, and divides by the expected
    batch size. Each epoch logs the `epsilon` that has been spent so far.

    ```python
    dp = kx.DPSGD(clip_norm=1.0, noise_multiplier=1.1)
    model = kx.ExtGradModel(net, hooks=dp)
    model.compile("sgd", "mse")
    model.fit(dp.batches(x, y, batch_size=256), epochs=15)
    dp.epsilon(delta=1e-5)
    ```

    Args:
        clip_norm: The largest norm of one example's gradient: a number or a schedule.
        noise_multiplier: The noise's standard deviation, in units of `clip_norm`: a number or a
            schedule. Each step is accounted with the one that it has used.
        seed: Makes the noise and the batches repeatable, for anyone who can guess it. It is never
            saved. Without one, 128 bits come from the operating system.
        delta: The `delta` of the logged `epsilon`.
        accountant: "pld" for privacy loss distributions, or the looser "rdp" for Rényi divergences.
        name: The hook's name.
    """

    strict_examples = True
    clip_norm = NeededSetting(minimum=0)
    noise_multiplier = NeededSetting(minimum=0)
    expected_batch_size = Setting(minimum=1)

    def __init__(
        self,
        clip_norm: Any = 1.0,
        noise_multiplier: Any = 1.1,
        seed: int | None = None,
        *,
        delta: float = 1e-5,
        accountant: str = "pld",
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        _check_accounting(delta, accountant)
        self.clip_norm, self.noise_multiplier = clip_norm, noise_multiplier
        self.expected_batch_size = None
        self.delta: float = delta
        self.accountant: str = accountant
        self._arguments.named.pop("seed", None)
        secret = secrets.randbits(128) if seed is None else checked_seed(seed, self)
        self._account = Account(secret)

    @classmethod
    def for_budget(
        cls,
        *,
        epsilon: float,
        delta: float,
        examples: int,
        batch_size: int,
        epochs: int,
        clip_norm: Any = 1.0,
        accountant: str = "pld",
        **options: Any,
    ) -> "DPSGD":
        """The hook with the least noise that keeps so many `epochs` of `batches` within `epsilon`.

        Args:
            epsilon: The budget.
            delta: Its `delta`.
            examples: The number of examples that `batches` is going to get.
            batch_size: Its `batch_size`.
            epochs: The number of epochs.
            clip_norm: As for the constructor.
            accountant: As for the constructor.
            **options: The constructor's `seed` and `name`.
        """
        _check_accounting(delta, accountant)
        check_counts(examples=examples, batch_size=batch_size, epochs=epochs)
        if not 0 < epsilon < math.inf or batch_size > examples:
            raise ValueError(
                "`for_budget` needs a finite `epsilon` above 0, and a `batch_size` of at most "
                f"`examples`, but got {epsilon=}, {batch_size=} and {examples=}."
            )
        steps = epochs * sampling.steps_in_epoch(examples, batch_size)
        noise = accounting.multiplier_for(batch_size / examples, steps, epsilon, delta, accountant)
        hook = cls(clip_norm, noise, delta=delta, accountant=accountant, **options)
        hook._settle(examples, batch_size)
        return hook

    def batches(
        self, x: Any, y: Any = None, sample_weight: Any = None, *, batch_size: int = 256
    ) -> keras.utils.PyDataset:
        """The data for `fit`, in batches that take each example with the same probability.

        Each batch is filled up with rows without weight, which count in no gradient or metric.

        Args:
            x: The inputs: arrays or tensors, in any structure. Or a dataset with a `len`, whose
                `[i]` is example `i`: its input, or without `y`, `(x, y)` or `(x, y, weight)`.
            y: The labels.
            sample_weight: Their weights, which count before the clipping.
            batch_size: The mean number of examples in a batch.
        """
        check_counts(batch_size=batch_size)
        examples = Examples(x, y, sample_weight)
        found = sampling.PoissonBatches(examples, batch_size, self)
        self._settle(examples.count, batch_size)
        return found

    def epsilon(self, delta: float | None = None, *, accountant: str | None = None) -> float:
        """The privacy that all steps so far have spent. It raises if that cannot be known.

        Args:
            delta: The chance that the bound fails. The default is the constructor's.
            accountant: "pld" or "rdp". The default is the constructor's.
        """
        delta, accountant = self.delta if delta is None else delta, accountant or self.accountant
        _check_accounting(delta, accountant)
        if reason := self._why_unknown():
            raise ValueError(
                f"The privacy that hook '{self.name}' has spent is not known: {reason} To get an "
                "epsilon, train a new model with a new hook."
            )
        return accounting.epsilon(self._account.entries(), delta, accountant)

    # The step

    def build(self, shapes: dict[str, Any]) -> None:
        self._account.build()

    @contextlib.contextmanager
    def around_fit(self, model: keras.Model, arguments: dict[str, Any]) -> Iterator[None]:
        given = arguments.get("x")
        direct = given.for_fit(self, model) if isinstance(given, sampling.PoissonBatches) else None
        if direct is None:
            yield
            return
        if arguments.get("class_weight") is not None:
            raise ValueError(
                f"`fit` got `class_weight`, but the batches of hook '{self.name}' have weights "
                "already. Give `batches` each example's class weight as its `sample_weight`."
            )
        arguments["x"] = direct
        if model in self._settings.steppers and _drawers.get(model) != weakref.ref(self):
            _drawers[model], model.train_function = weakref.ref(self), None
        if reason := overrides.doubt(self, model) or self._account.traced.get(model):
            self._account.refuse(reason)
        self._account.fits += 1
        try:
            yield
        finally:
            self._account.fits -= 1

    def around_step(self, model: keras.Model, step: Step, *, is_own: bool) -> Step:
        def outermost(x: Nested, y: Nested, sample_weight: Nested) -> dict[str, Tensor]:
            is_fixed = model in self._settings.steppers
            ticket, weights = tickets.read(sample_weight, self._account.run, needs_fixed=is_fixed)
            if ticket is None:
                return step(x, y, weights)
            size = (
                None if is_fixed or not self.expected_batch_size else int(self.expected_batch_size)
            )
            trained = overrides.models_with(self, model) if is_own else []
            with self._holding(ticket, is_stock=not is_own), contextlib.ExitStack() as stack:
                for one in {model, *trained}:
                    stack.enter_context(filling.left_out(one, tensors.rows(weights), ticket, size))
                if not is_own or not (self._account.fits or backend.compiler.tracing()):
                    return step(x, y, weights)
                refuse = functools.partial(self._account.refuse_step, model)
                return own_steps.OwnStep(self, model, trained, ticket, refuse).run(
                    step, x, y, weights
                )

        def stock_inside(x: Nested, y: Nested, sample_weight: Nested) -> dict[str, Tensor]:
            with self._holding(_tickets.get()[id(self)][0], is_stock=True):
                if (own := own_steps.around(model)) is None:
                    return step(x, y, sample_weight)
                return own.fit_step(model, step, x, y, sample_weight)

        if is_own and _drawers.get(model) not in (None, weakref.ref(self)):
            return step
        if id(self) not in _tickets.get({}):
            return outermost
        return step if is_own else stock_inside

    @contextlib.contextmanager
    def _holding(self, ticket: tickets.Ticket, *, is_stock: bool) -> Iterator[None]:
        token = _tickets.set({**_tickets.get({}), id(self): (ticket, is_stock)})
        try:
            yield
        finally:
            _tickets.reset(token)

    @read_only
    def on_example_norms(self, norms: Tensor, ctx: Context) -> Tensor:
        vetting.check(self, is_shared=self._account.is_shared)
        dtype = tensors.dtype_of(norms)
        limit = self._checked("clip_norm", ctx, dtype)
        counts, factors = norms < math.inf, ops.where(norms > limit, limit / norms, 1)
        if ctx.sample_weight is not None:
            counts = counts & tickets.has_weight(ctx.sample_weight)
        ticket, is_stock = _tickets.get({}).get(id(self), (None, False))
        if ticket is None or ctx.sample_weight is None:
            ctx.accumulate("uses", _use({}), degree=_DEGREES)
            return ops.where(counts, factors, 0)
        marks = tickets.marks(ctx.sample_weight)
        # Only one micro-batch of a step has the mark. A call by hand without it is on other rows.
        is_drawn = ticket.is_valid if is_stock else ticket.is_valid & (marks > 0)
        xp, limit, rows, is_first = numerics.of(
            tensors.cast(limit, "float32"),
            tensors.cast(ctx.batch_size, "float32"),
            replicas.place()[0] == 0,
        )
        size = xp.where(is_drawn, ticket.size, rows)
        use = marks * xp.stack([xp.ones_like(size), ticket.is_direct, size, limit / size])
        ctx.accumulate("uses", xp.where(is_first & is_drawn, use, 0), degree=_DEGREES)
        # The passes divide by their rows, whose number tells of the data.
        return ops.where(counts, factors * tensors.cast(rows / size, dtype), 0)

    @read_only
    def on_weight_gradients(
        self, grads: Tensors, weights: list[keras.Variable], ctx: Context
    ) -> Tensors:
        watches.watch(self, weights)
        multiplier = self._checked("noise_multiplier", ctx, "float32")
        ctx.accumulate("multiplier", multiplier)
        limit = self.value_of("clip_norm", ctx, dtype="float32")
        rows = tensors.cast(1 if ctx.batch_size is None else ctx.batch_size, "float32")
        xp, use, bound = numerics.of(_use(ctx.totals or {}), limit / rows)
        bound = tensors.cast(xp.where(use[0] == 1, use[3], bound), "float32")
        dense, account = list(map(backend.values.dense, grads)), self._account
        return framework.with_noise(dense, multiplier * bound, account.key, account.steps.value)

    def confirm_update(self, totals: dict[str, Any], ready: Tensor, ctx: Context) -> None:
        # A step that is skipped has drawn its noise too, and a later hook may have gone by that.
        self._account.note(_use(totals), totals["multiplier"])

    def callbacks(self) -> list[keras.callbacks.Callback]:
        return [_LogEpsilon(self)]

    def _checked(self, setting: str, ctx: Context, dtype: str) -> Tensor:
        value = self.value_of(setting, ctx, dtype=dtype)
        if callable(getattr(self, setting)):
            ctx.check(value >= 0, f"The `{setting}` schedule of '{self.name}' fell below 0.")
        return value

    # The account

    def _settle(self, examples: int, batch_size: int) -> None:
        if self._account.examples not in (0, examples):
            raise ValueError(
                f"Hook '{self.name}' accounts for {self._account.examples} examples, but is now to "
                f"draw from {examples}. Keep to the same examples, or use a new model and hook."
            )
        self._account.examples = int(examples)
        self._expect(batch_size)

    def _expect(self, batch_size: int) -> None:
        if self.expected_batch_size != batch_size:
            self.expected_batch_size = None  # A trace holds the number, so it has to be made anew.
            self.expected_batch_size = batch_size

    def _sync(self) -> None:
        for model in (*self._settings.models, *self._settings.steppers):
            private.sync_state(model)

    def _why_unknown(self) -> str | None:
        self._sync()
        if path := watches.bypassed(self):
            return f"an optimizer has updated '{path}' without it, after its first step."
        return self._account.doubt()

    @property
    def variables(self) -> list[keras.Variable]:
        return super().variables + (self._account.variables if self.built else [])

    def save_own_variables(self, store: Any) -> None:
        reason, account = self._why_unknown(), self._account
        is_known = reason is None
        runs = account.runs() if is_known else {}
        rows = [(run, *entry) for run, entries in runs.items() for entry in entries]
        store["runs"] = np.array(rows, "float64").reshape(-1, 4)
        store["steps"] = np.array([account.total(), 0] if is_known else [0, account.total() or 1])
        store["sampling"] = np.array([account.examples, self.expected_batch_size or 0], "int64")
        store["batches"] = np.array(account.batches)
        if reason:
            store["reason"] = np.frombuffer(reason.encode(), "uint8")

    def load_own_variables(self, store: Any) -> None:
        names = {"runs", "steps", "sampling", "batches", "noise_multiplier", "reason"} & set(
            store.keys()
        )
        found = {name: np.asarray(store[name]).tolist() for name in names}
        if "steps" not in found:
            return  # The weights of a model without this hook.
        (listed, unlisted), (examples, size) = found["steps"], found.get("sampling", (0, 0))
        if "runs" not in found and listed and examples:  # An older file has one kind of step.
            found["runs"] = [(0, size / examples, found["noise_multiplier"], listed)]
        runs: dict[int, list[accounting.Entry]] = {}
        for run, rate, multiplier, steps in found.get("runs", ()):
            runs.setdefault(int(run), []).append(accounting.Entry(rate, multiplier, int(steps)))
        self._sync()
        unlisted, reason = unlisted if runs else listed + unlisted, bytes(found.get("reason", ()))
        self._account.load(runs, unlisted, found.get("batches", 0), reason.decode())
        if examples and not self._account.examples:
            self._settle(examples, size)
        if listed:
            watches.watch(self, ())


class _LogEpsilon(keras.callbacks.Callback):
    def __init__(self, hook: DPSGD) -> None:
        super().__init__()
        self.hook = hook

    def on_train_begin(self, logs: Any = None) -> None:
        accounting.library()
        self.hook._why_unknown()  # It notices variables that were put back, before noise repeats.

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self.hook._why_unknown() is None:
            logs[f"{self.hook.name}/epsilon"] = self.hook.epsilon()


def _use(totals: dict[str, Any]) -> Tensor:
    return totals["uses"] if "uses" in totals else ops.zeros((len(_DEGREES),), "float32")


def _check_accounting(delta: float, accountant: str) -> None:
    if not isinstance(delta, numbers.Real) or not 0 < delta < 1:
        raise ValueError(f"`delta` must be a number between 0 and 1, but is {delta!r}.")
    if accountant not in accounting.ACCOUNTANTS:
        raise ValueError(f"`accountant` must be 'pld' or 'rdp', but is {accountant!r}.")
