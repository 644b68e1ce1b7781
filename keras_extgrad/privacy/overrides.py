"""Finds code of the user's that would get a batch, or its gradients, where nothing follows them."""

import keras

from keras_extgrad.compat import keras as private
from keras_extgrad.model.model import ExtGradModel
from keras_extgrad.protocol.hook import GradientHook, overrides


def models_with(hook: GradientHook, model: keras.Model) -> list[keras.Model]:
    """Those among `model` and the models in it that have `hook`."""
    return [one for one in _models_in(model) if hook in one.hooks]


def doubt(hook: GradientHook, model: keras.Model) -> str | None:
    """Why a `fit` of `model` may not be private, whatever its `fit_step` does."""
    advice = "Override `fit_step` in a subclass instead."
    for name in ("train_step", "make_train_function"):
        if _is_own(model, name):
            return (
                f"model '{model.name}' has a `{name}` of its own, which gets the batch before any "
                f"hook. {advice}"
            )
    if "fit_step" in vars(model):
        return f"model '{model.name}' has a function assigned as its `fit_step`. {advice}"
    trusted = (
        ["apply_gradients", "gradients"] if _is_own(model, "fit_step") else ["apply_gradients"]
    )
    for one in models_with(hook, model):
        for name in (name for name in trusted if _is_own(one, name)):
            return (
                f"model '{one.name}' has its own `{name}`, which gets gradients without noise. "
                f"{advice}"
            )
    for other in (other for one in _models_in(model) for other in one.hooks):
        for name in (name for name in ("around_fit", "around_step") if overrides(other, name)):
            if not getattr(other, name).__module__.startswith("keras_extgrad."):
                return f"hook '{other.name}' has `{name}`, which can change the batch. {advice}"
    return None


def _is_own(model: keras.Model, name: str) -> bool:
    return name in vars(model) or getattr(type(model), name) is not getattr(ExtGradModel, name)


def _models_in(model: keras.Model) -> list[ExtGradModel]:
    layers = model, *private.sublayers(model, recursive=True)
    return [layer for layer in layers if isinstance(layer, ExtGradModel)]
