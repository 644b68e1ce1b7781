"""A PyTorch module as a layer, on any backend."""

import contextlib
import contextvars
import functools
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_extgrad import autodiff, backend, host
from keras_extgrad.batch import replicas
from keras_extgrad.compat import keras as private
from keras_extgrad.core import active, loss_scale
from keras_extgrad.layers import derivative
from keras_extgrad.layers.round_trip import RoundTrip
from keras_extgrad.protocol.context import Context
from keras_extgrad.protocol.hook import Participant
from keras_extgrad.values import state, structure, tensors

_updates_expected = contextvars.ContextVar("updates_expected", default=True)


@contextlib.contextmanager
def without_updates() -> Iterator[None]:
    """Lets a module that has an optimizer be differentiated by code that trains nothing."""
    token = _updates_expected.set(False)
    try:
        yield
    finally:
        _updates_expected.reset(token)


@keras.saving.register_keras_serializable("keras_extgrad")
class TorchModule(Participant, keras.Layer):
    """Puts a `torch.nn.Module` inside a Keras model. Gradients flow through it.

    The module's parameters and buffers become non-trainable weights of the layer, so they are
    saved, restored and rolled back with the rest. `training` sets the module's mode. A list of
    inputs becomes its positional arguments, and a dict its keyword arguments.

    A saved model holds values but no code, so `load_model` needs a module of the same
    architecture: `custom_objects={"<layer name>/module": module}`, and `"<layer name>/optimizer"`
    if there was one.

    Args:
        module: The module.
        optimizer: A PyTorch optimizer of its parameters, which steps whenever that of an
            `ExtGradModel` does, and accumulates as that does. Without one, they stay as they are.
        **kwargs: Those of `keras.Layer`. The layer stays in float32 under mixed precision.
    """

    uses_host = True

    def __init__(self, module: Any, optimizer: Any = None, **kwargs: Any) -> None:
        super().__init__(**{"dtype": keras.config.dtype_policy().variable_dtype, **kwargs})
        try:
            from keras_extgrad.layers.torch_bridge import Bridge
        except ModuleNotFoundError as error:
            raise ImportError(
                '`TorchModule` needs PyTorch. Run `pip install ".[torch]"` in a clone.'
            ) from error
        self.supports_jit = backend.compiler.jit_calls_host
        self._bridge = Bridge(module, optimizer, self.name)
        self._seeds = keras.random.SeedGenerator()
        for name, value in self._bridge.read().items():
            dtype = tensors.dtype_of(ops.convert_to_tensor(np.zeros(0, value.dtype)))
            options = {"trainable": False, "autocast": False, "aggregation": "only_first_replica"}
            self.add_weight(value.shape, "zeros", dtype, name=name.replace(".", "_"), **options)
        self.copy_from_module()

    @property
    def module(self) -> Any:
        """The module, brought up to date with the layer's weights."""
        if not self._bridge.is_edited:
            self._copy_to_module()
        return self._bridge.module

    def copy_from_module(self) -> None:
        """Takes over the module's values, after they were changed in PyTorch."""
        for weight, value in zip(self.weights, self._bridge.read().values(), strict=True):
            weight.assign(value.astype(weight.dtype))

    def _copy_to_module(self) -> None:
        self._bridge.write({name: w.numpy() for name, w in self._weights_by_name().items()})

    def _weights_by_name(self) -> dict[str, keras.Variable]:
        return dict(zip(self._bridge.tensors, self.weights, strict=True))

    def compute_output_spec(self, inputs: Any, training: bool | None = None) -> Any:
        mode = {"training": bool(training), "frozen": not self.trainable}
        spec = self._bridge.output_spec(tensors.spec_of(inputs), dtype=self.compute_dtype, **mode)
        return tensors.spec_of(spec)

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        bridge, inputs, ctx = self._bridge, tensors.read(inputs), active.context(self)
        in_step, coming_backward = ctx is not None, active.coming_backward()
        if training and not private.symbolic():
            self._check_can_train(in_step)
        recording = ctx is not None and ctx.recording
        trained = bridge.trained if recording and self.trainable else []
        mode = {"training": bool(training), "frozen": not self.trainable}
        weights = self._weights_by_name()
        changed = bridge.buffers if training and self.trainable else []
        values = {
            n: backend.values.hold(state.current(w), copy=n in changed) for n, w in weights.items()
        }
        like = self.compute_output_spec(inputs, training)

        forward = functools.partial(bridge.forward, trained=trained, **mode)
        trip = RoundTrip(self.name, forward, expected=recording, native=True)
        (output, buffers), receipt = trip.forward(
            (inputs, values, self._seeds.next()), (like, {name: values[name] for name in changed})
        )
        for name, value in buffers.items():
            weights[name].assign(value)

        def backward(receipt: Any, grad: Any) -> Any:
            self._check_can_train(in_step)
            if not structure.present(grad):
                return None
            _, (inputs, values, _), _ = receipt
            like = (
                tensors.floats_of(inputs),
                {name: values[name] for name in trained},
                keras.KerasTensor((len(trained),), "int32"),
            )
            of_inputs, of_parameters, reached = trip.backward(bridge.backward, receipt, grad, like)
            if (pull := coming_backward()) is None:
                return of_inputs
            ctx = pull.context(self)
            ctx.check_finite((of_inputs, of_parameters), "The gradient")
            if trained:
                unscaled = {
                    n: loss_scale.unscale(g, ctx.loss_scale) for n, g in of_parameters.items()
                }
                ctx.accumulate("gradients", unscaled)
                ctx.accumulate("reached", reached)
            return of_inputs

        ticket, (_, values, seed), results = receipt
        receipt = ticket, (derivative.first_order_only(inputs, inputs, self), values, seed), results
        return (active if trained else autodiff).attach(inputs, output, receipt, backward)

    def _check_can_train(self, in_step: bool) -> None:
        if self._bridge.optimizer is None or not self.trainable or not _updates_expected.get():
            return
        if not in_step:
            raise ValueError(
                f"Layer '{self.name}' has a PyTorch optimizer, which only an `ExtGradModel` steps, "
                "and not from inside a compiled loop. Train `kx.ExtGradModel(model)`, or keep the "
                "module fixed: leave out `optimizer`, or set `layer.trainable = False`."
            )
        if replicas.are_threads():
            raise ValueError(
                f"Layer '{self.name}' has one PyTorch optimizer, which several "
                "replicas cannot share. Train on one replica, or leave out `optimizer`."
            )

    def on_update(self, totals: dict[str, Any], ctx: Context) -> None:
        if "gradients" not in totals:
            return
        weights = self._weights_by_name()
        names = [*totals["gradients"], *self._bridge.buffers]
        values = {name: state.current(weights[name]) for name in names}
        like = {name: values[name] for name in totals["gradients"]}
        arguments = values, totals["gradients"], totals["reached"], *ctx.accumulation
        stepped = host.call(self._bridge.step, arguments, like, borrow=True, native=True)
        for name, value in stepped.items():
            weights[name].assign(value)

    def save_own_variables(self, store: Any) -> None:
        super().save_own_variables(store)
        if self._bridge.optimizer is not None:
            for key, array in self._bridge.optimizer_arrays().items():
                store[key] = array

    def load_own_variables(self, store: Any) -> None:
        keys = list(store.keys())
        super().load_own_variables({key: store[key] for key in keys if key.isdigit()})
        self._copy_to_module()
        if self._bridge.optimizer is not None and "optimizer" in keys:
            self._bridge.load_optimizer(store)

    def get_config(self) -> dict[str, Any]:
        kinds = {"module": self._bridge.module, "optimizer": self._bridge.optimizer}
        names = {key: type(value).__name__ for key, value in kinds.items() if value is not None}
        return {**super().get_config(), "needs": names}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "TorchModule":
        config = dict(config)
        needs = config.pop("needs")
        if cls.__init__ is not TorchModule.__init__:  # A subclass makes its own module.
            return cls(**config)
        keys = {f"{config['name']}/{argument}": kind for argument, kind in needs.items()}
        given = [keras.saving.get_registered_object(key) for key in keys]
        if any(value is None for value in given):
            example = ", ".join(f"'{key}': {kind}(...)" for key, kind in keys.items())
            raise ValueError(
                f"The config of layer '{config['name']}' holds no PyTorch code. Pass "
                f"`custom_objects={{{example}}}`, made as they were for the saved model."
            )
        return cls(**dict(zip(needs, given, strict=True)), **config)
