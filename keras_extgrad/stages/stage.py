"""A layer whose backward pass is a unit."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import keras

from keras_extgrad import backend
from keras_extgrad.compat import keras as private
from keras_extgrad.core import dry_run
from keras_extgrad.inside import segments
from keras_extgrad.stages.backends import framework
from keras_extgrad.values import foreign, structure, tensors

# Marks a variable that a stage has placed. Another stage may share it, and leaves it there.
_PLACED = "_extgrad_placed"

# The keyword arguments that `Stage.call` names.
_OWN = ("training", "layer_options")


@keras.saving.register_keras_serializable("keras_extgrad")
class Stage(keras.Layer):
    """Runs a layer or a model on a device of its own, in less memory, or both.

    It takes the arguments of `layer`, and is left out of the names of sites.

    ```python
    net = keras.Sequential([kx.Stage(encoder, "GPU:0", recompute=True), kx.Stage(head, "GPU:1")])
    ```

    Args:
        layer: A layer or a model. With a `device`, it must be unbuilt or built on that device.
        device: Where its weights and their optimizer slots are, and where its forward and its
            backward pass run. `None` is the backend's default.
        recompute: Whether to keep only the inputs, and to repeat the forward pass in the backward
            pass. The repeat draws the same random numbers and updates no statistic.
        **kwargs: Those of `keras.Layer`, such as `name`.
    """

    in_site_paths = False
    _has_run = False

    def __init__(
        self, layer: keras.Layer, device: str | None = None, recompute: bool = False, **kwargs: Any
    ) -> None:
        foreign.refuse(layer, "Stage")
        if not isinstance(layer, keras.Layer):
            raise TypeError(
                f"A stage holds one layer or model, but got {layer!r}. "
                "Put several layers in a `keras.Sequential`."
            )
        if not isinstance(recompute, bool):
            raise TypeError(f"`recompute` must be True or False, but is {recompute!r}.")
        super().__init__(**kwargs)
        self.layer = layer
        self._stage_device, self._recompute = resolve_device(device), recompute
        if not self.trainable:
            layer.trainable = False
        if device is not None:
            self.supports_jit = False
            framework.check_placeable(self._subject)
            self._claim_weights()
        private.pass_inputs_through(self)
        self.built = _is_built(layer)

    @property
    def device(self) -> str | None:
        """The stage's device, as in `"GPU:1"`, or `None`."""
        return self._stage_device

    stage_device = device

    @property
    def recompute(self) -> bool:
        """Whether the backward pass repeats the forward pass."""
        return self._recompute

    @property
    def _subject(self) -> str:
        return f"Stage '{self.name}'"

    def _claim_weights(self) -> None:
        for weight in self.layer.weights if self.device else ():
            if _PLACED in vars(weight) or (found := framework.device_of(weight)) is None:
                continue
            if found != self.device:
                raise ValueError(
                    f"{self._subject} is on {self.device}, but its weight '{weight.path}' is "
                    f"already built on {found}, and a variable cannot move. Give the stage an "
                    "unbuilt layer, or use `partition`, which copies the weights."
                )
            vars(weight)[_PLACED] = True

    @contextlib.contextmanager
    def _building(self) -> Iterator[None]:
        """Keras may otherwise put off making the variables until it has left the device."""
        if self.device is None:
            yield
            return
        with (
            backend.compiler.outside_trace(),
            private.isolated(),
            private.own_initialization(),
            backend.devices.on(self.device),
        ):
            yield
        self._claim_weights()

    def build(self, input_shape: Any = None) -> None:
        if not self.layer.built and input_shape is not None:
            with self._building():
                self.layer.build(input_shape)

    @backend.compiler.plain
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self._has_run and not _is_built(self.layer):
            leaves, skeleton = structure.flatten((args, kwargs))
            specs, options = structure.unflatten(skeleton, map(tensors.spec_of, leaves))
            options.update(options.pop("layer_options", {}))
            with self._building():
                with contextlib.suppress(Exception):  # Not every layer runs on symbolic tensors.
                    self.layer(*specs, **options)
                if not _is_built(self.layer):
                    dry_run.output_spec(lambda a: self.layer(*a[0], **a[1]), (specs, options))
        self.__dict__["_has_run"] = True
        # Keras refuses a `**kwargs` that mixes tensors with other values.
        plain = [k for k, v in kwargs.items() if not structure.flatten(v)[0] and k not in _OWN]
        if plain:
            kwargs["layer_options"] = {key: kwargs.pop(key) for key in plain}
        return super().__call__(*args, **kwargs)

    @backend.compiler.plain
    def call(
        self,
        inputs: Any,
        *args: Any,
        training: bool | None = None,
        layer_options: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> Any:
        kwargs.update(layer_options or {})
        if self.device is not None:
            framework.check_placeable(self._subject)
            self._claim_weights()
        if training is not None:
            kwargs["training"] = training
        return segments.run(
            self,
            lambda arguments: self.layer(*arguments[0], **arguments[1]),
            ((inputs, *args), kwargs),
            device=self.device,
            recompute=self.recompute,
            training=bool(training),
        )

    def compute_mask(self, inputs: Any, previous_mask: Any) -> None:
        return None  # The outputs come with their masks.

    def compute_output_spec(self, *args: Any, **kwargs: Any) -> Any:
        kwargs.update(kwargs.pop("layer_options", {}))

        def fresh(output: Any) -> Any:
            copy = tensors.spec_of(output)
            private.set_mask(copy, private.get_mask(output))
            return copy

        return structure.map_present(fresh, self.layer(*args, **kwargs))

    def compute_output_shape(self, input_shape: Any) -> Any:
        return self.layer.compute_output_shape(input_shape)

    def get_config(self) -> dict[str, Any]:
        layer = keras.saving.serialize_keras_object(self.layer)
        layer.pop("compile_config", None)
        own = {"layer": layer, "device": self.device, "recompute": self.recompute}
        return {**super().get_config(), **own}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Stage":
        config = dict(config)
        [config["device"]] = devices_present([config["device"]], f"Stage '{config.get('name')}'")
        with backend.devices.on(config["device"]), private.building_at_once():
            layer = keras.saving.deserialize_keras_object(config.pop("layer"))
        return cls(layer, **config)


def place(layer: keras.Layer, device: str | None) -> None:
    """Moves the variables of a new layer that no stage has placed yet."""
    for variable in layer.variables:
        if _PLACED not in vars(variable):
            framework.move(variable, device)
            vars(variable)[_PLACED] = True


def resolve_device(device: Any) -> str | None:
    """The backend's own name for a device that has to be present."""
    if device is None:
        return None
    name = str(device) if hasattr(device, "type") else getattr(device, "name", device)
    if not isinstance(name, str):
        raise TypeError(f"A device is a name such as 'GPU:0', or None, but got {device!r}.")
    return framework.find_device(name)


def devices_present(devices: list[str | None], subject: str) -> list[str | None]:
    """Saved devices, with `None` and a warning for those that this machine lacks."""
    found: list[str | None] = []
    reason = None
    for device in devices:
        try:
            found.append(resolve_device(device))
        except ValueError as error:
            found.append(None)
            reason = error
    if reason is not None:
        missing = [saved for saved, now in zip(devices, found, strict=True) if saved and not now]
        warnings.warn(
            f"{subject} was saved with {', '.join(missing)}, and uses the default device "
            f"instead. {reason}",
            stacklevel=2,
        )
    return found


def _is_built(layer: keras.Layer) -> bool:
    return layer.built and all(part.built for part in private.sublayers(layer, recursive=True))
