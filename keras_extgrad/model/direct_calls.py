"""A model's `call`, in its own passes and when other code calls it."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

from keras_extgrad import backend
from keras_extgrad.attached import bypass
from keras_extgrad.batch import replicas
from keras_extgrad.compat import keras as private
from keras_extgrad.core import active, interception
from keras_extgrad.core.forward import Forward
from keras_extgrad.model.step import Stepping
from keras_extgrad.values.types import Nested


def observed(model: Stepping, call: Callable[..., Nested]) -> Callable[..., Nested]:
    """Wraps `call`, which every way of running the model goes through."""

    @backend.compiler.plain
    @functools.wraps(call)
    def wrapper(*args: Any, **kwargs: Any) -> Nested:
        observer, hookset = interception.current(), model._hookset
        if observer is not None and observer.model is model:
            with interception.calling(model):
                return interception.at_output(call(*args, **kwargs))
        is_attached = model._runtime.attachment in interception.subscribers_of(model)
        is_due = hookset.plan is not None or not private.symbolic()
        if not hookset.hooks or not is_due or is_attached:
            bypass.forget(model)
            return call(*args, **kwargs)
        training = bool(kwargs.get("training"))
        is_inner = bypass.is_inside_another(model)
        _check(model, observer, training and not is_inner)
        x = args[0] if args else next(iter(kwargs.values()))
        if observer is not None and active.current() is None:  # Another model's survey.
            return call(*args, **kwargs)
        if is_inner and args and not model.trainable_weights:
            # Only a gradient that goes on below a frozen model misses its hooks.
            args, is_inner = (bypass.refusing(model, x), *args[1:]), False
        if (plan := hookset.plan_for(x).but(predicting=True)).activation_hooks:
            model._note_trace()
            plan = plan.but(training=training, recording=False)
            with Forward(plan, replicas.alone(x)).observing():
                output = wrapper(*args, **kwargs)
        else:
            output = call(*args, **kwargs)
        if is_inner:
            return bypass.refusing(model, output)
        is_open = not model._is_in_step and backend.autodiff.may_differentiate(training)
        return bypass.noting(model, output) if is_open else output

    return wrapper


def _check(model: Stepping, observer: interception.Observer | None, training: bool) -> None:
    hooks = model._hookset.hooks
    names = [hook.name for hook in hooks]
    if observer is not None and observer.recording:
        raise ValueError(
            f"Model '{model.name}' is a layer of '{observer.model.name}', whose step would skip "
            f"its hooks {names}. Give the hooks to the outer model, or chain the two with "
            "`record` and `backward`."
        )
    skips_hooks = any(map(bypass.needs_a_step, hooks))
    is_meant = interception.state().paused or bypass.is_guarding()
    if training and skips_hooks and not is_meant and not private.symbolic():
        warnings.warn(
            f"Model '{model.name}' is called with `training=True` outside its own step, where "
            f"its hooks {names} see no gradient. To train through them, use `fit` or `record`, "
            "or make the call under `with kx.attach(model):`.",
            stacklevel=2,
        )
