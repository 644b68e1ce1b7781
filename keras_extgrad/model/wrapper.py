"""Makes a model that holds another model look like it."""

import warnings
from typing import Any

import keras

from keras_extgrad import backend
from keras_extgrad.compat import keras as private
from keras_extgrad.values import foreign, structure
from keras_extgrad.values.types import Nested

_NOT_CARRIED_OVER = ("fit", "train_step", "test_step", "predict_step", "compute_metrics")


def redefines(model: Any, method: str, base: type = keras.Model) -> bool:
    return getattr(type(model), method) is not getattr(base, method)


def _is_lost(model: Any, method: str) -> bool:
    """The `fit` that KerasHub gives a task only preprocesses, and the wrapper's does so too."""
    is_of_tasks = getattr(type(model), method).__qualname__ == "PipelineModel.fit"
    return redefines(model, method) and not is_of_tasks


class Wrapper(backend.Trainer):
    """A model around `wrapped`, or a plain subclassed model if that is `None`.

    A functional model has to be held like any other: giving `inputs` and `outputs` to
    `keras.Model.__init__` would rewrite the bases of the class, for all its instances.
    """

    _only_wraps = _borrows_loss = False

    def __init__(self, inputs: Any = None, outputs: Any = None, **kwargs: Any) -> None:
        net = inputs
        foreign.refuse(net, "ExtGradModel")
        if outputs is not None:
            net = keras.Model(inputs, outputs, name=kwargs.get("name"))
        elif net is not None and not isinstance(net, keras.Model):
            raise TypeError(
                f"Expected a Keras model, or `inputs` and `outputs`, but got {net!r}. "
                "Put a single layer in a `keras.Sequential`, and pass hooks as `hooks=[...]`."
            )
        if net is not None:
            # The policy decides whether `compile` adds loss scaling.
            kwargs.setdefault("dtype", net.dtype_policy)
        super().__init__(**kwargs)
        if net is None:
            self._wrapped: Any = None
            return
        self._wrapped, self._borrows_loss = net, redefines(net, "compute_loss")
        self._only_wraps = not redefines(self, "call", Wrapper)
        if not self.trainable:
            net.trainable = False
        if self._only_wraps:
            private.pass_inputs_through(self)
            self.supports_masking, self.built = True, net.built
            self.compute_mask = lambda *_: None  # The outputs come with their masks.
        if lost := [name for name in _NOT_CARRIED_OVER if _is_lost(net, name)]:
            warnings.warn(
                f"Model '{net.name}' has its own {', '.join(lost)}, which its wrapper does not "
                "run. Its `call` and `compute_loss` are kept. To keep its own step, leave it "
                "unwrapped and use `kx.attach(model, hooks)`, or move the step to `fit_step`.",
                stacklevel=3,
            )

    @property
    def wrapped(self) -> Any:
        """The model that was given, or made from `inputs` and `outputs`. It sees no hook."""
        return getattr(self, "_wrapped", None)

    @property
    def _declared_inputs(self) -> Nested:
        """The symbolic inputs of the wrapped model, if they are the wrapper's too."""
        if not self._only_wraps:
            return None
        if (inputs := getattr(self, "input", None)) is None and getattr(self, "inputs", None):
            return self.inputs[0] if len(self.inputs) == 1 else self.inputs
        return inputs

    @private.default_method
    def build(self, input_shape: Any) -> None:
        if self._only_wraps and not self.wrapped.built:
            self.wrapped.build(input_shape)
        super().build(input_shape)

    def call(
        self, inputs: Nested, training: bool | None = None, mask: Nested = None, **kwargs: Any
    ) -> Nested:
        if self.wrapped is None:
            raise NotImplementedError(
                f"Model '{self.name}' has nothing to run. Pass it a Keras model, or `inputs` and "
                "`outputs`, or define `call` in a subclass."
            )
        kwargs.update(kwargs.pop("kwargs", {}))  # Keras 3.15 passes them so when it builds.
        if training is not None:
            kwargs["training"] = training
        given = structure.present(mask)
        carried = {id(private.get_mask(leaf)) for leaf in keras.tree.flatten(inputs)}
        if any(id(leaf) not in carried for leaf in given):
            kwargs["mask"] = mask
        return self.wrapped(inputs, **kwargs)

    @property
    def layers(self) -> list[keras.Layer]:
        own = private.sublayers(self)
        if self.wrapped is None:
            return own
        return [*self.wrapped.layers, *(layer for layer in own if layer is not self.wrapped)]

    @layers.setter
    def layers(self, value: Any) -> None:
        keras.Model.layers.fset(self, value)

    def summary(self, *args: Any, **kwargs: Any) -> None:
        summary = self.wrapped.summary if self._only_wraps else super().summary
        summary(*args, **kwargs)


def _forwarded(name: str) -> property:
    def get(self: Wrapper) -> Any:
        if name in vars(self):
            return vars(self)[name]
        if self._only_wraps and hasattr(self.wrapped, name):
            return getattr(self.wrapped, name)
        return getattr(super(Wrapper, self), name)

    return property(get, lambda self, value: vars(self).update({name: value}))


for _name in (
    "input",
    "inputs",
    "input_shape",
    "output",
    "outputs",
    "output_shape",
    "output_names",
):
    setattr(Wrapper, _name, _forwarded(_name))
