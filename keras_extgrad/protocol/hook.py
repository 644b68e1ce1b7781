"""The protocol that every hook implements."""

import contextlib
import contextvars
import functools
import inspect
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import keras
from keras import ops

from keras_extgrad import backend
from keras_extgrad.compat import keras as private
from keras_extgrad.protocol import config as configs
from keras_extgrad.protocol import copies, learning, sites
from keras_extgrad.protocol.context import Context
from keras_extgrad.protocol.settings import Settings
from keras_extgrad.values import tensors
from keras_extgrad.values.types import MaybeTensor, Nested, Tensor, Tensors

_Method = TypeVar("_Method", bound=Callable[..., Any])

# Takes `x`, `y` and `sample_weight`, trains on them, and gives the logs.
Step = Callable[[Nested, Nested, Nested], dict[str, Tensor]]
_in_forward_pass = contextvars.ContextVar("in_forward_pass", default=False)


class Participant:
    """Lets a layer, like a hook, take part in the update of an `ExtGradModel`.

    Attributes:
        uses_host: Whether it calls NumPy or other Python code while a step runs.
    """

    name: str
    uses_host = False

    def confirm_update(self, totals: dict[str, Any], ready: Tensor, ctx: Context) -> Tensor | None:
        """Runs once, last before the optimizer, for a step that someone else has to take too.

        Args:
            totals: As for `on_update`.
            ready: A boolean tensor, false if an overflow or a failed check stops the step.
            ctx: The step.

        Returns:
            `None`, or a boolean tensor that is false to skip the step (see `skipped_steps`).
        """

    def on_update(self, totals: dict[str, Any], ctx: Context) -> None:
        """Runs once after the optimizer, and only if the step is applied. Change state here.

        Args:
            totals: What `ctx.accumulate` and `ctx.collect` gathered over the whole batch.
            ctx: The step.
        """

    def callbacks(self) -> list[keras.callbacks.Callback]:
        """Callbacks that `fit` runs ahead of the user's, or after them if `runs_last` is true.

        A layer is asked for them only if it has `uses_host`.
        """
        return []

    def around_fit(
        self, model: keras.Model, arguments: dict[str, Any]
    ) -> AbstractContextManager[Any]:
        """The context of a call of `model.fit`, given its arguments by name.

        A layer is asked for it only if it has `uses_host`.
        """
        return contextlib.nullcontext()

    # A participant with `uses_host` is told of three events that Keras has no callback for.

    def _on_class_weight(self, y: Any) -> None:
        """Runs before Keras looks up the `class_weight` of the labels `y`."""

    def _on_reset_metrics(self) -> None:
        """Runs when the model's metrics start anew."""

    def _on_fit_exit(self) -> None:
        """Runs when `fit` returns or raises."""


class ModelSpec:
    """What a model takes and gives, as nested `keras.KerasTensor`s.

    Attributes:
        inputs: The model's inputs.
        labels: Its labels, or `None` if none have been seen yet.
        outputs: Its outputs.
        sites: The activation at each of the hook's sites, by name.
        output_sites: The names of those sites whose activation is the model's whole output.
        late_sites: The names of those that no pass had reached when the hook was built.
        weights: The trainable weights of the layers in the hook's `at`, or all if it was left out.
            `on_weight_gradients` sees those of them that a gradient reaches.
    """

    def __init__(self, inputs: Any, labels: Any, outputs: Any, sites: dict[str, Any]) -> None:
        self.inputs, self.labels, self.outputs, self.sites = inputs, labels, outputs, sites
        self.output_sites: set[str] = set()
        self.late_sites: set[str] = set()
        self.weights: list[keras.Variable] = []


@keras.saving.register_keras_serializable("keras_extgrad")
class GradientHook(Participant, keras.Layer):
    """Reads, changes or supplies the gradient at some sites of an `ExtGradModel`.

    Every method is optional, and returning `None` means unchanged. Write them in `keras.ops`.
    A gradient is d(loss)/d(tensor) for the loss of the whole batch, in at least float32 and free
    of any loss scale. A hook is saved as the arguments that it was made with and its state.

    ```python
    class Tenth(kx.GradientHook):
        def on_gradient(self, grad, ctx):
            return grad / 10
    ```

    The layers and the `trainable=True` weights that a hook with `on_activation` makes train with
    the model's optimizer, unless the hook has an optimizer of its own. A layer of the model that it
    refers to stays the model's, and a network that it was handed does not train.

    Args:
        at: A layer, its name or path, a `tap` name, a glob, a layer class, a predicate on a
            layer, `input_of`, `preactivation_of` or `attention_of`, or a list of these. The default
            is the model's output.
        name: The prefix of the hook's entries in the logs.

    Attributes:
        supplies_gradient: Whether the hook brings in a gradient, so that no loss is needed.
        acts_in_predict: False if `on_activation` serves only training and `evaluate`. It is then
            left out of `predict`, exports and explanations, and of a pass under `kx.paused`.
        needs_labels: Whether `build` has to wait until the model has seen labels.
        uses_host: Whether the hook calls NumPy or other Python code while a step runs.
        needs_whole_batch: Whether `on_gradient` reads `ctx.whole`. At the model's output it then
            runs once for all micro-batches, which costs a second forward pass.
        keeps_activation: Whether `on_gradient` needs the activation as it was, also on PyTorch,
            where the model may go on to change it in place. That costs a copy there.
        expected_batch_size: For a hook with `on_example_norms`, what a step of `fit` takes for the
            size of its batch, if not the number of rows. That suits batches of a random size.
        strict_examples: For a hook with `on_example_norms`, whether an example's gradient must be
            that of its own loss, which no other row can change whatever the data. Otherwise it is
            that of the example's part in the batch's loss. With it, the update gets no
            `ctx.losses`, no metric, no number of rows, and no skip for one example's overflow. The
            forward pass may keep no statistic, and if a caller edits the gradients, the hook's
            totals are dropped.
        spec: The `ModelSpec` of its model, from just before `build`.
    """

    supplies_gradient = False
    acts_in_predict = True
    needs_labels = False
    needs_whole_batch = False
    keeps_activation = False
    expected_batch_size: Any = None
    strict_examples = False

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        hook = super().__new__(cls)
        arguments = configs.Arguments(cls, args, kwargs)
        vars(hook).update(_arguments=arguments, _settings=Settings(), _made=set())
        return hook

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if (init := vars(cls).get("__init__")) is None:
            return

        @functools.wraps(init)
        def making(self: GradientHook, *args: Any, **kwargs: Any) -> None:
            is_outermost = type(self).__init__ is making
            with learning.making(self) if is_outermost else contextlib.nullcontext():
                init(self, *args, **kwargs)

        vars(making)["__signature__"] = inspect.signature(init)  # Keras looks through no wrapper.
        cls.__init__ = making  # type: ignore[method-assign]

    def __init__(self, *, at: Any = None, name: str | None = None) -> None:
        super().__init__(name=name, dtype=keras.config.floatx(), autocast=False)
        self.__dict__["_sites"] = sites.parse(at)
        self.spec: ModelSpec | None = None

    @property
    def at(self) -> tuple[sites.Site, ...]:
        """The sites that the hook was given. It is empty if `at` was left out."""
        return self._sites

    @property
    def trainable(self) -> bool:
        """Whether what the hook has made trains. What it refers to is not the hook's to freeze."""
        return super().trainable

    @trainable.setter
    def trainable(self, value: bool) -> None:
        for layer in (self, *learning.layers_of(self)):
            own = [v for v in private.own_variables(layer) if id(v) in self._made]
            private.set_trainable(layer, own, bool(value))

    def default_sites(self, names: list[str]) -> list[Any] | None:
        """Chooses the sites when `at` is left out. `None` is the model's output.

        Args:
            names: `model.sites()`. The result may hold these, and `input_of` these.
        """
        return None

    def build(self, shapes: dict[str, Any]) -> None:
        """Runs once. Make state here, with `add_weight`.

        Args:
            shapes: The shape of the activation at each site, with `None` for the batch size.
        """

    def around_step(self, model: keras.Model, step: Step, *, is_own: bool) -> Step:
        """The function to run in place of `step(x, y, sample_weight)`, which gives the logs.

        Args:
            model: The model whose `fit_step` it is: the hook's own, or one that holds that.
            step: One training step.
            is_own: Whether it is a `fit_step` that the user has written. If that calls
                `super().fit_step`, the hooks of that model are asked again, without `is_own`.
        """
        return step

    def around_call(
        self, layer: keras.Layer, call: Callable[..., Any], ctx: Context
    ) -> Callable[..., Any]:
        """The function to run in place of a site's layer, in a pass that may be differentiated.

        It has to give the layer's own result, since `predict` and `evaluate` go without it.

        Args:
            layer: The layer.
            call: Takes the layer's arguments, and runs it with the hooks at the sites inside.
            ctx: The site and the step. It has no activation yet.
        """
        return call

    def on_activation(self, activation: Any, ctx: Context) -> Nested:
        """Reads or replaces the activation, in each forward call, `predict` included."""

    def on_loss_gradients(self, grads: dict[str, Any], ctx: Context) -> Nested:
        """Combines the gradients of the outputs' losses, at one more backward pass each.

        Args:
            grads: Each loss's gradient at the site, with its loss weight. If `at` was left out,
                each is a list aligned with `model.trainable_weights`, for the whole batch, with
                `None` for a weight that the loss does not reach.
            ctx: The site and the step.

        Returns:
            What replaces their sum. The gradients of penalties are added to it.
        """

    def on_gradient(self, grad: Any, ctx: Context) -> Nested:
        """Reads or replaces the gradient, in each backward call. It must change no state."""

    def decouple(self, ctx: Context) -> None:
        """Override it to let a `DecoupledModel` cut at the hook's sites. It runs once in each step.

        That says that what goes back from a site does not depend on the gradient from above, so
        raise or `ctx.check` here if a setting spoils it. `on_gradient` then runs twice for each
        site: at once, with `ctx.arrived` false, and again when the stage above has its gradient.
        """

    def on_example_norms(self, norms: Tensor, ctx: Context) -> MaybeTensor:
        """Weighs the examples of a batch, micro-batch or replica, after its backward pass.

        Args:
            norms: The norm of each example's gradient, over all trainable weights. It includes
                the factors of earlier hooks. `strict_examples` says of which loss it is.
            ctx: The rows and the step.

        Returns:
            A factor for each example. The batch's gradient is the mean of the examples' gradients
            times their factors, plus that of the weights' regularisers. An example whose factor is
            0 is left out, even if its gradient is not finite.
        """

    def on_weight_gradients(
        self, grads: Tensors, weights: list[keras.Variable], ctx: Context
    ) -> Tensors | None:
        """Reads or replaces the whole batch's weight gradients, before the optimizer.

        Args:
            grads: Dense gradients. One that is returned as it is stays sparse if it was.
            weights: The trainable weights of the layers in `at`, or all if it was left out, less
                those that no gradient reaches and those that Keras overwrites with it (float8).
            ctx: The step.
        """

    def value_of(self, setting: str, ctx: Context, *, dtype: str | None = None) -> Tensor:
        """The value of a `Setting` at this step, as a scalar tensor of `dtype` or of `floatx`."""
        value, dtype = self._settings.values[setting], dtype or keras.config.floatx()
        if callable(value):
            return backend.values.here(tensors.cast(value(ctx.step), dtype))
        first, rest = self._settings.terms[setting]
        if dtype not in ("float64", "complex128"):
            return tensors.cast(ops.copy(first.value), dtype)
        return ops.cast(ops.cast(first, "float64") + ops.sum(ops.cast(rest, "float64")), dtype)

    def add_weight(self, *args: Any, trainable: bool = False, **kwargs: Any) -> keras.Variable:
        """Makes state, which is saved with the model. Only with `trainable=True` does it train."""
        return super().add_weight(*args, trainable=trainable, **{"autocast": False, **kwargs})

    def add_loss(self, loss: Tensor) -> None:
        """Adds a penalty to the model's loss. Only `on_activation` is early enough for that."""
        if not _in_forward_pass.get():
            raise ValueError(
                f"Hook '{self.name}' calls `add_loss` outside `on_activation`, where it is too "
                "late to count. Add it there, or add its gradient to `grad`."
            )
        super().add_loss(loss)

    @property
    def weights(self) -> list[keras.Variable]:
        """The hook's state, with that of the layers and optimizers that it holds."""
        return super().weights + self._optimizer_variables()

    @property
    def variables(self) -> list[keras.Variable]:
        return super().variables + self._optimizer_variables() + self._settings.variables

    def _optimizer_variables(self) -> list[keras.Variable]:
        return [variable for optimizer in optimizers_of(self) for variable in optimizer.variables]

    def get_config(self) -> dict[str, Any]:
        arguments = {**self._arguments.named, "name": self.name}
        takes_at = arguments.pop("at", None) is not None
        settings = dict(self._settings.values)
        arguments.update({name: settings.pop(name) for name in arguments if name in settings})
        config = configs.serialize({**arguments, "settings": settings} if settings else arguments)
        return {**config, "at": sites.configs(self.at)} if takes_at else config

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "GradientHook":
        config = dict(config)
        settings = keras.saving.deserialize_keras_object(config.pop("settings", {}))
        hook = configs.construct(cls, config, optional=("name",))
        for name, value in settings.items():
            setattr(hook, name, value)
        return hook

    def get_build_config(self) -> None:
        """A hook is built by its model, which knows more than its shapes."""


def as_hooks(value: Any) -> tuple[GradientHook, ...]:
    """What was given as `hooks`, checked."""
    items = value if isinstance(value, list | tuple) else [] if value is None else [value]
    hooks = tuple(
        keras.saving.deserialize_keras_object(h) if isinstance(h, dict) else h for h in items
    )
    for index, hook in enumerate(hooks):
        if not isinstance(hook, GradientHook):
            raise TypeError(
                f"`hooks` takes GradientHook objects, but got {hook!r}. Make an instance of a hook "
                "class, or wrap a function in `Lambda`."
            )
        if "_sites" not in vars(hook):
            raise TypeError(f"{type(hook).__name__}.__init__ must call `super().__init__(at=...)`.")
        if any(hook is other for other in hooks[:index]):
            raise ValueError(f"Hook '{hook.name}' is listed twice. List its sites in one `at`.")
    return hooks


def overrides(participant: Any, method: str) -> bool:
    """Whether a hook or layer has its own version of one of the optional methods."""
    own: Callable[..., Any] | None = getattr(participant, method, None)
    return own is not None and getattr(own, "__func__", own) is not getattr(GradientHook, method)


def shapes_predictions(hook: GradientHook) -> bool:
    return overrides(hook, "on_activation") and hook.acts_in_predict


def on_activation(hook: GradientHook, activation: Nested, ctx: Context) -> tuple[Nested, Tensors]:
    """Returns what the hook makes of `activation`, or `None`, and the penalties that it added."""
    token, made = _in_forward_pass.set(True), len(hook._made)
    try:
        with (
            learning.making(hook) if learning.has_unbuilt_layers(hook) else contextlib.nullcontext()
        ):
            result = lend(hook.on_activation, activation, ctx)
    finally:
        _in_forward_pass.reset(token)
    if len(hook._made) > made and ctx.recording and not private.symbolic() and learned_by(hook):
        raise ValueError(
            f"Hook '{hook.name}' has built a layer in the middle of a step, too late for it to "
            "train. Build the layer in the hook's `build`."
        )
    return result, private.take_losses(hook)


def learned_by(hook: GradientHook) -> list[keras.Variable]:
    """The weights of `hook` that the optimizer of its model is to train."""
    if not hook._made or not overrides(hook, "on_activation"):
        return []
    parts = [
        part
        for part in private.sublayers(hook, recursive=True)
        if not isinstance(part, keras.Model)
    ]
    shared = [getattr(model, "optimizer", None) for model in hook._settings.models]
    has_optimizer = any(own not in shared for own in optimizers_in([hook, *parts]))
    return [] if has_optimizer else learning.made_by(hook)


def supports_jit(hook: GradientHook) -> bool:
    return all(part.supports_jit for part in (hook, *private.sublayers(hook, recursive=True)))


def optimizers_of(layer: keras.Layer) -> list[keras.Optimizer]:
    """The Keras optimizers that a hook or a layer holds, itself or in a sublayer."""
    return optimizers_in([layer, *private.sublayers(layer, recursive=True)])


def optimizers_in(holders: Iterable[keras.Layer]) -> list[keras.Optimizer]:
    """The Keras optimizers among the attributes of `holders`."""
    found = {}
    for holder in holders:
        for value in vars(holder).values():
            items = list(value.values()) if isinstance(value, dict) else value
            for item in items if isinstance(items, list | tuple) else [items]:
                if isinstance(item, keras.Optimizer):
                    found[id(item)] = item
    return list(found.values())


def read_only(method: _Method) -> _Method:
    """Marks a method that does not write to the tensors which it is given. That saves copies.

    An `on_gradient` must not read `ctx.inputs` or `ctx.output_gradient` either, and an
    `on_weight_gradients` must take sparse gradients as they come. An override has no mark unless it
    is given one.
    """
    vars(method)["read_only"] = True
    return method


def is_read_only(method: Callable[..., Any]) -> bool:
    return hasattr(method, "read_only")


def lend(method: Callable[..., Any], value: Nested, *args: Any) -> Any:
    """`method(value, *args)`, on copies if it might write to `value`."""
    return method(value, *args) if is_read_only(method) else copies.lend(method, value, *args)
