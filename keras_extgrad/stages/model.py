"""A functional model that runs stage by stage."""

import math
import operator
from collections.abc import Callable
from typing import Any

import keras
import rich.console
import rich.table

from keras_extgrad import backend
from keras_extgrad.compat import keras as private
from keras_extgrad.inside import segments
from keras_extgrad.protocol.catalog import Catalog
from keras_extgrad.stages import copies, cuts, section
from keras_extgrad.stages.stage import Stage, devices_present, place


def on_host(devices: list[str | None]) -> Any:
    """Where to make a whole model that may not fit any of its devices."""
    return backend.devices.on("CPU:0" if any(devices) else None)


@keras.saving.register_keras_serializable("keras_extgrad")
class PartitionedModel(keras.Model):
    """What `partition` returns: a Keras model whose `layers` are its stages.

    Attributes:
        flat: The same layers as a functional model without stages.
    """

    train_function: Any

    def __init__(
        self,
        flat: keras.Model,
        at: int | list[str],
        devices: list[str | None],
        recompute: list[bool],
        **kwargs: Any,
    ) -> None:
        kwargs.setdefault("name", flat.name)
        super().__init__(**kwargs)
        # Tracked first, so that the weights are in the order of the original's.
        self.flat, self._at = flat, at if isinstance(at, int) else tuple(at)
        taken = {layer.name for _, _, layer in Catalog(flat).entries}
        stages = []
        for index, wiring in enumerate(section.wire(cuts.assign(flat, at), flat.outputs)):
            name = f"stage_{index + 1}"
            while name in taken:
                name += "_"
            part = section.Section(wiring, name=f"{name}_layers")
            if any(devices):
                place(part, devices[index])
            stages.append(Stage(part, devices[index], recompute[index], name=name))
        self.stages = stages
        self.input_spec, self.output_names = flat.input_spec, flat.output_names
        private.pass_inputs_through(self)
        self.built = True

    @backend.compiler.plain
    def call(self, inputs: Any, training: bool | None = None, mask: Any = None) -> Any:
        leaves = private.standardize_inputs(self.flat, inputs)
        for leaf, given in zip(leaves, keras.tree.flatten(mask), strict=False):
            if given is not None:
                private.set_mask(leaf, given)
        values = section.named(self.flat.inputs, leaves)
        for stage in self.stages:
            wiring = stage.layer.wiring
            with backend.devices.on(stage.device):  # Or its outputs would come back here first.
                outputs = stage(section.gather(wiring.inputs, values))
            values.update(section.named(wiring.outputs, outputs))
        outputs = keras.tree.map_structure(lambda symbol: values[id(symbol)], self.flat.output)
        outputs = segments.moved(outputs)
        return outputs[0] if isinstance(outputs, list | tuple) and len(outputs) == 1 else outputs

    def make_train_function(self, force: bool = False) -> None:
        """Keeps the optimizer's slots and updates on the stages' devices in stock `fit` too."""
        is_new = force or self.train_function is None
        super().make_train_function(force)
        if not is_new or not any(stage.device for stage in self.stages):
            return
        # Slots that are first made while the step is traced end up on the default device.
        if not self.optimizer.built:
            self.optimizer.build(self.trainable_variables)
        step, weights = self.train_function, self.trainable_weights

        def in_place(*args: Any) -> Any:
            with backend.training.updating(self.optimizer, weights):
                return step(*args)

        self.train_function = in_place

    def copy_weights_to(self, net: keras.Model) -> None:
        """Writes the weights, statistics and random state back to the model that was cut."""
        copies.copy_values(self.flat, net)

    def summary(
        self,
        line_length: int | None = None,
        *_: Any,
        print_fn: Callable[[str], Any] | None = None,
        **__: Any,
    ) -> None:
        """Prints each stage's device, layers and parameters. `flat.summary()` has the shapes."""
        table = rich.table.Table("Stage", "Device", "Recomputed", "Layers", show_lines=True)
        table.add_column("Param #", justify="right")
        counted: set[int] = set()
        for stage in self.stages:
            own = [weight for weight in stage.weights if id(weight) not in counted]
            counted.update(map(id, own))
            table.add_row(
                stage.name,
                stage.device or "default",
                "yes" if stage.recompute else "no",
                ", ".join(layer.name for layer in stage.layer.layers),
                f"{sum(math.prod(weight.shape) for weight in own):,}",
            )
        console = rich.console.Console(
            width=line_length or 100, color_system=None, force_jupyter=False, markup=False
        )
        with console.capture() as captured:
            console.print(f'Model: "{self.name}"', table, f"Total params: {self.count_params():,}")
        (print_fn or print)(captured.get().rstrip())

    @property
    def layers(self) -> list[keras.Layer]:
        return list(self.stages)

    @layers.setter
    def layers(self, value: Any) -> None:
        keras.Model.layers.fset(self, value)

    def get_layer(self, name: str | None = None, index: int | None = None) -> keras.Layer:
        """A stage by its name or index, or a layer of any stage by its name."""
        if name is None or any(stage.name == name for stage in self.stages):
            return super().get_layer(name, index)
        return self.flat.get_layer(name, index)

    def compute_mask(self, inputs: Any, previous_mask: Any) -> None:
        return None  # The outputs come with their masks.

    def compute_output_spec(self, inputs: Any, training: Any = None, mask: Any = None) -> Any:
        return self.flat.compute_output_spec(inputs)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return self.flat.compute_output_shape(input_shape)

    def export(self, filepath: Any, *args: Any, **kwargs: Any) -> Any:
        """Exports for inference, as `keras.Model.export`, without the stages."""
        return self.flat.export(filepath, *args, **kwargs)

    def get_config(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "trainable": self.trainable,
            "dtype": keras.dtype_policies.serialize(self.dtype_policy),
            "activity_regularizer": keras.regularizers.serialize(self.activity_regularizer),
            "flat": keras.saving.serialize_keras_object(self.flat),
            "at": self._at if isinstance(self._at, int) else list(self._at),
            "devices": [stage.device for stage in self.stages],
            "recompute": [stage.recompute for stage in self.stages],
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "PartitionedModel":
        config = dict(config)
        config["devices"] = devices_present(config["devices"], f"Model '{config['name']}'")
        with on_host(config["devices"]), private.building_at_once():
            flat = keras.saving.deserialize_keras_object(config.pop("flat"), custom_objects)
        return cls(flat, **config)


for _name in ("input", "inputs", "input_shape", "output", "outputs", "output_shape"):
    setattr(PartitionedModel, _name, property(operator.attrgetter(f"flat.{_name}")))
