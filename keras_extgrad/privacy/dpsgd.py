"""Training with differential privacy."""

import math
import numbers
import secrets
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_extgrad import backend, private
from keras_extgrad.hooks.seeds import checked_seed
from keras_extgrad.privacy import accounting, sampling, vetting
from keras_extgrad.protocol.context import Context
from keras_extgrad.protocol.hook import GradientHook, read_only
from keras_extgrad.protocol.settings import NeededSetting, Setting
from keras_extgrad.values import tensors
from keras_extgrad.values.arguments import check_counts
from keras_extgrad.values.types import Tensor, Tensors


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
        noise_multiplier: The noise's standard deviation, in units of `clip_norm`. It is fixed.
        seed: Makes the noise and the batches repeatable, for anyone who can guess it. It is never
            saved. Without one, 128 bits come from the operating system.
        delta: The `delta` of the logged `epsilon`.
        accountant: "pld" for privacy loss distributions, or the looser "rdp" for Rényi divergences.
        name: The hook's name.
    """

    clip_norm = NeededSetting(minimum=0)
    expected_batch_size = Setting(minimum=1)

    def __init__(
        self,
        clip_norm: Any = 1.0,
        noise_multiplier: float = 1.1,
        seed: int | None = None,
        *,
        delta: float = 1e-5,
        accountant: str = "pld",
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        if not isinstance(noise_multiplier, numbers.Real) or not 0 <= noise_multiplier < math.inf:
            raise ValueError(
                f"`noise_multiplier` of hook '{self.name}' must be a finite number from 0, but is "
                f"{noise_multiplier!r}."
            )
        _check_accounting(delta, accountant)
        self.clip_norm, self.expected_batch_size = clip_norm, None
        self.delta: float = delta
        self.accountant: str = accountant
        self._multiplier: float = float(noise_multiplier)
        self._arguments.named.pop("seed", None)
        secret = secrets.randbits(128) if seed is None else checked_seed(seed, self)
        vars(self)["_account"] = accounting.Account(secret)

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

    @property
    def noise_multiplier(self) -> float:
        """The noise's standard deviation, in units of `clip_norm`."""
        return self._multiplier

    def batches(
        self, x: Any, y: Any = None, sample_weight: Any = None, *, batch_size: int = 256
    ) -> keras.utils.PyDataset:
        """The data for `fit`, in batches that take each example with the same probability.

        Each batch is filled up with rows of sample weight 0, which add nothing to the gradient.

        Args:
            x: The inputs: arrays or tensors, in any structure.
            y: The labels.
            sample_weight: Their weights, which count before the clipping.
            batch_size: The mean number of examples in a batch. It is the same in every call.
        """
        check_counts(batch_size=batch_size)
        found = sampling.PoissonBatches((x, y, sample_weight), batch_size, self._account.draw)
        self._settle(found.examples, batch_size)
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
                f"The privacy that hook '{self.name}' has spent is not known: {reason} Train a new "
                "model with a new hook, by `model.fit(hook.batches(x, y, batch_size=...))` alone."
            )
        rate = (self.expected_batch_size or 0) / (self._account.examples or 1)
        steps = self._account.steps()[0]
        return accounting.epsilon(rate, self.noise_multiplier, steps, delta, accountant)

    # The step

    def build(self, shapes: dict[str, Any]) -> None:
        self._account.build()

    @read_only
    def on_example_norms(self, norms: Tensor, ctx: Context) -> Tensor:
        vetting.check(self, ctx)
        limit = self.value_of("clip_norm", ctx, dtype=tensors.dtype_of(norms))
        if callable(self.clip_norm):
            ctx.check(limit >= 0, f"The `clip_norm` schedule of '{self.name}' fell below 0.")
        counts = ops.isfinite(norms)
        if ctx.sample_weight is not None:
            counts = ops.logical_and(counts, sampling.has_weight(ctx.sample_weight))
            if self.expected_batch_size is not None and not ctx.by_hand:
                ctx.accumulate("marks", sampling.marks(ctx.sample_weight))
        return ops.where(counts, ops.where(norms > limit, limit / norms, 1), 0)

    @read_only
    def on_weight_gradients(
        self, grads: Tensors, weights: list[keras.Variable], ctx: Context
    ) -> Tensors | None:
        if not self.noise_multiplier:
            return None
        size = tensors.cast(self.expected_batch_size or ctx.batch_size, "float32")
        deviation = self.noise_multiplier * self.value_of("clip_norm", ctx, dtype="float32") / size
        dense, account = list(map(backend.values.dense, grads)), self._account
        return backend.values.with_noise(dense, deviation, account.key, ops.sum(account.counts))

    def on_update(self, totals: dict[str, Any], ctx: Context) -> None:
        is_drawn = ops.cast(ops.equal(totals.get("marks", 0), 1), "int32")
        self._account.counts.assign_add(ops.stack([is_drawn, 1 - is_drawn]))

    def callbacks(self) -> list[keras.callbacks.Callback]:
        return [_LogEpsilon(self)]

    # The account

    def _settle(self, examples: int, batch_size: int) -> None:
        known = self._account.examples, int(self.expected_batch_size or batch_size)
        if known not in ((0, batch_size), (examples, batch_size)):
            raise ValueError(
                f"Hook '{self.name}' accounts for batches of {known[1]} out of {known[0]}, "
                f"but is now to draw {batch_size} out of {examples}. Keep to the first two numbers."
            )
        self._account.examples, self.expected_batch_size = int(examples), batch_size

    def _why_unknown(self) -> str | None:
        for model in self._settings.models:
            private.sync_state(model)
        drawn, others = self._account.steps()
        if others:
            return f"{others} of its {drawn + others} steps were not `fit`'s on its own `batches`."
        if drawn > self._account.batches:
            return f"it has taken {drawn} steps on {self._account.batches} batches."
        return None

    @property
    def variables(self) -> list[keras.Variable]:
        return super().variables + ([self._account.counts] if self.built else [])

    def save_own_variables(self, store: Any) -> None:
        is_known = self._why_unknown() is None
        drawn, others = self._account.steps()
        store["steps"] = np.array([drawn, 0] if is_known else [0, drawn + others])
        store["sampling"] = np.array(
            [self._account.examples, self.expected_batch_size or 0], "int64"
        )
        store["batches"] = np.array(self._account.batches)
        store["noise_multiplier"] = np.array(self.noise_multiplier)

    def load_own_variables(self, store: Any) -> None:
        if "steps" not in set(store.keys()):
            return  # The weights of a model without this hook.
        names = "steps", "sampling", "batches", "noise_multiplier"
        steps, sampled, batches, multiplier = (np.asarray(store[name]).tolist() for name in names)
        try:
            if sampled[0]:
                self._settle(*sampled)
            if sum(steps) and multiplier != self.noise_multiplier:
                raise ValueError(
                    f"Hook '{self.name}' has a `noise_multiplier` of {self.noise_multiplier}, but "
                    f"the file's steps were taken with {multiplier}. Resume with that one."
                )
        except ValueError:
            steps = [0, sum(steps)]  # Keras goes on to load the other weights.
            raise
        finally:
            self._account.resume(steps, batches)


class _LogEpsilon(keras.callbacks.Callback):
    def __init__(self, hook: DPSGD) -> None:
        super().__init__()
        self.hook = hook

    def on_train_begin(self, logs: Any = None) -> None:
        accounting.library()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self.hook._why_unknown() is None:
            logs[f"{self.hook.name}/epsilon"] = self.hook.epsilon()


def _check_accounting(delta: float, accountant: str) -> None:
    if not isinstance(delta, numbers.Real) or not 0 < delta < 1:
        raise ValueError(f"`delta` must be a number between 0 and 1, but is {delta!r}.")
    if accountant not in accounting.ACCOUNTANTS:
        raise ValueError(f"`accountant` must be 'pld' or 'rdp', but is {accountant!r}.")
