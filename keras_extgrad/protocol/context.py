"""What a hook can see of a step, and add to it."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from keras_extgrad import autodiff, backend, private
from keras_extgrad.protocol import copies
from keras_extgrad.protocol.ledger import Ledger
from keras_extgrad.values import structure, tensors


@dataclasses.dataclass
class Batch:
    """The rows that one pass sees.

    Attributes:
        size: The number of rows in the whole batch, over all micro-batches and replicas.
        share: These rows' part of the whole batch, or `None` if they are all of it.
        index: Which of the micro-batches they are.
    """

    x: Any = None
    y: Any = None
    sample_weight: Any = None
    size: Any = None
    share: Any = None
    index: int = 0


class Frame:
    """What all the hooks of one pass share. A backward pass fills in its own values."""

    def __init__(
        self, batch: Batch, step: keras.Variable, *, training: bool, recording: bool
    ) -> None:
        self.batch, self.step = batch, step
        self.training, self.recording = training, recording
        self.ledger = Ledger()
        self.loss_scale: Any = None
        self.skips_overflow = False
        self.output_gradient: Any = None

    def conform(self, value: Any, like: Any, what: str) -> Any:
        """`value` as tensors with the structure, shapes and dtypes of `like`, or an error."""
        if tensors.alike(value, like):
            return value

        def convert(leaf: Any, part: Any) -> Any:
            if leaf is None or leaf is part:
                return leaf
            leaf = tensors.cast(backend.dense(leaf), tensors.dtype_of(part))
            message = f"{what} does not have the shape that it needs."
            leaf, fault = backend.match_shape(leaf, part, message)
            if fault is not None:
                self.ledger.add("fault", message, fault)
            return leaf

        return structure.map_like(convert, tensors.match(value, like, what, optional=True), like)

    def check_finite(self, value: Any, what: str) -> None:
        leaves = [v for v in structure.present(value) if keras.backend.is_float_dtype(v.dtype)]
        failed = ops.cast(ops.logical_not(backend.all_finite(leaves)), "float32")
        if self.skips_overflow:
            self.ledger.add("overflow", None, failed)
        else:
            message = f"{what} is not finite: it has NaN or infinite values. No weight was changed."
            self.ledger.add("fault", f"{message} Check the code that computes it.", failed)


class Context:
    """The `ctx` argument of a hook's methods.

    The attributes that describe a site are `None` in `on_weight_gradients` and `on_update`, and
    so are `x`, `y` and `sample_weight`.

    Attributes:
        name: The site's name, as the hook's `at` gave it. The model's output is `"output"`.
        call_index: How many times the site was called before in this forward pass.
        arrived: Whether any gradient reached this hook. If not, `on_gradient` gets zeros.
    """

    def __init__(
        self,
        owner: Any,
        frame: Frame,
        name: str | None = None,
        activation: Any = None,
        call_index: int | None = None,
        *,
        output: Any = None,
        pull_back: Callable[[Any], Any] | None = None,
    ) -> None:
        self._owner, self._frame, self._pull_back = owner, frame, pull_back
        self.name, self.call_index, self.arrived = name, call_index, False
        self._activation, self._output = activation, activation if output is None else output

    @functools.cached_property
    def activation(self) -> Any:
        """The tensor, list or dict at the site.

        Where cross-entropy stands behind a softmax or sigmoid output, `on_gradient` finds the
        logits here.
        """
        return copies.own(self._activation)

    @functools.cached_property
    def output(self) -> Any:
        """What the site hands on: `activation`, or the probabilities of those logits."""
        return copies.own(self._output)

    @property
    def mask(self) -> Any:
        """The Keras mask of the activation, in its structure, or `None`."""
        return copies.own(structure.map_present(private.get_mask, self._output))

    @property
    def x(self) -> Any:
        """The inputs of this batch, micro-batch or replica."""
        return copies.own(self._frame.batch.x)

    @property
    def y(self) -> Any:
        """Their labels, or `None`."""
        return copies.own(self._frame.batch.y)

    @property
    def sample_weight(self) -> Any:
        """Their sample weights, class weights included, or `None`."""
        return copies.own(self._frame.batch.sample_weight)

    @property
    def batch_size(self) -> Any:
        """The rows in the whole batch: an int, or a float tensor if a trace cannot know it."""
        return copies.own(self._frame.batch.size)

    @property
    def training(self) -> bool:
        """Whether the layers run in training mode."""
        return self._frame.training

    @property
    def recording(self) -> bool:
        """Whether a backward pass may follow. It is false in `evaluate` and `predict`."""
        return self._frame.recording

    @property
    def step(self) -> Any:
        """The number of steps applied so far, as an integer tensor."""
        return backend.hold(self._frame.step.value, copy=True)

    @property
    def output_gradient(self) -> Any:
        """The gradient at the model's output, after the hooks there. Backward passes only."""
        return copies.own(self._frame.output_gradient)

    @property
    def loss_scale(self) -> Any:
        """The optimizer's loss scale in a backward pass, or `None`. No hook's gradient has it."""
        return copies.own(self._frame.loss_scale)

    @property
    def skips_overflow(self) -> bool:
        """Whether a non-finite gradient is routine: it skips the step and lowers the scale."""
        return self._frame.skips_overflow

    def seeds(self, seed: Any) -> keras.random.SeedGenerator:
        """A `seed` for `keras.random` that changes no state, and so suits a backward pass.

        Its numbers differ from one step, site, call, micro-batch, replica and draw to the next.

        Args:
            seed: An integer below 2**31, or a variable that holds one.
        """
        if self.name is None:
            return _Seeds(seed, self.step, ())
        # A position is the same in every run of a program, which an automatic name is not.
        site = list(self._owner.spec.sites).index(self.name)
        step = ops.cast(self.step, "int32") * backend.replicas() + backend.replica_index()
        return _Seeds(seed, step, (site, self.call_index, self._frame.batch.index))

    def pull_back(self, gradient: Any) -> Any:
        """Turns a gradient with respect to `output` into one with respect to `activation`."""
        return gradient if self._pull_back is None else self._pull_back(gradient)

    def conform(self, value: Any, like: Any, what: str) -> Any:
        """Converts `value` to the structure and dtypes of `like`. Raises if a shape differs."""
        return self._frame.conform(value, like, f"{what} {self._where}")

    def log(
        self,
        key: str,
        value: Any,
        *,
        weight: Any = None,
        progress: bool = True,
        prefix: bool = True,
    ) -> None:
        """Reports the mean of `value` over the epoch as `"<hook name>/<key>"`.

        Args:
            key: Must be the same in every step.
            value: A number or a tensor, whose mean is taken.
            weight: The weight of this call in the mean. The default is its rows' share of the
                batch, so that micro-batches and replicas give the whole batch's mean.
            progress: Whether the progress bar shows it too.
            prefix: Whether the hook's name comes before `key`.
        """
        if weight is None:
            weight = 1 if self._frame.batch.share is None else self._frame.batch.share
        value, weight = _detached(value, "float32"), _detached(weight, "float32")
        value = ops.mean(value) if len(value.shape) else value
        label = (id(self._owner), f"{self._owner.name}/{key}" if prefix else key, progress)
        self._frame.ledger.add("log", label, (value * weight, weight))

    def accumulate(self, key: str, value: Any) -> None:
        """Adds `value`, which may be nested, to `totals[key]` of this step's `on_update`."""
        value = structure.map_present(_detached, value)
        self._frame.ledger.add("total", (id(self._owner), key), value)

    def collect(self, key: str, value: Any) -> None:
        """Like `accumulate`, but joins the values of all calls along their first axis.

        A scalar counts as one row. A micro-batch without rows may contribute zeros.
        """

        def as_rows(leaf: Any) -> Any:
            leaf = _detached(leaf)
            return leaf if len(leaf.shape) else ops.expand_dims(leaf, 0)

        self._frame.ledger.add(
            "list", (id(self._owner), key), structure.map_present(as_rows, value)
        )

    def report_loss(self, value: Any) -> None:
        """Adds a loss computed elsewhere, the mean over these rows, to `loss` or `val_loss`."""
        value, share = ops.mean(_detached(value, "float32")), self._frame.batch.share
        self._frame.ledger.add("loss", None, value if share is None else value * share)

    def check(self, condition: Any, message: str) -> None:
        """Stops the step before any update, with a `ValueError`, unless `condition` holds.

        Compiled code that cannot raise skips the step and counts it in `skipped_steps`.
        """
        self._frame.ledger.add("fault", message, 1 - _detached(condition, "float32"))

    def check_finite(self, value: Any, what: str) -> None:
        """Checks a gradient from outside. Under loss scaling, a failure counts as an overflow."""
        self._frame.check_finite(value, f"{what} {self._where}")

    @property
    def _where(self) -> str:
        return f"of '{self._owner.name}'" + (f" at '{self.name}'" if self.name else "")


class _Seeds(keras.random.SeedGenerator):
    """Computes each seed, where its base class would keep a counter in a variable."""

    def __init__(self, seed: Any, step: Any, place: tuple[Any, ...]) -> None:
        self.parts = [ops.cast(ops.convert_to_tensor(part), "int32") for part in (seed, step)]
        self.place, self.draws = place, 0

    def next(self, ordered: bool = True) -> Any:
        self.draws += 1
        digest = hashlib.sha256(repr((self.place, self.draws)).encode()).digest()
        # PyTorch adds the two numbers, so neighbouring seeds must not stay neighbours.
        seed, step = self.parts
        stream = seed * 1_000_003 + (int.from_bytes(digest[:4], "big") >> 1)
        return ops.cast(ops.stack([stream, step]), private.seed_dtype())


def _detached(value: Any, dtype: str | None = None) -> Any:
    value = backend.dense(value.value if isinstance(value, keras.Variable) else value)
    value = ops.convert_to_tensor(value)
    value = value if dtype is None else tensors.cast(value, dtype)
    return autodiff.constant(backend.copy, value)
