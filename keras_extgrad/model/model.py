"""The model that trains through hooks. `step.py` has its step."""

import functools
from collections.abc import Sequence
from typing import Any

import keras

from keras_extgrad import backend, versions
from keras_extgrad.attached.attachment import Attachment
from keras_extgrad.compat import keras as private
from keras_extgrad.compat import patches
from keras_extgrad.core.hookset import HookSet
from keras_extgrad.core.logs import MetricLogs
from keras_extgrad.model import direct_calls, saving, slots, state_trees
from keras_extgrad.model.by_hand import ByHand
from keras_extgrad.model.keras_loops import KerasLoops, host_users
from keras_extgrad.model.lists import Runtime
from keras_extgrad.model.step import Stepping
from keras_extgrad.model.wrapper import redefines
from keras_extgrad.protocol import config as configs
from keras_extgrad.protocol.hook import GradientHook, as_hooks, learned_by, shapes_predictions
from keras_extgrad.values import tensors
from keras_extgrad.values.arguments import check_counts, check_flags


@keras.saving.register_keras_serializable("keras_extgrad")
class ExtGradModel(ByHand, KerasLoops):
    """A Keras model whose gradients can be read, changed or supplied at any layer.

    ```python
    kx.ExtGradModel(net, hooks=[kx.Scale(0.1, at="encoder")])  # any Keras model
    kx.ExtGradModel(inputs, outputs, hooks=[...])  # functional


    class Mine(kx.ExtGradModel):  # subclassed: call super().__init__(hooks=[...])
        def call(self, x): ...
    ```

    Args:
        inputs: A Keras model, whose weights are shared and which is left as it is, or the inputs
            of a functional model. A subclass with its own `call` leaves it out.
        outputs: The outputs of a functional model.
        hooks: A `GradientHook` or a list of them. Hooks at one site run in this order.
        micro_batches: The number of parts in which `fit` computes each batch's gradients.
        whole_batch: Whether micro-batches and replicas give the whole batch's step, for any loss.
            If false, each part is a batch of its own, and counts by its rows.
        **kwargs: Those of `keras.Model`, such as `name`.
    """

    _whole_batch = True

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        model = super().__new__(cls)
        vars(model)["_arguments"] = configs.Arguments(cls, args, kwargs)
        return model

    def __init__(
        self,
        inputs: Any = None,
        outputs: Any = None,
        *,
        hooks: GradientHook | Sequence[GradientHook] = (),
        micro_batches: int = 1,
        whole_batch: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(inputs, outputs, **kwargs)
        patches.make("model")
        with private.isolated(), backend.devices.for_seeds():
            options = {"trainable": False, "aggregation": "only_first_replica"}
            step = keras.Variable("zeros", (), "int", name="extgrad_step", **options)
        self._has_own_step = any(redefines(self, f"{n}_step", Stepping) for n in ("fit", "train"))
        # Keras saves what it finds in `vars`, but counts as weights only what it sees assigned.
        self.__dict__.update(_step_counter=step, _runtime=Runtime(), extgrad=saving.Progress(self))
        self.__dict__.update(_hookset=self._new_hookset((), self._runtime.logs))
        self.call = direct_calls.observed(self, self.call)  # type: ignore[method-assign]
        self.hooks, self.micro_batches, self.whole_batch = hooks, micro_batches, whole_batch

    def _new_hookset(self, hooks: tuple[GradientHook, ...], logs: MetricLogs) -> HookSet:
        counter = self._step_counter
        has_own_loss = redefines(self, "compute_loss", Stepping) or self._borrows_loss
        own = {"has_own_call": not self._only_wraps, "has_own_loss": has_own_loss}
        return HookSet(self, hooks, logs, lambda: counter.value, self._forward, **own)

    def __setattr__(self, name: str, value: Any) -> None:
        items = value.values() if isinstance(value, dict) else value
        items = items if isinstance(value, dict | list | tuple) else [value]
        if name == "hooks":
            object.__setattr__(self, name, value)
        elif any(isinstance(item, GradientHook) for item in items):
            self.__dict__[name] = value
        else:
            super().__setattr__(name, value)

    @property
    def hooks(self) -> tuple[GradientHook, ...]:
        """The hooks, in the order in which they run. New ones take effect at the next `fit`."""
        waiting = self._runtime.next_hooks
        return self._hookset.hooks if waiting is None else waiting

    @hooks.setter
    def hooks(self, value: GradientHook | Sequence[GradientHook] | None) -> None:
        if hooks := as_hooks(value):
            patches.make("hook")
        old, runtime = self._hookset, self._runtime
        if runtime.is_fitting:
            runtime.next_hooks = hooks
            return
        new = self._new_hookset(hooks, logs := MetricLogs())
        new.labels = old.labels
        new.plan_ahead(tensors.spec_of(self._declared_inputs) if old.plan is None else old.inputs)
        versions.renew(self)
        if runtime.attachment is not None:
            runtime.attachment.close()
        runtime.dropped |= {id(weight) for hook in old.hooks for weight in learned_by(hook)}
        runtime.logs, runtime.attachment, runtime.logs_own_loss = logs, None, False
        self.__dict__.update(_hookset=new)
        for hook in hooks:
            hook._settings.models.add(self)
        self.train_function = self.test_function = self.predict_function = None

    def _own_attachment(self) -> Attachment:
        """What runs the model's hooks under `kx.attach(model)`."""
        runtime = self._runtime
        if runtime.attachment is None:
            runtime.attachment = Attachment(self, self._hookset.hooks, is_own=True)
            runtime.attachment.logs.quiet = runtime.logs.quiet
        return runtime.attachment

    @property
    def micro_batches(self) -> int:
        """The number of parts in which `fit` computes each batch's gradients."""
        return self._micro_batches

    @micro_batches.setter
    def micro_batches(self, count: int) -> None:
        check_counts(micro_batches=count)
        self._micro_batches = int(count)
        self._renew()

    @property
    def whole_batch(self) -> bool:
        """Whether micro-batches and replicas give the whole batch's step, for any loss."""
        return self._whole_batch

    @whole_batch.setter
    def whole_batch(self, value: bool) -> None:
        check_flags(whole_batch=value)
        self._whole_batch = bool(value)
        self._renew()

    def sites(self) -> list[str]:
        """The names that `at` accepts. A subclass lists its taps once it has seen data."""
        return self._hookset.site_names()

    # Saving

    @functools.wraps(keras.Model.save)
    def save(self, filepath: Any, *args: Any, **kwargs: Any) -> Any:
        with saving.writing(filepath):
            return super().save(filepath, *args, **kwargs)

    @functools.wraps(keras.Model.save_weights)
    def save_weights(self, filepath: Any, *args: Any, **kwargs: Any) -> Any:
        with saving.writing(filepath):
            return super().save_weights(filepath, *args, **kwargs)

    def get_state_tree(self, value_format: str = "backend_tensor") -> dict[str, Any]:
        """As `keras.Model.get_state_tree`, with the state of the hooks."""
        saving.settle_optimizer(self)
        return state_trees.get(self, value_format)

    def set_state_tree(self, state_tree: dict[str, Any]) -> None:
        """As `keras.Model.set_state_tree`, but it raises for an entry that has no variable."""
        state_trees.load(self, state_tree)

    def export(self, filepath: Any, *args: Any, **kwargs: Any) -> Any:
        """Exports for inference, as `keras.Model.export`. The result does not need this package."""
        hookset = self._hookset
        for part in host_users(self, hookset.hooks):
            if not isinstance(part, GradientHook) or shapes_predictions(part):
                way_out = "`model.wrapped`" if isinstance(part, GradientHook) else "the layers"
                raise ValueError(
                    f"Model '{self.name}' cannot be exported: '{part.name}' runs Python code in "
                    f"the forward pass. Export {way_out} without it to serve the local part."
                )
        if self._only_wraps and not any(map(shapes_predictions, hookset.hooks)):
            return self.wrapped.export(filepath, *args, **kwargs)
        if hookset.inputs is not None and len(args) < 3:
            kwargs.setdefault("input_signature", [tensors.for_any_batch(hookset.inputs)])
        return super().export(filepath, *args, **kwargs)

    def get_config(self) -> dict[str, Any]:
        return saving.get_config(self, self._arguments)

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "ExtGradModel":
        if not custom_objects:  # A new scope would hide the one that `load_model` has opened.
            return saving.from_config(cls, config)
        with keras.saving.custom_object_scope(custom_objects):
            return saving.from_config(cls, config)

    def get_build_config(self) -> dict[str, Any] | None:
        return saving.get_specs(self) or super().get_build_config()

    def build_from_config(self, config: dict[str, Any]) -> None:
        if "inputs" in config:
            saving.build_from_specs(self, config)
        else:
            super().build_from_config(config)

    def get_compile_config(self) -> dict[str, Any]:
        # Keras saves what "auto" came to, which may not suit the backend that loads the file.
        config = private.portable(super().get_compile_config())
        return config and {**config, "jit_compile": self._jit_request}

    def compile_from_config(self, config: dict[str, Any]) -> None:
        if redefines(self, "compile", ExtGradModel):
            return super().compile_from_config(config)
        self.compile(**keras.saving.deserialize_keras_object(config))
        saving.migrate_whole_batch(self)
        if self.built:
            slots.build_optimizer(self)
