"""What a hook can see of a step, and add to it."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import keras
from keras import ops

from keras_extgrad import backend
from keras_extgrad.compat import keras as private
from keras_extgrad.protocol import copies, gathering
from keras_extgrad.protocol.ledger import Kind, Latest, Ledger, NotFinite, only_if
from keras_extgrad.protocol.part import Part
from keras_extgrad.protocol.seeds import Seeds
from keras_extgrad.values import structure, tensors
from keras_extgrad.values.types import MaybeTensor, Nested, Same, Tensor


class Phase:
    """What hooks can see of one forward pass, backward pass or update, and the ledger it fills.

    Args:
        part: The rows.
        step: Gives the number of steps applied so far.
        training: The mode of the layers.
        recording: Whether a backward pass may follow.
        loss_scale: What the backend's gradients are multiplied by, or `None`.
        skips_overflow: Whether a gradient that is not finite only skips the step.
        ledger: The ledger to go on with, if not a new one.

    Attributes:
        missed: What a hook has asked for and not got, to explain an error with.
        degree: That of collected values, unless a hook gives one.
        read: What hooks have asked for, of the things that a pass may not have.
        totals: In an update, what the passes have left.
        sealed_by: The name of a hook that lets only the weighed examples reach this update.
    """

    output_gradient: Nested = None
    losses: dict[str, Tensor] | None = None
    missed: str | None = None
    compiled_loss: Any = None
    totals: Ledger | None = None
    sealed_by: str | None = None
    accumulation: tuple[Tensor, int] | None = None
    degree = 1

    def __init__(
        self,
        part: Part,
        step: Callable[[], Tensor],
        *,
        training: bool = True,
        recording: bool = True,
        loss_scale: Tensor | None = None,
        skips_overflow: bool = False,
        ledger: Ledger | None = None,
    ) -> None:
        self.part, self.step, self.training, self.recording = part, step, training, recording
        self.loss_scale, self.skips_overflow = loss_scale, skips_overflow
        self.ledger = ledger or Ledger()
        self.read: set[str] = set()

    def context(
        self,
        owner: Any,
        name: str | None = None,
        activation: Nested = None,
        call_index: int | MaybeTensor = None,
        *,
        inputs: Nested = None,
        output: Nested = None,
        pull_back: Callable[[Nested], Nested] | None = None,
    ) -> "Context":
        """The `ctx` for one call of a method of `owner`, a hook or a layer."""
        ctx = Context()
        ctx._owner, ctx._phase, ctx._pull_back = owner, self, pull_back
        ctx._activation, ctx._output = activation, activation if output is None else output
        ctx.name, ctx.call_index, ctx.arrived, ctx._inputs = name, call_index, False, inputs
        return ctx

    def joined(self, calls: "list[Context]") -> "Context":
        """One `ctx` for several calls of a site, with a tuple of their activations."""
        activations, outputs = zip(*((c._activation, c._output) for c in calls), strict=True)
        ctx = self.context(calls[0]._owner, calls[0].name, activations, 0, output=outputs)
        ctx.arrived, ctx._inputs = True, tuple(call._inputs for call in calls)
        return ctx

    def note(self, kind: Kind, key: Any, value: Nested) -> None:
        """Adds to the ledger, unless another replica does so for the same rows."""
        counts = self.part.counts
        self.ledger.add(kind, key, value if counts is None else only_if(counts, kind, value))

    def check_finite(self, value: Nested, what: str) -> None:
        leaves = list(filter(tensors.is_float, structure.present(value)))
        failed = ops.cast(ops.logical_not(backend.values.all_finite(leaves)), "float32")
        if self.skips_overflow:
            self.ledger.add("overflow", None, failed)
        else:
            message = f"{what} is not finite: it has NaN or infinite values. No weight was changed."
            message = NotFinite(f"{message} Check the code that computes it.")
            self.ledger.add("fault", message, failed)


class _Cached:
    """`functools.cached_property` without its lock, on which replicas that meet would deadlock."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function, self.__doc__ = function, function.__doc__

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None:
            return self
        return vars(instance).setdefault(self._name, self._function(instance))


class Context:
    """The `ctx` argument of a hook's methods.

    The attributes that describe a site are `None` in `on_weight_gradients` and `on_update`, and
    so are `x`, `y` and `sample_weight`.

    Attributes:
        name: The site's name, as the hook's `at` gave it. The model's output is `"output"`.
        call_index: How many times the site was called before in this forward pass. For a
            recurrent cell that is the time step, and in a compiled loop a tensor.
        arrived: Whether any gradient reached this hook. If not, `on_gradient` gets zeros.
    """

    name: str | None
    call_index: int | MaybeTensor
    arrived: bool

    _owner: Any
    _phase: Phase
    _activation: Nested
    _inputs: Nested
    _output: Nested
    _pull_back: Callable[[Nested], Nested] | None

    @_Cached
    def activation(self) -> Any:
        """The tensor, list or dict at the site.

        Where cross-entropy stands behind a softmax or sigmoid output, `on_gradient` finds the
        logits here.
        """
        return copies.own(self._activation)

    @_Cached
    def output(self) -> Any:
        """What the site hands on: `activation`, or the probabilities of those logits."""
        return copies.own(self._output)

    @_Cached
    def inputs(self) -> Any:
        """The first argument of the site's layer. A tap and the model's output have `None`."""
        return copies.own(self._inputs)

    @_Cached
    def mask(self) -> Any:
        """The Keras mask of the activation, in its structure, or `None`."""
        return copies.own(structure.map_present(private.get_mask, self._output))

    @property
    def x(self) -> Any:
        """The inputs of this batch, micro-batch or replica."""
        return copies.own(self._phase.part.x)

    @property
    def y(self) -> Any:
        """Their labels, or `None`."""
        return self._given("y", self._phase.part.y)

    @property
    def sample_weight(self) -> Any:
        """Their sample weights, class weights included, or `None`."""
        self._phase.read.add("sample_weight")
        return copies.own(self._phase.part.sample_weight)

    @property
    def batch_size(self) -> int | Tensor:
        """The rows in the whole batch: an int, or a float tensor if a trace cannot know it."""
        return copies.own(self._phase.part.size)

    @property
    def whole_batch(self) -> bool:
        """False if each micro-batch and replica is a batch of its own, which counts by its rows."""
        return self._phase.part.whole_batch

    @property
    def whole(self) -> "Context":
        """This `ctx` for the rows of all replicas. Its logs and totals count once for them all.

        It raises in a micro-batch, since the others are not there yet. For a batch that is not
        split, and without `whole_batch`, it is this `ctx` itself.
        """
        return _WholeContext(self) if self._is_shared else self

    def gather(self, value: Same) -> Same:
        """Joins nested tensors with those of the other replicas, along their first axis."""
        return gathering.gathered(value) if self._is_shared else value

    def own_rows(self, value: Same) -> Same:
        """This replica's rows of nested tensors that have the shape of `whole.output`."""
        if not self._is_shared:
            return value

        def own(leaf: Tensor | None, like: Tensor) -> Tensor | None:
            if leaf is None or not len(leaf.shape):
                return leaf
            return backend.values.take_rows(leaf, *gathering.span(tensors.rows(like)))

        return structure.map_present(own, value, self._output)

    @property
    def _is_shared(self) -> bool:
        part = self._phase.part
        if part.count > 1 and part.whole_batch:
            raise ValueError(
                f"The hook {self._where.removeprefix('of ')} needs the whole batch, but with "
                f"`micro_batches={part.count}` only a model's own hook at its output can have "
                "that. Leave out `at` or `micro_batches`, use a form of the hook that treats rows "
                "apart, or give the model `whole_batch=False` to let it see one part."
            )
        return part.whole_batch and gathering.has_other_rows(part)

    @property
    def training(self) -> bool:
        """Whether the layers run in training mode."""
        return self._phase.training

    @property
    def recording(self) -> bool:
        """Whether a backward pass may follow. It is false in `evaluate` and `predict`."""
        return self._phase.recording

    @property
    def step(self) -> Tensor:
        """The number of steps applied so far, as an integer tensor."""
        return backend.values.here(backend.values.hold(self._phase.step(), copy=True))

    @property
    def output_gradient(self) -> Any:
        """The gradient at the model's output, after the hooks there. Backward passes only."""
        return self._given("output_gradient", self._phase.output_gradient)

    @property
    def losses(self) -> Any:
        """Each output's compiled loss by name, with its loss weight, from the backward pass on.

        In the backward pass of a micro-batch or a replica, these are its rows' part of the whole
        batch's. It is `None` if the step did not start from those losses.
        """
        if (sealed_by := self._phase.sealed_by) is not None:
            raise ValueError(
                f"Hook '{self._owner.name}' reads `ctx.losses` in the update, which hook "
                f"'{sealed_by}' lets the examples reach only by their weighed gradients. Go by "
                "`grads` instead, or leave out one of the two hooks."
            )
        losses = self._given("losses", self._phase.losses or None)
        return losses and {name: backend.autodiff.detach(value) for name, value in losses.items()}

    @property
    def compiled_loss(self) -> Any:
        """What `compile` was given as `loss`, or `None`. `on_activation` only."""
        return self._phase.compiled_loss

    @property
    def loss_scale(self) -> MaybeTensor:
        """The optimizer's loss scale in a backward pass, or `None`. No hook's gradient has it."""
        return copies.own(self._phase.loss_scale)

    @property
    def skips_overflow(self) -> bool:
        """Whether a non-finite gradient is routine: it skips the step and lowers the scale."""
        return self._phase.skips_overflow

    @property
    def accumulation(self) -> tuple[Tensor, int]:
        """This batch's place, from 0, among those of which the optimizer takes the mean gradient.

        The second item is their number, its `gradient_accumulation_steps`. `confirm_update` and
        `on_update` only.
        """
        return self._phase.accumulation or (ops.zeros((), "int32"), 1)

    @property
    def totals(self) -> dict[str, Any] | None:
        """What the hook has accumulated and collected in the passes. In the update only."""
        ledger = self._phase.totals
        return None if ledger is None else copies.own(totals_of(self._owner, ledger))

    def seeds(self, seed: Any) -> keras.random.SeedGenerator:
        """A `seed` for `keras.random` that changes no state, and so suits a backward pass.

        Its numbers differ from one step, site, call, micro-batch, replica and draw to the next.

        Args:
            seed: An integer below 2**31, or a variable that holds one.
        """
        with backend.devices.for_seeds():
            return self._seeds(seed)

    def _seeds(self, seed: Any) -> Seeds:
        part = self._phase.part
        step = gathering.draw_number(part, ops.cast(self.step, "int32"))
        if self.name is None:
            return Seeds(seed, step, (), part.index)
        # A position is the same in every run of a program, which an automatic name is not.
        site = list(self._owner.spec.sites).index(self.name)
        if isinstance(self.call_index, int):
            return Seeds(seed, step, (site, self.call_index, 0), part.index)
        return Seeds(seed, step, (site, None, 0), part.index, self.call_index)

    def pull_back(self, gradient: Nested) -> Any:
        """Turns a gradient with respect to `output` into one with respect to `activation`."""
        return gradient if self._pull_back is None else self._pull_back(gradient)

    def conform(self, value: Any, like: Nested, what: str, *, optional: bool = True) -> Any:
        """Converts `value` to the structure and dtypes of `like`. Raises if a shape differs.

        Unless `optional` is false, `value` may have `None` in the place of a tensor.
        """
        return conform(value, like, f"{what} {self._where}", self._phase.ledger, optional)

    def log(
        self,
        key: str | Sequence[str],
        value: Any,
        *,
        weight: Any = None,
        progress: bool = True,
        prefix: bool = True,
    ) -> None:
        """Reports the mean of `value` over the epoch as `"<hook name>/<key>"`.

        Args:
            key: Must be the same in every step. A list of keys costs no more than one.
            value: A number or a tensor, whose mean is taken. For a list of keys, a vector.
            weight: The weight of this call in the mean. The default is its rows' share of the
                batch, so that micro-batches and replicas give the whole batch's mean.
            progress: Whether the progress bar shows it too.
            prefix: Whether the hook's name comes before `key`.
        """
        if weight is None:
            weight = 1 if self._phase.part.is_whole else self._phase.part.share()
        value, weight = _detached(value, "float32"), _detached(weight, "float32")
        start = f"{self._owner.name}/" if prefix else ""
        label: str | tuple[str, ...]
        if not isinstance(key, list | tuple):
            label, value = f"{start}{key}", ops.mean(value) if len(value.shape) else value
        elif tuple(value.shape) == (len(key),):
            label = (Latest if isinstance(key, Latest) else tuple)(start + one for one in key)
        else:
            raise ValueError(
                f"The log {self._where} has {len(key)} keys, but a value of shape "
                f"{tuple(value.shape)}. Give a vector with one number for each key."
            )
        self._phase.note("log", (id(self._owner), label, progress), (value * weight, weight))

    def accumulate(self, key: str, value: Nested, *, degree: int | Sequence[int] = 1) -> None:
        """Adds `value`, which may be nested, to `totals[key]` of this step's `on_update`.

        Args:
            key: Its name.
            value: Nested tensors.
            degree: If a caller multiplies the step's `Gradients`, as in `sum(many) / 4`, the total
                is multiplied by this power of the factor. 1 suits a gradient and a mean over the
                batch, 2 a squared norm, and 0 a count. A sequence has one for each column.
        """
        value = structure.map_present(_detached, value)
        self._phase.note("total", self._entry(key, degree), value)

    def collect(
        self, key: str, value: Nested, *, degree: int | Sequence[int] | None = None
    ) -> None:
        """Like `accumulate`, but joins the values of all calls along their first axis.

        A scalar counts as one row. A micro-batch without rows may contribute zeros. The default
        `degree` is 0 in `on_activation`, and 1 elsewhere.
        """

        def as_rows(leaf: Tensor) -> Tensor:
            leaf = _detached(leaf)
            return leaf if len(leaf.shape) else ops.expand_dims(leaf, 0)

        entry = self._entry(key, self._phase.degree if degree is None else degree)
        self._phase.note("list", entry, structure.map_present(as_rows, value))

    def _entry(self, key: str, degree: Any) -> tuple[int, str, Any]:
        return id(self._owner), key, tuple(degree) if isinstance(degree, Sequence) else degree

    def report_loss(self, value: Any) -> None:
        """Adds a loss computed elsewhere, the mean over these rows, to `loss` or `val_loss`."""
        value, part = ops.mean(_detached(value, "float32")), self._phase.part
        self._phase.note("loss", None, value if part.is_whole else value * part.share())

    def check(self, condition: Tensor, message: str) -> None:
        """Stops the step before any update, with a `ValueError`, unless `condition` holds.

        Compiled code that cannot raise skips the step and counts it in `skipped_steps`.
        """
        if self.name is not None and hasattr(self._owner, "_settings"):
            self._owner._settings.checks_passes = True
        self._phase.ledger.add("fault", message, 1 - _detached(condition, "float32"))

    def check_finite(self, value: Nested, what: str) -> None:
        """Checks a gradient from outside. Under loss scaling, a failure counts as an overflow."""
        self._phase.check_finite(value, f"{what} {self._where}")

    def _given(self, name: str, value: Same) -> Same:
        self._phase.read.add(name)
        if value is None:
            self._phase.missed = name
        return copies.own(value)

    @property
    def _where(self) -> str:
        return f"of '{self._owner.name}'" + (f" at '{self.name}'" if self.name else "")


class _WholeContext(Context):
    """Gathers only what a hook asks for."""

    def __init__(self, own: Context) -> None:
        self.name, self.call_index, self.arrived = own.name, own.call_index, own.arrived
        self._own, self._owner, self._phase = own, own._owner, copy.copy(own._phase)
        self._phase.part = gathering.whole_of(own._phase.part, None, None, None)

    def _gathered(name: str) -> Any:  # type: ignore[misc]
        return _Cached(lambda ctx: gathering.gathered(getattr(ctx._own, name)))

    _activation, _output = _gathered("_activation"), _gathered("_output")
    x, y, sample_weight = _gathered("x"), _gathered("y"), _gathered("sample_weight")
    _inputs, output_gradient = _gathered("_inputs"), _gathered("output_gradient")

    @_Cached
    def losses(self) -> Any:
        own = self._own.losses
        return own and dict(zip(own, gathering.summed(list(own.values())), strict=True))

    def pull_back(self, gradient: Nested) -> Any:
        return self._own.gather(self._own.pull_back(self._own.own_rows(gradient)))


def totals_of(owner: Any, ledger: Ledger) -> dict[str, Any]:
    """What a hook or a layer has accumulated and collected in `ledger`."""
    gathered = {**ledger.of("total"), **ledger.of("list")}
    own = {key: value for (found, key, _), value in gathered.items() if found == id(owner)}
    return structure.map_tensors(backend.values.here, own)


def conform(value: Any, like: Nested, what: str, ledger: Ledger, optional: bool = True) -> Any:
    """`value` as tensors with the structure, shapes and dtypes of `like`, or an error.

    A size that only the running graph knows is checked there, and `ledger` gets the fault.
    """
    if tensors.alike(value, like):
        return value

    def convert(leaf: Any, part: Tensor) -> Tensor | None:
        if leaf is None or leaf is part:
            return leaf
        values, needed = backend.values, backend.values.entries(part)
        leaf = tensors.cast(values.entries(values.dense(leaf)), tensors.dtype_of(part))
        leaf = leaf if needed is part else tensors.match(leaf, needed, f"{what}, in its entries,")
        message = f"{what} does not have the shape that it needs."
        leaf, fault = backend.compiler.match_shape(leaf, needed, message)
        if fault is not None:
            ledger.add("fault", message, fault)
        return values.with_entries(part, values.here(leaf, needed))

    return structure.map_like(convert, tensors.match(value, like, what, optional=optional), like)


def _detached(value: Any, dtype: str | None = None) -> Tensor:
    value = backend.values.dense(value.value if isinstance(value, keras.Variable) else value)
    value = ops.convert_to_tensor(value)
    value = value if dtype is None else tensors.cast(value, dtype)
    return backend.values.copy(backend.autodiff.detach(value))
